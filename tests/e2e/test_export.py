import json
import os
import shutil
import signal
from functools import partial

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lit_sft.export import folder, model_card, weights
from lit_sft.models.pretrained.files import Weights
from lit_sft.storage.adapter import read_adapter
from tests import tiny
from tests.cases import spare_test
from tests.e2e.faults import callback
from tests.e2e.test_strategies import ADAMW
from tests.launching import replace

WITHOUT_US = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
tokenizer = AutoTokenizer.from_pretrained("out")
chats = json.load(sys.stdin)
ids = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
logits = AutoModelForCausalLM.from_pretrained("out")(torch.tensor(ids[:1])).logits[0]
torch.save((ids, logits, [tokenizer.decode(row[:-1]) for row in ids]), "theirs.pt")
assert not any(name.startswith("lit_sft") for name in sys.modules)
"""


def as_chat(row):
    return [{"role": m.role, "content": m.content} for m in tiny.record(row).messages]


def logits(model, adapter, ids, **options):
    lm = tiny.load(model, start=read_adapter(str(adapter)), **options).eval()
    return lm.model(torch.tensor([ids])).logits[0].detach()


def assert_llama_equals(cli, model, records):
    cli("export", "--run=run", "--out=out", "--format=llama", "--dtype=float32")
    cli.shell("python", "-c", WITHOUT_US, stdin=json.dumps(list(map(as_chat, records))))
    ids, theirs, texts = torch.load(cli.folder / "theirs.pt")
    chat_format = tiny.chat_format(model)
    assert ids == [tiny.encode(chat_format, record).ids for record in records]
    assert texts == [chat_format.tokenizer.sp_model.decode(row) for row in ids]
    ours = logits(model, cli.folder / "run/adapter", ids[0])
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


AWKWARD = {"instruction": " the  rain\n", "input": "\t雨 🌧 <b>1.5</b> ", "output": "stops "}
AWKWARD |= {"system": "noon", "history": [["in", " town"]]}


def test_a_7b_as_a_llama_in_a_process_without_lit_sft(cli, job, models):
    cli("fit", *job("7b"), *ADAMW, "--run=run")
    assert_llama_equals(cli, models["7b"], [AWKWARD, *tiny.records(20)])


@spare_test
def test_the_same_with_the_real_tokenizer_on_real_text(cli, job, reference, real_tokenizer_models):
    model = real_tokenizer_models["7b"]
    cli("fit", *job(), "--model.name_or_path", model, "--run=run", "--trainer.max_steps=1")
    rows = json.loads((reference / "csl/test.json").read_bytes())
    assert_llama_equals(cli, model, [AWKWARD, *rows])


def test_a_merged_13b_keeps_the_published_layout_and_the_runs_answers(cli, alone, models):
    run = alone("13b", *ADAMW).folder / "run"
    said = cli("export", "--run", run, "--out=out", "--dtype=fp32", before=set_shard_size).text
    assert "largest change of a logit" in said
    out, base = cli.folder / "out", Weights(models["13b"])
    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert Weights(str(out)).files.keys() == base.files.keys()
    assert torch.equal(
        Weights(str(out)).read("lm_head.weight"), base.read("lm_head.weight").float()
    )
    assert cli.json("out/config.json") == cli.json(base.folder / "config.json") | {
        "torch_dtype": "float32"
    }
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    for line in cli.predictions(run / "test"):
        chat = as_chat(line)[:1]
        prompt = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)
        answer = model.generate(**prompt)[0, prompt["input_ids"].size(1) :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == line["predict"]
    assert "rouge-l" in (out / "README.md").read_text()

    assert "is not empty" in cli.refuses("export", "--run", run, "--out=out")
    assert "ALiBi" in cli.refuses("export", "--run", run, "--out=llama", "--format=llama")
    cli("export", "--run", run, "--out=half")
    assert {t.dtype for t in load_file(cli.folder / "half/model.safetensors").values()} == {
        torch.bfloat16
    }
    assert sorted(p.name for p in cli.folder.iterdir() if p.is_dir()) == ["half", "out"]


def set_shard_size():
    replace(weights, "SHARD_BYTES", 100_000)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", ["--model.lora.use_rslora=true"]),
        ("llama", ["--model.lora.use_dora=true", "--config=qlora"]),
    ],
)
def test_other_models_and_kinds_of_adapter(cli, job, kind, options):
    model = tiny.other(kind, cli.folder / "model")
    markup = "--data.instruction=```\n<script>\n# [a](b)\x1b[2J"
    cli("fit", *job(), "--model.name_or_path", model, *options, markup, "--run=run")
    cli("export", "--out=out", "--run=run")
    ids, quantization = tiny.expected("7b")[1][0].ids, "nf4" if kind == "llama" else None
    theirs = AutoModelForCausalLM.from_pretrained(cli.folder / "out")(torch.tensor([ids])).logits[0]
    ours = logits(model, cli.folder / "run/adapter", ids, quantization=quantization)
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)
    card = (cli.folder / "out/README.md").read_text()
    assert [line[:4] for line in card.splitlines() if "<script>" in line] == ["    "]
    assert "\x1b" not in card
    assert str(cli.folder) not in card


def facts(cli, out):
    return yaml.safe_load((cli.folder / out / "README.md").read_text().split("template.\n")[1])


def test_the_card_has_the_scores_of_this_adapter_only(cli, job):
    cli("fit", *job("llama"), "--run=run", *callback("Stop", step=3))
    cli("test", "--run=run")
    early = cli.json("run/test/predict_results.json")
    cli("fit", "--run=run", "--ckpt_path=last", "--trainer.callbacks=null")
    assert "The model card has no scores" in cli("export", "--run=run", "--out=late").text
    assert "test" not in facts(cli, "late")
    assert facts(cli, "late")["step"] == 6

    cli("test", "--run=run", "--data.max_samples=2")
    cli("export", "--ckpt_path=run/checkpoints/step-00000003.ckpt", "--out=early")
    ours, provenance = facts(cli, "early"), early["provenance"]
    assert ours["test"]["bleu-4"] == early["predict_bleu-4"]
    assert ours["test"]["samples"] == early["predict_samples"] > 2
    assert (ours["step"], ours["training data"]) == (3, ["train.json"])
    assert ours["digest of the adapter"] == provenance["adapter"]["digest"]
    assert ours["digest of the training tokens"] == provenance["adapter"]["train_tokens"]
    assert ours["fingerprint of the base model"] == provenance["base"]["fingerprint"]


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["own", "plain"])
def test_an_export_holds_its_stop_ids_and_template(cli, job, template):
    model = tiny.other("llama", cli.folder / "model")
    (cli.folder / "model/chat_template.jinja").unlink()
    tiny.tokenizer(template).save_pretrained(model)
    GenerationConfig(eos_token_id=[7, 0]).save_pretrained(model)  # the answers end in 1
    cli("fit", *job(), "--model.name_or_path", model, "--run=run", "--trainer.max_steps=1")
    cli("export", "--run=run", "--out=out")
    assert GenerationConfig.from_pretrained(cli.folder / "out").eos_token_id == [1, 7, 0]
    record = {"instruction": "rain", "input": "town", "output": "noon", "system": "ships"}
    theirs = AutoTokenizer.from_pretrained(cli.folder / "out")
    ids = theirs.apply_chat_template(as_chat(record), return_dict=False)
    learned = tiny.encode(tiny.chat_format(model), record).ids
    assert ids[: len(learned)] == learned


def test_an_empty_folder_is_filled_and_not_replaced_since_it_may_be_a_mount_point(cli, alone):
    out = cli.folder / "disk/out"
    (out / "lost+found").mkdir(parents=True)
    before = out.stat().st_ino, out.parent.stat().st_mtime_ns
    cli("export", "--run", alone("llama").folder / "run", "--out", out)
    assert (out.stat().st_ino, out.parent.stat().st_mtime_ns) == before
    assert not list(out.glob(".*"))
    assert AutoModelForCausalLM.from_pretrained(out).config.model_type == "llama"


def signal_after_the_weights(number):
    replace(model_card, "write_for_export", lambda *_: os.kill(os.getpid(), number))


@pytest.mark.parametrize("exists", [False, True])
def test_a_stopped_export_leaves_nothing_and_a_killed_one_is_cleared_up(cli, alone, exists):
    disk = cli.folder / "disk"
    (disk / "out" if exists else disk).mkdir(parents=True)
    empty = list(disk.rglob("*"))
    export = ("export", "--run", alone("llama").folder / "run", "--out=disk/out")
    stopped = cli.launch(*export, before=partial(signal_after_the_weights, signal.SIGTERM))
    assert (stopped.codes, list(disk.rglob("*"))) == ([143], empty)

    cli.launch(*export, before=partial(signal_after_the_weights, signal.SIGKILL))
    assert list(disk.rglob("*.safetensors"))
    cli(*export)
    assert list(disk.rglob("*.safetensors")) == [disk / "out/model.safetensors"]

    shutil.rmtree(disk / "out")
    with folder.staged(disk / "out"):
        assert f"in use by another export: process {os.getpid()}" in cli.refuses(*export)
