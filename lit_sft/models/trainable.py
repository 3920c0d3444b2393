"""All that strategies and the estimate need to know of trainable layers, so none need know LoRA."""

from collections.abc import Iterator

from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.dropout import KeyedDropout
from lit_sft.models.experts import LoraExperts
from lit_sft.models.loading import Cut
from lit_sft.models.lora_linear import LoraLinear
from lit_sft.models.token_rows import TokenRows


def needs_whole_weights(lm: CausalLM) -> str | None:
    """The method's name, if a trainable layer reads a frozen weight outside that weight's layer."""
    if any(type(module) is ParamWrapper for module in lm.modules()):
        return "LoRA on a router, or on experts of this form,"
    return "DoRA" if lm.tuning.get("use_dora") else None


def borrowed_parameters(lm: CausalLM) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    """Each module that reads a parameter of a child that it never calls, with that parameter."""
    for layer in lm.modules():
        if isinstance(layer, LoraLinear | LoraExperts):
            yield layer, layer.lora_A["default"].weight
            yield layer, layer.lora_B["default"].weight
        elif rows := rows_of(layer):
            yield layer, rows.trainable_tokens_delta


def rows_of(module: nn.Module) -> TokenRows | None:
    return getattr(module, "token_adapter", None)


def base_part(linear: nn.Module) -> nn.Module:
    return linear.base_layer if isinstance(linear, LoraLayer) else linear


class _Slice(nn.Module):
    """Takes the place of a LoRA matrix's nn.Linear, of which LoraLinear only reads the weight."""

    def __init__(self, whole: nn.Parameter, cut: Cut) -> None:
        super().__init__()
        self.whole, self.cut = whole, cut

    @property
    def weight(self) -> Tensor:
        return self.cut(self.whole)


def keep_outputs(linear: nn.Module, cut_rows: Cut) -> None:
    """Make a layer's trainable part compute some of the outputs. Its parameters stay whole."""
    if isinstance(linear, LoraLayer):
        linear.lora_B["default"] = _Slice(linear.lora_B["default"].weight, cut_rows)


def keep_inputs(linear: nn.Module, cut_columns: Cut) -> None:
    """Make a layer's trainable part read some of the inputs. Its parameters stay whole."""
    if not isinstance(linear, LoraLayer):
        return
    linear.lora_A["default"] = _Slice(linear.lora_A["default"].weight, cut_columns)
    dropout = linear.lora_dropout["default"]
    if isinstance(dropout, KeyedDropout):
        dropout.feature_keys = cut_columns(dropout.feature_keys[None])[0].clone()


def keep_features(embedding_or_head: nn.Module, cut_columns: Cut) -> None:
    """Make the rows of new tokens cover some of the hidden size. Their parameter stays whole."""
    if rows := rows_of(embedding_or_head):
        rows.cut = cut_columns


def bytes_kept(lm: CausalLM, in_mlp: bool) -> int:
    """What one layer's attention or MLP keeps for its trainable parameters' gradients, a token."""
    modules = lm.layers[0].named_modules()
    block = {name: module for name, module in modules if ("mlp" in name) == in_mlp}
    adapted = {n: m.in_features for n, m in block.items() if isinstance(m, LoraLayer)}
    inputs = {
        name: module.in_features
        for name, module in block.items()
        # Attention keeps its output in any case, and LoRA's own matrices are counted above.
        if isinstance(module, nn.Linear) and module.weight.requires_grad
        if ".lora_" not in name and not name.endswith("o_proj")
    }
    copies = 0
    if lm.kernels.is_fast("lora") and not needs_whole_weights(lm):
        inputs |= adapted
    else:  # each keeps a dropped copy of its input, and a byte of mask for each number of it
        copies = sum(adapted.values()) * (lm.dtype.itemsize + 1)
    # Projections that read the same input keep it once.
    same_input = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
    last_names = {name.rpartition(".")[2]: features for name, features in inputs.items()}
    distinct = {same_input.get(name, name): features for name, features in last_names.items()}
    return copies + sum(distinct.values()) * lm.dtype.itemsize
