"""Label, review, train on and pass the gate: SmolVLM on the SET cards, with the true labels as the reviewer.

A third of the cards tunes the first model, a third is the pile, and a third calibrates and is the gate's.
"""

from __future__ import annotations

import csv
import shutil
from collections.abc import Sequence
from pathlib import Path

from experiments._cards import A_THIRD, Cards

ACCURACY = 0.85
"""27 cards can promise no more than 0.89, even with every answer right."""
MARGIN = 0.05


def review(table: Path, truth: dict[tuple[str, str], str]) -> tuple[int, int, int]:
    """Correct the lines that are marked. Returns how many lines there are, were reviewed, and are right unreviewed."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    reviewed = right = 0
    for line in lines:
        true_answer = truth[Path(line["file"]).name, line["question"]]
        if line["review"] == "yes":
            line["answer"] = true_answer
            reviewed += 1
        else:
            right += line["answer"] == true_answer
    with table.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows(lines)
    return len(lines), reviewed, right


def main(argv: Sequence[str]) -> int:
    cards, truth = Cards(argv, __doc__), {}
    first, pile, held_out = cards.tuned_on_a_third(), cards.folder / "pile", cards.cards / "test.jsonl"
    pile.mkdir(exist_ok=True)
    for row in cards.rows()[A_THIRD:]:
        question, reply = (message["content"].removeprefix("<image>") for message in row["messages"])
        truth[Path(shutil.copy(cards.cards / row["images"][0], pile)).name, question] = reply

    asked = ["--question", *dict.fromkeys(question for _, question in truth), "--choices", *sorted(set(truth.values()))]
    promise = ["--calibrate", held_out, "--accuracy", ACCURACY, "--report", "labels.html"]
    cards.swift_ext("label", pile, "--adapters", first, *asked, *promise, "--output", "labels.csv", "--overwrite")
    lines, reviewed, right = review(cards.folder / "labels.csv", truth)

    second = cards.train("updated", "--adapters", first, "--dataset", "third.jsonl", "labels.csv")
    gate = ["--against", first, "--no_worse_than", MARGIN, "--dataset", held_out, "--metric", "exact"]
    has_failed = cards.swift_ext("score", "--adapters", second, *gate, check=False)
    print(f"{reviewed} of {lines} lines were reviewed, and {right} of the other {lines - reviewed} are right.")
    return int(bool(has_failed) or right < ACCURACY * (lines - reviewed))
