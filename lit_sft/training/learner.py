"""The model, what it has learned, and the two halves of an optimizer step.

A *pack* is one micro-batch: some records in one row without padding, where records that begin
alike share their first tokens. A *collective* is a call that every process must make.

All that differs between strategies is behind `Parallelism`. A new strategy implements that
interface in lit_sft/parallel/, and changes nothing here.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from lit_sft.console import log, warn_once
from lit_sft.data.batches.packing import Pack
from lit_sft.device_memory import free_memory, free_temporary_weights
from lit_sft.errors import require
from lit_sft.lazy import LazyTensors, Tensors, gather_all
from lit_sft.memory.estimate import ModelShape
from lit_sft.models import build, quantization
from lit_sft.models.build import ModelSpec
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.trained import BASE_MODEL, Provenance, Reference, TunedWeights, structure
from lit_sft.models.tuning import untrained_tokens
from lit_sft.models.tuning.injection import unused_targets
from lit_sft.ops import cpu_matmul
from lit_sft.parallel import collectives
from lit_sft.parallel.base import Parallelism, WithPenalty, without_penalty
from lit_sft.parallel.ddp import LightningStrategyAdapter
from lit_sft.storage import full_run
from lit_sft.storage.reference import find_weights
from lit_sft.training.datamodule import DEFAULT_SEED
from lit_sft.training.job import Job
from lit_sft.training.optim import FiniteGuard

T = TypeVar("T")

# The sum of a pack's losses, which is all that a step knows of the objective. Under a Trainer it is
# `SFTModule.forward`. A new loss is an `Objective`, and changes nothing here.
PackLoss = Callable[..., Tensor]


@dataclass(frozen=True)
class StepStats:
    mean_loss: float  # over the step's answer tokens or records, on all ranks
    learning_rate: float
    grad_norm: float  # before clipping


class Learner:
    """A model that is loaded for one strategy, device and precision. Making one is a collective.

    Args:
        spec: The base model, and which of its parameters train.
        weights: The values of those parameters. With None, they follow from the seed.
        parallelism: The strategy that splits the model and averages its gradients.
        job: Gives the precision and the seed. With None, the model is trainable and in fp32.
    """

    # Where the present values of the trainable parameters are from
    _source: TunedWeights | None  # what the model was given, until a step changes it
    _path: str | None  # of a file or folder that holds the present values
    _provenance: Provenance | None
    _reference: Reference | None  # the model that they were trained against, if known

    def __init__(
        self,
        spec: ModelSpec,
        weights: TunedWeights | None,
        parallelism: Parallelism,
        job: Job | None = None,
    ) -> None:
        strategy, device = parallelism.strategy, parallelism.device
        dtype, seed = (job.dtype, job.data.seed) if job else (torch.float32, DEFAULT_SEED)
        if weights:
            weights = collectives.as_on_first_rank(strategy, weights, weights.digest())

        if spec.quantization:
            free_temporary_weights(device)

        # Build the model on the meta device, where it takes no memory.
        lm = build.build_model(spec, weights, dtype, trains=job is None or job.changes_weights)
        if job and (markers := _unseen_markers(lm, job)):
            weights = _add_marker_rows(markers, weights, lm, job)
            lm = build.build_model(spec, weights, dtype)
        parallelism.check(lm, job.training if job else None)
        all_gather = partial(collectives.all_gather, strategy)
        build.choose_kernels(lm, device, all_gather)
        self.shape = job.shape_of(lm) if job else ModelShape.of(lm)  # before the model is split
        # All ranks must size their packs alike, so all go by the device with the least memory.
        self.free_bytes = min(all_gather(free_memory(device, parallelism.processes_per_node)))

        # Split the model, and load this process's share. Files are read on the host, even if
        # the caller has made a GPU the default device.
        with torch.device("cpu"):
            values = weights.tensors if weights else build.initial_values(lm, seed)
            quantization.install(lm)
            parallelism.parallelize(lm, values)
            build.load_model(lm, device, values)
        lm.loader.prefer({})  # or the loader would keep the values in memory

        self.spec, self.lm, self.parallelism = spec, lm, parallelism
        self.running_pack: Pack | None = None  # tells how large a pack has run out of memory
        self._guard = FiniteGuard(dtype, device)
        self._note_source(weights)

    @classmethod
    def on_device(cls, spec: ModelSpec, weights: TunedWeights | None, device: torch.device) -> Self:
        """An unsharded model in one process."""
        return cls(spec, weights, LightningStrategyAdapter(SingleDeviceStrategy(device)))

    def try_reuse_for(self, job: Job, parallelism: Parallelism) -> bool:
        """Serve another job without loading the model again. Returns whether that is possible."""
        is_possible = (
            job.spec == self.spec
            and job.dtype == self.lm.dtype
            and parallelism.device == self.parallelism.device
            and parallelism.is_unsharded
            and self.parallelism.is_unsharded
            # A full run's model that was loaded for evaluation has frozen weights only.
            and (bool(self.lm.trainable) or not job.changes_weights)
            and not _unseen_markers(self.lm, job)
        )
        if is_possible:
            self.parallelism = parallelism
        return is_possible

    def log_model(self) -> None:
        lm, parallelism = self.lm, self.parallelism
        added = sum(lm.trainable_shapes[name].numel() for name in lm.added)
        own = lm.frozen_size + lm.trainable_size - added
        facts = [f"{own:,} parameters in {str(lm.dtype).removeprefix('torch.')}"]
        if lm.trainable:
            facts.append(f"{lm.trainable_size:,} {'in the adapter' if lm.added else 'to train'}")
        if tokens := lm.loader.vocabulary.tokens:
            facts.append(f"{len(tokens):,} new tokens")
        processes = collectives.world_size(parallelism.strategy)
        devices = f"{parallelism.label} on {processes} × {parallelism.device.type}"
        log.info(f"{self.spec.source}: {', '.join(facts)}; {devices}")
        if lm.trainable:
            log.info(self.spec.method.describe(lm))
        if lm.why_unpacked:
            warn_once(f"This model trains one sequence at a time, unpacked: {lm.why_unpacked}.")

    # A step is `compute_gradients` and then `update`. Both are collectives.

    def compute_gradients(
        self,
        packs: list[Pack],
        count: int,
        pack_loss: PackLoss,
        backward: Callable[[Tensor], None] = Tensor.backward,
        with_penalty: WithPenalty = without_penalty,
    ) -> Tensor:
        """Run this rank's packs forward and backward. Returns the sum of their losses.

        The step's loss is the mean of `count` losses, which are counted over all ranks. A penalty
        adds to the gradient, and is not part of the sum that is returned.
        """
        parallelism, lm = self.parallelism, self.lm
        weight = self._weight(count)
        with cpu_matmul.at_full_speed(parallelism.device, lm.dtype), parallelism.step_context(lm):
            if parallelism.dims.pipeline > 1:
                # A pipeline interleaves the forward and backward passes in a loop of its own.
                return parallelism.run_pipeline(lm, packs, pack_loss, with_penalty, weight)
            total = torch.zeros((), device=parallelism.device)
            for pack in packs:
                self.running_pack = pack
                with parallelism.accumulate(is_last=pack is packs[-1]):
                    loss, penalty = with_penalty(
                        pack, partial(parallelism.forward, pack, pack_loss)
                    )
                    backward((loss + penalty) * weight)
                total += loss.detach()
                del loss, penalty  # or their graph would hold on to memory during the next pack
            self.running_pack = None
            return total

    def update(
        self,
        optimizer: Optimizer,
        max_grad_norm: float | None,
        total_loss: Tensor,
        count: int,
        provenance: Provenance,
    ) -> StepStats:
        """Average the ranks' gradients, clip them, step the optimizer, and clear the gradients.

        Only this method trains the weights. `provenance` describes them as they are afterwards.
        """
        learning_rate = optimizer.param_groups[0]["lr"]
        grad_norm = self.parallelism.update(optimizer, max_grad_norm)
        self._source, self._path = None, None
        reference = self._reference.name if self._reference else None
        self._provenance = replace(provenance, reference=reference)
        self._is_initial = False

        mean_of_ranks = self.parallelism.strategy.reduce(total_loss, reduce_op="mean")
        loss = float(mean_of_ranks * self._weight(count))
        self._guard.check(provenance.step, loss, grad_norm)
        if provenance.step == 1 and (unused := unused_targets(self.lm)):
            warn_once(
                f"This model never calls {', '.join(unused)}, so LoRA there learns nothing. Leave "
                "that out of model.lora.targets."
            )
        return StepStats(loss, learning_rate, grad_norm)

    def _weight(self, count: int) -> float:
        """The factor on each loss. It undoes the averaging of the ranks' gradients."""
        return self.parallelism.dims.data / count

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns dropout off. Afterwards each submodule is in the mode that it had."""
        modes = {module: module.training for module in self.lm.modules()}
        self.lm.eval()
        try:
            yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training

    # The trainable parameters: unsharded, in fp32, and under names that no strategy changes

    @property
    def weights(self) -> TunedWeights | None:
        """The trainable parameters' present values, if any. They are read only on demand.

        Sharded tensors cannot be read from here. Use `snapshot` or `read_on_first_rank`.
        """
        if not self.lm.trainable:
            return self._source
        tensors = self.parallelism.read_trainable(self.lm)
        if isinstance(tensors, LazyTensors):
            tensors = tensors.checked(self._check_finite)
        return TunedWeights(
            self.lm.tuning,
            tensors,
            self._path,
            self._provenance,
            self._left_out,
            self._is_initial,
            self._reference,
        )

    def snapshot(self) -> TunedWeights | None:
        """A copy of the weights in each process's memory. It is a collective."""
        weights = self.weights
        return weights and replace(weights, tensors=gather_all(weights.tensors))

    def read_on_first_rank(self, work: Callable[[TunedWeights], T]) -> T | None:
        """Let the first process read the weights a tensor at a time. It is a collective."""
        weights = self.weights
        assert weights is not None
        return collectives.read_on_first_rank(
            self.parallelism.strategy,
            weights.tensors,
            lambda tensors: work(replace(weights, tensors=tensors)),
        )

    def replace_weights(self, weights: TunedWeights) -> bool:
        """Returns False, and changes nothing, if the weights are for other parameters."""
        if not self.lm.trainable or structure(weights.config) != structure(self.lm.tuning):
            return False
        weights.check_fit(self.lm.trainable_shapes)
        self.parallelism.write_trainable(self.lm, weights.tensors)
        self._note_source(weights)
        return True

    def was_loaded_from(self, weights: TunedWeights) -> bool:
        """Whether the model got these very values, and has taken no step since."""
        return self._source is not None and self._source.digest() == weights.digest()

    def note_saved(self, folder: Path) -> None:
        """The run's adapter/ or model/ holds the present weights, until the next step."""
        self._path, self._is_initial = str(folder), False

    def weights_to_keep(self) -> TunedWeights | None:
        """The weights for the next learner, in a form that outlives this one. It is a collective.

        No process could hold a sharded full run's weights, so those are read from their file.
        """
        if not self.lm.trainable:
            return self._source
        if not (self.spec.method.finetuning.fits_in_memory or self.parallelism.is_unsharded):
            if self._source or self._is_initial:
                return self._source
            if self._path:
                return replace(full_run.read_weights(Path(self._path)), reference=self._reference)
        return self.snapshot()

    # The reference. The methods here are collectives.

    def begin_run(self, uses_reference: bool) -> None:
        """Make the present weights the reference, in place of any that an earlier run had."""
        self._reference = Reference.of(self._keep_source()) if uses_reference else None

    def find_reference(self) -> Reference:
        """Weights that were not trained against a reference are their own reference."""
        if self._reference is None:
            name = self._provenance and self._provenance.reference
            self._reference = Reference(name) if name else Reference.of(self._keep_source())
        return self._reference

    @property
    def is_reference(self) -> bool:
        name = self.find_reference().name
        if name == BASE_MODEL:
            return self._is_initial
        return self._source is not None and self._source.digest() == name

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Inside this context, the model has the reference's weights."""
        if self.is_reference:
            yield
            return
        reference, tuned = self.find_reference(), self._keep_source()
        assert tuned is not None
        if reference.name != BASE_MODEL and reference.weights is None:
            reference.weights = find_weights(reference.name, tuned)
        start = reference.weights
        with self._with_values(start.tensors) if start else self.as_base():
            yield

    def as_base(self) -> AbstractContextManager[None]:
        """Inside this context, the model computes what the base model does."""
        if self._is_initial:
            return nullcontext()
        # A new run's first values leave the base model's output unchanged.
        return self._with_values(build.initial_values(self.lm, DEFAULT_SEED))

    @contextmanager
    def _with_values(self, values: Tensors) -> Iterator[None]:
        tuned = self._keep_source()
        assert tuned is not None
        try:
            self._write(values)
            yield
        finally:
            self._write(tuned.tensors)

    def _write(self, values: Tensors) -> None:
        with torch.device("cpu"):  # files are read on the host
            self.parallelism.write_trainable(self.lm, values)

    def _keep_source(self) -> TunedWeights | None:
        """The present values, in a form that a step leaves unchanged. None if untrained."""
        if self._is_initial:
            return None
        self._source = self._source or self.weights_to_keep()
        return self._source

    def _note_source(self, weights: TunedWeights | None) -> None:
        self._source = weights
        self._path = weights.path if weights else None
        self._provenance = weights.provenance if weights else None
        self._reference = weights.reference if weights else None
        self._left_out = weights.left_out if weights else ()
        self._is_initial = weights is None or weights.is_initial

    def _check_finite(self, name: str, tensor: Tensor) -> None:
        step = self._provenance.step if self._provenance else 0
        require(
            tensor.sum().isfinite(),  # unlike a test of each number, this takes no memory
            f"{name} is not finite after step {step}. The run has stopped, and its checkpoints "
            "are untouched. Lower --model.learning_rate.",
        )


def _unseen_markers(lm: CausalLM, job: Job) -> list[int]:
    """The chat template's tokens whose rows must train too. See `untrained_tokens`."""
    # A resumed run trains only the parameters that it has trained so far.
    if not job.trains or job.checkpoint or job.data.only_text("train"):
        return []
    return untrained_tokens.find(lm, job.data.format)


def _add_marker_rows(
    markers: list[int], weights: TunedWeights | None, lm: CausalLM, job: Job
) -> TunedWeights:
    tokens = ", ".join(job.data.format.tokenizer.convert_ids_to_tokens(markers))
    fact = f"{job.spec.source} was never trained on the chat template's {tokens}"
    require(
        lm.added,  # the rows join an adapter's parameters, and a full run has none
        f"{fact}, and cannot learn that while model.freeze covers the head. Remove that "
        "pattern, or pass --data.chat_template plain.",
    )
    log.info(f"{fact}. So the adapter also trains the rows of those tokens.")
    initial = TunedWeights(lm.tuning, build.initial_values(lm, job.data.seed), is_initial=True)
    return untrained_tokens.with_rows(weights or initial, lm, markers)
