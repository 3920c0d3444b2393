"""`fit`, `validate`, `test` and `predict`: the checks that come first, then the Trainer's loop."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger

from lit_sft import files
from lit_sft.callbacks import report
from lit_sft.callbacks.evaluation import Evaluation
from lit_sft.callbacks.guards import FiniteGuard
from lit_sft.callbacks.interrupts import Interrupts
from lit_sft.callbacks.progress import Progress
from lit_sft.callbacks.saving import Saver, check_monitor
from lit_sft.callbacks.utilization import peak_flops
from lit_sft.checkpoint import Checkpoint
from lit_sft.console import log
from lit_sft.datamodule import SPLITS, SFTDataModule
from lit_sft.errors import require
from lit_sft.models.lora import Adapter
from lit_sft.module import SFTModule
from lit_sft.parallel.budget import capacity
from lit_sft.parallel.estimate import Shape
from lit_sft.run import Run
from lit_sft.trainer import Trainer


@dataclass
class Job:
    trainer: Trainer
    module: SFTModule
    data: SFTDataModule
    saver: Saver
    run: Run | None  # None makes a new one

    def prepare(self, stage: str, adapter: Adapter | None) -> None:
        """Find every fault that can be found without weights, before any process is started."""
        self.data.prepare(stage)
        self.module.build(self.trainer.dtype, adapter)
        self.trainer.strategy.check(self.module, self.data, training=stage == "fit")
        self._warn_of_memory(training=stage == "fit")

    def _warn_of_memory(self, training: bool) -> None:
        """Say that a model cannot fit before it is downloaded."""
        engine = self.trainer.strategy
        room = capacity(engine.root_device, self.trainer.num_devices)
        budgeter = self.module.budgeter(engine, self.data, training, room)
        budget = budgeter.budget()
        if not budgeter.fits(budget):
            log.warning(
                f"This job is unlikely to fit: it needs about "
                f"{budgeter.needs(budget).memory / 1e9:.1f} GB on a device that has "
                f"{room / 1e9:.1f} GB. `lit_sft plan` shows what does fit."
            )

    def _open_run(self, resumed_at: int | None = None) -> Run:
        if self.run is None:  # only the first process writes, so only it needs a folder
            first = self.trainer.is_global_zero
            self.run = Run.new(self.module.name_or_path) if first else Run(Path())
        if self.trainer.wants_logger:
            # After a resume, TensorBoard hides the steps that are taken again.
            purge = None if resumed_at is None else resumed_at + 1
            self.trainer.loggers = [
                TensorBoardLogger(
                    self.run.path, "", "", default_hp_metric=False, purge_step=purge, flush_secs=10
                )
            ]
        return self.run

    def fit(self, config: str, checkpoint: Checkpoint | None) -> None:
        trainer, module, data, saver = self.trainer, self.module, self.data, self.saver
        if self.run:
            self.run.refuse_overwriting(checkpoint)
        if checkpoint:
            data.key_scheme = checkpoint.key_scheme
        self.prepare("fit", checkpoint.adapter if checkpoint else None)
        for stopper in trainer.early_stopping_callbacks:
            check_monitor("Early stopping's monitor", stopper.monitor)
            require(
                "val" in data.splits,
                "Early stopping needs validation data. Set data.val or data.val_size.",
            )
        if checkpoint:
            checkpoint.refuse_changes(data.identity())
        identity = module.identity()  # this downloads the weights, once for all local processes
        if checkpoint:
            checkpoint.refuse_changes(identity)
        run = saver.run = self._open_run(checkpoint.step if checkpoint else None)
        saver.resume_from = checkpoint
        if trainer.is_global_zero:
            files.write(run.config_file, config)
            run.results_file.unlink(missing_ok=True)  # it marks a run as finished
            log.info(f"Run: {run.path}")
        self._describe()
        peak = peak_flops(module.lm, trainer.strategy.root_device, trainer.world_size)
        progress = Progress(Shape.of(module.lm), peak)
        resume = f"lit_sft fit --run {shlex.quote(str(run.path))} --ckpt_path last"
        if trainer.num_nodes > 1:
            resume += f" --trainer.num_nodes {trainer.num_nodes}"
        # In this order: nothing is saved after a bad step, and all state is current when it is.
        trainer.callbacks[:0] = [
            FiniteGuard(),
            progress,
            Evaluation(run.path / "validate", "val", "val"),
        ]
        trainer.callbacks += [saver, Interrupts(saver, resume)]
        trainer.fit(module, datamodule=data)
        if trainer.is_global_zero:
            report.finish_fit(saver, progress, progress.records / len(data.splits["train"]))

    def evaluate(self, stage: str, adapter: Adapter | None, base: bool) -> None:
        trainer, name = self.trainer, f"{stage}-base" if base else stage
        self.prepare(stage, adapter)
        self.module.identity()
        evaluation = Evaluation(self._open_run().path / name, SPLITS[stage], name)
        self._describe()
        # Early stopping belongs to `fit`, whose config this may be.
        others = [c for c in trainer.callbacks if c not in trainer.early_stopping_callbacks]
        trainer.callbacks = [evaluation, Interrupts(), *others]
        options = {"return_predictions": False} if stage == "predict" else {"verbose": False}
        getattr(trainer, stage)(self.module, datamodule=self.data, **options)
        if trainer.is_global_zero:
            report.finish_evaluation(evaluation)

    def _describe(self) -> None:
        lm, engine = self.module.lm, self.trainer.strategy
        log.info(
            f"{self.module.source}: {lm.frozen_size:,} parameters in "
            f"{str(lm.dtype).removeprefix('torch.')}, {lm.trained_size:,} in the adapter; "
            f"{engine.label} on {engine.world_size} × {engine.root_device.type}"
        )
