"""What differs between devices: copying to them, their attention kernels, and how much memory they have left."""

from __future__ import annotations

import resource
from pathlib import Path

import psutil
import torch
from torch import Tensor

from swift_ext.modeling.precision import computed_in

CONTAINER_MEMORY = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))
"""A container's limit and use, in each of the two versions of Linux's control groups."""


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device, and on CUDA do not wait. Apple's MPS would then read a temporary after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def has_varlen_kernel(value: Tensor) -> bool:
    """Whether torch's own flash kernel takes these heads: on an NVIDIA card from Ampere on, in 16 bits."""
    return (
        value.is_cuda
        and computed_in(value).itemsize == 2
        and value.shape[-1] in range(8, 257, 8)
        and torch.version.cuda is not None
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


def avoid_cudnn_attention() -> None:
    """Keep attention from cuDNN, which would plan for about a second at each new length.

    It holds for the process, since recomputation runs in the backward pass, outside any context of ours.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def free_memory(device: torch.device, processes: int = 1) -> int:
    """The bytes that one of this machine's `processes` may still take on `device`. 0 where that cannot be told."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    if device.type != "cpu":
        return 0
    shared = [psutil.virtual_memory().available]
    for limit, used in ([Path("/sys/fs/cgroup", name) for name in names] for names in CONTAINER_MEMORY):
        if limit.is_file() and limit.read_text().strip().isdigit():
            shared.append(int(limit.read_text()) - int(used.read_text()))
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    own = [limit - psutil.Process().memory_info().vms for limit in limits if limit != resource.RLIM_INFINITY]
    return max(0, min([min(shared) // processes, *own]))
