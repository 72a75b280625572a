"""GRPO and DPO on pages of about 1,240 tokens: each prompt computed once, against ms-swift's built-in `qwen3_vl`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from benchmarks.qwen import UNCHECKPOINTED, QwenRace, ours
from benchmarks.training import Variant, summary
from benchmarks.workloads import Maker

GROUP = 8
STEPS = 2
COMPLETION_TOKENS = (20, 200)

Flags = dict[str, object]


class _Race(QwenRace):
    """Of real `swift rlhf` jobs, which must all take as many steps and sample as many tokens."""

    def job(self, variant: Variant) -> dict[str, float]:
        measured = self.measure("rlhf", replace(variant, options={**variant.options, "callbacks": "rlhf_timer"}))
        work = {(run["steps"], run["tokens"]) for runs in [[measured], *self.results.values()] for run in runs}
        if len(work) > 1:
            raise RuntimeError(f"{variant} did other work than its rivals. Their steps and sampled tokens: {work}.")
        return measured

    def figures(self, flags: Flags, step: int, our_batch: int, repeats: int) -> dict[str, object]:
        """The built-in takes a `step` of rows as one batch."""
        variants = {UNCHECKPOINTED: self.built_in(**flags, **_batches(step, step), gradient_checkpointing=False)}
        shared = ours(packing=False, SHARE_PREFIX=GROUP)
        variants["ours"] = replace(shared, options={**shared.options, **flags, **_batches(our_batch, step)})
        self.run(variants, repeats)
        seconds = {name: summary([run["seconds"] for run in runs]) for name, runs in self.results.items()}
        return {"seconds": seconds, f"ours against the {UNCHECKPOINTED}": self.speed_up("ours", UNCHECKPOINTED)}


def _batches(size: int, step: int) -> Flags:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": step // size}


def grpo(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Whole steps of one group: rollouts from transformers, rewards, every pass and the update."""
    figures: dict[str, object] = {}
    for tokens in COMPLETION_TOKENS:
        maker = Maker(folder / f"grpo-{tokens}")
        rows = []
        for _ in range(STEPS * scale):
            rows.append(maker.row(maker.text(10, 10), maker.text(tokens, tokens), images=[maker.page()]))
        flags: Flags = {"rlhf_type": "grpo", "reward_funcs": "checksum", "num_generations": GROUP, "beta": 0.04}
        flags["max_completion_length"] = tokens
        figures[f"completions of {tokens}"] = _Race(maker.folder, rows).figures(flags, GROUP, GROUP, repeats)
    return figures


def dpo(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Steps of two pairs, with the reference's pass."""
    figures: dict[str, object] = {}
    for tokens in COMPLETION_TOKENS:
        maker = Maker(folder / f"dpo-{tokens}")
        rows = []
        for _ in range(2 * STEPS * scale):
            # The end token is one of a reply's.
            chosen, rejected = maker.text(tokens - 1, tokens - 1), maker.text(tokens - 1, tokens - 1)
            rows.append({**maker.row(maker.text(10, 10), chosen, images=[maker.page()]), "rejected_response": rejected})
        figures[f"completions of {tokens}"] = _Race(maker.folder, rows).figures({"rlhf_type": "dpo"}, 2, 1, repeats)
    return figures
