"""Real commands on the photographs of SET cards. A run that has finished in the folder is not run again."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

CARDS = Path(__file__).resolve().parents[2] / "shared" / "data" / "set-cards"
A_THIRD = 108
"""The rows of 27 of the 81 cards."""


class Cards:
    def __init__(self, argv: Sequence[str], description: str | None) -> None:
        parser = argparse.ArgumentParser("python -m experiments NAME", description=description)
        parser.add_argument("--cards", type=Path, default=CARDS, help="has train.jsonl, test.jsonl and the images")
        parser.add_argument("--output", type=Path, default=Path("output/experiments/cards"))
        options = parser.parse_args(argv)
        if not (options.cards / "train.jsonl").is_file():
            sys.exit(f"The photographs of SET cards are not in {options.cards}. Name their folder with --cards.")
        self.cards, self.folder = options.cards.resolve(), options.output.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def swift_ext(self, *words: object, check: bool = True, **variables: str) -> int:
        command = [sys.executable, "-m", "swift_ext", *map(str, words)]
        environment = {**os.environ, "ROOT_IMAGE_DIR": str(self.cards), **variables}
        return subprocess.run(command, cwd=self.folder, env=environment, check=check).returncode

    def rows(self, split: str = "train") -> list[dict]:
        return [json.loads(line) for line in (self.cards / f"{split}.jsonl").read_text().splitlines()]

    def write(self, name: str, rows: list[dict]) -> Path:
        path, text = self.folder / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return path

    def train(self, name: str, *flags: object, **variables: str) -> Path:
        """Train SmolVLM's recipe, and return the last checkpoint."""
        finished = self.folder / f"{name}.finished"
        if not finished.exists():
            places = ["--output_dir", name, "--add_version", "false", "--overwrite", "--report_to", "none"]
            self.swift_ext("sft", "smolvlm_lora", *flags, *places, **variables)
            finished.touch()
        return (self.folder / name / "last-checkpoint").resolve()

    def tuned_on_a_third(self) -> Path:
        """In llama.cpp's layout, which the checkpoint remembers."""
        return self.train("third", "--dataset", self.write("third", self.rows()[:A_THIRD]), LLAMA_CPP_LAYOUT="1")
