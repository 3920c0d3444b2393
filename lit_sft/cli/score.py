"""`lit_sft score`: the scores of an existing file of predictions."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from lit_sft.console import log, printable_json
from lit_sft.errors import require
from lit_sft.metrics.classification import CLASSIFICATION
from lit_sft.metrics.collection import make_metrics
from lit_sft.metrics.scoring import Scorer
from lit_sft.metrics.text import ReferenceScores, WordRouge
from lit_sft.storage.predictions import SOURCE_NAME, read_lines, reference_of
from lit_sft.storage.results import (
    BY_NAME,
    PREDICTIONS,
    RESULTS,
    ResultsFolder,
    prefixed,
    warn_if_changed,
)

_MetricSpec = str | dict[str, Any]


def score(file: str, metrics: _MetricSpec | list[_MetricSpec] | None = None) -> None:
    """Score a file of predictions, and print ROUGE, BLEU-4 and any other scores as JSON.

    Args:
        file: JSON Lines with the fields `predict` and `label`.
        metrics: More metrics, as in model.metrics. By default those of the job that wrote it.
    """
    path = Path(file).expanduser()
    results = ResultsFolder(path.parent).read(RESULTS) if path.name == PREDICTIONS else None
    if metrics is None and results:
        metrics = results.get("metrics")
    collection = make_metrics(metrics, usual=[ReferenceScores, WordRouge])
    lines = list(read_lines(path, needs_labels=results is None))
    require(lines, f"{file} holds no records. Check that it is the right file.")
    pairs = {n: (str(line["predict"]), reference_of(line)) for n, line in enumerate(lines)}
    if empty := sum(not reference for _, reference in pairs.values()):
        consequence = (
            "They are left out, as in the job's own scores" if results else "They count as wrong"
        )
        log.warning(f"{empty:,} of the {len(lines):,} records have no `label`. {consequence}.")
    if results:
        pairs = {n: pair for n, pair in pairs.items() if pair[1]}
        require(pairs, f"No record of {file} has an answer to score by. Give each a `label`.")
    warn_if_changed(path)
    scorer = Scorer(collection, pairs)
    scores = prefixed(scorer.total)
    by_name = defaultdict(list)
    for number in pairs:
        if results and BY_NAME in results and (name := lines[number].get(SOURCE_NAME)):
            by_name[name].append(number)
    if by_name:
        scores[BY_NAME] = {name: prefixed(scorer.of(own)) for name, own in by_name.items()}
    if report := scorer.classification_report():
        scores[CLASSIFICATION] = report
    print(printable_json(scores))
