"""Do prefix trees of 32 rows cost accuracy against trees of 8? SmolVLM on the SET cards, with 32 questions a card.

A step holds 32 rows either way: about one card, or about four.
"""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from experiments._cards import Cards
from swift_ext.demo.workspace import chat

SMALL, LARGE = 8, 32
SEEDS = (0, 1, 2)
STEP_TOKENS = 832
"""Room for one tree of 32 rows, or for four of 8."""
ATTRIBUTES = {
    "count": ("1", "2", "3"),
    "colour": ("red", "green", "purple"),
    "shading": ("solid", "striped", "empty"),
    "shape": ("diamond", "oval", "squiggle"),
}


def more_questions(row: dict) -> Iterator[dict]:
    """The row, its question in other words, and two questions of yes or no about each possible answer."""
    answer, images = row["messages"][-1]["content"], row["images"]
    name, values = next((name, values) for name, values in ATTRIBUTES.items() if answer in values)
    yield row
    yield chat(f"<image>Name the {name} of the symbols.", answer, images=images)
    for value in values:
        for question in (f"Is the {name} {value}?", f"Would you say {value} for the {name}?"):
            yield chat(f"<image>{question}", "yes" if value == answer else "no", images=images)


def last_state(checkpoint: Path) -> dict:
    return json.loads((checkpoint / "trainer_state.json").read_text())


def main(argv: Sequence[str]) -> int:
    cards = Cards(argv, __doc__)
    dataset = cards.write("questions-32", [each for row in cards.rows() for each in more_questions(row)])
    runs = {}
    for seed in SEEDS:
        for size in (SMALL, LARGE):
            flags = ["--dataset", dataset, "--num_train_epochs", 1, "--packing_length", STEP_TOKENS]
            flags += ["--seed", seed, "--data_seed", seed]
            runs[size, seed] = cards.train(f"trees-{size}-{seed}", *flags, SWIFT_EXT_SHARE_PREFIX=str(size))
    result = cards.folder / "trees.json"
    asking = ["--dataset", cards.cards / "test.jsonl", "--metric", "exact", "--json", result]
    cards.swift_ext("score", "--adapters", *runs.values(), *asking)
    scored = json.loads(result.read_text())["runs"]
    right = {key: run["scores"]["exact"]["value"] for key, run in zip(runs, scored, strict=True)}
    for size in (SMALL, LARGE):
        by_seed = [right[size, seed] for seed in SEEDS]
        steps = [last_state(runs[size, seed])["global_step"] for seed in SEEDS]
        print(
            f"Trees of {size}: {statistics.mean(by_seed):.1%} right ({', '.join(f'{each:.1%}' for each in by_seed)}), "
            f"in {statistics.mean(steps):.0f} steps."
        )
    return 0
