"""Fitting a job into memory: the size of its packs, and smaller ones after memory has run out.

The size of a pack never changes the result, so a step that has run out of memory is repeated.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_sft.console import log, warn_once
from lit_sft.data.batches.groups import GroupStepMaker
from lit_sft.data.batches.loaders import EvalBatches, Step, StepMaker, TrainSteps
from lit_sft.data.batches.packing import Pack
from lit_sft.data.records.record import PREFERENCE_KINDS
from lit_sft.device_memory import NeedsSmallerBudget, release_cached_memory
from lit_sft.errors import UserError, is_out_of_memory
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.lazy import in_fp32
from lit_sft.memory import trial
from lit_sft.memory.budget import Budget, BudgetPlanner, Workload, gather_cost, smallest
from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.replica import MakeLoss
from lit_sft.memory.tracing import Tracer
from lit_sft.models import build
from lit_sft.models.generation import Generation
from lit_sft.parallel import collectives
from lit_sft.training import preflight
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.traced_loss import stand_in_loss

# Runs some packs forward and backward, and returns the sum of their losses
Passes = Callable[[list[Pack]], Tensor]


class MemoryPlan:
    """Owns a job's budget, and lowers it when memory runs out. Making one is a collective.

    Args:
        job: Its records show how large a pack can get.
        learner: The plan sets how much its model recomputes.
        make_loss: Gives a user's loss to trace. With None, `stand_in_loss` decides.
    """

    def __init__(self, job: Job, learner: Learner, make_loss: MakeLoss | None = None) -> None:
        self._job, self._learner = job, learner
        parallelism, device = learner.parallelism, learner.parallelism.device
        self.steps = step_maker(job, learner.shape, device) if job.trains else None
        workload = workload_of(job, self.steps)
        if job.teacher:
            workload = replace(workload, teacher=job.teacher.memory_on(device, job.dtype))
        if job.training:
            size = parallelism.micro_batch_size(job.training)
            workload = replace(workload, micro_batch_size=size)
        # The traced replica needs only the weights' config and shapes, and must not keep values.
        weights = learner.weights
        if weights and learner.lm.trainable:
            weights = replace(weights, tensors=in_fp32(learner.lm.trainable_shapes))
        replica = partial(
            build.build_model, job.spec, weights, job.dtype, trains=job.changes_weights
        )
        make_loss = make_loss or stand_in_loss(job.objective, workload.teacher)
        tracer = Tracer(replica, device, make_loss, learner.lm.kernels.versions)
        self.planner = BudgetPlanner(
            learner.shape, tracer, parallelism.dims, workload, learner.free_bytes
        )
        # Ranks that split a step differently would lose records, and a loss may trace differently
        # on each rank.
        self._take(smallest(collectives.all_gather(parallelism.strategy, self.planner.budget())))
        # The inference engine's capacity is this rank's own. If an engine has to lower it, the
        # next validation starts from the lower one.
        self.capacity = self.budget.generation
        if not self.planner.fits(self.budget):
            preflight.warn_of_memory(self.planner.needs(self.budget).memory, learner.free_bytes)
        if job.trains:
            self._log_budget()
            self._try_largest_pack()

    def _log_budget(self) -> None:
        budget, workload = self.budget, self.planner.workload
        warn_if_untraceable(self.planner.tracer)
        log.info(f"A micro-batch has up to {budget.tokens:,} tokens.")
        if workload.recompute != "auto" or budget.recompute == "none":
            return
        message = f"Memory is short, so model.recompute is {budget.recompute}."
        if workload.micro_batch_size != "auto":
            message += " --data.micro_batch_size auto may avoid that work, with the same result."
        log.info(message)

    def _try_largest_pack(self) -> None:
        """A strategy that cannot repeat a step must know beforehand that its packs fit."""
        parallelism = self._learner.parallelism
        if parallelism.can_repeat_passes:
            return
        any_rank = partial(collectives.any_rank, parallelism.strategy)
        kernels, device = self._learner.lm.kernels, parallelism.device
        budget = trial.verify_budget(self.budget, self.planner, kernels, device, any_rank)
        if budget != self.budget:
            log.warning(f"A trial of the largest pack ran out of memory. The run takes {budget}.")
            self._take(budget)

    def _take(self, budget: Budget) -> None:
        self.budget = budget
        build.set_recompute(self._learner.lm, budget.recompute, budget.tiles)

    def loaders(
        self, budget: Callable[[], Budget], steps_taken: Callable[[], int]
    ) -> dict[str, TrainSteps | EvalBatches]:
        """The loaders, by split. They outlive the job and must not keep its model in memory, so
        they get the budget from a function and not from this plan."""
        shard = self._learner.parallelism.train_shard
        loaders: dict[str, TrainSteps | EvalBatches] = {}
        if self.steps:
            loaders["train"] = TrainSteps(self.steps, lambda: budget().limit, shard, steps_taken)
        if (split := self._job.evaluated_split) in self._job.data.splits:
            loaders[split] = self.eval_batches()
        return loaders

    def eval_batches(self) -> EvalBatches:
        data, shard = self._job.data, self._learner.parallelism.eval_shard
        samples = data.splits[self._job.evaluated_split]
        return EvalBatches(samples, data.eval_batch_size, self.pass_tokens, shard)

    @property
    def pass_tokens(self) -> int:
        """The most tokens of a pass without gradients. With 0, each sequence has its own pass."""
        lm = self._learner.lm
        return self.capacity.pass_tokens if lm.can_be_padded or not lm.why_unpacked else 0

    @contextmanager
    def gathered_if_it_fits(self) -> Iterator[None]:
        """For generating, where sharded weights would otherwise be gathered for each token."""
        self.keep_gathered(True)
        yield
        self.keep_gathered(False)

    def keep_gathered(self, keep: bool) -> None:
        if self.budget.gathers_to_generate:
            self._learner.parallelism.keep_gathered(self._learner.lm, keep)

    def make_engine(self, generation: Generation) -> Engine:
        lm, parallelism = self._learner.lm, self._learner.parallelism
        any_rank = partial(collectives.any_rank, parallelism.strategy)
        return engine_class(lm, generation)(
            lm,
            parallelism.device,
            self.capacity,
            any_rank if parallelism.in_lockstep else None,
            parallelism.generates_alone,
        )

    # Recovering when memory runs out

    def run(self, step: Step, passes: Passes) -> Tensor:
        """Call `passes` on this rank's part of a step, until that fits. It is a collective."""
        parallelism = self._learner.parallelism
        if not parallelism.can_repeat_passes:
            try:
                return passes(step.packs)
            except Exception as error:
                if is_out_of_memory(error):
                    raise self._needs_smaller_budget(step.packs) from error
                raise
        before = self.budget
        outcome = self._repeat_until_it_fits(step, passes)
        too_long = outcome if isinstance(outcome, int) else 0
        # If a rank has recovered, all take its budget, since they must split later steps alike.
        if collectives.any_rank(parallelism.strategy, bool(too_long) or self.budget != before):
            reports = collectives.all_gather(parallelism.strategy, (self.budget, too_long))
            budgets, lengths = zip(*reports, strict=True)
            if any(lengths):
                raise self._too_long(min(filter(None, lengths)))
            self._take(smallest(budgets))
            log.warning(
                f"Memory ran out, so the step was repeated. The run goes on with {self.budget}, "
                "which changes no result."
            )
        assert isinstance(outcome, Tensor)
        return outcome

    def _repeat_until_it_fits(self, step: Step, passes: Passes) -> Tensor | int:
        """The sum of the losses, or else the length of a sequence that cannot fit."""
        packs, device = step.packs, self._learner.parallelism.device
        restore_random_state = _random_state(device)
        while True:
            try:
                return passes(packs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Inside the handler, the traceback would still hold the failed pass's tensors.
            for parameter in self._learner.lm.trainable.values():
                parameter.grad = None
            release_cached_memory(device)
            restore_random_state()
            smaller = self._after_failure(packs)
            if smaller is None:
                return self._failed(packs).tokens
            self._take(smaller)
            packs = [pack.to(device) for pack in step.repack(smaller.limit)]

    def _failed(self, packs: list[Pack]) -> Pack:
        """A pipeline runs several packs at once, so there the largest is blamed."""
        return self._learner.running_pack or max(packs, key=lambda pack: pack.tokens)

    def _after_failure(self, packs: list[Pack]) -> Budget | None:
        failed, longest = self._failed(packs), max(pack.longest for pack in packs)
        # No option makes a pack smaller than one record, though that may have several sequences.
        can_repeat = self._learner.parallelism.can_repeat_passes
        is_one_record = self.budget.limit.records == 1 and not can_repeat
        is_one_sequence = not failed.is_divisible or is_one_record
        return self.planner.after_failure(self.budget, failed.tokens, is_one_sequence, longest)

    def _needs_smaller_budget(self, packs: list[Pack]) -> UserError:
        failed, smaller = self._failed(packs), self._after_failure(packs)
        if smaller is None:
            return NeedsSmallerBudget(str(self._too_long(failed.longest)), {})
        # Even if all records are of the longest kind, this many have half the failed pack's tokens.
        workload = self.planner.workload
        records = max(1, failed.tokens // 2 // max(workload.longest, workload.group_tokens))
        options: dict[str, Any] = {"data.micro_batch_size": records}
        if smaller.recompute != "none":
            options["model.recompute"] = smaller.recompute
        return NeedsSmallerBudget(
            f"A micro-batch of {failed.tokens:,} tokens ran out of memory, and "
            f"{self._learner.parallelism.label} cannot repeat a step.",
            options,
        )

    def _too_long(self, length: int) -> UserError:
        traced = 0 if self.planner.tracer.model_problem else self.planner.longest_that_fits(length)
        shorter = length // 2
        what = "sequence"
        if self.steps and self.steps.examples is not None:  # a pack holds all of a record's answers
            what, answers = "record", int(self.steps.samples.column("sequences").max())
            traced, shorter = traced // answers, shorter // answers
        advice = f"By a trace of the model, {traced:,} tokens fit: pass --data.max_length {traced}"
        if not 0 < traced < length:  # the trace knows nothing of what else takes memory
            advice = f"Free the device of other programs, or try --data.max_length {shorter}"
        if self._job.objective.on_policy:
            advice = "Lower --model.generation.max_new_tokens or --data.max_prompt_length"
        return UserError(
            f"One {what} of {length:,} tokens does not fit in memory, even with model.recompute "
            f"{self.budget.recompute}. {advice}, in a new run. To keep the length, leave more room "
            "with --config cp, fsdp or tp on several devices, or with --config qlora. "
            "`lit_sft plan` shows which of them fit."
        )


def step_maker(job: Job, shape: ModelShape, device: torch.device) -> StepMaker:
    """Its steps let records share tokens only where that pays for this model on this device."""
    cost = gather_cost(shape, on_gpu=device.type == "cuda")
    examples = job.examples("train") if job.objective.learns_from in PREFERENCE_KINDS else None
    steps = job.data.step_maker(not shape.unpacked, cost, examples, shape.short_length)
    if not (job.objective.on_policy or job.teacher):
        return steps
    settings = {field.name: getattr(steps, field.name) for field in fields(steps)}
    return GroupStepMaker(**settings, sampling=job.sampling)


def workload_of(job: Job, steps: StepMaker | None) -> Workload:
    """A sample of the training `steps`, if there are any, shows how long the records are."""
    data = job.data
    prompts = (split.column("prompt_length").max() for split in data.splits.values())
    max_length = int(max(data.max_length, *prompts))  # a prompt has a limit of its own
    micro_batch_size = data.settings.micro_batch_size
    settings = max_length, micro_batch_size, job.settings.recompute, job.settings.generation
    if steps is None:
        return Workload([], 0, *settings)
    surveyed = Workload(steps.survey(), steps.longest, *settings)
    return replace(
        surveyed,
        answer_share=steps.answer_share(surveyed.prefix),
        sequence_answers=steps.mean_answer_tokens,
        group_tokens=steps.group_tokens,
    )


def warn_if_untraceable(tracer: Tracer) -> None:
    if tracer.model_problem:
        warn_once(
            f"This model's memory cannot be traced ({tracer.model_problem}). So its activations "
            "are not counted, a micro-batch is one sequence, and a run recomputes more if memory "
            "runs out."
        )
    elif tracer.loss_problem:
        warn_once(
            f"The memory of compute_loss cannot be traced ({tracer.loss_problem}). Micro-batches "
            "are sized for a loss that calls logits()."
        )


def _random_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that puts torch's generators back, for a loss that draws from them."""
    of_host = torch.get_rng_state()
    of_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore() -> None:
        torch.set_rng_state(of_host)
        if of_gpu is not None:
            torch.cuda.set_rng_state(of_gpu, device)

    return restore
