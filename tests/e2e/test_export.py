import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_sft.data.records import Record
from lit_sft.export import shards
from lit_sft.models.weights import Weights
from lit_sft.storage.adapter import read_adapter
from tests import tiny
from tests.e2e.test_strategies import ADAMW
from tests.launching import replace

WITHOUT_US = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("out")
chats = json.load(sys.stdin)
ids = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
logits = AutoModelForCausalLM.from_pretrained("out")(torch.tensor(ids[:1])).logits[0]
torch.save((ids, logits, [tokenizer.decode(row[:-1]) for row in ids]), "theirs.pt")
assert not any(name.startswith("lit_sft") for name in sys.modules)
"""


def as_chat(record):
    chat = [{"role": "system", "content": record.system}] if record.system else []
    for question, answer in (*record.history, (record.question, record.output)):
        chat += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return chat


def logits(model, adapter, ids, **options):
    lm = tiny.load(model, start=read_adapter(str(adapter)), **options).eval()
    return lm.model(torch.tensor([ids])).logits[0].detach()


def assert_llama_equals(cli, model, records):
    cli("export", "--run=run", "--out=out", "--format=llama", "--dtype=float32")
    cli.shell("python", "-c", WITHOUT_US, stdin=json.dumps(list(map(as_chat, records))))
    ids, theirs, texts = torch.load(cli.folder / "theirs.pt")
    form = tiny.form(model)
    assert ids == [form.encode(record).ids for record in records]
    assert texts == [form.tokenizer.sp_model.decode(row) for row in ids]
    ours = logits(model, cli.folder / "run/adapter", ids[0])
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


AWKWARD = Record(" the  rain\n", "\t雨 🌧 <b>1.5</b> ", "stops ", "noon", (("in", " town"),))


def test_a_7b_as_a_llama_in_a_process_without_lit_sft(cli, job, models):
    cli("fit", *job("7b"), *ADAMW, "--run=run")
    assert_llama_equals(cli, models["7b"], [AWKWARD, *(Record(**r) for r in tiny.records(20))])


def test_the_same_with_the_real_tokenizer_on_real_text(cli, job, reference, real_tokenizer_models):
    model = real_tokenizer_models["7b"]
    cli("fit", *job(), "--model.name_or_path", model, "--run=run", "--trainer.max_steps=1")
    rows = json.loads((reference / "csl/test.json").read_bytes())
    records = [Record(row["instruction"], row["input"], row["output"]) for row in rows]
    assert_llama_equals(cli, model, [AWKWARD, *records])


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
        chat = as_chat(Record(line["instruction"], line["input"]))[:1]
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
    replace(shards, "SHARD_BYTES", 100_000)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", ["--model.lora.use_rslora=true"]),
        ("llama", ["--model.lora.use_dora=true", "--config=qlora"]),
        ("mixtral", []),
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
