"""Continuous batching: a waiting request joins the batch as soon as there is room for it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_sft.data.batches.packing import long_ones, pack
from lit_sft.inference.engine.base import Capacity, Engine
from lit_sft.inference.engine.decode import DecodeStep
from lit_sft.inference.engine.decode_check import choose_decoding, is_worth_compiling
from lit_sft.inference.engine.kv_cache import CachedSequence, KVCache, pages_for
from lit_sft.inference.engine.prefill import Chunk, Prefill, cacheable_prefix, sample_of
from lit_sft.inference.engine.scoring import score_given_tokens
from lit_sft.inference.request import Request
from lit_sft.models.anatomy import CacheSize
from lit_sft.models.nn.answers import Answers

# A pass costs about the same for one prompt as for a few. So a prefill is put off until all waiting
# prompts fit, or until at least one fits per this many running requests.
_RUNNING_PER_JOINING = 8
# The most tokens in a prefill while other requests wait to decode. The GPU's value is an estimate.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 512, 2048
_LEAST_PASS_TOKENS = 32
# A request joins if the cache has room for this many more tokens of every request's answer.
_ANSWER_ROOM = 64


class ContinuousEngine(Engine):
    """Each step is one pass: a prefill of prompts, or a decode of one token per request.

    The two kinds alternate while there is work for both, and a long prompt is prefilled in chunks.
    If answers outgrow the cache, the latest request returns to the queue, and continues later.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._state_pages = pages_for(CacheSize.of(self.lm).state_tokens)
        self._pass_tokens = 0  # in the latest pass, if that was a prefill
        self._start_empty()

    def _start_empty(self) -> None:
        self.cache = KVCache(self._most_pages, self.device)
        self._decode_step = DecodeStep(self.lm, self.cache, self.device, self.is_alone)
        self._sequences: dict[Request, CachedSequence] = {}  # of the running requests
        self._prefilled: set[Request] = set()
        self._must_decode = False

    def expect(self, cache_tokens: int) -> None:
        if self.device.type == "cuda":  # each time the pool grows, all CUDA graphs are made again
            self.cache.least_pages = max(self.cache.least_pages, pages_for(cache_tokens))

    @property
    def _most_pages(self) -> int:
        return pages_for(self.capacity.cache_tokens)

    def _step(self) -> list[Request]:
        self._pass_tokens = 0
        self._requeue_if_the_rotation_changes()
        self._requeue_until_the_cache_fits()
        active = [request for request in self.running if not request.finish_reason]
        decoding = [request for request in active if request in self._prefilled]
        prefilling = [request for request in active if request not in self._prefilled]
        joining = self._requests_that_fit()
        is_enough = len(joining) >= min(len(self.waiting), len(self.running) / _RUNNING_PER_JOINING)
        has_prompts = bool(prefilling or (joining and is_enough))
        prefills = self.any_rank(has_prompts and not (self._must_decode and decoding))
        if prefills:
            self._prefill(self._next_chunks(prefilling + joining, bool(decoding)))
        elif self.any_rank(bool(decoding)):
            self._decode(decoding)
        self._must_decode = prefills
        finished = [request for request in self.running if request.finish_reason]
        for request in finished:
            self._leave(request)
        return finished

    # Which requests run

    def _missing_pages(self, request: Request, more_tokens: int) -> int:
        """How many more pages a request needs for `more_tokens` further tokens.

        Its recurrent states lie outside the pool, so their memory always counts as missing pages.
        """
        length = request.sample.prompt_length + len(request.tokens) + more_tokens
        held = len(self._sequences[request].pages) if request in self._sequences else 0
        return pages_for(min(length, request.max_length)) - held + self._state_pages

    def _pages_needed(self, more_tokens: int) -> int:
        missing = sum(self._missing_pages(request, more_tokens) for request in self.running)
        return self.cache.held_pages + missing

    def _requests_that_fit(self) -> list[Request]:
        fitting: list[Request] = []
        pages = self._pages_needed(_ANSWER_ROOM)
        for rows, request in enumerate(self.waiting, start=len(self.running) + 1):
            pages += self._missing_pages(request, _ANSWER_ROOM)
            if rows > 1 and (rows > self.capacity.rows or pages > self._most_pages):
                break
            fitting.append(request)
        return fitting

    def _requeue_until_the_cache_fits(self) -> None:
        while len(self.running) > 1 and self._pages_needed(0) > self._most_pages:
            self.waiting.appendleft(self.running[-1])
            self._leave(self.running[-1])

    def _is_long(self, length: int) -> bool:
        return any(long_ones([length], self.lm.short_length))

    def _has_right_rotation(self, request: Request) -> bool:
        """Whether a request's cached keys have the rotation that its current length needs."""
        length = request.sample.prompt_length + len(request.tokens)
        return self._sequences[request].is_long == self._is_long(length)

    def _requeue_if_the_rotation_changes(self) -> None:
        """All keys of a sequence change with its rotation, so it needs another prefill."""
        for request in list(self.running):
            is_decoding = request in self._prefilled and not request.finish_reason
            if is_decoding and not self._has_right_rotation(request):
                self.waiting.appendleft(request)
                self._leave(request)

    def _join(self, request: Request) -> None:
        self.waiting.remove(request)
        self.running.append(request)
        is_long = self._is_long(len(sample_of(request).inputs))
        self._sequences[request] = CachedSequence(request.adapter, is_long=is_long)
        request.forget_unfinished_scores()

    def _leave(self, request: Request) -> None:
        self.running.remove(request)
        self._prefilled.discard(request)
        self.cache.close(self._sequences.pop(request))

    # The two kinds of pass

    def _next_chunks(self, requests: list[Request], keeps_answers_waiting: bool) -> list[Chunk]:
        """The chunks of the next prefill, which runs one adapter. Their requests join the batch."""
        room = max(self.capacity.pass_tokens, _LEAST_PASS_TOKENS)
        if keeps_answers_waiting:
            room = min(room, _CHUNK_ON_GPU if self.device.type == "cuda" else _CHUNK_ON_CPU)
        chunks: list[Chunk] = []
        for request in requests:
            if chunks and request not in self._sequences and chunks[-1].can_serve(request):
                self._join(request)
                chunks[-1].duplicates.append(request)
                continue
            if room <= 0 or request.adapter != requests[0].adapter:
                continue
            if request not in self._sequences:
                self._join(request)
            sample, sequence = sample_of(request), self._sequences[request]
            if not self.lm.is_recurrent:  # the cache has no state from the middle of a sequence
                self.cache.reuse_prefix(sequence, cacheable_prefix(sample))
            start = len(sequence.tokens)
            end = min(start + room, sample.prompt_length)
            chunks.append(Chunk(request, sequence, start, end, end == sample.prompt_length))
            room -= chunks[-1].size
        return chunks

    def _prefill(self, chunks: list[Chunk]) -> None:
        """The pass over a prompt's last chunk also gives its first token and its losses.

        With no chunks, the model runs on a filler, as a sharded rank must.
        """
        requests = [chunk.request for chunk in chunks]
        self.cache.reserve({chunk.sequence: chunk.end for chunk in chunks})
        self._pass_tokens = sum(chunk.size for chunk in chunks)
        packed = pack(
            [chunk.sample for chunk in chunks],
            known=[chunk.start for chunk in chunks],
            is_long=[chunk.sequence.is_long for chunk in chunks],
        )
        prefill = Prefill(self.cache, packed, chunks, self.device) if chunks else None
        packed = packed.to(self.device)
        with self._adapter_of(requests):
            hidden = self.lm.hidden_where_read(packed, prefill)
        for chunk in chunks:
            self.cache.extend(chunk.sequence, chunk.sample.ids[chunk.start : chunk.end])
        score_given_tokens(Answers(packed, hidden[packed.answer_rows], self.lm.head), requests)
        # Only the last of the chunks can have been cut short, so the others' rows come first.
        last_chunks = enumerate(chunk for chunk in chunks if chunk.is_last)
        complete = {r: row for row, c in last_chunks for r in (c.request, *c.duplicates)}
        self.cache.fork({self._sequences[r]: c.sequence for c in chunks for r in c.duplicates})
        self._prefilled.update(complete)
        # A short prompt may have had the long rotation because of its reference answer. Such a
        # prompt is prefilled again without that answer, before it generates.
        ready = {r: row for r, row in complete.items() if self._has_right_rotation(r)}
        for request in complete:
            request.was_scored_apart |= request not in ready
        rows = torch.tensor(list(ready.values()) or [0]).to(self.device, non_blocking=True)
        self._next_tokens(hidden[packed.prompt_rows[rows]], list(ready))

    def _decode(self, requests: list[Request]) -> None:
        if not requests:  # a sharded rank with no requests must still run the model
            self._next_tokens(self.lm.hidden_where_read(pack([]).to(self.device)), [])
            return
        if self.lm.kernels.decoding is None and is_worth_compiling(self.lm, self.device):
            choose_decoding(self.lm, self.device, self.is_alone)
        sequences = [self._sequences[request] for request in requests]
        hidden = self._decode_step(sequences, [request.tokens[-1] for request in requests])
        self._next_tokens(hidden, requests)

    def _next_tokens(self, hidden: Tensor, requests: list[Request]) -> None:
        self._choose_tokens(self.lm.head.transform(self._decode_step.logits(hidden)), requests)

    # Running out of memory

    def _lowered_capacity(self, running: int) -> Capacity | None:
        """Shrink the prefill pass first, because that costs far less speed than fewer rows do."""
        half = min(self._pass_tokens, self.capacity.pass_tokens) // 2
        if half >= _LEAST_PASS_TOKENS:
            return replace(self.capacity, pass_tokens=half)
        return super()._lowered_capacity(running)

    def _requeue_running(self) -> None:
        super()._requeue_running()
        self._start_empty()

    def _holds_cache(self) -> bool:
        return bool(self.cache.size)
