"""The one checkpoint format. It holds whole tensors, so any strategy reads what any other wrote."""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_sft.data.dropout_keys import KeyScheme
from lit_sft.errors import UserError, require
from lit_sft.models.lora import Adapter

FORMAT = "lit_sft"
VERSION = 2
MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class OptimizerState:
    updates: int = 0  # fewer than the steps, if fp16 skipped some
    moments: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by kind, then by name
    loss_scale: float | None = None
    clean_steps: int = 0  # since the loss scale last changed


@dataclass
class Checkpoint:
    step: int  # also the position in the data, and in the schedule
    adapter: Adapter
    optimizer: OptimizerState
    schedule: dict[str, Any]
    identity: dict[str, Any]  # what must not change, by the config key that sets it
    callbacks: dict[str, Any]
    key_scheme: KeyScheme  # how the run draws its dropout

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT, "version": VERSION, **vars(self)}
        content["adapter"] = {"config": self.adapter.config, "tensors": self.adapter.tensors}
        content["optimizer"] = vars(self.optimizer)
        buffer = io.BytesIO()
        torch.save(content, buffer)
        buffer.seek(0)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
        require(
            not foreign,
            f"A callback's state_dict holds {', '.join(foreign)}, which could not be loaded "
            "safely. Let it return tensors, numbers, strings, lists and dicts only.",
        )
        return buffer.getvalue()

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            content = torch.load(path, "cpu", weights_only=True)
        except (
            OSError,
            RuntimeError,
            EOFError,
            KeyError,
            IndexError,
            pickle.UnpicklingError,
        ) as error:
            raise UserError(
                f"{path} is not a whole checkpoint ({type(error).__name__}). Give another of the "
                "run's checkpoints with --ckpt_path."
            ) from error
        require(
            isinstance(content, dict) and content.pop("format", None) == FORMAT,
            f"{path} is not a lit_sft checkpoint. For a PEFT adapter, use --model.adapter.",
        )
        version = content.pop("version")
        require(version <= VERSION, f"{path} is of format version {version}. Upgrade lit_sft.")
        if version == 1:
            content["key_scheme"] = "record"
        content["adapter"] = Adapter(**content["adapter"], origin=str(path))
        content["optimizer"] = OptimizerState(**content["optimizer"])
        return cls(**content)

    def refuse_changes(self, identity: dict[str, Any]) -> None:
        changes = [
            f"{key} is not what it was"
            if len(str(then)) > 32
            else f"{key} was {then}, and is {identity[key]}"
            for key, then in self.identity.items()
            if identity.get(key, then) != then
        ]
        require(
            not changes,
            f"{self.adapter.origin} belongs to another job: {'; '.join(changes)}.\n"
            "Change that back, or start a new run from it with --model.adapter RUN/adapter.",
        )
