"""From `model.finetuning` and its related settings to what trains."""

from dataclasses import fields
from typing import Literal, get_args

from lit_sft.console import warn_once
from lit_sft.errors import one_of, require
from lit_sft.models.nn.quantization import Quantization
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.models.tuning.targets import split_names

Finetuning = Literal["lora", "full"]


def choose_method(
    finetuning: Finetuning,
    lora: Lora,
    freeze: str | list[str] | None,
    adapter: str | None,
    quantization: Quantization | None,
) -> Lora | Full:
    """Refuses the settings that cannot go together."""
    one_of(get_args(Finetuning), "model", finetuning=finetuning)
    if finetuning == "lora":
        require(
            not freeze,
            "model.freeze is for a full run, and with LoRA all weights are frozen. Add --config "
            "full, or leave model.freeze out.",
        )
        return lora
    require(
        not quantization,
        "model.quantization keeps weights in four bits, which a full run cannot train. Leave out "
        "--config qlora, or --config full.",
    )
    require(
        not adapter,
        "A full run has no use for model.adapter. Merge it with `lit_sft export`, and give that as "
        "the model. Or pass --model.finetuning lora.",
    )
    for name in ("modules_to_save", "use_dora", "use_rslora"):
        require(
            not getattr(lora, name),
            f"model.lora.{name} is for LoRA, and model.finetuning is full. Leave one of them out. "
            "model.freeze says what a full run does not train.",
        )
    # A recipe may hold these, and still be combined with `--config full`.
    if unused := [f.name for f in fields(lora) if getattr(lora, f.name) not in (f.default, None)]:
        warn_once(f"This is a full run, so model.lora's {', '.join(unused)} will have no effect.")
    return Full(tuple(split_names(freeze)))
