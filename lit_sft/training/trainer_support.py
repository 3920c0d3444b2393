"""What SFTModule needs of a Trainer, be it lit_sft's or Lightning's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from lit_sft.errors import UserError, require
from lit_sft.parallel.base import Parallelism, SFTStrategy
from lit_sft.parallel.ddp import LightningStrategyAdapter
from lit_sft.storage import checkpoint as checkpoint_files
from lit_sft.storage.run.folder import read_checkpoint
from lit_sft.training.callbacks.compatibility import ManualOptimization
from lit_sft.training.callbacks.guards import FiniteGuard
from lit_sft.training.callbacks.provenance import TrackProvenance
from lit_sft.training.callbacks.resuming import Resume
from lit_sft.training.datamodule import SFTDataModule

C = TypeVar("C", bound=Callback)

_NEEDED = (FiniteGuard, Resume, TrackProvenance, ManualOptimization)
_USE_OURS = "Use lit_sft.Trainer, which takes the same arguments"


class CheckpointFiles(TorchCheckpointIO):
    """Never leaves half a file, never runs pickled code, and reads every released version."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" not in str(path):
            checkpoint_files.write(Path(path), checkpoint)
            return
        require(
            checkpoint_files.finetuning_of(checkpoint).fits_in_memory,
            f"A full run's checkpoint cannot be written to {path}. Give a folder on a disk.",
        )
        super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)


def find(callbacks: list[Callback], kind: type[C]) -> C | None:
    return next((callback for callback in callbacks if isinstance(callback, kind)), None)


def check_trainer(trainer: pl.Trainer) -> None:
    """Refuses a Trainer that cannot run the module."""
    parallelism_of(trainer)
    datamodule_of(trainer)
    require(
        trainer.gradient_clip_algorithm in (None, "norm"),
        "trainer.gradient_clip_algorithm cannot be set. Gradients are clipped by their norm.",
    )


def missing_callbacks(trainer: pl.Trainer) -> list[Callback]:
    """Those that the module needs, and that the Trainer does not have yet."""
    return [kind() for kind in _NEEDED if not find(_callbacks(trainer), kind)]


def hide_clip_value(trainer: pl.Trainer, added: Sequence[Callback] = ()) -> None:
    """Until `setup`. `added` are callbacks that the Trainer is about to get."""
    manual = find([*_callbacks(trainer), *added], ManualOptimization)
    assert manual is not None
    manual.hide_clip_value(trainer)


def complete(trainer: pl.Trainer, is_full: bool) -> None:
    """Once the Trainer has those callbacks: put them in order, and give it our checkpoint files."""
    require(
        all(find(_callbacks(trainer), kind) for kind in _NEEDED),
        "Your configure_callbacks leaves out SFTModule's. Add super().configure_callbacks().",
    )
    # These go to the front, so that the user's callbacks see restored, finite and current state.
    first = Resume | FiniteGuard | TrackProvenance
    _callbacks(trainer).sort(key=lambda callback: not isinstance(callback, first))
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # not if the user chose another
        trainer.strategy.checkpoint_io = CheckpointFiles()
    plugin = trainer.strategy.checkpoint_io
    require(
        not is_full or isinstance(plugin, CheckpointFiles),
        f"{type(plugin).__name__} cannot write a full run, whose tensors are gathered one by one "
        "as they are written. Leave that plugin out.",
    )


def parallelism_of(trainer: pl.Trainer) -> Parallelism:
    from lit_sft.training.trainer import Trainer  # which imports this file

    strategy = trainer.strategy
    if isinstance(trainer, Trainer):
        return trainer.strategy
    # DeepSpeedStrategy is a subclass of DDPStrategy.
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(
        strategy, DeepSpeedStrategy | SFTStrategy
    ):
        raise UserError(
            f"Lightning's own Trainer runs SFTModule on one device or with its DDPStrategy, and "
            f"not with {type(strategy).__name__}. {_USE_OURS}."
        )
    require(
        trainer.precision not in ("bf16-true", "16-true"),
        f"With precision {trainer.precision}, Lightning's own Trainer would train in half "
        "precision, where small updates are lost. Give bf16-mixed or 16-mixed.",
    )
    return LightningStrategyAdapter(strategy)


def datamodule_of(trainer: pl.Trainer) -> SFTDataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, SFTDataModule):
        raise UserError("SFTModule needs an SFTDataModule, as in trainer.fit(model, data).")
    return data


def max_grad_norm(trainer: pl.Trainer) -> float:
    """`gradient_clip_val`, also while it is hidden."""
    manual = find(_callbacks(trainer), ManualOptimization)
    hidden = manual.hidden_clip_value if manual else None
    return trainer.gradient_clip_val or hidden or 0.0


def _callbacks(trainer: pl.Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]
