"""`lit_sft doctor`: its report on the installed versions, the GPUs and the kernels."""

import platform
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import torch

from lit_sft import gpus
from lit_sft.cli.doctor import links
from lit_sft.cli.doctor.trials import STRATEGIES, Finding, Trials
from lit_sft.console import log, out, print_table
from lit_sft.errors import UserError, require, suggest
from lit_sft.models.baichuan2.model import alibi_slopes
from lit_sft.models.precision import default_device, dtype_of
from lit_sft.ops import flash
from lit_sft.ops.attention import AttentionSpec
from lit_sft.ops.examples import Sizes
from lit_sft.ops.kernels import OPS, KernelChoice, Kernels

_CPU_PROCESSES = 2
_PACKAGES = ("lit_sft", "transformers", "lightning", "peft", "deepspeed", "bitsandbytes")
_BAICHUAN2_13B = Sizes(
    hidden=5120,
    intermediate=13696,
    heads=40,
    key_heads=40,
    head_width=128,
    vocabulary=125696,
    specs=(AttentionSpec(128**-0.5, alibi_slopes(40)),),
)
# Other models also need grouped-query attention, with and without a sliding window.
_GROUPED_SPECS = (AttentionSpec(128**-0.5), AttentionSpec(128**-0.5, window=4096))


def doctor(
    *,
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    devices: int | None = None,
    precision: str | None = None,
    kernels: KernelChoice = "auto",
    strategies: str = STRATEGIES,
    num_nodes: int = 1,
) -> None:
    """Check this machine's driver, kernels and link speeds, and try each strategy on it.

    Args:
        accelerator: By default the GPUs, if there are any.
        devices: By default all GPUs, or two processes on the CPU.
        precision: 32-true, bf16-mixed or 16-mixed. By default the same as for training.
        kernels: The same as `model.kernels` of `fit`.
        strategies: The strategies to try, separated by commas.
        num_nodes: Also measure the network between this many machines. Run the command on each,
            with MASTER_ADDR, MASTER_PORT and NODE_RANK set as for `fit`.
    """
    names = list(dict.fromkeys(name.strip() for name in strategies.split(",") if name.strip()))
    known = STRATEGIES.split(",")
    for name in names:
        require(
            name in known,
            f"--strategies has {name}.{suggest(name, known)} Choose from {', '.join(known)}.",
        )
    require(devices is None or devices > 0, f"--devices is {devices}. Set it to 1 or more.")
    nodes = links.Nodes.from_environment(num_nodes)
    dtype_of(precision, "cpu")  # refuses a wrong name before anything is run

    folder = Path(tempfile.mkdtemp(prefix="lit_sft-doctor-"))
    findings = list(_versions())
    try:
        for finding in _examine(folder, accelerator, devices, nodes, precision, kernels, names):
            log.info(f"{finding.subject}: {finding.verdict or finding.detail}")
            findings.append(finding)
    except UserError as error:  # nothing can run on these GPUs
        findings.append(Finding("GPUs", "FAILED", str(error)))
    rows = [(finding.subject, finding.verdict, finding.detail) for finding in findings]
    print_table("This machine", ["", "verdict", "detail"], rows, dense=True)

    failed = [finding.subject for finding in findings if finding.verdict == "FAILED"]
    if failed and any(folder.glob("*.log")):
        raise UserError(f"These checks failed: {'; '.join(failed)}. The logs are in {folder}.")
    shutil.rmtree(folder)
    require(not failed, f"These checks failed: {'; '.join(failed)}.")
    out.print("All checks passed.")


def _examine(
    folder: Path,
    accelerator: str,
    devices: int | None,
    nodes: links.Nodes,
    precision: str | None,
    kernels: KernelChoice,
    strategies: list[str],
) -> Iterator[Finding]:
    if accelerator == "auto":
        accelerator = default_device()
        if unused := gpus.unused_gpus_message():
            yield Finding("GPUs", "FAILED", unused)
    if accelerator == "cuda":
        gpus.check_driver()
        present = torch.cuda.device_count()
        devices = devices or present
        require(devices <= present, f"--devices is {devices}, but torch finds {present}. Lower it.")
        gpus.check_architectures(torch.device("cuda", index) for index in range(devices))
        for index in range(devices):
            gpu = torch.cuda.get_device_properties(index)
            facts = f"{gpu.total_memory / 1e9:.0f} GB, compute capability {gpu.major}.{gpu.minor}"
            yield Finding(f"GPU {index}", "ok", f"{gpu.name}, {facts}")
    else:
        devices = devices or _CPU_PROCESSES
    dtype = dtype_of(precision, accelerator)
    yield Finding("trials", "", f"{devices} × {accelerator}, {str(dtype).removeprefix('torch.')}")
    # Measure the links first: all nodes must join at about the same time.
    yield from links.findings(folder, accelerator, devices, nodes)
    yield from _kernels(kernels, torch.device(accelerator), dtype)
    yield from Trials(folder, accelerator, devices, precision, kernels).findings(strategies)


def _versions() -> Iterator[Finding]:
    yield Finding("Python", "", f"{platform.python_version()} on {platform.platform()}")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    yield Finding("torch", "", f"{torch.__version__}, {build}")
    yield Finding("packages", "", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    yield Finding("driver", "", gpus.driver_version() or "none")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _kernels(
    requested: KernelChoice, device: torch.device, dtype: torch.dtype
) -> Iterator[Finding]:
    """Run the kernel check that every run starts with, at the sizes of Baichuan2-13B."""
    chosen, grouped = Kernels(requested), Kernels(requested)
    chosen.choose(OPS, _BAICHUAN2_13B, device, dtype)
    grouped_sizes = replace(_BAICHUAN2_13B, key_heads=8, specs=_GROUPED_SPECS)
    grouped.choose(["attention"], grouped_sizes, device, dtype)
    for op, taken in chosen.versions.items():
        if failed := next((each for each in (chosen, grouped) if op in each.failures), None):
            instead = f"Runs would use the slower {failed.versions[op]} version."
            yield Finding(op, "FAILED", f"{failed.failures[op]}. {instead}")
        elif taken != "plain":
            yield Finding(op, "ok", f"the {taken} version equals the plain one")
        elif op == "attention" and (reason := flash.why_unavailable(device, dtype)):
            yield Finding(op, "", f"plain, as {reason}")
        else:
            yield Finding(op, "", "plain")
