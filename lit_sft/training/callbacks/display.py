"""The lines at the foot of a terminal that show how a job is going, and the log's lines above."""

import math
import sys
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table

from lit_sft.console import log, out, printable
from lit_sft.training.status import Figures, Position, Tally, with_clock

_BAR_WIDTH = 24
_SHOWN_ANYWAY = ("loss", "mfu")


class Display(ProgressBar):
    """One bar for the whole run, and one for an evaluation. Other callbacks say what they show."""

    def __init__(self) -> None:
        super().__init__()
        self.position: Position | None = None
        self.figures: Figures | None = None
        self.tally: Tally | None = None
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
        out.show_cursor(True)  # a killed job could not bring it back

    def _stop(self, *_: Any, **__: Any) -> None:
        if self._live:
            self._live.stop()
        self._live = self.position = self.figures = self.tally = None
        self._logged_for_bar = []

    on_train_start = on_validation_start = on_test_start = on_predict_start = _start  # type: ignore[assignment]
    on_exception = teardown = on_test_end = on_predict_end = _stop

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.tally = None
        if trainer.state.fn != "fit":
            self._stop()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        logged = trainer.progress_bar_metrics.items()
        self._logged_for_bar = [
            f"{printable(name)} {value:.4g}" for name, value in logged if name not in _SHOWN_ANYWAY
        ]

    def _render(self) -> RenderableType:
        """Runs in rich's thread, so it reads each attribute once."""
        position, figures, tally = self.position, self.figures, self.tally
        lines: list[RenderableType] = []
        if position:
            lines.append(
                _bar(position.step_text(), position.step, position.steps, position.outlook())
            )
        if figures:
            lines.append("  ".join([*figures.words(brief=True), *self._logged_for_bar]))
        if tally:
            lines.append(
                _bar(tally.count_text(), len(tally.finished), tally.total, tally.outlook())
            )
        return Group(*lines)


def display_of(trainer: pl.Trainer) -> Display | None:
    bar = trainer.progress_bar_callback
    return bar if isinstance(bar, Display) else None


def is_watched(trainer: pl.Trainer) -> bool:
    """Whether the log's lines appear above a bar, and not in a pipe or a file."""
    return trainer.progress_bar_callback is not None and sys.stderr.isatty()


def log_line(trainer: pl.Trainer, words: list[str]) -> None:
    log.info("  ".join(words) if is_watched(trainer) else with_clock(words))


def _bar(count: str, done: int, total: float, outlook: list[str]) -> Table:
    bar = Bar(total if math.isfinite(total) else None, done, _BAR_WIDTH)
    line = Table.grid(padding=(0, 2))
    line.add_row(count, bar, "  ".join(outlook))
    return line
