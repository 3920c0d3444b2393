"""Packs that share prefixes against one record at a time, with dropout on."""

import pytest
import torch

from lit_sft.data.batches.packing import pack
from lit_sft.models.generation import Generation
from lit_sft.models.tuning.lora import Lora
from tests import tiny

SYSTEM = list(range(20, 60))
SAMPLES = {
    "a long prefix": [tiny.sample([*SYSTEM, 70 + n, 80], [90 + n] * n + [2]) for n in range(5)],
    "nested prefixes": [tiny.sample([*SYSTEM[: n // 2 + 1], 70 + n], [9, 2]) for n in range(6)],
    "duplicates": [tiny.sample(SYSTEM[:6], [7, 8, 2])] * 3 + [tiny.sample([5], [6, 2])],
    "one prompt, several answers": [tiny.sample(SYSTEM[:6], [7, n, 2]) for n in (8, 9, 10)],
    "one a prefix of another": [
        tiny.sample([*SYSTEM[:6], 7, 8, 2, 11], [12, 2]),
        tiny.sample(SYSTEM[:6], [7, 8, 2]),
        tiny.sample(SYSTEM[:3], SYSTEM[3:5]),
    ],
}
each_model = pytest.mark.parametrize("model", ["7b", "13b", "llama"])


def loss_and_gradients(lm, packs):
    losses = torch.cat([lm(one) for one in packs])
    return losses, torch.autograd.grad(losses.mean(), list(lm.trainable.values()))


@each_model
@pytest.mark.parametrize("samples", SAMPLES.values(), ids=SAMPLES)
def test_sharing_changes_neither_loss_nor_gradient(models, model, samples):
    lora = Lora(targets="all", dropout=0.3)
    fast, plain = (
        tiny.disturb(tiny.load(models[model], lora, kernels=k)) for k in ("auto", "plain")
    )
    shared, alone = (
        tiny.training_pack(samples),
        [tiny.training_pack([sample]) for sample in samples],
    )
    assert len(shared.ids) < 0.7 * sum(len(one.ids) for one in alone)
    losses, gradients = loss_and_gradients(fast, [shared])
    for lm in (fast, plain):
        wanted_losses, wanted_gradients = loss_and_gradients(lm, alone)
        assert losses.mean().item() == pytest.approx(wanted_losses.mean().item(), abs=1e-5)
        torch.testing.assert_close(losses, wanted_losses)
        torch.testing.assert_close(gradients, wanted_gradients, atol=1e-5, rtol=0)
    assert not torch.allclose(losses, fast.eval()(shared), atol=1e-3)  # dropout was on


@each_model
def test_sharing_changes_no_generated_text(models, model):
    lm = tiny.load(models[model]).eval()
    samples = [sample for group in SAMPLES.values() for sample in group[:3]]
    alone = [tiny.generate(lm, [sample], Generation(4), [2])[0][0] for sample in samples]
    assert tiny.generate(lm, samples, Generation(4), [2])[0] == alone


def test_the_last_layer_computes_queries_only_where_the_head_reads(models):
    lm, packed, rows = tiny.load(models["llama"]), pack(SAMPLES["a long prefix"]), {}
    attention = lm.layers[-1].self_attn
    parts = {"q": attention.q_proj, "k": attention.k_proj.base_layer, "o": attention.o_proj}
    for name, part in (parts | {"mlp": lm.layers[-1].mlp}).items():
        part.register_forward_hook(lambda _, __, y, name=name: rows.update({name: y.size(-2)}))
    lm(packed)
    answers = len(packed.targets)
    assert rows == {"q": answers, "k": len(packed.ids), "o": answers, "mlp": answers}
