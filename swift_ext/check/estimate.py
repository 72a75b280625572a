"""Computes what a job will take: its steps, its memory on each GPU and its FLOPs."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from swift_ext.bridge.checking import TrainingData
from swift_ext.bridge.training import costs
from swift_ext.bridge.training.costs import Arguments
from swift_ext.geometry.load import Load, RowSize, batch_load, largest_batch
from swift_ext.geometry.packing import Pack
from swift_ext.modeling.costs.memory import RESERVED_SHARE, Memory, MemoryModel
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.modeling.speedups import fused_layers
from swift_ext.modeling.speedups.saved_activations import Choice
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.sampler import Dealing
from swift_ext.runner.schedule import schedule

RESERVED_BYTES = 1e9
"""What a card needs for CUDA's and NCCL's own buffers."""
EXTRA_FORWARD_PASSES = {"dpo": 1, "kto": 3}
"""The reference model's. KTO also runs both models on mismatched replies."""


@dataclass(frozen=True)
class Estimate:
    """The costs of the checked job, or of the same rows with some `flags` changed or on other `ranks`."""

    data: TrainingData
    sizes: Sequence[RowSize]
    starts: Sequence[Tokens]
    ranks: int
    flags: tuple[tuple[str, object], ...] = ()
    activation_bytes: int | None = None
    on_cpu: bool = False
    card: float = math.inf
    """The bytes of each GPU."""
    _packs: dict[tuple[int, int], list[Pack]] = field(default_factory=dict)
    _model_sizes: dict[tuple[str, bool], ModelSizes] = field(default_factory=dict)
    """Changed copies share these two, which are slow to compute."""

    @classmethod
    def of(cls, data: TrainingData, sizes: Sequence[RowSize], starts: Sequence[Tokens]) -> Estimate:
        return cls(data, sizes, starts, data.options.ranks, (), data.job.settings.activation_bytes)

    def changed(self, **flags: object) -> Estimate:
        return replace(self, flags=tuple({**dict(self.flags), **flags}.items()))

    @cached_property
    def args(self) -> Arguments:
        return costs.with_flags(self.data.job.args, dict(self.flags))

    @property
    def capacity(self) -> int:
        return self.args.packing_length or self.data.options.capacity

    @property
    def packs(self) -> list[Pack]:
        key = (self.capacity, self.ranks if self.args.packing else 1)
        if key not in self._packs:
            options = replace(self.data.options, capacity=self.capacity, ranks=self.ranks)
            self._packs[key] = schedule([sum(size.lengths) for size in self.sizes], self.starts, options).packs
        return self._packs[key]

    @property
    def model_sizes(self) -> ModelSizes:
        key = (self.args.tuner_type, self.args.freeze_vit)
        if key not in self._model_sizes:
            self._model_sizes[key] = costs.meta_model_sizes(self.args, self.data.template.preparer.patches_per_token)
        return self._model_sizes[key]

    @property
    def padded(self) -> bool:
        return not (self.args.packing or self.args.padding_free or self.data.options.turns)

    @cached_property
    def largest(self) -> Load:
        size = self.args.per_device_train_batch_size
        return largest_batch(self.packs, self.sizes, size, self.padded, self.model_sizes.patches_per_token)

    @cached_property
    def epoch_steps(self) -> int:
        args = self.args
        dealing = Dealing(args.per_device_train_batch_size, self.ranks, args.dataloader_drop_last)
        return max(1, math.ceil(len(dealing.rounds(len(self.packs))) / costs.accumulation(args, self.ranks)))

    @property
    def steps(self) -> int:
        if self.args.max_steps > 0:
            return self.args.max_steps
        return math.ceil(self.args.num_train_epochs * self.epoch_steps)

    @cached_property
    def batches(self) -> list[Load]:
        """One epoch's, in one random order."""
        batch_size = self.args.per_device_train_batch_size
        order = random.Random(0).sample(self.packs, len(self.packs))
        loads = []
        for start in range(0, len(order), batch_size):
            groups = list(chain.from_iterable(order[start : start + batch_size]))
            loads.append(batch_load(groups, self.sizes, self.padded, self.model_sizes.patches_per_token))
        return loads

    @cached_property
    def flops(self) -> float:
        """Of the whole run, without validation or recomputation."""
        epoch = sum(map(self.model_sizes.flops, self.batches))
        if passes := EXTRA_FORWARD_PASSES.get(self.data.job.method or ""):
            epoch += passes * sum(map(self.model_sizes.forward_flops, self.batches))
        return epoch * self.steps / self.epoch_steps

    @cached_property
    def memory_model(self) -> MemoryModel:
        settings, layers = self.data.job.settings, self.model_sizes.layers
        row_tokens = sum(sum(size.lengths) for size in self.sizes)
        shared_tokens = sum(group.saved for pack in self.packs for group in pack)
        tokens = (row_tokens - shared_tokens) * self.steps / self.epoch_steps / self.ranks
        pays = fused_layers.pays(tokens, len(layers), layers[0].inner, "cpu" if self.on_cpu else "cuda")
        wanted = pays if settings.fused_layers is None else settings.fused_layers
        is_fused = wanted and costs.has_known_layers(self.args)
        memory = costs.memory_settings(self.data.job, self.args, self.ranks, fused=is_fused, on_cpu=self.on_cpu)
        # A step holds no more batches than the epoch has.
        batches = math.ceil(len(self.packs) / self.args.per_device_train_batch_size / self.ranks)
        return MemoryModel(self.model_sizes, replace(memory, accumulation=min(memory.accumulation, batches)))

    @cached_property
    def relief(self) -> Choice:
        """What training does to make the largest batch fit the card, on a host with room enough."""
        model, asked = self.memory_model, self.data.job.settings.long_rows
        if asked is False or not self._chooses:
            return model.recomputing
        return model.relieved(self.largest, 0 if asked else self.card - RESERVED_BYTES, host_room=math.inf)

    @property
    def _chooses(self) -> bool:
        """Whether training chooses what the layers hold."""
        return self.memory_model.settings.checkpointing and costs.has_known_layers(self.args) and not self.args.use_dora

    @cached_property
    def memory(self) -> Memory:
        """The peak on one device. Under `auto` it is without the activations that training saves if it has room."""
        choice = self.relief
        if self.activation_bytes and self._chooses:
            choice = self.memory_model.choose(self.largest, self.activation_bytes, choice)
        return self.memory_model.peak(self.largest, choice)

    @property
    def host_bytes(self) -> float:
        """What each GPU's process keeps of the largest batch on the host."""
        return self.memory_model.on_host(self.largest, self.relief)

    @property
    def auto_choice(self) -> Choice:
        """What the layers hold of the largest batch under `auto`, if the card is empty."""
        if not self._chooses:
            return self.relief
        return self.memory_model.affordable(self.largest, self.card - RESERVED_BYTES - self.memory.weights, self.relief)

    @property
    def auto_memory(self) -> Memory:
        """The peak under `auto`."""
        model = self.memory_model
        return model.peak(self.largest, model.guarded(self.largest, self.auto_choice, self.card - RESERVED_BYTES))

    @property
    def card_bytes(self) -> float:
        """The smallest card that holds `memory`."""
        return self.memory.total * (1 + RESERVED_SHARE) + RESERVED_BYTES
