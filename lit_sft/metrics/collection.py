"""Building the collection of metrics from the setting `model.metrics`."""

from collections.abc import Sequence
from typing import Any

from torchmetrics import Metric, MetricCollection

from lit_sft.console import warn_once
from lit_sft.errors import UserError, first_line, require, suggest
from lit_sft.metrics.classification import CLASSIFICATION, Classification
from lit_sft.metrics.task import ExactMatch, JsonMatch, JsonValid
from lit_sft.metrics.text import CharacterRouge, CorpusBleu, ReferenceScores, WordRouge
from lit_sft.models.tuning.targets import split_names
from lit_sft.parsing import import_class

# A built-in metric's name, a class path, a mapping with `class_path`, or the metric itself
MetricSpec = str | dict[str, Any] | Metric
MetricSpecs = MetricSpec | Sequence[MetricSpec] | None

_ALWAYS = (ReferenceScores, WordRouge, CharacterRouge, CorpusBleu)
ON_REQUEST: dict[str, Any] = {kind.names[0]: kind for kind in (ExactMatch, JsonValid, JsonMatch)}
ON_REQUEST[CLASSIFICATION] = Classification
NAMES = tuple(name for kind in _ALWAYS for name in kind.names)  # the scores that every run has
PERCENTAGES = (*NAMES, *(name for kind in ON_REQUEST.values() for name in kind.names))
_MAIN = ("rouge-l", "word-rouge-l")


def is_minor(name: str) -> bool:
    """Whether this is one of a named source's other ROUGE and BLEU scores. Files have those, but
    a table with a row for each would be too long to read."""
    source, _, score = name.rpartition("/")
    return bool(source) and score in NAMES and score not in _MAIN


def make_metrics(
    specs: MetricSpecs = None, usual: Sequence[type[Metric]] = _ALWAYS
) -> MetricCollection:
    """The `usual` metrics, followed by those that the user has asked for."""
    collection = MetricCollection({}, compute_groups=False)
    for spec in [*(kind() for kind in usual), *as_list(specs)]:
        name, metric = _make(spec)
        require(
            name not in collection,
            f"model.metrics would give {name} twice. Remove one, or give it another `name`.",
        )
        try:
            collection.add_metrics({name: metric})  # one at a time, or torchmetrics would sort them
        except KeyError as error:
            raise UserError(f"A metric cannot be called {name!r}. Give another `name`.") from error
    return collection


def is_built_in(metric: Metric) -> bool:
    return type(metric) in (*_ALWAYS, *ON_REQUEST.values())


def name_of(spec: dict[str, Any]) -> str:
    return str(spec.get("name") or spec["class_path"].rpartition(".")[2])


def without_objects(specs: MetricSpecs) -> MetricSpecs:
    """Drop the metrics that are given as objects, which a run's config cannot store."""
    objects = [spec for spec in as_list(specs) if isinstance(spec, Metric)]
    for metric in objects:
        warn_once(
            f"The run cannot store {type(metric).__name__}, as it is given as an object, so later "
            "commands will not score it. Give it as MODULE.CLASS to keep it."
        )
    return [s for s in as_list(specs) if not isinstance(s, Metric)] if objects else specs


def as_list(specs: MetricSpecs) -> list[MetricSpec]:
    if isinstance(specs, str | dict | Metric):
        specs = [specs]
    each: list[MetricSpec] = []
    for spec in specs or []:
        each += split_names(spec) if isinstance(spec, str) else [spec]
    return each


def _make(spec: MetricSpec) -> tuple[str, Metric]:
    if isinstance(spec, Metric):
        return type(spec).__name__, spec
    if isinstance(spec, str):
        if spec in ON_REQUEST:
            return spec, ON_REQUEST[spec]()
        require(spec not in NAMES, f"{spec} is always scored. Remove it from model.metrics.")
        require(
            spec not in Classification.names,
            f"model.metrics has {spec}. Write {CLASSIFICATION}, which gives that score.",
        )
        require(
            "." in spec,
            f"model.metrics has {spec!r}, which is not a metric.{suggest(spec, ON_REQUEST)} Use "
            f"{', '.join(ON_REQUEST)}, or a torchmetrics class as MODULE.CLASS.",
        )
        spec = {"class_path": spec}
    require(
        isinstance(spec, dict)
        and isinstance(spec.get("class_path"), str)
        and set(spec) <= {"class_path", "init_args", "name"},
        f"model.metrics has {spec!r}. Give a name, a Metric, or a mapping with class_path and "
        "any of init_args and name.",
    )
    kind = import_class(
        spec["class_path"],
        Metric,  # type: ignore[type-abstract]
        "metric",
        "Put its module in the working folder or on PYTHONPATH. To do without it, set the "
        "metrics to [].",
    )
    try:
        metric = kind(**spec.get("init_args") or {})
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(
            f"The metric {kind.__name__} cannot be created: {first_line(error)}\nGive it its "
            f"arguments as {{class_path: {spec['class_path']}, init_args: {{...}}}}."
        ) from error
    return name_of(spec), metric
