"""Does `swift-ext audit` find wrong labels? SmolVLM and its recipe on the SET cards, with 5% of the replies changed.

Each step is a real command. One that has its output in the folder already is not run again.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

CARDS = Path(__file__).resolve().parents[2] / "shared" / "data" / "set-cards"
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


class Experiment:
    def __init__(self, cards: Path, folder: Path) -> None:
        self.cards, self.folder = cards.resolve(), folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def swift_ext(self, *words: object) -> None:
        command = [sys.executable, "-m", "swift_ext", *map(str, words)]
        subprocess.run(command, cwd=self.folder, env={**os.environ, "ROOT_IMAGE_DIR": str(self.cards)}, check=True)

    def true_rows(self) -> list[dict]:
        return [json.loads(line) for line in (self.cards / "train.jsonl").read_text().splitlines()]

    def train(self, name: str, rows: list[dict], seed: int) -> Path:
        """Train the recipe on `rows`, and return the last checkpoint."""
        dataset, last = self.folder / f"{name}.jsonl", self.folder / name / "last-checkpoint"
        finished = self.folder / f"{name}.finished"
        if not finished.exists():
            dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
            places = ["--dataset", dataset, "--output_dir", name, "--add_version", "false", "--overwrite"]
            self.swift_ext("sft", "smolvlm_lora", *places, "--seed", seed, "--data_seed", seed, "--report_to", "none")
            finished.touch()
        return last.resolve()

    def suspects(self, name: str) -> list[int]:
        """The lines of a run's rows, most suspect first."""
        result = self.folder / f"{name}.audit.json"
        self.swift_ext("audit", name, "--json", result)
        return [row["line"] for row in json.loads(result.read_text())["rows"]]

    def score(self, checkpoints: list[Path]) -> None:
        """Print each checkpoint's score on the test cards. `score` keeps its replies, so a second time is quick."""
        flags = ["--dataset", self.cards / "test.jsonl", "--metric", "exact", "--json", "scores.json"]
        self.swift_ext("score", "--adapters", *checkpoints[:-1], "--against", checkpoints[-1], *flags)


def main() -> int:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("--cards", type=Path, default=CARDS, help="the folder with train.jsonl, test.jsonl and images")
    parser.add_argument("--output", type=Path, default=Path("output/experiments/wrong_labels"))
    options = parser.parse_args()
    if not (options.cards / "train.jsonl").is_file():
        sys.exit(f"The photographs of SET cards are not in {options.cards}. Name their folder with --cards.")
    experiment = Experiment(options.cards, options.output)

    changed, checkpoints = {}, []
    for seed in SEEDS:
        rows = experiment.true_rows()
        changed[seed] = change_replies(rows, seed)
        checkpoints.append(experiment.train(f"seed-{seed}", rows, seed))
    # With every changed reply mended, the three seeds have the same rows.
    checkpoints.append(experiment.train("mended", experiment.true_rows(), SEEDS[0]))
    lists = {seed: experiment.suspects(f"seed-{seed}") for seed in SEEDS}
    experiment.score(checkpoints)

    found = 0
    for seed, lines in lists.items():
        places = sorted(lines.index(line) + 1 for line in changed[seed])
        in_tenth = sum(place <= len(lines) / 10 for place in places)
        found += in_tenth
        print(f"Seed {seed}: {in_tenth} of {len(places)} are in the first tenth of {len(lines)}. Places: {places}")
    total = sum(map(len, changed.values()))
    print(f"In all: {found} of {total} changed rows ({found / total:.0%}), where {WANTED:.0%} are wanted.")
    return int(found < WANTED * total)
