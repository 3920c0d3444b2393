"""Showing how a job is going: the bars at the foot of a terminal, and the log's lines above."""

import math
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text

from lit_sft.console import log, out, printable

_BAR_WIDTH = 24
_SECONDS_BETWEEN_LINES = 60  # of a long evaluation whose log goes to a pipe
_SHOWN_ANYWAY = ("loss", "mfu")


@dataclass(frozen=True)
class Position:
    """Where a run stands. A number that has no end, or is not known yet, is infinite."""

    step: int  # taken so far
    steps: float
    steps_per_epoch: int
    seconds_left: float = math.inf

    def step_text(self) -> str:
        return _out_of("step", self.step, self.steps)

    def outlook(self) -> list[str]:
        epoch = max(1, math.ceil(self.step / self.steps_per_epoch))
        epochs = self.steps / self.steps_per_epoch
        return [_out_of("epoch", epoch, epochs), *_time_left(self.seconds_left)]


@dataclass(frozen=True)
class RecentStats:
    """The statistics of the steps since the log's last entry."""

    loss: float
    learning_rate: float
    tokens_per_second: float
    computed_tokens_per_second: float
    mfu: float | None
    memory_gb: float
    scores: dict[str, float] = field(default_factory=dict)  # the objective's main ones
    answers: list[str] = field(default_factory=list)  # a line each, of the latest sampled ones

    def words(self, brief: bool = False) -> list[str]:
        speed = f"{self.tokens_per_second:,.0f} tokens/s"
        if not brief:
            speed += f" ({self.computed_tokens_per_second:,.0f} computed)"
        scores = [f"{printable(name)} {value:.3g}" for name, value in self.scores.items()]
        words = [f"loss {self.loss:.4f}", *scores, f"lr {self.learning_rate:.2e}", speed]
        if self.mfu is not None:
            words.append(f"MFU {self.mfu:.0%}")
        return [*words, f"{self.memory_gb:.1f} GB"]


class EvaluationProgress:
    """Counts the records of an evaluation that are finished, on any process."""

    def __init__(self, name: str, total: int, resumed: Iterable[int] = ()) -> None:
        self.name, self.total = name, total
        self.finished = set(resumed)
        self._resumed = len(self.finished)
        self._started = self._latest = self._logged_at = time.monotonic()

    def add(self, indices: Iterable[int]) -> None:
        count = len(self.finished)
        self.finished.update(indices)
        if len(self.finished) > count:
            self._latest = time.monotonic()

    def count_text(self) -> str:
        return _out_of(self.name, len(self.finished), self.total)

    def outlook(self) -> list[str]:
        new, left = len(self.finished) - self._resumed, self.total - len(self.finished)
        return _time_left((self._latest - self._started) / new * left) if new else []

    def log_now_and_then(self, trainer: pl.Trainer) -> None:
        """Without a bar, the log gets a line each minute."""
        now = time.monotonic()
        if not has_visible_bar(trainer) and now - self._logged_at > _SECONDS_BETWEEN_LINES:
            log_line(trainer, [self.count_text(), *self.outlook()])
            self._logged_at = now


Status = tuple[Position | None, RecentStats | None, EvaluationProgress | None]


class Display(ProgressBar):
    """One bar for the entire run, and one for an evaluation. `read_status` says what to show."""

    def __init__(self, read_status: Callable[[], Status]) -> None:
        super().__init__()
        self._read_status = read_status
        self._logged_for_bar: list[str] = []  # by the user, with `prog_bar=True`
        self._is_enabled = True
        self._live: Live | None = None

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def _start(self, *_: Any) -> None:
        if self._live or not self._is_enabled:
            return
        self._live = Live(
            console=out,
            get_renderable=self._render,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),  # a log that goes to a file stays there
        )
        self._live.start()
        out.show_cursor(True)  # a killed job could not bring the cursor back

    def _stop(self, *_: Any, **__: Any) -> None:
        if self._live:
            self._live.stop()
        self._live, self._logged_for_bar = None, []

    on_train_start = on_validation_start = on_test_start = on_predict_start = _start  # type: ignore[assignment]
    on_exception = teardown = on_test_end = on_predict_end = _stop

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.state.fn != "fit":
            self._stop()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        logged = trainer.progress_bar_metrics.items()
        self._logged_for_bar = [
            f"{printable(name)} {value:.4g}" for name, value in logged if name not in _SHOWN_ANYWAY
        ]

    def _render(self) -> RenderableType:
        """Runs in rich's thread."""
        run, stats, evaluation = self._read_status()
        lines: list[RenderableType] = []
        if run:
            lines.append(_bar(run.step_text(), run.step, run.steps, run.outlook()))
        if stats:
            lines.append("  ".join([*stats.words(brief=True), *self._logged_for_bar]))
            lines += (
                Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in stats.answers
            )
        if evaluation:
            done, total = len(evaluation.finished), evaluation.total
            lines.append(_bar(evaluation.count_text(), done, total, evaluation.outlook()))
        return Group(*lines)


def has_visible_bar(trainer: pl.Trainer) -> bool:
    """Whether the log's lines appear above a bar, and not in a pipe or a file."""
    return trainer.progress_bar_callback is not None and sys.stderr.isatty()


def log_line(trainer: pl.Trainer, words: list[str]) -> None:
    """A log that will be read later gets the time too."""
    clock = [] if has_visible_bar(trainer) else [time.strftime("%Y-%m-%d %H:%M:%S")]
    log.info("  ".join([*clock, *words]))


def _bar(count: str, done: int, total: float, outlook: list[str]) -> Table:
    bar = Bar(total if math.isfinite(total) else None, done, _BAR_WIDTH)
    line = Table.grid(padding=(0, 2))
    line.add_row(count, bar, "  ".join(outlook))
    return line


def _out_of(name: str, count: int, total: float) -> str:
    return f"{name} {count}/{math.ceil(total)}" if math.isfinite(total) else f"{name} {count}"


def _time_left(seconds: float) -> list[str]:
    return [f"{timedelta(seconds=round(seconds))} left"] if math.isfinite(seconds) else []
