"""The LightningModule. It never asks which strategy it is under."""

import math
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from transformers import get_scheduler

from lit_sft.console import log
from lit_sft.data.batching import EvalBatch, Step
from lit_sft.data.dealing import Forest
from lit_sft.data.packing import Pack
from lit_sft.datamodule import SFTDataModule
from lit_sft.errors import at_least, require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.generation import Generation, generate, stop_tokens
from lit_sft.models.lora import Adapter, Lora
from lit_sft.models.quantization import Quantization
from lit_sft.models.source import at_revision
from lit_sft.ops.kernels import KernelChoice
from lit_sft.parallel import Engine
from lit_sft.parallel.budget import Budget, Budgeter, Workload, free_memory
from lit_sft.parallel.estimate import Shape


class SFTModule(LightningModule):
    """The model, and how it learns.

    Args:
        name_or_path: A model's folder or hub name.
        adapter: A PEFT adapter to continue from, or to score.
        lora: The adapter to train.
        optimizer: AdamW, or plain SGD.
        learning_rate: The peak of the schedule.
        weight_decay: On the adapter.
        lr_schedule: What follows the warm-up.
        warmup_steps: Optimizer steps over which the rate rises from 0; below 1, their share.
        recompute: Activations to drop and compute again, which saves memory: those of each MLP
            (selective), of each layer (full), or those with the rest in host memory (offload).
            auto takes the fastest that fits.
        quantization: nf4 keeps the frozen linear layers in four bits (QLoRA).
        generation: How to decode.
        kernels: compiled fuses the elementwise ops with torch.compile, and auto does so on GPUs
            only. plain takes each op's plain definition, attention's too.
        revision: A hub model's branch, tag or commit. By default the one that `adapter` names.
    """

    trainer: Any
    lm: CausalLM
    budget: Budget

    def __init__(
        self,
        name_or_path: str = "baichuan-inc/Baichuan2-13B-Chat",
        adapter: str | None = None,
        lora: Lora = Lora(),  # noqa: B008
        optimizer: Literal["adamw", "sgd"] = "adamw",
        learning_rate: float = 1e-5,
        weight_decay: float = 0.0,
        lr_schedule: Literal["cosine", "linear", "constant"] = "cosine",
        warmup_steps: int | float = 0,
        recompute: Literal["auto", "none", "selective", "full", "offload"] = "auto",
        quantization: Quantization | None = None,
        generation: Generation = Generation(),  # noqa: B008
        kernels: KernelChoice = "auto",
        revision: str | None = None,
    ) -> None:
        super().__init__()
        at_least(
            0,
            "model",
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
        )
        # One of Lightning's batches is a whole optimizer step, so its intervals count steps.
        self.automatic_optimization = False
        self.name_or_path, self.adapter, self.lora = name_or_path, adapter, lora
        self.optimizer, self.weight_decay = optimizer, weight_decay
        self.learning_rate = learning_rate
        self.lr_schedule, self.warmup_steps = lr_schedule, warmup_steps
        self.recompute, self.quantization, self.generation = recompute, quantization, generation
        self.kernels, self.source = kernels, at_revision(name_or_path, revision)

    @property
    def engine(self) -> Engine:
        return self.trainer.strategy

    @property
    def device(self) -> torch.device:
        """Lightning learns it from `to`, which is never called: weights are loaded in place."""
        return self.engine.root_device if self._trainer else super().device

    def build(self, dtype: torch.dtype, start: Adapter | None = None) -> None:
        """Make the model without weights, which checks the LoRA targets and the adapter."""
        if start is None and self.adapter:
            start = Adapter.load(self.adapter)
        self.lm = CausalLM(self.source, self.lora, start, dtype, self.quantization, self.kernels)
        if self.lm.slow_reason:
            log.warning(f"This model takes the slower, padded path: {self.lm.slow_reason}.")

    def identity(self) -> dict[str, Any]:
        """What a checkpoint's tensors and moments mean nothing without."""
        return {
            "model.name_or_path": self.lm.loader.fingerprint,
            "model.quantization": self.quantization,
            "model.optimizer": self.optimizer,
        }

    def schedule(self) -> dict[str, Any]:
        keys = ("lr_schedule", "learning_rate", "warmup_steps", "total_steps")
        return {key: getattr(self, key) for key in keys}

    def workload(self, data: SFTDataModule, training: bool) -> Workload:
        steps, longest = [], 0
        if training and "train" in data.splits:
            maker = data.step_maker(packed=not self.lm.slow_reason)
            steps, longest = maker.survey(), maker.longest
        elif training:  # `plan` without the data
            steps = [Forest.unshared(data.global_batch_size, data.max_length)]
            longest = data.max_length
        settings = (data.max_length, data.micro_batch_size, self.recompute, self.generation)
        return Workload(steps, longest, *settings)

    def budgeter(self, engine: Engine, data: SFTDataModule, training: bool, room: int) -> Budgeter:
        on_gpu = engine.root_device.type == "cuda"
        workload = self.workload(data, training)
        return Budgeter(Shape.of(self.lm), engine.spread, workload, room, on_gpu)

    def configure_model(self) -> None:
        data, engine = self.trainer.datamodule, self.engine
        # The kernels come first, since the plain ones need more memory.
        self.lm.choose_kernels(self.device, engine.gather_all)
        self._settle_budget(data, training=self.trainer.state.fn == "fit")
        engine.load(self.lm, self.lm.initial_adapter(data.seed))
        self.stop = stop_tokens(self.source, data.format.eos_id)

    def _settle_budget(self, data: SFTDataModule, training: bool) -> None:
        """All ranks must deal alike, so they all go by the fullest device."""
        room = min(self.engine.gather_all(free_memory(self.device, self.trainer.num_devices)))
        self.budget = self.budgeter(self.engine, data, training, room).budget()
        self.lm.recompute = self.budget.recompute
        if not training:
            return
        log.info(f"A micro-batch has up to {self.budget.tokens:,} tokens.")
        if self.recompute == "auto" and self.lm.recompute != "none":
            advice = " --data.micro_batch_size auto may avoid that work, with the same result."
            log.info(
                f"Memory is short, so model.recompute is {self.lm.recompute}."
                f"{'' if data.micro_batch_size == 'auto' else advice}"
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[self.optimizer]
        optimizer = kind(
            self.lm.adapter.values(), self.learning_rate, weight_decay=self.weight_decay
        )
        # The rate is a function of the step alone, so the schedule has no state to restore.
        name = self.lr_schedule.replace("constant", "constant_with_warmup")
        self.total_steps = self.trainer.estimated_stepping_batches
        require(
            self.total_steps > 0 or (self.lr_schedule == "constant" and self.warmup_steps % 1 == 0),
            "This schedule needs an end. Set trainer.max_epochs or max_steps.",
        )
        warmup = math.ceil(self.warmup_steps * (self.total_steps if self.warmup_steps < 1 else 1))
        self.rate_at = get_scheduler(name, optimizer, warmup, self.total_steps).lr_lambdas[0]
        return optimizer

    def forward(self, pack: Pack) -> Tensor:
        return self.lm(pack).sum()

    def training_step(self, step: Step) -> dict[str, float]:
        optimizer: Any = self.optimizers()
        rate = optimizer.param_groups[0]["lr"] = self.learning_rate * self.rate_at(self.global_step)
        loss = self.engine.accumulate(step)
        return {"mean_loss": loss, "learning_rate": rate, "grad_norm": optimizer.step()}

    def predict_step(self, batch: EvalBatch, batch_idx: int) -> list[tuple[int, str, float, int]]:
        """For every rank's records: index, prediction, summed loss and answer tokens."""
        pack, data = batch.pack.to(self.device), self.trainer.datamodule
        if self.generation.do_sample:  # a batch is the same on any number of ranks
            torch.manual_seed(data.seed + min(batch.indices, default=0))
        any_rank = self.engine.any_rank if self.engine.in_lockstep else None
        answers, losses = generate(self.lm, pack, self.generation, self.stop, any_rank)
        by_sample = losses.cpu().double().split(pack.answer_lengths)
        rows = [
            (index, data.format.decode(answer), float(loss.sum()), len(loss))
            for index, answer, loss in zip(batch.indices, answers, by_sample, strict=False)
        ]
        return [row for rows in self.engine.gather(rows) for row in rows]

    validation_step = test_step = predict_step  # type: ignore[assignment]
