"""For code that casts its own inputs, where autocast cannot see the operation."""

from __future__ import annotations

import torch


def computed_in(tensor: torch.Tensor) -> torch.dtype:
    """The dtype of a product with `tensor`: autocast's if it is on, and otherwise the tensor's own."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
