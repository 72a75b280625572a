"""Has ZeRO-3 release the weights that recomputation gathers, a layer at a time. Without ZeRO-3 this does nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from swift_ext.swapping import swapped


def release_layer_by_layer(model: nn.Module) -> None:
    """ZeRO-3 keeps a recomputed frozen weight until the backward pass leaves the module around the checkpoint.

    That module is the whole decoder, so with LoRA every rank would end up holding all of it.
    """
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and hasattr(layer, "ds_id"):
            layer.register_forward_hook(_drop_outer_claims)


def _drop_outer_claims(layer: nn.Module, *_: object) -> None:
    # What ZeRO-3 gathers as one, such as a block of experts, has no ids within it.
    own = {module.ds_id for module in layer.modules() if hasattr(module, "ds_id")}
    for weight in layer.parameters():
        if not weight.requires_grad:
            vars(weight)["ds_active_sub_modules"].intersection_update(own)


@contextmanager
def keeping_counts(modules: nn.Module) -> Iterator[None]:
    """For calls of `modules` between a forward pass and its backward pass.

    ZeRO-3 releases a module's weights once it has counted its gradients down, and each call starts a new count.
    """
    with ExitStack() as stack:
        for module in modules.modules():
            if hasattr(module, "ds_grads_remaining"):
                stack.enter_context(swapped(module, "ds_grads_remaining", 0))
        yield
