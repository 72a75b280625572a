"""What every vision tower shares: its gradient checkpointing, and how its pixels are normalised."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


class Tower(nn.Module):
    """A base or mixin for a tower, whose layers are checkpointed in the way that each ZeRO stage needs."""

    @staticmethod
    def run_layers(
        layers: nn.ModuleList | list[nn.Module], hidden: Tensor, *arguments: object, **keywords: object
    ) -> Tensor:
        """Pass `hidden` through `layers`, each of which also gets the other arguments."""
        # Reentrant checkpointing finds a layer's adapters only through an input that asks for a gradient.
        if torch.is_grad_enabled() and layers[0].gradient_checkpointing and not torch.compiler.is_compiling():
            hidden.requires_grad_()
        for layer in layers:
            # Without gradients there is nothing to checkpoint.
            call = layer if torch.is_grad_enabled() else partial(nn.Module.__call__, layer)
            hidden = call(hidden, *arguments, **keywords)
        return hidden

    # The trainer switches a tower's checkpointing apart from the decoder's, through the four methods below.

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: dict[str, object] | None = None) -> None:
        # A reentrant checkpoint delivers a gradient for each of the tower's calls, and ZeRO-2 takes only one.
        # ZeRO-3 needs it, since it releases frozen weights that the other kind expects to find unchanged.
        sharded = hasattr(next(self.parameters()), "ds_id")
        options = {**(gradient_checkpointing_kwargs or {}), "use_reentrant": sharded}
        for layer in self._layers():
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = partial(checkpoint, **options)

    def gradient_checkpointing_disable(self) -> None:
        for layer in self._layers():
            layer.gradient_checkpointing = False

    def enable_input_require_grads(self) -> None:
        """`run_layers` does this where it is needed."""

    def disable_input_require_grads(self) -> None:
        """`run_layers` installs nothing to remove."""

    def _layers(self) -> list[GradientCheckpointingLayer]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]


def interpolate_table(table: nn.Module, side: int, taps: Tensor, weights: Tensor) -> Tensor:
    """A learnt `side` x `side` table of positions, resized: each patch's weighted sum of the rows in `taps`."""
    # The table is read through its module, so that ZeRO-3 gathers it.
    rows = table(torch.arange(side**2, device=taps.device)).float()
    position = rows[taps[:, 0]] * weights[:, :1]
    for tap in range(1, taps.shape[1]):
        position = position.addcmul(rows[taps[:, tap]], weights[:, tap, None])
    return position


def normalise(pixels: Tensor, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor) -> Tensor:
    """uint8 `[..., 3, height, width]` to float32, on the device that holds it."""
    scaled = pixels.float() / 255
    if isinstance(mean, Tensor) and isinstance(std, Tensor):
        return (scaled - mean.float().view(3, 1, 1)) / std.float().view(3, 1, 1)
    # Plain numbers need no copy to the device.
    return torch.stack([(scaled.select(-3, c) - mean[c]) / std[c] for c in range(3)], dim=-3)
