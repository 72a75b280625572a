"""Teach a miniature Keye-VL to read digits by reward alone: GRPO never shows it a right answer."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path

from swift_ext import SetupError, metrics
from swift_ext.demo import digits, miniature
from swift_ext.demo.workspace import FULL_TUNING, Row, Workspace, chat, output_parser

QUESTION = "Which digit is this?"
GRPO = Path(__file__).resolve().with_suffix(".yaml")
FORMAT_STEPS = 60


def write_prompts(space: Workspace, drawn: Sequence[digits.Digit]) -> list[Row]:
    """Rows without a reply. Only the reward reads `solution`."""
    return [
        chat(f"<image>{QUESTION}", images=[space.write_image(digit.name, digit.image)], solution=str(digit.value))
        for digit in drawn
    ]


def main() -> None:
    space, rng = Workspace(output_parser("reward", __doc__).parse_args().output), random.Random(0)
    phrases = ["user", "assistant", QUESTION]
    miniature.build("keye_vl", space.folder / "miniature", vision={"hidden_size": 64}, init_std=0.1, phrases=phrases)
    prompts, held_out = (write_prompts(space, drawn) for drawn in digits.load())
    space.write_rows("prompts", prompts)

    # A reward teaches only what the model sometimes does. Random labels teach it to answer with a digit, and no more.
    guesses = [chat(f"<image>{QUESTION}", str(rng.randrange(10)), images=row["images"]) for row in prompts]
    schedule = {"max_steps": FORMAT_STEPS, "warmup_steps": 10, "lr_scheduler_type": "constant_with_warmup"}
    start = space.train("format", FULL_TUNING, dataset=space.write_rows("guesses", guesses), **schedule)
    space.run("grpo", "rlhf", str(GRPO), model=start, output_dir="grpo")
    (tuned,) = (space.folder / "grpo").glob("checkpoint-*")

    before, after = (
        metrics.score("exact", space.infer(name, model, held_out)[0], held_out).value
        for name, model in (("before", start), ("after", f"grpo/{tuned.name}"))
    )
    history = json.loads((tuned / "trainer_state.json").read_text())["log_history"]
    rewards = [line["reward"] for line in history if "reward" in line]
    print(f"\nMean reward during GRPO: {' '.join(f'{reward:.2f}' for reward in rewards)}")
    print(
        f"Accuracy on {len(held_out)} held-out digits (chance is 10%)\n  Before {before:>7.1%}\n  After  {after:>7.1%}"
    )
    space.write_results({"before_accuracy": before, "accuracy": after, "rewards": rewards, "held_out": len(held_out)})


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
