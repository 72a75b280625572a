"""Measure what sharing a prefix does to held-out accuracy, at equal rows and at equal CPU time."""

from __future__ import annotations

import multiprocessing
import os
import random
import statistics
import time
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from swift_ext.demo import digits, miniature
from swift_ext.demo.workspace import FULL_TUNING, Row, Workspace, accuracy, chat, output_parser
from swift_ext.json_files import read_json, write_json
from swift_ext.launch import swift_command

CELL, CELLS = 28, 6
"""A card is 6 x 6 cells, and Keye makes one token of each."""
ROWS_PER_STEP, HELD_OUT_CARDS = 32, 128
PHRASE = "Tell me the {}"
CHOICES = {
    "digit": list("0123456789"),
    "ink": ["red", "lime", "blue", "yellow", "cyan", "magenta"],
    "paper": ["black", "maroon", "green", "navy", "olive", "purple"],
    "border": ["white", "gray", "orange", "pink", "teal", "brown"],
    "stripes": ["across", "down", "rising", "falling"],
    "shape": ["triangle", "square", "circle"],
    "size": ["small", "medium", "large"],
    "fill": ["hollow", "solid"],
}
STRIPES = {"across": (0, 14, 27, 14), "down": (14, 0, 14, 27), "rising": (0, 27, 27, 0), "falling": (0, 0, 27, 27)}
SIDES, RADII = {"triangle": 3, "square": 4, "circle": 24}, {"small": 7, "medium": 10, "large": 13}


def draw_card(facts: dict[str, str], handwriting: Image.Image, rng: random.Random) -> Image.Image:
    """A border, and within it a digit, a stripe and a shape, each repeated in cells chosen at random."""
    digit = ImageOps.colorize(handwriting.resize((CELL, CELL)), facts["paper"], facts["ink"])
    stripe, shape, empty = (Image.new("RGB", (CELL, CELL), facts["paper"]) for _ in range(3))
    ImageDraw.Draw(stripe).line(STRIPES[facts["stripes"]], "silver", width=4)
    circle, fill = (CELL // 2, CELL // 2, RADII[facts["size"]]), "white" if facts["fill"] == "solid" else None
    ImageDraw.Draw(shape).regular_polygon(circle, SIDES[facts["shape"]], fill=fill, outline="white", width=2)
    card, inner = Image.new("RGB", (CELL * CELLS,) * 2, facts["border"]), range(CELL, CELL * (CELLS - 1), CELL)
    for corner in ((x, y) for x in inner for y in inner):
        card.paste(rng.choice((digit, digit, stripe, shape, empty)), corner)
    return card


def write_cards(space: Workspace, name: str, count: int, written: list[digits.Digit]) -> list[Row]:
    """Eight rows for each card. Its facts are drawn independently, so no answer tells another."""
    rng, rows = random.Random(name), []
    for index in range(count):
        digit = written[index % len(written)]
        facts = {**{fact: rng.choice(words) for fact, words in CHOICES.items()}, "digit": str(digit.value)}
        image = space.write_image(f"{name}-{index}", draw_card(facts, digit.image, rng))
        rows += [chat("<image>" + PHRASE.format(fact), answer, images=[image]) for fact, answer in facts.items()]
    return rows


class WarmWorkspace(Workspace):
    """Forks each command from this process, which has imported ms-swift already, and times the training loop."""

    shared = 1

    def warm_up(self) -> None:
        os.environ.update(self.environment())
        import swift.pipelines.infer.infer
        import swift.pipelines.train.sft  # noqa: F401
        import torch

        torch.set_num_threads(1)

    def execute(self, command: str, arguments: list[str], log: Path) -> int:
        process = multiprocessing.get_context("fork").Process(target=self._enter, args=(command, arguments, log))
        process.start()
        process.join()
        return process.exitcode or 0

    def _enter(self, command: str, arguments: list[str], log: Path) -> None:
        import swift.pipelines
        from swift.callbacks import TrainerCallback, callbacks_map

        from swift_ext.bridge.launcher import apply_config

        class CpuClock(TrainerCallback):
            def on_train_begin(self, *_: Any, **__: Any) -> None:
                self.start = time.process_time()

            def on_train_end(self, *_: Any, **__: Any) -> None:
                seconds, packs = time.process_time() - self.start, len(self.trainer.train_dataset)
                write_json(log.with_suffix(".json"), {"cpu_seconds": seconds, "packs": packs})

        callbacks_map["cpu_clock"] = CpuClock
        os.chdir(self.folder)
        os.environ["SWIFT_EXT_SHARE_PREFIX"] = str(self.shared)
        with log.open("wb") as sink:
            os.dup2(sink.fileno(), 1)
            os.dup2(sink.fileno(), 2)
        line = swift_command(command, arguments)[4:]
        line = apply_config(line)
        getattr(swift.pipelines, f"{command}_main")(line)


class Experiment:
    def __init__(self, space: WarmWorkspace, cards: int) -> None:
        training, held_out = digits.load()
        self.space, self.epoch = space, cards * len(CHOICES) // ROWS_PER_STEP
        self.dataset = space.write_rows("cards", write_cards(space, "training", cards, training))
        self.held_out = write_cards(space, "held-out", HELD_OUT_CARDS, held_out)

    def run(self, seed: int, shared: int, steps: int) -> dict[str, Any]:
        """The seed sets the first weights, the groups and their order."""
        space, name = self.space, f"seed{seed}-n{shared}-steps{steps}"
        words = [word for fact, answers in CHOICES.items() for word in (PHRASE.format(fact), *answers)]
        model = space.folder / f"miniature-{seed}"
        phrases = ["user", "assistant", *words]
        miniature.build("keye_vl", model, vision={"num_hidden_layers": 1}, init_std=0.1, seed=seed, phrases=phrases)
        # Each word is a token, so all rows are as long, and this length fits exactly ROWS_PER_STEP of them.
        prefix, rest = CELLS**2 + 8, 8
        space.shared = shared
        tuned = space.train(
            name,
            FULL_TUNING,
            model=model.name,
            dataset=self.dataset,
            packing=True,
            packing_strategy="sequential",
            packing_length=ROWS_PER_STEP // shared * prefix + ROWS_PER_STEP * rest,
            per_device_train_batch_size=1,
            learning_rate=3e-3,
            max_steps=steps,
            seed=seed,
            data_seed=seed,
            callbacks="cpu_clock",
        )
        clock = read_json(space.folder / f"{name}.json")
        if clock["packs"] != self.epoch:
            raise RuntimeError(f"{name} made {clock['packs']} packs, and {ROWS_PER_STEP} rows each is {self.epoch}.")
        (replies,) = space.infer(f"{name}-held-out", tuned, self.held_out, max_new_tokens=2)
        result = {"steps": steps, "cpu_seconds": clock["cpu_seconds"], "accuracy": accuracy(replies, self.held_out)}
        print(f"Seed {seed}, N = {shared}: {result}", flush=True)
        return result


def print_table(runs: dict[str, list[dict[str, Any]]]) -> None:
    print("\n| Run | Steps | CPU seconds | Accuracy | By seed |\n| --- | --- | --- | --- | --- |")
    for name, seeds in runs.items():
        steps, seconds, mean = (statistics.mean(run[k] for run in seeds) for k in ("steps", "cpu_seconds", "accuracy"))
        each = ", ".join(f"{100 * run['accuracy']:.1f}" for run in seeds)
        print(f"| {name} | {steps:.0f} | {seconds:.1f} | {mean:.1%} | {each} |")


def main() -> None:
    parser = output_parser("sharing_accuracy", __doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cards", type=int, default=640, help="training images, a multiple of 4")
    parser.add_argument(
        "--shared", type=int, nargs="*", choices=(2, 4, 8), default=[4, 8], help="values of N besides 1"
    )
    args = parser.parse_args()
    space = WarmWorkspace(args.output)
    space.warm_up()
    experiment = Experiment(space, args.cards)
    runs: dict[str, list[dict[str, Any]]] = {}
    for seed in range(args.seeds):
        unshared = experiment.run(seed, 1, experiment.epoch)
        runs.setdefault("N = 1", []).append(unshared)
        for shared in args.shared:
            same_rows = experiment.run(seed, shared, experiment.epoch)
            steps = round(experiment.epoch * unshared["cpu_seconds"] / same_rows["cpu_seconds"])
            runs.setdefault(f"N = {shared}, equal rows", []).append(same_rows)
            runs.setdefault(f"N = {shared}, equal time", []).append(experiment.run(seed, shared, steps))
    print_table(runs)
    space.write_results(runs)


if __name__ == "__main__":
    main()
