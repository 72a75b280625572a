"""Lets a checkpointed decoder save some of its activations, so that the backward pass recomputes less."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from peft.tuners import lora
from torch import Tensor
from transformers import PreTrainedModel

from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import separate
from swift_ext.modeling.speedups.memory_guard import MemoryGuard
from swift_ext.modeling.speedups.selective_recompute import saving_matmuls
from swift_ext.modeling.speedups.speedup import Speedup

CheckpointPolicy = Literal["input", "matmuls", "everything"]
"""What one layer saves from the forward pass. Each includes those before it."""
POLICIES: tuple[CheckpointPolicy, ...] = get_args(CheckpointPolicy)


class SavedActivations(Speedup):
    """Before each training pass, asks `choose` what each layer saves of that batch. A `guard` may overrule it."""

    name = "Saving activations"

    def __init__(
        self,
        decoder: PreTrainedModel,
        choose: Callable[[Load], Sequence[CheckpointPolicy]],
        guard: MemoryGuard | None = None,
    ) -> None:
        super().__init__()
        self.decoder, self.choose, self.guard = decoder, choose, guard

    def obstacle(self) -> str:
        if not self.decoder.layers[0].gradient_checkpointing:
            return "gradient checkpointing is off"
        if any(isinstance(module, lora.LoraLayer) and module.lora_variant for module in self.decoder.modules()):
            return "the memory of this variant of LoRA is not known"
        return ""

    def _apply(self) -> None:
        self._undo.enter_context(self.decoder.register_forward_pre_hook(self._set_policies, with_kwargs=True))
        self._undo.callback(self._drop_policies)

    def _set_policies(self, decoder: PreTrainedModel, _: object, keywords: dict[str, Any]) -> None:
        embeds, packed = keywords.get("inputs_embeds"), keywords.get("cu_seqlens")
        if embeds is None or not (decoder.training and decoder.layers[0].gradient_checkpointing):
            return
        segments = packed.segments if packed else separate([embeds.shape[1]] * len(embeds))
        for layer, policy in zip(decoder.layers, self.choose(Load.of(segments)), strict=True):
            # Trainers that generate switch checkpointing off and on, which puts a new function here.
            if not isinstance(layer._gradient_checkpointing_func, _Checkpoint):
                layer._gradient_checkpointing_func = _Checkpoint(layer._gradient_checkpointing_func)
            layer._gradient_checkpointing_func.policy = policy
            layer._gradient_checkpointing_func.guard = self.guard

    def _drop_policies(self) -> None:
        for layer in self.decoder.layers:
            if isinstance(layer._gradient_checkpointing_func, _Checkpoint):
                layer._gradient_checkpointing_func = layer._gradient_checkpointing_func.original


def describe(policies: Sequence[CheckpointPolicy]) -> str:
    """The layers' policies in words."""
    inputs, matmuls, everything = map(policies.count, POLICIES)
    return (
        f"of {len(policies)} layers, {everything} save everything, "
        f"{matmuls} their matrix multiplications and {inputs} only their input"
    )


@dataclass
class _Checkpoint:
    """Stands in for a layer's checkpoint function."""

    original: Callable[..., Tensor]
    policy: CheckpointPolicy = "input"
    guard: MemoryGuard | None = None

    def __call__(self, call: Callable[..., Tensor], hidden: Tensor, *others: object) -> Tensor:
        policy = self._affordable(hidden.device)
        if policy == "everything":
            return call(hidden, *others)
        if policy == "matmuls":
            call = saving_matmuls(call)
        return self.original(call, hidden, *others)

    def _affordable(self, device: torch.device) -> CheckpointPolicy:
        if self.guard is None or not torch.is_grad_enabled():
            return self.policy
        is_full = self.guard.is_near_ceiling(device)
        # The other two policies call the same modules, so ranks may differ between them.
        if self.policy == "everything" and self.guard.on_any_rank:
            is_full = self.guard.on_any_rank(is_full)
        return "input" if is_full else self.policy
