"""Converting an adapter's embedding and head between peft's formats and lit_sft's.

peft stores these two modules in several ways. lit_sft has one way: either the entire weight is
trained or only some of its rows are, and tied weights are stored once.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from lit_sft.errors import UserError, first_line, require
from lit_sft.models.baichuan2.model import NormHead
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.token_rows import ROWS
from lit_sft.models.pretrained import source
from lit_sft.models.pretrained.loader import build_empty
from lit_sft.models.pretrained.multimodal import embedding_and_head
from lit_sft.models.pretrained.vocabulary import NewToken
from lit_sft.models.trained import MERGE_WITH_PEFT, TunedWeights
from lit_sft.models.tuning import adapter_names
from lit_sft.models.tuning.lora import PREFIX
from lit_sft.models.tuning.targets import modules_named

# The suffixes under which peft stores an entire weight. The first two are trained weights. The
# last two are frozen weights, which peft stores if the vocabulary was resized.
_WEIGHT_SUFFIXES = [
    "weight",
    "modules_to_save.weight",
    "token_adapter.base_layer.weight",
    "original_module.weight",
]


def has_only_lora(adapter: TunedWeights) -> bool:
    """Whether all its tensors are LoRA's own, which need no conversion."""
    return all(".lora_" in name for name in adapter.tensors)


def for_peft(adapter: TunedWeights, lm: CausalLM) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config changes and the extra tensors that peft needs in order to load an adapter."""
    config, tensors = adapter.config, adapter.tensors
    if has_only_lora(adapter):
        return {}, {}
    model = build_empty(lm.config, torch.float32, packed=False)  # `lm` may be one pipeline stage
    (embedding, _), (head, head_module) = embedding_and_head(model).items()
    if config.get("ensure_weight_tying") and f"{PREFIX}{embedding}.weight" in tensors:
        return {}, {f"{PREFIX}{head}.weight": tensors[f"{PREFIX}{embedding}.weight"].clone()}
    indices = dict(config.get("trainable_token_indices") or {})
    if head in indices and isinstance(head_module, NormHead):
        # peft's layer for trainable rows would skip the normalisation, so store the entire head.
        weight = lm.loader.read(f"{head}.weight").to(torch.float32, copy=True)
        weight[indices.pop(head)] = tensors[f"{PREFIX}{head}.{ROWS}"]
        return {"trainable_token_indices": indices or None}, {f"{PREFIX}{head}.weight": weight}
    return {}, {}


def from_peft(adapter: TunedWeights, base: str) -> TunedWeights:
    """Convert another tool's adapter to lit_sft's format, without changing what it computes."""
    adapter = adapter_names.convert_adapter(adapter, base)
    base_config = source.load_config(base)
    model = build_empty(base_config, torch.float32, packed=False)
    ends = embedding_and_head(model)
    embedding, head = ends
    is_tied = ends[embedding].weight is ends[head].weight
    tensors = dict(adapter.tensors)
    indices = _trainable_rows(adapter, model, embedding)
    if is_tied and embedding in indices:
        indices.setdefault(head, indices[embedding])
        require(
            indices[head] == indices[embedding],
            f"The adapter {adapter.label} trains different rows of the embedding and the head, "
            f"which are tied. {MERGE_WITH_PEFT}",
        )

    weights = _fold_rows_into_weights(tensors, indices, list(ends), is_tied)
    saved = list(adapter.config.get("modules_to_save") or ())
    known = modules_named(model, saved)
    saved += [name for name in ends if weights[name] is not None and name not in known]
    keeps_tie = is_tied and _drop_tied_copy(tensors, embedding, head, "weight")
    if is_tied and _drop_tied_copy(tensors, embedding, head, ROWS):
        indices.pop(head, None)
    config = adapter.config | {
        "modules_to_save": sorted(saved) or None,
        "ensure_weight_tying": keeps_tie or None,
        "trainable_token_indices": indices or None,
    }
    sizes = [len(weight) for weight in weights.values() if weight is not None]
    sizes += [max(ids) + 1 for ids in indices.values()]
    if sizes:
        config |= _vocabulary(adapter.label, base, base_config, max(sizes))
    return replace(adapter, config=config, tensors=tensors)


def _fold_rows_into_weights(
    tensors: dict[str, Tensor], indices: dict[str, list[int]], ends: list[str], is_tied: bool
) -> dict[str, Tensor | None]:
    """Where both a module's entire weight and its trained rows are stored, combine the two.

    Changes `tensors` and `indices`. Returns each module's entire weight, or None if not stored.
    """
    embedding, head = ends
    weights, rows = {}, {}
    for name in ends:
        found = [tensors.pop(f"{PREFIX}{name}.{suffix}", None) for suffix in _WEIGHT_SUFFIXES]
        weights[name] = next((tensor for tensor in found if tensor is not None), None)
        rows[name] = tensors.pop(f"{PREFIX}{name}.{ROWS}", None)
    if is_tied and rows[embedding] is not None:
        rows[head] = rows[embedding]
    for name in ends:
        weight, trained_rows = weights[name], rows[name]
        if weight is not None:
            if trained_rows is not None and name in indices:
                weight = weight.index_copy(0, torch.tensor(indices.pop(name)), trained_rows)
            tensors[f"{PREFIX}{name}.weight"] = weight
        elif trained_rows is not None:
            tensors[f"{PREFIX}{name}.{ROWS}"] = trained_rows
    return weights


def _trainable_rows(adapter: TunedWeights, model: Any, embedding: str) -> dict[str, list[int]]:
    """peft's `trainable_token_indices`, by the modules' full names."""
    given = adapter.config.get("trainable_token_indices") or {}
    if isinstance(given, list):
        return {embedding: given}
    return {full: ids for name, ids in given.items() for full in modules_named(model, [name])}


def _drop_tied_copy(tensors: dict[str, Tensor], embedding: str, head: str, suffix: str) -> bool:
    """Remove the head's tensor if it equals the embedding's. Returns whether it did."""
    first, second = (tensors.get(f"{PREFIX}{name}.{suffix}") for name in (embedding, head))
    if first is None or second is None or not torch.equal(first, second):
        return False
    del tensors[f"{PREFIX}{head}.{suffix}"]
    return True


def _vocabulary(adapter: str, base: str, base_config: Any, rows: int) -> dict[str, Any]:
    """The config keys for an adapter's new tokens, which only the tokenizer beside it records."""
    path = source.folder(adapter, *source.TOKENIZER_FILES, config="adapter_config.json")
    stored_size = source.vocabulary_size(base_config)
    tokens = []
    if (path / "tokenizer_config.json").exists():
        tokens = _tokens_beyond(len(source.load_tokenizer(base)), path, base_config)
    else:
        require(
            rows <= stored_size,
            f"The adapter {adapter} has rows for {rows:,} tokens, and {base} for {stored_size:,}. "
            "Save the tokenizer that it was trained with into its folder, or check the model.",
        )
    if not tokens and rows <= stored_size:
        return {}
    return {"new_tokens": [t._asdict() for t in tokens], "vocab_size": max(rows, stored_size)}


def _tokens_beyond(count: int, path: Path, base_config: Any) -> list[NewToken]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, config=base_config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(
            f"Could not load the tokenizer in {path}: {first_line(error)}. Save it there again."
        ) from error
    added = {i: token for i, token in tokenizer.added_tokens_decoder.items() if i >= count}
    require(
        len(tokenizer) <= count + len(added),
        f"The tokenizer in {path} is not the base model's tokenizer plus new tokens. "
        f"{MERGE_WITH_PEFT}",
    )
    return [NewToken(added[index].content, added[index].special) for index in sorted(added)]
