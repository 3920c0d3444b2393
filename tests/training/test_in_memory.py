"""Records that are given as a DataFrame, a Dataset or a list."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from lit_sft import SFTDataModule, UserError
from lit_sft.__main__ import dispatch
from lit_sft.data.in_memory import as_files
from tests import tiny
from tests.e2e.faults import Stop


def written(given):
    return list(map(json.loads, Path(as_files(given, "train")).read_bytes().splitlines()))


def test_a_frame_gives_its_files_adapter_and_the_moved_run_has_the_records(
    python, cli, monkeypatch
):
    python.fit(run="from-files")
    monkeypatch.setenv("LIT_SFT_CACHE", "cache")
    train, val, test = (cli.json(python.files[split]) for split in ("train", "val", "test"))
    data = python.data(train=pd.DataFrame(train), val=Dataset.from_list(val), test=test)
    python.ours(run="run", callbacks=Stop(step=2)).fit(python.module(), data)

    shutil.rmtree("cache")
    Path("run").rename("moved")
    dispatch(["fit", "--run=moved", "--ckpt_path=last"])
    assert tiny.distance(cli.adapter("moved"), cli.adapter("from-files")) == 0
    Path("moved").rename("again")
    dispatch(["test", "--run=again"])
    assert [line["label"] for line in cli.lines("again/test")] == [row["output"] for row in test]
    restored = SFTDataModule.load_from_checkpoint("again/checkpoints/last.ckpt")
    assert len(restored.read_splits().splits["train"]) == len(train)
    dispatch(["fit", "--config=again/config.yaml", "--trainer.max_steps=1", "--run=another"])
    assert len(list(Path("another/records").iterdir())) == 3


def test_cells_are_what_a_user_sees_in_them():
    frame = pd.DataFrame(
        {
            "label": [1, None],
            "score": np.array([0.1, 2], "float32"),
            "day": pd.to_datetime(["2024-05-01", None]),
            "kind": pd.Categorical(["雨", None]),
            "messages": [np.array([{"role": "user", "n": np.int64(1)}]), None],
            7: [np.True_, pd.NA],
        },
        index=[9, 9],
    )
    first = {"label": 1, "score": 0.1, "day": "2024-05-01", "kind": "雨"}
    first |= {"messages": [{"role": "user", "n": 1}], "7": True}
    assert json.dumps(written(frame)) == json.dumps([first, dict.fromkeys(first) | {"score": 2.0}])


def test_a_data_set_loses_arrows_padding_and_keeps_its_transform():
    rows = [{"tools": [{"name": "a"}], "n": 1}, {"tools": [{"about": "b"}], "n": 2}]
    assert written(Dataset.from_list(rows)) == rows
    doubled = Dataset.from_list(rows).with_transform(lambda batch: {"n": 2 * np.array(batch["n"])})
    assert written(doubled) == [{"n": 2}, {"n": 4}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"instruction": "Rain?"}],
        [{"path": "src/main.py", "text": "pass"}],
        [{"name": "a", "instruction": "Rain?", "output": "No.", "split": "train", "weight": 2}],
        [tiny.say(("user", "Rain?"), ("assistant", "No."))],
    ],
)
def test_a_list_of_records_is_not_taken_for_sources(rows):
    assert written(rows) == rows


def test_records_can_stand_wherever_a_path_can(python):
    rows = tiny.records(6)
    frame = pd.DataFrame(rows).rename(columns={"input": "body"})
    mapped = {"path": frame, "columns": {"input": "body"}, "max_samples": 2}
    data = python.data(train=[rows, mapped, Path(python.files["val"])])
    assert data.read_splits().splits["train"].column("source").tolist() == [0] * 6 + [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (DatasetDict(), r'Choose one of its splits, as in data\["train"\]'),
        (Dataset.from_list([{"a": 1}]).to_iterable_dataset(), r"list\(data.take"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named"),
        (pd.DataFrame(), "holds no records"),
        ([{"output": "a"}, {"output": b"b"}], "Record 2 of data.train has a bytes in 'output'"),
        ([{"prompt": "Rain?", "completion": "\ud800"}], "record 1.*half a character"),
        ([{"path": "a.jsonl", "wieght": 2}], "Did you mean weight"),
        ([{"pth": "a.jsonl"}], "Did you mean path"),
        ({"input": pd.Series(["a"])}, "Records in memory go under its `path`"),
    ],
)
def test_what_cannot_be_read(python, given, words):
    with pytest.raises(UserError, match=words):
        python.data(train=given).setup("fit")


def test_the_cache_drops_what_was_used_least_recently(python, monkeypatch):
    monkeypatch.setenv("LIT_SFT_CACHE", "cache")

    def table(seed):
        splits = python.data(train=tiny.records(200, seed), val=None).read_splits().splits
        return Path(splits["train"].dataset.cache_files[0]["filename"])

    first, second = table(1), table(2)
    Path("cache/my.arrow").write_bytes(bytes(10**6))
    for path in Path("cache").iterdir():
        os.utime(path, (time.time() - 9000,) * 2)
    assert table(1) == first
    monkeypatch.setenv("LIT_SFT_CACHE_GB", "0")
    third = table(3)
    assert set(first.parent.glob("*.arrow")) == {first, third, first.with_stem("my")}
    assert not second.with_suffix(".json").exists()
    assert len(list(Path("cache").glob("records-*"))) == 2
