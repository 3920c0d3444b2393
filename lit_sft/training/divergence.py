"""A student's divergence from its teacher on the validation records."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_sft.data.sample import Example, Sample
from lit_sft.ops import cpu_matmul
from lit_sft.parallel import collectives
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.logprobs import in_passes
from lit_sft.training.memory_plan import MemoryPlan
from lit_sft.training.rollouts import RolloutRunner
from lit_sft.training.teacher import Teacher


@dataclass(frozen=True)
class DivergenceMeter:
    """Runs the teacher and the student on validation records, without gradients."""

    job: Job
    learner: Learner
    plan: MemoryPlan
    teacher: Teacher

    @torch.inference_mode(False)  # what the ops cache here is used in training too
    @torch.no_grad()
    def measure(self, records: list[int]) -> dict[int, float]:
        """The objective's loss for each record, as a mean over its answer tokens. Every rank passes
        all the records, and gets all the results. It is a collective."""
        parallelism = self.learner.parallelism
        own = self._own_sequences(records)
        losses = defaultdict(list)
        for (index, _), by_token in zip(own, self._losses([s for _, s in own]), strict=True):
            losses[index].append(by_token)
        means = {index: float(torch.cat(each).double().mean()) for index, each in losses.items()}
        return parallelism.merge_by_data_rank(means)

    def _own_sequences(self, records: list[int]) -> list[tuple[int, Sample]]:
        """This rank's sequences, each with its record's index. If a record has no answer, the
        student writes one, always with the same seed."""
        samples, shard = self.job.data.splits["val"], self.learner.parallelism.eval_shard
        lengths = samples.column("answer_tokens")
        unanswered = [index for index in records if not lengths[index]]
        groups = RolloutRunner(self.job, self.learner, self.plan).write("val", unanswered, 0, 1)
        written = {i: [group[0].sequence] for i, group in zip(unanswered, groups, strict=True)}
        return [
            (index, sequence)
            for index in records[shard.rank :: shard.ranks]
            for sequence in written.get(index) or samples.sequences(index)
            if sequence.answer_tokens
        ]

    def _losses(self, sequences: list[Sample]) -> list[Tensor]:
        lm, parallelism = self.learner.lm, self.learner.parallelism
        # The teacher's memory is planned for a training pack.
        most_tokens = min(self.plan.pass_tokens, self.plan.budget.tokens)
        passes = in_passes([[each] for each in sequences], most_tokens)
        losses: list[Tensor] = []
        with self.learner.evaluating(), cpu_matmul.at_full_speed(parallelism.device, lm.dtype):
            # Under sharding, a rank that has no pass left runs a filler.
            while collectives.any_rank(parallelism.strategy, bool(samples := next(passes, []))):
                pack = replace(lm.pack(samples), examples=[Example([each]) for each in samples])
                self.teacher.annotate(pack.examples)
                answers = lm.answers(pack.to(parallelism.device))
                by_token, _ = self.job.objective.compute_loss(answers)
                losses += by_token.cpu().split(pack.answer_lengths)[: len(samples)]
        return losses
