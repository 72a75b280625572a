"""How glibc treats freed tensors when a model trains on the CPU. Elsewhere these do nothing."""

from __future__ import annotations

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
NEVER = -1


def keep_freed_memory() -> None:
    """For speed, as a GPU's allocator does. The kernel would zero every large tensor's pages anew."""
    _set(M_MMAP_MAX, 0)
    _set(M_TRIM_THRESHOLD, NEVER)


def return_freed_memory() -> None:
    """For sharding. Whole weights freed between their shards would leave holes that outgrow the model."""
    _set(M_MMAP_THRESHOLD, 2**20)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
