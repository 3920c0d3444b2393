"""How much memory a device has."""

from pathlib import Path

import psutil
import torch

USABLE = 0.9  # of a device's memory; the rest is for its driver and for fragments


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
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min(total_memory(device, processes), psutil.virtual_memory().available // processes)
