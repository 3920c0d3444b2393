"""Keeping a sharded model from filling the host's memory when it runs on CPUs."""

import ctypes
import platform

import torch

_M_MMAP_THRESHOLD = -3


def free_gathered_layers(device: torch.device) -> None:
    """glibc would keep the memory of each gathered layer, until its heap held the whole model.

    Call this before any model is built: even an empty one leaves a heap of the model's size.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 17)
