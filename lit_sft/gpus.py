"""Checking that this build of torch can use this machine's GPUs, and naming a build that can.

Lightning asks the driver for the number of GPUs, so CUDA looks available even when torch cannot
initialise it, or has no kernels for the GPU.
"""

import os
import shutil
import subprocess
from collections.abc import Iterable

import torch

from lit_sft.console import log
from lit_sft.errors import UserError, require


def query_driver(field: str) -> list[str]:
    """Return one of nvidia-smi's fields for each GPU, or an empty list if there is no driver."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if answer.returncode else [line.strip() for line in answer.stdout.splitlines()]


def driver_version() -> str | None:
    return next(iter(query_driver("driver_version")), None)


def unused_gpus_message() -> str | None:
    """Return a message if torch finds none of the driver's GPUs, unless the user hid them."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or hidden or not (names := query_driver("name")):
        return None
    why = "is built for the CPU alone"
    if torch.version.cuda:
        why = f"cannot start CUDA {torch.version.cuda} on the driver {driver_version()}"
    return (
        f"torch {torch.__version__} {why}, so the {names[0]} is unused. {_install_advice('auto')}"
    )


def warn_about_unused_gpus() -> None:
    if message := unused_gpus_message():
        log.warning(message)


def check_driver() -> None:
    if not torch.cuda.is_available():
        no_gpu = "torch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        raise UserError(f"{unused_gpus_message() or no_gpu}\nOr pass --trainer.accelerator cpu.")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).partition(". ")[0]
        fix = "Check the driver with nvidia-smi."
        if "too old" in reason or "insufficient" in reason:
            fix = f"Update the driver (CUDA 13 needs 580), or keep it. {_install_advice('auto')}"
        raise UserError(
            f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} on the driver "
            f"{driver_version() or 'of this machine'}: {reason}.\n{fix}"
        ) from error


def check_architectures(devices: Iterable[torch.device]) -> None:
    if not torch.version.cuda:  # ROCm has other names for its architectures
        return
    for device in devices:
        major, minor = torch.cuda.get_device_capability(device)
        # CUDA 13 dropped the GPUs older than the T4. CUDA 12.6 lacks those newer than the H200.
        build = "cu126" if (major, minor) < (7, 5) else "cu130"
        require(
            any(_runs_on(code, major, minor) for code in torch.cuda.get_arch_list()),
            f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} "
            f"(compute capability {major}.{minor}). {_install_advice(build)}",
        )


def _runs_on(code: str, major: int, minor: int) -> bool:
    """Machine code (sm_80) runs on later GPUs of the same generation, and PTX on all later GPUs."""
    kind, _, number = code.partition("_")
    built_for = divmod(int(number.rstrip("af")), 10)
    return built_for <= (major, minor) and (kind == "compute" or built_for[0] == major)


def _install_advice(build: str) -> str:
    """uv knows where to find each build of torch, and `auto` picks the one for this driver."""
    version = torch.__version__.partition("+")[0]
    return (
        "To install a matching build of torch:\n  pip install uv && uv pip install "
        f"--reinstall-package torch --torch-backend {build} torch=={version}"
    )
