"""Decides what a checkpointed decoder holds for its backward pass: more where there is room, and less for long rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal, get_args

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from transformers import PreTrainedModel

from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import separate
from swift_ext.modeling.speedups.kept_attention import KeptAttention
from swift_ext.modeling.speedups.memory_guard import MemoryGuard
from swift_ext.modeling.speedups.selective_recompute import saving_matmuls
from swift_ext.modeling.speedups.speedup import TESTED_LAYERS, Speedup
from swift_ext.modeling.speedups.tiled_mlp import TiledMlp

CheckpointPolicy = Literal["input", "matmuls", "everything"]
"""What one layer saves from the forward pass. Each includes those before it."""
POLICIES: tuple[CheckpointPolicy, ...] = get_args(CheckpointPolicy)
LayerCall = Callable[..., Tensor]


@dataclass(frozen=True)
class Choice:
    """What the layers hold of one batch."""

    policies: Sequence[CheckpointPolicy]
    attention: int = 0
    """How many of the last layers also keep attention's output."""
    offloaded: int = 0
    """How many of the first layers' inputs wait in the host's memory."""
    tiles: int = 1
    """In how many parts the MLP runs, in layers that save only their input."""
    tower_calls: int = 1
    """In how many parts the tower would take a batch that is all media."""

    @property
    def is_relieved(self) -> bool:
        """Whether it takes less than recomputing every layer does."""
        return self.offloaded > 0 or self.tiles > 1 or self.tower_calls > 1

    def describe_relief(self, host_gb: float) -> str:
        parts = [f"the tower runs in up to {self.tower_calls} parts"] if self.tower_calls > 1 else []
        if self.tiles > 1:
            parts.append(f"the MLP runs in {self.tiles} tiles")
        if self.offloaded:
            parts.append(f"{self.offloaded} layers' inputs take {host_gb:.1f} GB of the host's memory for each GPU")
        return ", ".join(parts)

    def __str__(self) -> str:
        inputs, matmuls, everything = map(self.policies.count, POLICIES)
        words = (
            f"of {len(self.policies)} layers, {everything} save everything, "
            f"{matmuls} their matrix multiplications and {inputs} only their input"
        )
        if self.attention and everything < len(self.policies):
            words += f", and the last {self.attention} keep attention's output"
        return words


def mixed_choice(layers: int) -> Choice:
    """A choice that takes every path, for checking them."""
    turns: tuple[CheckpointPolicy, ...] = ("input", "matmuls", "everything")
    return Choice(list(islice(cycle(turns), layers)), attention=layers, offloaded=1, tiles=2)


def can_tile(layer: nn.Module) -> bool:
    return type(layer) in TESTED_LAYERS


class SavedActivations(Speedup):
    """Before each training pass, asks `choose` what the layers hold of that batch. A `guard` may overrule it."""

    name = "Saving activations"

    def __init__(
        self, decoder: PreTrainedModel, choose: Callable[[Load], Choice], guard: MemoryGuard | None = None
    ) -> None:
        super().__init__()
        self.decoder, self.choose, self.guard = decoder, choose, guard
        self._unsent = ExitStack()

    def obstacle(self) -> str:
        if not self.decoder.layers[-1].gradient_checkpointing:
            return "gradient checkpointing is off"
        if any(isinstance(module, lora.LoraLayer) and module.lora_variant for module in self.decoder.modules()):
            return "the memory of this variant of LoRA is not known"
        return ""

    def _apply(self) -> None:
        self._undo.enter_context(self.decoder.register_forward_pre_hook(self._set_policies, with_kwargs=True))
        self._undo.callback(self._drop_policies)
        self._undo.callback(self._unsent.close)

    def _set_policies(self, decoder: PreTrainedModel, _: object, keywords: dict[str, Any]) -> None:
        embeds, packed, layers = keywords.get("inputs_embeds"), keywords.get("cu_seqlens"), decoder.layers
        if embeds is None or not (decoder.training and layers[-1].gradient_checkpointing):
            return
        self._unsent.close()
        segments = packed.segments if packed else separate([embeds.shape[1]] * len(embeds))
        choice = self.choose(Load.of(segments))
        self._drop_policies()
        for index, (layer, policy) in enumerate(zip(layers, choice.policies, strict=True)):
            layer._gradient_checkpointing_func = _Checkpoint(
                layer._gradient_checkpointing_func,
                policy,
                self.guard,
                keeps_attention=index >= len(layers) - choice.attention and hasattr(layer, "self_attn"),
                offloads=index < choice.offloaded,
                in_tiles=self._tiling(layer, choice.tiles),
            )

    def _tiling(self, layer: nn.Module, tiles: int) -> Callable[[LayerCall], LayerCall] | None:
        if tiles == 1 or not can_tile(layer):
            return None
        return partial(TiledMlp.within, layer=layer, tiles=tiles, unsent=self._unsent)

    def _drop_policies(self) -> None:
        """Trainers that generate switch checkpointing off and on, which has dropped them already."""
        for layer in self.decoder.layers:
            if isinstance(layer._gradient_checkpointing_func, _Checkpoint):
                layer._gradient_checkpointing_func = layer._gradient_checkpointing_func.original


@dataclass(frozen=True)
class _Checkpoint:
    """Stands in for a layer's checkpoint function, for one batch."""

    original: LayerCall
    policy: CheckpointPolicy
    guard: MemoryGuard | None
    keeps_attention: bool
    offloads: bool
    in_tiles: Callable[[LayerCall], LayerCall] | None

    def __call__(self, call: LayerCall, hidden: Tensor, *others: object) -> Tensor:
        policy, keeps_attention = self._affordable(hidden.device)
        if policy == "everything":
            return call(hidden, *others)
        if keeps_attention and torch.is_grad_enabled():
            call = partial(call, keeping=KeptAttention())
        if policy == "matmuls":
            call = saving_matmuls(call)
        elif self.in_tiles:
            call = self.in_tiles(call)
        with save_on_cpu() if self.offloads else nullcontext():
            return self.original(call, hidden, *others)

    def _affordable(self, device: torch.device) -> tuple[CheckpointPolicy, bool]:
        """The policy and `keeps_attention`, unless the guard overrules them."""
        is_full = self.guard is not None and torch.is_grad_enabled() and self.guard.is_near_ceiling(device)
        # The other two policies call the same modules, so ranks may differ between them.
        if self.policy == "everything" and torch.is_grad_enabled() and self.guard and self.guard.on_any_rank:
            is_full = self.guard.on_any_rank(is_full)
        return ("input", False) if is_full else (self.policy, self.keeps_attention)
