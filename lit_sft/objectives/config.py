"""An objective as configs and checkpoints store it: its `class_path` and its `init_args`."""

import inspect
from typing import Any

from lit_sft import objectives
from lit_sft.errors import UserError, first_line, require
from lit_sft.objectives.base import Objective
from lit_sft.objectives.sft import SFT
from lit_sft.parsing import import_class

_PACKAGE = objectives.__name__


def make_objective(given: Objective | str | dict[str, Any] | None) -> Objective:
    """From the objective itself, its class's name, or what `as_config` returns. None is SFT."""
    if given is None or isinstance(given, Objective):
        return given or SFT()
    config: dict[str, Any] = {"class_path": given} if isinstance(given, str) else given
    require(
        isinstance(config, dict) and isinstance(config.get("class_path"), str),
        f"model.objective is {given!r}. Give an instance, such as lit_sft.objectives.DPO().",
    )
    path = config["class_path"]
    kind = import_class(
        path if "." in path else f"{_PACKAGE}.{path}",
        Objective,  # type: ignore[type-abstract]
        "objective",
        "Name a class of lit_sft.objectives, or one whose module is on PYTHONPATH. In Python, give "
        "an instance as `objective`.",
    )
    try:
        return kind(**config.get("init_args") or {})
    except TypeError as error:
        raise UserError(f"{kind.__name__} cannot be created: {first_line(error)}.") from error


def as_config(objective: Objective) -> dict[str, Any]:
    kind = type(objective)
    is_built_in = getattr(objectives, kind.__name__, None) is kind
    module = _PACKAGE if is_built_in else kind.__module__
    return {"class_path": f"{module}.{kind.__qualname__}", "init_args": arguments_of(objective)}


def arguments_of(objective: Objective) -> dict[str, Any]:
    kind = type(objective)
    parameters = inspect.signature(kind).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for name in names:
        require(
            hasattr(objective, name),
            f"{kind.__name__} takes {name}, but has no attribute of that name, so a run cannot "
            f"store it. Set self.{name}, or make the class a dataclass.",
        )
    return {name: getattr(objective, name) for name in names}
