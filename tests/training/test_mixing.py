"""Several sources, each with keys of its own."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_sft import UserError
from lit_sft.data.batches import order
from tests import tiny


@pytest.fixture
def sources(python):
    """Nine records with columns of their own, and three dialogues."""
    news = [{"text": row["input"], "title": row["output"]} for row in tiny.records(12)]
    return [
        {
            "path": tiny.write(Path("news.json"), news),
            **{"weight": 1, "max_samples": 9, "instruction": "title"},
            "columns": {"input": "text", "output": "title"},
        },
        {
            "path": tiny.write(Path("chats.json"), [tiny.dialogue(n, "a") for n in "123"]),
            "weight": 2,
        },
    ]


@given(
    sizes=st.lists(st.integers(1, 30), min_size=2, max_size=4),
    weights=st.lists(st.floats(0.1, 10), min_size=4, max_size=4),
)
def test_each_epoch_has_the_shares_and_no_record_is_favoured(sizes, weights):
    weights, total = weights[: len(sizes)], sum(sizes)
    groups = np.split(np.arange(total), np.cumsum(sizes)[:-1])
    unbroken = order.Order(total, 7, 0, order.shares(groups, weights))
    steps = [unbroken.records(step) for step in range(3 * unbroken.steps_per_epoch)]
    for epoch in np.concatenate(steps).reshape(3, -1):
        for group, weight in zip(groups, weights, strict=True):
            assert abs(np.isin(epoch, group).sum() - total * weight / sum(weights)) <= 1
    times = np.bincount(np.concatenate(steps), minlength=total)
    assert all(np.ptp(times[group]) <= 1 for group in groups)
    resumed = order.Order(total, 7, 0, order.shares(groups, weights))
    assert resumed.records(len(steps) - 1).tolist() == steps[-1].tolist()


def test_each_source_has_its_own_keys(python, sources):
    data = python.data(train=sources)
    data = data.read_splits()
    train, steps = data.splits["train"], data.step_maker().order
    assert train.record(8) == tiny.record(tiny.records(12)[8])
    assert train.record(9) == tiny.record(tiny.dialogue("1", "a"))
    epoch = np.concatenate([steps.records(step) for step in range(steps.steps_per_epoch)])
    assert Counter(train.column("source")[epoch].tolist()) == {0: 4, 1: 8}


def test_a_mixed_run_resumes_from_the_command_line_but_not_with_other_weights(python, sources, cli):
    def fit(run, **options):
        module = python.module(lr_schedule="constant")
        python.ours(run=run, **options).fit(module, python.data(train=sources))

    fit("unbroken", max_epochs=3)
    fit("run", max_epochs=3, max_steps=3)
    other = json.dumps([sources[0], sources[1] | {"weight": 1}])
    resume = ("fit", "--run=run", "--ckpt_path=last", "--trainer.max_steps=-1")
    assert "weights (in records of an epoch)" in cli.refuses(*resume, f"--data.train={other}")
    cli(*resume)
    assert tiny.distance(cli.adapter("run"), cli.adapter("unbroken")) == 0


def test_check_shows_the_shares_and_dumps_each_sequence(python, sources, cli, models):
    tiny.write(Path("chats.json"), [tiny.dialogue("rain", "noon", n, "town") for n in "123"])
    template = tiny.template("thinking")
    arguments = ("--model.name_or_path", models["llama"], "--data.train", json.dumps(sources))
    arguments += ("--data.chat_template", template, "--data.max_length=256", "--data.val_size=0")
    shown = cli("check", *arguments, "--dump=all.jsonl").out
    assert "33.3%" in shown
    assert "66.7%" in shown
    lines = list(map(json.loads, Path("all.jsonl").read_text().splitlines()))
    assert [line["record"] for line in lines] == [*range(9), 9, 9, 10, 10, 11, 11]
    chat_format = tiny.chat_format(models["llama"], template)
    wanted = chat_format.answers(tiny.record(tiny.dialogue("rain", "noon", "3", "town")))
    assert [(n["ids"], n["labels"]) for n in lines[-2:]] == [(s.ids, s.labels) for s in wanted]
    assert "would overwrite the data" in cli.refuses("check", *arguments, "--dump=news.json")
    assert "a folder, a pipe or a device" in cli.refuses("check", *arguments, "--dump=.")


@pytest.mark.parametrize(
    ("split", "keys", "words"),
    [
        ("train", {"wieght": 1}, "Did you mean weight"),
        ("train", {"weight": 0}, "a number above 0"),
        ("train", {"max_samples": 1.5}, "an integer"),
        ("train", {"path": None}, "has no path"),
        ("train", {"columns": {"article": "input"}}, "lit_sft's field first"),
        ("val", {"weight": 2}, "scored once"),
    ],
)
def test_a_wrong_key_of_a_source(python, files, split, keys, words):
    with pytest.raises(UserError, match=words):
        python.data(**{split: {"path": files["train"]} | keys}).read_splits("fit")


def test_a_file_that_max_samples_never_reaches_is_named(python, files, logged):
    python.data(train=[files["train"], files["test"]], max_samples=5).read_splits("fit")
    assert "max_samples is reached before test.json" in logged.text
