"""What the vision stage needs of a tower, whatever the model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from swift_ext.geometry.plan import Grid


@dataclass(frozen=True)
class TowerCall:
    """The arguments of one `forward`: tensors whose shapes depend only on the bucket, if there is one."""

    arguments: tuple[Tensor, ...]
    patches: int
    """How many of the output's rows, from the first, are real."""
    padding: int = 0
    static: bool = False


class Tower(nn.Module, ABC):
    """`forward` takes a call's arguments, pixels as uint8, and returns `[patches, width]` in row-major order."""

    one_call = True
    """Whether every batch takes exactly one call, buckets or not."""

    @abstractmethod
    def calls(self, pixels: Tensor, grids: Sequence[Grid], buckets: Sequence[int], least: int = 1) -> list[TowerCall]:
        """At least `least` calls that together cover `pixels`."""

    @abstractmethod
    def pixel_count(self, grids: Sequence[Grid]) -> int:
        """How many entries of `pixel_values` these grids take."""

    @staticmethod
    def run_layers(layers: nn.ModuleList, hidden: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        # Reentrant checkpointing finds a layer's adapters only through an input that asks for a gradient.
        if torch.is_grad_enabled() and layers[0].gradient_checkpointing and not torch.compiler.is_compiling():
            hidden.requires_grad_()
        for layer in layers:
            # Without gradients there is nothing to checkpoint.
            call = layer if torch.is_grad_enabled() else partial(nn.Module.__call__, layer)
            hidden = call(hidden, *arguments, **keywords)
        return hidden

    # The trainer switches a tower's checkpointing apart from the decoder's, through the four methods below.

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: dict[str, Any] | None = None) -> None:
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

    def _layers(self) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]


def normalise(pixels: Tensor, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor) -> Tensor:
    """uint8 `[..., 3, height, width]` to float32, on the device that holds it."""
    scaled = pixels.float() / 255
    if isinstance(mean, Tensor) and isinstance(std, Tensor):
        return (scaled - mean.float().view(3, 1, 1)) / std.float().view(3, 1, 1)
    # Plain numbers need no copy to the device.
    return torch.stack([(scaled.select(-3, c) - mean[c]) / std[c] for c in range(3)], dim=-3)
