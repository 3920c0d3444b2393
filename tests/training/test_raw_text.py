"""Continued pretraining: from files to sequences, and on to the scores."""

import gzip
import json
import math
from pathlib import Path

import pytest

from lit_sft import RunCheckpoint, UserError
from lit_sft.data.sample import IGNORE
from lit_sft.data.tokenize import documents
from lit_sft.storage.checkpoint import Checkpoint
from tests import plain_loop, tiny

TEXTS = [row["input"] for row in tiny.records(12)]
LONG = "\n".join(TEXTS * 3)


def sequences(python, train, **options):
    data = python.data(train=train, val=None, val_size=0, **options)
    samples = data.read_splits().splits["train"]
    return [sample for row in range(len(samples)) for sample in samples.sequences(row)]


def learned(samples):
    return [label for sample in samples for label in sample.labels if label != IGNORE]


@pytest.mark.parametrize("model", ["13b", "llama"])
@pytest.mark.parametrize("max_length", [2, 17, 96])
def test_every_token_of_a_long_document_is_learned_once(
    python, models, monkeypatch, model, max_length
):
    python.name = models[model]
    monkeypatch.setattr(documents, "_BLOCK", 100)
    Path("long.txt").write_text(LONG)
    samples = sequences(python, "long.txt", max_length=max_length)
    tokenizer = tiny.chat_format(python.name).tokenizer
    entire = tokenizer.encode(LONG, add_special_tokens=False)
    assert learned(samples) == [*entire, tokenizer.eos_token_id]
    assert {len(sample.ids) for sample in samples[:-1]} == {max_length}
    assert all(sample.labels[1:] == sample.ids[1:] for sample in samples)
    firsts = [sample.ids[0] for sample in samples]
    start = tokenizer.eos_token_id if model == "llama" else tokenizer.bos_token_id  # it has no BOS
    assert firsts == [start, *(sample.ids[-1] for sample in samples[:-1])]


def test_the_spelling_of_a_special_token_stays_text(python):
    text = "rain</s><reserved_106>"
    (sample,) = sequences(python, tiny.write(Path("a.json"), [{"text": text}]))
    chat_format = tiny.chat_format(python.name)
    assert chat_format.tokenizer.decode(sample.ids[1:-1]) == text
    assert not {*chat_format.tokenizer.convert_tokens_to_ids(["</s>", "<reserved_106>"])} & {
        *sample.ids[:-1]
    }


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "[1] rain, 雨\ninput\n".encode(), {}),
        ("a.TXT", "\ufeff[1] rain, 雨\r\ninput\r\n".encode(), {}),
        ("a.txt", "[1] rain, 雨\r\ninput\r\n".encode("utf-16"), {}),
        ("a.txt.gz", gzip.compress("[1] rain, 雨\ninput\n".encode()), {}),
        ("a.txt", '{"text": "[1] rain, 雨\\ninput\\n"}'.encode(), {}),
        (
            "a.jsonl",
            '{"Text": "[1] rain, 雨\\ninput\\n", "url": "u", "more": {"a": 1}}'.encode(),
            {},
        ),
        ("a.csv", 'doc_id,text\n1,"[1] rain, 雨\ninput\n"\n'.encode(), {}),
        ("a.csv", 'body,title\n"[1] rain, 雨\ninput\n",t'.encode(), {"columns": {"text": "body"}}),
    ],
    ids=["txt", "windows", "utf-16", "gzip", "json-in-txt", "metadata", "csv", "mapped"],
)
def test_the_same_document_in_any_file(python, name, content, options):
    Path(name).write_bytes(content)
    (sample,) = sequences(python, name, **options)
    assert (
        tiny.chat_format(python.name).tokenizer.decode(sample.ids[1:-1]) == "[1] rain, 雨\ninput\n"
    )


def test_each_txt_file_of_a_folder_is_a_document_unless_there_are_records(python):
    Path("corpus").mkdir()
    for number, text in enumerate(TEXTS[:3]):
        Path(f"corpus/{number}.txt").write_text(text)
    assert sequences(python, "corpus") == sequences(
        python, tiny.write(Path("a.json"), [{"text": text} for text in TEXTS[:3]])
    )
    tiny.write(Path("corpus/records.json"), tiny.records(1))
    with pytest.raises(UserError, match=r"both records .* and \.txt files"):
        sequences(python, "corpus")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '{"text": "a", "title": "b"}', '"output": "title".*raw text.*"text": "text"'),
        ("a.json", '{"text": " "}', "'text' is empty"),
        ("a.json", '{"text": ["a"]}', "'text'"),
        ("a.txt", "article\theadline\nrain\tnoon\n", 'map its columns.*"text": "text"'),
        ("a.txt", "It rains, in town.\tRain\nShips stop.\tShips\nAt noon.\tNoon\n", "header"),
        ("a.txt", "{'text': 'a'}", "not valid JSON"),
        ("a.txt", " \n", "no records"),
        ("a.md", "# Rain", r"name it \.txt"),
        ("a.txt", "rain " * 30, "over 99 characters. Split it"),
    ],
)
def test_what_may_not_be_raw_text_is_refused(python, monkeypatch, name, content, words):
    monkeypatch.setattr("lit_sft.data.formats.files.MAX_DOCUMENT", 99)
    Path(name).write_text(content)
    with pytest.raises(UserError, match=words):
        sequences(python, name)


def test_a_mapping_says_what_is_raw_text_and_what_it_leaves_out_is_named(python, logged):
    Path("a.txt").write_text("A function maps\ninput, output\nand so on.")
    assert len(sequences(python, "a.txt", columns={"text": "text"})) == 1
    assert len(sequences(python, python.files["train"], columns={"text": "input"})) == 19
    assert "19 texts also have a field 'output', which is not learned" in logged.text


def test_an_empty_file_of_a_corpus_can_be_skipped(python):
    Path("corpus").mkdir()
    Path("corpus/a.txt").write_text("")
    Path("corpus/b.txt").write_text("rain")
    assert len(sequences(python, "corpus", skip_bad_records=True)) == 1


def test_there_is_nothing_to_predict(python):
    Path("a.txt").write_text("rain")
    with pytest.raises(UserError, match="no question to answer"):
        python.ours().predict(python.module(), python.data(predict="a.txt"))


@pytest.mark.parametrize("finetuning", ["lora", "full"])
def test_validation_gives_loss_and_perplexity_and_picks_the_best_by_loss(
    python, monkeypatch, finetuning
):
    monkeypatch.delattr("lit_sft.inference.engine.Engine.add")
    path = tiny.write(Path("a.json"), [{"text": text} for text in [*TEXTS, LONG]])
    python.files = {"train": path, "val_size": 4, "test": path}
    module = python.module(finetuning=finetuning)
    trainer, _ = python.fit(module=module, run="run")
    results = json.loads(trainer.run.results_file.read_bytes())
    assert {key for key in results if key.startswith("val/")} == {"val/loss", "val/perplexity"}
    assert results["val/perplexity"] == pytest.approx(math.exp(results["val/loss"]), rel=1e-5)
    losses = {
        step: scores["val/loss"] for step, scores in trainer.callback(RunCheckpoint).scores.items()
    }
    assert Checkpoint.load(trainer.run.best_checkpoint).step == min(losses, key=losses.get) > 3

    # Each sequence alone, so that none can have seen another
    loss = trainer.test(module, python.data())[0]["test/loss"]
    wanted = plain_loop.mean_loss(module.lm.model, sequences(python, path))
    assert loss == pytest.approx(wanted.item(), abs=1e-5)
    assert not Path("run/test/generated_predictions.jsonl").read_bytes()
    with pytest.raises(UserError, match=r"val/bleu-4, which is not logged.*val/perplexity"):
        python.fit(callbacks=RunCheckpoint(monitor="val/bleu-4"))
    with pytest.raises(UserError, match="val/rouge-l, which is not logged"):
        python.fit(callbacks=RunCheckpoint(mode="max"))  # which by the loss would be the worst


def test_in_a_mix_each_score_is_of_the_records_that_have_it(python):
    texts = tiny.write(Path("a.json"), [{"text": text} for text in TEXTS])
    module, answered = python.module(), python.files["test"]
    mixed, of_text, of_answers = (
        python.ours().test(module, python.data(test=source), verbose=False)[0]
        for source in ([texts, answered], texts, answered)
    )
    assert of_text.pop("test/loss") != mixed.pop("test/loss") != of_answers.pop("test/loss")
    assert mixed == pytest.approx(of_text | of_answers)


@pytest.mark.parametrize("model", ["13b", "llama"])
def test_text_in_the_chat_format_is_refused_unless_it_is_called_prerendered(python, models, model):
    python.name, row = models[model], tiny.dialogue("rain", "noon")
    chat_format = tiny.chat_format(python.name)
    wanted = tiny.encode(chat_format, row).ids
    rendered = chat_format.tokenizer.decode(wanted, clean_up_tokenization_spaces=False)
    file = tiny.write(Path("a.json"), [{"text": rendered}] * 2 + [{"text": "rain"}])
    with pytest.raises(UserError, match=r"pass --data\.prerendered true"):
        sequences(python, file)
    assert sequences(python, file, prerendered=True)[0].ids == wanted

    few = tiny.write(Path("b.json"), [{"text": rendered}] + [{"text": "rain"}] * 2)
    assert wanted[0] not in sequences(python, few)[0].ids[1:]
