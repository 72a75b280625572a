"""Reads the memory in use as a decoder's layers run, and stops them from saving activations near the ceiling."""

from __future__ import annotations

from collections.abc import Callable

import torch

from swift_ext.modeling import devices

CEILING = 0.88
"""The share of its memory that a process may fill with saved activations. The rest is for the allocator's gaps."""
LAYERS_OF_ROOM = 3
"""One for the layer that is about to run, and two for recomputing a layer and taking its gradients."""


class MemoryGuard:
    """The plan of what to save is a prediction. This is the measurement that overrules it."""

    def __init__(self, processes: int = 1, on_any_rank: Callable[[bool], bool] | None = None) -> None:
        """`processes` share the machine. `on_any_rank` is for ranks that must all recompute the same layers."""
        self.processes, self.on_any_rank = processes, on_any_rank
        self.ceiling = CEILING
        self.begin(0, 0)

    def begin(self, layer_bytes: float, later_bytes: float) -> None:
        """Start a forward pass, with the predicted size of a whole layer and of what comes after the layers."""
        self._largest_layer, self._later_bytes = layer_bytes, later_bytes
        self._capacity: dict[torch.device, int] = {}
        self._before: dict[torch.device, int] = {}

    def is_near_ceiling(self, device: torch.device) -> bool:
        """Whether the next layer should save only its input. Call it once before each layer."""
        used = devices.used_memory(device)
        if device not in self._capacity:
            self._capacity[device] = used + devices.free_memory(device, self.processes)
        self._largest_layer = max(self._largest_layer, used - self._before.get(device, used))
        self._before[device] = used
        needed = used + LAYERS_OF_ROOM * self._largest_layer + self._later_bytes
        return 0 < self.ceiling * self._capacity[device] < needed

    def lower_ceiling(self) -> None:
        """Leave more room from now on, after a step has run out of memory all the same."""
        self.ceiling *= 0.9
