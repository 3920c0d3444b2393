"""Lightning's Trainer, with lit_sft's defaults, strategies and precision."""

from typing import Any

import torch
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from lit_sft import cards
from lit_sft.callbacks.progress import ProgressBar
from lit_sft.console import out
from lit_sft.errors import UserError, at_least, require
from lit_sft.launchers import Launch, as_launched
from lit_sft.models.precision import default_device, dtype_of
from lit_sft.parallel import DDP, FSDP, DeepSpeed, Engine, SingleDevice

_BY_NAME: dict[str, Any] = {
    "ddp": DDP,
    "fsdp": FSDP,
    "deepspeed": DeepSpeed,
    **{f"deepspeed_stage_{n}": lambda n=n: DeepSpeed(n) for n in (1, 2, 3)},
}
# Lightning's options that would do nothing here, or harm: the value they keep, and what to use.
_FIXED = {
    "accumulate_grad_batches": (
        1,
        "It follows from data.global_batch_size and data.micro_batch_size; set those",
    ),
    "gradient_clip_algorithm": ("norm", "Gradients are clipped by their norm; leave it out"),
    "overfit_batches": (0, "Use data.max_samples"),
    "default_root_dir": (None, "Use --run DIR"),
}


class Trainer(pl.Trainer):
    """Lightning's options. A batch is an optimizer step here, so all intervals count steps.

    Args:
        precision: 32-true, bf16-mixed or 16-mixed. By default bf16 on GPUs that have it, fp16 on
            others, and fp32 on CPU. The adapter's master weights are always fp32.
        max_epochs: 5 by default, or no limit if max_steps is set.
        gradient_clip_val: The largest gradient norm. 0 is off.
    """

    strategy: Engine
    callbacks: list[Callback]

    def __init__(
        self,
        accelerator: str = "auto",
        strategy: str | Engine = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        max_epochs: int | None = None,
        gradient_clip_val: float | None = 1.0,
        log_every_n_steps: int = 5,
        num_sanity_val_steps: int = 0,
        callbacks: list[Callback] | Callback | None = None,
        **kwargs: Any,
    ) -> None:
        for key, (value, fix) in _FIXED.items():
            require(kwargs.pop(key, None) in (None, value), f"trainer.{key} cannot be set. {fix}.")
        at_least(0, "trainer", gradient_clip_val=gradient_clip_val)
        at_least(1, "trainer", log_every_n_steps=log_every_n_steps)
        callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or [])
        require(
            not any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
            "A ModelCheckpoint would save the frozen weights. Use the checkpoint.* keys.",
        )
        for callback in callbacks:
            if isinstance(callback, EarlyStopping):  # count before the checkpoint is written
                callback._check_on_train_epoch_end = False
        if accelerator == "auto":
            accelerator = default_device()
            cards.warn_of_unused_cards()
        if accelerator in ("cuda", "gpu"):
            cards.check_driver()
        launch = as_launched(devices, num_nodes)
        if max_epochs is None:
            max_epochs = 5 if kwargs.get("max_steps", -1) == -1 else -1
        in_steps = isinstance(kwargs.get("val_check_interval"), int)
        if in_steps and kwargs.get("check_val_every_n_epoch", 1) == 1:
            kwargs["check_val_every_n_epoch"] = None  # count on across epochs, as for checkpoints
        self.dtype = dtype_of(precision, accelerator)
        self.wants_logger = kwargs.get("logger") in (None, True)
        self.saves_checkpoints = kwargs.pop("enable_checkpointing", None) is not False
        bar = kwargs.pop("enable_progress_bar", None) is not False and out.is_terminal
        if bar and not any(
            isinstance(callback, pl.callbacks.ProgressBar) for callback in callbacks
        ):
            callbacks.append(ProgressBar())
        plugins = kwargs.pop("plugins", None) or []
        plugins = plugins if isinstance(plugins, list) else [plugins]
        if launch.environment and not any(isinstance(p, ClusterEnvironment) for p in plugins):
            plugins = [*plugins, launch.environment]
        engine = _engine(strategy, accelerator, launch)
        engine.max_grad_norm = gradient_clip_val or 0.0
        fixed: dict[str, Any] = {
            "logger": kwargs["logger"] if kwargs.get("logger") not in (None, True) else False,
            "enable_model_summary": False,
            "enable_checkpointing": False,
            "enable_autolog_hparams": False,
            "use_distributed_sampler": False,  # it would repeat records to even the ranks out
            "inference_mode": False,  # sharded weights are gathered in place
        }
        super().__init__(
            accelerator=accelerator,
            strategy=engine,
            devices=launch.devices,
            num_nodes=launch.num_nodes,
            max_epochs=max_epochs,
            log_every_n_steps=log_every_n_steps,
            num_sanity_val_steps=num_sanity_val_steps,
            callbacks=callbacks,
            enable_progress_bar=any(isinstance(c, pl.callbacks.ProgressBar) for c in callbacks),
            # The plain plugin does nothing: the model casts, and the engine scales the loss.
            plugins=[Precision(), *plugins],
            **kwargs | fixed,
        )
        if accelerator in ("cuda", "gpu"):
            cards.check_cards(torch.device("cuda", index) for index in self.device_ids)

    def seek(self, step: int) -> None:
        """Make the loops go on from `step`.

        Lightning would restore these counters from its own checkpoints, whose layout changes
        with its releases. Here they all follow from one number.
        """
        loop = self.fit_loop.epoch_loop
        self.fit_loop.setup_data()
        epoch, batch = divmod(step, int(self.num_training_batches))
        self.fit_loop.epoch_progress.increment_by(epoch)
        loop.batch_progress.increment_by(batch)
        loop.batch_progress.total.increment_by(step - batch)
        loop.manual_optimization.optim_step_progress.increment_by(step)
        loop.restarting = bool(batch)

    def validate_if_due(self) -> None:
        """Run the validation that follows the present step, which Lightning skips on a restart."""
        step, every = self.global_step, self.check_val_every_n_epoch
        epoch, batch = divmod(step - 1, int(self.num_training_batches))
        if not self.val_check_batch or (every and (epoch + 1) % every):
            return
        if (batch + 1 if every else step) % self.val_check_batch == 0:
            self.validating = True
            self.fit_loop.epoch_loop.val_loop.run()
            self.training = True


def _engine(strategy: str | Strategy, accelerator: str, launch: Launch) -> Engine:
    if isinstance(strategy, Engine):
        return strategy
    if strategy == "auto":
        # A bare Trainer knows how many devices the options mean.
        chosen = pl.Trainer(
            accelerator=accelerator,
            devices=launch.devices,
            num_nodes=launch.num_nodes,
            plugins=launch.environment,
            barebones=True,
        ).strategy
        return (
            SingleDevice(chosen.root_device) if isinstance(chosen, SingleDeviceStrategy) else DDP()
        )
    if strategy not in _BY_NAME:
        raise UserError(
            f"trainer.strategy is {strategy}. Choose one with a config: --config ddp, zero1, "
            "zero2, zero3, zero2_offload, zero3_offload, zero3_nvme, fsdp, tp or pp."
        )
    return _BY_NAME[strategy]()
