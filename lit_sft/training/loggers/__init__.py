"""The loggers that `trainer.logger` can name. Each belongs to a run, and follows it across jobs."""

from importlib.util import find_spec
from typing import Any

from lit_sft.errors import require, suggest
from lit_sft.training.loggers.base import LoggedAnswer, LoggedJob, RunLogger
from lit_sft.training.loggers.local import CsvLogger, TensorBoard
from lit_sft.training.loggers.trackers import MLflow, SwanLab, Tracker, Wandb

__all__ = ["LoggedAnswer", "LoggedJob", "RunLogger", "check_names", "make_loggers"]

_BY_NAME: dict[str, type[RunLogger]] = {
    "tensorboard": TensorBoard,
    "csv": CsvLogger,
    "wandb": Wandb,
    "mlflow": MLflow,
    "swanlab": SwanLab,
}


def _entries(option: Any) -> list[Any]:
    if option is None or option is True:
        return ["tensorboard"]
    if isinstance(option, str):
        return [name.strip() for name in option.split(",")]
    return list(option) if isinstance(option, list | tuple) else []


def check_names(option: Any) -> bool:
    """Returns whether `trainer.logger` names loggers, and is not only Lightning's own objects."""
    names = [entry for entry in _entries(option) if isinstance(entry, str)]
    for name in names:
        require(
            name in _BY_NAME,
            f"trainer.logger is {name}.{suggest(name.lower(), _BY_NAME)} Name some of "
            f"{', '.join(_BY_NAME)}, or a logger's class with the arguments that it needs.",
        )
        require(
            not issubclass(_BY_NAME[name], Tracker) or find_spec(name),
            f"trainer.logger is {name}, which is not installed. Install it with: "
            f"pip install 'lit_sft[{name}]'\nOr do without it: --trainer.logger tensorboard",
        )
    return bool(names)


def make_loggers(option: Any, job: LoggedJob) -> list[Any]:
    """TensorBoard, and beside it what the option names or holds."""
    entries = _entries(option)
    names = dict.fromkeys(["tensorboard", *(each for each in entries if isinstance(each, str))])
    objects = [entry for entry in entries if not isinstance(entry, str)]
    return [*(_BY_NAME[name](job) for name in names), *objects]
