"""Tokens that a model has, but has never been trained on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from lit_sft import Assistant, Generation, Lora, UserError
from lit_sft.cli.export import export
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.pretrained.vocabulary import parse_new_tokens
from lit_sft.models.tuning import untrained_tokens
from lit_sft.storage.adapter import read_adapter
from tests import tiny
from tests.plain_loop import mean_loss, pretrained, weights
from tests.python_job import PythonJob

END = 1
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
ROW = {"instruction": "rain", "output": "town"}
QUICK = {"logger": False, "enable_progress_bar": False}
LEARNS = {"learning_rate": 0.02, "lr_schedule": "constant", "generation": Generation(12)}


def base_model(unseen=(END,), added=(), **changes):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(added)})
    path = tiny.other("llama", Path("base").resolve(), vocab_size=tiny.VOCABULARY + 8, **changes)
    tokenizer.save_pretrained(path)
    return tiny.make_unseen(path, unseen)


def job_on(model, rows=(ROW, ROW)):
    path = tiny.write(Path("rows.json"), rows)
    return PythonJob(model, {"train": path, "test": path, "val_size": 0})


def rows_of(adapter):
    return read_adapter(adapter).config.get("trainable_token_indices")


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_model_learns_to_stop_also_in_peft_and_as_an_export(python, logged, tied):
    job = job_on(base_model(tie_word_embeddings=tied))
    module = job.module(lora=Lora(targets="all", dropout=0), **LEARNS)
    job.fit(module=module, run="run", max_epochs=30, enable_checkpointing=False, **QUICK)
    assert "never trained on the chat template's <|im_end|>" in logged.text
    assert rows_of("run/adapter") == {end: [END] for end in (EMBEDDING, HEAD)[: 2 - tied]}
    assert Assistant("run").generate("rain") == "town"

    export(out="out", run="run")
    sample = tiny.encode(tiny.chat_format(job.name), ROW)
    for model in (
        PeftModel.from_pretrained(pretrained(job.name), "run/adapter"),
        pretrained("out"),
    ):
        # With a frozen row, the end would be at most as likely as each of the nine others.
        assert model(torch.tensor([sample.ids[:-1]])).logits[0, -1].softmax(0)[END] > 0.5

    other = job.module(lora=Lora(targets="all"))
    other.load_state_dict(module.state_dict())
    assert other.tuned_weights.digest() == module.learner.snapshot().digest()


def test_markers_of_reasoning_count_too_but_not_those_that_only_prompts_have(python):
    added = ("<think>", "</think>", "<spare>")
    first = len(tiny.tokenizer())
    model = base_model(unseen=(0, first + 1, first + 2), added=added)
    chat_format = tiny.chat_format(model, tiny.template("thinking"))
    assert untrained_tokens.find(tiny.load(model), chat_format) == [first + 1]


def test_a_trained_end_token_a_trained_head_and_raw_text_need_no_rows(python, models):
    assert not untrained_tokens.find(tiny.load(models["llama"]), tiny.chat_format(models["llama"]))
    model = base_model()
    assert not untrained_tokens.find(
        tiny.load(model, Lora(modules_to_save=HEAD)), tiny.chat_format(model)
    )
    job_on(model, [{"text": "the rain"}] * 2).fit(run="text", max_epochs=1, **QUICK)
    assert rows_of("text/adapter") is None


@pytest.mark.parametrize("trainer", ["ours", "lightnings"])
def test_an_adapter_without_the_rows_gets_them_in_a_new_run_but_not_in_a_resume(
    python, monkeypatch, trainer
):
    job = job_on(base_model())
    with monkeypatch.context() as patch:  # as earlier releases trained it
        patch.setattr(untrained_tokens, "find", lambda *_: [])
        job.fit(module=job.module(new_tokens=["<a>"]), run="old", max_epochs=1, **QUICK)
    old = read_adapter("old/adapter")

    module = job.module(new_tokens=["<a>"])
    job.fit(trainer, module, "old/checkpoints/last.ckpt", max_epochs=2, **QUICK)
    assert module.tuned_weights.provenance.step == 2
    assert module.learner.snapshot().config_digest() == old.config_digest()

    module = job.module(adapter="old/adapter", learning_rate=0)
    job.fit(trainer, module, max_epochs=1, **QUICK)
    module.save_adapter("new")
    assert rows_of("new")[HEAD] == [*rows_of("old/adapter")[HEAD], END]
    samples = [tiny.encode(tiny.chat_format(job.name), ROW)]
    peers = (PeftModel.from_pretrained(pretrained(job.name), f) for f in ("old/adapter", "new"))
    then, now = (mean_loss(peer, samples).item() for peer in peers)
    assert now == pytest.approx(then, abs=1e-6)


def test_a_full_run_that_freezes_such_a_head_is_refused(python):
    job = job_on(base_model())
    with pytest.raises(UserError, match=r"never trained on .*while model\.freeze covers the head"):
        job.fit(module=job.module(finetuning="full", freeze=HEAD), **QUICK)


def test_a_reserved_token_is_learned_as_one_token_and_shows_in_answers(python):
    (row,) = tiny.input_rows("reserved_token")
    job = job_on(base_model(unseen=(), added=["<repo_name>"]), [row, row])
    reserved = len(tiny.tokenizer())
    module = job.module(lora=Lora(targets="all", dropout=0), new_tokens=["<repo_name>"], **LEARNS)
    module.configure_model()
    for end in (EMBEDDING, HEAD):
        stored = weights(Path(job.name))[f"{end}.weight"]
        assert torch.equal(module.lm.loader.read(f"{end}.weight"), stored)
    job.fit(module=module, run="run", max_epochs=40, enable_checkpointing=False, **QUICK)
    assert rows_of("run/adapter") == {EMBEDDING: [reserved], HEAD: [reserved]}
    assert Assistant("run").generate(row["instruction"]) == row["output"]

    export(out="out", run="run")
    assert json.loads(Path("out/config.json").read_bytes())["vocab_size"] == len(stored)
    tokenizer = AutoTokenizer.from_pretrained("out")
    chat = tiny.say(("user", row["instruction"]))
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = pretrained("out").generate(**prompt)[0, prompt.input_ids.size(1) :]
    assert answer[0] == reserved
    assert tokenizer.decode(answer, skip_special_tokens=True) == row["output"]


def test_baichuans_reserved_symbols_can_be_named(reference, models, tmp_path):
    shutil.copy(f"{models['7b']}/config.json", tmp_path)
    shutil.copy(reference / "baichuan2/published/tokenizer.model", tmp_path)
    chat_format = load_chat_format(str(tmp_path), None, parse_new_tokens(["<reserved_108>"]))
    assert tiny.encode(chat_format, {"instruction": "a", "output": "<reserved_108>"}).ids[-2:] == [
        197,
        2,
    ]


@pytest.mark.parametrize(
    ("model", "token"),
    [("llama", "<|im_start|>"), ("llama", "<|im_end|>"), ("7b", "<reserved_106>"), ("7b", "</s>")],
)
def test_a_token_that_marks_turns_cannot_be_named(models, model, token):
    with pytest.raises(UserError, match="marks turns or the end of a text"):
        load_chat_format(models[model], None, parse_new_tokens([token]))
