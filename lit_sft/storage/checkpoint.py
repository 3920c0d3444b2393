"""The checkpoint format: a Lightning checkpoint with some keys of our own.

It holds unsharded tensors under stable names, so any strategy can read what another wrote. A LoRA
run's checkpoint is written by `torch.save`. A full run's is too large for that: see full_run.py.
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
from lit_sft.models.trained import FULL, LORA, Finetuning, Provenance, TunedWeights
from lit_sft.models.tuning import adapter_names
from lit_sft.storage import full_run, old_formats
from lit_sft.storage import reference as reference_files
from lit_sft.storage.tensor_file import Damaged, is_tensor_file

FORMAT = "lit_sft"
VERSION = 3  # when you raise this, add a conversion to old_formats.py
# Keys of `identity`
BASE = "model.name_or_path"
TRAIN_TOKENS = "data.train (as cut by data.max_length and data.max_samples)"
OBJECTIVE = "model.objective"
SHARES = "data.train's weights (in records of an epoch)"
# The option that starts a new run from the folder that a run has saved
START_OPTION = {LORA: "--model.adapter", FULL: "--model.name_or_path"}
_IS_FOLDER = 0x10  # a bit in the attributes of a zip entry

CheckpointDict = dict[str, Any]  # everything in a checkpoint file: Lightning's keys and ours


@dataclass
class OptimizerState:
    updates: int = 0  # fewer than the steps, if fp16 skipped some
    moments: dict[str, Tensors] = field(default_factory=dict)  # such as moments["exp_avg"][name]
    loss_scale: float | None = None
    clean_steps: int = 0  # without an overflow, since the loss scale last changed

    def by_parameter(self) -> dict[str, dict[str, Tensor]]:
        """The state in torch's layout, but keyed by each parameter's name instead of its index."""
        state: dict[str, dict[str, Tensor]] = {}
        for kind, tensors in self.moments.items():
            for name, tensor in tensors.items():
                state.setdefault(name, self.step_entry())[kind] = tensor
        return state

    def step_entry(self) -> dict[str, Tensor]:
        """Optimizers such as Adam keep the number of updates in each parameter's state."""
        return {"step": torch.tensor(float(self.updates))} if self.updates else {}


@dataclass
class Checkpoint:
    """lit_sft's own keys of a checkpoint."""

    step: int  # also the position in the data, and in the schedule
    weights: TunedWeights
    optimizer: OptimizerState | None  # None if only the weights were saved
    schedule: dict[str, Any]
    settings: dict[str, Any]  # settings that affect the result, but that a resume may change
    identity: dict[str, Any]  # what a resume must not change, by the config key that sets it
    auto_settings: dict[str, Any]  # the value of each setting that can be `auto`, by config key

    @classmethod
    def of(cls, content: CheckpointDict, path: str, base: str | None = None) -> "Checkpoint":
        """If `base` names the base model, weights and moments get its current layer names."""
        # A user's own CheckpointIO may have read the file, and then it has not been upgraded yet.
        content = old_formats.upgrade_checkpoint(content)
        step, identity = content["step"], content["identity"]
        reference = reference_files.from_checkpoint(content.get("reference"))
        provenance = Provenance(
            identity[BASE],
            step,
            identity.get(TRAIN_TOKENS),
            content["thinks"],
            identity.get(OBJECTIVE, "SFT"),
            reference.name if reference else None,
        )
        stored = content[finetuning_of(content).product]
        weights = TunedWeights(**stored, path=path, provenance=provenance, reference=reference)
        optimizer = OptimizerState(**content["optimizer"]) if content["optimizer"] else None
        if base:
            weights = adapter_names.convert_adapter(weights, base)
        if base and optimizer:
            moments = optimizer.moments.items()
            optimizer.moments = {
                kind: adapter_names.convert_moments(each, base) for kind, each in moments
            }
        schedule, settings = content["schedule"], content["settings"]
        return cls(step, weights, optimizer, schedule, settings, identity, content["auto_settings"])

    @classmethod
    def load(cls, path: str | Path) -> "Checkpoint":
        """Read a file, and verify every byte of it."""
        content = read(path)
        if finetuning_of(content) == FULL:  # its tensors are verified only as they are read
            full_run.verify_tensors(content)
        return cls.of(content, str(path))

    def add_to(self, content: CheckpointDict) -> None:
        """Add our keys to Lightning's checkpoint."""
        content.update(vars(self), thinks=self.weights.thinks, format=FORMAT, version=VERSION)
        weights = content.pop("weights")
        content[weights.finetuning.product] = {"config": weights.config, "tensors": weights.tensors}
        if weights.reference:
            content["reference"] = reference_files.to_checkpoint(weights.reference)
        content["optimizer"] = dict(vars(self.optimizer)) if self.optimizer else None
        content.pop("optimizer_states", None)
        # torch.save stores a tensor only once, even under two keys. A full run's file would not.
        if weights.finetuning == FULL:
            for name in weights.tensors:
                content["state_dict"].pop(name, None)
            return
        content["state_dict"].update(weights.tensors)
        if self.optimizer:
            content["optimizer_states"] = [{"state": self.optimizer.by_parameter()}]

    def check_resumable(self, identity: dict[str, Any]) -> None:
        """Refuse to resume in a job whose `identity` differs from this checkpoint's.

        The base model is checked separately, because it can have more than one valid fingerprint.
        """
        require(
            self.optimizer,
            f"{self.weights.label} holds no optimizer state, so it cannot be resumed. Start a new "
            "run from it with SFTModule.load_from_checkpoint.",
        )
        changes = []
        for key, stored in self.identity.items():
            if key == BASE or identity.get(key, stored) == stored:
                continue
            if len(str(stored)) > 32:  # a digest, which would tell the reader nothing
                changes.append(f"{key} is not what it was")
            else:
                changes.append(f"{key} was {stored}, and is {identity[key]}")
        finetuning = self.weights.finetuning
        require(
            not changes,
            f"{self.weights.label} belongs to another job: {'; '.join(changes)}.\n"
            "Change that back, or start a new run from it with "
            f"{START_OPTION[finetuning]} RUN/{finetuning.product}.",
        )


def finetuning_of(content: CheckpointDict) -> Finetuning:
    """A checkpoint that is not lit_sft's counts as LoRA, so that torch writes it."""
    return FULL if content.get("format") == FORMAT and LORA.product not in content else LORA


def write(path: Path, content: CheckpointDict) -> None:
    if finetuning_of(content) == FULL:
        full_run.write_checkpoint(path, content)
    else:
        files.write(path, _to_bytes(content))


def duplicate(source: Path, path: Path) -> None:
    """A full run's checkpoint is hard-linked. A LoRA run's is small, so it is copied, which leaves
    one file intact if the other gets damaged."""
    if is_tensor_file(source):
        files.link(source, path)
    else:
        files.write(path, source.read_bytes())


def _to_bytes(content: CheckpointDict) -> bytes:
    buffer = io.BytesIO()
    # The user's program may have turned torch's checksums off.
    with serialization.config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(content, buffer)
    buffer.seek(0)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    require(
        not foreign,
        f"The checkpoint would hold {', '.join(foreign)}, which could not be loaded safely. A "
        "state_dict or on_save_checkpoint may add only tensors, numbers, strings, lists and dicts.",
    )
    return buffer.getvalue()


def read(path: str | Path, advise: Callable[[], str] = str) -> CheckpointDict:
    """Read a file of any released version into the current format. No pickled code runs.

    A full run's tensors are checked only when they are used. `advise` then returns the fix.
    """
    local = Path(path).expanduser()
    if local.is_file() and is_tensor_file(local):
        content = full_run.read_checkpoint(local, advise)
    else:
        content = _load_with_torch(path)
    require(
        isinstance(content, dict) and content.get("format") == FORMAT,
        f"{path} is not a lit_sft checkpoint. For a PEFT adapter, use --model.adapter.",
    )
    version = content["version"]
    require(version <= VERSION, f"{path} has format version {version}. Upgrade lit_sft.")
    return old_formats.upgrade_checkpoint(content)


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
        except Exception as error:  # on a damaged file, zipfile and torch can raise anything
            raise_if_out_of_memory(error)
            reason = first_line(error)[:100].rstrip(". ")
            raise Damaged(f"{path} is damaged, or is not a checkpoint ({reason}).") from error


def _verify(file: IO[bytes]) -> None:
    """The file is a zip archive with a CRC-32 for each entry, which torch itself never checks."""
    with zipfile.ZipFile(file) as archive:
        damaged = archive.testzip()
        # No CRC covers this bit. torch would skip such an entry, and leave its tensor unset.
        folders = [part.filename for part in archive.infolist() if part.external_attr & _IS_FOLDER]
    if damaged or folders:
        raise zipfile.BadZipFile(f"{damaged or folders[0]} in it fails its checksum")
    file.seek(0)
