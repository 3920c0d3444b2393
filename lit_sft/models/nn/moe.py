"""The experts of a mixture-of-experts (MoE) model, with LoRA on them.

transformers keeps all of a layer's experts in two weights of [experts, outputs, inputs], which are
transposed in gpt-oss. peft adds its update to those weights in each pass, and so computes their
entire gradient. Here the update is applied to the tokens, as in a linear layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lit_sft.ops.grouped_linear import Groups
from lit_sft.ops.kernels import Kernels

_IMPLEMENTATION = "lit_sft"
WEIGHTS = ("gate_up_proj", "down_proj")
_PER_TOKEN = ("num_experts_per_tok", "top_k_experts")  # a config has one of these keys

# LoRA's two factors for each expert, whose product has the weight's shape, and its scale
Update = tuple[Tensor, Tensor, float]


def find(model: nn.Module) -> dict[str, Any]:
    """The modules of experts that lit_sft can run: gated, and with no norms."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)
    }


def routers(model: nn.Module) -> set[nn.Module]:
    """The routers and all their submodules. In some families a router is one linear layer."""
    blocks = (module for module in model.modules() if hasattr(module, "experts"))
    found = (getattr(block, name, None) for block in blocks for name in ("router", "gate"))
    return {part for router in found if isinstance(router, nn.Module) for part in router.modules()}


def custom_routers(model: nn.Module) -> set[nn.Module]:
    """The routers that are not exactly nn.Linear. Some subclass it, and return more values."""
    return {part for part in routers(model) if type(part) is not nn.Linear}


def per_token(experts: Any) -> int:
    """How many of these experts the router sends each token to."""
    counts = (getattr(experts.config, key, None) for key in _PER_TOKEN)
    return next((count for count in counts if isinstance(count, int)), experts.num_experts)


def inner_width(experts: Any) -> int:
    """The width of one expert's activation."""
    return experts.down_proj.size(1 if experts.is_transposed else 2)


def install(model: nn.Module, kernels: Kernels) -> None:
    """Make the model's experts run on `_forward`."""
    for module in find(model).values():
        module.config._experts_implementation = _IMPLEMENTATION
        module.kernels = kernels
    for router in routers(model):
        if hasattr(router, "e_score_correction_bias"):
            router.forward = partial(_without_autocast, router.forward)


def _without_autocast(route: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    """DeepSeek's kind of router asks for fp32, as its bias decides between close scores."""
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

    def multiply(x: Tensor, weights: Tensor) -> Tensor:
        weights = weights.to(dtype).contiguous()
        return experts.kernels.grouped_linear(x.to(dtype), weights, groups, experts.is_transposed)

    def project(x: Tensor, name: str) -> Tensor:
        result = multiply(x, getattr(experts, name))
        if experts.has_bias:
            # In fp32, because the gradient of a bias is a sum over all of its expert's rows.
            biases = getattr(experts, f"{name}_bias").float().index_select(0, owners)
            result = result + biases.to(dtype)
        if name not in updates:
            return result
        left, right, scale = updates[name]
        a, b = (left, right) if experts.is_transposed else (right, left)
        return result + multiply(scale * multiply(x, a), b)

    # Each row is selected once, so that the gradient has no sum whose order could vary.
    rows = hidden.repeat_interleave(top_k, 0).index_select(0, order)
    rows = project(experts._apply_gate(project(rows, "gate_up_proj")), "down_proj")
    by_token = rows.index_select(0, order.argsort()).view(tokens, top_k, -1)
    return (by_token * router_weights[..., None]).sum(1).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)


class LoraExperts(ParamWrapper):
    """peft's LoRA on one of the experts' two weights. Only its forward pass is replaced."""

    @classmethod
    def adopt(cls, layer: Any) -> None:
        """Change a peft layer to this class in place, if its experts run on `_forward`."""
        if type(layer) is ParamWrapper and hasattr(layer.get_base_layer(), "kernels"):
            layer.__class__ = cls

    def forward(self, *inputs: Tensor, **updates: Update) -> Tensor:
        own = self.get_delta_factors("default")
        return self.base_layer(*inputs, **updates, **{self.parameter_name: own})
