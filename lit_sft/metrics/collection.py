"""From the setting `model.metrics` to a collection of metrics."""

from collections.abc import Sequence
from typing import Any

from torchmetrics import Metric, MetricCollection

from lit_sft.console import warn_once
from lit_sft.errors import UserError, first_line, require, suggest
from lit_sft.metrics.task import ExactMatch, JsonMatch, JsonValid
from lit_sft.metrics.text import CharacterRouge, CorpusBleu, ReferenceScores, WordRouge
from lit_sft.models.tuning.targets import split_names
from lit_sft.parsing import import_class

# A built-in's name, a class's path, a mapping with `class_path`, or the metric itself
Choice = str | dict[str, Any] | Metric
Choices = Choice | Sequence[Choice] | None

_ALWAYS = (ReferenceScores, WordRouge, CharacterRouge, CorpusBleu)
ON_REQUEST = {kind.names[0]: kind for kind in (ExactMatch, JsonValid, JsonMatch)}
NAMES = tuple(name for kind in _ALWAYS for name in kind.names)  # of the scores that every run has


def make_metrics(
    choices: Choices = None, usual: Sequence[type[Metric]] = _ALWAYS
) -> MetricCollection:
    """The usual metrics, and the chosen ones after them."""
    metrics: dict[str, Metric] = {kind.__name__: kind() for kind in usual}
    for choice in as_list(choices):
        name, metric = _make(choice)
        require(
            name not in metrics,
            f"model.metrics would give {name} twice. Remove one, or give it another `name`.",
        )
        metrics[name] = metric
    collection = MetricCollection({}, compute_groups=False)
    for name, metric in metrics.items():  # one at a time, or torchmetrics would sort them
        try:
            collection.add_metrics({name: metric})
        except KeyError as error:
            raise UserError(f"A metric cannot be called {name!r}. Give another `name`.") from error
    return collection


def is_ours(metric: Metric) -> bool:
    return type(metric) in (*_ALWAYS, *ON_REQUEST.values())


def names_of(metric: Any) -> tuple[str, ...]:
    """Of the scores of one of our metrics. A user's show only when it runs."""
    return metric.names


def name_of(choice: dict[str, Any]) -> str:
    return str(choice.get("name") or choice["class_path"].rpartition(".")[2])


def without_objects(choices: Choices) -> Choices:
    """What a run's config can hold of them."""
    objects = [choice for choice in as_list(choices) if isinstance(choice, Metric)]
    for metric in objects:
        warn_once(
            f"The run cannot remember {type(metric).__name__}, as it is given as an object. Later "
            "commands go without it. Give it as MODULE.CLASS to keep it."
        )
    return [c for c in as_list(choices) if not isinstance(c, Metric)] if objects else choices


def as_list(choices: Choices) -> list[Choice]:
    if isinstance(choices, str | dict | Metric):
        choices = [choices]
    each: list[Choice] = []
    for choice in choices or []:
        each += split_names(choice) if isinstance(choice, str) else [choice]
    return each


def _make(choice: Choice) -> tuple[str, Metric]:
    if isinstance(choice, Metric):
        return type(choice).__name__, choice
    if isinstance(choice, str) and choice in ON_REQUEST:
        return choice, ON_REQUEST[choice]()
    if isinstance(choice, str):
        require(choice not in NAMES, f"{choice} is always scored. Remove it from model.metrics.")
        require(
            "." in choice,
            f"model.metrics has {choice!r}, which is no metric.{suggest(choice, ON_REQUEST)} Use "
            f"{', '.join(ON_REQUEST)}, or a torchmetrics class as MODULE.CLASS.",
        )
        choice = {"class_path": choice}
    require(
        isinstance(choice, dict)
        and isinstance(choice.get("class_path"), str)
        and set(choice) <= {"class_path", "init_args", "name"},
        f"model.metrics has {choice!r}. Give a name, a Metric, or a mapping with class_path and "
        "any of init_args and name.",
    )
    kind = import_class(
        choice["class_path"],
        Metric,  # type: ignore[type-abstract]
        "metric",
        "Put its module in the working folder or on PYTHONPATH. To do without it, set the "
        "metrics to [].",
    )
    try:
        metric = kind(**choice.get("init_args") or {})
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(
            f"The metric {kind.__name__} cannot be made: {first_line(error)}\nGive it its "
            f"arguments as {{class_path: {choice['class_path']}, init_args: {{...}}}}."
        ) from error
    return name_of(choice), metric
