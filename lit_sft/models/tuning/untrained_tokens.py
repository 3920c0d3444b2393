"""Markers of a chat template that a base model has never been trained on.

Tokens that pretraining never saw have nearly the same row in the head. Whatever LoRA does to the
layers below, such a token stays no likelier than the other unseen ones. If it ends an answer, the
model cannot learn to stop. So the rows of these tokens train beside the adapter.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.template import CALL, TRIAL_TOOL, trial_message
from lit_sft.data.records.record import BadRecord, Message, Record
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.token_rows import ROWS
from lit_sft.models.trained import TunedWeights, TuningConfig
from lit_sft.models.tuning.lora import PREFIX

_ROWS_AT_ONCE = 4096
# The cosine similarity above which two rows count as equal. SmolLM2-135M's <|im_end|> has 0.9999 to
# its nearest row in the base model, and 0.991 in the instruct model, which has learned the token.
_SAME_DIRECTION = 0.999


def find(lm: CausalLM, chat_format: ChatFormat) -> list[int]:
    """The tokens that answers need, that the model has never seen, and whose rows are frozen."""
    head = lm.loader.token_modules[-1]
    if _trains_entirely(lm, head):
        return []
    trainable = (lm.tuning.get("trainable_token_indices") or {}).get(head, ())
    weight = lm.loader.read(f"{head}.weight")
    markers = _answer_markers(chat_format) - set(trainable)
    ids = sorted(index for index in markers if index < len(weight))
    return [index for index, is_unseen in zip(ids, _unseen(weight, ids), strict=True) if is_unseen]


def _answer_markers(chat_format: ChatFormat) -> set[int]:
    """The end token, and the tokens that the template puts around reasoning and tool calls."""
    question = Message("user", "?")
    reasoned = Message("assistant", "!", learned=True, reasoning="So")
    call = replace(trial_message(CALL, 0), learned=True)
    labels: set[int] = set()
    for record in (Record((question, reasoned)), Record((question, call), (TRIAL_TOOL,))):
        with suppress(BadRecord):  # then no training record has this shape either
            for sample in chat_format.answers(record):
                labels.update(sample.labels)
    return {chat_format.eos_id} | (labels & chat_format.tokenizer.added_tokens_decoder.keys())


def _unseen(head: Tensor, ids: list[int]) -> list[bool]:
    """For each token, whether its row is zero or nearly equal to another row."""
    rows = normalize(head[ids].float())
    alike = torch.zeros(len(ids))  # each row counts itself too
    for part in head.split(_ROWS_AT_ONCE):
        alike += (normalize(part.float()) @ rows.T > _SAME_DIRECTION).sum(0)
    return ((alike > 1) | ~rows.any(1)).tolist()


def _trains_entirely(lm: CausalLM, module: str) -> bool:
    return f"{lm.finetuning.prefix}{module}.weight" in lm.trainable_shapes


def config_with_rows(lm: CausalLM, ids: list[int]) -> TuningConfig:
    """The config of `lm`'s adapter, if these tokens' rows train too."""
    indices = dict(lm.tuning.get("trainable_token_indices") or {})
    for module in lm.loader.token_modules:
        if not _trains_entirely(lm, module):
            indices[module] = list(dict.fromkeys([*indices.get(module, ()), *ids]))
    return lm.tuning | {"trainable_token_indices": indices}


def with_rows(adapter: TunedWeights, lm: CausalLM, ids: list[int]) -> TunedWeights:
    """Add the base model's rows for these tokens to an adapter. Its output does not change."""
    config, tensors = config_with_rows(lm, ids), dict(adapter.tensors)
    for module, wanted in config["trainable_token_indices"].items():
        name = f"{PREFIX}{module}.{ROWS}"
        rows = lm.loader.read(f"{module}.weight")[wanted].float()
        if name in tensors:
            rows[: len(tensors[name])] = tensors[name]
        tensors[name] = rows
    return replace(adapter, config=config, tensors=tensors)
