"""The reward for one answer: a weighted sum of built-in scores and of a user's functions."""

import copy
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics.functional.text import sacre_bleu_score

from lit_sft.errors import UserError, first_line, require, suggest
from lit_sft.metrics.classification import ACCURACY, CLASSIFICATION, MACRO_F1
from lit_sft.metrics.names import REWARD, reward_part
from lit_sft.metrics.task import ExactMatch, JsonMatch, JsonValid
from lit_sft.metrics.text import CharacterRouge, CorpusBleu, ReferenceScores, WordRouge
from lit_sft.parsing import import_name

RewardFunction = Callable[[str, dict[str, Any]], Any]  # of a prediction and its record's fields

_KEY = "model.objective.reward"
_METRICS = (ReferenceScores, WordRouge, CharacterRouge, ExactMatch, JsonValid, JsonMatch)
_METRIC_OF = {name: kind for kind in _METRICS for name in kind.names}
_SCORES = (*_METRIC_OF, *CorpusBleu.names, ACCURACY)
_FORMS = (
    "Give a score such as rouge-l or exact-match, a function as MODULE.FUNCTION, or a list such as "
    "[rouge-l, {name: my.check, weight: 0.5}]."
)


class RewardFailed(UserError):
    """A reward has raised, or has returned no finite number. The weights are unharmed."""


@dataclass
class _Part:
    name: str  # as a config has it
    weight: float
    given: RewardFunction | None = None  # if a program has passed the function itself

    @cached_property
    def score(self) -> Callable[[str, str, dict[str, Any]], Any]:
        """Takes a prediction, its reference and its record's fields."""
        name = ExactMatch.names[0] if self.name == ACCURACY else self.name
        if name in _METRIC_OF:
            metric = _METRIC_OF[name]()
            index = metric.names.index(name)
            return lambda prediction, reference, _: metric.of_record(prediction, reference)[index]
        if name in CorpusBleu.names:
            return lambda text, reference, _: sacre_bleu_score([text], [[reference]], tokenize="zh")
        function = self.given or _import(name)
        # A function that changed its record would give the next answer another reward.
        return lambda prediction, _, fields: function(prediction, copy.deepcopy(fields))


class Reward:
    """What `model.objective.reward` describes, as a function of one answer.

    A built-in score counts from 0 to 1 here. A function is imported only when it is needed, so
    that a run can be used where that function is missing.
    """

    def __init__(self, given: Any) -> None:
        require(given, f"GRPO needs a reward. Set {_KEY}. {_FORMS}")
        self._parts = list(_parse(given))
        self._labels = [reward_part(part.name.rpartition(".")[2]) for part in self._parts]
        require(
            len(set(self._labels)) == len(self._labels),
            f"{_KEY} has two parts of the same name. Remove or rename one.",
        )
        require(any(part.weight for part in self._parts), f"All weights in {_KEY} are 0. Set one.")

    @property
    def names(self) -> list[str]:
        """The names of the values that a call returns. A lone part would only repeat the total."""
        return [REWARD, *self._labels] if self._labels[1:] else [REWARD]

    @property
    def needs_references(self) -> bool:
        return any(p.name in _SCORES and p.name not in JsonValid.names for p in self._parts)

    def as_config(self) -> str | list[dict[str, Any]]:
        first, *others = self._parts
        if not others and first.weight == 1:
            return first.name
        return [{"name": part.name, "weight": part.weight} for part in self._parts]

    def load(self) -> None:
        """Import the functions now, so that a wrong name shows before any work is done."""
        for part in self._parts:
            _ = part.score

    def __call__(self, prediction: str, reference: str, fields: dict[str, Any]) -> dict[str, float]:
        """The total, and each part before its weight."""
        values = [_checked(part, prediction, reference, fields) for part in self._parts]
        total = math.fsum(p.weight * value for p, value in zip(self._parts, values, strict=True))
        return dict(zip(self.names, [total, *values], strict=False))


def _checked(part: _Part, *arguments: Any) -> float:
    try:
        value = part.score(*arguments)
    except (Exception, SystemExit) as error:  # code that a reward runs may call sys.exit
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = frame.filename == __file__  # the call itself has failed
        where = "" if is_ours else f" in {Path(frame.filename).name}, line {frame.lineno}"
        raise RewardFailed(
            f"The reward {part.name} has raised {type(error).__name__}{where}: {first_line(error)}"
        ) from error
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise RewardFailed(
            f"The reward {part.name} has returned {value!r:.80}, and not a finite number."
        )
    return float(value)


def _parse(given: Any) -> Iterator[_Part]:
    for item in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(item, Mapping):
            yield _part(item, 1.0)
        elif "name" in item:
            require(set(item) <= {"name", "weight"}, f"{_KEY} has {item!r}. {_FORMS}")
            yield _part(item["name"], item.get("weight", 1.0))
        else:
            yield from (_part(name, weight) for name, weight in item.items())


def _part(name: Any, weight: Any) -> _Part:
    require(
        isinstance(weight, Real) and math.isfinite(weight),
        f"{_KEY} gives {name} the weight {weight!r}. Make that a number.",
    )
    if callable(name):
        own_name = getattr(name, "__qualname__", type(name).__qualname__)
        return _Part(f"{name.__module__}.{own_name}", float(weight), name)
    require(isinstance(name, str), f"{_KEY} has {name!r}. {_FORMS}")
    require(
        name not in (MACRO_F1, CLASSIFICATION),
        f"{_KEY} has {name}, which cannot score a single answer. Use {ACCURACY}.",
    )
    require(
        name in _SCORES or "." in name,
        f"{_KEY} has {name!r}, which is not a score.{suggest(name, _SCORES)} {_FORMS}",
    )
    return _Part(name, float(weight))


def _import(name: str) -> RewardFunction:
    fix = (
        "Name it as MODULE.FUNCTION, with the module in the working folder or on PYTHONPATH. To "
        "generate answers without it, use `lit_sft predict`."
    )
    function = import_name(name, "reward", fix)
    require(
        callable(function) and not isinstance(function, type),
        f"The reward {name} is not a function. Name one that takes (prediction, record).",
    )
    return function
