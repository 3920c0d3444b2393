"""One column of a comparison: a job's scores, and its predictions by record."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchmetrics import Metric

from lit_sft.comparison.paths import Place
from lit_sft.console import log
from lit_sft.data.formats import jsonstream
from lit_sft.metrics.collection import make_metrics
from lit_sft.metrics.scoring import ALSO_IN_TRAIN, COUNTS_AND_TIMES, CUT_OFF, Pair, Scores, Scoring
from lit_sft.metrics.text import CharacterRouge, ReferenceScores, WordRouge
from lit_sft.parsing import read_json
from lit_sft.storage.results import (
    PREDICTIONS,
    PREFIX,
    RESULTS,
    Line,
    ResultsFolder,
    added_scores,
    read_lines,
    reference_of,
    warn_if_changed,
)
from lit_sft.storage.run.folder import Run

RecordKey = tuple[str, int]  # its fields as JSON, and how many such records came before it
_GENERATED = [
    prefix + name for prefix in ("", "record_") for name in ("predict", "reasoning", CUT_OFF)
]


@dataclass
class Answer:
    fields: Line  # the record's, with `label`
    text: str
    reasoning: str
    scores: Scores  # with `tokens`; empty if the record has no reference

    @property
    def pair(self) -> Pair:
        return self.text, reference_of(self.fields)


@dataclass
class Result:
    name: str
    place: Place
    stored: dict[str, Any] = field(default_factory=dict)  # its predict_results.json
    scores: Scores = field(default_factory=dict)
    answers: dict[RecordKey, Answer] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str, place: Place) -> "Result":
        if place.predictions is None:
            log.warning(f"{place.path} has no predictions. `lit_sft test --run` it for its scores.")
            return cls(name, place)
        stored = _read_stored(place.predictions)
        answers = _read_answers(place.predictions, stored.get("scores_field"))
        scores = _scores_in(stored)
        if "scores_field" not in stored:  # release 0.1 or another tool has written it
            kinds = [ReferenceScores, WordRouge, CharacterRouge]
            scores = _score_anew(list(answers.values()), kinds) | scores
        elif WordRouge.names[0] not in scores:  # they are older than that score
            scores |= _score_anew([a for a in answers.values() if a.scores], [WordRouge])
        result = cls(name, place, stored, scores, answers)
        _warn_if_outdated(result)
        return result

    @property
    def provenance(self) -> dict[str, Any]:
        """Release 0.1 wrote none."""
        return self.stored.get("provenance") or {}

    @property
    def counts(self) -> dict[str, int | None]:
        """Those that the job has reported. An overlap that it could not tell is None."""
        names = [name for name in (CUT_OFF, ALSO_IN_TRAIN) if PREFIX + name in self.stored]
        return {name: self.stored[PREFIX + name] for name in names}

    @property
    def step(self) -> int | None:
        return (self.provenance.get("adapter") or {}).get("step")

    @property
    def tokens_digest(self) -> str | None:
        """Of the data that was scored."""
        return self.provenance.get("data", {}).get("tokens")

    @property
    def training_run(self) -> Run | None:
        """The run that has made its weights. A run's folder may hold the base's results too."""
        is_tuned = self.stored.get("adapter", True) is not None  # those of `fit` do not name one
        return self.place.run if self.stored.get("trained_in_this_run", is_tuned) else None


def _warn_if_outdated(result: Result) -> None:
    """A run may have been resumed since its test, and its config is that of the longer run."""
    run, stage = result.training_run, result.place.path.name
    if not (run and run.results_file.exists() and result.step and stage in ("test", "predict")):
        return
    training = read_json(run.results_file, "Delete it")
    if result.step < training["steps"] and result.step != training.get("best_step"):
        log.warning(
            f"{result.place.path} is of step {result.step}, and its run has gone on to step "
            f"{training['steps']}. For the last step's scores, `lit_sft {stage} --run` it again."
        )


def _read_stored(predictions: Path) -> dict[str, Any]:
    path = predictions.with_name(RESULTS)
    if predictions.name != PREDICTIONS or not path.exists():
        return {}
    stored = read_json(path, "Run the job again")
    if "checksum" in stored and ResultsFolder(path.parent).read(RESULTS) is None:
        log.warning(f"{path} has changed since it was written. Its scores are used as they are.")
    warn_if_changed(predictions)
    return stored


def _scores_in(stored: dict[str, Any]) -> Scores:
    named = {key.removeprefix(PREFIX): v for key, v in stored.items() if key.startswith(PREFIX)}
    return _numbers({name: v for name, v in named.items() if name not in COUNTS_AND_TIMES})


def _numbers(values: Any) -> Scores:
    items = values.items() if isinstance(values, dict) else []
    return {name: v for name, v in items if isinstance(v, int | float) and math.isfinite(v)}


def _read_answers(path: Path, scores_field: str | None) -> dict[RecordKey, Answer]:
    answers = {}
    seen: Counter[str] = Counter()
    for line in read_lines(path, needs_labels=scores_field is None):
        added = (*_GENERATED, scores_field or added_scores(line))
        fields = {name: v for name, v in line.items() if name not in added}
        content = jsonstream.dumps(sorted(fields.items()))
        scores = _numbers(line.get(scores_field)) if scores_field else {}
        reasoning = str(line.get("reasoning") or "")
        answers[content, seen[content]] = Answer(fields, str(line["predict"]), reasoning, scores)
        seen[content] += 1
    return answers


def _score_anew(answers: list[Answer], kinds: Sequence[type[Metric]]) -> Scores:
    """Gives each answer its own scores, and returns their means."""
    pairs = {index: answer.pair for index, answer in enumerate(answers)}
    if not any(reference for _, reference in pairs.values()):
        return {}
    scoring = Scoring(make_metrics(usual=kinds), pairs)
    for index in pairs:
        answers[index].scores |= scoring.of([index])
    return scoring.total
