import logging
import os
import shutil

import pytest

from lit_sft import SFTDataModule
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
