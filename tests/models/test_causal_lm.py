"""Other models against transformers' own forward pass, with peft's own adapter."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lit_sft.data.packing import pack
from lit_sft.errors import UserError
from lit_sft.inference.decoding import generate
from lit_sft.models.generation import Generation
from lit_sft.models.loading import PACKED_TYPES
from lit_sft.models.lora import Lora, saved_name
from lit_sft.models.trained import Trained
from lit_sft.storage.adapter import write_adapter
from tests import tiny

SAMPLES = tiny.expected("7b")[1]
PACKED = [(kind, {}) for kind in PACKED_TYPES if kind != "baichuan"] + [
    ("mistral", {"sliding_window": 4}),
    ("phi3", {"sliding_window": 4}),
    ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    ("smollm3", {"no_rope_layer_interval": 2}),
    ("llama", {"hidden_act": "gelu", "attention_bias": True, "mlp_bias": True}),
]
PADDED = [
    ("gemma2", {"final_logit_softcapping": 2.0}),
    ("cohere", {}),
    ("granite", {"logits_scaling": 4.0}),
    ("mixtral", {"num_local_experts": 2}),
    ("opt", {"word_embed_proj_dim": 32, "ffn_dim": 64}),
]


@pytest.mark.parametrize(("kind", "changes"), PACKED + PADDED)
def test_loss_gradient_and_text_equal_those_of_peft(kind, changes, tmp_path):
    path = tiny.other(kind, tmp_path / "model", **changes)
    padded = (kind, changes) in PADDED
    lm = tiny.disturb(tiny.load(path, Lora(dropout=0, targets=None if padded else "all")))
    assert bool(lm.why_padded) == padded
    tensors = {name: p.detach() for name, p in lm.trainable.items()}
    write_adapter(Trained(lm.tuning, tensors), tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    theirs = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()

    wanted, texts = [], []
    for sample in SAMPLES:
        ids, start = torch.tensor([sample.ids]), sample.prompt_length
        logits = theirs(ids).logits[0, start - 1 : -1]
        wanted.append(torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="none"))
        prompt = ids[:, :start]
        text = theirs.generate(prompt, attention_mask=prompt * 0 + 1, max_new_tokens=6)
        texts.append([token for token in text[0, start:].tolist() if token != 1])
    losses = lm(pack(SAMPLES))
    torch.testing.assert_close(losses, torch.cat(wanted), atol=1e-4, rtol=0)
    (losses.mean() + torch.cat(wanted).mean()).backward()
    for name, parameter in base.named_parameters():
        if parameter.requires_grad:
            ours = lm.trainable[saved_name(name)].grad
            torch.testing.assert_close(ours, parameter.grad, atol=1e-4, rtol=1e-4)
    assert generate(lm, pack(SAMPLES), Generation(6), [1])[0] == texts
    likeliest = Generation(6, do_sample=True, top_k=1)  # through transformers' own loop
    assert generate(lm, pack(SAMPLES), likeliest, [1])[0] == texts


def test_the_heads_chunks_do_not_show(models):
    lm = tiny.disturb(tiny.load(models["13b"]))
    results = []
    for lm.head.rows in (1000, 3):
        losses = lm(pack(SAMPLES))
        results.append((losses, *torch.autograd.grad(losses.sum(), list(lm.trainable.values()))))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("model", ["13b", "llama"])
def test_rows_that_finish_early_leave_the_others_alone(models, model):
    lm, settings = tiny.load(models[model]), Generation(50)
    stop = list(range(0, tiny.VOCABULARY, 16))
    samples = [tiny.sample(s.ids[:n], []) for s in SAMPLES for n in (2, 4, 7)]
    alone = [generate(lm, pack([sample]), settings, stop)[0][0] for sample in samples]
    assert len(set(map(len, alone))) > 3
    assert generate(lm, pack(samples), settings, stop)[0] == alone


def test_weights_of_another_shape_are_refused(tmp_path):
    path = tiny.other("llama", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('_size": 64', '_size": 48'))
    with pytest.raises(UserError, match=r"config\.json asks for"):
        tiny.load(path)


def test_a_file_cut_short_is_named(tmp_path):
    path = tiny.other("llama", tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors.*cut short"):
        tiny.load(path)
