"""One column of a comparison: a job's scores, and its predictions by record."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchmetrics import Metric

from lit_sft.comparison.paths import ResultLocation
from lit_sft.console import log
from lit_sft.data.formats import jsonstream
from lit_sft.metrics.collection import make_metrics
from lit_sft.metrics.names import ALSO_IN_TRAIN, COUNTS_AND_TIMES, CUT_OFF, of_source
from lit_sft.metrics.scoring import Pair, Scorer, Scores
from lit_sft.metrics.text import CharacterRouge, ReferenceScores, WordRouge
from lit_sft.parsing import read_json
from lit_sft.storage import results
from lit_sft.storage.predictions import SOURCE_NAME, Line, added_scores, read_lines, reference_of
from lit_sft.storage.results import BY_NAME, PREDICTIONS, PREFIX, RESULTS, ResultsFolder
from lit_sft.storage.run.folder import Run

RecordKey = tuple[str, int]  # a record's fields as JSON, and the number of its earlier copies
_GENERATED = ("predict", "reasoning", CUT_OFF, SOURCE_NAME)


@dataclass
class Answer:
    fields: Line  # the record's fields, including `label`
    text: str
    reasoning: str
    scores: Scores  # includes `tokens`; empty if the record has no reference
    is_cut_off: bool = False
    source_name: str | None = None

    @property
    def pair(self) -> Pair:
        return self.text, reference_of(self.fields)


@dataclass
class Result:
    name: str
    location: ResultLocation
    stored: dict[str, Any] = field(default_factory=dict)  # its predict_results.json
    scores: Scores = field(default_factory=dict)
    answers: dict[RecordKey, Answer] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str, location: ResultLocation) -> "Result":
        if location.predictions is None:
            log.warning(f"{location.path} has no predictions. Score it with `lit_sft test --run`.")
            return cls(name, location)
        stored = _read_stored(location.predictions)
        answers = _read_answers(location.predictions, stored.get("scores_field"))
        scores = _scores_in(stored)
        if "scores_field" not in stored:  # written by release 0.1 or by another tool
            kinds = [ReferenceScores, WordRouge, CharacterRouge]
            scores = _rescore(list(answers.values()), kinds) | scores
        elif WordRouge.names[0] not in scores:  # written before lit_sft had that score
            scores |= _rescore([a for a in answers.values() if a.scores], [WordRouge])
        for source, own in stored.get(BY_NAME, {}).items():
            scores |= of_source(source, _scores_in(own))
        result = cls(name, location, stored, scores, answers)
        _warn_if_outdated(result)
        return result

    @property
    def provenance(self) -> dict[str, Any]:
        """Empty if release 0.1 or another tool wrote the results."""
        return self.stored.get("provenance") or {}

    @property
    def counts(self) -> dict[str, int | None]:
        """The counts that the job reported. An unknown overlap with the training data is None."""
        names = [name for name in (CUT_OFF, ALSO_IN_TRAIN) if PREFIX + name in self.stored]
        return {name: self.stored[PREFIX + name] for name in names}

    def source_of(self, score: str) -> str | None:
        """The named source that a score such as `NAME/loss` belongs to."""
        source, slash, _ = score.partition("/")
        return source if slash and source in self.stored.get(BY_NAME, {}) else None

    @property
    def step(self) -> int | None:
        return (self.provenance.get("adapter") or {}).get("step")

    @property
    def tokens_digest(self) -> str | None:
        """The digest of the data that was scored."""
        return self.provenance.get("data", {}).get("tokens")

    @property
    def training_run(self) -> Run | None:
        """The run that trained the weights. A run's folder may also hold the base's results."""
        is_tuned = self.stored.get("adapter", True) is not None  # `fit` writes no such key
        return self.location.run if self.stored.get("trained_in_this_run", is_tuned) else None


def _warn_if_outdated(result: Result) -> None:
    """If a run was resumed after its test, its config describes the longer run."""
    run, stage = result.training_run, result.location.path.name
    if not (run and run.results_file.exists() and result.step and stage in ("test", "predict")):
        return
    training = read_json(run.results_file, "Delete it")
    if result.step < training["steps"] and result.step != training.get("best_step"):
        log.warning(
            f"{result.location.path} is of step {result.step}, and its run has gone on to step "
            f"{training['steps']}. For the last step's scores, run `lit_sft {stage} --run` again."
        )


def _read_stored(predictions: Path) -> dict[str, Any]:
    path = predictions.with_name(RESULTS)
    if predictions.name != PREDICTIONS or not path.exists():
        return {}
    stored = read_json(path, "Run the job again")
    if "checksum" in stored and ResultsFolder(path.parent).read(RESULTS) is None:
        log.warning(f"{path} has changed since it was written. Its scores are used as they are.")
    results.warn_if_changed(predictions)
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
    renamed = [f"record_{name}" for name in _GENERATED]  # see `make_line`
    for line in read_lines(path, needs_labels=scores_field is None):
        added = (*_GENERATED, *renamed, scores_field or added_scores(line))
        fields = {name: v for name, v in line.items() if name not in added}
        content = jsonstream.dumps(sorted(fields.items()))
        scores = _numbers(line.get(scores_field)) if scores_field else {}
        reasoning = str(line.get("reasoning") or "")
        text, is_cut_off = str(line["predict"]), line.get(CUT_OFF) is True
        answer = Answer(fields, text, reasoning, scores, is_cut_off, line.get(SOURCE_NAME))
        answers[content, seen[content]] = answer
        seen[content] += 1
    return answers


def _rescore(answers: list[Answer], kinds: Sequence[type[Metric]]) -> Scores:
    """Add scores to each answer, and return their means."""
    pairs = {index: answer.pair for index, answer in enumerate(answers)}
    if not any(reference for _, reference in pairs.values()):
        return {}
    scorer = Scorer(make_metrics(usual=kinds), pairs)
    for index in pairs:
        answers[index].scores |= scorer.of([index])
    return scorer.total
