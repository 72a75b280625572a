"""Chooses what a training job's decoder holds of each batch, by the free memory of its devices and its host."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from transformers import PreTrainedModel, Trainer

from swift_ext.bridge.training.costs import memory_settings
from swift_ext.geometry.load import Load
from swift_ext.job import Job
from swift_ext.modeling.costs.memory import TOWER_CALLS, MemoryModel
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.modeling.devices import free_memory, used_memory
from swift_ext.modeling.speedups.memory_guard import MemoryGuard
from swift_ext.modeling.speedups.saved_activations import POLICIES, Choice, SavedActivations
from swift_ext.swapping import swapped
from swift_ext.training.ranks import on_any_rank

logger = logging.getLogger("swift_ext")

HOST_SHARE = 0.8
"""Of the host's free memory. The rest is for the loader's workers."""


class Activations:
    """A rank chooses for each batch. DeepSpeed's ranks must agree, and choose once unless the job has long rows."""

    def __init__(self, trainer: Trainer, job: Job, model: PreTrainedModel) -> None:
        self.trainer, self.job, self.model = trainer, job, model
        self.device = trainer.args.device
        self.in_step = job.ranks > 1 and trainer.is_deepspeed_enabled
        on_any = partial(on_any_rank, device=self.device) if self.in_step else None
        self.guard = MemoryGuard(job.args.local_world_size, on_any)

    def plan(self, largest: Load, is_fused: bool) -> None:
        """Read the free memory, choose for the `largest` batch, and log the choice."""
        job, processes = self.job, self.job.args.local_world_size
        sizes = ModelSizes.of(self.model, self.trainer.template.preparer.patches_per_token)
        settings = memory_settings(job, job.args, job.ranks, fused=is_fused, on_cpu=self.device.type == "cpu")
        self.memory = MemoryModel(sizes, settings)
        self.free = min(free_memory(each, processes) for each in self._devices())
        self.capacity = self._capacity()
        is_apart = self.device.type != "cpu" or job.settings.long_rows
        self.host_room = HOST_SHARE * free_memory(torch.device("cpu"), processes) if is_apart else 0
        # Another batch may have fewer tokens and more media.
        largest = replace(largest, patches=largest.tokens * sizes.patches_per_token)
        self.for_the_largest = self._agreed(self._own(largest))
        self.chooses_once = self.in_step and not on_any_rank(self.for_the_largest.is_relieved, self.device)
        if on_any_rank(self.for_the_largest.tower_calls > 1, self.device):
            self.model.vision_stage.most_patches = math.ceil(largest.patches / TOWER_CALLS)
        self._log(largest, self.for_the_largest)

    def choose(self, load: Load) -> Choice:
        # Passes without gradients need not come equally often on all ranks, so they wait for none.
        if self.chooses_once or (self.in_step and not torch.is_grad_enabled()):
            return self._guarding(load, self.for_the_largest)
        return self._guarding(load, self._agreed(self._own(self._with_media(load))))

    @contextmanager
    def saving_nothing(self, saved: SavedActivations, as_long_row: bool) -> Iterator[None]:
        """Recompute every layer within the block, and leave more room after it."""
        stage = self.model.vision_stage
        as_long_row = as_long_row and self.job.settings.long_rows is not False

        def choose(load: Load) -> Choice:
            return self._guarding(load, self._relief(self._with_media(load), as_long_row))

        self.guard.lower_ceiling()
        most_patches = math.ceil(stage.batch_patches / TOWER_CALLS) if as_long_row else 0
        with swapped(saved, "choose", choose), swapped(stage, "most_patches", most_patches or stage.most_patches):
            yield

    def _with_media(self, load: Load) -> Load:
        return replace(load, patches=self.model.vision_stage.batch_patches)

    def _guarding(self, load: Load, choice: Choice) -> Choice:
        worst = load.at_worst(self.memory.sizes.patches_per_token)
        self.guard.begin(self.memory.largest_layer(load, choice.tiles), self.memory.logits(worst))
        return choice

    def _own(self, load: Load) -> Choice:
        """This rank's choice."""
        given, base = self.job.settings.activation_bytes, self._relief(load)
        return self.memory.affordable(load, self.free, base) if given is None else self.memory.choose(load, given, base)

    def _relief(self, load: Load, as_long_row: bool = False) -> Choice:
        asked = self.job.settings.long_rows
        if asked or as_long_row:
            return self.memory.strongest_relief(load, self.host_room)
        return self.memory.relieved(load, self.capacity, self.host_room) if asked is None else self.memory.recomputing

    def _agreed(self, own: Choice) -> Choice:
        """Under DeepSpeed, the least that any rank saves and the most tiles, so that all call the same modules."""
        if not self.in_step:
            return own
        counts = torch.tensor([*map(POLICIES.index, own.policies), -own.tiles], device=self.device)
        dist.all_reduce(counts, dist.ReduceOp.MIN)
        *levels, tiles = counts.tolist()
        return replace(own, policies=[POLICIES[level] for level in levels], tiles=-tiles)

    def _capacity(self) -> float:
        """What the job's tensors may take of one device, with those that are there already."""
        if self.device.type not in ("cpu", "cuda"):
            return math.inf
        return self.free + min(sum(map(used_memory, self._devices())), self.memory.state().total)

    def _devices(self) -> set[torch.device]:
        """The weights show the devices that `device_map` has used, unless DeepSpeed has offloaded them."""
        if self.trainer.is_deepspeed_enabled:
            return {self.device}
        return {weight.device for weight in self.model.get_decoder().layers.parameters()}

    def _log(self, largest: Load, choice: Choice) -> None:
        if self.job.settings.activation_bytes == 0:
            logger.info("SWIFT_EXT_ACTIVATION_GB is 0, so every decoder layer is recomputed.")
        else:
            saves_more = not self.chooses_once and choice.policies[0] != "everything"
            logger.info(
                "Activations (SWIFT_EXT_ACTIVATION_GB=%s): at %s tokens, the most in a batch, %s. "
                "That is under %.1f GB.%s",
                self.job.settings.text("SWIFT_EXT_ACTIVATION_GB") or "auto",
                f"{largest.tokens:,}",
                choice,
                (self.memory.saved(largest, choice) // 1e8 + 1) / 10,
                " A smaller batch saves more." if saves_more else "",
            )
        if not choice.is_relieved:
            return
        on_host = self.memory.on_host(largest, choice) / 2**30
        logger.info("Long rows: at %s tokens, %s.", f"{largest.tokens:,}", choice.describe_relief(on_host))
        needed = self.memory.on_host(largest, self.memory.strongest_relief(largest, math.inf))
        if 0 < self.host_room < needed and self.memory.peak(largest, choice).total > self.capacity:
            logger.warning(
                "A batch of %s tokens may run out of memory: its layers' inputs need %.1f GB on the host for each GPU, "
                "which has room for %.1f. Free some, run fewer processes on this machine, or lower the media limits.",
                *(f"{largest.tokens:,}", needed / 2**30, self.host_room / 2**30),
            )
