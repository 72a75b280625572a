"""The demo with no download: a miniature with random weights learns to read handwritten digits."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from swift_ext.demo import digits, miniature, picture
from swift_ext.demo.workspace import FULL_TUNING, LORA, Row, Workspace, chat, exact

WHICH, PARITY, PARITIES = "Which digit is this?", "Is it odd or even?", ("even", "odd")


def run(output: Path, overwrite: bool = False) -> None:
    """Tune all weights, add an adapter for a second question, merge it, and score the result."""
    space = Workspace(output, overwrite)
    print(f"Working in {space.folder}, where each command leaves its log.", flush=True)
    phrases = ["user", "assistant", WHICH, PARITY, *PARITIES]
    miniature.build("keye_vl", space.folder / "miniature", vision={"hidden_size": 64}, init_std=0.1, phrases=phrases)
    training, held_out = digits.load()
    seen, unseen = ([(space.write_image(d.name, d.image), d.value) for d in part] for part in (training, held_out))
    space.write_rows("digits", _which(seen))
    space.write_rows("digits-and-parity", _which(seen) + _parity(seen))

    tuned = space.train("full", FULL_TUNING)
    adapter = space.train("lora", LORA, model=tuned)
    space.run("merge", "export", adapters=adapter, merge_lora=True, output_dir="merged")
    rows = [{**row, "question": name} for name, ask in (("digit", _which), ("parity", _parity)) for row in ask(unseen)]
    options = {"metric": "exact", "by": "question", "max_new_tokens": 4, "max_batch_size": 64}
    report = space.output / "report.html"
    after, before, blind = space.score(
        "after", rows, model="merged", against="miniature", control="blank", report=report, **options
    )

    figures = [
        ("before_accuracy", "Which digit, before training", exact(before, "digit")),
        ("accuracy", "Which digit, after training", exact(after, "digit")),
        ("blank_accuracy", "Which digit, on blank images (chance is 10%)", exact(blind, "digit")),
        ("parity_accuracy", "Odd or even, which only the adapter taught", exact(after, "parity")),
    ]
    print(f"\nAccuracy on {len(held_out)} held-out digits (UCI handwritten digits, via scikit-learn)")
    print(*(f"  {label:<46}{value:>7.1%}" for _, label, value in figures), sep="\n")
    replies = [reply["response"] for reply in after["replies"][: len(held_out)]]
    space.write_predictions(picture.draw_predictions(held_out, replies))
    space.write_results({**{key: value for key, _, value in figures}, "held_out": len(held_out)})
    print(f"Wrote {space.output / 'predictions.png'}\nWrote {report}")


def _which(examples: Sequence[tuple[str, int]]) -> list[Row]:
    return [chat(f"<image>{WHICH}", str(value), images=[path]) for path, value in examples]


def _parity(examples: Sequence[tuple[str, int]]) -> list[Row]:
    return [chat(f"<image>{PARITY}", PARITIES[value % 2], images=[path]) for path, value in examples]
