"""Teach a miniature Keye-VL 1.5 which way a shape moves, and show that it needs the frames in order."""

from __future__ import annotations

import json
import random
import sys

from PIL import Image, ImageDraw

from swift_ext import SetupError
from swift_ext.demo import miniature
from swift_ext.demo.workspace import FULL_TUNING, Row, Workspace, accuracy, chat, output_parser
from swift_ext.families.keye.family import SYSTEM

QUESTION, DIRECTIONS = "Which way does it move?", ("left", "right")
SIDE, FRAMES = 56, 4
TRAINING_CLIPS, HELD_OUT_CLIPS, STEPS = 800, 400, 320


def draw_clip(rng: random.Random) -> list[Image.Image]:
    """A shape of any kind, size, colour, height and speed, moving right."""
    radius, speed = rng.randint(6, 10), rng.randint(5, 11)
    x, y = rng.randint(radius, SIDE - radius - speed * (FRAMES - 1)), rng.randint(radius, SIDE - radius)
    sides, colour = rng.choice((3, 4, 16)), tuple(rng.randint(128, 255) for _ in range(3))
    frames = [Image.new("RGB", (SIDE, SIDE)) for _ in range(FRAMES)]
    for index, frame in enumerate(frames):
        ImageDraw.Draw(frame).regular_polygon((x + speed * index, y, radius), sides, fill=colour)
    return frames


def write_clips(space: Workspace, name: str, count: int, rng: random.Random) -> list[Row]:
    """Every other clip is played backwards, so the frames say nothing about the answer, and their order everything."""
    rows = []
    for clip in range(count):
        frames = [space.write_image(f"{name}-{clip}-{index}", frame) for index, frame in enumerate(draw_clip(rng))]
        direction = DIRECTIONS[clip % 2]
        rows.append(chat(f"<video>{QUESTION}", direction, videos=[frames if direction == "right" else frames[::-1]]))
    return rows


def main() -> None:
    space, rng = Workspace(output_parser("motion", __doc__).parse_args().output), random.Random(0)
    phrases = ["system", "user", "assistant", SYSTEM, QUESTION, *DIRECTIONS]
    miniature.build("keye_vl_1_5", space.folder / "miniature", init_std=0.1, phrases=phrases)
    dataset = space.write_rows("clips", write_clips(space, "training", TRAINING_CLIPS, rng))
    in_order = write_clips(space, "held-out", HELD_OUT_CLIPS, rng)
    shuffled = [{**row, "videos": [rng.sample(row["videos"][0], FRAMES)]} for row in in_order]

    # The checkpoint keeps these limits, so `swift infer` is not told them.
    limits = json.dumps({"video_min_pixels": SIDE**2, "video_max_pixels": SIDE**2})
    tuned = space.train("full", FULL_TUNING, dataset=dataset, max_steps=STEPS, model_kwargs=limits)
    replies, control = space.infer("after", tuned, in_order, shuffled)

    results = {"accuracy": accuracy(replies, in_order), "shuffled_accuracy": accuracy(control, shuffled)}
    print(f"\nAccuracy on {HELD_OUT_CLIPS} held-out clips (chance is 50%)")
    print(f"  Frames in order  {results['accuracy']:>7.1%}\n  Frames shuffled  {results['shuffled_accuracy']:>7.1%}")
    space.write_results({**results, "held_out": HELD_OUT_CLIPS})


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
