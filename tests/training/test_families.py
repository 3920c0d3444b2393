"""Each family against transformers' own forward pass, with peft's own adapter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from lit_sft import Generation, Lora
from lit_sft.cli.export import export
from lit_sft.models.families import FAMILIES
from tests import families, tiny
from tests.cases import spare
from tests.launching import ROOT
from tests.python_job import PythonJob

ROWS = tiny.records(4, seed=3)
END = 1


@pytest.fixture(scope="module")
def without_us():
    """What transformers finds wrong with a folder, and the logits that it gives."""
    command = [sys.executable, "-P", ROOT / "tests/peer.py"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as peer:

        def load(folder, ids):
            print(json.dumps([str(Path(folder).resolve()), ids]), file=peer.stdin, flush=True)
            problems, logits = json.loads(peer.stdout.readline())
            return problems, torch.tensor(logits)

        yield load


def alone(model, sample):
    """Its losses and its greedy text."""
    ids, start = torch.tensor([sample.ids[:-1]]), sample.prompt_length
    logits = model(input_ids=ids, use_cache=False).logits[0, start - 1 :]
    losses = torch.nn.functional.cross_entropy(
        logits, torch.tensor(sample.ids[start:]), reduction="none"
    )
    prompt = {"input_ids": ids[:, :start], "attention_mask": torch.ones_like(ids[:, :start])}
    text = model.generate(**prompt, max_new_tokens=5, eos_token_id=END)[0, start:].tolist()
    return losses, [token for token in text if token != END]


def sampled(model, sample):
    ids = torch.tensor([sample.ids[: sample.prompt_length]])
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 5, "eos_token_id": END}
    torch.manual_seed(len(sample.ids))
    text = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return [token for token in text[0, ids.size(1) :].tolist() if token != END]


def test_every_family_of_the_table_is_among_them():
    assert {*families.PACKED, *families.UNPACKED, "baichuan"} >= FAMILIES.keys()


# Each of these has the language model of a multimodal family that runs by default.
TWINS = ("gemma4_unified_text", "ministral3", "qwen3_5_text", "qwen3_5_moe_text")
# Each of these has the layers of a later family or of an MoE that runs by default.
TWINS += ("cohere", "glm", "granite", "olmo2", "qwen2", "qwen3_5")


@pytest.mark.parametrize(
    "name", [spare(name) if name in TWINS else name for name in families.PACKED | families.UNPACKED]
)
def test_loss_gradient_text_and_export_equal_those_of_peft(name, python, without_us):
    base = families.make(name, Path("base").resolve())
    job = PythonJob(base, {"train": tiny.write(Path("rows.json"), ROWS), "val_size": 0})
    targets = "in_proj" if name == "mamba" else "all"  # peft refuses its out_proj
    module = job.module(lora=Lora(targets=targets, dropout=0), learning_rate=0.01)
    job.fit(module=module, run="run", logger=False)
    lm = module.lm.eval()
    assert bool(lm.why_unpacked) == (name in families.UNPACKED)

    plain = families.pretrained(base)
    theirs = PeftModel.from_pretrained(plain, "run/adapter", is_trainable=True).eval()
    chat_format = tiny.chat_format(base)
    samples = [tiny.encode(chat_format, row) for row in ROWS]
    wanted, texts = zip(*(alone(theirs, sample) for sample in samples), strict=True)
    is_batched = lm.can_be_padded or name in families.PACKED
    packs = [lm.pack(samples)] if is_batched else [lm.pack([sample]) for sample in samples]
    losses = torch.cat([lm(each) for each in packs])
    torch.testing.assert_close(losses, torch.cat(wanted), atol=1e-4, rtol=0)
    (losses.mean() + torch.cat(wanted).mean()).backward()
    gradients = {
        Lora().saved_name(n): p.grad for n, p in plain.named_parameters() if p.requires_grad
    }
    ours = {name: parameter.grad for name, parameter in lm.trainable.items()}
    torch.testing.assert_close(ours, gradients, atol=1e-4, rtol=1e-4)
    assert tiny.generate(lm, samples, Generation(5), [END], rows=2)[0] == list(texts)
    drawn = Generation(5, do_sample=True)  # which, unlike greedy text, shows how logits are scaled
    assert tiny.generate(lm, samples[:1], drawn, [END])[0] == [sampled(plain, samples[0])]

    export(out="out", run="run")
    stored, written = (load_file(f"{folder}/model.safetensors") for folder in (base, "out"))
    assert {n: t.shape for n, t in written.items()} == {n: t.shape for n, t in stored.items()}
    problems, logits = without_us("out", samples[0].ids[:-1])
    assert not problems
    ours = lm.answers(lm.pack(samples[:1])).logits()
    torch.testing.assert_close(logits[-len(ours) :], ours, atol=1e-4, rtol=0)
