"""Translating the data sets that a run names, with their dataset_info.json, into our sources."""

import json
from pathlib import Path
from typing import Any

from lit_sft.cli.llama_factory.options import Options, flag, names
from lit_sft.data.records.dialogues import TAGS
from lit_sft.data.records.record import NOT_TEXT
from lit_sft.errors import UserError, require

_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_COLUMNS |= {name: name for name in ("history", "system", "messages", "tools")}
_PAIR = {"chosen": "chosen", "rejected": "rejected"}
_OF_STAGE = {"dpo": _PAIR, "kto": _PAIR | {"kto_tag": "label"}}
_HUBS = {"hf_hub_url": "hf", "ms_hub_url": "modelscope"}
_MEDIA = {"images", "videos", "audios"}
_IGNORED_KEYS = {"formatting", "file_sha1", "ms_hub_url", "om_hub_url"}

Source = dict[str, Any]


class DataSets:
    def __init__(self, options: Options, stage: str) -> None:
        self.stage = stage
        self.options = options
        self.folder = options.find(options.take("dataset_dir", default="data"))
        listing = self.folder / "dataset_info.json"
        listing = listing if listing.exists() else options.folder / listing.name
        try:
            self.info = json.loads(listing.read_bytes()) if listing.exists() else {}
        except ValueError as error:
            raise UserError(f"{listing} is not valid JSON: {error}. Fix the file.") from error
        require(isinstance(self.info, dict), f"{listing} does not hold a JSON object. Fix it.")

    def config(self) -> dict[str, Any]:
        """Return the splits, and the keys of `data` that are the same for all of their sources."""
        left, take = self.options.left, self.options.take
        is_training = flag(left.get("do_train", "do_predict" not in left))
        limit = take("max_samples", int)  # LLaMA-Factory's limit is per data set
        splits = {}
        for option, split in (("dataset", "train"), ("eval_dataset", "val")):
            split = split if is_training else "test"
            if sources := [self._source(name, limit, split) for name in take(option, names, [])]:
                splits[split] = sources
        if "train" in splits:
            self._mix(splits["train"])

        all_sources = [source for sources in splits.values() for source in sources]
        shared = {"columns": _take_if_shared(all_sources, "columns")}
        if len(all_sources) == len(splits):  # lit_sft's limit is per split
            shared["max_samples"] = _take_if_shared(all_sources, "max_samples")
        return {split: _shortest(sources) for split, sources in splits.items()} | shared

    def _source(self, name: str, limit: int | None, split: str) -> Source:
        entry, notes = dict(self.info.get(name, {})), self.options.notes
        columns = {key: value for key, value in (entry.pop("columns", None) or {}).items() if value}
        tags = {key: value for key, value in (entry.pop("tags", None) or {}).items() if value}
        is_ranked = entry.pop("ranking", False)
        require(
            self.stage in ("dpo", "kto") or not is_ranked,
            f"The data set {name} is preference data. Leave it out, or set stage to dpo.",
        )
        require(not _MEDIA & columns.keys(), f"The data set {name}: {NOT_TEXT}. Leave it out.")
        hub_key = next((key for key in _HUBS if entry.get(key)), None)
        if hub_key:
            address = f"{_HUBS[hub_key]}://datasets/{entry.pop(hub_key)}"
            path = "/".join(filter(None, [address, entry.pop("folder", None)]))
            # Unless the entry names a split, LLaMA-Factory uses `train` for every purpose.
            hub_split = entry.pop("split", None) or "train"
            part = {"subset": entry.pop("subset", None), "split": hub_split != split and hub_split}
        else:
            if "file_name" not in entry:
                notes.append(f"No dataset_info.json gives a file for {name}. Check the guess.")
            path = str(self.folder / entry.pop("file_name", f"{name}.json"))
            part = {"split": Path(path).is_dir() and "all"}  # LLaMA-Factory reads all the files
        if count := entry.pop("num_samples", None):
            limit = min(count, limit or count)
            notes.append(
                f"num_samples of {name} here takes its first {count} records, and not a random "
                "draw. To repeat records, give the source a weight."
            )
        known = _COLUMNS | _OF_STAGE.get(self.stage, {})
        ours = {known[k]: v for k, v in columns.items() if known.get(k, v) != v}
        if self.stage == "pt":  # it learns the prompt column as raw text
            ours = {"text": columns.get("prompt", "instruction")} if name in self.info else {}
            if "query" in columns or ours.get("text") == "instruction":
                notes.append(
                    f"Of {name}, only the column {ours['text']!r} is learned, and not "
                    f"{columns.get('query', 'input')!r} after it. If it has both, join them."
                )
        ours |= {tag: value for tag, value in tags.items() if tag in TAGS}
        lost = {*entry, *(columns.keys() - known.keys()), *(tags.keys() - TAGS)} - _IGNORED_KEYS
        if lost:
            notes.append(f"Not carried over from the data set {name}: {', '.join(sorted(lost))}.")
        source = {"path": path, **part, "max_samples": limit, "columns": ours}
        return {key: value for key, value in source.items() if value}

    def _mix(self, sources: list[Source]) -> None:
        strategy = self.options.take("mix_strategy", default="concat")
        if strategy == "concat" or len(sources) == 1:
            return
        require(strategy.startswith("interleave"), f"mix_strategy is {strategy}. Correct it.")
        weights = self.options.take("interleave_probs", _numbers, [1] * len(sources))
        require(
            len(weights) == len(sources) and min(weights) > 0,
            f"interleave_probs is {weights}. Give a number above 0 for each of the "
            f"{len(sources)} data sets.",
        )
        for source, weight in zip(sources, weights, strict=True):
            source["weight"] = weight
        self.options.notes.append(
            f"The data sets keep the shares that {strategy} gave them. But an epoch here has as "
            "many records as they have together, so the number of steps may differ."
        )


def _numbers(value: Any) -> list[float]:
    return list(map(float, names(value)))


def _take_if_shared(sources: list[Source], key: str) -> Any:
    values = [source.get(key) for source in sources]
    if not values or any(value != values[0] for value in values):
        return None
    for source in sources:
        source.pop(key, None)
    return values[0]


def _shortest(sources: list[Source]) -> Any:
    entries = [source if len(source) > 1 else source["path"] for source in sources]
    return entries[0] if len(entries) == 1 else entries
