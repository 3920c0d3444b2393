"""The base of lit_sft's own strategies."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import pytorch as pl
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy
from torch.distributed import distributed_c10d
from torch.optim import Optimizer

from lit_sft.errors import at_least
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel import precision
from lit_sft.parallel.base import Parallelism
from lit_sft.storage import full_run
from lit_sft.storage.checkpoint import is_full


class SFTStrategy(Parallelism, Strategy):
    """Use as `class Mine(SFTStrategy, SomeLightningStrategy)`.

    Lightning's strategies each wrap, cast, move and save a model in a way of their own. Here the
    model is loaded where it belongs and all checkpoints are alike, so this class turns that off.
    """

    global_rank: int
    world_size: int

    # The plain Strategy's way to save and load: the module's state dict, in one file.
    restore_checkpoint_after_setup = False
    load_model_state_dict = Strategy.load_model_state_dict
    load_checkpoint = Strategy.load_checkpoint

    @property
    def strategy(self) -> Strategy:
        return self

    def make_precision_plugin(self, dtype: torch.dtype, device_type: str) -> Precision:
        return precision.plugin(dtype, device_type)

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        # DeepSpeed and device meshes make process groups of their own. Those take torch's default
        # timeout, and not that of the first group.
        timeout = getattr(self, "_timeout", None)
        if timeout is not None:
            at_least(1, "trainer.strategy", timeout=timeout.total_seconds())
            distributed_c10d.default_pg_timeout = timeout
            distributed_c10d.default_pg_nccl_timeout = timeout

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return nullcontext()

    def model_sharded_context(self) -> Any:
        return nullcontext()

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.model_to_device()
        if trainer.training:
            Strategy.setup_optimizers(self, trainer)

    def model_to_device(self) -> None:
        """A split model stays as it was loaded. The module's other parts are metrics and such."""
        assert self.lightning_module is not None
        for part in self.lightning_module.children():
            if self.holds_whole_model or not isinstance(part, CausalLM):
                part.to(self.root_device)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        module: Any = self.lightning_module
        return module.state_for_checkpoint()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        """A full run's tensors are gathered one by one, as the first process writes them."""
        Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)
        if is_full(checkpoint) and not self.is_global_zero and not self.holds_whole_model:
            full_run.read_every_tensor(checkpoint)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The module fills this in from `read_optimizer`."""
        return {}

    def teardown(self) -> None:
        """The model stays on its device. Lightning would copy all of it to host memory."""
        self.checkpoint_io.teardown()
