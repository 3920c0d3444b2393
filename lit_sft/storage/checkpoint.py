"""The checkpoint format: a Lightning checkpoint with some keys of our own.

It holds whole tensors under stable names, so any strategy reads what any other wrote. An adapter's
is a file of torch's. A full run's is too large for that: see full_checkpoint.py.
"""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from torch import Tensor
from torch.utils import serialization

from lit_sft import files
from lit_sft.errors import UserError, first_line, raise_if_out_of_memory, require
from lit_sft.lazy import Tensors
from lit_sft.models.trained import Provenance, TunedWeights
from lit_sft.storage import full_run
from lit_sft.storage.tensor_file import Damaged, is_tensor_file, no_advice

FORMAT = "lit_sft"
VERSION = 2
# Keys of `identity`
BASE = "model.name_or_path"
TRAIN_TOKENS = "data.train (as cut by data.max_length and data.max_samples)"
SHARES = "data.train's weights (in records of an epoch)"
_IS_FOLDER = 0x10  # among the attributes of a zip's entry

Content = dict[str, Any]  # all of a checkpoint file


@dataclass
class OptimizerState:
    updates: int = 0  # fewer than the steps, if fp16 skipped some
    moments: dict[str, Tensors] = field(default_factory=dict)  # by kind, then by name
    loss_scale: float | None = None
    clean_steps: int = 0  # since the loss scale last changed

    def by_parameter(self) -> dict[str, dict[str, Tensor]]:
        """The state as torch arranges it, but by name."""
        state: dict[str, dict[str, Tensor]] = {}
        for kind, tensors in self.moments.items():
            for name, tensor in tensors.items():
                state.setdefault(name, self.step_entry())[kind] = tensor
        return state

    def step_entry(self) -> dict[str, Tensor]:
        """torch counts the updates for each parameter, if the optimizer needs that."""
        return {"step": torch.tensor(float(self.updates))} if self.updates else {}


@dataclass
class Checkpoint:
    """lit_sft's own keys of a checkpoint."""

    step: int  # also the position in the data, and in the schedule
    trained: TunedWeights
    optimizer: OptimizerState | None  # None if only the weights were saved
    schedule: dict[str, Any]
    settings: dict[str, Any]  # what else decides the result but may change, by its config key
    identity: dict[str, Any]  # what must not change, by the config key that sets it
    chosen: dict[str, Any]  # the values of the settings that can be auto, by their config keys

    @classmethod
    def of(cls, content: Content, path: str) -> "Checkpoint":
        optimizer, identity = content["optimizer"], content["identity"]
        thinks = content.get("thinks", False)
        provenance = Provenance(identity[BASE], content["step"], identity.get(TRAIN_TOKENS), thinks)
        stored = content["model" if is_full(content) else "adapter"]
        trained = TunedWeights(**stored, path=path, provenance=provenance)
        only_dropout = {"model.lora.dropout": trained.config.get("lora_dropout")}
        return cls(
            step=content["step"],
            trained=trained,
            optimizer=OptimizerState(**optimizer) if optimizer else None,
            schedule=content["schedule"],
            settings=content.get("settings", only_dropout),
            identity=identity,
            chosen=content.get("chosen") or _chosen_before_auto(content, trained),
        )

    @classmethod
    def load(cls, path: str | Path) -> "Checkpoint":
        return cls.of(read_checked(Path(path)), str(path))

    def add_to(self, content: Content) -> None:
        """Add our keys to Lightning's checkpoint."""
        content.update(vars(self), thinks=self.trained.thinks, format=FORMAT, version=VERSION)
        trained = content.pop("trained")
        content["optimizer"] = dict(vars(self.optimizer)) if self.optimizer else None
        content.pop("optimizer_states", None)
        if trained.is_full:  # each tensor is written once, and so stands under one key
            content["model"] = {"config": trained.config, "tensors": trained.tensors}
            for name in trained.tensors:
                content["state_dict"].pop(name, None)
            return
        content["adapter"] = {"config": trained.config, "tensors": trained.tensors}
        if self.optimizer:  # torch stores a tensor with two keys once
            moments = {kind: dict(tensors) for kind, tensors in self.optimizer.moments.items()}
            content["optimizer"]["moments"] = moments
            by_parameter = OptimizerState(**content["optimizer"]).by_parameter()
            content["optimizer_states"] = [{"state": by_parameter}]

    def check_resumable(self, identity: dict[str, Any]) -> None:
        """Refuse to go on from here in a job with that identity, if it is another job.

        The base model is left to `Base`, which knows the fingerprints of all versions.
        """
        require(
            self.optimizer,
            f"{self.trained.label} holds no optimizer state, so it cannot be resumed. Start a new "
            "run from it with SFTModule.load_from_checkpoint.",
        )
        changes = []
        for key, then in ({SHARES: None} | self.identity).items():  # version 1 had no weights
            if key == BASE or identity.get(key, then) == then:
                continue
            if len(str(then)) > 32:  # a digest, which would tell the reader nothing
                changes.append(f"{key} is not what it was")
            else:
                changes.append(f"{key} was {then}, and is {identity[key]}")
        start = "name_or_path RUN/model" if self.trained.is_full else "adapter RUN/adapter"
        require(
            not changes,
            f"{self.trained.label} belongs to another job: {'; '.join(changes)}.\n"
            f"Change that back, or start a new run from it with --model.{start}.",
        )


def is_full(content: Content) -> bool:
    """Whether it is the checkpoint of a full run."""
    return content.get("format") == FORMAT and "adapter" not in content


def write(path: Path, content: Content) -> None:
    if is_full(content):
        full_run.write(path, content)
    else:
        files.write(path, _to_bytes(content))


def duplicate(source: Path, path: Path) -> None:
    """A full run's checkpoint only gets a second name. An adapter's is copied, which costs little
    and leaves one whole if the other is damaged."""
    if is_tensor_file(source):
        files.link(source, path)
    else:
        files.write(path, source.read_bytes())


def _to_bytes(content: Content) -> bytes:
    buffer = io.BytesIO()
    # A program may have turned the checksums off, for files of its own.
    with serialization.config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(content, buffer)
    buffer.seek(0)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    require(
        not foreign,
        f"The checkpoint would hold {', '.join(foreign)}, which could not be loaded safely. Let "
        "each state_dict and on_save_checkpoint add tensors, numbers, strings, lists and dicts.",
    )
    return buffer.getvalue()


def read(path: str | Path, advise: Callable[[], str] = no_advice) -> Content:
    """A file of any released version, in the present one's form. No pickled code runs.

    A full run's tensors are checked only when they are used. `advise` then gives the fix.
    """
    if Path(path).is_file() and is_tensor_file(Path(path)):
        content = full_run.read(Path(path), advise)
    else:
        content = _load_with_torch(path)
    require(
        isinstance(content, dict) and content.get("format") == FORMAT,
        f"{path} is not a lit_sft checkpoint. For a PEFT adapter, use --model.adapter.",
    )
    version = content["version"]
    require(version <= VERSION, f"{path} is of format version {version}. Upgrade lit_sft.")
    return _from_version_1(content) if version == 1 else content


def read_checked(path: Path) -> Content:
    """The same, but only once every byte of the file has been checked."""
    content = read(path)
    if is_full(content):
        full_run.read_every_tensor(content)
    return content


def _load_with_torch(path: str | Path) -> Any:
    try:
        filesystem, name = fsspec.url_to_fs(str(path))  # Lightning also saves to s3:// and such
    except (ImportError, ValueError) as error:
        raise UserError(f"Could not open {path}: {error}. Or give a local copy.") from error
    require(filesystem.isfile(name), f"There is no file {path}. Give last, best or a .ckpt file.")
    with filesystem.open(name, "rb") as file:
        try:
            _verify(file)
            return torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # damage can make the two readers raise nearly anything
            raise_if_out_of_memory(error)
            reason = first_line(error)[:100].rstrip(". ")
            raise Damaged(f"{path} is damaged, or is no checkpoint ({reason}).") from error


def _verify(file: IO[bytes]) -> None:
    """A checkpoint is a zip, with a CRC-32 for each part. torch writes those, and reads none."""
    with zipfile.ZipFile(file) as archive:
        damaged = archive.testzip()
        # No CRC covers this bit. torch would skip such a part, and leave its tensor unset.
        folders = [part.filename for part in archive.infolist() if part.external_attr & _IS_FOLDER]
    if damaged or folders:
        raise zipfile.BadZipFile(f"{damaged or folders[0]} in it fails its check")
    file.seek(0)


def _chosen_before_auto(content: Content, trained: TunedWeights) -> dict[str, Any]:
    """Of a checkpoint of release 0.1 or 0.2: what it stores, or else those releases' defaults."""
    model = content.get("hyper_parameters", {})
    data = content.get("datamodule_hyper_parameters", {})
    lora, generation = model.get("lora") or {}, model.get("generation") or {}
    return {
        "model.learning_rate": model.get("learning_rate", 1e-5),
        "model.warmup_steps": model.get("warmup_steps", 0),
        "model.lora.dropout": lora.get("dropout", trained.config.get("lora_dropout", 0.1)),
        "model.generation.max_new_tokens": generation.get("max_new_tokens", 512),
        "data.max_length": data.get("max_length", 1024),
        "data.max_prompt_length": data.get("max_length", 1024),
        "data.global_batch_size": content["identity"].get("data.global_batch_size", 256),
        "data.rules_version": 1,
        "trainer.max_epochs": 5,
    }


def _from_version_1(content: Content) -> Content:
    """Version 1 had our keys only. Lightning's follow from them."""
    config, identity = content["adapter"]["config"], content["identity"]
    schedule = {key: value for key, value in content["schedule"].items() if key != "total_steps"}
    return content | {
        "pytorch-lightning_version": "2.6.6",
        "global_step": content["step"],
        "state_dict": content["adapter"]["tensors"],
        "hyper_parameters": {
            "name_or_path": config["base_model_name_or_path"],
            "lora": {"dropout": config["lora_dropout"]},
            "optimizer": identity["model.optimizer"],
            "quantization": identity["model.quantization"],
            **schedule,
        },
    }
