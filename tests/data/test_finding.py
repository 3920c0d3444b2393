"""Which files of a folder or of a hub data set each split gets."""

import json
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
from huggingface_hub import constants

from lit_sft import hub as client
from lit_sft.data.source_files import SplitSources, companion_split, with_files
from lit_sft.data.sources import Source, parse_sources
from lit_sft.errors import UserError
from tests import hub

ADDRESS = "hf://datasets/owner/data"


def write(folder, names, card=None):
    """Each file holds one record, whose text is the file's name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))
    if card:
        (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    return str(folder)


def names_in(sources):
    files = (file for source in sources for file in source.files)
    return " ".join(json.loads(file.read_text())["text"] for file in files)


def found(entry, split="train"):
    return names_in(with_files(parse_sources(entry, split, {}), split))


def beside(entry, split):
    return names_in(companion_split(parse_sources(entry, "train", {}), split))


def advised(entry, words, split="train"):
    """The source that the refusal of this one proposes."""
    with pytest.raises(UserError, match=words) as caught:
        found(entry, split)
    return json.loads(shlex.split(re.search("'{.*}'", str(caught.value))[0])[0])


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train.jsonl", "", "test.jsonl"),
        ("train-0.json train-1.json", "dev.json", "my_test_2.json"),
        ("a.json contest.json latest.json", "Valid.json", "TestSet.json"),
        ("train/a.json train/test-cases.json", "validation/a.json", "test/a.json"),
        ("train_test_split/train.json", "", "train_test_split/test.json"),
        ("train.json", "", "eval.json"),
        ("train.json", "eval.json", "test.json"),
        ("训练集.json", "验证集.json", "测试集.json"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("more.json train.json", "", ""),
    ],
)
def test_a_folders_files_go_to_their_own_splits(tmp_path, train, val, test):
    folder = write(tmp_path, f"{train} {val} {test} README.txt LICENSE.txt .hidden/a.json")
    assert (found(folder), beside(folder, "val"), beside(folder, "test")) == (train, val, test)
    if test:
        assert found(folder, "test") == found(folder, "predict") == test


def test_a_folder_with_no_split_in_its_files_names_serves_any_split(tmp_path):
    folder = write(tmp_path / "test", "a.json b.json")
    assert found(folder) == found(folder, "test") == "a.json b.json"
    assert beside(folder, "test") == ""


def test_a_file_is_used_whatever_its_name_and_brings_no_others(tmp_path):
    write(tmp_path, "train.json test.json")
    assert found(str(tmp_path / "test.json")) == "test.json"
    assert beside([str(tmp_path / "train.json"), str(tmp_path / "nowhere")], "test") == ""


@pytest.mark.parametrize(
    ("names", "split", "words", "then"),
    [
        ("all.json train.json test.json", "train", "all.json does not say", "train.json"),
        ("train_val.json", "train", "train_val.json does not say", "train_val.json"),
        ("test.json", "train", "no split 'train'", "test.json"),
        ("train.json", "test", "no split 'test'", "train.json"),
    ],
)
def test_a_folder_that_leaves_doubt_is_refused_with_a_source_that_works(
    tmp_path, names, split, words, then
):
    assert found(advised(write(tmp_path, names), words, split), split) == then


def test_linked_folders_are_read_unless_they_lead_back_to_listed_files(tmp_path):
    folder, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    write(folder, "a/one.json")
    write(elsewhere, "two.json")
    (folder / "b").symlink_to(elsewhere)
    (folder / "latest").symlink_to("a")
    (folder / "up").symlink_to("..")
    (elsewhere / "back").symlink_to(folder)
    assert found(str(folder)) == "a/one.json two.json"
    by_old_rules = SplitSources({"train": str(folder)}, {}, False, reads_entire_folders=True)
    assert names_in(by_old_rules.with_files("train")) == "a/one.json"


def test_a_broken_link_to_a_data_file_of_the_split_is_refused(tmp_path):
    folder = write(tmp_path, "train.json")
    for name in ("notes.md", "test.json"):
        (tmp_path / name).symlink_to("missing")
    assert found(folder) == "train.json"
    with pytest.raises(UserError, match=r"test\.json is a link to a missing file"):
        found(folder, "test")


def test_txt_files_beside_records_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"records \(a.json\) and .txt files \(labels.txt\)"):
        found(write(tmp_path, "a.json labels.txt"))


def test_what_is_trained_on_by_request_is_not_scored(tmp_path):
    folder = write(tmp_path, "test.json train.json val.json")
    everything = {"path": folder, "split": "all"}
    assert (found(everything), beside(everything, "test")) == ("test.json train.json val.json", "")
    both = [folder, {"path": folder, "split": "validation"}]
    assert (beside(both, "val"), beside(both, "test")) == ("", "test.json")


def test_test_files_are_read_as_their_training_files_but_all_of_them_once(tmp_path):
    folder = write(tmp_path, "train.json test.json")
    own = {"columns": {"input": "text"}, "instruction": "Sum up:"}
    assert companion_split([Source(folder, weight=2, max_samples=1, **own)], "test") == [
        Source(folder, split="test", files=(tmp_path / "test.json",), is_for_training=False, **own)
    ]


@pytest.fixture
def mirror(tmp_path):
    """Serves owner/data, and gives its folder and the paths that were asked for."""
    client._probed.clear()
    with patch.dict("os.environ"), hub.serve(tmp_path / "hub") as (address, asked):
        hub.use(address, tmp_path / "home")
        yield tmp_path / "hub/owner/data", asked
        patch.stopall()
    client._probed.clear()


def shards(*splits):
    return " ".join(f"data/{split}-00000-of-00001.jsonl" for split in splits)


def subsets(*names, default=None):
    configs = [{"config_name": n, "data_dir": n, "default": n == default} for n in names]
    return {"configs": configs}


TWO_SUBSETS = "main/train.jsonl main/test.jsonl socratic/train.jsonl socratic/test.jsonl"
BY_CARD = [{"split": "train", "path": "a*.jsonl"}, {"split": "test", "path": "b.jsonl"}]


@pytest.mark.parametrize(
    ("names", "card", "keys"),
    [
        ("records.jsonl", None, {}),
        ("train.jsonl dev.jsonl test.jsonl notes.jsonl", None, {}),
        (shards("train", "validation", "test", "train_extra"), None, {}),
        (TWO_SUBSETS, subsets("main", "socratic", default="socratic"), {}),
        (TWO_SUBSETS, subsets("main", "socratic"), {"subset": "main"}),
        (
            "a1.jsonl a2.jsonl b.jsonl train.jsonl",
            {"configs": [{"config_name": "default", "data_files": BY_CARD}]},
            {},
        ),
    ],
)
def test_a_hub_data_set_gives_what_datasets_loads(mirror, tmp_path, names, card, keys):
    folder, asked = mirror
    with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
        loaded = datasets.load_dataset(
            write(folder, names, card), keys.get("subset"), cache_dir=str(tmp_path / "datasets")
        )
    wanted = {split: " ".join(rows["text"]) for split, rows in loaded.items()}
    entry = {"path": ADDRESS} | keys
    assert found(entry) == wanted["train"]
    downloaded = {path.split("/", 6)[-1] for path in asked if path.endswith(".jsonl")}
    assert downloaded == set(wanted["train"].split())
    assert beside(entry, "val") == wanted.get("validation", "")
    assert beside(entry, "test") == wanted.get("test", "")


def test_subsets_are_not_merged(mirror):
    write(mirror[0], TWO_SUBSETS, subsets("main", "socratic"))
    assert found(advised(ADDRESS, "several subsets: main, socratic")) == "main/train.jsonl"
    advised({"path": ADDRESS, "subset": "socratc"}, "Did you mean socratic")


def test_splits_with_names_of_their_own_are_not_merged(mirror):
    write(mirror[0], shards("train_sft", "train_gen", "test_sft", "test_gen"))
    entry = advised(ADDRESS, "Its splits: test_gen, test_sft, train_gen, train_sft")
    assert (found(entry), beside(entry, "test")) == (shards("train_gen"), shards("test_gen"))


def test_a_revision_and_a_path_may_follow_the_name(mirror):
    folder, _ = mirror
    write(folder, TWO_SUBSETS)
    write(folder.with_name("data@v2"), "new[1].jsonl old/a.jsonl")
    assert found(f"{ADDRESS}@v2") == "new[1].jsonl old/a.jsonl"
    assert found(f"{ADDRESS}@v2/old", "test") == "old/a.jsonl"
    assert found(f"{ADDRESS}/main") == found(f"{ADDRESS}/m*/*.jsonl") == "main/train.jsonl"
    assert beside(f"{ADDRESS}/main", "test") == "main/test.jsonl"
    assert found(f"{ADDRESS}/main/test.jsonl") == found(f"{ADDRESS}/main/te*") == "main/test.jsonl"


@pytest.mark.parametrize(
    ("address", "words"),
    [
        (f"{ADDRESS}@v9", "no revision v9. Set what follows the @"),
        (f"{ADDRESS}/notes.bi", "matches no file. Did you mean notes.bin"),
        ("hf://datasets/data", "Write hf://datasets/OWNER/NAME"),
        (ADDRESS, "datasets library cannot load.*owner/data.*Name its files"),
    ],
)
def test_a_wrong_address(mirror, address, words):
    write(mirror[0], "notes.bin")
    with pytest.raises(UserError, match=words):
        found(address)


def test_a_data_set_that_was_fetched_needs_no_network(mirror):
    folder, asked = mirror
    write(folder, TWO_SUBSETS, subsets("main", "socratic"))
    entry = {"path": ADDRESS, "subset": "main"}
    found(entry)
    asked.clear()
    client._probed.clear()
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        assert found(entry) == "main/train.jsonl"
    assert asked == []


def test_a_plain_name_with_a_revision_and_splits_as_datasets_writes_them(mirror, in_tmp_path):
    write(mirror[0], TWO_SUBSETS, subsets("main", "socratic"))
    write(mirror[0].with_name("data@v2"), shards("train", "validation", "test"))
    assert found({"path": "owner/data", "subset": "main"}) == "main/train.jsonl"
    assert found("owner/data@v2") == shards("train")
    joined = {"path": "owner/data", "revision": "v2", "split": "validation+train"}
    assert (found(joined), beside(joined, "val")) == (shards("validation", "train"), "")
    (first,) = parse_sources(joined | {"split": "train[:7]"}, "train", {})
    assert (first.path, first.split, first.max_samples) == (ADDRESS, "train", 7)
    with pytest.raises(UserError, match="only one split's first records"):
        found(joined | {"split": "train[10%:]"})

    mirror[1].clear()
    write(Path("owner/local"), "records.jsonl")
    assert found("owner/local") == "records.jsonl"
    for mistyped in ("owner/data", "ownr/records.jsonl"):
        with pytest.raises(UserError, match="does not exist"):
            found(mistyped)
    assert mirror[1] == []


def test_a_hub_that_was_down_is_asked_again(mirror):
    write(mirror[0], "records.jsonl")
    down = patch.object(client, "repo_info", side_effect=ConnectionError("no route"))
    with down, pytest.raises(UserError, match="does not answer"):
        found(ADDRESS)
    assert found(ADDRESS) == "records.jsonl"
