"""Which version of each op a model runs, and the check that a fast one must pass first."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lit_sft.errors import first_line
from lit_sft.ops import cross_entropy, flash, grouped_linear, lora, rms_norm, rotation, swiglu
from lit_sft.ops.attention import Attention, Scoring
from lit_sft.ops.compiling import Function, compiled, eager
from lit_sft.ops.examples import Examples, Sizes
from lit_sft.spans import Spans

KernelChoice = Literal["auto", "compiled", "plain"]
Gather = Callable[[Any], list[Any]]  # one value from each process

_FUNCTIONS = {
    "rms_norm": rms_norm,
    "swiglu": swiglu,
    "rotation": rotation,
    "lora": lora,
    "cross_entropy": cross_entropy,
    "grouped_linear": grouped_linear,
}
OPS = ("attention", *_FUNCTIONS)
# The size of an error as a share of the result's. A few roundings give a third of this or less.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def alone(value: Any) -> list[Any]:
    """The `Gather` of a lone process."""
    return [value]


class Kernels:
    """A model's layers share one of these. Its ops are the plain ones until `choose` is called."""

    attention: type[Attention]
    rms_norm: Function
    swiglu: Function
    rotation: Function
    lora: Function
    cross_entropy: Function
    grouped_linear: Function

    def __init__(self, choice: KernelChoice = "auto") -> None:
        self.choice = choice
        self.versions: dict[str, str] = {}  # of the ops that the model has
        self.faults: dict[str, str] = {}  # why an op is not the fast one that was meant
        for op in OPS:
            setattr(self, op, implementation(op, "plain"))

    def is_fast(self, op: str) -> bool:
        """Before the choice is made, whether it is meant to be."""
        return self.versions.get(op, self.choice) != "plain"

    def choose(
        self,
        ops: Collection[str],
        sizes: Sizes,
        device: torch.device,
        dtype: torch.dtype,
        gather: Gather = alone,
    ) -> None:
        """Take each fast op that gives its plain one's results in every process."""
        meant = {op: self._version(op, device, dtype) for op in OPS if op in ops}
        own_faults = {}
        # The check needs gradients and a true fp32, whatever modes its caller is in.
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            for op, version in meant.items():
                if fault := _fault(op, version, Examples(sizes, device, dtype)):
                    own_faults[op] = f"the {version} version {fault}"
        self.faults = {op: fault for faults in gather(own_faults) for op, fault in faults.items()}
        self.versions = meant | dict.fromkeys(self.faults, "plain")
        for op, version in self.versions.items():
            setattr(self, op, implementation(op, version))

    def _version(self, op: str, device: torch.device, dtype: torch.dtype) -> str:
        if self.choice == "plain":
            return "plain"
        if op == "attention":
            return "plain" if flash.why_unavailable(device, dtype) else "flash"
        if op == "grouped_linear":
            return "eager"
        return "compiled" if self.choice == "compiled" or device.type == "cuda" else "eager"

    def __str__(self) -> str:
        by_version: dict[str, list[str]] = {}
        for op, version in self.versions.items():
            by_version.setdefault(version, []).append(op)
        return "; ".join(f"{version} {', '.join(ops)}" for version, ops in by_version.items())


def implementation(op: str, version: str) -> Any:
    if op == "attention":
        return Attention if version == "plain" else flash.FlashAttention
    if version == "plain":
        return _FUNCTIONS[op].plain
    return partial(_FUNCTIONS[op].fast, compiled if version == "compiled" else eager)


def _fault(op: str, version: str, examples: Examples) -> str | None:
    """What is wrong with a version of an op, if anything. The plain one runs in fp32."""
    if version == "plain":
        return None
    arguments = getattr(examples, op)()
    expected = _results(op, "plain", [_copy(x, torch.float32) for x in arguments])
    try:
        results = _results(op, version, [_copy(x, examples.dtype) for x in arguments])
    except Exception as error:  # a compiler or a driver can raise anything
        return f"failed: {type(error).__name__}: {first_line(error).rstrip('.')}"
    for name, result in results.items():
        if result.shape != expected[name].shape:
            return f"gave a {name} of the wrong shape"
        error_size = _relative_error(result, expected[name])
        if not error_size <= _TOLERANCE[examples.dtype]:  # NaN fails this too
            return f"differs from the plain one by {error_size:.2g} in its {name}"
    return None


def _copy(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, Tensor) and x.is_floating_point():
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)
    return x


def _results(op: str, version: str, arguments: list[Any]) -> dict[str, Tensor]:
    """The op's output and, for a fixed gradient of that, the gradient of each input."""
    function = implementation(op, version)
    if op == "attention":
        function = partial(_attend, function)
    if op == "cross_entropy":
        with torch.no_grad():  # as in the head
            loss, gradient = function(*arguments)
        return {"output": loss, "gradient": gradient}
    inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    with torch.enable_grad():
        # An op may write to an input, which autograd does not allow on a leaf.
        output = function(*(x.clone() if isinstance(x, Tensor) else x for x in arguments))
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(output, inputs, upstream.to(output))
    named = {f"gradient of input {n}": gradient for n, gradient in enumerate(gradients, 1)}
    return {"output": output.detach(), **named}


def _attend(
    kind: type[Attention],
    spans: Spans,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scorings: tuple[Scoring, ...],
) -> Tensor:
    # A model's own window is too wide to hide any key of the example.
    narrowed = (replace(scoring, window=100 if scoring.window else None) for scoring in scorings)
    return torch.stack([kind(spans)(query, key, value, scoring) for scoring in narrowed])


def _relative_error(result: Tensor, expected: Tensor) -> float:
    """The norm shows a small error everywhere. The maximum shows a large one in a few places."""
    difference = result.float() - expected
    overall = difference.norm() / expected.norm()
    largest = difference.abs().max() / expected.abs().max()
    return float(torch.maximum(overall, largest / 4))
