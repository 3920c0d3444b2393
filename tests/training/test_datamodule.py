import logging
import os
import shutil
from unittest.mock import patch

import pytest

from lit_sft import SFTDataModule
from lit_sft.data import rows as tokenising
from lit_sft.errors import UserError
from tests import tiny


def prepared(model, stage="fit", **options):
    data = SFTDataModule(model, **{"max_length": 96} | options)
    data.read_splits(stage)
    return data.splits


def test_the_cache_follows_content_tokenizer_template_and_limit(models, tmp_path):
    file, rows = tmp_path / "train.json", [{"instruction": "rain " * 9, "output": "noon"}]

    def cache(model=models["llama"], **options):
        return prepared(model, train=str(file), **options)["train"].dataset.cache_files[0][
            "filename"
        ]

    tiny.write(file, rows)
    first, stat = cache(), file.stat()
    written = os.stat(first).st_mtime_ns  # noqa: PTH116
    assert cache() == first
    assert os.stat(first).st_mtime_ns == written  # noqa: PTH116
    plain = shutil.copytree(models["llama"], tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    others = [cache(max_length=95), cache(models["13b"]), cache(str(plain))]
    file.write_text(file.read_text().replace("noon", "town"))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert len({first, *others, cache()}) == 5


def test_what_is_cut_or_left_out_is_counted(models, tmp_path, caplog):
    rows = [
        {"instruction": "title", "input": "rain " * length, "output": "noon " * answer}
        for length, answer in ((1, 1), (200, 1), (1, 200))
    ]
    with caplog.at_level(logging.INFO, "lit_sft"):
        train = prepared(models["13b"], train=tiny.write(tmp_path / "a.json", rows))["train"]
    assert len(train) == 2
    assert "1 records were truncated" in caplog.text
    assert "1 records are left out" in caplog.text
    assert "records [3]" in caplog.text


def test_held_out_records_are_not_trained_on(models, files):
    splits = prepared(models["13b"], train=files["train"], val_size=4)
    train, val = ({splits[s].record(i) for i in range(len(splits[s]))} for s in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (15, 4, 19)
    assert "val" not in prepared(models["13b"], train=files["train"], val_size=0)
    with pytest.raises(UserError, match="holds out all 19"):
        prepared(models["13b"], train=files["train"], val_size=19)


def test_several_processes_tokenise_as_one_does(models, tmp_path, monkeypatch):
    content = tiny.dialogues(60)
    content[50] = tiny.dialogue("a", "\U0010fffe")  # a fault that only the encoder finds
    file = tiny.write(tmp_path / "a.json", content)

    def read(cache):
        monkeypatch.setenv("LIT_SFT_CACHE", str(tmp_path / cache))
        return prepared(models["13b"], train=file, skip_bad_records=True)["train"]

    alone = read("one")
    monkeypatch.setattr(tokenising.loky, "cpu_count", lambda: 2)
    for name, value in {"_BYTES_PER_WORKER": 1, "_RECORDS_BEFORE_WORKERS": 3, "_CHUNK": 4}.items():
        monkeypatch.setattr(tokenising, name, value)
    with patch.object(tokenising, "_in_workers", wraps=tokenising._in_workers) as in_workers:
        together = read("two")
    in_workers.assert_called_once()
    assert together.notes == alone.notes
    assert together.notes.skipped == 1
    assert together.dataset.data.table.equals(alone.dataset.data.table)
