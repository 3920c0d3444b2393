"""Attention as one variable-length flash call, for CUDA in half precision.

The kernel takes no bias, so ALiBi is folded into the dot product. Softmax ignores a constant in a
row, which lets the bias be slope × the key's position. Queries get 8 more columns that hold the
slope, and keys get 8 that hold the position. Half precision can hold neither in one number, so
the slope is a sum of three terms and the position a sum of two: six products, and two zeros to
make up the multiple of 8 that the kernel needs.

The kernel has no sinks either. But it returns the logarithm of each softmax's denominator. From
that we compute the share of the attention weight that the sink takes, and scale the output down.
"""

import inspect
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as registry
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from lit_sft.ops.attention import Attention, AttentionSpec
from lit_sft.ops.fused import Compiler, Function
from lit_sft.spans import Spans

COLUMNS = 8
_WIDEST_HEAD = 256
_MOST_POSITIONS = 1 << 16  # what a sum of two half-precision numbers holds exactly
# Kernels that can replace torch's own FlashAttention 2, best first. Each entry has torch's name for
# the kernel, the module that the kernel needs, and the compute capabilities that it runs on.
_NEWER = {
    "flash3": ("FA3", "flash_attn_interface", (9,)),
    "flash4": ("FA4", "flash_attn.cute", (9, 10)),
}
# torch 2.11 always allows grouped-query attention, and has no option for it.
_HAS_GQA_OPTION = "enable_gqa" in inspect.signature(varlen_attn).parameters
_GQA: dict[str, Any] = {"enable_gqa": True} if _HAS_GQA_OPTION else {}


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "flash attention needs a GPU"
    if dtype == torch.float32:
        return "flash attention needs half precision"
    if (_capability(device) or 8) < 8:
        return "flash attention needs an A100 or a later GPU"
    return None


def versions(device: torch.device) -> list[str]:
    """The flash versions that are installed and made for this GPU, best first."""
    newer = [
        version
        for version, (_, module, capabilities) in _NEWER.items()
        if _capability(device) in capabilities and _is_installed(module)
    ]
    return [*newer, "flash"]


def _capability(device: torch.device) -> int | None:
    """The major compute capability. None if there is no GPU, as when `plan` assumes one."""
    return torch.cuda.get_device_capability(device)[0] if torch.cuda.is_available() else None


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # the module's parent package is missing
        return False


def activate(version: str) -> None:
    """Make `varlen_attn` run this version's kernel, in the entire process."""
    if version in _NEWER:
        registry.activate_flash_attention_impl(_NEWER[version][0])
    elif registry.current_flash_attention_impl() in {name for name, _, _ in _NEWER.values()}:
        registry.restore_flash_attention_impl()


def widening(query: Tensor, key: Tensor, value: Tensor, columns: Sequence[Tensor]) -> list[Tensor]:
    """Append columns to each head of the queries, keys and values.

    Each input is [tokens, heads, width], and its columns broadcast to [tokens, heads, columns].
    """
    pairs = zip((query, key, value), columns, strict=True)
    return [torch.cat([x, extra.expand(*x.shape[:-1], -1)], -1) for x, extra in pairs]


class FastWidening(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiler: Compiler, *inputs: Any) -> tuple[Tensor, ...]:
        query, key, value, columns = inputs
        ctx.width = query.size(-1)
        return tuple(compiler(widening)(query, key, value, list(columns)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad[..., : ctx.width] for grad in grads), None


class FlashAttention(Attention):
    def __init__(self, spans: Spans, on_gpu: bool = False, widen: Function = widening) -> None:
        super().__init__(spans, on_gpu)
        self._widen = widen
        self._columns: dict[AttentionSpec, tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        spans, width = self.spans, value.size(-1)
        # With one query in each span (a filler pack, or the last layer of a prefill), the kernel
        # would take its decoding path, which the check at start-up does not cover.
        decodes = max(spans.query_lengths) == 1
        is_unsupported = spec.softcap or width > _WIDEST_HEAD  # Gemma 2; Gemma 4's global layers
        is_too_long = spec.slopes and max(spans.key_lengths) > _MOST_POSITIONS
        if decodes or is_unsupported or is_too_long:
            return super().attend(query, key, value, spec)
        if spec.slopes:
            query, key, value = self._fold_alibi(query, key, value, spec)
        if spec.sinks is not None:
            return self._with_sinks(query, key, value, spec, spec.sinks)
        return self._call(query, key, value, spec)[..., :width]

    def _with_sinks(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor
    ) -> Tensor:
        output, log_totals = self._call(query, key, value, spec, return_aux=AuxRequest(lse=True))
        log_totals = log_totals.detach().T
        if output.requires_grad:
            # The kernel gives no gradient for `log_totals`. The mean score under fixed weights has
            # the same gradient, and a second call, with the keys as its values, computes that.
            mean_keys = self._call(query.detach(), key.detach(), key, spec)
            mean_scores = spec.scale * (query * mean_keys).sum(-1, dtype=torch.float32)
            log_totals = log_totals + (mean_scores - mean_scores.detach())
        return output * torch.sigmoid(log_totals - sinks)[..., None].to(output.dtype)

    def _call(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, **options: Any
    ) -> Any:
        spans, keys_to_the_left = self.spans, spec.window - 1 if spec.window else -1
        return varlen_attn(
            query,
            key,
            value,
            spans.query_offsets,
            spans.key_offsets,
            max(spans.query_lengths),
            max(spans.key_lengths),
            scale=spec.scale,
            window_size=(keys_to_the_left, 0),
            **_GQA | options,
        )

    def _fold_alibi(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Sequence[Tensor]:
        if spec not in self._columns:
            self._columns[spec] = (
                _slope_columns(spec, query.dtype).to(query.device, non_blocking=True),
                _position_columns(self.spans.key_positions, key.dtype),
                value.new_zeros(COLUMNS),
            )
        return self._widen(query, key, value, self._columns[spec])


def _slope_columns(spec: AttentionSpec, dtype: torch.dtype) -> Tensor:
    """[heads, 8]. The kernel scales every product, so the slopes are divided by that scale."""
    rest = torch.tensor(spec.slopes, dtype=torch.float64) / spec.scale
    terms = []
    for _ in range(3):
        terms.append(rest.to(dtype))
        rest = rest - terms[-1]
    zero = torch.zeros_like(terms[0])
    return torch.stack([*terms, *terms, zero, zero], -1)


def _position_columns(positions: Tensor, dtype: torch.dtype) -> Tensor:
    """[keys, 1, 8]. Each part has at most 8 significant bits, up to position 65,535."""
    low = positions % 256
    high = positions - low
    zero = torch.zeros_like(low)
    return torch.stack([high, high, high, low, low, low, zero, zero], -1).to(dtype)[:, None]
