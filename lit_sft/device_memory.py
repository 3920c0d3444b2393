"""Measuring and freeing a device's memory. On a CPU, the processes share the host's memory."""

import ctypes
import gc
import platform
from pathlib import Path
from typing import Any

import psutil
import torch

from lit_sft.errors import UserError

USABLE = 0.9  # the usable share of a device's memory; the driver and fragmentation take the rest
_M_MMAP_THRESHOLD = -3  # the option of glibc's mallopt, from malloc.h


class NeedsSmallerBudget(UserError):
    """Memory ran out where this rank cannot recover. The job can be restarted with `options`."""

    def __init__(self, reason: str, options: dict[str, Any]) -> None:
        """`options` maps config keys to new values. If it is empty, `reason` must give the fix."""
        settings = " and ".join(f"{key} to {value}" for key, value in options.items())
        super().__init__(f"{reason} Set {settings}." if options else reason)
        self.reason, self.options = reason, options


def release_cached_memory(device: torch.device) -> None:
    """Free the memory of a failed pass, whose autograd graph may be held by reference cycles."""
    gc.collect()
    empty_allocator_cache(device)


def empty_allocator_cache(device: torch.device) -> None:
    """Release the freed blocks that the allocator keeps for reuse, which count as used memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def total_memory(device: torch.device, processes: int) -> int:
    """A GPU's memory, or one process's share of the host's memory, in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // processes


def free_memory(device: torch.device, processes: int) -> int:
    """The part of `total_memory` that nothing is using."""
    empty_allocator_cache(device)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(total_memory(device, processes), psutil.virtual_memory().available // processes)


def free_temporary_weights(device: torch.device) -> None:
    """On a CPU, make glibc return the memory of gathered or dequantised weights after their use.

    Otherwise its heap would grow until it held the entire model. Call this before any model is
    built, because even an empty model leaves a heap of the model's size.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 17)
