"""Choosing each request's next token, with transformers' own processors in their usual order."""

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

from lit_sft.errors import require
from lit_sft.inference.request import Request
from lit_sft.models.generation import Generation

NOT_FINITE = (
    "The model's output is not finite. In fp16, pass --trainer.precision bf16-mixed or 32-true; "
    "otherwise check the model's files."
)
_NO_TOKEN = -1


class Sampler:
    """Each request draws from a generator of its own, so the others cannot change its text."""

    def __init__(self) -> None:
        self._generators: WeakKeyDictionary[Request, torch.Generator] = WeakKeyDictionary()

    def choose(self, logits: Tensor, requests: Sequence[Request]) -> list[int]:
        """`logits` has a row for each request. The host waits for the device once."""
        best, tokens = logits.max(-1)
        for row, request in enumerate(requests):
            if not request.settings.is_greedy:
                tokens[row] = self._choose_one(logits[row : row + 1], request)
        chosen = tokens.masked_fill(~best.isfinite(), _NO_TOKEN).tolist()
        require(_NO_TOKEN not in chosen, NOT_FINITE)
        return chosen

    def _choose_one(self, logits: Tensor, request: Request) -> Tensor:
        settings, device = request.settings, logits.device
        scores = logits.float()
        if penalties := _penalties(settings):
            so_far = torch.tensor([request.prompt + request.tokens]).to(device, non_blocking=True)
            scores = penalties(so_far, scores)
        if not settings.do_sample:
            return scores.argmax()
        if request not in self._generators:
            self._generators[request] = torch.Generator(device).manual_seed(request.seed)
        probabilities = _warpers(settings)(None, scores).softmax(-1)
        # This is how torch.multinomial draws. That one would end a GPU's process at a NaN.
        noise = torch.empty_like(probabilities).exponential_(generator=self._generators[request])
        return (probabilities / noise).argmax()


def _penalties(settings: Generation) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if settings.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty)))
    if settings.no_repeat_ngram_size:
        processors.append(NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
    return processors


def _warpers(settings: Generation) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if settings.temperature != 1:
        processors.append(TemperatureLogitsWarper(float(settings.temperature)))
    if settings.top_k:
        processors.append(TopKLogitsWarper(settings.top_k))
    if settings.top_p < 1:
        processors.append(TopPLogitsWarper(settings.top_p))
    return processors
