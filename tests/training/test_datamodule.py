import os
import shutil
from unittest.mock import patch

import pytest

from lit_sft import SFTDataModule
from lit_sft.data.tokenize import rows as tokenising
from lit_sft.errors import UserError
from tests import tiny


def prepared(model, stage="fit", **options):
    data = SFTDataModule(model, **{"max_length": 96} | options)
    return data.read_splits(stage).splits


def test_the_cache_follows_content_tokenizer_template_and_limit(models, tmp_path):
    file, rows = tmp_path / "train.json", [{"instruction": "rain " * 9, "output": "noon"}]

    def cache(model=models["llama"], **options):
        return prepared(model, train=str(file), **options)["train"].dataset.cache_files[0][
            "filename"
        ]

    tiny.write(file, rows)
    first, stat = cache(), file.stat()
    written = os.stat(first).st_ino  # noqa: PTH116
    assert cache() == first
    assert os.stat(first).st_ino == written  # noqa: PTH116
    plain = shutil.copytree(models["llama"], tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    others = [cache(max_length=95), cache(models["13b"]), cache(str(plain))]
    file.write_text(file.read_text().replace("noon", "town"))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert len({first, *others, cache()}) == 5


def test_what_is_cut_is_counted_and_what_cannot_fit_is_refused(models, tmp_path, logged):
    rows = [
        {"instruction": "title", "input": "rain " * length, "output": "noon " * answer}
        for length, answer in ((1, 1), (200, 1), (1, 200))
    ]
    file = tiny.write(tmp_path / "a.json", rows)
    with pytest.raises(UserError, match=r"3.*: its answer does not fit in data.max_length = 96"):
        prepared(models["13b"], train=file)
    assert len(prepared(models["13b"], train=file, skip_bad_records=True)["train"]) == 2
    assert "1 records were truncated" in logged.text
    assert len(prepared(models["13b"], train=file, rules_version=1)["train"]) == 2
    assert "1 records are left out" in logged.text


@pytest.mark.parametrize(
    ("records", "held_out", "words"),
    [(9, 0, "val: none"), (24, 2, "so few are rough"), (300, 30, "30 of"), (5100, 500, "500 of")],
)
def test_a_tenth_is_held_out(models, tmp_path, logged, records, held_out, words):
    rows = [{"instruction": f"{number}", "output": "a"} for number in range(records)]
    splits = prepared(models["llama"], train=tiny.write(tmp_path / "a.json", rows))
    assert len(splits.get("val", ())) == held_out
    assert words in logged.text
    assert ("rough" in logged.text) == (0 < held_out < 10)


COPIES = {
    "the same": lambda n, copy: tiny.input_rows("thrice")[n],
    "case and spaces": lambda n, copy: tiny.dialogue([f"a {n}", f"A  {n}", f"a {n}\n"][copy], "b"),
    "other answers": lambda n, copy: tiny.dialogue(f"a {n}", "abc"[copy]),
    "other instructions": lambda n, copy: {"instruction": "abc"[copy], "input": n, "output": "d"},
    "one input for all": lambda n, copy: {"instruction": n, "input": "none", "output": "d"},
    "a dialogue's beginnings": lambda n, copy: tiny.dialogue(*[f"a {n}", "b"] * (copy + 1)),
    "raw text": lambda n, copy: {"text": f"a {n}"},
}


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize(("size", "held_out"), [(None, 12), (14, 12), (2, 3)])
def test_copies_are_held_out_together(models, tmp_path, kind, size, held_out):
    rows = [COPIES[kind](number, copy) for copy in range(3) for number in range(40)]
    splits = prepared(models["llama"], train=tiny.write(tmp_path / "a.json", rows), val_size=size)
    train, val = (set(splits[name].column("index") % 40) for name in ("train", "val"))
    assert not train & val
    assert len(splits["val"]) == held_out


def test_a_greeting_before_the_question_does_not_make_dialogues_copies(models, tmp_path):
    turns = [(("user", "Hi"), ("user", f"a {n % 2}"), ("assistant", f"b {n}")) for n in range(3)]
    file = tiny.write(tmp_path / "a.json", [{"messages": tiny.say(*each)} for each in turns])
    hashes = prepared(models["llama"], train=file, val_size=0)["train"].column("input_hash")
    assert hashes[0] == hashes[2] != hashes[1]


def test_a_held_out_record_that_cannot_be_scored_gets_advice_that_works(models, tmp_path):
    rows = [{"system": "#" * 200, "instruction": f"{n}", "output": "noon"} for n in range(4)]
    options = {"train": tiny.write(tmp_path / "a.json", rows), "max_length": 256}
    with pytest.raises(UserError, match=r"held out for validation.* --data.val_size 0"):
        prepared(models["llama"], val_size=1, **options)
    assert len(prepared(models["llama"], val_size=0, **options)["train"]) == 4


def test_a_folders_files_go_to_their_own_splits(models, files):
    folder = os.path.dirname(files["train"])  # noqa: PTH120
    assert {k: len(v) for k, v in prepared(models["13b"], train=folder).items()} == {
        "train": 19,
        "val": 2,
    }
    assert len(prepared(models["13b"], "test", train=folder)["test"]) == 7
    assert len(prepared(models["13b"], "test", train=folder, test=files["val"])["test"]) == 2
    assert len(prepared(models["13b"], train=folder, rules_version=1)["train"]) == 28


def test_default_test_data_goes_only_with_its_own_training_data(python, files):
    shutil.copytree(os.path.dirname(files["train"]), "data")  # noqa: PTH120
    assert len(prepared(python.name, "test")["test"]) == 7
    assert len(prepared(python.name, "test", train="demo://train")["test"]) == 20
    with pytest.raises(UserError, match=r"Pass --data\.test FILE"):
        prepared(python.name, "test", train=files["val"])


def test_held_out_records_are_not_trained_on(models, files):
    splits = prepared(models["13b"], train=files["train"], val_size=4)
    train, val = ({splits[s].record(i) for i in range(len(splits[s]))} for s in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (15, 4, 19)
    assert "val" not in prepared(models["13b"], train=files["train"], val_size=0)
    with pytest.raises(UserError, match="holds out all 19"):
        prepared(models["13b"], train=files["train"], val_size=19)


def test_several_processes_tokenise_as_one_does(models, tmp_path, monkeypatch):
    content = tiny.dialogues(60)
    content[50] = tiny.dialogue("a", "\U0010fffe")  # an error that only the encoder finds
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
