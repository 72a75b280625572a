"""The plan before launch: a job's costs in words, whether it fits a card, and the smallest change that would."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import combinations, product

import numpy as np

from swift_ext.bridge.datasets.job import Job
from swift_ext.bridge.training.costs import accumulation, describe_step
from swift_ext.check.estimate import Estimate

RATES = (450e12, 60e12)
"""Assumed FLOPs a second on one GPU: an H100 that recomputes nothing, and a 24 GB card that recomputes everything."""
GIGABYTE = 2**30
"""As cards are sold: one of 80 GB holds about 85 billion bytes."""
MOST_GPUS = 64


@dataclass(frozen=True)
class Plan:
    """docs/check.md describes each field."""

    gpus: int
    steps: int
    memory_bytes: dict[str, int]
    flops: float
    hours: tuple[float, float]
    fits: bool | None
    change: str | None
    lines: dict[str, str]


@dataclass(frozen=True)
class _Change:
    """Other values for some flags, another number of GPUs, or no kept activations."""

    flags: dict[str, object]
    gpus: int | None = None
    recompute: bool = False

    def applied(self, estimate: Estimate) -> Estimate:
        kept = 0 if self.recompute else estimate.activation_bytes
        return replace(estimate.changed(**self.flags), ranks=self.gpus or estimate.ranks, activation_bytes=kept)

    def __str__(self) -> str:
        words = [f"--{name} {str(value).lower()}" for name, value in self.flags.items()]
        words += ["SWIFT_EXT_ACTIVATION_GB=auto"] * self.recompute
        return " ".join(words) + (f" on {self.gpus} GPUs" if self.gpus else "")


def obstacle_to_plan(job: Job) -> str:
    """Why a job has no plan, or "" if it has."""
    tuner = job.args.tuner_type
    if getattr(job.args, "rlhf_type", None) == "grpo":
        return "the costs of GRPO depend on what the model will write"
    return "" if tuner in ("lora", "full") else f"the costs of --tuner_type {tuner} are not known"


def plan(estimate: Estimate, card_gb: float | None) -> Plan:
    """`card_gb` is each GPU's memory, if the user gave it."""
    args, ranks, memory = estimate.args, estimate.ranks, estimate.memory
    batch = args.per_device_train_batch_size * accumulation(args, ranks) * ranks
    fast, slow = (estimate.flops / rate / ranks / 3600 for rate in RATES)
    parts = ", ".join(f"{name} {each / GIGABYTE:.1f}" for name, each in asdict(memory).items())
    more = " Training fills spare memory to recompute less." if estimate.activation_bytes is None else ""
    gpus = "1 GPU" if ranks == 1 else f"{ranks} GPUs"
    lines = {
        "Steps": f"{estimate.steps:,} of the optimiser, each of up to {describe_step(batch, args.packing)}, on {gpus}.",
        "Memory": f"Computed, not measured: {memory.total / GIGABYTE:.1f} GB on each GPU at the largest batch, of "
        f"{estimate.largest.tokens:,} tokens ({parts}).{more if args.gradient_checkpointing else ''}",
        "Time": f"Computed, not measured: {estimate.flops:.2g} FLOPs, or {_hours(fast)} to {_hours(slow)} hours at "
        f"{RATES[0] / 1e12:.0f} to {RATES[1] / 1e12:.0f} TFLOP/s for each GPU.",
    }
    fits = change = None
    if card_gb:
        fits = estimate.card_bytes <= card_gb * GIGABYTE
        lines["Fit"] = f"It {'fits' if fits else 'does not fit'} {gpus} of {card_gb:g} GB: it needs {_needs(estimate)}."
        if not fits:
            change, advice = _advice(estimate, card_gb * GIGABYTE)
            lines["Fit"] += f" {advice}"
    counts = {name: round(each) for name, each in {**asdict(memory), "total": memory.total}.items()}
    return Plan(ranks, estimate.steps, counts, estimate.flops, (fast, slow), fits, change, lines)


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else np.format_float_positional(hours, 2, fractional=False, trim="-")


def _needs(estimate: Estimate) -> str:
    return f"{estimate.card_bytes / GIGABYTE:.1f} GB with CUDA's own"


def _advice(estimate: Estimate, card_bytes: float) -> tuple[str | None, str]:
    """The mildest changes that fit, and a sentence about them. Of sets as mild, it takes the smallest."""
    kinds = [kind for kind in _kinds_of_change(estimate) if kind]
    for last in range(len(kinds)):
        # The strongest of each kind tells at once whether any set up to this kind fits.
        if _changed(estimate, [kind[-1] for kind in kinds[: last + 1]]).card_bytes > card_bytes:
            continue
        for milder in (each for count in range(last + 1) for each in combinations(kinds[:last], count)):
            for changes in product(kinds[last], *milder):
                if (found := _changed(estimate, list(changes))).card_bytes <= card_bytes:
                    words = " ".join(map(str, (*changes[1:], changes[0])))
                    return words, f"The smallest change that fits is {words}, which needs {_needs(found)}."
    return None, (
        "No change of batch, sharding or tuner fits. Shorten the longest rows, with lower media limits or a lower "
        "--max_length, or take a smaller model."
    )


def _changed(estimate: Estimate, changes: list[_Change]) -> Estimate:
    for change in changes:
        estimate = change.applied(estimate)
    return estimate


def _kinds_of_change(estimate: Estimate) -> Iterator[list[_Change]]:
    """First what costs only time, then what changes the training, then more hardware. Each kind is mildest first."""
    args, ranks, setup = estimate.args, estimate.ranks, estimate.memory_model.settings
    yield [_Change({}, recompute=True)] if estimate.activation_bytes else []
    yield [] if setup.checkpointing else [_Change({"gradient_checkpointing": True})]
    yield [_Change({"attn_impl": "sdpa"})] if setup.eager else []
    size = args.per_device_train_batch_size
    rows = size * accumulation(args, ranks)
    smaller = (each for each in range(size - 1, 0, -1) if rows % each == 0)
    yield [_Change({"per_device_train_batch_size": n, "gradient_accumulation_steps": rows // n}) for n in smaller]
    longest = max(sum(each.lengths) for each in estimate.sizes)
    halves = (estimate.capacity >> times for times in range(1, 6)) if args.packing else ()
    yield [_Change({"packing_length": each}) for each in halves if each >= longest]
    can_shard = not setup.quantised_bits and not args.fsdp
    stages = [stage for stage in (2, 3) if stage > (setup.zero_stage or 0) and ranks > 1 and can_shard]
    yield [_Change({"deepspeed": f"zero{stage}"}) for stage in stages]
    yield [] if args.freeze_vit else [_Change({"freeze_vit": True})]
    lora: dict[str, object] = {"tuner_type": "lora"} if args.tuner_type == "full" else {}
    lora |= {"torch_dtype": "bfloat16"} if setup.weight_bytes > 2 else {}
    yield [_Change(lora)] if lora else []
    quantised = _Change({"quant_method": "bnb", "quant_bits": 4})
    yield [quantised] if setup.quantised_bits != 4 and setup.zero_stage != 3 else []
    counts = (count for count in (2, 4, 8, 16, 32, MOST_GPUS) if ranks < count <= len(estimate.sizes) and can_shard)
    yield [_Change({"deepspeed": "zero3"}, gpus=count) for count in counts]
