"""Finding the files of each split, in a file, a folder or a data set on the hub."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from lit_sft.console import log
from lit_sft.data.formats import folders
from lit_sft.data.formats.folders import AMBIGUOUS, UNNAMED
from lit_sft.data.hub_data_set import HubDataSet, is_on_a_hub
from lit_sft.data.sources import GENERAL, Source, Sources, parse_sources
from lit_sft.errors import UserError, list_some, require, suggest

_DEMO = "demo://"
_ALL = "all"  # a source's `split` that selects all of its files
# The names that each split of a config may have in a folder or a hub data set
_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test",),
    "predict": ("test",),
    GENERAL: ("test", "validation", "train"),
}


@dataclass(frozen=True)
class SplitSources:
    """The sources of each split: those that the user names, or else the training data's own."""

    given: dict[str, Sources | None]  # by split
    defaults: dict[str, Any]  # values for the keys that a source omits
    wants_hold_out: bool  # whether `data.val_size` is set, which overrides a folder's val files
    reads_entire_folders: bool  # whether to ignore a folder's splits, as `rules_version` 1 does

    def named(self, split: str) -> list[Source]:
        """The split's sources without their files, so this needs no network."""
        given = self.given.get(split)
        if given is None and split == "test":
            given = self._default_test_file()
        # The task's columns and instruction do not apply to general records.
        sources = parse_sources(given or [], split, {} if split == GENERAL else self.defaults)
        if not self.reads_entire_folders:
            return sources
        return [
            s if s.split or "://" in s.path else replace(s, split=_ALL, follows_links=False)
            for s in sources
        ]

    def with_files(self, split: str) -> list[Source]:
        """Empty if the user names no such split, and the training data's folders have none."""
        if self.given.get(split) is not None or self.named(split):
            return with_files(self.named(split), split)
        uses_train_folders = split == "test" or (split == "val" and not self.wants_hold_out)
        return companion_split(self.named("train"), split) if uses_train_folders else []

    def for_stage(self, stage: str) -> dict[str, list[Source]]:
        """The sources that a stage reads, by split. Without `val`, hold it out from `train`."""
        if stage in ("test", "predict"):
            sources = self.with_files(stage)
            require(sources, f"There is no data to {stage} on. Pass --data.{stage} FILE.")
            general = self.with_files(GENERAL) if stage == "test" else []
            return {stage: sources, GENERAL: general} if general else {stage: sources}
        val = self.with_files("val")
        if val and stage == "validate":
            return {"val": val}
        train = self.with_files("train")
        require(train, "There is no data to train on. Pass --data.train FILE.")
        return {"train": train, "val": val} if val else {"train": train}

    def may_have_test(self) -> bool:
        """Downloads nothing, so it assumes that a hub data set has a test split."""
        is_on_hub = any(is_on_a_hub(source.path) for source in self.named("train"))
        return is_on_hub or bool(self.named("test") or self.with_files("test"))

    def _default_test_file(self) -> str | None:
        """The test file that goes with the training file of the demo or of `lit_sft prepare`."""
        train = [source.path for source in self.named("train")] or [""]
        if train == ["demo://train"]:
            return "demo://test"
        path = Path(train[0]).expanduser()
        if len(train) > 1 or not path.match("data/train.json"):
            return None
        test = path.with_name("test.json")
        return str(test) if test.exists() else None


@dataclass(frozen=True)
class _Listing:
    """The files that a source offers."""

    splits: dict[str, list[str]]  # file names, by the source's own name for their split
    fetch: Callable[[list[str]], list[Path]]  # file names to local paths, downloading if need be


def with_files(sources: list[Source], split: str) -> list[Source]:
    """The sources of `data.<split>`, each with its files."""
    require(sources, f"data.{split} is empty. Give it a file.")
    found = []
    for source in sources:
        listing = _listing(source, split)
        names = _files_of_split(listing, source, split)
        if others := sorted(set().union(*listing.splits.values()) - set(names)):
            chosen = f"{split}: {len(names):,} file(s) of {source.path}"
            _log_once(f"{chosen}. Of other splits: {list_some(others, 3)}")
        found.append(replace(source, files=tuple(listing.fetch(names))))
    return found


def find_files(path: str, split: str) -> list[Path]:
    return list(with_files([Source(path)], split)[0].files)


def companion_split(train_sources: list[Source], split: str) -> list[Source]:
    """The `val` or `test` files of the folders and hub data sets that are trained on, if any.

    Each returned source keeps the columns and the instruction of its training source.
    """
    listed = [
        (source, _listing(source, "train"))
        for source in train_sources
        if is_on_a_hub(source.path) or _local_path(source.path).is_dir()
    ]
    # Two sources may be splits of one data set. No file may be both trained on and scored.
    taken = {
        (source.path, name)
        for source, listing in listed
        for name in _files_of_split(listing, source, "train")
    }
    found = []
    for source, listing in listed:
        trained = source.split or "train"
        if "train" not in trained:
            continue
        # The companion of train_sft is test_sft.
        candidates = [trained.replace("train", name) for name in _SPLIT_NAMES[split]]
        match = next((n for n in (*candidates, *_SPLIT_NAMES[split]) if n in listing.splits), "")
        names = [n for n in listing.splits.get(match, []) if (source.path, n) not in taken]
        if names:
            taken.update((source.path, name) for name in names)
            scored = replace(source, weight=None, max_samples=None, is_for_training=False)
            found.append(replace(scored, split=match, files=tuple(listing.fetch(names))))
    return found


def _local_path(path: str) -> Path:
    if path.startswith(_DEMO):
        return Path(__file__).parents[1] / "demo" / f"{path.removeprefix(_DEMO)}.jsonl"
    return Path(path).expanduser()


def _listing(source: Source, split: str) -> _Listing:
    data_set = HubDataSet(source.path, source.revision) if is_on_a_hub(source.path) else None
    if data_set and not data_set.path:
        return _Listing(data_set.splits(source.subset), data_set.fetch)
    require(
        not source.subset,
        f"data.{split}: {source.path} has a subset, but only a hub data set's name can. Remove it.",
    )
    if data_set:
        return _hub_path_listing(data_set)
    require(not source.revision, f"data.{split}: {source.path} is local. Remove its revision.")
    path = _local_path(source.path)
    if path.is_dir():
        return _folder_listing(path, source)
    if not path.exists():
        nearby = suggest(str(path), map(str, path.parent.glob("*")))
        raise UserError(
            f"data.{split}: {source.path} does not exist.{nearby}\n"
            f"  Use your own records:      --data.{split} FILE\n"
            f"  Or a data set on the hub:  --data.{split} OWNER/NAME\n"
            "  Build the reference data:  lit_sft prepare\n"
            "  Or try the demo:           lit_sft fit --config demo   (or scripts/demo.sh)"
        )
    require(
        path.is_file(), f"data.{split}: {source.path} is a pipe or a device. Save it to a file."
    )
    return _Listing({UNNAMED: [path.name]}, lambda _: [path])


def _folder_listing(folder: Path, source: Source) -> _Listing:
    def fetch(names: list[str]) -> list[Path]:
        files = [folder / name for name in names]
        for file in files:
            require(file.exists(), f"{file} is a link to a missing file. Correct or remove it.")
        return files

    if source.follows_links:
        paths = _files_under(folder)
    else:
        paths = filter(Path.is_file, folder.rglob("*"))
    names = (str(path.relative_to(folder)) for path in paths)
    return _Listing(folders.by_split(folders.data_files(names, source.path)), fetch)


def _files_under(folder: Path, walked: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files under a folder, with those of linked folders, which `rglob` leaves out.

    A link to a folder that contains or lies in a `walked` one is skipped, as it would repeat files.
    A broken link is listed, so that it is refused if it names a data file of the split.
    """
    walked = (*walked, folder.resolve())
    for path in folder.rglob("*"):
        if path.is_file() or not path.exists():
            yield path
        elif path.is_symlink() and path.is_dir():
            target = path.resolve()
            if not any(target.is_relative_to(f) or f.is_relative_to(target) for f in walked):
                yield from _files_under(path, walked)


def _hub_path_listing(data_set: HubDataSet) -> _Listing:
    """The files of a hub address that continues with a file, a folder or a glob."""
    path = data_set.path
    if path in data_set.names:
        return _Listing({UNNAMED: [path]}, data_set.fetch)
    if inside := [n.removeprefix(f"{path}/") for n in data_set.names if n.startswith(f"{path}/")]:
        splits = folders.by_split(folders.data_files(inside, data_set.address))
        return _Listing(splits, lambda names: data_set.fetch([f"{path}/{n}" for n in names]))
    matches = [n for n in data_set.names if fnmatchcase(n, path) or fnmatchcase(n, f"{path}/*")]
    require(
        matches,
        f"{data_set.address} matches no file.{suggest(path, data_set.names)} Correct its path.",
    )
    names = folders.data_files(matches, data_set.address)
    splits = folders.by_split(names)
    # If the glob matches only one split, the user has already chosen the files.
    return _Listing(splits if len(splits) > 1 else {UNNAMED: names}, data_set.fetch)


def _files_of_split(listing: _Listing, source: Source, split: str) -> list[str]:
    splits = listing.splits
    if source.split == _ALL:
        return _sorted_union(*splits.values())
    if source.split and "+" in source.split:  # as `datasets` joins splits
        parts = (replace(source, split=part.strip()) for part in source.split.split("+"))
        return [name for part in parts for name in _files_of_split(listing, part, split)]
    if not source.split:
        if splits.keys() == {UNNAMED}:
            return splits[UNNAMED]
        _check_no_ambiguous_files(splits, source, split)
        if split == "train" and UNNAMED in splits:
            return _sorted_union(splits.get("train", []), splits[UNNAMED])
    candidates = (source.split,) if source.split else _SPLIT_NAMES[split]
    if match := next((name for name in candidates if name in splits), None):
        return splits[match]
    named = [name for name in splits if name not in (UNNAMED, AMBIGUOUS)]
    example = next((name for name in named if candidates[0] in name), named[0] if named else _ALL)
    raise UserError(
        f"data.{split}: {source.path} has no split {candidates[0]!r}. Its splits: "
        f"{', '.join(named) or 'none'}. Choose one of them, or all, as in "
        f"{_source_option(source, split, example)}."
    )


def _check_no_ambiguous_files(splits: dict[str, list[str]], source: Source, split: str) -> None:
    """Beside train.json and test.json, a file such as all.json may hold the test records too."""
    ambiguous = splits.get(AMBIGUOUS, [])
    if split == "train" and "train" in splits and splits.keys() & {"validation", "test"}:
        ambiguous = ambiguous + splits.get(UNNAMED, [])
    if not ambiguous:
        return
    match = next((name for name in _SPLIT_NAMES[split] if name in splits), _ALL)
    raise UserError(
        f"data.{split}: the files of {source.path} are assigned to splits by name, but the name of "
        f"{list_some(ambiguous, 5)} does not say which split is meant. Put train, val or test in "
        f"that name, move the file out, or pass {_source_option(source, split, match)}."
    )


def _sorted_union(*groups: list[str]) -> list[str]:
    return sorted(set().union(*groups), key=Path)


def _source_option(source: Source, split: str, source_split: str) -> str:
    keys = {"path": source.path, "subset": source.subset, "split": source_split}
    keys["revision"] = source.revision
    entry = json.dumps({key: value for key, value in keys.items() if value}, ensure_ascii=False)
    return f"--data.{split} '{entry}'"


@cache
def _log_once(message: str) -> None:
    """Every stage looks for its files again, and would repeat the message."""
    log.info(message)
