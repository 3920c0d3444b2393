"""The KV cache: a pool of pages, each with the keys and values of a few tokens in every layer.

A sequence holds a list of pages. Full pages also form a prefix tree, in which a later sequence
finds the pages that it can share. A full page stays in the tree after its last holder has finished,
until its memory is needed. So the pool's size follows the tokens that running sequences hold.

A recurrent layer has no keys, but one state for each sequence, which that sequence holds itself.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lit_sft.device_memory import empty_allocator_cache
from lit_sft.models.nn.recurrent import State
from lit_sft.ops.paged_attention import PAGE, SCRATCH_PAGE

_GROWTH = 1.25  # the pool's size over what is needed, so that the pool is seldom copied
_LEAST_PAGES = 16
# The pool shrinks if it was under half full when each of this many latest sequences finished.
_RECENT_SEQUENCES = 64


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE)


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


@dataclass(eq=False)
class _Page:
    index: int  # its place in the pool, which changes when the pool is resized
    holders: int = 1
    # These are set once the page is full, and has joined the prefix tree.
    parent: "_Page | None" = None
    tokens: tuple[int, ...] = ()
    children: dict[tuple[int, ...], "_Page"] = field(default_factory=dict)


@dataclass(eq=False)
class CachedSequence:
    """The tokens of one request that have their keys and values in the cache."""

    adapter: int  # the same tokens have other keys under another adapter or rotation
    tokens: list[int] = field(default_factory=list)
    pages: list[_Page] = field(default_factory=list)  # may have room for more tokens
    is_long: bool = False  # which rotation it has; see models/nn/rotary.py
    states: dict[nn.Module, State] = field(default_factory=dict)  # after the last of `tokens`

    @property
    def page_indices(self) -> list[int]:
        return [page.index for page in self.pages]


class KVCache:
    """The pool grows past `most_pages` only if running sequences need more, as a long one may."""

    def __init__(self, most_pages: int, device: torch.device) -> None:
        self._most_pages, self._device = most_pages, device
        self.least_pages = _LEAST_PAGES  # the smallest size of a pool that is in use
        self.size = 0  # in pages, without the scratch page
        self.resizes = 0  # each resize gives the layers' tensors new addresses
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._roots: dict[tuple[int, bool], _Page] = {}  # by adapter and rotation
        self._held: dict[_Page, None] = {}  # these two are ordered sets
        self._idle: dict[_Page, None] = {}  # in the tree but not held; the oldest is first
        self._free: list[int] = []
        self._recently_held: deque[int] = deque(maxlen=_RECENT_SEQUENCES)

    @property
    def held_pages(self) -> int:
        return len(self._held)

    def layer(self, layer: nn.Module, *like: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values. The first call needs a key and a value `like` its own."""
        if layer not in self._layers:
            key, value = like
            pages = (self.size + 1, key.size(-2), PAGE)
            # Under autocast the key may be in fp32, so both pools take the value's dtype.
            keys, values = (value.new_zeros(*pages, x.size(-1)) for x in like)
            self._layers[layer] = keys, values
        return self._layers[layer]

    def reuse_prefix(self, sequence: CachedSequence, tokens: list[int]) -> None:
        """Give a sequence the longest cached prefix of `tokens`, if that is more than it has."""
        path, length = [self._root(sequence)], 0
        while page := path[-1].children.get(tuple(tokens[length : length + PAGE])):
            path.append(page)
            length += PAGE
        rest = tuple(tokens[length : length + PAGE])
        in_common = {page: _common_length(rest, key) for key, page in path[-1].children.items()}
        closest = max(in_common, key=in_common.__getitem__, default=path[-1])
        extra = in_common.get(closest, 0)
        if length + extra <= len(sequence.tokens):
            return
        earlier, sequence.pages, sequence.tokens = (
            sequence.pages,
            path[1:],
            tokens[: length + extra],
        )
        for page in sequence.pages + ([closest] if extra else []):
            self._hold(page)
        self._release(earlier)
        if extra:  # the sequence will write other tokens into this page, so it gets a copy
            self.reserve({sequence: length + extra})
            self._copy_pages([(closest, sequence.pages[-1])])
            self._release([closest])

    def fork(self, sources: Mapping[CachedSequence, CachedSequence]) -> None:
        """Make each of these empty sequences a copy of its source. The two share full pages."""
        if not sources:
            return
        for sequence, source in sources.items():
            sequence.tokens, sequence.states = list(source.tokens), dict(source.states)
            sequence.pages = source.pages[: len(source.tokens) // PAGE]
            for page in sequence.pages:
                self._hold(page)
        self.reserve({sequence: len(sequence.tokens) for sequence in sources})
        unfinished = (sequence for sequence in sources if len(sequence.tokens) % PAGE)
        self._copy_pages([(sources[each].pages[-1], each.pages[-1]) for each in unfinished])

    def _copy_pages(self, pairs: Sequence[tuple[_Page, _Page]]) -> None:
        """Each pair is a source and its target."""
        indices = torch.tensor([[page.index for page in pair] for pair in pairs], dtype=torch.long)
        sources, targets = indices.view(-1, 2).to(self._device, non_blocking=True).unbind(1)
        for pools in self._layers.values():
            for pool in pools:
                pool[targets] = pool[sources]

    def reserve(self, lengths: Mapping[CachedSequence, int]) -> None:
        """Give each sequence pages for this many tokens."""
        missing = {each: pages_for(length) - len(each.pages) for each, length in lengths.items()}
        needed = self.held_pages + sum(missing.values())
        recent = max(needed, self.least_pages, *self._recently_held)
        if needed > self.size:
            self._resize(needed)
        elif 2 * recent < self.size:
            self._resize(recent)
        for sequence, count in missing.items():
            for _ in range(count):
                if not self._free:
                    self._evict()
                sequence.pages.append(_Page(self._free.pop()))
                self._held[sequence.pages[-1]] = None

    def extend(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Record that a pass has written these tokens, and add the pages it filled to the tree."""
        first = len(sequence.tokens) // PAGE
        sequence.tokens += tokens
        for place in range(first, len(sequence.tokens) // PAGE):
            page = sequence.pages[place]
            parent = sequence.pages[place - 1] if place else self._root(sequence)
            key = tuple(sequence.tokens[place * PAGE : (place + 1) * PAGE])
            if same := parent.children.get(key):  # another sequence has written the same tokens
                self._hold(same)
                self._release([page])
                sequence.pages[place] = same
            else:
                page.parent, page.tokens, parent.children[key] = parent, key, page

    def close(self, sequence: CachedSequence) -> None:
        self._recently_held.append(self.held_pages)
        self._release(sequence.pages)

    def _root(self, sequence: CachedSequence) -> _Page:
        return self._roots.setdefault((sequence.adapter, sequence.is_long), _Page(SCRATCH_PAGE))

    def _hold(self, page: _Page) -> None:
        page.holders += 1
        self._idle.pop(page, None)
        self._held[page] = None

    def _release(self, pages: list[_Page]) -> None:
        """The last page goes first, so that a page is always evicted before its parent."""
        for page in reversed(pages):
            page.holders -= 1
            if page.holders:
                continue
            del self._held[page]
            if page.parent:
                self._idle[page] = None
            else:
                self._free.append(page.index)

    def _evict(self) -> None:
        page = next(iter(self._idle))
        assert page.parent and not page.children
        del self._idle[page], page.parent.children[page.tokens]
        self._free.append(page.index)

    def _resize(self, needed: int) -> None:
        """Move the pages that are kept to the start of a new pool, with room for `needed`."""
        size = max(needed, min(max(int(_GROWTH * needed), self.least_pages), self._most_pages))
        while len(self._held) + len(self._idle) > size:
            self._evict()
        kept = [*self._held, *self._idle]
        sources = torch.tensor([SCRATCH_PAGE, *(page.index for page in kept)])
        sources = sources.to(self._device, non_blocking=True)

        def moved(pool: Tensor) -> Tensor:
            new = pool.new_zeros(size + 1, *pool.shape[1:])
            new[: len(sources)] = pool[sources]
            return new

        for layer in self._layers:  # a layer at a time, to avoid a copy of the entire cache
            self._layers[layer] = moved(self._layers[layer][0]), moved(self._layers[layer][1])
        for index, page in enumerate(kept, start=1):
            page.index = index
        self._free = list(range(size, len(kept), -1))
        self.size, self.resizes = size, self.resizes + 1
        empty_allocator_cache(self._device)
