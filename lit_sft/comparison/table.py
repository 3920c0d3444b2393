"""The table of a comparison, formatted the same way for the terminal and for the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lit_sft.comparison import differences, paths, settings
from lit_sft.comparison.differences import Difference
from lit_sft.comparison.result import Result
from lit_sft.metrics.collection import NAMES, PERCENTAGES, is_minor
from lit_sft.metrics.names import LOSSES, without_source
from lit_sft.storage.run.config_file import as_typed

Row = list[str]  # a name, and a cell for each column


@dataclass
class Column:
    result: Result
    settings: dict[str, Any]  # only the settings in which the results differ
    differences: dict[str, Difference]  # from the baseline

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.result.name,
            "path": str(self.result.location.path),
            "records": len(self.result.answers),
            **self.result.counts,
            "settings": self.settings,
            "scores": self.result.scores,
            "differences": {name: vars(each) for name, each in self.differences.items()},
        }


def read_columns(given: Sequence[str]) -> list[Column]:
    locations = paths.find(given)
    results = list(map(Result.read, paths.short_names(locations), locations))
    parts = results, settings.differing(results), differences.against_the_first(results)
    return list(map(Column, *parts))


def baseline(columns: Sequence[Column]) -> Column:
    """The column that the others are compared with."""
    return next((column for column in columns if column.result.scores), columns[0])


def setting_rows(columns: Sequence[Column]) -> list[Row]:
    keys = dict.fromkeys(key for column in columns for key in column.settings)
    rows = [[key, *(as_typed(column.settings.get(key, "")) for column in columns)] for key in keys]
    counts = [{"records": len(c.result.answers)} | c.result.counts for c in columns]
    for name in dict.fromkeys(name for own in counts for name in own):
        rows.append([name, *(_count(own[name]) if name in own else "" for own in counts)])
    return rows


def _count(value: int | None) -> str:
    return "unknown" if value is None else f"{value:,}"


def score_names(columns: Sequence[Column]) -> list[str]:
    """The user's own scores come first, because they were chosen for the task. Those of
    the named sources come last."""
    names = dict.fromkeys(name for column in columns for name in column.result.scores)
    shown = [name for name in names if not is_minor(name)]
    return sorted(shown, key=lambda name: ("/" in name, name in (*NAMES, *LOSSES)))


def score_text(name: str, value: float | None, sign: str = "") -> str:
    """Built-in scores are out of 100. A loss or a user's score may need more decimals."""
    if value is None:
        return ""
    decimals = 2 if without_source(name) in (*PERCENTAGES, "reward-accuracy") else 4
    return f"{value:{sign}.{decimals}f}"


def interval_text(name: str, difference: Difference) -> str:
    if difference.interval is None:
        return "no interval"
    return " to ".join(score_text(name, end, "+") for end in difference.interval)
