"""How much memory a device has, and what to do when it runs out."""

import ctypes
import gc
import platform
from pathlib import Path
from typing import Any

import psutil
import torch

from lit_sft.errors import UserError

USABLE = 0.9  # of a device's memory; the rest is for its driver and for fragments


class NeedsSmallerBudget(UserError):
    """Memory ran out where this rank cannot recover. With these `options`, the job would go on."""

    def __init__(self, reason: str, options: dict[str, Any]) -> None:
        """`options` has the keys of a config. It is empty if `reason` says all there is to do."""
        settings = " and ".join(f"{key} to {value}" for key, value in options.items())
        super().__init__(f"{reason} Set {settings}." if options else reason)
        self.reason, self.options = reason, options


def release_cached_memory(device: torch.device) -> None:
    """After a failed pass, whose graph may be tied up in cycles."""
    gc.collect()
    _empty_cache(device)


def _empty_cache(device: torch.device) -> None:
    """An allocator keeps freed blocks for reuse, and until then they count as used."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def total_memory(device: torch.device, processes: int) -> int:
    """A GPU's memory, or one process's part of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // processes


def free_memory(device: torch.device, processes: int) -> int:
    """The part of `total_memory` that nothing is using."""
    _empty_cache(device)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(total_memory(device, processes), psutil.virtual_memory().available // processes)


_M_MMAP_THRESHOLD = -3


def free_gathered_layers(device: torch.device) -> None:
    """glibc would keep the memory of each gathered layer, until its heap held the whole model.

    Call this before any model is built: even an empty one leaves a heap of the model's size.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 17)
