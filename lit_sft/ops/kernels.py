"""Which version of each op a model runs, and the check that a fast version must pass first."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lit_sft.errors import first_line
from lit_sft.ops import convolution, cpu_matmul, delta_rule, flash, fused, grouped_linear, lora
from lit_sft.ops.attention import Attention
from lit_sft.ops.examples import Examples, Sizes
from lit_sft.ops.fused import Compiler, Function, compiled, eager
from lit_sft.spans import Spans

KernelChoice = Literal["auto", "compiled", "plain"]
Gather = Callable[[Any], list[Any]]  # an all-gather: returns one value from each process

# The plain and the fast version of each op. A fast version's first argument is a `Compiler`.
_FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "rms_norm": (fused.rms_norm, fused.FastRMSNorm.apply),
    "swiglu": (fused.swiglu, fused.fast_swiglu),
    "rotation": (fused.rotation, fused.fast_rotation),
    "lora": (lora.plain, lora.fast),
    "cross_entropy": (fused.cross_entropy, fused.fast_cross_entropy),
    "grouped_linear": (grouped_linear.plain, grouped_linear.fast),
    "widening": (flash.widening, flash.FastWidening.apply),
    "convolution": (convolution.plain, convolution.fast),
    "delta_rule": (delta_rule.plain, delta_rule.fast),
}
OPS = ("attention", *_FUNCTIONS)
# The largest relative error. Rounding alone gives a third of this or less.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
_TO_COMPILE = (
    "torch.compile needs a C++ compiler and Python's headers, which on Debian and Ubuntu come with "
    "`apt install g++ python3-dev`"
)


def gather_alone(value: Any) -> list[Any]:
    """The `Gather` of a job with one process."""
    return [value]


class Kernels:
    """The ops that a model's layers share. They are the plain versions until `choose` is called."""

    attention: Callable[[Spans], Attention]
    rms_norm: Function
    swiglu: Function
    rotation: Function
    lora: Function
    cross_entropy: Function
    grouped_linear: Function
    widening: Function
    convolution: Function
    delta_rule: Function

    def __init__(self, choice: KernelChoice = "auto") -> None:
        self.choice = choice
        self.failures: dict[str, str] = {}  # by op, why its best version is not used
        self.use({}, on_gpu=False)
        # The version of the entire decoding step. The engine sets it once compiling would pay off.
        self.decoding: str | None = None
        self.decoded_layers = 0  # how many times a layer has run in a decoding step

    def compiles_on(self, device: torch.device) -> bool:
        """Whether to compile from the start. On a CPU, compiling seldom pays for a short job."""
        return self.choice == "compiled" or device.type == "cuda"

    @contextmanager
    def plain(self) -> Iterator[None]:
        """A context in which every op except attention runs its plain version."""
        chosen = {op: getattr(self, op) for op in _FUNCTIONS}
        vars(self).update({op: plain for op, (plain, _) in _FUNCTIONS.items()})
        try:
            yield
        finally:
            vars(self).update(chosen)

    def use(self, versions: dict[str, str], on_gpu: bool, compiler: Compiler | None = None) -> None:
        """Use these versions without checking them. A memory trace passes its own `compiler`."""
        self.versions, self.on_gpu = versions, on_gpu
        for op in _FUNCTIONS:
            setattr(self, op, _function(op, versions.get(op, "plain"), compiler))
        if versions.get("attention", "plain") == "plain":
            self.attention = partial(Attention, on_gpu=on_gpu)
        else:
            self.attention = partial(flash.FlashAttention, on_gpu=on_gpu, widen=self.widening)

    def candidates(
        self, ops: Collection[str], device: torch.device, dtype: torch.dtype
    ) -> dict[str, list[str]]:
        """The versions that each op may have on this device, best first."""
        has_flash = self.choice != "plain" and not flash.why_unavailable(device, dtype)
        compiles = self.compiles_on(device)

        def fast_versions(op: str) -> list[str]:
            if op == "attention":
                return flash.versions(device) if has_flash else []
            if self.choice == "plain":
                return []
            if op == "delta_rule":
                is_suited = delta_rule.suits_kernel(device, dtype)
                return ["fla"] if is_suited and delta_rule.is_kernel_installed() else []
            return ["compiled", "eager"] if compiles and op != "grouped_linear" else ["eager"]

        used = [op for op in OPS if op in ops and (has_flash or op != "widening")]
        return {op: [*fast_versions(op), "plain"] for op in used}

    def choose(
        self,
        ops: Collection[str],
        sizes: Sizes,
        device: torch.device,
        dtype: torch.dtype,
        gather: Gather = gather_alone,
    ) -> None:
        """Use each op's best version that matches the plain version in every process."""
        candidates = self.candidates(ops, device, dtype)
        self.failures = {}
        unchecked = list(candidates)
        while unchecked:
            own = {}
            for op in unchecked:
                failure = _failure(op, candidates[op][0], Examples(sizes, device, dtype))
                own[op] = candidates[op], failure  # GPUs and packages may differ between processes
            reports, unchecked = gather(own), []
            for op in own:
                lists, failures = zip(*(report[op] for report in reports), strict=True)
                candidates[op] = [v for v in lists[0] if all(v in other for other in lists)]
                if any(other[0] != candidates[op][0] for other in lists):
                    unchecked.append(op)
                elif failure := next(filter(None, failures), None):
                    self.failures.setdefault(op, f"the {candidates[op][0]} version {failure}")
                    candidates[op].pop(0)
                    unchecked.append(op)
        self.use({op: versions[0] for op, versions in candidates.items()}, device.type == "cuda")

    def __str__(self) -> str:
        by_version: dict[str, list[str]] = {}
        for op, version in self.versions.items():
            by_version.setdefault(version, []).append(op)
        return "; ".join(f"{version} {', '.join(ops)}" for version, ops in by_version.items())


def _function(op: str, version: str, compiler: Compiler | None = None) -> Function:
    if op == "attention":
        return Attention if version == "plain" else flash.FlashAttention
    plain, fast = _FUNCTIONS[op]
    if version == "plain":
        return plain
    return partial(fast, (compiler or compiled) if version == "compiled" else eager)


def _failure(op: str, version: str, given: Examples) -> str | None:
    """Compare a version of an op with the plain version in fp32. Returns any problem found."""
    if version == "plain":
        return None
    # The check needs gradients and a true fp32, whatever modes its caller is in.
    with torch.inference_mode(False), torch.autocast(given.device.type, enabled=False):
        call, *inputs = getattr(given, op)()
        expected = _results(op, "plain", call, [_copy(x, torch.float32) for x in inputs])
        try:
            if op == "attention":
                flash.activate(version)
            with cpu_matmul.at_full_speed(given.device, given.dtype):
                results = _results(op, version, call, [_copy(x, given.dtype) for x in inputs])
        except Exception as error:  # a compiler or a driver can raise anything
            return crash_reason(error, version)
    for name, result in results.items():
        if result.shape != expected[name].shape:
            return f"gave a {name} of the wrong shape"
        error_size = relative_error(result, expected[name])
        if not error_size <= TOLERANCE[given.dtype]:  # NaN fails this too
            return f"differs from the plain one by {error_size:.2g} in its {name}"
    return None


def crash_reason(error: Exception, version: str) -> str:
    """Completes the sentence "This version ..." for a version whose check has raised `error`."""
    reason = f"failed: {type(error).__name__}: {first_line(error).rstrip('.')}"
    return f"{reason}. {_TO_COMPILE}" if version == "compiled" else reason


def _copy(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, Tensor) and x.is_floating_point():
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)
    return x


def _results(op: str, version: str, call: Function, inputs: list[Any]) -> dict[str, Tensor]:
    """The op's output, and the gradient of each input for a fixed upstream gradient."""
    function = _function(op, version)
    if op == "cross_entropy":
        with torch.no_grad():  # as in the head
            loss, gradient = call(function, *inputs)
        return {"output": loss, "gradient": gradient}
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    with torch.enable_grad():
        output = call(function, *inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(output, leaves, upstream.to(output))
    named = {f"gradient of input {n}": gradient for n, gradient in enumerate(gradients, 1)}
    return {"output": output.detach(), **named}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The norm detects a small error everywhere, and the maximum a large error in a few places."""
    difference = result.float() - expected
    overall = difference.norm() / expected.norm()
    largest = difference.abs().max() / expected.abs().max()
    return float(torch.maximum(overall, largest / 4))
