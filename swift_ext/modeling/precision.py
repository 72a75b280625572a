"""Keeps dtypes right where autocast or a cast of the whole model would not."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


def computed_in(tensor: torch.Tensor) -> torch.dtype:
    """The dtype of a product with `tensor`: autocast's if it is on, and otherwise the tensor's own."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


class Float32Frequencies(nn.Module):
    """For rotary embeddings. Casting a whole model, as DeepSpeed does, must not round their frequencies."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Float32Frequencies:
        exact = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            if (moved := getattr(self, name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(moved.device))
        return self
