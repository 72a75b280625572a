"""GRPO and DPO on a page of about 1,240 tokens: each prompt computed once, against the unshared path at its best."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from benchmarks.training import JOB, Race, Variant, summary
from benchmarks.workloads import Maker
from tests import jobs

GROUP = 8
COMPLETION_TOKENS = (20, 200)
SHARING = {"SWIFT_EXT_SHARE_PREFIX": GROUP}


class _Race(Race):
    """Of real `swift rlhf` jobs, which must all train on as many tokens."""

    def job(self, variant: Variant) -> dict[str, float]:
        result = self.folder / "result.json"
        options = {**JOB, "external_plugins": Path(__file__).parent / "plugin" / "step_timer.py"}
        # Without workers, decoding the media is timed too.
        options.update(model=self.model, dataset=self.dataset, output_dir=self.folder / "out", dataloader_num_workers=0)
        env = {**variant.env, "BENCH_RESULT": result}
        jobs.job("rlhf", folder=self.folder, env=env, deadline=3600, **options | variant.options)
        measured: dict[str, float] = json.loads(result.read_text())
        if others := {run["tokens"] for runs in self.results.values() for run in runs} - {measured["tokens"]}:
            raise RuntimeError(f"{variant} trained on {measured['tokens']} tokens, not {others.pop()}.")
        return measured

    def figures(self, unshared: dict[str, dict[str, Any]], shared: dict[str, Any], repeats: int) -> dict[str, Any]:
        """`unshared` holds the flags of each way to tune the baseline."""
        variants = {f"unshared, {name}": Variant(options) for name, options in unshared.items()}
        self.run({**variants, "shared": Variant(shared, SHARING)}, repeats)
        seconds = {name: summary([run["seconds"] for run in runs]) for name, runs in self.results.items()}
        return {"seconds": seconds, "shared against unshared": self.speed_up("shared", "unshared")}


def _batches(size: int, step: int) -> dict[str, int]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": step // size}


def grpo(folder: Path, scale: int, repeats: int) -> dict[str, Any]:
    """Whole steps of one group: rollouts from transformers, rewards, every pass and the update."""
    figures = {}
    for tokens in COMPLETION_TOKENS:
        maker = Maker(folder / f"grpo-{tokens}")
        rows = [maker.row(maker.text(10, 10), maker.text(tokens, tokens), images=[maker.page()]) for _ in range(scale)]
        flags = {"rlhf_type": "grpo", "reward_funcs": "checksum", "num_generations": GROUP, "beta": 0.04}
        flags["max_completion_length"] = tokens
        unshared = {f"batch {size}": {**flags, **_batches(size, GROUP)} for size in (1, GROUP)}
        race = _Race(maker.folder, rows)
        figures[f"completions of {tokens}"] = race.figures(unshared, {**flags, **_batches(GROUP, GROUP)}, repeats)
    return figures


def dpo(folder: Path, scale: int, repeats: int) -> dict[str, Any]:
    """Steps of two pairs, with the reference's pass."""
    figures = {}
    for tokens in COMPLETION_TOKENS:
        maker = Maker(folder / f"dpo-{tokens}")
        # The end token is one of a reply's.
        replies = [(maker.text(tokens - 1, tokens - 1), maker.text(tokens - 1, tokens - 1)) for _ in range(2 * scale)]
        rows = [
            {**maker.row(maker.text(10, 10), chosen, images=[maker.page()]), "rejected_response": rejected}
            for chosen, rejected in replies
        ]
        unshared = {f"batch {size}": {"rlhf_type": "dpo", **_batches(size, 2)} for size in (1, 2)}
        figures[f"completions of {tokens}"] = _Race(maker.folder, rows).figures(unshared, unshared["batch 1"], repeats)
    return figures
