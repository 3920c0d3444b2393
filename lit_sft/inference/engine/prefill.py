"""A prefill: one packed pass over prompts, or over chunks of them, that fills the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from lit_sft.data.batches.packing import Pack
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.inference.engine.kv_cache import CachedSequence, KVCache
from lit_sft.inference.request import Request
from lit_sft.models.nn.recurrent import State
from lit_sft.ops.paged_attention import PAGE


def sample_of(request: Request) -> Sample:
    """What to prefill. A requeued request has its losses already, and resumes at its last token."""
    return Sample.of_prompt(request.all_tokens) if request.is_scored else request.sample


def cacheable_prefix(sample: Sample) -> list[int]:
    """The leading tokens that need no logits. Only these may be taken from the cache."""
    scored = (at for at, label in enumerate(sample.labels) if at and label != IGNORE)
    return sample.ids[: min(next(scored, sample.prompt_length), sample.prompt_length) - 1]


@dataclass
class Chunk:
    """The tokens of a request's prompt from `start` to `end`. The cache holds the earlier ones."""

    request: Request
    sequence: CachedSequence
    start: int
    end: int
    is_last: bool
    # Other requests with the same prompt, which share this chunk's keys and logits.
    duplicates: list[Request] = field(default_factory=list)

    def can_serve(self, other: Request) -> bool:
        """Whether a request that has not started yet can be one of the `duplicates`."""
        own = self.request
        return (
            self.is_last
            and not (own.is_scored or other.is_scored)
            and own.adapter == other.adapter
            and own.sample == other.sample == Sample.of_prompt(own.prompt)
        )

    @cached_property
    def sample(self) -> Sample:
        """The tokens so far, with only this chunk's labels. The last chunk adds the reference."""
        entire = sample_of(self.request)
        length = len(entire.ids) if self.is_last else self.end + 1
        labels = [IGNORE] * (self.start + 1) + entire.labels[self.start + 1 : length]
        return Sample(entire.ids[:length], labels, self.end)

    @property
    def size(self) -> int:
        """How many tokens the model reads for this chunk, at most."""
        return len(self.sample.inputs) - self.start


class Prefill:
    """The `PromptCache` of one pass. `pack` holds the chunks' samples, in the same order."""

    def __init__(
        self, cache: KVCache, pack: Pack, chunks: Sequence[Chunk], device: torch.device
    ) -> None:
        self._cache, self._chunks = cache, chunks
        paths = list(zip(pack.paths, chunks, strict=True))
        self.resumed = [int(path[chunk.start - 1]) for path, chunk in paths if chunk.start]
        self.stops = [int(path[chunk.end - 1]) for path, chunk in paths]
        slots = [_slots(chunk.sequence) for chunk in chunks]
        known = torch.cat([own[: c.start] for own, c in zip(slots, chunks, strict=True)])
        new = torch.cat([own[c.start : c.end] for own, c in zip(slots, chunks, strict=True)])
        tokens = torch.cat([path[chunk.start : chunk.end] for path, chunk in paths])
        self._known = [x.to(device, non_blocking=True) for x in (known // PAGE, known % PAGE)]
        self._new = [x.to(device, non_blocking=True) for x in (new // PAGE, new % PAGE, tokens)]

    def states(self, layer: nn.Module) -> list[State]:
        return [chunk.sequence.states[layer] for chunk in self._chunks if chunk.start]

    def store_states(self, layer: nn.Module, states: list[State]) -> None:
        for chunk, state in zip(self._chunks, states, strict=True):
            chunk.sequence.states[layer] = state

    def update(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._cache.layer(layer, key, value)
        return self._exchange(keys, key), self._exchange(values, value)

    def _exchange(self, pool: Tensor, new: Tensor) -> Tensor:
        new = new.to(pool.dtype)
        pages, offsets, tokens = self._new
        pool[pages, :, offsets] = new[tokens]
        pages, offsets = self._known
        return torch.cat([new, pool[pages, :, offsets]]) if len(pages) else new


def _slots(sequence: CachedSequence) -> Tensor:
    """The place of each of a sequence's tokens, counted over all pages of the pool."""
    return (torch.tensor(sequence.page_indices)[:, None] * PAGE + torch.arange(PAGE)).flatten()
