"""What is installed, which cards there are, and whether the fast ops are right on them."""

import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import torch

from lit_sft import cards
from lit_sft.cli.doctor import Finding
from lit_sft.models.baichuan2.model import alibi_slopes
from lit_sft.ops import flash
from lit_sft.ops.attention import Scoring
from lit_sft.ops.examples import Sizes
from lit_sft.ops.kernels import OPS, KernelChoice, Kernels

_PACKAGES = ("lit_sft", "transformers", "lightning", "peft", "deepspeed", "bitsandbytes")
_BAICHUAN2_13B = Sizes(
    hidden=5120,
    intermediate=13696,
    heads=40,
    key_heads=40,
    head_width=128,
    vocabulary=125696,
    scorings=(Scoring(128**-0.5, alibi_slopes(40)),),
)
# What other models ask of attention: grouped key heads, with a window and without.
_GROUPED = replace(
    _BAICHUAN2_13B, key_heads=8, scorings=(Scoring(128**-0.5), Scoring(128**-0.5, window=4096))
)


def versions() -> Iterator[Finding]:
    yield Finding("Python", "", f"{platform.python_version()} on {platform.platform()}")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    yield Finding("torch", "", f"{torch.__version__}, {build}")
    yield Finding("packages", "", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    yield Finding("driver", "", cards.driver_version() or "none")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def gpus(count: int) -> Iterator[Finding]:
    """Raises UserError if torch cannot use them."""
    cards.check_cards(torch.device("cuda", index) for index in range(count))
    for index in range(count):
        card = torch.cuda.get_device_properties(index)
        facts = f"{card.total_memory / 1e9:.0f} GB, compute capability {card.major}.{card.minor}"
        yield Finding(f"GPU {index}", "ok", f"{card.name}, {facts}")


def kernels(choice: KernelChoice, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    """The check that each run starts with, at the sizes of Baichuan2-13B."""
    chosen, grouped = Kernels(choice), Kernels(choice)
    chosen.choose(OPS, _BAICHUAN2_13B, device, dtype)
    grouped.choose(["attention"], _GROUPED, device, dtype)
    for op, taken in chosen.versions.items():
        if failed := next((each for each in (chosen, grouped) if op in each.failures), None):
            instead = f"Runs would take the slower, {failed.versions[op]} one."
            yield Finding(op, "FAULT", f"{failed.failures[op]}. {instead}")
        elif taken != "plain":
            yield Finding(op, "ok", f"the {taken} version equals the plain one")
        elif op == "attention" and (reason := flash.why_unavailable(device, dtype)):
            yield Finding(op, "", f"plain, as {reason}")
        else:
            yield Finding(op, "", "plain")
