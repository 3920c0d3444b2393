"""Both sizes against results made with Baichuan's published code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from lit_sft.data.batches.packing import pack
from lit_sft.errors import UserError
from lit_sft.models.baichuan2.model import alibi_slopes
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.source import load_config
from lit_sft.ops.attention import AttentionSpec, dense_bias
from lit_sft.storage.adapter import read_adapter
from tests import tiny

both = pytest.mark.parametrize("size", ["7b", "13b"])


def folder(size):
    return tiny.ASSETS / f"small-{size}"


@both
def test_packed_logits_and_loss(size):
    results, samples = tiny.expected(size)
    lm, packed = tiny.load(folder(size) / "model"), pack(samples)
    stored = load_file(folder(size) / "logits.safetensors")
    of_tokens = lm.head(lm.hidden(packed))
    for i, path in enumerate(packed.paths):
        logits = of_tokens[path[path >= 0]]
        torch.testing.assert_close(logits, stored[f"logits.{i}"][:-1], atol=1e-4, rtol=0)
    assert lm(packed).mean().item() == pytest.approx(results["base_loss"], abs=1e-5)


@both
def test_through_transformers(size):
    results, samples = tiny.expected(size)
    model = AutoModelForCausalLM.from_pretrained(folder(size) / "model", dtype=torch.float32)
    stored = load_file(folder(size) / "logits.safetensors")
    logits = model(torch.tensor([samples[2].ids])).logits[0]
    torch.testing.assert_close(logits, stored["logits.2"], atol=1e-4, rtol=0)
    prompt = torch.tensor([samples[2].ids[: samples[2].prompt_length]])
    text = model.generate(prompt, max_new_tokens=12, do_sample=False, repetition_penalty=1.0)[
        0, prompt.size(1) :
    ]
    assert text.tolist() == results["samples"][2]["greedy_12"]


@both
def test_greedy_alone_and_batched(size):
    results, samples = tiny.expected(size)
    lm, wanted = tiny.load(folder(size) / "model"), [s["greedy_12"] for s in results["samples"]]
    assert tiny.generate(lm, samples, Generation(12), [2])[0] == wanted
    assert [tiny.generate(lm, [s], Generation(12), [2])[0][0] for s in samples] == wanted


@both
def test_five_steps_of_sgd(size):
    results, samples = tiny.expected(size)
    lm = tiny.load(folder(size) / "model", start=read_adapter(str(folder(size) / "adapter-start")))
    optimizer = torch.optim.SGD(lm.trainable.values(), 0.05)
    for wanted in results["sgd_losses"]:
        loss = lm(pack(samples)).mean()
        assert loss.item() == pytest.approx(wanted, abs=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = read_adapter(str(folder(size) / "adapter-after-5-steps"))
    assert tiny.distance(lm.trainable, after.tensors) < 1e-5


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_finite_and_close(size, dtype):
    results, samples = tiny.expected(size)
    lm = tiny.load(folder(size) / "model", dtype=dtype)
    for settings in (Generation(12), Generation(12, num_beams=2)):
        answers, losses = tiny.generate(lm, samples, settings, [2])
        assert all(answers)
        assert losses.mean().item() == pytest.approx(results["base_loss"], abs=0.02)
    assert {p.dtype for p in lm.trainable.values()} == {torch.float32}
    assert {b.dtype for b in lm.buffers()} == {torch.float32}


def test_alibi():
    assert alibi_slopes(6) == (1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8)
    bias = dense_bias(AttentionSpec(1, (0.5,)), torch.tensor([[1001]]), 1003, torch.bfloat16)
    assert bias[0, 0, 0, -4:].tolist() == [-1, -0.5, 0, -torch.inf]


@both
def test_a_saved_config_keeps_its_size(size, tmp_path):
    load_config(str(folder(size) / "model")).save_pretrained(tmp_path)
    assert ("max_position_embeddings" in (tmp_path / "config.json").read_text()) == (size == "7b")
    assert AutoConfig.from_pretrained(tmp_path).uses_alibi == (size == "13b")


def test_none_of_the_checkpoints_python_runs(tmp_path):
    model = shutil.copytree(folder("13b") / "model", tmp_path / "model")
    for name in ("configuration", "modeling"):
        (model / f"{name}_baichuan.py").write_text("raise SystemExit('it ran')")
    assert "auto_map" in json.loads((model / "config.json").read_bytes())
    assert tiny.load(model)(pack(tiny.expected("13b")[1])).isfinite().all()


@pytest.mark.parametrize("value", [[False], True])
def test_gradient_checkpointing_in_the_config_decides_nothing(tmp_path, value):
    model = shutil.copytree(folder("13b") / "model", tmp_path / "model")
    config = json.loads((model / "config.json").read_bytes())
    (model / "config.json").write_text(json.dumps(config | {"gradient_checkpointing": value}))
    lm = tiny.load(model)
    lm(pack(tiny.expected("13b")[1])).sum().backward()
    assert all(parameter.grad is not None for parameter in lm.trainable.values())
    assert not lm.model.is_gradient_checkpointing


def test_baichuan_1_is_refused(tmp_path):
    config = json.loads((folder("13b") / "model/config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 64000}))
    with pytest.raises(UserError, match="Baichuan 1"):
        load_config(str(tmp_path))
