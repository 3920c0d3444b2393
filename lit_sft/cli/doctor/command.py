"""`lit_sft doctor`."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch

from lit_sft import cards
from lit_sft.cli.doctor import Finding, machine
from lit_sft.cli.doctor.trials import STRATEGIES, Trials
from lit_sft.console import log, out, print_table
from lit_sft.errors import UserError, require, suggest
from lit_sft.models.precision import default_device, dtype_of
from lit_sft.ops.kernels import KernelChoice

_CPU_PROCESSES = 2


def doctor(
    *,
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    devices: int | None = None,
    precision: str | None = None,
    kernels: KernelChoice = "auto",
    strategies: str = ",".join(STRATEGIES),
) -> None:
    """Check this machine: versions, driver, kernels, and a tiny model under each strategy.

    Args:
        accelerator: By default the GPUs, if there are any.
        devices: By default all GPUs, or two processes on the CPU.
        precision: 32-true, bf16-mixed or 16-mixed. By default as for training on that device.
        kernels: As `model.kernels`.
        strategies: The strategies to try, with commas between them.
    """
    names = list(dict.fromkeys(name.strip() for name in strategies.split(",") if name.strip()))
    for name in names:
        require(
            name in STRATEGIES,
            f"--strategies has {name}.{suggest(name, STRATEGIES)} Choose from "
            f"{', '.join(STRATEGIES)}.",
        )
    require(devices is None or devices > 0, f"--devices is {devices}. Set it to 1 or more.")
    dtype_of(precision, "cpu")  # refuses a wrong name before anything is run

    folder = Path(tempfile.mkdtemp(prefix="lit_sft-doctor-"))
    findings = list(machine.versions())
    try:
        for finding in _examine(folder, accelerator, devices, precision, kernels, names):
            log.info(f"{finding.subject}: {finding.verdict or finding.detail}")
            findings.append(finding)
    except UserError as error:  # nothing can run on these cards
        findings.append(Finding("GPUs", "FAULT", str(error)))
    rows = [(finding.subject, finding.verdict, finding.detail) for finding in findings]
    print_table("This machine", ["", "verdict", "detail"], rows, dense=True)

    faults = [finding.subject for finding in findings if finding.verdict == "FAULT"]
    if faults and any(folder.glob("*.log")):
        raise UserError(f"There is a fault in: {'; '.join(faults)}. The logs are in {folder}.")
    shutil.rmtree(folder)
    require(not faults, f"There is a fault in: {'; '.join(faults)}.")
    out.print("No fault was found.")


def _examine(
    folder: Path,
    accelerator: str,
    devices: int | None,
    precision: str | None,
    kernels: KernelChoice,
    strategies: list[str],
) -> Iterator[Finding]:
    if accelerator == "auto":
        accelerator = default_device()
        if unused := cards.unused_cards():
            yield Finding("GPUs", "FAULT", unused)
    if accelerator == "cuda":
        cards.check_driver()
        present = torch.cuda.device_count()
        devices = devices or present
        require(devices <= present, f"--devices is {devices}, but torch finds {present}. Lower it.")
        yield from machine.gpus(devices)
    else:
        devices = devices or _CPU_PROCESSES
    dtype = dtype_of(precision, accelerator)
    yield Finding("trials", "", f"{devices} × {accelerator}, {str(dtype).removeprefix('torch.')}")
    yield from machine.kernels(kernels, torch.device(accelerator), dtype)
    yield from Trials(folder, accelerator, devices, precision, kernels).findings(strategies)
