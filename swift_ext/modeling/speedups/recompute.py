"""Lets a checkpointed decoder keep some of its activations, so that the backward pass recomputes less."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from torch import Tensor
from transformers import PreTrainedModel

from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import separate
from swift_ext.modeling.speedups.layers import keeping_products

Keep = Literal["input", "products", "everything"]
"""What one layer keeps from the forward pass. Each includes those before it."""
KEEPS: tuple[Keep, ...] = get_args(Keep)


def keep_activations(decoder: PreTrainedModel, choose: Callable[[Load], Sequence[Keep]]) -> None:
    """Before each training pass, ask `choose` what each layer keeps of that batch."""
    decoder.register_forward_pre_hook(partial(_before_pass, choose), with_kwargs=True)


def describe(keeps: Sequence[Keep]) -> str:
    """A choice in words."""
    nothing, products, whole = map(keeps.count, KEEPS)
    return f"of {len(keeps)} layers, {whole} keep everything, {products} their products and {nothing} only their input"


@dataclass
class _Checkpoint:
    """Stands in for a layer's checkpoint function."""

    original: Callable[..., Tensor]
    keep: Keep = "input"

    def __call__(self, call: Callable[..., Tensor], *arguments: object) -> Tensor:
        if self.keep == "everything":
            return call(*arguments)
        return self.original(keeping_products(call) if self.keep == "products" else call, *arguments)


def _before_pass(
    choose: Callable[[Load], Sequence[Keep]], decoder: PreTrainedModel, _: object, keywords: dict[str, Any]
) -> None:
    embeds, packed = keywords.get("inputs_embeds"), keywords.get("cu_seqlens")
    if embeds is None or not (decoder.training and decoder.layers[0].gradient_checkpointing):
        return
    load = Load.of(packed.segments if packed else separate([embeds.shape[1]] * len(embeds)))
    for layer, keep in zip(decoder.layers, choose(load), strict=True):
        # Trainers that generate switch checkpointing off and on, which puts a new function here.
        if not isinstance(layer._gradient_checkpointing_func, _Checkpoint):
            layer._gradient_checkpointing_func = _Checkpoint(layer._gradient_checkpointing_func)
        layer._gradient_checkpointing_func.keep = keep
