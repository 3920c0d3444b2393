"""The experts of a mixture-of-experts (MoE) model, with LoRA on them.

transformers keeps all of a layer's experts in two weights of [experts, outputs, inputs], which are
transposed in gpt-oss. peft adds its update to those weights in each pass, and so computes their
entire gradient. Here the update is applied to the tokens, as in a linear layer.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lit_sft.models.nn.four_bit import FourBit
from lit_sft.ops.grouped_linear import Groups
from lit_sft.ops.kernels import Kernels

_IMPLEMENTATION = "lit_sft"
WEIGHTS = ("gate_up_proj", "down_proj")
_PER_TOKEN = ("num_experts_per_tok", "top_k_experts")  # a config has one of these keys

Update = tuple[Tensor, Tensor, float]  # LoRA's A and B for each expert, and its scale


def find(model: nn.Module) -> dict[str, Any]:
    """The modules of experts that lit_sft can run: gated, and with no norms."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)
    }


class Block(NamedTuple):
    """One layer's router, and how many experts it chooses among."""

    router: nn.Module
    experts: int


def _routers_and_experts(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    for module in model.modules():
        for name in ("router", "gate") if hasattr(module, "experts") else ():
            if isinstance(router := getattr(module, name, None), nn.Module):
                yield router, module.get_submodule("experts")


def blocks(model: nn.Module) -> list[Block]:
    """The MoE blocks of a known family. Their experts may be wrapped in peft's layers."""
    return [
        Block(router, experts.num_experts)
        for router, holder in _routers_and_experts(model)
        for experts in find(holder).values()
    ]


def routers(model: nn.Module) -> set[nn.Module]:
    """The routers and all their submodules. In some families a router is one linear layer."""
    return {part for router, _ in _routers_and_experts(model) for part in router.modules()}


def custom_routers(model: nn.Module) -> set[nn.Module]:
    """The routers that are not exactly nn.Linear. Some subclass it, and return more values."""
    return {part for part in routers(model) if type(part) is not nn.Linear}


def per_token_by_config(config: Any) -> int | None:
    """How many experts a router sends each token to. None for a dense model."""
    counts = (getattr(config, key, None) for key in _PER_TOKEN)
    return next((count for count in counts if isinstance(count, int)), None)


def per_token(experts: Any) -> int:
    return per_token_by_config(experts.config) or experts.num_experts


def inner_width(experts: Any) -> int:
    """The width of one expert's activation."""
    shape = experts.four_bit.get("down_proj", experts.down_proj).shape
    return shape[1 if experts.is_transposed else 2]


def install(model: nn.Module, kernels: Kernels) -> None:
    """Make the model's experts run on `_forward`."""
    for module in find(model).values():
        module.config._experts_implementation = _IMPLEMENTATION
        module.kernels, module.four_bit = kernels, {}
    for router in routers(model):
        if hasattr(router, "e_score_correction_bias"):
            router.forward = partial(_without_autocast, router.forward)


def keep_packed(experts: Any, name: str, packed: nn.Parameter, format: FourBit) -> None:
    """Replace one of the experts' `WEIGHTS` by its bytes in four bits."""
    setattr(experts, name, packed)
    experts.four_bit[name] = format


def _without_autocast(route: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    """Routers like DeepSeek's need fp32, because their bias decides between close scores."""
    with torch.autocast(hidden.device.type, enabled=False):
        return route(hidden)


def _forward(
    experts: Any, hidden: Tensor, chosen: Tensor, router_weights: Tensor, **updates: Update
) -> Tensor:
    """transformers calls this. `chosen` and `router_weights` are [tokens, experts per token]."""
    tokens, top_k = chosen.shape
    owners, order = chosen.flatten().sort(stable=True)
    every_expert = torch.arange(experts.num_experts, device=owners.device)
    ends = torch.searchsorted(owners, every_expert, right=True, out_int32=True)
    groups = Groups(ends, len(owners))
    # Autocast does not know the grouped product, so its inputs are cast here.
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype

    def multiply(x: Tensor, weights: Tensor, is_transposed: bool = False) -> Tensor:
        weights = weights.to(dtype).contiguous()
        return experts.kernels.grouped_linear(x.to(dtype), weights, groups, is_transposed)

    def project(x: Tensor, name: str) -> Tensor:
        if format := experts.four_bit.get(name):
            packed = getattr(experts, name)
            result = _FourBitProduct.apply(x.to(dtype), packed, format, experts, groups)
        else:
            result = multiply(x, getattr(experts, name), experts.is_transposed)
        if experts.has_bias:
            # In fp32, because the gradient of a bias is a sum over all of its expert's rows.
            biases = getattr(experts, f"{name}_bias").float().index_select(0, owners)
            result = result + biases.to(dtype)
        if name not in updates:
            return result
        a, b, scale = updates[name]
        return result + multiply(scale * multiply(x, a), b)

    # Each row is selected once, so that the gradient has no sum whose order could vary.
    rows = hidden.repeat_interleave(top_k, 0).index_select(0, order)
    rows = project(experts._apply_gate(project(rows, "gate_up_proj")), "down_proj")
    by_token = rows.index_select(0, order.argsort()).view(tokens, top_k, -1)
    return (by_token * router_weights[..., None]).sum(1).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)


class _FourBitProduct(torch.autograd.Function):
    """Dequantises the weights again for the backward pass, where autograd would keep them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, format: FourBit, experts: Any, groups: Groups
    ) -> Tensor:
        ctx.format, ctx.experts, ctx.groups = format, experts, groups
        ctx.save_for_backward(packed)
        weights = format.dequantize(packed, x.dtype)
        return experts.kernels.grouped_linear(x, weights, groups, experts.is_transposed)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weights, experts = ctx.format.dequantize(*ctx.saved_tensors, upstream.dtype), ctx.experts
        grad_x = experts.kernels.grouped_linear(
            upstream.contiguous(), weights, ctx.groups, not experts.is_transposed
        )
        return grad_x, None, None, None, None


class LoraExperts(ParamWrapper):
    """peft's LoRA on one of the experts' two weights. Only its forward pass is replaced."""

    @classmethod
    def adopt(cls, layer: Any) -> None:
        """Change a peft layer to this class in place, if its experts run on `_forward`."""
        if type(layer) is ParamWrapper and hasattr(layer.get_base_layer(), "kernels"):
            layer.__class__ = cls

    def forward(self, *inputs: Tensor, **updates: Update) -> Tensor:
        # peft's own `get_delta_factors` casts to the weight's dtype, which may be bytes.
        a = self.lora_A["default"].weight.unflatten(0, (self.num_experts, -1))
        b = self.lora_B["default"].weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        own = a, b, self.scaling["default"]
        return self.base_layer(*inputs, **updates, **{self.parameter_name: own})
