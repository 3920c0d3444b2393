"""When checkpoints are written, which are kept, and resuming from one."""

import time
from datetime import timedelta
from typing import Any, Literal

from lightning.pytorch.callbacks import Callback

from lit_sft import files
from lit_sft.checkpoint import Checkpoint
from lit_sft.console import log
from lit_sft.errors import at_least, require, suggest
from lit_sft.metrics import Scores
from lit_sft.models.lora import Adapter
from lit_sft.run import Run

MONITORS = [f"val/{name}" for name in ("loss", *Scores.names)]


class Saver(Callback):
    """Checkpoints. One is also written at each validation, and at the end.

    Args:
        every_n_train_steps: Optimizer steps between checkpoints. 0 is off.
        every_n_epochs: Epochs between checkpoints.
        train_time_interval: Time between checkpoints, as h:mm:ss.
        monitor: The validation score that decides best.ckpt.
        mode: Whether less or more is better. By default less for the loss, more for the others.
        save_top_k: Keep the latest so many, and the best so many. -1 keeps all.
        save_last: Keep a copy of the latest as last.ckpt.
    """

    state_key = "saver"
    run: Run
    resume_from: Checkpoint | None = None

    def __init__(
        self,
        every_n_train_steps: int = 800,
        every_n_epochs: int | None = None,
        train_time_interval: timedelta | None = None,
        monitor: str = "val/rouge-l",
        mode: Literal["min", "max"] | None = None,
        save_top_k: int = 3,
        save_last: bool = True,
    ) -> None:
        at_least(
            0, "checkpoint", every_n_train_steps=every_n_train_steps, every_n_epochs=every_n_epochs
        )
        at_least(-1, "checkpoint", save_top_k=save_top_k)
        require(save_top_k or save_last, "checkpoint.save_top_k 0 needs checkpoint.save_last true.")
        check_monitor("checkpoint.monitor", monitor)
        self.every_n_train_steps, self.every_n_epochs = every_n_train_steps, every_n_epochs
        self.interval, self.save_top_k, self.save_last = train_time_interval, save_top_k, save_last
        self.monitor, self.mode = monitor, mode or ("min" if monitor == "val/loss" else "max")
        self.scores: dict[int, dict[str, float]] = {}  # of each validated step
        self._saved_step, self._saved_at = -1, time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scores = state_dict["scores"]

    def ranking(self) -> list[int]:
        """The validated steps, best first."""
        sign = 1 if self.mode == "min" else -1
        return sorted(self.scores, key=lambda step: sign * self.scores[step][self.monitor])

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if (checkpoint := self.resume_from) is None:
            return
        trainer.strategy.restore_optimizer(checkpoint.optimizer)
        trainer.seek(checkpoint.step)
        for callback in trainer.callbacks:
            if state := checkpoint.callbacks.get(callback.state_key):
                callback.load_state_dict(state)
        log.info(f"Resuming at step {checkpoint.step} from {checkpoint.adapter.origin}")
        if checkpoint.key_scheme == "record":
            log.info("This run keeps the dropout it began with, so its records share no prefix.")
        if checkpoint.schedule != module.schedule():
            log.warning(f"The schedule was {checkpoint.schedule}, and is now {module.schedule()}.")
        if checkpoint.step not in self.scores:
            trainer.validate_if_due()
        if trainer.fit_loop.skip and not self.run.holds_results():
            self.save(trainer)  # no step is left to take, but a new folder needs its adapter

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        due = bool(self.every_n_train_steps) and trainer.global_step % self.every_n_train_steps == 0
        if self.interval:
            elapsed = time.monotonic() - self._saved_at
            due |= trainer.strategy.any_rank(elapsed >= self.interval.total_seconds())
        if due:
            self.save(trainer)

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        """Generation needs memory that training did not. If it fails, the steps are not lost."""
        if not trainer.sanity_checking and trainer.global_step != self._saved_step:
            self.save(trainer)

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if not trainer.sanity_checking:
            metrics = trainer.callback_metrics
            self.scores[trainer.global_step] = {name: float(metrics[name]) for name in MONITORS}
            self.save(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self.save(trainer)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step != self._saved_step:
            self.save(trainer)

    def save(self, trainer: Any) -> None:
        engine, module, step = trainer.strategy, trainer.lightning_module, trainer.global_step
        adapter = Adapter(module.lm.adapter_config, engine.adapter_tensors())
        require(
            all(tensor.isfinite().all() for tensor in adapter.tensors.values()),
            f"The adapter is not finite after step {step}. The run has stopped, and its "
            "checkpoints are untouched. Lower --model.learning_rate.",
        )
        checkpoint = Checkpoint(
            step,
            adapter,
            engine.save_optimizer(),
            module.schedule(),
            module.identity() | trainer.datamodule.identity(),
            {c.state_key: state for c in trainer.callbacks if (state := c.state_dict())},
            trainer.datamodule.key_scheme,
        )
        if trainer.is_global_zero:
            adapter.save(self.run.adapter_dir)
            if trainer.saves_checkpoints:
                self._write(checkpoint)
        engine.barrier()
        self._saved_step, self._saved_at = step, time.monotonic()

    def _write(self, checkpoint: Checkpoint) -> None:
        name, ranking = "step-{:08d}.ckpt".format, self.ranking()
        content, folder = checkpoint.to_bytes(), self.run.checkpoints
        # last.ckpt comes last: what it says of the others is then true, wherever a kill falls.
        wanted = {
            name(checkpoint.step): self.save_top_k,
            "best.ckpt": ranking[:1] == [checkpoint.step],
            "last.ckpt": self.save_last,
        }
        for file in filter(wanted.get, wanted):
            files.write(folder / file, content)
        if self.save_top_k > 0:
            earlier = sorted(
                p for p in folder.glob("step-*.ckpt") if p.name <= name(checkpoint.step)
            )
            for path in earlier[: -self.save_top_k]:
                if path.name not in map(name, ranking[: self.save_top_k]):
                    path.unlink()


def check_monitor(key: str, monitor: str) -> None:
    require(
        monitor in MONITORS,
        f"{key} is {monitor}, which is not logged.{suggest(monitor, MONITORS)} "
        f"Use one of {', '.join(MONITORS)}.",
    )
