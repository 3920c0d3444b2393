"""The LightningModule. Its hooks drive the plain objects that do the work.

    Job         what to do: the model, the data and the settings, with each `auto` resolved
    Learner     the loaded model, and what it has learned
    MemoryPlan  how large a micro-batch may be
    Criterion   what the objective needs beside a step's passes, and its scores
    Evaluator   generates for one split, and scores it

A *step* is one optimizer step, and also one of Lightning's batches. A *pack* is one micro-batch.
A *collective* is a call that every process must make.

A job takes its weights from the first source that exists:

1. the checkpoint that `ckpt_path` names. lit_sft's Trainer passes its weights to `start_from`
   before `setup`. Lightning's own Trainer reads it only afterwards, in `on_load_checkpoint`;
2. what the module has from an earlier job, `load_from_checkpoint` or `load_state_dict`;
3. `adapter`;
4. the seed, from which a new run's first values follow.

A resumed `fit` then gets its optimizer and its position in `restore_training_state`.

A new loss is an `Objective`, in lit_sft/objectives/. A new strategy implements `Parallelism`, in
lit_sft/parallel/.
"""

import gc
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MeanMetric

from lit_sft.console import warn_once
from lit_sft.data.batches.loaders import EvalBatch, Step
from lit_sft.data.batches.packing import Pack
from lit_sft.data.records.record import PREFERENCE_KINDS
from lit_sft.errors import UserError, require
from lit_sft.lazy import gather_all
from lit_sft.memory.replica import MakeLoss
from lit_sft.metrics.collection import MetricSpec, make_metrics, without_objects
from lit_sft.metrics.scoring import Scores, mean_scores
from lit_sft.models.build import ModelSpec
from lit_sft.models.generation import Generation
from lit_sft.models.nn.answers import Answers
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import at_revision, is_folder
from lit_sft.models.quantization import Quantization
from lit_sft.models.trained import FULL, LORA, TunedWeights
from lit_sft.models.tuning.lora import Lora
from lit_sft.objectives import SFT, Objective
from lit_sft.objectives.base import check_one_loss_each
from lit_sft.objectives.config import as_config, make_objective
from lit_sft.ops.kernels import KernelChoice
from lit_sft.parallel import collectives
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage.checkpoint import Checkpoint, CheckpointDict
from lit_sft.storage.run.folder import Run, read_checkpoint
from lit_sft.storage.run.settings import TrainingData
from lit_sft.training import lightning_compat, optim, preflight, quick_validation, saving
from lit_sft.training.auto import Auto, Choices
from lit_sft.training.criterion import Criterion
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.evaluator import EvaluationResult, Evaluator, Journal, Prediction
from lit_sft.training.job import Job, TrainerSettings, resolve_job
from lit_sft.training.learner import Learner, StepStats
from lit_sft.training.logprobs import ReferenceJournal
from lit_sft.training.memory_plan import MemoryPlan
from lit_sft.training.settings import (
    FinetuningName,
    ModelSettings,
    OptimizerName,
    RecomputeChoice,
    Schedule,
    as_dataclass,
    keep_hparams_plain,
)
from lit_sft.training.traced_loss import loss_of_copy, reads_examples


class SFTModule(LightningModule):
    """The model, and how it learns.

    Args:
        name_or_path: A model's folder or hub name.
        objective: What to minimise: SFT, DPO, ORPO, SimPO, KTO, Distill, GRPO, or a class of your
            own. By default SFT. `--config dpo` and the like also set it.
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
        quantization: nf4 keeps the frozen linear layers and experts in four bits (QLoRA).
        generation: How to decode.
        kernels: compiled fuses the elementwise ops with torch.compile, and auto does so on GPUs
            only. plain takes each op's plain definition, attention's too.
        revision: A hub model's branch, tag or commit. By default the one that `adapter` names.
        finetuning: lora trains an adapter, and full the model's own weights.
        freeze: In a full run, patterns for the names of weights to leave as they are, such as
            embed_tokens or layers.[0-3].
        new_tokens: Tokens to add. Their rows start from the mean of the others, and are trained.
        metrics: Scores beside ROUGE and BLEU: exact-match, json-valid, json-match,
            classification, or as MODULE.CLASS any torchmetrics class with update(predictions,
            references).
        load_balancing: The factor on the loss that keeps an MoE's experts evenly used, if its
            routers train. auto is the model's own router_aux_loss_coef, or else 0.001.
    """

    def __init__(
        self,
        name_or_path: str = "baichuan-inc/Baichuan2-13B-Chat",
        *,
        objective: Objective | None = None,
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
        finetuning: FinetuningName = "lora",
        freeze: str | list[str] | None = None,
        new_tokens: list[str] | None = None,
        metrics: str | dict[str, Any] | list[MetricSpec] | None = None,
        load_balancing: float | Auto = "auto",
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hparams["metrics"] = without_objects(metrics)
        self.objective = make_objective(objective)
        self.hparams["objective"] = objective and as_config(self.objective)
        keep_hparams_plain(self)
        self.name_or_path = os.fspath(name_or_path)
        self.revision = revision
        self.adapter = os.fspath(adapter) if adapter else None
        self.lora = as_dataclass(Lora, lora)
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.lr_schedule = lr_schedule
        self.warmup_steps = warmup_steps
        self.recompute = recompute
        self.quantization = quantization
        self.generation = as_dataclass(Generation, generation)
        self.kernels = kernels
        self.finetuning = finetuning
        self.freeze_patterns = freeze  # LightningModule has a method `freeze`
        self.new_tokens = new_tokens
        self.load_balancing = load_balancing
        ModelSettings.of(self)  # which refuses wrong values
        self.auto_choices = Choices()

        # One of Lightning's batches is an entire optimizer step, which `training_step` carries out.
        self.automatic_optimization = False
        self.train_loss = MeanMetric(nan_strategy="disable", sync_on_compute=False)
        self.metrics = make_metrics(metrics)  # of generated text
        self.evaluation_result = EvaluationResult()  # of the latest evaluation

        self.lm: Any = None  # the learner's model, as a submodule for torch and Lightning to see
        self.active_evaluator: Evaluator | None = None  # while an evaluation runs
        self._job: Job | None = None  # the latest job
        self._training_job: Job | None = None  # the latest `fit`
        self._learner: Learner | None = None
        self._plan: MemoryPlan | None = None
        self._criterion: Criterion | None = None
        self._recent_scores: list[Scores] = []  # of each step since the loggers' last entry
        self._stored_weights: TunedWeights | None = None  # while there is no learner
        self._training_data: TrainingData | None = None  # what the weights were trained on
        self._state_dict_has_weights = True

    @property
    def job(self) -> Job:
        assert self._job is not None
        return self._job

    @property
    def learner(self) -> Learner:
        assert self._learner is not None
        return self._learner

    @property
    def memory_plan(self) -> MemoryPlan:
        assert self._plan is not None
        return self._plan

    @property
    def criterion(self) -> Criterion:
        assert self._criterion is not None
        return self._criterion

    @cached_property
    def base(self) -> Base:
        """The base model. Finding its revision may read the adapter's config."""
        revision = adapter_files.base_revision(self.name_or_path, self.revision, self.adapter)
        if revision and is_folder(self.name_or_path):
            warn_once(f"{self.name_or_path} is a folder. Check that it holds {revision}.")
        return Base(at_revision(self.name_or_path, revision))

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSettings.of(self).spec(self.base.source)

    # Setting a job up

    def configure_callbacks(self) -> list[Callback]:
        """Add the callbacks that this module needs to Lightning's own Trainer."""
        return lightning_compat.missing_callbacks(self.trainer)

    def prepare_data(self) -> None:
        """On one process of each machine: find mistakes, and only then download the weights."""
        job = self._job_from_trainer()
        preflight.check_tokenizer(job)
        preflight.check_objective(job)
        preflight.check_no_other_trainable(self)
        preflight.try_metrics(self.metrics, job)
        if job.trains and not is_overridden("configure_optimizers", self, SFTModule):
            optim.check_schedule(job.settings, job.total_steps)
        if self._learner is None:
            preflight.check_model(
                job, self.tuned_weights, lightning_compat.parallelism_of(self.trainer)
            )
        preflight.check_checkpoint(job)

    def before_callbacks_setup(self) -> None:
        """Lightning sets the callbacks up before the module, and they read the job."""
        self._job, self._plan, self._criterion = self._job_from_trainer(), None, None
        # A subclass's `prepare_data` may leave out the checks that keep a run from going wrong
        # unnoticed. They must be made before a callback writes to the run folder.
        if is_overridden("prepare_data", self, SFTModule):
            preflight.check_tokenizer(self.job)
            preflight.check_objective(self.job)
        preflight.check_checkpoint(self.job)
        if self._learner is None and self.tuned_weights:
            self.base.check_matches(self.tuned_weights)

    def setup(self, stage: str) -> None:
        lightning_compat.finish_trainer(self.trainer, self.model_spec.method.finetuning)
        self._load_and_plan(self._job_from_trainer())

    def _load_and_plan(self, job: Job) -> None:
        """Load the model for a job, and size its batches. It is a collective."""
        parallelism = lightning_compat.parallelism_of(self.trainer)
        datamodule = lightning_compat.datamodule_of(self.trainer)
        datamodule.use_loaders({})  # the previous ones may keep another module's model in memory
        preflight.check_no_other_trainable(self)
        preflight.check_same_data(job, parallelism)
        self._job, self._plan, self._criterion, self.active_evaluator = job, None, None, None
        self._reset_recent()
        if job.trains:
            self._training_job, self._training_data = job, job.data.settings.training_data
            if self.tuned_weights:
                self.tuned_weights.check_complete()

        if not (self._learner and self._learner.try_reuse_for(job, parallelism)):
            self.unload()
            self._set_learner(Learner(job.spec, self.tuned_weights, parallelism, job))
        self.learner.log_model()
        self._plan = MemoryPlan(job, self.learner, self.loss_to_trace())
        journal = lightning_compat.find_callback(self.trainer, ReferenceJournal)
        self._criterion = Criterion(job, self.learner, self._plan, journal)
        loaders = self._plan.loaders(lambda: self.memory_plan.budget, lambda: self.global_step)
        datamodule.use_loaders(loaders)

    def resolve_job(self, datamodule: SFTDataModule, trainer: TrainerSettings) -> Job:
        """Describe a job, and put the values chosen for `auto` in the attributes and `hparams`."""
        given = ModelSettings.of(self)
        job = resolve_job(
            self.base, given, self.auto_choices, self.tuned_weights, datamodule, trainer
        )
        chosen = job.settings
        self.learning_rate, self.warmup_steps = chosen.learning_rate, chosen.warmup_steps
        self.lora, self.generation = chosen.lora, chosen.generation
        self.load_balancing = self.hparams["load_balancing"] = chosen.load_balancing
        self.hparams.update(learning_rate=self.learning_rate, warmup_steps=self.warmup_steps)
        self.hparams.update(lora=asdict(self.lora), generation=asdict(self.generation))
        self.objective = job.objective
        is_default = type(job.objective) is SFT
        self.hparams["objective"] = None if is_default else as_config(job.objective)
        keep_hparams_plain(self)  # a subclass may have saved its arguments again
        return job

    def _job_from_trainer(self, checkpoint: Checkpoint | None = None) -> Job:
        trainer = self.trainer
        settings = lightning_compat.settings_of(trainer, checkpoint)
        job = self.resolve_job(lightning_compat.datamodule_of(trainer), settings)
        if job.trains:
            trainer.fit_loop.max_epochs = int(job.max_epochs)
        return job

    def loss_to_trace(self) -> MakeLoss | None:
        """A user's own loss, for the memory plan to trace. None if there is none to trace."""
        is_ours = getattr(self.compute_loss, "__func__", None) is SFTModule.compute_loss
        if (is_ours and type(self.objective) is SFT) or reads_examples(self.objective):
            return None
        shared = [self._trainer, self._job, self._training_job, self._learner, self._stored_weights]
        return lambda *replica: loss_of_copy(
            self, [*shared, self._plan, self.active_evaluator], *replica
        )

    def configure_model(self) -> None:
        """Load the model on `self.device`. Under a Trainer, `setup` has already loaded it."""
        if self._is_run_by_trainer:
            require(self._plan, "Your setup leaves out SFTModule's. Add super().setup(stage).")
        elif self._learner is None:
            if weights := self.tuned_weights:
                self.base.check_matches(weights)
            self._set_learner(Learner.on_device(self.model_spec, weights, self.device))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # The attributes count here, and not the job, since a subclass may have just changed one.
        settings, total_steps = ModelSettings.of(self), self.trainer.estimated_stepping_batches
        optimizer = optim.make_optimizer(self.lm, settings)
        scheduler = optim.make_scheduler(optimizer, settings, total_steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    # Training

    def training_step(self, step: Step, batch_idx: int = 0) -> dict[str, Any]:
        """One optimizer step. `step.packs` are this process's, and every process has as many."""
        learner, criterion = self.learner, self.criterion

        # Give the records what the objective needs, such as sampled answers with their rewards, or
        # the reference's log-probabilities.
        count = criterion.prepare_step(step)

        # Run each pack through `self.forward`, and then backward. If memory runs out, the plan
        # repeats that with smaller packs.
        def passes(packs: list[Pack]) -> Tensor:
            criterion.begin_passes(packs)
            return learner.compute_gradients(
                packs, count, self, self.manual_backward, criterion.with_penalty
            )

        total_loss = self.memory_plan.run(step, passes)
        criterion.finish_step(step)

        # Average the ranks' gradients, clip them, and step the optimizer.
        optimizer, clip = cast(Optimizer, self.optimizers()), self.trainer.gradient_clip_val
        provenance = self.job.provenance(self.global_step + 1)
        stats = learner.update(optimizer, clip, total_loss, count, provenance)
        optim.step_schedulers(self.trainer, self.global_step)
        return self._log_step(stats, criterion.step_scores())

    def forward(self, pack: Pack, inputs_embeds: Tensor | None = None) -> Tensor:
        """The sum of a pack's losses. A pipeline passes hidden states in as `inputs_embeds`."""
        answers = self.lm.answers(pack, inputs_embeds)
        losses = self.compute_loss(answers)
        count = self.objective.count(len(answers.examples), len(answers.targets))
        item = "record" if self.objective.learns_from in PREFERENCE_KINDS else "answer token"
        check_one_loss_each(losses, count, "compute_loss", item)
        return losses.sum().float()

    def compute_loss(self, answers: Answers) -> Tensor:
        """The objective's losses for one pack. Under SFT there is one for each answer token.

        A subclass may override this. `Objective.compute_loss` says what a loss may depend on.
        """
        losses, scores = self.objective.compute_loss(answers)
        if self._criterion:
            self._criterion.add_scores(scores)
        return losses

    def _log_step(self, stats: StepStats, scores: Scores) -> dict[str, Any]:
        """Log the step's statistics. Returns the step's outputs, which callbacks get."""
        loss = self.train_loss.mean_value.new_full((), stats.mean_loss)
        self.train_loss.update(loss)
        self.log("loss", loss, prog_bar=True, logger=False)
        self.log("train/loss", self.train_loss.compute())  # the mean since the loggers' last entry
        self.log("train/learning_rate", stats.learning_rate)
        self.log("train/grad_norm", stats.grad_norm)
        self._recent_scores.append(scores)
        for name, value in (recent := mean_scores(self._recent_scores)).items():
            self.log(f"train/{name}", value)
        self._log_step_number()
        if self.global_step % (getattr(self.trainer, "log_every_n_steps", 0) or 1) == 0:
            self._reset_recent()
        return {"loss": loss, "scores": scores, "recent_scores": recent} | asdict(stats)

    def _reset_recent(self) -> None:
        self.train_loss.reset()
        self._recent_scores = []

    def _log_step_number(self) -> None:
        """Loggers file the entry under this step. Their own count would start from 0."""
        self.log("step", float(self.global_step))

    # Evaluation

    def predict_step(self, batch: EvalBatch, batch_idx: int = 0) -> list[Prediction]:
        """Returns the predictions that have finished since the step before."""
        if batch.number == 0 or self.active_evaluator is None:
            batches = lightning_compat.number_of_batches(self.trainer)
            journal = lightning_compat.find_callback(self.trainer, Journal)
            job = self.job.with_generation(self.generation)
            self.active_evaluator = Evaluator(
                job, self.learner, self.memory_plan, self.criterion, batches, journal
            )
        return self.active_evaluator.step(batch)

    def validation_step(self, batch: EvalBatch, batch_idx: int = 0) -> Any:
        return self.predict_step(batch, batch_idx)

    def test_step(self, batch: EvalBatch, batch_idx: int = 0) -> Any:
        return self.predict_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self.log_dict({f"val/{name}": value for name, value in self._score().items()})
        if self.job.trains:
            self._log_step_number()

    def on_test_epoch_end(self) -> None:
        self.log_dict({f"test/{name}": value for name, value in self._score().items()})

    def on_predict_epoch_end(self) -> None:
        self._score()  # Lightning allows no `self.log` here

    def validate_quickly(self, on_batch: Callable[[EvalBatch], object] = lambda _: None) -> Scores:
        """Validate during `fit`, without calling any callback. It is a collective."""
        parts = self.job, self.learner, self.memory_plan, self.criterion, self.metrics
        batches, count = lightning_compat.validation_batches(self.trainer)
        return quick_validation.validate(*parts, batches, count, on_batch)

    def _score(self) -> dict[str, float]:
        evaluator = self.active_evaluator
        if evaluator is None or not evaluator.has_exchanged:
            raise UserError(
                "Your evaluation step has left out a batch, so some predictions are unfinished. "
                "Call super() for each, and use trainer.limit_*_batches to evaluate fewer."
            )
        self.active_evaluator = None  # which frees its KV cache
        self.evaluation_result = evaluator.finish(self.metrics)
        return self.evaluation_result.scores

    # The weights, from job to job

    @property
    def tuned_weights(self) -> TunedWeights | None:
        """The values of the trainable parameters. None if the next job will make new ones."""
        if self._learner:
            return self._learner.weights
        if self._stored_weights is None and self.adapter:
            self._stored_weights = adapter_files.read_adapter(self.adapter, self.base.source)
        return self._stored_weights

    @property
    def is_tuned(self) -> bool:
        weights = self.tuned_weights
        return weights is not None and not weights.is_initial

    def start_from(self, weights: TunedWeights) -> None:
        """Replace the weights. The model is dropped if they are for other parameters."""
        kind = weights.finetuning.name
        require(
            kind == self.finetuning,
            f"{weights.label} is of a run whose model.finetuning is {kind}. Set that here too.",
        )
        if not (self._learner and self._learner.replace_weights(weights)):
            self.discard()
            self._stored_weights = weights

    def runs_on(self, trainer: Trainer) -> bool:
        return self._learner is not None and self._learner.parallelism is trainer.strategy

    def unload(self) -> None:
        """Free the model, and keep its weights for the next job. It is a collective."""
        if self._learner:
            self._stored_weights = self._learner.weights_to_keep()
            self.discard()

    def _set_learner(self, learner: Learner) -> None:
        self._learner, self.lm, self._stored_weights = learner, learner.lm, None

    def discard(self) -> None:
        """Free the model, without keeping what it has learned."""
        if self._learner:
            self._learner.parallelism.release()
            self._learner = self.lm = self._plan = self._criterion = self.active_evaluator = None
            gc.collect()  # hooks tie the model up in cycles, and the next one needs its memory

    @property
    def _is_run_by_trainer(self) -> bool:
        return self._trainer is not None and self._trainer.state.status == "running"

    # Checkpoints. They hold the trainable parameters, and no frozen weight.

    def on_save_checkpoint(self, checkpoint: CheckpointDict) -> None:
        has_optimizer = "optimizer_states" in checkpoint  # not if only the weights are asked for
        optimizer = None
        if has_optimizer and self._learner and self._training_job:
            optimizer = self._learner.parallelism.read_optimizer(self.lm)
        job, weights = self._training_job or self._job, saving.require_weights(self.tuned_weights)
        ours = saving.make_checkpoint(
            self.global_step, weights, optimizer, self.base, job, self._subclass_settings()
        )
        ours.add_to(checkpoint)

    def on_load_checkpoint(self, checkpoint: CheckpointDict) -> None:
        """Take the checkpoint's weights, and its values for the settings that are auto."""
        if not self._is_run_by_trainer:  # `load_from_checkpoint` has taken the weights already
            return
        strategy, path = self.trainer.strategy, str(self.trainer.ckpt_path)
        checkpoint.update(collectives.as_on_first_rank(strategy, checkpoint, checkpoint["step"]))
        ours = Checkpoint.of(checkpoint, path, self.base.source)
        self.base.check_matches(ours.weights)
        # Under lit_sft's Trainer, the job and the model come from this checkpoint already.
        if not self.learner.was_loaded_from(ours.weights):
            self.start_from(ours.weights)
        job = self._job_from_trainer(ours)
        preflight.check_checkpoint(job)
        previous = self._learner
        if previous is None or job != self.job:
            self._load_and_plan(job)
        if self._learner is not previous:
            self.configure_model()  # a subclass may change the new model there
        self._job = job
        if not job.trains:
            self._training_data = TrainingData.of_checkpoint(checkpoint)

    def restore_training_state(self) -> None:
        """Restore a resumed run's optimizer and position, or else fix a new run's reference. It is
        called at the start of `fit`, once the strategy has its optimizer."""
        checkpoint = self.job.checkpoint
        if checkpoint and checkpoint.optimizer:
            self.learner.parallelism.write_optimizer(self.lm, checkpoint.optimizer)
            lightning_compat.seek(self.trainer, checkpoint.step)
            saving.log_resume(checkpoint, self.job, self._subclass_settings())
        optim.replay_schedulers(self.trainer)  # a second `fit` of one Trainer needs this too
        if not (self.objective.uses_reference and (checkpoint or self.global_step)):
            self.learner.begin_run(self.objective.uses_reference)

    def prepare_reference(self) -> None:
        """Compute the reference's log-probabilities. It is called before the first step, once the
        progress bar and the signal handlers are in place."""
        if self.objective.uses_reference:
            _, batches = lightning_compat.validation_batches(self.trainer)
            self.criterion.prepare_run(self.global_step, batches)

    def _subclass_settings(self) -> dict[str, Any]:
        ours = inspect.signature(SFTModule).parameters
        return {f"model.{name}": value for name, value in self.hparams.items() if name not in ours}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        hparams_file: str | os.PathLike[str] | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Rebuild the module from a checkpoint of any version. `kwargs` replace saved settings.

        Lightning's own method would load all frozen weights at once, in every process. Here they
        wait for a Trainer, which knows where they go, so `map_location` has no effect. The file
        is always read with `weights_only=True`.
        """
        path = os.fspath(checkpoint_path)
        content = read_checkpoint(path)
        module = cls(**saving.stored_arguments(cls, content, path, hparams_file) | kwargs)
        module.start_from(Checkpoint.of(content, path, module.base.source).weights)
        module._training_data = TrainingData.of_checkpoint(content)
        module.on_load_checkpoint(content)
        _, others = saving.split_state_dict(content["state_dict"], module.model_spec)
        module._load_own_state(others, strict=strict is not False)
        return module

    # State dicts. torch would walk all of the model, but only what trains is state here.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The trainable parameters, unsharded and in fp32, and whatever a subclass has added."""
        with self._hiding_model():
            state = super().state_dict(*args, **kwargs)
        if self._state_dict_has_weights and (weights := self.tuned_weights):
            state.update(gather_all(weights.tensors))
        return state

    def state_for_checkpoint(self) -> dict[str, Any]:
        """`state_dict` without weights that are too large, which `on_save_checkpoint` adds."""
        self._state_dict_has_weights = self.model_spec.method.finetuning.fits_in_memory
        try:
            return self.state_dict()  # which a subclass may override
        finally:
            self._state_dict_has_weights = True

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        tensors, others = saving.split_state_dict(state_dict, self.model_spec, self.lm)
        # A full run's checkpoint has its weights elsewhere, and `on_load_checkpoint` takes them.
        if tensors or (strict and not self._is_run_by_trainer):
            present, prompts = self.tuned_weights, self._prompt_settings()
            spec = self.model_spec
            weights = saving.weights_of_state_dict(tensors, spec, self.lm, present, prompts)
            if self._is_run_by_trainer and present:  # the tensors are those of the checkpoint
                weights = replace(present, config=weights.config, tensors=weights.tensors)
            self.start_from(weights)
        return self._load_own_state(others, strict, assign)

    def _load_own_state(self, state: Mapping[str, Any], strict: bool, assign: bool = False) -> Any:
        """Load the state that a subclass has added."""
        with self._hiding_model():
            return super().load_state_dict(state, strict, assign)

    @contextmanager
    def _hiding_model(self) -> Iterator[None]:
        lm, self.lm = self.lm, None
        try:
            yield
        finally:
            self.lm = lm

    # Folders for other tools. Every process calls these, and the first one writes.

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's layout."""
        require(self.finetuning == LORA.name, "A full run has no adapter. Call save_model.")
        self._save(Path(folder))

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Write a full run's model, for transformers to load."""
        require(
            self.finetuning == FULL.name,
            "This is a LoRA run. Call save_adapter, or use `lit_sft export`.",
        )
        self._save(Path(folder))

    def save_to_run(self, run: Run) -> None:
        """Write the run's adapter/ or model/, by the method that a subclass may have extended."""
        product = self.job.spec.method.finetuning.product
        getattr(self, f"save_{product}")(run.path / product)
        self.learner.note_saved(run.path / product)

    def _save(self, folder: Path) -> None:
        weights = saving.require_weights(self.tuned_weights)
        weights.check_complete()
        write = partial(saving.write, self.model_spec, self.lm, self._prompt_settings(), folder)
        if self._learner:
            self._learner.read_on_first_rank(write)
        elif self.global_rank == 0:
            write(weights)

    def _prompt_settings(self) -> saving.PromptSettings:
        datamodule = lightning_compat.datamodule_of(self._trainer) if self._trainer else None
        return saving.PromptSettings(self._training_data, self.adapter, datamodule, self.generation)
