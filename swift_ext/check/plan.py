"""The plan before launch: a job's costs in words, whether it fits a card, and the smallest change that would."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import combinations, product

from swift_ext.bridge.training.costs import accumulation, describe_step
from swift_ext.check.estimate import Estimate
from swift_ext.job import Job

RATES = (450e12, 60e12)
"""Assumed FLOPs a second on one GPU: an H100 that recomputes nothing, and a 24 GB card that recomputes everything."""
GIGABYTE = 2**30
"""As cards are sold: one of 80 GB holds about 85 billion bytes."""
WORTH_NAMING = 0.7
"""What long rows can do is named if it brings the memory down to this share."""
GPU_COUNTS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Plan:
    """docs/check.md describes each field."""

    gpus: int
    steps: int
    memory_bytes: dict[str, int]
    host_bytes: int
    flops: float
    hours: tuple[float, float]
    fits: bool | None
    change: str | None
    lines: dict[str, str]


@dataclass(frozen=True)
class _Change:
    """Other values for some flags, another number of GPUs, or no saved activations."""

    flags: dict[str, object]
    gpus: int | None = None
    recompute: bool = False

    def applied(self, estimate: Estimate) -> Estimate:
        kept = 0 if self.recompute else estimate.activation_bytes
        return replace(estimate.changed(**self.flags), ranks=self.gpus or estimate.ranks, activation_bytes=kept)

    def __str__(self) -> str:
        words = [f"--{name} {str(value).lower()}" for name, value in self.flags.items()]
        if self.recompute:
            words.append("SWIFT_EXT_ACTIVATION_GB=auto")
        if self.gpus:
            words.append(f"on {self.gpus} GPUs")
        return " ".join(words)


def obstacle_to_plan(job: Job) -> str:
    """Why a job has no plan, or "" if it has."""
    if job.method == "grpo":
        return "the costs of GRPO depend on what the model will write"
    if job.proof:
        return f"the costs of a model under {job.family} are not known"
    if job.tuner not in ("lora", "full"):
        return f"the costs of --tuner_type {job.tuner} are not known"
    return ""


def plan(estimate: Estimate, card_gb: float | None) -> Plan:
    """`card_gb` is each GPU's memory, if the user gave it."""
    estimate, ranks = replace(estimate, card=card_gb * GIGABYTE if card_gb else math.inf), estimate.ranks
    gpus = "1 GPU" if ranks == 1 else f"{ranks} GPUs"
    fastest, slowest = (estimate.flops / rate / ranks / 3600 for rate in RATES)
    lines = {
        "Steps": f"{_steps(estimate)}, on {gpus}.",
        "Memory": _memory(estimate),
        "Time": f"Computed, not measured: {estimate.flops:.2g} FLOPs, or {_durations(fastest, slowest)} "
        f"at {RATES[0] / 1e12:.0f} to {RATES[1] / 1e12:.0f} TFLOP/s for each GPU.",
    }
    fits = change = None
    if card_gb:
        fits = estimate.card_bytes <= estimate.card
        verb = "fits" if fits else "does not fit"
        lines["Fit"] = f"It {verb} {gpus} of {card_gb:g} GB: it needs {_needs(estimate)}."
        if not fits:
            change, advice = _advice(estimate)
            lines["Fit"] += f" {advice}"
        elif estimate.args.gradient_checkpointing and estimate.activation_bytes is None:
            filled = estimate.auto_memory.total / GIGABYTE
            lines["Fit"] += f" With the activations that it then saves, its tensors take about {filled:.1f} GB."
    memory_bytes = {name: round(size) for name, size in asdict(estimate.memory).items()}
    memory_bytes["total"] = round(estimate.memory.total)
    host_bytes, hours = round(estimate.host_bytes), (fastest, slowest)
    return Plan(ranks, estimate.steps, memory_bytes, host_bytes, estimate.flops, hours, fits, change, lines)


def _steps(estimate: Estimate) -> str:
    args, ranks = estimate.args, estimate.ranks
    step_size = args.per_device_train_batch_size * accumulation(args, ranks) * ranks
    return f"{estimate.steps:,} of the optimiser, each of up to {describe_step(step_size, args.packing)}"


def _memory(estimate: Estimate) -> str:
    sizes = {name: round(size / GIGABYTE, 1) for name, size in asdict(estimate.memory).items()}
    parts = ", ".join(f"{name} {size}" for name, size in sizes.items() if size)
    sentence = (
        f"Computed, not measured: {max(estimate.memory.total / GIGABYTE, 0.1):.1f} GB on each GPU at the largest "
        f"batch, of {estimate.largest.tokens:,} tokens"
    )
    sentence += f" ({parts})." if parts else "."
    if estimate.relief.is_relieved:
        sentence += f" To save memory, {estimate.relief.describe_relief(estimate.host_bytes / GIGABYTE)}."
    elif (least := replace(estimate, card=0)).memory.total < WORTH_NAMING * estimate.memory.total:
        sentence += f" On a card too small for that it runs in {_needs(least)}."
    if estimate.args.gradient_checkpointing and estimate.activation_bytes is None:
        sentence += " Training fills spare memory to recompute less."
    return sentence


def _durations(fastest: float, slowest: float) -> str:
    """A range of hours, in the unit that suits it."""
    if slowest * 60 < 1:
        return "under a minute"
    if slowest < 2:
        return f"{math.ceil(fastest * 60)} to {math.ceil(slowest * 60)} minutes"
    return f"{fastest:,.1f} to {slowest:,.1f} hours"


def _needs(estimate: Estimate) -> str:
    on_host = f", and {estimate.host_bytes / GIGABYTE:.1f} GB on the host for each GPU" if estimate.host_bytes else ""
    return f"{estimate.card_bytes / GIGABYTE:.1f} GB with CUDA's own{on_host}"


def _advice(estimate: Estimate) -> tuple[str | None, str]:
    """The mildest changes that fit, and a sentence about them. Of sets as mild, it takes the smallest."""
    milder_kinds: list[list[_Change]] = []
    for kind in filter(None, _kinds_of_change(estimate)):
        # The strongest of each kind tells at once whether any set up to this kind fits.
        strongest = [each[-1] for each in (*milder_kinds, kind)]
        if _changed(estimate, strongest).card_bytes <= estimate.card:
            for change, *milder in _sets_of_changes(kind, milder_kinds):
                changed = _changed(estimate, [change, *milder])
                if changed.card_bytes <= estimate.card:
                    words = " ".join(map(str, (*milder, change)))
                    return words, f"The smallest change that fits is {words}, which needs {_needs(changed)}."
        milder_kinds.append(kind)
    return None, (
        "No change of batch, sharding or tuner fits. Shorten the longest rows, with lower media limits or a lower "
        "--max_length, or take a smaller model."
    )


def _sets_of_changes(kind: list[_Change], milder_kinds: list[list[_Change]]) -> Iterator[tuple[_Change, ...]]:
    """One change of `kind` with at most one of each milder kind. The smallest sets come first."""
    for count in range(len(milder_kinds) + 1):
        for chosen_kinds in combinations(milder_kinds, count):
            yield from product(kind, *chosen_kinds)


def _changed(estimate: Estimate, changes: list[_Change]) -> Estimate:
    for change in changes:
        estimate = change.applied(estimate)
    return estimate


def _kinds_of_change(estimate: Estimate) -> Iterator[list[_Change]]:
    """First what costs only time, then what changes the training, then more hardware. Each kind is mildest first."""
    args, settings = estimate.args, estimate.memory_model.settings
    can_shard = not settings.quantised_bits and not args.fsdp
    if estimate.activation_bytes:
        yield [_Change({}, recompute=True)]
    if not settings.checkpointing:
        yield [_Change({"gradient_checkpointing": True})]
    if settings.eager:
        yield [_Change({"attn_impl": "sdpa"})]
    yield list(_smaller_batches(estimate))
    if args.packing:
        yield list(_shorter_packs(estimate))
    if can_shard and estimate.ranks > 1:
        yield [_Change({"deepspeed": f"zero{stage}"}) for stage in (2, 3) if stage > (settings.zero_stage or 0)]
    if not args.freeze_vit:
        yield [_Change({"freeze_vit": True})]
    lighter: dict[str, object] = {}
    if args.tuner_type == "full":
        lighter["tuner_type"] = "lora"
    if settings.weight_bytes > 2:
        lighter["torch_dtype"] = "bfloat16"
    if lighter:
        yield [_Change(lighter)]
    if settings.quantised_bits != 4 and settings.zero_stage != 3:
        yield [_Change({"quant_method": "bnb", "quant_bits": 4})]
    if can_shard:
        counts = [count for count in GPU_COUNTS if estimate.ranks < count <= len(estimate.sizes)]
        yield [_Change({"deepspeed": "zero3"}, gpus=count) for count in counts]


def _smaller_batches(estimate: Estimate) -> Iterator[_Change]:
    """Those that leave an optimiser step with the same rows."""
    batch_size = estimate.args.per_device_train_batch_size
    rows = batch_size * accumulation(estimate.args, estimate.ranks)
    for size in range(batch_size - 1, 0, -1):
        if rows % size == 0:
            yield _Change({"per_device_train_batch_size": size, "gradient_accumulation_steps": rows // size})


def _shorter_packs(estimate: Estimate) -> Iterator[_Change]:
    """Halves of the packs' length that still hold the longest row."""
    longest = max(sum(size.lengths) for size in estimate.sizes)
    for divisor in (2, 4, 8, 16, 32):
        if (length := estimate.capacity // divisor) >= longest:
            yield _Change({"packing_length": length})
