"""A folder in which the demo and the examples write their data and run `swift` commands."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from swift_ext.config import RECIPES
from swift_ext.errors import SetupError
from swift_ext.json_files import read_json, write_json
from swift_ext.launch import swift_command
from swift_ext.outputs import OutputFile, RunFolder, whole_file
from swift_ext.settings import LIMIT_VARIABLES

Row = dict[str, Any]
ScoredRun = dict[str, Any]
"""One entry of `runs` in the JSON that `swift-ext score` writes."""

FULL_TUNING, LORA = RECIPES / "demo.yaml", RECIPES / "demo_lora.yaml"
MARKER = ".made-by-swift-ext"
RESULTS = ("results.json", "predictions.png", "report.html")
NOT_INHERITED = {"NPROC_PER_NODE", "NNODES", "ROOT_IMAGE_DIR", *LIMIT_VARIABLES}
"""What a shell set up for real training may hold, and a miniature's run must not see."""


def inherited() -> dict[str, str]:
    """The user's environment, without what would change a run."""
    return {k: v for k, v in os.environ.items() if k not in NOT_INHERITED and not k.startswith("SWIFT_EXT_")}


def output_parser(name: str, description: str | None, program: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("--output", type=Path, default=Path("output", name), metavar="DIR", help="default: %(default)s")
    return parser


def chat(question: str, answer: str | None = None, **columns: object) -> Row:
    """A row of one question and, if given, its answer."""
    turns = [("user", question), *([("assistant", answer)] if answer else [])]
    return {"messages": [{"role": role, "content": text} for role, text in turns], **columns}


def accuracy(responses: Sequence[str], rows: Sequence[Row]) -> float:
    """The share of responses that are exactly their row's reply."""
    right = [response == row["messages"][-1]["content"] for response, row in zip(responses, rows, strict=True)]
    return sum(right) / len(right)


def exact(run: ScoredRun, question: str | None = None) -> float:
    """A run's share of exact replies: of all rows, or with `--by question`, of those with this value."""
    scores = run["scores"] if question is None else run["by"]["question"][question]["scores"]
    return float(scores["exact"]["value"])


class Workspace:
    """Commands run in `OUTPUT/work`, so every path in a row or a config is relative to it."""

    def __init__(self, output: Path, overwrite: bool = False) -> None:
        """Starts afresh. It deletes no folder that it did not make, and replaces no such file unless `overwrite`."""
        self.output = output.expanduser().resolve()
        self.folder = self.output / "work"
        ran_before = (self.folder / MARKER).is_file()
        if self.folder.exists() and not ran_before:
            raise SetupError(f"{self.folder} exists and is not from an earlier run. Choose another --output.")
        for name in RESULTS:
            OutputFile.claim(self.output / name, overwrite=overwrite or ran_before)
        self._lock = RunFolder(self.output).lock()
        try:
            if ran_before:
                shutil.rmtree(self.folder)
            for name in RESULTS:
                (self.output / name).unlink(missing_ok=True)
            self.folder.mkdir()
            (self.folder / MARKER).touch()
        except OSError as error:
            raise SetupError(f"{self.output} cannot be written ({error}). Choose another --output.") from error

    def write_image(self, name: str, image: Image.Image) -> str:
        path = Path("images", f"{name}.png")
        (self.folder / path.parent).mkdir(exist_ok=True)
        image.save(self.folder / path)
        return str(path)

    def write_rows(self, name: str, rows: Iterable[Row]) -> str:
        (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return f"{name}.jsonl"

    def write_predictions(self, picture: Image.Image) -> None:
        with whole_file(self.output / "predictions.png") as partial:
            picture.save(partial, "PNG")

    def write_results(self, results: Mapping[str, Any]) -> None:
        write_json(self.output / "results.json", results)
        print(f"\nWrote {self.output / 'results.json'}")

    def train(self, name: str, config: Path, **options: object) -> str:
        """Run `swift sft` into the folder `name`, and return its last checkpoint."""
        self.run(name, "sft", str(config), output_dir=name, **options)
        last = max((self.folder / name).glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
        return str(last.relative_to(self.folder))

    def infer(self, name: str, model: str, *datasets: Sequence[Row], **options: object) -> list[list[Any]]:
        """The greedy replies or the embeddings for each dataset, from one command, since each is slow to start."""
        rows = self.write_rows(name, (row for dataset in datasets for row in dataset))
        results = f"{name}-responses.jsonl"
        options = {"temperature": 0, "max_new_tokens": 4, "max_batch_size": 64, **options}
        self.run(name, "infer", model=model, val_dataset=rows, result_path=results, **options)
        with (self.folder / results).open(encoding="utf-8") as lines:
            return [[json.loads(next(lines))["response"] for _ in dataset] for dataset in datasets]

    def score(self, name: str, rows: Iterable[Row], **options: object) -> list[ScoredRun]:
        """Run `swift-ext score` on `rows`. Its runs are the model, then any baseline, then any control."""
        found = f"{name}-scores.json"
        self.run(name, "score", dataset=self.write_rows(name, rows), json=found, **options)
        return list(read_json(self.folder / found)["runs"])

    def run(self, name: str, command: str, *words: str, **options: object) -> None:
        arguments = [*words, *(word for flag, value in options.items() for word in (f"--{flag}", str(value)))]
        print(f"$ swift-ext {command} {shlex.join(arguments)}", flush=True)
        log = self.folder / f"{name}.log"
        if code := self.execute(command, arguments, log):
            print(*log.read_text(encoding="utf-8", errors="replace").splitlines()[-20:], sep="\n", file=sys.stderr)
            raise SetupError(f"`swift-ext {command}` ended with status {code}. Its whole log is in {log}.")

    def execute(self, command: str, arguments: list[str], log: Path) -> int:
        """Run one command with its output in `log`, and return its exit status."""
        ours = [sys.executable, "-m", "swift_ext", command, *arguments]
        with log.open("wb") as sink:
            return subprocess.run(
                ours if command == "score" else swift_command(command, arguments),
                cwd=self.folder,
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.STDOUT,
            ).returncode

    def environment(self) -> dict[str, str]:
        """Offline, with the caches in this folder, and on one CPU thread: a miniature gains nothing from more."""
        cache = str(self.folder / "cache")
        return {
            **inherited(),
            **dict.fromkeys(("USE_HF", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"), "1"),
            **dict.fromkeys(("MODELSCOPE_CACHE", "HF_HOME", "XDG_CACHE_HOME"), cache),
            "CUDA_VISIBLE_DEVICES": "",
            "TOKENIZERS_PARALLELISM": "false",
        }
