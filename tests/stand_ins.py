"""What stands in for the flash kernel and for flash-linear-attention's, where there is no GPU."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from lit_sft.ops import delta_rule, flash


def varlen_attn(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    scale,
    window_size,
    enable_gqa=True,
    return_aux=None,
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
    outputs, log_totals = [], []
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
        log_totals.append(scores.detach().logsumexp(-1))
    output = torch.cat(outputs).to(query.dtype)
    return (output, torch.cat(log_totals, 1)) if return_aux else output


def use_for_flash(monkeypatch, function=varlen_attn):
    monkeypatch.setattr(flash, "varlen_attn", function)
    monkeypatch.setattr(flash, "why_unavailable", lambda *_: None)


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu
):
    """flash-linear-attention's function, from transformers' rule for one token after another."""
    assert len(q) == 1
    assert cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    q = q * scale * q.size(-1) ** 0.5  # transformers always scales by the width
    segments = zip(
        *(x.split(cu_seqlens.diff().tolist(), 1) for x in (q, k, v, g, beta)), strict=True
    )
    states = [None] * (len(cu_seqlens) - 1) if initial_state is None else initial_state.split(1)
    results = [
        torch_recurrent_gated_delta_rule(*own, initial_state=state, output_final_state=True)
        for own, state in zip(segments, states, strict=True)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None


def use_for_fla(monkeypatch, function=chunk_gated_delta_rule):
    module = SimpleNamespace(chunk_gated_delta_rule=function)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    monkeypatch.setattr(delta_rule, "suits_kernel", lambda *_: True)
    monkeypatch.setattr(delta_rule, "is_kernel_installed", lambda: True)
