"""What stands in for the flash kernel where there is no GPU."""

from itertools import pairwise

import torch

from lit_sft.ops import flash


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=True
):
    """torch's function as its documentation describes it, with the checks that its kernel makes.

    Like the kernel, it multiplies exactly, sums in fp32, and rounds the weights of the values
    before it divides by their sum.
    """
    assert query.dtype == key.dtype == value.dtype
    assert query.size(-1) == key.size(-1) == value.size(-1)
    assert query.size(-1) % 8 == 0
    assert all(x.dim() == 3 and x.stride(-1) == 1 for x in (query, key, value))
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert (cu_seq_q[0], cu_seq_q[-1], cu_seq_q.diff().max()) == (0, len(query), max_q)
    assert (cu_seq_k[0], cu_seq_k[-1], cu_seq_k.diff().max()) == (0, len(key), max_k)
    assert enable_gqa or query.size(1) == key.size(1)
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    left, right = window_size
    outputs = []
    for queries, keys in zip(pairwise(cu_seq_q.tolist()), pairwise(cu_seq_k.tolist()), strict=True):
        q, k, v = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        # The mask aligns bottom right.
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        unseen = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
        with torch.autocast("cpu", enabled=False):
            scores = torch.einsum("qhw,khw->hqk", q.float(), k.float()) * scale
            scores = scores.masked_fill(unseen, -torch.inf)
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            output = torch.einsum("hqk,khw->hqw", weights.to(v.dtype).float(), v.float())
        outputs.append((output / weights.sum(-1, keepdim=True)).transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


def use_for_flash(monkeypatch, function=varlen_attn):
    monkeypatch.setattr(flash, "varlen_attn", function)
    monkeypatch.setattr(flash, "why_unavailable", lambda *_: None)
