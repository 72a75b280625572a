"""Does `swift-ext audit` find wrong labels? SmolVLM and its recipe on the SET cards, with 5% of the replies changed."""

from __future__ import annotations

import json
import random
from collections import defaultdict
from collections.abc import Sequence

from experiments._cards import Cards

CHANGED_SHARE = 0.05
SEEDS = (0, 1, 2)
WANTED = 0.75
"""The share of the changed rows that should be in the first tenth of the list."""


def change_replies(rows: list[dict], seed: int) -> list[int]:
    """Give some rows another valid answer to their question, and return their lines."""
    answers = defaultdict(set)
    for row in rows:
        question, reply = row["messages"]
        answers[question["content"]].add(reply["content"])
    chance = random.Random(seed)
    chosen = sorted(chance.sample(range(len(rows)), round(CHANGED_SHARE * len(rows))))
    for index in chosen:
        question, reply = rows[index]["messages"]
        reply["content"] = chance.choice(sorted(answers[question["content"]] - {reply["content"]}))
    return [index + 1 for index in chosen]


def suspects(cards: Cards, name: str) -> list[int]:
    """The lines of a run's rows, most suspect first."""
    result = cards.folder / f"{name}.audit.json"
    cards.swift_ext("audit", name, "--json", result)
    return [row["line"] for row in json.loads(result.read_text())["rows"]]


def main(argv: Sequence[str]) -> int:
    cards = Cards(argv, __doc__)

    def train(name: str, rows: list[dict], seed: int) -> object:
        return cards.train(name, "--dataset", cards.write(name, rows), "--seed", seed, "--data_seed", seed)

    changed, checkpoints = {}, []
    for seed in SEEDS:
        rows = cards.rows()
        changed[seed] = change_replies(rows, seed)
        checkpoints.append(train(f"seed-{seed}", rows, seed))
    # With every changed reply mended, the three seeds have the same rows.
    mended = train("mended", cards.rows(), SEEDS[0])
    lists = {seed: suspects(cards, f"seed-{seed}") for seed in SEEDS}
    flags = ["--dataset", cards.cards / "test.jsonl", "--metric", "exact", "--json", "scores.json"]
    cards.swift_ext("score", "--adapters", *checkpoints, "--against", mended, *flags)

    found = 0
    for seed, lines in lists.items():
        places = sorted(lines.index(line) + 1 for line in changed[seed])
        in_tenth = sum(place <= len(lines) / 10 for place in places)
        found += in_tenth
        print(f"Seed {seed}: {in_tenth} of {len(places)} are in the first tenth of {len(lines)}. Places: {places}")
    total = sum(map(len, changed.values()))
    print(f"In all: {found} of {total} changed rows ({found / total:.0%}), where {WANTED:.0%} are wanted.")
    return int(found < WANTED * total)
