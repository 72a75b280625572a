"""Teach a miniature Nemotron Embed VL to find the picture that a query such as "a red 7" describes."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from statistics import fmean

from PIL import ImageOps

from swift_ext import SetupError
from swift_ext.demo import digits, miniature
from swift_ext.demo.workspace import FULL_TUNING, Row, ScoredRun, Workspace, chat, output_parser

INKS = ("red", "lime", "blue", "yellow", "cyan", "magenta")
SUBJECTS = [(ink, value) for ink in INKS for value in range(10)]
GALLERIES, STEPS = 4, 400


def query(ink: str, value: int) -> Row:
    return chat(f"a {ink} {value}")


def write_picture(space: Workspace, digit: digits.Digit, ink: str) -> str:
    return space.write_image(f"{digit.name}-{ink}", ImageOps.colorize(digit.image, "black", ink))


def pair(space: Workspace, digit: digits.Digit, ink: str) -> Row:
    """A query with the picture that it describes."""
    picture = write_picture(space, digit, ink)
    return {
        **query(ink, digit.value),
        "positive_messages": [chat("<image>")["messages"]],
        "positive_images": [[picture]],
    }


def training_rows(space: Workspace, training: Sequence[digits.Digit]) -> list[Row]:
    """Each digit in two inks. The other rows of a batch are a query's negatives."""
    rng = random.Random(0)
    return [pair(space, digit, ink) for digit in training for ink in rng.sample(INKS, 2)]


def galleries(space: Workspace, held_out: Sequence[digits.Digit]) -> list[list[Row]]:
    """Each has one picture for each query, and no digit is in two."""
    unused = {value: [digit for digit in held_out if digit.value == value] for value in range(10)}
    return [[pair(space, unused[value].pop(), ink) for ink, value in SUBJECTS] for _ in range(GALLERIES)]


def recall_at_1(runs: Sequence[ScoredRun]) -> float:
    """How often the nearest picture in a gallery is the one described, over one run for each gallery."""
    return fmean(run["scores"]["retrieval"]["parts"]["recall@1"]["value"] for run in runs)


def main() -> None:
    space = Workspace(output_parser("retriever", __doc__).parse_args().output)
    phrases = ["query: passage:", *(f" a {ink}" for ink in INKS)]
    miniature.build("nemotron_embed_vl", space.folder / "miniature", init_std=0.1, phrases=phrases)
    training, held_out = digits.load()
    dataset = space.write_rows("pairs", training_rows(space, training))

    task = {"task_type": "embedding", "loss_type": "infonce"}
    tuned = space.train("full", FULL_TUNING, dataset=dataset, max_steps=STEPS, **task)
    scored = [
        space.score(f"gallery-{number}", rows, model=tuned, against="miniature")
        for number, rows in enumerate(galleries(space, held_out), 1)
    ]
    after, before = map(recall_at_1, zip(*scored, strict=True))

    print(f"\nRecall@1 in {GALLERIES} galleries of {len(SUBJECTS)} held-out digits (chance is {1 / len(SUBJECTS):.1%})")
    print(f"  Before training  {before:>7.1%}\n  After training   {after:>7.1%}")
    space.write_results({"before_recall_at_1": before, "recall_at_1": after, "gallery_size": len(SUBJECTS)})


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
