"""Choosing each request's next token, with transformers' own processors in their usual order."""

from collections import defaultdict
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

Warping = tuple[float, int, float]  # temperature, top_k and top_p


def non_finite_output_error(device: torch.device) -> UserError:
    return UserError(
        "The model's output is not finite. If it runs in fp16, pass --trainer.precision "
        f"{precision_without_overflow(device.type)} (to `chat` and `serve`, as --precision). "
        "Otherwise check the model's files."
    )


class Sampler:
    """Each request draws from a generator of its own, so the others cannot change its text."""

    def __init__(self) -> None:
        self._generators: WeakKeyDictionary[Request, torch.Generator] = WeakKeyDictionary()
        # The number of the token that was last drawn for, and the generator's state before that
        self._before: WeakKeyDictionary[Request, tuple[int, Tensor]] = WeakKeyDictionary()

    def choose(self, logits: Tensor, requests: Sequence[Request]) -> list[int]:
        """`logits` has a row for each request. The host waits for the device once."""
        is_finite = logits.amax(-1).isfinite()
        scores = logits.to(torch.float32, copy=True)
        drawing: defaultdict[Warping, list[int]] = defaultdict(list)  # rows that are warped alike
        for row, request in enumerate(requests):
            settings = request.settings
            if penalties := _penalties(settings):
                so_far = _on(scores.device, [request.so_far])
                scores[row] = penalties(so_far, scores[row : row + 1])[0]
            if settings.do_sample:
                drawing[settings.temperature, settings.top_k, settings.top_p].append(row)
        for warping, rows in drawing.items():
            index = _on(scores.device, rows)
            probabilities = _warpers(*warping)(None, scores[index]).softmax(-1)
            # This is how torch.multinomial draws. That one would end a GPU's process at a NaN.
            noise = torch.stack([self._noise(requests[row], scores[row]) for row in rows])
            scores[index] = probabilities / noise
        chosen = scores.argmax(-1).masked_fill(~is_finite, _NO_TOKEN).tolist()
        if _NO_TOKEN in chosen:
            raise non_finite_output_error(logits.device)
        return chosen

    def _noise(self, request: Request, like: Tensor) -> Tensor:
        if request not in self._generators:
            self._generators[request] = torch.Generator(like.device).manual_seed(request.seed)
        generator, before = self._generators[request], self._before.get(request)
        if before and before[0] == len(request.tokens):  # that draw ran out of memory
            generator.set_state(before[1])
        self._before[request] = len(request.tokens), generator.get_state()
        return torch.empty_like(like).exponential_(generator=generator)


def _on(device: torch.device, numbers: list) -> Tensor:
    return torch.tensor(numbers).to(device, non_blocking=True)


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
