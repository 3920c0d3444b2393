"""Linear layers on a few rows in fp32 on a CPU, as in decoding. They have no gradient.

Such a layer should take as long as reading its weight does. torch's own product, through MKL, took
two to four times that on an AMD EPYC, and ran a single row on one thread.
"""

import torch
from torch import Tensor, nn

_MOST_TRANSPOSED_ROWS = 4  # with more, oneDNN's product is the faster one
_LEAST_WEIGHTS = 1 << 16  # a smaller matrix costs less than oneDNN's set-up


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# torch.compile takes oneDNN's op only with a constant weight, so that op goes inside one of ours.
_library = torch.library.Library("lit_sft", "DEF")
_library.define("onednn_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("onednn_linear", _onednn_linear, "CPU")
_library.impl("onednn_linear", torch.nn.functional.linear, "Meta")


def applies_to(weight: Tensor) -> bool:
    has_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_large = weight.numel() >= _LEAST_WEIGHTS
    return has_libraries and is_large and weight.is_cpu and weight.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(-1, x.size(-1))
    count = rows.size(0)
    if count > _MOST_TRANSPOSED_ROWS:
        return torch.ops.lit_sft.onednn_linear(x, weight, bias)
    if count == 1:  # MKL uses all threads only from two rows on
        rows = torch.cat([rows, rows])
    width = weight.size(0)
    # Without as_strided, the compiler leaves this result transposed, and then vectorises the next
    # ops across the few rows. That made attention ten times slower.
    by_row = (weight @ rows.T).T[:count].contiguous().as_strided((count, width), (width, 1))
    output = by_row.view(*x.shape[:-1], width)
    return output if bias is None else output + bias


def forward(layer: nn.Linear, x: Tensor) -> Tensor:
    """Takes the place of `nn.Linear.forward`."""
    return linear(x, layer.weight, layer.bias)
