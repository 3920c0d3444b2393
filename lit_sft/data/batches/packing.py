"""A *pack* is a micro-batch as a prefix tree: samples that begin alike share those tokens.

The linear layers see one row that holds each token of the tree once, with no padding. A sample's
*path* lists its tokens in that row. Its *branch* is the end of the path, which no earlier sample
has.

In generation, a KV cache may already hold the start of a sample. Such tokens are not in the row.
Paths number them from the row's end onwards, sample after sample, and the cache appends their keys
in that order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_sft.data.batches.token_split import Spread, TokenSplit
from lit_sft.data.sample import IGNORE, Example, Sample
from lit_sft.spans import Spans

# A rank with no record must still call the model. This sample has no answer, so it adds no loss.
FILLER = Sample.of_prompt([0])
_PADDING_SPAN = 128  # attention costs the square of a span's length, so padding comes in pieces


@dataclass
class Pack:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 along each path
    dropout_keys: Tensor  # [tokens]
    spans: Spans  # one for each branch

    # The head reads the last layer only at answers, and at the ends of prompts to generate.
    read_at: Tensor  # [read], those tokens, and any between two of them in the same branch
    read_spans: Spans  # `spans` with only the tokens of `read_at` as queries
    answer_rows: Tensor  # [answer tokens], the row of `read_at` that predicts each
    prompt_rows: Tensor  # [samples], the row of `read_at` where each prompt ends
    targets: Tensor  # [answer tokens]

    # The samples one by one, in the order given.
    paths: Tensor  # [samples, longest], padded with -1
    answer_cells: Tensor  # [answer tokens], where each is predicted in the flattened `paths`
    prompt_lengths: list[int]
    answer_lengths: list[int]
    examples: Sequence[Example] = ()  # the samples' examples, if the objective needs them
    is_long: Tensor | None = None  # [tokens], whether each is in a long sequence: see `long_ones`
    split: TokenSplit | None = None  # set if this is one rank's `part` of a pack

    @property
    def tokens(self) -> int:
        """How many tokens the pack has, on all the ranks that split it."""
        return len(self.ids) * (self.split.ranks if self.split else 1)

    @property
    def is_divisible(self) -> bool:
        """Whether the pack's samples could be spread over several packs."""
        return len(self.examples) > 1 if self.examples else len(self.paths) > 1

    @property
    def longest(self) -> int:
        """The most tokens that have to stay together."""
        return max((example.tokens for example in self.examples), default=self.paths.size(1))

    def to(self, device: torch.device | str) -> "Pack":
        """Copies asynchronously: the host does not wait."""
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=True)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | Spans | TokenSplit)
        }
        return replace(self, **moved)

    def padded(self, size: int) -> "Pack":
        """The pack grown to `size` tokens by branches that nothing reads."""
        extra = size - len(self.ids)
        if not extra:
            return self
        branches = torch.arange(len(self.ids), size).split(_PADDING_SPAN)
        query_lengths = [*self.spans.query_lengths, *map(len, branches)]
        return replace(
            self,
            ids=F.pad(self.ids, (0, extra)),
            positions=F.pad(self.positions, (0, extra)),
            dropout_keys=F.pad(self.dropout_keys, (0, extra)),
            is_long=None if self.is_long is None else F.pad(self.is_long, (0, extra)),
            spans=Spans.of([*self.spans.paths, *branches], query_lengths, size),
            read_spans=replace(self.read_spans, gathers=True),
        )

    def part(self, rank: int, ranks: int) -> "Pack":
        """One rank's part under context parallelism. The pack's size must be a multiple of `ranks`.

        The part has that rank's tokens, with its rows of `read_at` and `answer_rows`. The spans,
        the paths and the targets remain those of the entire pack.
        """
        if ranks == 1:
            return self
        own, every = slice(rank, None, ranks), torch.arange(len(self.ids))
        selections = every, self.read_at, self.read_at[self.answer_rows]
        split = TokenSplit(rank, ranks, *(Spread.of(tokens, ranks) for tokens in selections))
        rows = split.where_read.items.size(1)
        # Unread tokens serve as padding, since a token that is listed twice could count twice.
        is_unread = torch.isin(every[own], self.read_at, invert=True)
        answer_rows = self.answer_rows[split.answers.items[rank]]
        return replace(
            self,
            ids=self.ids[own].clone(),
            positions=self.positions[own].clone(),
            dropout_keys=self.dropout_keys[own].clone(),
            is_long=None if self.is_long is None else self.is_long[own].clone(),
            read_at=is_unread.argsort(stable=True)[:rows],
            answer_rows=split.where_read.places[answer_rows] % rows,
            split=split,
        )


def common_prefix(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def tree_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """In this order, a sequence shares at least as much with the one before it as with any other
    earlier one. Every lexicographic order has that property, so the bytes' order will do."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def long_ones(lengths: Iterable[int], short_length: int | None) -> list[bool]:
    """Whether each sequence is longer than `short_length`. Empty if there is no such length.

    Some models use other rotary frequencies for every token of such a sequence, so a long sequence
    can share no token with a short one.
    """
    return [length > short_length for length in lengths] if short_length else []


def for_sharing(ids: Sequence[np.ndarray], is_long: Sequence[bool]) -> list[np.ndarray]:
    """The ids by which sequences are compared. The ids of a long sequence are inverted bitwise, so
    that they match none of a short one."""
    return [~own if long else own for own, long in zip_longest(ids, is_long)]


def pack(
    samples: Sequence[Sample],
    dropout_keys: Sequence[np.ndarray] = (),
    known: Sequence[int] = (),
    shares: bool = True,
    is_long: Sequence[bool] = (),
) -> Pack:
    """Pack the samples. Tokens are shared only if their dropout keys agree too, so sharing never
    changes a result.

    `known` says how many leading tokens of each sample a KV cache holds. `is_long` comes from
    `long_ones`.
    """
    samples = samples or [FILLER]
    ids = [np.array(sample.inputs) for sample in samples]
    keys = dropout_keys or [np.zeros(len(row), dtype=np.int32) for row in ids]
    paths, branches = _grow_tree(for_sharing(ids, is_long), keys, known or [0] * len(ids), shares)
    tokens = sum(length for _, length in branches)

    def in_one_row(values: Sequence[np.ndarray]) -> Tensor:
        row = np.empty(tokens + sum(known), dtype=values[0].dtype)
        for path, own in zip(paths, values, strict=True):
            row[path] = own
        return torch.from_numpy(row[:tokens])

    # The token at each position predicts the label at the next.
    labels = [np.array(sample.labels[1:], dtype=np.int64) for sample in samples]
    answers = [np.flatnonzero(row != IGNORE) for row in labels]
    answer_at = np.concatenate([path[at] for path, at in zip(paths, answers, strict=True)])
    prompt_at = [path[s.prompt_length - 1] for path, s in zip(paths, samples, strict=True)]
    read_branches = _trim_branches(branches, np.union1d(answer_at, prompt_at))
    read_at = np.concatenate([path[-length:] for path, length in read_branches])
    longest = max(map(len, paths))
    long_tokens = [np.full(len(path), long) for path, long in zip(paths, is_long, strict=False)]
    return Pack(
        ids=in_one_row(ids),
        positions=in_one_row([np.arange(len(path)) for path in paths]),
        dropout_keys=in_one_row(keys),
        spans=_spans(branches, tokens),
        read_at=torch.from_numpy(read_at),
        read_spans=_spans(read_branches, tokens),
        answer_rows=torch.from_numpy(read_at.searchsorted(answer_at)),
        prompt_rows=torch.from_numpy(read_at.searchsorted(prompt_at)),
        targets=_concatenated([row[at] for row, at in zip(labels, answers, strict=True)]),
        paths=pad_sequence([torch.from_numpy(path) for path in paths], True, padding_value=-1),
        answer_cells=_concatenated([row * longest + at for row, at in enumerate(answers)]),
        prompt_lengths=[sample.prompt_length for sample in samples],
        answer_lengths=[len(at) for at in answers],
        is_long=in_one_row(long_tokens) if is_long else None,
    )


Branch = tuple[np.ndarray, int]  # a path, and how many of its last tokens are the branch's own


def _grow_tree(
    ids: Sequence[np.ndarray], keys: Sequence[np.ndarray], known: Sequence[int], shares: bool
) -> tuple[list[np.ndarray], list[Branch]]:
    """Each sample's path, and the branches in the order of their tokens."""
    order = tree_order(ids)
    before = dict(zip(order[1:], order, strict=False))
    starts = list(known)  # where each sample's own tokens begin
    for index, other in before.items():
        # If more of the other sample is cached, its extra tokens are not in the row to share.
        if shares and known[other] <= known[index]:
            alike = min(
                common_prefix(ids[other], ids[index]), common_prefix(keys[other], keys[index])
            )
            starts[index] = max(known[index], alike)
    all_own = sum(map(len, ids)) - sum(starts)
    known_bounds = all_own + np.cumsum([0, *known])

    paths = [np.arange(0)] * len(ids)
    branches: list[Branch] = []
    tokens = 0
    for index in order:
        cached = np.arange(known_bounds[index], known_bounds[index + 1])
        shared = paths[before.get(index, index)][known[index] : starts[index]]
        own = len(ids[index]) - starts[index]
        paths[index] = np.concatenate([cached, shared, np.arange(tokens, tokens + own)])
        tokens += own
        if own:  # a duplicate has no token of its own
            branches.append((paths[index], own))
    return paths, branches


def _trim_branches(branches: Sequence[Branch], read: np.ndarray) -> list[Branch]:
    """Each branch from the first of its tokens that is in `read` to the last."""
    cut = []
    for path, own in branches:
        inside = read[read.searchsorted(path[-own]) : read.searchsorted(path[-1], "right")]
        if len(inside):
            end = len(path) - int(path[-1] - inside[-1])
            cut.append((path[:end], int(inside[-1] - inside[0]) + 1))
    return cut


def _spans(branches: Sequence[Branch], tokens: int) -> Spans:
    paths = [torch.from_numpy(path) for path, _ in branches]
    return Spans.of(paths, [own for _, own in branches], tokens)


def _concatenated(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))
