"""Dialogues, reasoning and tools through training, scoring, the Assistant and an export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_sft import Assistant, Generation, Lora
from tests import tiny
from tests.python_job import PythonJob

REPLIES = {"rain": "<think>\ntrains\n</think>\n\nnoon", "ships": "<think>\nin\n</think>\n\ntown"}


def job_on(model, rows):
    file = tiny.write(Path("rows.json"), rows)
    return PythonJob(model, {"train": file, "test": file, "val_size": 0})


def losses_alone(model, template, row):
    """Of each answer token, with each answer computed on its own by plain transformers."""
    tokenizer, lm = (
        AutoTokenizer.from_pretrained(model),
        AutoModelForCausalLM.from_pretrained(model),
    )
    for place, message in list(enumerate(row["messages"]))[1::2]:
        prompt = tokenizer.apply_chat_template(
            row["messages"][:place],
            chat_template=template,
            add_generation_prompt=True,
            enable_thinking="<think>" in message["content"],
            return_dict=False,
        )
        reply = tokenizer.encode(message["content"] + "<|im_end|>")
        logits = lm(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        yield from cross_entropy(logits, torch.tensor(reply), reduction="none").tolist()


@pytest.mark.parametrize(
    ("kind", "template"), [("llama", "trims"), ("llama", "thinking"), ("gemma2", "thinking")]
)
def test_a_dialogues_loss_is_that_of_its_answers_each_alone(python, kind, template):
    model, template = tiny.other(kind, Path(kind)), Path(tiny.template(template)).read_text()
    rows = [
        tiny.dialogue("rain", REPLIES["rain"], "and", "stops", "ships", REPLIES["ships"]),
        tiny.dialogue("rain", "at noon", "ships", "town"),
        tiny.dialogue("the", REPLIES["rain"]),
    ]
    losses = [loss for row in rows for loss in losses_alone(model, template, row)]
    job = job_on(model, rows)
    module, trainer = job.module(), job.ours(max_epochs=1)
    data = job.data(chat_template=template, max_length=256, global_batch_size=3)
    tested = trainer.test(module, data, verbose=False)[0]["test/loss"]
    trainer.fit(module, data)
    assert trainer.global_step == 1  # a record counts once, however many sequences it has
    assert tested == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    assert trainer.callback_metrics["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)


def test_what_a_dialogues_sequences_share_is_computed_once(python, models):
    job = job_on(models["llama"], [tiny.dialogue(*["rain", "noon"] * 3)])
    data = job.data(chat_template=tiny.template("thinking"), max_length=256)
    module = job.module()
    job.ours(max_epochs=1).fit(module, data)
    sequences = module.job.data.splits["train"].sequences(0)
    prefixes = {tuple(s.inputs[:end]) for s in sequences for end in range(1, len(s.inputs) + 1)}
    assert len(sequences) == 3
    assert next(iter(data.train_dataloader())).computed_tokens == len(prefixes)


def test_a_model_that_learned_to_reason_does_so_everywhere(python, cli, models):
    template = shutil.copy(tiny.template("thinking"), "mine.jinja")
    rows = [tiny.dialogue(*pair) for pair in REPLIES.items()]
    job = job_on(models["llama"], rows)
    lora = Lora(targets="all", dropout=0)
    module = job.module(lora=lora, learning_rate=0.02, generation=Generation(max_new_tokens=40))
    trainer = job.ours(max_epochs=-1, max_steps=60, run="run")
    trainer.fit(module, job.data(chat_template=template))
    # The run needs neither of these again.
    Path(template).unlink()
    Path("rows.json").rename("test.json")

    cli("test", "--run=run", "--data.test=test.json")
    lines = [(p["reasoning"], p["predict"], p["label"]) for p in cli.predictions("run/test")]
    assert lines == [("trains", "noon", "noon"), ("in", "town", "town")]
    assert cli.json("run/test/predict_results.json")["predict_rouge-l"] == pytest.approx(100)

    text, reasoning = [], []
    answer = Assistant("run").generate("rain", on_text=text.append, on_reasoning=reasoning.append)
    assert (answer, "".join(text), "".join(reasoning)) == ("noon", "noon", "trains")

    cli("export", "--run=run", "--ckpt_path=last", "--out=out", "--dtype=float32")
    tokenizer, lm = (
        AutoTokenizer.from_pretrained("out"),
        AutoModelForCausalLM.from_pretrained("out"),
    )
    question = rows[0]["messages"][:1]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    written = lm.generate(**prompt)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == REPLIES["rain"] + "<|im_end|>"


@pytest.mark.parametrize(
    ("reasoned", "weight", "thinking", "thinks"),
    [(2, 1, "auto", True), (2, 0.1, "auto", False), (2, 1, False, False), (1, 0.1, True, True)],
)
def test_generation_thinks_as_most_of_an_epochs_answers_do(
    python, models, reasoned, weight, thinking, thinks
):
    job = job_on(models["llama"], [tiny.dialogue("rain", "noon")])
    other = tiny.write(Path("other.json"), [tiny.dialogue("rain", REPLIES["rain"])] * reasoned)
    train = [{"path": "rows.json", "weight": 0.5}, {"path": other, "weight": weight}]
    data = job.data(train=train, chat_template=tiny.template("thinking"), thinking=thinking)
    sample = data.read_splits("test").splits["test"].sequence(0, -1)
    prompt = data.chat_format().tokenizer.decode(sample.ids[: sample.prompt_length])
    assert prompt.endswith("assistant\n" if thinks else "</think>\n\n")


def test_an_export_carries_the_plain_rendering(python, cli, models):
    job = PythonJob(models["7b"], python.files)
    job.fit(max_epochs=1, run="run")
    cli("export", "--run=run", "--out=out", "--format=llama")
    (row,) = tiny.input_rows("tools_openai")
    row["messages"][1]["reasoning_content"] = "trains"
    theirs = AutoTokenizer.from_pretrained("out").apply_chat_template(
        row["messages"][:-1], row["tools"], add_generation_prompt=True, return_dict=False
    )
    assert theirs == tiny.chat_format(models["7b"]).prompt(tiny.record(row)).ids


def test_predict_keeps_a_records_own_label(python, cli):
    python.fit(max_epochs=1, run="run")
    cli("predict", "--run=run", "--data.predict", tiny.INPUTS / "own.jsonl")
    line = Path("run/predict/generated_predictions.jsonl").read_text()
    assert json.loads(line)["label"] == "sports"
    assert '"id": 1.50, "big": 1e999, "x": NaN' in line
