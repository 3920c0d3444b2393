"""The LightningModule: getting ready, the training step, evaluation and checkpoints.

A *step* is one optimizer step, and also one of Lightning's batches. A *pack* is one micro-batch:
some records in one row without padding, where those that begin alike share their first tokens.
"""

import inspect
import math
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast, get_args

import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from lit_sft.data.batches.loaders import EvalBatch, Step
from lit_sft.data.batches.packing import Pack
from lit_sft.device_memory import total_memory
from lit_sft.errors import UserError, one_of, require
from lit_sft.memory.budget import Budget, BudgetPlanner
from lit_sft.memory.estimate import ModelShape
from lit_sft.metrics.collection import MetricSpec, make_metrics, without_objects
from lit_sft.metrics.scoring import Scorer
from lit_sft.models.generation import Generation
from lit_sft.models.nn.head import Answers
from lit_sft.models.nn.quantization import Quantization
from lit_sft.models.precision import dtype_of
from lit_sft.models.pretrained.source import stop_tokens
from lit_sft.models.pretrained.vocabulary import parse_new_tokens
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import cpu_matmul
from lit_sft.ops.kernels import KernelChoice
from lit_sft.parallel import collectives
from lit_sft.parallel.base import PRECISION_NAMES, Parallelism, TrainingSettings
from lit_sft.storage.checkpoint import BASE, Checkpoint, CheckpointDict
from lit_sft.training import (
    auto,
    checks,
    choosing,
    evaluation,
    hyperparameters,
    schedulers,
    sizing,
    trainer_support,
)
from lit_sft.training.auto import Auto
from lit_sft.training.datamodule import SPLITS
from lit_sft.training.evaluation import Evaluation, Prediction
from lit_sft.training.finetuning import Finetuning, choose_method
from lit_sft.training.model_holder import IN_MEMORY
from lit_sft.training.module_state import ModuleState
from lit_sft.training.optimizers import OptimizerName, Schedule, make_optimizer, make_scheduler
from lit_sft.training.recovery import Recovery
from lit_sft.training.relay import Relay

RecomputeChoice = Literal["auto", "none", "selective", "full", "offload"]


class SFTModule(ModuleState):
    """The model, and how it learns.

    Args:
        name_or_path: A model's folder or hub name.
        adapter: A PEFT adapter to continue from, or to score.
        lora: The adapter to train.
        optimizer: AdamW, or plain SGD.
        learning_rate: The peak of the schedule. auto goes by the model's width and by what trains.
        weight_decay: On the trainable parameters, but not on the model's norms and biases.
        lr_schedule: What follows the warm-up.
        warmup_steps: Optimizer steps over which the rate rises from 0. A value below 1 is a
            fraction of all steps. auto is 5% of them, and at most 100.
        recompute: Saves memory by computing activations again: those of each MLP (selective) or
            of each layer (full). offload is full, with each layer's input kept in host memory.
            auto takes the fastest that fits. If memory runs out, a run recomputes more.
        quantization: nf4 keeps the frozen linear layers in four bits (QLoRA).
        generation: How to decode.
        kernels: compiled fuses the elementwise ops with torch.compile, and auto does so on GPUs
            only. plain takes each op's plain definition, attention's too.
        revision: A hub model's branch, tag or commit. By default the one that `adapter` names.
        finetuning: lora trains an adapter, and full the model's own weights.
        freeze: In a full run, patterns for the names of weights to leave as they are, such as
            embed_tokens or layers.[0-3].
        new_tokens: Tokens to add. Their rows start from the mean of the others, and are trained.
        metrics: Scores beside ROUGE and BLEU: exact-match, json-valid, json-match, or as
            MODULE.CLASS any torchmetrics class with update(predictions, references).
    """

    # Set by `setup`.
    recovery: Recovery  # it holds the budget
    stop_tokens: list[int]
    # Where these are auto, `choose_settings` makes them numbers.
    learning_rate: float
    warmup_steps: int | float

    def __init__(
        self,
        name_or_path: str = "baichuan-inc/Baichuan2-13B-Chat",
        *,
        adapter: str | None = None,
        lora: Lora = Lora(),  # noqa: B008
        optimizer: OptimizerName = "adamw",
        learning_rate: float | Auto = "auto",
        weight_decay: float = 0.0,
        lr_schedule: Schedule = "cosine",
        warmup_steps: int | float | Auto = "auto",
        recompute: RecomputeChoice = "auto",
        quantization: Quantization | None = None,
        generation: Generation = Generation(),  # noqa: B008
        kernels: KernelChoice = "auto",
        revision: str | None = None,
        finetuning: Finetuning = "lora",
        freeze: str | list[str] | None = None,
        new_tokens: list[str] | None = None,
        metrics: str | dict[str, Any] | list[MetricSpec] | None = None,
    ) -> None:
        lora = hyperparameters.as_dataclass(Lora, lora)
        method = choose_method(finetuning, lora, freeze, adapter, quantization)
        tokens = parse_new_tokens(new_tokens)
        super().__init__(name_or_path, revision, adapter, method, tokens, quantization, kernels)
        self.save_hyperparameters()
        self.hparams["metrics"] = without_objects(metrics)
        hyperparameters.keep_plain(self)
        auto.check_at_least(0, "model", learning_rate=learning_rate, weight_decay=weight_decay)
        auto.check_at_least(0, "model", warmup_steps=warmup_steps)
        require(warmup_steps != math.inf, "model.warmup_steps is infinite. Give a number of steps.")
        one_of(get_args(OptimizerName), "model", optimizer=optimizer)
        one_of(get_args(Schedule), "model", lr_schedule=lr_schedule)
        one_of(get_args(RecomputeChoice), "model", recompute=recompute)
        self.lora = lora
        self.optimizer = optimizer
        self.choices = auto.Choices()
        self.trained_new_tokens: auto.Choice | None = None  # what auto came to in the last `fit`
        self.learning_rate = cast(float, learning_rate)
        self.weight_decay = weight_decay
        self.lr_schedule = lr_schedule
        self.warmup_steps = cast(float, warmup_steps)
        self.recompute = recompute
        self.generation = hyperparameters.as_dataclass(Generation, generation)

        # One of Lightning's batches is a whole optimizer step, which `training_step` carries out.
        self.automatic_optimization = False
        self.train_loss = MeanMetric(nan_strategy="disable", sync_on_compute=False)
        self.metrics = make_metrics(metrics)  # of generated text
        self.scores: dict[str, float] = {}  # of the latest evaluation
        self.scoring: Scorer | None = None  # its records' own, on the first process
        self.generated_before: dict[int, Prediction] = {}  # by a stopped job that this one resumes
        self.relay: Relay | None = None  # to the callback that saves predictions, if there is one
        self.evaluation: Evaluation | None = None  # the one that is under way
        self._to_score: list[Prediction] = []

    # Getting ready

    def configure_callbacks(self) -> list[Callback]:
        """Lightning's own Trainer gets the callbacks that lit_sft's has from the start."""
        trainer_support.check_trainer(self.trainer)
        callbacks = trainer_support.missing_callbacks(self.trainer)
        trainer_support.hide_clip_value(self.trainer, callbacks)
        return callbacks

    def prepare_data(self) -> None:
        """On one process of each machine: find faults, and only then download the weights."""
        if self.is_loaded:
            return
        parallelism = trainer_support.parallelism_of(self.trainer)
        checks.check_data(self.source, self.data)
        self.choose_settings()
        lm = self.build(self._trainer_dtype, trains=self._is_fitting, preview=True)
        checks.check_no_other_trainable(self)
        checks.try_metrics(self.metrics, self.data)
        if self._is_fitting and not is_overridden("configure_optimizers", self, SFTModule):
            checks.check_schedule(self.trainer, self.lr_schedule, self.warmup_steps)
        parallelism.check(lm, self._recipe())
        room = total_memory(parallelism.device, self.trainer.num_devices)
        checks.warn_of_memory(self._planner(parallelism, ModelShape.of(lm), room))
        lm.loader.check_files()  # which downloads them
        self.check_base()

    def setup(self, stage: str) -> None:
        """On every process: make the empty model, and size the packs for the free memory."""
        trainer_support.complete(self.trainer, self.is_full)
        checks.check_data(self.source, self.data)
        self.choose_settings()
        checks.check_no_other_trainable(self)
        self.train_loss.reset()
        self._to_score.clear()
        self.generated_before, self.relay = {}, None
        self.evaluation = None
        self.stop_tokens = stop_tokens(self.source, self.data.format.eos_id)
        self._plan()

    def choose_settings(self) -> None:
        """Replace each auto that changes the result, here and in the Trainer, by its value."""
        trainer, data = self.trainer, self.data
        data.read_splits()
        if self._is_fitting:
            length = choosing.RunLength.of(trainer)
            trainer.fit_loop.max_epochs = length.choose_epochs(data)
            choosing.choose_for_training(self, data, length)
        else:
            choosing.choose_for_generation(self, data, [SPLITS[cast(str, trainer.state.fn)]])
        for owner in (self, data):  # a subclass may also have saved them again
            hyperparameters.keep_plain(owner)

    def use_stored(self, settings: dict[str, Any]) -> None:
        """Let a checkpoint's settings take the place of auto."""
        self.choices.stored = settings
        self.data.use_stored(settings)
        choosing.RunLength.of(self.trainer).choices.stored = settings

    def chosen_settings(self) -> dict[str, Any]:
        """The values of all settings that can be auto, by their config keys."""
        data = self.data
        return {
            "model.learning_rate": self.learning_rate,
            "model.warmup_steps": self.warmup_steps,
            "model.lora.dropout": self.lora.dropout,
            "model.generation.max_new_tokens": self.generation.max_new_tokens,
            "data.max_length": data.max_length,
            "data.max_prompt_length": data.max_prompt_length,
            "data.global_batch_size": data.global_batch_size,
            "data.rules_version": data.rules_version,
            "trainer.max_epochs": self.trainer.max_epochs,
        }

    def _plan(self) -> None:
        """The workload is what the job asks of memory; the budget is how it is cut to fit."""
        parallelism = trainer_support.parallelism_of(self.trainer)
        processes = self.trainer.num_devices
        self.prepare_model(parallelism, self._trainer_dtype, self._recipe(), processes)
        planner = self._planner(parallelism, self.shape, self._room, self.lm.kernels.versions)
        self.recovery = Recovery(planner, self.lm, parallelism)
        checks.log_model(self.source, self.lm, parallelism, self.trainer.world_size)
        if self._is_fitting:
            self.origin = IN_MEMORY  # from now on, no file holds the trainable values
            checks.warn_of_untraceable(planner.tracer)
            checks.log_budget(self.budget, planner.workload)

    @property
    def budget(self) -> Budget:
        """The size of packs and of the engine. The datamodule reads it."""
        return self.recovery.budget

    def configure_model(self) -> None:
        """Load the weights, unless they are loaded. With no Trainer, all go to `self.device`."""
        if not self.is_run_by_trainer:
            self.load_without_trainer()
            return
        require(
            hasattr(self, "recovery"),
            "Your setup leaves out SFTModule's. Add super().setup(stage).",
        )
        self.load(self.data.seed, self.budget.recompute, self.budget.tiles)
        if self._is_fitting:
            self.recovery.try_largest_pack()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = make_optimizer(self.optimizer, self.lm, self.learning_rate, self.weight_decay)
        checks.check_schedule(self.trainer, self.lr_schedule, self.warmup_steps)
        total_steps = self.trainer.estimated_stepping_batches
        scheduler = make_scheduler(self.lr_schedule, optimizer, self.warmup_steps, total_steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    # Training

    def training_step(self, step: Step, batch_idx: int = 0) -> dict[str, Any]:
        """One optimizer step. `step.packs` are this process's; every process has as many."""
        parallelism = self.parallelism
        # The step's loss is the mean over the answer tokens of all data-parallel ranks. Their
        # gradients get averaged, not summed, so the weight also has the number of those ranks.
        weight = parallelism.dims.data / step.answer_tokens

        # If memory runs out, the passes are repeated with smaller packs.
        total = self.recovery.run(step, partial(self._forward_and_backward, weight=weight))

        optimizer = cast(Optimizer, self.optimizers())
        learning_rate = optimizer.param_groups[0]["lr"]
        # Averages the ranks' gradients, unless the backward passes have; clips; steps; clears.
        grad_norm = parallelism.update(optimizer, self.trainer.gradient_clip_val)
        schedulers.step(self.trainer, self.global_step)

        mean_loss = self.trainer.strategy.reduce(total, reduce_op="mean") * weight
        self._log_step(mean_loss, learning_rate, grad_norm)
        return {
            "loss": mean_loss,
            "mean_loss": float(mean_loss),  # read from the device once, for all callbacks
            "learning_rate": learning_rate,
            "grad_norm": grad_norm,
        }

    def _forward_and_backward(self, packs: list[Pack], weight: float) -> Tensor:
        """Add `weight` times each pack's gradient to the parameters'. Returns the losses' sum."""
        parallelism, lm = self.parallelism, self.lm
        with cpu_matmul.at_full_speed(parallelism.device, lm.dtype), parallelism.step_context(lm):
            if parallelism.dims.pipeline > 1:
                # A pipeline interleaves the forward and backward passes in a loop of its own.
                return parallelism.run_pipeline(lm, packs, loss_of=self, weight=weight)
            total = torch.zeros((), device=self.device)
            for pack in packs:
                with self.recovery.running(pack), parallelism.accumulate(pack is packs[-1]):
                    loss = parallelism.forward(pack)  # calls `self.forward`
                    self.manual_backward(loss * weight)
                total += loss.detach()
                del loss  # its graph would hold on to memory during the next pack
            return total

    def forward(self, pack: Pack, inputs_embeds: Tensor | None = None) -> Tensor:
        """The sum of a pack's losses. A pipeline passes hidden states in as `inputs_embeds`."""
        answers = self.lm.answers(pack, inputs_embeds)
        losses = self.compute_loss(answers)
        if losses.shape != answers.targets.shape:
            raise UserError(
                f"compute_loss returned the shape {list(losses.shape)} for {len(answers.targets)} "
                "answer tokens. Return one loss for each; the step takes their mean."
            )
        return losses.sum()

    def compute_loss(self, answers: Answers) -> Tensor:
        """The training loss of each answer token of one pack. Override this to change it.

        Let a token's loss depend on its own sequence only: which ones share a pack changes with
        the devices. A process that has run out of records gets a dummy pack, with no answers.
        """
        return answers.cross_entropy()

    @property
    def overrides_loss(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not SFTModule.compute_loss

    def _log_step(self, loss: Tensor, learning_rate: float, grad_norm: float) -> None:
        self.train_loss.update(loss)
        self.log("loss", loss, prog_bar=True, logger=False)
        self.log("train/loss", self.train_loss.compute())  # the mean since the loggers' last entry
        self.log("train/learning_rate", learning_rate)
        self.log("train/grad_norm", grad_norm)
        self._log_step_number()
        interval = getattr(self.trainer, "log_every_n_steps", 0) or 1
        if self.global_step % interval == 0:
            self.train_loss.reset()

    def _log_step_number(self) -> None:
        """Loggers take this as the x of the entry. Their own count would start from 0."""
        self.log("step", float(self.global_step))

    # Evaluation

    def predict_step(self, batch: EvalBatch, batch_idx: int = 0) -> list[Prediction]:
        """Hand a batch to the engine. Returns the predictions that have finished meanwhile.

        The last step also returns those of the other processes, so that each gets all.
        """
        if batch.number == 0 or self.evaluation is None:
            self.evaluation = Evaluation(self)
        predictions = self.evaluation.step(batch)
        self._to_score += [p for p in predictions if p.reference or p.is_text]
        return predictions

    def validation_step(self, batch: EvalBatch, batch_idx: int = 0) -> Any:
        return self.predict_step(batch, batch_idx)

    def test_step(self, batch: EvalBatch, batch_idx: int = 0) -> Any:
        return self.predict_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._score()
        self.log_dict({f"val/{name}": value for name, value in self.scores.items()})
        if self._is_fitting:
            self._log_step_number()

    def on_test_epoch_end(self) -> None:
        self._score()
        self.log_dict({f"test/{name}": value for name, value in self.scores.items()})

    def on_predict_epoch_end(self) -> None:
        self._score()  # Lightning allows no `self.log` here

    def _score(self) -> None:
        require(
            self.evaluation is None or self.evaluation.is_gathered,
            "Your evaluation step has left out a batch, so some predictions are unfinished. Call "
            "super() for each, and use trainer.limit_*_batches to evaluate fewer.",
        )
        if self.evaluation:
            self.evaluation.close()
        self.evaluation = None  # which frees its KV cache
        self.scoring, self.scores = evaluation.score(
            self.metrics, self._to_score, self.trainer.strategy
        )
        self._to_score.clear()

    # Checkpoints. They hold the trainable parameters only: see ModuleState.

    def on_save_checkpoint(self, checkpoint: CheckpointDict) -> None:
        trained = self.current()
        if not self.is_full:  # the same tensors under both keys, so that they are stored once
            checkpoint["state_dict"].update(trained.tensors)
        optimizer, schedule, settings, identity = None, {}, {}, self.identity()
        if "optimizer_states" in checkpoint:  # not when only the weights are asked for
            optimizer = self.parallelism.read_optimizer(self.lm)
        if optimizer:
            schedule, settings = self.schedule_settings(), self.training_settings()
            identity |= self.data.identity()
        ours = Checkpoint(
            self.global_step,
            trained,
            optimizer,
            schedule,
            settings,
            identity,
            chosen={k: v for k, v in self.chosen_settings().items() if v not in ("auto", -1)},
        )
        ours.add_to(checkpoint)

    def on_load_checkpoint(self, checkpoint: CheckpointDict) -> None:
        """The optimizer and the position in the data are restored by callbacks/resuming.py."""
        if not self.is_run_by_trainer:  # `load_from_checkpoint` has taken the values already
            return
        strategy = self.trainer.strategy
        checkpoint.update(collectives.as_on_first_rank(strategy, checkpoint, checkpoint["step"]))
        ours = Checkpoint.of(checkpoint, str(self.trainer.ckpt_path))
        # Lightning's own Trainer reads a checkpoint only now, after `setup` has chosen anew.
        before = self.chosen_settings()
        self.use_stored(ours.chosen)
        self.choose_settings()
        if self.chosen_settings() != before:
            self._drop_model()
        self.check_checkpoint(ours)
        self.provenance = ours.weights.provenance
        start = self.start if self.is_full and self.is_loaded else None
        if start and start.digest() == ours.weights.digest():
            self.origin = ours.weights.label
            return  # the model was loaded from this very file
        # Under Lightning's own Trainer, the model was built before the checkpoint was read.
        self.start_from(ours.weights)
        if not self.is_loaded:
            self.data.read_splits()  # it may have brought new tokens
            self._plan()
            self.configure_model()

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.base.check_matches(checkpoint.weights)
        if self._is_fitting:
            checkpoint.check_resumable(self.identity() | self.data.identity())

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint."""
        identity: dict[str, Any] = {
            BASE: self.base.fingerprint,
            "model.quantization": self.quantization,
            "model.optimizer": self.optimizer,
        }
        if isinstance(self.method, Full):
            identity["model.freeze"] = list(self.method.freeze)
        return identity

    def schedule_settings(self) -> dict[str, Any]:
        return {
            "lr_schedule": self.lr_schedule,
            "learning_rate": self.learning_rate,
            "warmup_steps": self.warmup_steps,
            "total_steps": self.trainer.estimated_stepping_batches,
        }

    def training_settings(self) -> dict[str, Any]:
        """What else decides the result, a subclass's own arguments too. A resume may change it."""
        ours = inspect.signature(SFTModule).parameters
        return {
            "model.lora.dropout": self.lora.dropout,
            "model.weight_decay": self.weight_decay,
            "trainer.gradient_clip_val": trainer_support.max_grad_norm(self.trainer),
            "trainer.precision": PRECISION_NAMES[self._trainer_dtype],
            **{f"model.{name}": value for name, value in self.hparams.items() if name not in ours},
        }

    # What the hooks above take from the Trainer

    @property
    def _is_fitting(self) -> bool:
        return self.trainer.state.fn == "fit"

    @property
    def _trainer_dtype(self) -> torch.dtype:
        return dtype_of(self.trainer.precision, self.trainer.strategy.root_device.type)

    def _recipe(self) -> TrainingSettings | None:
        if not self._is_fitting:
            return None
        return TrainingSettings(
            global_batch_size=self.data.global_batch_size,
            micro_batch_size=self.data.micro_batch_size,
            optimizer=self.optimizer,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            lr_schedule=self.lr_schedule,
            warmup_steps=self.warmup_steps,
            max_grad_norm=trainer_support.max_grad_norm(self.trainer),
        )

    def _planner(
        self,
        parallelism: Parallelism,
        shape: ModelShape,
        room: int,
        kernel_versions: dict[str, str] | None = None,
    ) -> BudgetPlanner:
        data, recipe, device = self.data, self._recipe(), parallelism.device
        steps = data.step_maker_for(shape, device) if recipe else None
        workload = sizing.workload(self, data, steps)
        if recipe:
            workload = replace(workload, micro_batch_size=parallelism.micro_batch_size(recipe))
        build = partial(self.build, self._trainer_dtype, self._is_fitting, preview=True)
        tracer = sizing.tracer(self, build, device, kernel_versions)
        return BudgetPlanner(shape, tracer, parallelism.dims, workload, room)
