"""All of the flash path but its one kernel, for which a plain function stands in."""

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from lit_sft.models.baichuan2.model import alibi_slopes
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import flash
from lit_sft.ops.attention import Attention, AttentionSpec
from lit_sft.spans import Spans
from tests import families, stand_ins, tiny
from tests.models.test_sharing import SAMPLES, loss_and_gradients

MIXED = [sample for group in SAMPLES.values() for sample in group]
MODELS = [
    ("baichuan", {"max_position_embeddings": None, "num_key_value_heads": 4}),
    ("llama", {}),
    ("mistral", {"sliding_window": 5}),
    ("gemma3_text", {"sliding_window": 5, "sliding_window_pattern": 2}),
    ("gpt2", {}),
]


@pytest.mark.parametrize(("kind", "changes"), MODELS)
def test_one_call_a_layer_gives_the_plain_results(kind, changes, tmp_path, monkeypatch):
    path, lora, calls = tiny.other(kind, tmp_path, **changes), Lora(targets="all"), []

    def counted(*arguments, **options):
        calls.append(len(arguments[0]))
        return stand_ins.varlen_attn(*arguments, **options)

    stand_ins.use_for_flash(monkeypatch, counted)
    fast, plain = (tiny.disturb(tiny.load(path, lora, kernels=k)) for k in ("auto", "plain"))
    assert fast.kernels.versions["attention"] == "flash"
    for packed in (tiny.training_pack(MIXED), tiny.training_pack(MIXED[-2:]).padded(150)):
        results = [loss_and_gradients(lm, [packed]) for lm in (fast, plain)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=0)
        calls.clear()
        fast(packed)
        last = packed.read_at if fast.has_own_layers else packed.ids
        assert calls == [len(packed.ids), len(packed.ids), len(last)]


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_sinks_and_narrow_values_give_the_plain_results(name, tmp_path, monkeypatch):
    widths = {"qk_nope_head_dim": 12} if name == "deepseek_v3" else {}  # keys of 16 in all
    path = families.make(name, tmp_path, **widths)
    stand_ins.use_for_flash(monkeypatch)
    fast, plain = (tiny.load(path, Full(), kernels=k) for k in ("auto", "plain"))
    assert fast.kernels.versions["attention"] == "flash"
    results = [loss_and_gradients(lm, [tiny.training_pack(MIXED)]) for lm in (fast, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert tiny.load(path, dtype=torch.bfloat16).kernels.failures == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_folded_alibi_is_no_further_from_fp64_than_the_dense_bias(dtype, monkeypatch):
    stand_ins.use_for_flash(monkeypatch)
    tokens, queries, generator = 4096, 512, torch.Generator().manual_seed(0)
    spans = Spans.of([torch.arange(tokens)], [queries], tokens)  # the last, which are the hardest
    slopes = alibi_slopes(40)[::13]  # the 13B's steepest, one of its flattest, and two between
    spec = AttentionSpec(128**-0.5, slopes)
    query, key, value = (
        torch.randn(count, len(slopes), 128, generator=generator).to(dtype)
        for count in (queries, tokens, tokens)
    )
    distance = torch.arange(tokens - queries, tokens)[:, None] - torch.arange(tokens)
    scores = torch.einsum("qhw,khw->hqk", query.double(), key.double()) * spec.scale
    scores -= torch.tensor(slopes, dtype=torch.float64)[:, None, None] * distance
    weights = scores.masked_fill(distance < 0, -torch.inf).softmax(-1)
    exact = torch.einsum("hqk,khw->qhw", weights, value.double())
    folded, dense = (
        (kind(spans)(query, key, value, spec) - exact).norm()
        for kind in (flash.FlashAttention, Attention)
    )
    assert folded <= dense


def test_torchs_own_function_takes_our_arguments():
    """On the meta device it checks them and gives shapes, forward and backward."""
    assert flash.varlen_attn is varlen_attn
    spans = tiny.training_pack(MIXED[-8:]).spans.to("meta")
    tokens = sum(spans.query_lengths)
    for key_heads, spec in (
        (4, AttentionSpec(0.1, alibi_slopes(4))),
        (2, AttentionSpec(0.1, window=3)),
        (2, AttentionSpec(0.1, sinks=torch.empty(4, device="meta"))),
    ):
        inputs = [
            torch.empty(tokens, heads, 16, device="meta", dtype=torch.bfloat16).requires_grad_()
            for heads in (4, key_heads, key_heads)
        ]
        keys = [x.index_select(0, spans.key_index) for x in inputs[1:]]
        output = flash.FlashAttention(spans).attend(inputs[0], *keys, spec)
        gradients = torch.autograd.grad(output.sum(), inputs)
        assert [x.shape for x in (output, *gradients)] == [x.shape for x in (inputs[0], *inputs)]


def test_cudnn_is_never_a_choice(models, monkeypatch):
    sdpa, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*arguments, **options)

    lm = tiny.load(models["13b"])
    assert not torch.backends.cuda.cudnn_sdp_enabled()  # for the layers of transformers
    torch.backends.cuda.enable_cudnn_sdp(True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    lm(tiny.training_pack(MIXED))
    assert allowed
    assert not any(allowed)


def test_a_shared_tokens_many_gradients_add_up_in_half_precision():
    sequences = 600
    paths = [torch.tensor([0])] + [torch.tensor([0, n]) for n in range(1, sequences + 1)]
    spans = Spans.of(paths, [1] * len(paths), len(paths))
    zeros = torch.zeros(len(paths), 1, 8, dtype=torch.bfloat16)
    value = zeros.clone().requires_grad_()
    Attention(spans)(zeros, zeros, value, AttentionSpec(1.0)).sum().backward()
    assert value.grad[0, 0, 0].item() == pytest.approx(1 + sequences / 2, rel=0.01)
