"""What a strategy needs to know about an adapter's layers, so that no strategy depends on peft."""

from collections.abc import Iterator
from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.decoder import MLP, SelfAttention
from lit_sft.models.nn.lora import KeyedDropout, LoraLinear
from lit_sft.models.nn.moe import LoraExperts
from lit_sft.models.nn.recurrent import GatedDeltaNet
from lit_sft.models.nn.token_rows import Cut, TokenRows


def needs_unsharded_weights(lm: CausalLM) -> str | None:
    """Names the kind of adapter, if it reads a frozen weight without calling that weight's module.

    Such an adapter cannot run where that module gathers or shards the weight.
    """
    if any(type(module) is ParamWrapper for module in lm.modules()):
        return "LoRA on a router, or on experts of this form,"
    return "DoRA" if lm.tuning.get("use_dora") else None


def borrowed_parameters(lm: CausalLM) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    """Yield (module, parameter) where a module reads a child's parameter without calling it."""
    for layer in lm.modules():
        adapted: list[Any] = [layer] if isinstance(layer, LoraLinear | LoraExperts) else []
        if isinstance(layer, MLP | SelfAttention | GatedDeltaNet):
            adapted = [part for part in layer.inputs if isinstance(part, LoraLinear)]
        for part in adapted:
            yield layer, part.lora_A["default"].weight
            yield layer, part.lora_B["default"].weight
        if isinstance(layer, GatedDeltaNet):
            yield layer, layer.conv1d.weight
            yield layer, layer.norm.weight
        if rows := token_rows_of(layer):
            yield layer, rows.trainable_tokens_delta


def token_rows_of(module: nn.Module) -> TokenRows | None:
    return getattr(module, "token_adapter", None)


def base_layer_of(linear: nn.Module) -> nn.Module:
    return linear.base_layer if isinstance(linear, LoraLayer) else linear


class _Slice(nn.Module):
    """Replaces a LoRA matrix's nn.Linear. `LoraLinear.matrix` applies `cut` to the weight."""

    def __init__(self, weight: nn.Parameter, cut: Cut) -> None:
        super().__init__()
        self.weight, self.cut = weight, cut


def shard_outputs(linear: nn.Module, cut_rows: Cut) -> None:
    """Make a layer's LoRA compute only this rank's outputs. Its parameters stay unsharded."""
    if isinstance(linear, LoraLayer):
        linear.lora_B["default"] = _Slice(linear.lora_B["default"].weight, cut_rows)


def shard_inputs(linear: nn.Module, cut_columns: Cut) -> None:
    """Make a layer's LoRA read only this rank's inputs. Its parameters stay unsharded."""
    if not isinstance(linear, LoraLayer):
        return
    linear.lora_A["default"] = _Slice(linear.lora_A["default"].weight, cut_columns)
    dropout = linear.lora_dropout["default"]
    if isinstance(dropout, KeyedDropout):
        dropout.feature_keys = cut_columns(dropout.feature_keys[None])[0].clone()


def shard_features(embedding_or_head: nn.Module, cut_columns: Cut) -> None:
    """Make trainable token rows use only this rank's columns. Their parameter stays unsharded."""
    if rows := token_rows_of(embedding_or_head):
        rows.cut = cut_columns
