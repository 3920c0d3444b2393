"""Attention in blocks, against all scores at once in fp64."""

import pytest
import torch

from lit_sft.models.nn.attention import PaddedBackend
from lit_sft.ops.attention import BLOCK, Attention, AttentionSpec
from lit_sft.spans import Spans

SPECS = {
    "causal": AttentionSpec(0.3),
    "alibi": AttentionSpec(0.3, (0.5, 0.1, 0.03, 0.004)),
    "a narrow window": AttentionSpec(0.3, window=37),
    "a window wider than a block": AttentionSpec(0.3, window=BLOCK + 41),
    "a soft cap": AttentionSpec(0.3, softcap=1.5, window=100),
}
TOKENS = 3 * BLOCK + 30


def inputs(queries):
    generator = torch.Generator().manual_seed(0)
    shapes = ((queries, 4, 8), (TOKENS, 2, 8), (TOKENS, 2, 8))
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def by_definition(query, key, value, spec):
    """The queries are the last of the keys."""
    key, value = (x.double().repeat_interleave(2, 1) for x in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query.double(), key) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    scores = scores - torch.tensor(spec.slopes or (0,))[:, None, None] * distance
    unseen = (distance < 0) | (distance >= (spec.window or len(key)))
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(unseen, -torch.inf).softmax(-1), value)


def assert_same(ours, wanted, leaves):
    upstream = torch.randn(ours.shape, generator=torch.Generator().manual_seed(1))
    results = [(y, *torch.autograd.grad(y, leaves, upstream)) for y in (ours, wanted.float())]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_spans_of_several_blocks(spec, on_gpu):
    tokens, first = torch.arange(TOKENS), 2 * BLOCK + 5
    # The second shares a prefix that ends inside a block, and the third is within one block.
    paths = [tokens[:first], torch.cat([tokens[:200], tokens[first:-9]]), tokens[-9:]]
    counts = [first, TOKENS - first - 9, 9]
    query, key, value = leaves = inputs(TOKENS)
    wanted = [
        by_definition(own, key[path], value[path], spec)
        for own, path in zip(query.split(counts), paths, strict=True)
    ]
    ours = Attention(Spans.of(paths, counts, TOKENS), on_gpu)(query, key, value, spec)
    assert_same(ours, torch.cat(wanted), leaves)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_padded_row_of_several_blocks(spec):
    leaves = inputs(TOKENS)
    layout = PaddedBackend(
        {"attention_mask": torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).tril()}
    )
    ours = layout.attend(None, *(x[None] for x in leaves), spec)[0]
    assert_same(ours, by_definition(*leaves, spec), leaves)
