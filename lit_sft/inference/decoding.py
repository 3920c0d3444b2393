"""Continuing a batch of prompts."""

from collections.abc import Callable, Collection
from dataclasses import asdict
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

from lit_sft.data.packing import Pack
from lit_sft.errors import require
from lit_sft.inference.kv_cache import KVCache
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.generation import Generation
from lit_sft.models.source import context_length

AnyRank = Callable[[bool], bool]
NOT_FINITE = (
    "The model's output is not finite. In fp16, pass --trainer.precision bf16-mixed or 32-true; "
    "otherwise check the model's files."
)


@torch.no_grad()
def generate(
    lm: CausalLM,
    pack: Pack,
    settings: Generation,
    stop: list[int],
    any_rank: AnyRank | None = None,
    streamer: BaseStreamer | None = None,
) -> tuple[list[list[int]], Tensor]:
    """Each prompt's continuation without its stop token, and the losses of the pack's answers.

    Ranks that share one model's weights must all call it as often; they give `any_rank`.
    """
    if lm.why_unpacked or not settings.is_greedy or streamer:
        answers = _by_transformers(lm, pack, settings, stop, bool(any_rank), streamer)
        if any_rank or len(pack.targets):
            return answers, lm(pack)
        return answers, torch.zeros(0)
    # One pass over prompts and answers gives the loss and starts the generation.
    cache = KVCache(pack)
    hidden = lm.hidden_where_read(pack, cache)
    losses = lm.head(hidden[pack.answer_rows], pack.targets)
    answers = _greedy(lm, hidden[pack.prompt_rows], cache, settings.max_new_tokens, stop, any_rank)
    return answers, losses


def has_stopped(lm: CausalLM, settings: Generation, prompt: list[int], answer: list[int]) -> bool:
    """Whether the model ended the answer itself, and did not just run out of room."""
    return len(answer) < min(settings.max_new_tokens, context_length(lm.config) - len(prompt))


def _greedy(
    lm: CausalLM,
    hidden: Tensor,
    cache: KVCache,
    max_new_tokens: int,
    stop: Collection[int],
    any_rank: AnyRank | None,
) -> list[list[int]]:
    room = [min(max_new_tokens, context_length(lm.config) - length) for length in cache.lengths]
    answers: list[list[int]] = [[] for _ in room]
    active = list(range(len(room)))  # the sample in each row of `cache`
    while True:
        best, tokens = lm.head(hidden).max(-1)
        require(best.isfinite().all(), NOT_FINITE)
        unfinished = []
        for row, (sample, token) in enumerate(zip(active, tokens.tolist(), strict=False)):
            if token not in stop:
                answers[sample].append(token)
                if len(answers[sample]) < room[sample]:
                    unfinished.append(row)
        goes_on = any_rank(bool(unfinished)) if any_rank else bool(unfinished)
        if not goes_on:
            return answers
        rows = _without_gaps(unfinished)
        active = [active[row] for row in rows]
        if len(rows) < len(tokens):
            # Sharded ranks must all call the model, so a finished rank keeps one dummy row.
            rows = rows or [0]
            cache.keep(rows)
            tokens = tokens[rows]
        hidden = lm.decode(cache.positions[:, None], cache, input_ids=tokens[:, None])[:, 0]
        if active:
            cache.advance()


def _without_gaps(rows: list[int]) -> list[int]:
    """The rows in the order that moves fewest: those at the end take the places of missing ones."""
    at_the_end = [row for row in rows if row >= len(rows)]
    return [place if place in rows else at_the_end.pop() for place in range(len(rows))]


def _by_transformers(
    lm: CausalLM,
    pack: Pack,
    settings: Generation,
    stop: list[int],
    synced: bool,
    streamer: BaseStreamer | None,
) -> list[list[int]]:
    paths = zip(pack.paths, pack.prompt_lengths, strict=True)
    prompts = [pack.ids[path[:length]] for path, length in paths]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    ones = [torch.ones_like(prompt) for prompt in prompts]
    mask = pad_sequence(ones, batch_first=True, padding_side="left")
    options = asdict(settings)
    options["max_new_tokens"] = min(
        settings.max_new_tokens, context_length(lm.config) - ids.size(1)
    )
    if not settings.do_sample:
        del options["top_k"]
    lm.model.generation_config = GenerationConfig(
        **options, eos_token_id=stop, pad_token_id=stop[0], use_cache=True
    )
    with lm.autocast(ids.device):
        output = lm.model.generate(ids, attention_mask=mask, synced_gpus=synced, streamer=streamer)
    rows = output[:, ids.size(1) :].tolist()
    return [list(takewhile(lambda token: token not in stop, row)) for row in rows]
