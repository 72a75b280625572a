"""Does llama.cpp serve what was trained? SmolVLM on the SET cards, through `export --to gguf` and `score --endpoint`.

It needs `make llama-cpp`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from experiments._cards import Cards
from tests.llama_cpp import SOURCE, export_and_serve

QUESTIONS, WANTED = 32, 31


def main(argv: Sequence[str]) -> int:
    cards = Cards(argv, __doc__)
    tuned, result = cards.tuned_on_a_third(), cards.folder / "served.json"
    dataset = cards.write("asked", cards.rows("test")[:QUESTIONS])
    flags = ["--adapters", tuned, "--llama_cpp", SOURCE, "--output_dir", cards.folder / "gguf", "--overwrite"]
    # With one request at a time, the server prepares a card once for its four questions.
    with export_and_serve(flags, cards.folder, ["--parallel", "1"]) as (url, _):
        asking = ["--dataset", dataset, "--endpoint", url, "--max_requests", 1, "--metric", "exact", "--json", result]
        cards.swift_ext("score", "--adapters", tuned, *asking)
    served = json.loads(result.read_text())["runs"][-1]
    return int(served["prompts_unlike_training"] != 0 or served["same_answers"] < WANTED)
