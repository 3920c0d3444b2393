"""What all of a run's loggers have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_sft.console import shortened
from lit_sft.data.records.record import Record
from lit_sft.metrics.names import REWARD, is_reward
from lit_sft.storage.run.config_file import as_typed, flatten
from lit_sft.storage.run.folder import Run

_LONGEST_INPUT = 2000  # characters

Settings = dict[str, str | float]  # by dotted key


class LoggedAnswer(NamedTuple):
    """One of the model's answers, as a row of a logger's table of samples."""

    input: str
    reference: str
    prediction: str
    reward: str = ""  # with its parts, if the objective has one

    @classmethod
    def of(
        cls, record: Record, reference: str, prediction: str, scores: Mapping[str, float]
    ) -> "LoggedAnswer":
        question = next((m.content for m in reversed(record.messages) if m.role == "user"), "")
        question = shortened(question, _LONGEST_INPUT)
        parts = [f"{name} {value:.4g}" for name, value in scores.items() if is_reward(name)]
        return cls(question, reference, prediction, ", ".join(parts).removeprefix(f"{REWARD} "))

    def __str__(self) -> str:
        shown = {name: text for name, text in self._asdict().items() if text or name != "reward"}
        return "\n".join(f"{name + ':':12}{text}" for name, text in shown.items())


@dataclass(frozen=True)
class LoggedJob:
    run: Run
    section: str | None  # the folder of an evaluation's results, such as test-base. None for `fit`.
    step: int  # how many steps the weights have been trained for when the job starts

    @property
    def trains(self) -> bool:
        return self.section is None


class RunLogger(Logger):
    """All jobs of a run share one log. An evaluation logs under its section, at its model's step.

    Only the first process calls the methods that a subclass defines.
    """

    def __init__(self, job: LoggedJob) -> None:
        self.job = job

    def start(self) -> None:
        """Open the log. This comes before the model is loaded, so that a mistake shows early."""

    @abstractmethod
    def write_settings(self, settings: Settings) -> None: ...

    @abstractmethod
    def write_metrics(self, metrics: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def write_samples(self, tag: str, samples: list[LoggedAnswer], step: int) -> None: ...

    @rank_zero_only
    def log_settings(self) -> None:
        """From the run's config, which has a value for each `auto`, and no secrets."""
        settings = flatten(self.job.run.config()).items()
        self.write_settings(
            {k: v if isinstance(v, int | float) else as_typed(v) for k, v in settings}
        )

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        kept = (name for name in metrics if self.job.trains or name != "epoch")
        self.write_metrics({self._tag(name): metrics[name] for name in kept}, self._step(step))

    @rank_zero_only
    def log_samples(self, split: str, samples: list[LoggedAnswer], step: int) -> None:
        self.write_samples(self._tag(f"{split}/predictions"), samples, self._step(step))

    def _tag(self, name: str) -> str:
        stage, _, rest = name.partition("/")
        is_renamed = self.job.section and stage in ("val", "test", "predict")
        return f"{self.job.section}/{rest}" if is_renamed else name

    def _step(self, step: int | None) -> int:
        return step if self.job.trains and step is not None else self.job.step


class StandaloneLogger(RunLogger):
    """A `RunLogger` that builds on none of Lightning's loggers."""

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """`log_settings` logs these too, under the keys that a user types."""
