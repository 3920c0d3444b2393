"""`lit_sft score`."""

import json
from pathlib import Path
from typing import Any

from lit_sft.errors import require
from lit_sft.metrics.choice import make_metrics
from lit_sft.metrics.scoring import Scoring
from lit_sft.metrics.text import ReferenceScores
from lit_sft.storage.predictions import read_lines
from lit_sft.storage.results import PREDICTIONS, RESULTS, ResultsFolder, prefixed, warn_if_changed


def score(file: str, metrics: str | list[str | dict[str, Any]] | None = None) -> None:
    """Score a file of predictions, and print the four reference scores and any others as JSON.

    Args:
        file: JSON Lines with the fields `predict` and `label`.
        metrics: The others, as in model.metrics. By default those of the job that wrote the file.
    """
    path = Path(file).expanduser()
    if metrics is None and path.name == PREDICTIONS:
        metrics = (ResultsFolder(path.parent).read(RESULTS) or {}).get("metrics")
    collection = make_metrics(metrics, usual=[ReferenceScores])
    pairs = {
        n: (str(line["predict"]), str(line["label"])) for n, line in enumerate(read_lines(path))
    }
    require(pairs, f"{file} holds no records. Check that it is the right file.")
    warn_if_changed(path)
    print(json.dumps(prefixed(Scoring(collection, pairs).total), indent=2))
