"""Applying a job's objective: preparing its steps, and averaging its scores over the devices."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch

from lit_sft.console import warn_once
from lit_sft.data.batches.groups import GroupStepMaker
from lit_sft.data.batches.loaders import Step
from lit_sft.data.batches.packing import Pack
from lit_sft.data.sample import Example
from lit_sft.errors import require
from lit_sft.metrics.names import DIVERGENCE
from lit_sft.metrics.scoring import Scores
from lit_sft.objectives.base import ScoreTensors
from lit_sft.objectives.preference import PreferenceObjective
from lit_sft.parallel.base import WithPenalty, without_penalty
from lit_sft.training.divergence import DivergenceMeter
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.load_balancing import LoadBalancing
from lit_sft.training.logprobs import LogprobRunner, ReferenceJournal
from lit_sft.training.memory_plan import MemoryPlan
from lit_sft.training.rollouts import RolloutRunner, StepAnswers
from lit_sft.training.teacher import Teacher


class Criterion:
    """A job's objective, with the passes that it needs beside the forward and backward ones."""

    def __init__(
        self, job: Job, learner: Learner, plan: MemoryPlan, journal: ReferenceJournal | None = None
    ) -> None:
        self.objective = job.objective
        self._job, self._learner, self._plan = job, learner, plan
        self._policy = LogprobRunner(job, learner, plan, journal)
        self._rollouts = RolloutRunner(job, learner, plan)
        device = learner.parallelism.device
        self._teacher = Teacher(job.teacher, device, job.dtype) if job.teacher else None
        self.step_answers: StepAnswers | None = None  # the latest step's, if `_fill` made it
        self._has_prepared_run = False
        self._is_reference = False  # whether the Evaluator's pass is on the reference's weights
        self._step_values: Scores = {}
        self._pack_scores: list[ScoreTensors] = []
        self._count = 0  # the step's divisor
        self._balancing: LoadBalancing | None = None
        if job.trains and learner.lm.moe_blocks:
            coefficient = float(job.settings.load_balancing)
            self._balancing = LoadBalancing(learner.lm, self.objective, coefficient, device)

    # Training

    def prepare_run(self, first_step: int, validation_batches: int) -> None:
        """Score all that the run will need under the reference, so that no step has to wait for it.
        It is a collective."""
        if self._has_prepared_run or not self.objective.uses_reference:
            return
        assert self._plan.steps is not None
        order, end = self._plan.steps.order, self._job.total_steps
        if math.isfinite(end):
            records = order.records_between(first_step, int(end))
        else:
            records = np.arange(len(self._job.data.splits["train"]))
        self._policy.prepare_reference("train", records)
        if validation_batches:
            validated = self._plan.eval_batches().indices_in(validation_batches)
            self._policy.prepare_reference("val", validated)
        self._has_prepared_run = True

    def prepare_step(self, step: Step) -> int:
        """Give the examples what the loss needs. Returns the step's divisor. It is a collective."""
        answers = self._fill(step) if isinstance(self._plan.steps, GroupStepMaker) else None
        examples = step.examples
        if self.objective.uses_reference:
            self._policy.reference_logprobs([s for each in examples for s in each.sequences])
            for example in examples:
                example.reference_logprobs = self._policy.stored(example.sequences)
        self._step_values = self.objective.prepare(examples, self._policy)
        for example in examples:
            example.step_values = self._step_values
        if answers:
            self._step_values = self._step_values | answers.scores()
        self._count = self.objective.count(step.records, (answers or step).answer_tokens)
        return self._count

    def _fill(self, step: Step) -> StepAnswers:
        """Give the step its packs. This changes it in place, because callbacks read it too."""
        steps, parallelism = self._plan.steps, self._learner.parallelism
        assert isinstance(steps, GroupStepMaker)
        self.step_answers = answers = self._rollouts.for_step(step.number)
        filled = steps.fill(step, answers.groups, self._plan.budget.limit, parallelism.train_shard)
        vars(step).update(vars(filled.to(parallelism.device)))
        return answers

    def finish_step(self, step: Step) -> None:
        """Free the teacher's hidden states. Lightning keeps a step until the next one is ready."""
        for example in step.examples:
            example.teacher = None

    @property
    def with_penalty(self) -> WithPenalty:
        return self._balancing.run if self._balancing else without_penalty

    def begin_passes(self, packs: list[Pack]) -> None:
        """Run the teacher on these packs, and clear the step's scores. It is a collective.

        A step that has run out of memory starts again from here, so no score counts twice.
        """
        if self._teacher:
            for pack in packs:
                lacking = [example for example in pack.examples if example.teacher is None]
                self._teacher.annotate(lacking, self._learner.parallelism.model_group)
        self._pack_scores = []
        if self._balancing:
            self._balancing.begin_passes()

    def add_scores(self, scores: ScoreTensors) -> None:
        require(
            scores.keys() == self.objective.scores.keys(),
            f"{type(self.objective).__name__}.compute_loss returned the scores {list(scores)}, but "
            f"the class declares {list(self.objective.scores)}. List them all in its `scores`.",
        )
        self._pack_scores.append({name: values.detach() for name, values in scores.items()})

    def step_scores(self) -> Scores:
        """The mean of each score over the step. It is a collective."""
        scores = self._objective_scores()
        if self._balancing is None:
            return scores
        summed = partial(self._learner.parallelism.strategy.reduce, reduce_op="sum")
        return scores | self._balancing.step_scores(self._count, summed)

    def _objective_scores(self) -> Scores:
        """The mean of each of the objective's `scores`, from sums and counts over all processes.

        Only a pipeline's last stage has scores, and tensor-parallel ranks all have the same
        ones. Neither changes the ratio of a sum to a count.
        """
        names, parallelism = list(self.objective.scores), self._learner.parallelism
        if not names:
            return self._step_values
        totals = torch.zeros(len(names), 2, dtype=torch.float64, device=parallelism.device)
        for row, name in enumerate(names if self._pack_scores else []):
            values = torch.cat([own[name].double().flatten() for own in self._pack_scores])
            totals[row] = torch.stack([values.nansum(), values.isnan().logical_not().sum()])
        reduced = parallelism.strategy.reduce(totals, reduce_op="sum").tolist()
        pairs = zip(names, reduced, strict=True)
        return {name: total / count for name, (total, count) in pairs if count} | self._step_values

    # Evaluation

    @property
    def scores_records(self) -> bool:
        """Whether an evaluation gives each record the objective's own loss and scores."""
        return isinstance(self.objective, PreferenceObjective) and self._job.stage != "predict"

    def prepare_evaluation(self, records: np.ndarray) -> None:
        """Before `record_scores` is called for these records. It is a collective."""
        if not self.objective.uses_reference:
            return
        self._is_reference = self._learner.is_reference
        if not self._is_reference:
            self._policy.prepare_reference(self._job.evaluated_split, records)
        elif not self._job.trains:
            warn_once(
                "These weights were not trained against a reference model, so they are their own "
                "reference. All rewards are 0, and all pairs are ties."
            )

    def record_scores(self, index: int, logprobs: Sequence[float]) -> Scores:
        """A record's loss and scores, given the log-probability of each of its answers."""
        example = self._job.examples(self._job.evaluated_split)[index]
        return self._evaluate(example, list(logprobs), self._is_reference)

    def validation_scores(self, indices: Sequence[int]) -> list[Scores]:
        """The loss and scores of these validation records, after `prepare_run`. A collective."""
        split = self._job.examples("val")
        examples = [split[index] for index in indices]
        if self.objective.uses_reference and self._learner.is_reference:  # no pass is needed
            return [self._evaluate(each, self._policy.stored(each.sequences)) for each in examples]
        logprobs = iter(self._policy.of_bundles([each.sequences for each in examples]))
        return [self._evaluate(each, [next(logprobs) for _ in each.sequences]) for each in examples]

    def answer_scores(self, answers: Mapping[int, str]) -> dict[int, Scores]:
        """The rewards of an evaluation's answers, or the divergence from the teacher, by each
        record's index. Every rank passes all the answers. It is a collective."""
        scores: dict[int, Scores] = {index: {} for index in sorted(answers)}
        if self._job.rewards:
            rewards = self._rollouts.reward(self._job.evaluated_split, sorted(answers.items()))
            scores = dict(zip(scores, rewards, strict=True))
        if self._teacher:
            meter = DivergenceMeter(self._job, self._learner, self._plan, self._teacher)
            for index, divergence in meter.measure(list(scores)).items():
                scores[index][DIVERGENCE] = divergence
        return scores

    @torch.no_grad()
    def _evaluate(
        self, example: Example, logprobs: list[float], is_reference: bool = False
    ) -> Scores:
        """`is_reference` says that `logprobs` are also the reference's, so none need be stored."""
        objective = self.objective
        assert isinstance(objective, PreferenceObjective)
        if objective.uses_reference:
            example.reference_logprobs = (
                logprobs if is_reference else self._policy.stored(example.sequences)
            )
        losses, scores = objective.evaluate(torch.tensor(logprobs, dtype=torch.float64), [example])
        values = {name: float(value) for name, value in ({"loss": losses} | scores).items()}
        return {name: value for name, value in values.items() if not math.isnan(value)}
