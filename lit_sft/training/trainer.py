"""Lightning's Trainer, with lit_sft's defaults, strategies and run folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn

from lit_sft import gpus
from lit_sft.console import log, show_log
from lit_sft.device_memory import NeedsSmallerBudget
from lit_sft.errors import UserError, require
from lit_sft.files import CannotWrite
from lit_sft.metrics.rewards import RewardFailed
from lit_sft.models.precision import dtype_for_model, dtype_of
from lit_sft.models.trained import FULL
from lit_sft.parallel.base import SFTStrategy
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.storage.run.folder import Run, read_checkpoint
from lit_sft.training import lightning_compat, loggers, trainer_options
from lit_sft.training.auto import Auto, Choices
from lit_sft.training.callbacks import monitors
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.resume_advice import how_to_recover, how_to_resume, how_to_retry
from lit_sft.training.callbacks.run_folder import RunFolder
from lit_sft.training.callbacks.stopping import EndAllRanks
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.job import NO_LIMIT
from lit_sft.training.launchers import as_launched
from lit_sft.training.module import SFTModule

T = TypeVar("T")
CheckpointPath = str | Path | None
# A count of batches, or a share of them. Lightning's own annotation can come out as `float | int`,
# depending on what was imported before it, and the command line would then read 1 as "all".
CountOrShare = int | float | None


class Trainer(pl.Trainer):
    """Lightning's options. A batch is an optimizer step here, so all intervals count steps.

    Args:
        strategy: One of lit_sft.parallel, or Lightning's name or class for DDP, DeepSpeed or FSDP.
        precision: 32-true, bf16-mixed or 16-mixed. By default bf16 on GPUs that have it, fp16 on
            others, and fp32 on CPU or where the model would overflow in fp16. The trainable
            parameters' master weights are always fp32.
        max_epochs: auto takes enough for about 100 steps, or sets no limit if max_steps is set.
        gradient_clip_val: The largest gradient norm. 0 is off.
        run: The run folder. By default a new one in logs/, under `default_root_dir`.
        logger: wandb, mlflow, swanlab or csv, or a list of them, beside TensorBoard. One of
            Lightning's loggers alone takes TensorBoard's place, and false logs nowhere.
        val_check_interval: Validate after this many steps, this share of an epoch, or this time.
        limit_train_batches: Use only this many steps of an epoch, or as 0.1, this share.
        limit_val_batches: The same for validation. 0 turns it off.
        limit_test_batches: The same for `test`.
        limit_predict_batches: The same for `predict`.
    """

    strategy: SFTStrategy
    callbacks: list[Callback]
    datamodule: SFTDataModule
    log_every_n_steps: int

    def __init__(
        self,
        accelerator: str = "auto",
        strategy: str | Strategy = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        max_epochs: int | Auto | None = "auto",
        max_steps: int = -1,
        gradient_clip_val: float | None = 1.0,
        log_every_n_steps: int = 5,
        num_sanity_val_steps: int = 0,
        callbacks: list[Callback] | Callback | None = None,
        run: str | os.PathLike[str] | None = None,
        *,
        logger: Logger | bool | str | list[Logger | str] | None = None,
        val_check_interval: CountOrShare | str | timedelta | dict[str, int] = None,
        limit_train_batches: CountOrShare = None,
        limit_val_batches: CountOrShare = None,
        limit_test_batches: CountOrShare = None,
        limit_predict_batches: CountOrShare = None,
        **kwargs: Any,
    ) -> None:
        kwargs |= {
            "logger": logger,
            "val_check_interval": val_check_interval,
            "limit_train_batches": limit_train_batches,
            "limit_val_batches": limit_val_batches,
            "limit_test_batches": limit_test_batches,
            "limit_predict_batches": limit_predict_batches,
        }
        given = {
            "accelerator": accelerator,
            "strategy": strategy,
            "devices": devices,
            "num_nodes": num_nodes,
            "precision": precision,
            "max_epochs": max_epochs,
            "max_steps": max_steps,
            "gradient_clip_val": gradient_clip_val,
            "log_every_n_steps": log_every_n_steps,
            "num_sanity_val_steps": num_sanity_val_steps,
        } | kwargs
        trainer_options.check_options(given)
        if not log.hasHandlers():  # the program has not set logging up in its own way
            show_log()
        self.extras = lightning_compat.TrainerExtras(not isinstance(max_epochs, int), Choices())
        self._trained_module: SFTModule | None = None
        self._given_precision = precision

        accelerator = trainer_options.choose_accelerator(accelerator)
        launch = as_launched(devices, num_nodes, accelerator)
        chosen = trainer_options.choose_strategy(strategy, accelerator, launch)
        precision_plugin = chosen.make_precision_plugin(
            dtype_of(precision, accelerator), accelerator
        )
        callbacks = trainer_options.with_our_callbacks(callbacks, given, run)
        counts_steps = isinstance(val_check_interval, int)
        if counts_steps and kwargs.get("check_val_every_n_epoch", 1) == 1:
            kwargs["check_val_every_n_epoch"] = None  # count on across epochs, as for checkpoints
        if loggers.check_names(logger):
            kwargs["logger"] = False  # RunFolder makes those, once there is a folder
        kwargs |= {
            "plugins": trainer_options.with_our_plugins(
                kwargs.get("plugins"), precision_plugin, launch
            ),
            "enable_progress_bar": any(isinstance(c, pl.callbacks.ProgressBar) for c in callbacks),
            "enable_checkpointing": True,  # RunCheckpoint always runs, to write adapter/ or model/
            "max_time": None,  # the callback TimeLimit has it
            "enable_model_summary": False,
            "inference_mode": False,  # sharded weights are gathered in place
        }
        super().__init__(
            accelerator=accelerator,
            strategy=chosen,
            devices=launch.devices,
            num_nodes=launch.num_nodes,
            max_epochs=max_epochs if isinstance(max_epochs, int) else NO_LIMIT,  # until resolved
            max_steps=max_steps,
            gradient_clip_val=gradient_clip_val,
            log_every_n_steps=log_every_n_steps,
            num_sanity_val_steps=num_sanity_val_steps,
            callbacks=callbacks,
            **kwargs,
        )
        if accelerator == "cuda":
            gpus.check_architectures(torch.device("cuda", index) for index in self.device_ids)

    @property
    def run(self) -> Run | None:
        """The run folder. If it was not named, the first job makes one."""
        return self.callback(RunFolder).run

    def callback(self, kind: type[T]) -> T:
        """One of the callbacks that this Trainer always has."""
        found = lightning_compat.find_callback(self, kind)
        assert found is not None
        return found

    # Each of the four loops is Lightning's own, inside `_job`.

    def fit(
        self,
        model: pl.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: pl.LightningDataModule | None = None,
        ckpt_path: CheckpointPath = None,
        weights_only: bool | None = None,
    ) -> None:
        require(val_dataloaders is None, "Give validation data as SFTDataModule(val=...).")
        with self._job("fit", model, datamodule or train_dataloaders, ckpt_path) as arguments:
            super().fit(**arguments)

    def validate(
        self,
        model: pl.LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: CheckpointPath = None,
        verbose: bool = True,
        datamodule: pl.LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> Any:
        with self._job("validate", model, datamodule or dataloaders, ckpt_path) as arguments:
            return super().validate(**arguments, verbose=verbose)

    def test(
        self,
        model: pl.LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: CheckpointPath = None,
        verbose: bool = True,
        datamodule: pl.LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> Any:
        with self._job("test", model, datamodule or dataloaders, ckpt_path) as arguments:
            return super().test(**arguments, verbose=verbose)

    def predict(
        self,
        model: pl.LightningModule | None = None,
        dataloaders: Any = None,
        datamodule: pl.LightningDataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: CheckpointPath = None,
        weights_only: bool | None = None,
    ) -> Any:
        with self._job("predict", model, datamodule or dataloaders, ckpt_path) as arguments:
            return super().predict(**arguments, return_predictions=return_predictions)

    @contextmanager
    def _job(
        self, stage: str, model: Any, data: Any, ckpt_path: CheckpointPath
    ) -> Iterator[dict[str, Any]]:
        ending = self.callback(EndAllRanks)
        try:
            yield self._begin(stage, model, data, ckpt_path)
        except NeedsSmallerBudget as error:
            message = f"{error.reason} {how_to_retry(self, stage, error.options)}".strip()
            ending.announce(message)
            raise UserError(message) from error.__cause__
        except RewardFailed as error:
            if not (stage == "fit" and self.global_step):
                raise
            saved = f"Step {self.global_step} is saved. {how_to_resume(self)}"
            raise RewardFailed(f"{error}\n{saved}") from error.__cause__
        except CannotWrite as error:
            if not (error.disk_is_full and stage == "fit" and self.run):
                raise
            raise UserError(f"{error} {how_to_recover(self)}") from error
        finally:
            ending.stop_watching()
            self.callback(RunFolder).unlock()

    def _begin(
        self, stage: str, model: Any, data: Any, ckpt_path: CheckpointPath
    ) -> dict[str, Any]:
        """Read the checkpoint and look for mistakes, before any other process is started."""
        if model is None:  # as in Lightning, use the previous model with its best checkpoint
            model, ckpt_path = self.lightning_module, ckpt_path or "best"
        if not isinstance(model, SFTModule):
            raise UserError(f"lit_sft's Trainer runs an SFTModule, not a {type(model).__name__}.")
        self.datamodule = data or self.datamodule
        data = lightning_compat.datamodule_of(self)
        data.forget_splits()  # an earlier job that was refused may have left them
        # The strategy serves one module at a time, and may hold the previous module's weights.
        previous = self.lightning_module
        if previous is not model and isinstance(previous, SFTModule) and previous.runs_on(self):
            previous.unload()
        # A folder that does not exist yet is locked in `setup`, so a refused job leaves none.
        if self.run and self.run.path.exists() and self.is_global_zero:
            self.callback(RunFolder).lock(self.run, stage, bool(ckpt_path) or model.is_tuned)

        path = self._find_checkpoint(stage, ckpt_path) if ckpt_path else None
        self.extras.checkpoint = None
        if path:  # it decides which parameters train, so it is read before the model is built
            self.extras.checkpoint = Checkpoint.of(read_checkpoint(path), path, model.base.source)
            model.start_from(self.extras.checkpoint.weights)
        if stage == "fit":
            monitors.check_names(self, model, self.callback(RunCheckpoint).monitor)
            self._refuse_overwriting(model, path)
        self._choose_precision(model)

        model.trainer = data.trainer = self
        self.state.fn = TrainerFn(stage)
        if self._starts_other_processes:
            # Lightning calls these again, but only once all processes have started and joined.
            self.strategy.connect(model)
            data.prepare_data()
            model.prepare_data()
        lightning_compat.missing_callbacks(self)  # a subclass may skip this in its own hook
        return {"model": model, "datamodule": data, "ckpt_path": path}

    def _choose_precision(self, model: SFTModule) -> None:
        """The default depends on the model, which was not known when the plugin was made."""
        device = self.strategy.root_device.type
        dtype = dtype_for_model(model.base.source, self._given_precision, device)
        if dtype != dtype_of(self.precision, device):  # or else fp16's loss scale is kept
            self.strategy.precision_plugin = self.strategy.make_precision_plugin(dtype, device)

    def _refuse_overwriting(self, model: SFTModule, checkpoint: str | None) -> None:
        if self.global_step > 0 and checkpoint is None:  # a second `fit` goes on in the same run
            require(
                model is self._trained_module,
                "This Trainer has trained another module, and would go on with that module's run "
                "and step count. Make a new Trainer.",
            )
        elif self.run:
            self.run.refuse_overwriting(checkpoint)
            if model.finetuning == FULL.name:
                self.run.refuse_replacing_model()
        self._trained_module = model

    def _find_checkpoint(self, stage: str, ckpt_path: str | Path) -> str | None:
        if stage == "fit" and self.run and self.run.resumes_from_start(ckpt_path):
            return None
        best = getattr(self.checkpoint_callback, "best_model_path", "")
        if ckpt_path == "best" and best:
            return best
        if ckpt_path not in ("last", "best"):
            return str(ckpt_path)
        if self.run is None:
            raise UserError(
                f"This Trainer has no run yet, so no {ckpt_path} checkpoint. Name the run with "
                "Trainer(run=...), or give a checkpoint's file."
            )
        return str(self.run.checkpoint(ckpt_path))

    @property
    def _starts_other_processes(self) -> bool:
        environment = getattr(self.strategy, "cluster_environment", None)
        return environment is not None and not environment.creates_processes_externally
