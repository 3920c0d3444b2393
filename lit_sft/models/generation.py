"""Continuing a batch of prompts."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from lit_sft.data.packing import Pack
from lit_sft.errors import at_least, require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.layouts import KVCache
from lit_sft.models.source import context_length, small_files

AnyRank = Callable[[bool], bool]
NOT_FINITE = (
    "The model's output is not finite. In fp16, pass --trainer.precision bf16-mixed or 32-true; "
    "otherwise check the model's files."
)


@dataclass
class Generation:
    """How to decode. The model's own generation_config.json gives only its stop tokens.

    Args:
        max_new_tokens: The longest answer.
        do_sample: Sample, in place of taking the likeliest token.
        temperature: For sampling.
        top_k: Sample from this many tokens; 0 is all.
        top_p: Sample from the tokens that hold this much probability.
        num_beams: More than 1 is beam search.
        length_penalty: For beam search.
        repetition_penalty: 1 is none.
        no_repeat_ngram_size: 0 is none.
    """

    max_new_tokens: int = 512
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    def __post_init__(self) -> None:
        key = "model.generation"
        at_least(1, key, max_new_tokens=self.max_new_tokens, num_beams=self.num_beams)
        at_least(0, key, top_k=self.top_k, no_repeat_ngram_size=self.no_repeat_ngram_size)
        at_least(
            1e-3, key, temperature=self.temperature, repetition_penalty=self.repetition_penalty
        )
        require(0 < self.top_p <= 1, f"{key}.top_p is {self.top_p}. Set it in (0, 1].")
        require(
            self.do_sample or (self.temperature, self.top_k, self.top_p) == (1, 0, 1),
            f"temperature, top_k and top_p need sampling. Add --{key}.do_sample true.",
        )

    @property
    def is_greedy(self) -> bool:
        return self == Generation(self.max_new_tokens)


def stop_tokens(name_or_path: str, eos_id: int) -> list[int]:
    """The token that ends a learned answer, then any others that the model stops at."""
    path, listed = small_files(name_or_path), None
    if (path / "generation_config.json").exists():
        listed = GenerationConfig.from_pretrained(path).eos_token_id
    return list(dict.fromkeys([eos_id, *([listed] if isinstance(listed, int) else listed or [])]))


@torch.no_grad()
def generate(
    lm: CausalLM,
    pack: Pack,
    settings: Generation,
    stop: list[int],
    any_rank: AnyRank | None = None,
    streamer: Any = None,
) -> tuple[list[list[int]], Tensor]:
    """Each prompt's continuation without its stop token, and the losses of the pack's answers.

    Ranks that share one model's weights must all call it as often; they give `any_rank`.
    """
    if lm.slow_reason or not settings.is_greedy or streamer:
        answers = _by_transformers(lm, pack, settings, stop, bool(any_rank), streamer)
        return answers, lm(pack) if any_rank or len(pack.targets) else torch.zeros(0)
    # One pass over prompts and answers gives the loss and starts the generation.
    cache = KVCache(pack)
    hidden = lm.hidden_where_read(pack, cache)
    losses = lm.head(hidden[pack.answer_rows], pack.targets)
    hidden = hidden[pack.prompt_rows]
    return _greedy(lm, hidden, cache, settings.max_new_tokens, stop, any_rank or bool), losses


def _greedy(
    lm: CausalLM,
    hidden: Tensor,
    cache: KVCache,
    most: int,
    stop: Collection[int],
    any_rank: AnyRank,
) -> list[list[int]]:
    room = [min(most, context_length(lm.config) - length) for length in cache.lengths]
    answers: list[list[int]] = [[] for _ in room]
    active = list(range(len(room)))  # the sample in each row of `cache`
    while True:
        best, tokens = lm.head(hidden).max(-1)
        require(best.isfinite().all(), NOT_FINITE)
        going = []
        for row, (sample, token) in enumerate(zip(active, tokens.tolist(), strict=False)):
            if token not in stop:
                answers[sample].append(token)
                if len(answers[sample]) < room[sample]:
                    going.append(row)
        if not any_rank(bool(going)):
            return answers
        # Rows from the end fill the gaps. Sharded ranks must all call the model, so a rank that
        # has finished keeps one dummy row.
        spare = [row for row in going if row >= len(going)]
        rows = [row if row in going else spare.pop() for row in range(len(going))]
        active = [active[row] for row in rows]
        if len(rows) < len(tokens):
            cache.keep(rows or [0])
            tokens = tokens[rows or [0]]
        hidden = lm.decode(cache.positions[:, None], cache, input_ids=tokens[:, None])[:, 0]
        if active:
            cache.advance()


def _by_transformers(
    lm: CausalLM, pack: Pack, settings: Generation, stop: list[int], synced: bool, streamer: Any
) -> list[list[int]]:
    paths = zip(pack.paths, pack.prompt_lengths, strict=True)
    prompts = [pack.ids[path[:length]] for path, length in paths]
    ids, real = (
        pad_sequence(rows, batch_first=True, padding_side="left")
        for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
    )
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
        output = lm.model.generate(ids, attention_mask=real, synced_gpus=synced, streamer=streamer)
    rows = output[:, ids.size(1) :].tolist()
    return [list(takewhile(lambda token: token not in stop, row)) for row in rows]
