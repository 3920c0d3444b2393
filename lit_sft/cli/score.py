"""`lit_sft score`."""

import json
from pathlib import Path

from lit_sft.data.jsonstream import Fault
from lit_sft.data.reading import read_rows
from lit_sft.errors import UserError, require
from lit_sft.metrics import ReferenceScores
from lit_sft.storage.results import warn_if_changed


def score(file: str) -> None:
    """Score a file of predictions, and print the four reference scores as JSON.

    Args:
        file: JSON Lines with the fields `predict` and `label`.
    """
    metric = ReferenceScores()
    for place, row in read_rows(Path(file), lambda names: {"predict", "label"} <= set(names)):
        if isinstance(row, Fault):
            raise UserError(f"{file}, {place}: {row.message}.")
        for name in ("predict", "label"):
            require(
                isinstance(row, dict) and isinstance(row.get(name), str | int | float),
                f"{file}, {place}: the field {name!r} is missing or is not text. "
                "Give each record `predict` and `label`.",
            )
        metric.update([str(row["predict"])], [str(row["label"])])
    require(metric.count, f"{file} holds no records. Check that it is the right file.")
    warn_if_changed(Path(file))
    scores = {f"predict_{name}": round(float(value), 4) for name, value in metric.compute().items()}
    print(json.dumps(scores, indent=2))
