"""Where a job stands, in the words of the terminal's display and of the log."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Position:
    """In a run. What has no end, or is not known yet, is infinite."""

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
class Figures:
    """Of the steps since the log's last entry."""

    loss: float
    learning_rate: float
    tokens_per_second: float
    computed_tokens_per_second: float
    mfu: float | None
    memory_gb: float

    def words(self, brief: bool = False) -> list[str]:
        speed = f"{self.tokens_per_second:,.0f} tokens/s"
        if not brief:
            speed += f" ({self.computed_tokens_per_second:,.0f} computed)"
        words = [f"loss {self.loss:.4f}", f"lr {self.learning_rate:.2e}", speed]
        if self.mfu is not None:
            words.append(f"MFU {self.mfu:.0%}")
        return [*words, f"{self.memory_gb:.1f} GB"]


class Tally:
    """The records of an evaluation that are finished, on any process."""

    def __init__(self, name: str, total: int, resumed: Iterable[int]) -> None:
        self.name, self.total = name, total
        self.finished = set(resumed)
        self._resumed = len(self.finished)
        self._started = self._latest = time.monotonic()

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


def with_clock(words: Iterable[str]) -> str:
    """A line for a log that is read later."""
    return "  ".join([time.strftime("%Y-%m-%d %H:%M:%S"), *words])


def _out_of(name: str, count: int, total: float) -> str:
    return f"{name} {count}/{math.ceil(total)}" if math.isfinite(total) else f"{name} {count}"


def _time_left(seconds: float) -> list[str]:
    return [f"{timedelta(seconds=round(seconds))} left"] if math.isfinite(seconds) else []
