"""Races of real `swift sft` jobs: each variant trains one epoch on the same rows, in turn, several times."""

from __future__ import annotations

import json
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from swift.model import get_model_processor
from swift.template import Template, get_template

import swift_ext
from benchmarks import models, workloads
from benchmarks.workloads import Row
from swift_ext.bridge.templates.encoded import row_plan
from swift_ext.geometry.load import Load, RowSize
from swift_ext.geometry.packing import Group
from swift_ext.geometry.segments import prefix_tree
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.trees import find_groups
from tests import jobs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32
SHARED_ROWS = 32
JOB = {
    "tuner_type": "lora",
    "lora_rank": models.LORA_RANK,
    "lora_dropout": 0,
    "gradient_checkpointing": True,
    "attn_impl": "sdpa",
    "torch_dtype": str(DTYPE).removeprefix("torch."),
    "fp16": False,
    "num_train_epochs": 1,
    "gradient_accumulation_steps": 1,
    "save_strategy": "no",
    "strict": True,
    "check_model": False,
    "report_to": "none",
    "add_version": False,
    # On a CPU the job's own seconds are counted, so it must decode its media itself.
    "dataloader_num_workers": 1 if DEVICE == "cuda" else 0,
    "callbacks": "timer",
    "external_plugins": Path(__file__).parent / "plugin" / "timer.py",
}


@dataclass(frozen=True)
class Variant:
    options: dict[str, Any]
    env: dict[str, Any] = field(default_factory=dict)
    empties: Path | None = None
    """A folder to delete before each run."""


STOCK_LAYERS = {"SWIFT_EXT_LEAN_LAYERS": 0, "SWIFT_EXT_FUSED_LAYERS": 0, "SWIFT_EXT_ACTIVATION_GB": 0}


def timed(work: Callable[[], object]) -> float:
    """Seconds on a GPU. On a CPU, this process's own seconds."""
    if DEVICE == "cpu":
        began = time.process_time()
        work()
        return time.process_time() - began
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def template_of(checkpoint: Path, model_type: str | None = None, **options: object) -> Template:
    swift_ext.register()
    template = get_template(get_model_processor(str(checkpoint), model_type=model_type, load_model=False)[1], **options)
    template.set_mode("train")
    return template


def shared_pack(template: Template, rows: Sequence[Row]) -> dict[str, Any]:
    """All `rows` as one batch, grouped as training groups them."""
    planned = [template.plan(row) for row in rows]
    plans = [*map(row_plan, planned)]
    starts = [Tokens.of(plan).shareable() for plan in plans]
    groups = find_groups(starts, [*map(len, plans)], SHARED_ROWS, sum(map(len, plans)), seed=0)
    for group in groups:
        for index, shared in zip(group.rows, (0, *group.shared), strict=True):
            planned[index]["shared"] = shared
            template.load(planned[index])
    return template.data_collator([planned[index] for group in groups for index in group.rows])


def summary(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


class Race:
    joined_frames = True
    """Whether the frames of a clip attend to each other in the tower."""
    decoder = models.SMALL

    def __init__(self, folder: Path, rows: list[Row], sizes: models.Sizes | None = None) -> None:
        self.folder = folder
        template = self.template(self.build(replace(models.SMALL, layers=1)))
        self.plans = [row_plan(template.plan(row)) for row in rows]
        self.tokens = sum(map(len, self.plans))
        self.alone = self.load([Group((row,)) for row in range(len(rows))])
        self.sizes = sizes or models.scaled_for(self.alone, self.decoder)
        shutil.rmtree(folder / "model")
        self.model = self.build(self.sizes)
        self.dataset = workloads.write(folder / "rows.jsonl", rows)
        by_length = sorted(range(len(rows)), key=lambda index: len(self.plans[index]))
        self.sorted = workloads.write(folder / "sorted.jsonl", [rows[index] for index in by_length])
        self.results: dict[str, list[dict[str, float]]] = {}

    def build(self, sizes: models.Sizes) -> Path:
        return models.build_keye(sizes, self.folder / "model")

    def template(self, checkpoint: Path) -> Template:
        return template_of(checkpoint)

    def load(self, groups: Sequence[Group]) -> Load:
        """What an epoch of these prefix trees computes."""
        lengths, shared, unshared = [], [], []
        for group in groups:
            for row, common in zip(group.rows, (0, *group.shared), strict=True):
                plan = self.plans[row]
                lengths.append(len(plan))
                shared.append(common)
                unshared.append(replace(plan, spans=[span for span in plan.spans if span.start >= common]))
        size, decoder = RowSize.of(unshared, self.joined_frames), Load.of(prefix_tree(lengths, shared)[0])
        return replace(decoder, supervised=size.supervised, patches=size.patches, patch_pairs=size.patch_pairs)

    def shared_load(self, most_rows: int) -> Load:
        starts = [Tokens.of(plan).shareable() for plan in self.plans]
        return self.load(find_groups(starts, [*map(len, self.plans)], most_rows, self.max_length, seed=0))

    @property
    def max_length(self) -> int:
        """As in the shipped configs for images and for video."""
        return 4096 if max(map(len, self.plans)) <= 4096 else 8192

    def tuned(self, name: str, base: Variant) -> dict[str, Variant]:
        """Batch size 1, and batches of 4 in order of length: the best that length grouping can do."""
        grouped = {"dataset": self.sorted, "dataset_shuffle": False, "train_dataloader_shuffle": False}
        return {
            f"{name}, batch 1": base,
            f"{name}, grouped": replace(base, options={**base.options, **grouped, "per_device_train_batch_size": 4}),
        }

    def run(self, variants: dict[str, Variant], repeats: int) -> None:
        for _ in range(repeats):
            for name, variant in variants.items():
                if not self._beaten(name):
                    self.results.setdefault(name, []).append(self.job(variant))
                    print(f"  {self.folder.name}: {name}: {self.results[name][-1]['seconds']:.1f} s", flush=True)

    def _beaten(self, name: str) -> bool:
        """Of two ways to tune a baseline, the one that is slower in the first round runs no more."""
        rivals = self._named(name.partition(",")[0])
        return name in self.results and self.results[name][0]["seconds"] > min(r[0]["seconds"] for r in rivals)

    def _named(self, name: str) -> list[list[dict[str, float]]]:
        return [runs for each, runs in self.results.items() if each.partition(",")[0] == name]

    def options(self, variant: Variant) -> dict[str, Any]:
        options = {**JOB, "model": self.model, "dataset": self.dataset, "output_dir": self.folder / "out"}
        return options | {"max_length": self.max_length} | variant.options

    def job(self, variant: Variant) -> dict[str, float]:
        measured = self.measure("sft", variant)
        # The peer's template puts a newline after each row, and two more tokens around a clip.
        if measured["tokens"] not in (self.tokens + extra * len(self.plans) for extra in (0, 1, 3)):
            raise RuntimeError(f"{variant} trained on {measured['tokens']} tokens, not {self.tokens}.")
        return measured

    def measure(self, command: str, variant: Variant) -> dict[str, float]:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        if variant.empties:
            shutil.rmtree(variant.empties, ignore_errors=True)
        result = self.folder / "result.json"
        env = {**variant.env, "BENCH_RESULT": result}
        jobs.job(command, folder=self.folder, env=env, deadline=3600, **self.options(variant))
        return json.loads(result.read_text())

    def seconds(self, name: str, clock: str = "seconds") -> list[float]:
        """Of a tuned baseline, those of its faster way."""
        return [run[clock] for run in min(self._named(name), key=lambda runs: runs[0][clock])]

    def speed_up(self, name: str, baseline: str, clock: str = "seconds") -> dict[str, float]:
        """The ratio within each round."""
        return summary([b / a for a, b in zip(self.seconds(name, clock), self.seconds(baseline, clock), strict=False)])

    def report(self) -> dict[str, Any]:
        return {
            "rows": len(self.plans),
            "tokens": self.tokens,
            "sizes": vars(self.sizes),
            "FLOP shares": self.sizes.shares(self.alone),
            "FLOP shares at 8B": models.REAL.shares(self.alone),
            "MiB added": {name: max(run["added_bytes"] for run in runs) / 2**20 for name, runs in self.results.items()},
            "tokens per second": {
                name: summary([self.tokens / run["seconds"] for run in runs]) for name, runs in self.results.items()
            },
        }
