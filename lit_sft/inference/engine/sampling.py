"""Choosing each request's next token, with transformers' logits processors in their usual order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lit_sft.errors import UserError
from lit_sft.inference.request import Request
from lit_sft.models.generation import Generation
from lit_sft.models.precision import precision_without_overflow

_NO_TOKEN = -1
_LOWEST_SCORE = -1e30  # stays finite when it is divided by any temperature

Warping = tuple[float, int, float]  # temperature, top_k and top_p


def non_finite_output_error(device: torch.device) -> UserError:
    return UserError(
        "The model's output is not finite. If it runs in fp16, pass --trainer.precision "
        f"{precision_without_overflow(device.type)} (to `chat` and `serve`, as --precision). "
        "Otherwise check the model's files."
    )


class Sampler:
    """Each request has its own random generator, so other requests cannot change its text."""

    def __init__(self) -> None:
        self._generators: WeakKeyDictionary[Request, torch.Generator] = WeakKeyDictionary()
        # The position of the last token drawn, and the generator's state before that draw.
        self._last_draw: WeakKeyDictionary[Request, tuple[int, Tensor]] = WeakKeyDictionary()

    def choose(self, logits: Tensor, requests: Sequence[Request]) -> list[int]:
        """`logits` has one row per request. This synchronises with the device only once."""
        is_finite = logits.amax(-1).isfinite()
        scores = logits.to(torch.float32, copy=True)
        drawing: defaultdict[Warping, list[int]] = defaultdict(list)  # rows, by their settings
        for row, request in enumerate(requests):
            settings = request.settings
            if penalties := _penalties(settings):
                history = _tensor_on(scores.device, [request.all_tokens])
                scores[row] = penalties(history, scores[row : row + 1])[0]
            if offsets := _offsets(request):
                tokens = _tensor_on(scores.device, list(offsets))
                scores[row, tokens] += _tensor_on(scores.device, list(offsets.values()))
            if request.constraint and not request.finish_reason:
                forbidden = request.constraint.forbidden().to(scores.device, non_blocking=True)
                # A ban on repeats gives way if it would leave the constraint no token.
                scores[row].clamp_(min=_LOWEST_SCORE).masked_fill_(forbidden, -torch.inf)
            if settings.do_sample:
                drawing[settings.temperature, settings.top_k, settings.top_p].append(row)
        for warping, rows in drawing.items():
            index = _tensor_on(scores.device, rows)
            probabilities = _warpers(*warping)(None, scores[index]).softmax(-1)
            # This samples as torch.multinomial does, which on a GPU kills the process at a NaN.
            noise = torch.stack([self._noise(requests[row], scores[row]) for row in rows])
            scores[index] = probabilities / noise
        chosen = scores.argmax(-1).masked_fill(~is_finite, _NO_TOKEN).tolist()
        if _NO_TOKEN in chosen:
            raise non_finite_output_error(logits.device)
        return chosen

    def _noise(self, request: Request, like: Tensor) -> Tensor:
        if request not in self._generators:
            self._generators[request] = torch.Generator(like.device).manual_seed(request.seed)
        generator, last_draw = self._generators[request], self._last_draw.get(request)
        if last_draw and last_draw[0] == len(request.tokens):  # redo a draw that ran out of memory
            generator.set_state(last_draw[1])
        self._last_draw[request] = len(request.tokens), generator.get_state()
        return torch.empty_like(like).exponential_(generator=generator)


def _tensor_on(device: torch.device, numbers: list) -> Tensor:
    return torch.tensor(numbers).to(device, non_blocking=True)


def _offsets(request: Request) -> dict[int, float]:
    """What OpenAI's bias and penalties add to the logits, by token."""
    offsets = defaultdict(float, request.logit_bias)
    if request.frequency_penalty or request.presence_penalty:
        for token, count in Counter(request.tokens).items():
            offsets[token] -= count * request.frequency_penalty + request.presence_penalty
    return offsets


def _penalties(settings: Generation) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if settings.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty)))
    if settings.no_repeat_ngram_size:
        processors.append(NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
    return processors


def _warpers(temperature: float, top_k: int, top_p: float) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if temperature != 1:
        processors.append(TemperatureLogitsWarper(float(temperature)))
    if top_k:
        processors.append(TopKLogitsWarper(top_k))
    if top_p < 1:
        processors.append(TopPLogitsWarper(top_p))
    return processors
