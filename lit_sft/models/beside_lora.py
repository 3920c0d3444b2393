"""What an adapter trains beside its LoRA layers: whole modules, and the rows of new tokens."""

from typing import Any

from torch import nn

from lit_sft.errors import require
from lit_sft.models.loading import Loader
from lit_sft.models.lora import modules_named
from lit_sft.models.token_rows import TokenRows
from lit_sft.models.trained import Tuning
from lit_sft.models.wrappers import ends_of


def train_whole(model: Any, config: Tuning, loader: Loader) -> None:
    """As in peft, saving one of two tied modules unties them, unless the config keeps the tie."""
    modules = modules_named(model, config.get("modules_to_save", ()))
    embedding, head = ends_of(model).values()
    saved = {part for module in modules.values() for part in module.modules()}
    is_tied = embedding.weight is head.weight
    if is_tied and saved & {embedding, head} and not config.get("ensure_weight_tying"):
        loader.untie_head(model)
    for name, module in modules.items():
        require(
            not any(buffer.startswith(f"{name}.") for buffer in loader.buffers),
            f"{name} holds state that is no weight, which an adapter cannot save here. Take it out "
            "of model.lora.modules_to_save.",
        )
        module.requires_grad_(True)


def rows_config(model: Any, new_ids: tuple[int, ...]) -> Tuning:
    """The key by which peft knows the rows to train. Where all rows train, it needs none."""
    indices: dict[str, list[int]] = {}
    weights = set()
    for name, module in ends_of(model).items():
        if new_ids and not module.weight.requires_grad and module.weight not in weights:
            indices[name] = list(new_ids)
        weights.add(module.weight)
    return {"trainable_token_indices": indices} if indices else {}


def train_rows(model: Any, config: Tuning) -> None:
    """A head that is tied to the embedding shares its rows too."""
    indices = config.get("trainable_token_indices") or {}
    rows: dict[nn.Parameter, TokenRows] = {}
    for name, module in ends_of(model).items():
        if name in indices and module.weight not in rows:
            rows[module.weight] = TokenRows(indices[name], module.weight)
        if module.weight in rows:
            rows[module.weight].attach(module)
