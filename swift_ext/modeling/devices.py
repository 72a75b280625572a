"""What differs between devices: copying to them, their kernels, and how much memory they have left."""

from __future__ import annotations

import logging
import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import psutil
import torch
from torch import Tensor

from swift_ext.modeling.precision import computed_in

logger = logging.getLogger("swift_ext")

CONTAINER_MEMORY = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))
"""A container's limit and use, in each of the two versions of Linux's control groups."""


@dataclass
class Switch:
    """A fast path that is taken wherever it applies, unless the self-check has switched it off."""

    name: str
    is_on: bool = True

    def switch_on(self) -> str:
        self.is_on = True
        return ""

    def switch_off(self) -> None:
        self.is_on = False


ATTENTION_KERNEL = Switch("The flash kernel for packs")
SCAN_KERNEL = Switch("flash-linear-attention")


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


@cache
def scan_kernel(device: torch.device) -> Callable[..., tuple[Tensor, Tensor | None]] | None:
    """flash-linear-attention's gated delta rule, if it runs on `device`: a card from Ampere on."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    except Exception as error:
        logger.warning(
            "Linear attention runs on plain torch, which is much slower, since flash-linear-attention cannot be "
            "imported (%s). Run `pip install flash-linear-attention`.",
            error,
        )
        return None


def avoid_cudnn_attention() -> None:
    """Keep attention from cuDNN, which would plan for about a second at each new length.

    It holds for the process, since recomputation runs in the backward pass, outside any context of ours.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def used_memory(device: torch.device) -> int:
    """The bytes that this process holds on `device`, read without waiting for it. 0 where that cannot be told."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return psutil.Process().memory_info().rss if device.type == "cpu" else 0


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


def matmul_rate(device: torch.device) -> float:
    """The FLOPs a second of the best of ten large products, which no training step passes."""
    on_cpu = device.type == "cpu"
    side, dtype, clock = (
        (3072, torch.float32, time.process_time) if on_cpu else (8192, torch.float16, time.perf_counter)
    )
    matrix = torch.randn(side, side, generator=torch.Generator(device), device=device, dtype=dtype)
    product, seconds = torch.empty_like(matrix), []
    for _ in range(10):
        began = clock()
        torch.mm(matrix, matrix.T, out=product)[0, 0].item()
        seconds.append(clock() - began)
    return 2 * side**3 / min(seconds)


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
