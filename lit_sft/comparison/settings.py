"""The settings in which results differ."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

from lit_sft.comparison.result import Result
from lit_sft.metrics.collection import as_list, name_of
from lit_sft.parsing import plain
from lit_sft.storage.results import REWARD_USED, SPEC, ResultsFolder
from lit_sft.storage.run.config_file import as_typed, flatten

Settings = dict[str, Any]

# A `test` can override these settings, so they are taken from its results and not from the config.
_FROM_RESULTS = ("model.generation.", "model.metrics", "data.test", "data.predict")
# Results of release 0.2 lack these settings, which then count as None.
_ADDED_IN_0_3 = ("model.generation.json_schema", "model.generation.choices")
_DIGEST = 8  # the characters that are shown of a digest


def differing(results: Sequence[Result]) -> list[Settings]:
    """For each result, the differing settings that apply to it. An untuned model has fewer."""
    trained = _with_defaults([_of_training(result) for result in results])
    each = [own | _of_evaluation(result) for result, own in zip(results, trained, strict=True)]
    keys = []
    for key in dict.fromkeys(key for settings in each for key in settings):
        first, *others = (settings[key] for settings in each if key in settings)
        if any(value != first for value in others):
            keys.append(key)
    return [{key: settings[key] for key in keys if key in settings} for settings in each]


def _of_training(result: Result) -> Settings:
    if result.training_run is None:
        return {}
    settings = flatten(result.training_run.config())
    return {key: value for key, value in settings.items() if not key.startswith(_FROM_RESULTS)}


def _of_evaluation(result: Result) -> Settings:
    stored = result.stored
    settings = flatten({"model": {"generation": stored.get("generation", {})}})
    if settings:
        settings = dict.fromkeys(_ADDED_IN_0_3) | settings
    settings |= _of_metrics(stored.get("metrics"))
    if "objective" in stored:
        settings["model.objective"] = stored["objective"]
    if REWARD_USED in stored:
        settings["reward"] = stored[REWARD_USED]
    if "adapter" in stored or result.provenance:
        settings["weights"] = _weights(result)
    if not result.provenance:
        return settings
    if stored["generation"]["do_sample"]:
        spec = ResultsFolder(result.location.path).read(SPEC) or {}
        settings["seed of sampling"] = spec.get("seed")
    base, adapter, data = (result.provenance[part] for part in ("base", "adapter", "data"))
    settings |= {
        "model.name_or_path": base["source"],
        "model.quantization": base["quantization"],
        "dtype": base["dtype"],
        "scored on": ", ".join(file["source"] for file in data["files"]),
        # The two digests reveal what no setting shows, such as an edited file.
        "digest of the scored tokens": data["tokens"][:_DIGEST],
    }
    if adapter and adapter["train_tokens"]:
        settings["digest of the trained tokens"] = adapter["train_tokens"][:_DIGEST]
    return settings


def _of_metrics(specs: Any) -> Settings:
    """Metrics of the same name share a row of scores, so show how their arguments differ."""
    defined = [spec for spec in as_list(specs) if isinstance(spec, dict)]
    return {f"metric {name_of(spec)}": as_typed(spec) for spec in defined}


def _weights(result: Result) -> str:
    if result.training_run is None:
        return result.stored.get("adapter") or "untuned"
    return "tuned" if result.step is None else f"step {result.step}"


def _with_defaults(each: list[Settings]) -> list[Settings]:
    """A config leaves out the Trainer's defaults, and lacks keys that later releases added."""
    keys = dict.fromkeys(key for settings in each for key in settings)
    return [
        {key: own[key] if key in own else _defaults().get(key) for key in keys} if own else {}
        for own in each
    ]


@cache
def _defaults() -> Settings:
    # Imported late: Lightning takes seconds, and most configs that are compared have the same keys.
    import lightning

    from lit_sft import RunCheckpoint, SFTDataModule, SFTModule, Trainer

    def of(kind: type) -> Settings:
        parameters = inspect.signature(kind).parameters.values()
        return {p.name: plain(p.default) for p in parameters if p.default is not p.empty}

    sections = {"model": of(SFTModule), "data": of(SFTDataModule), "checkpoint": of(RunCheckpoint)}
    return flatten(sections | {"trainer": of(lightning.Trainer) | of(Trainer)})
