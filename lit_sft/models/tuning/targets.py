"""Which of a model's layers `model.lora.targets` means, in the names that peft is given."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_sft.errors import require, suggest
from lit_sft.models.nn import moe

ALL, AUTO, QKV = ["all"], ["auto"], ["qkv"]
EXPERTS = "experts"  # stands for both weights of every expert
_ATTENTION_INPUTS = (
    *("W_pack", "q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
)
_MLP = ("gate_proj", "up_proj", "down_proj")  # in a mixture, peft takes these for the experts too


def find(model: Any, given: list[str], use_dora: bool) -> list[str]:
    """None `given` means the attention inputs, as it has in the runs that stored it."""
    left_out = {model.get_output_embeddings(), *moe.own_code_routers(model)}
    if given in (ALL, AUTO):  # nothing here would keep a router's choices balanced
        left_out |= moe.routers(model)
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in left_out
    ]
    has_experts = bool(moe.find(model))
    # peft has no DoRA for experts. And LoRA on Qwen3-30B-A3B's is 0.5 billion parameters.
    spares_experts = has_experts and (use_dora or given == AUTO)
    if has_experts and not spares_experts:
        layers.append(EXPERTS)
    if given == AUTO:  # some families keep each routed expert as linear layers of its own
        layers = [name for name in layers if ".experts." not in name]
    known = sorted({_short_name(name, spares_experts) for name in layers})
    choices = f"Set model.lora.targets to all, or to some of: {', '.join(known)}."
    if given in (ALL, AUTO):
        return known
    if not given or given == QKV:
        found = [name for name in known if name in _ATTENTION_INPUTS]
        require(found, f"This model's attention inputs have no name known here. {choices}")
        return found
    require(
        EXPERTS in layers or EXPERTS not in given,
        f"Only plain LoRA can go on experts, and only on gated ones without biases. {choices}",
    )
    for name in given:
        require(
            any(f".{layer}".endswith(f".{name}") for layer in layers),
            f"The LoRA target {name!r} is no linear layer in this model's body."
            f"{suggest(name, known)} {choices}",
        )
    return sorted(set(given))


def _short_name(layer: str, spares_experts: bool) -> str:
    """The last part of a layer's name, or two where peft would find more than is meant by one."""
    *_, parent, last = f".{layer}".split(".")
    return f"{parent}.{last}" if last.isdigit() or (spares_experts and last in _MLP) else last


def may_be_all(given: list[str], all_today: list[str]) -> bool:
    """In the first release, `all` had routers and no experts. Its runs must still go on."""
    theirs, ours = ({name.rpartition(".")[2] for name in names} for names in (given, all_today))
    return theirs >= ours - {EXPERTS}
