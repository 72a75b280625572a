"""Train a miniature Keye-VL to read handwritten digits, with real swift commands and no download."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image

from swift_ext.demo.workspace import FULL_TUNING, LORA, Row, Workspace, accuracy, chat, output_parser

WHICH, PARITY, PARITIES = "Which digit is this?", "Is it odd or even?", ("even", "odd")


def main(argv: Sequence[str]) -> int:
    space = Workspace(output_parser("demo", __doc__, "swift-ext demo").parse_args(argv).output)
    print(f"Working in {space.folder}, where each command leaves its log.", flush=True)
    # These take seconds to import, which `--help` must not wait for.
    from swift_ext.demo import digits, miniature, picture

    phrases = ["user", "assistant", WHICH, PARITY, *PARITIES]
    miniature.build("keye_vl", space.folder / "miniature", vision={"hidden_size": 64}, init_std=0.1, phrases=phrases)
    training, held_out = digits.load()
    seen, unseen = ([(space.write_image(d.name, d.image), d.value) for d in part] for part in (training, held_out))
    blank = space.write_image("blank", Image.new("L", held_out[0].image.size))
    space.write_rows("digits", _which(seen))
    space.write_rows("digits-and-parity", _which(seen) + _parity(seen))
    which, parity, control = _which(unseen), _parity(unseen), _which([(blank, value) for _, value in unseen])

    (before,) = space.infer("before", "miniature", which)
    tuned = space.train("full", FULL_TUNING)
    adapter = space.train("lora", LORA, model=tuned)
    space.run("merge", "export", adapters=adapter, merge_lora=True, output_dir="merged")
    after, blind, parities = space.infer("after", "merged", which, control, parity)

    figures = [
        ("before_accuracy", "Which digit, before training", accuracy(before, which)),
        ("accuracy", "Which digit, after training", accuracy(after, which)),
        ("blank_accuracy", "Which digit, on blank images (chance is 10%)", accuracy(blind, control)),
        ("parity_accuracy", "Odd or even, which only the adapter taught", accuracy(parities, parity)),
    ]
    print(f"\nAccuracy on {len(held_out)} held-out digits (UCI handwritten digits, via scikit-learn)")
    print(*(f"  {label:<46}{value:>7.1%}" for _, label, value in figures), sep="\n")
    picture.draw_predictions(held_out, after).save(space.output / "predictions.png")
    space.write_results({**{key: value for key, _, value in figures}, "held_out": len(held_out)})
    print(f"Wrote {space.output / 'predictions.png'}")
    return 0


def _which(examples: Sequence[tuple[str, int]]) -> list[Row]:
    return [chat(f"<image>{WHICH}", str(value), images=[path]) for path, value in examples]


def _parity(examples: Sequence[tuple[str, int]]) -> list[Row]:
    return [chat(f"<image>{PARITY}", PARITIES[value % 2], images=[path]) for path, value in examples]
