"""Having the model write answers for a training step, and rewarding them.

The answers come from the inference engine, on the very weights that train. All ranks then exchange
them, so that the step's packs can be balanced by the lengths that the answers really have.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lit_sft.console import shortened, warn_once
from lit_sft.data.batches.groups import GroupStepMaker
from lit_sft.data.formats import jsonstream
from lit_sft.data.records.record import Record
from lit_sft.data.sample import Example, Sample
from lit_sft.device_memory import empty_allocator_cache
from lit_sft.inference.request import Request
from lit_sft.inference.transcript import Transcript
from lit_sft.metrics.names import ANSWER_LENGTH, CUT_OFF_SHARE, NO_SIGNAL, REWARD
from lit_sft.metrics.rewards import RewardFailed
from lit_sft.metrics.scoring import Scores, mean_scores
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.source import stop_tokens, vocabulary_size
from lit_sft.objectives import Rollout
from lit_sft.ops.paged_attention import PAGE
from lit_sft.parallel import collectives
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.memory_plan import MemoryPlan

_LONGEST_QUOTE = 2000  # characters of a record or an answer in a message


class _Written(NamedTuple):
    """A rollout as it is sent to the other ranks, which have its prompt already."""

    tokens: list[int]
    text: str
    is_cut_off: bool


@dataclass(frozen=True)
class StepAnswers:
    """All that a step learns from, on all ranks."""

    groups: list[list[Example]]  # by record, without the answers of weight 0
    answer_tokens: int  # including those answers
    rollouts: list[tuple[int, list[Rollout]]]  # each sampled record's index, and its answers

    def scores(self) -> Scores:
        answers = [answer for _, group in self.rollouts for answer in group]
        if not answers:
            return {}
        scores = mean_scores(answer.scores for answer in answers)
        if REWARD in scores:
            scores[NO_SIGNAL] = statistics.fmean(_has_no_signal(own) for _, own in self.rollouts)
        scores[ANSWER_LENGTH] = statistics.fmean(a.sequence.answer_tokens for a in answers)
        scores[CUT_OFF_SHARE] = statistics.fmean(answer.is_cut_off for answer in answers)
        return scores

    def best_and_worst(self, prompts: int) -> list[tuple[int, Rollout]]:
        """The best and the worst answer to so many prompts, each with its record's index. Prompts
        whose answers differ in reward come first."""
        answers: list[tuple[int, Rollout]] = []
        for index, group in sorted(self.rollouts, key=lambda p: _has_no_signal(p[1]))[:prompts]:
            best, *others = sorted(group, key=lambda answer: -answer.weight)
            answers += [(index, answer) for answer in (best, *others[-1:])]
        return answers


def _has_no_signal(group: list[Rollout]) -> bool:
    return not any(answer.weight for answer in group)


class RolloutRunner:
    """Samples answers and rewards them. All its public methods are collectives."""

    def __init__(self, job: Job, learner: Learner, plan: MemoryPlan) -> None:
        self._job, self._learner, self._plan = job, learner, plan
        self._parallelism = learner.parallelism

    def for_step(self, number: int) -> StepAnswers:
        steps, samples = self._plan.steps, self._job.data.splits["train"]
        assert isinstance(steps, GroupStepMaker)
        records = steps.order.records(number).tolist()
        sampled = [record for record in records if steps.is_sampled(number, record)]
        rollouts = list(zip(sampled, self._judged(sampled, number), strict=True))
        groups = [[Example([a.sequence], weight=a.weight) for a in own] for _, own in rollouts]
        for record in (record for record in records if record not in sampled):
            groups.append([Example([sequence]) for sequence in samples.sequences(record)])
        tokens = sum(each.sequences[0].answer_tokens for group in groups for each in group)
        return StepAnswers([[e for e in group if e.weight] for group in groups], tokens, rollouts)

    def _judged(self, records: list[int], step: int) -> list[list[Rollout]]:
        objective = self._job.objective
        groups = self.write("train", records, step, objective.samples)
        if objective.rewards:
            pairs = zip(records, groups, strict=True)
            scores = iter(self.reward("train", [(r, a.text) for r, group in pairs for a in group]))
            groups = [[replace(a, scores=next(scores)) for a in group] for group in groups]
            self._warn_of_cut_offs(groups)
        return list(map(objective.judge, groups))

    def _warn_of_cut_offs(self, groups: list[list[Rollout]]) -> None:
        if 2 * sum(all(answer.is_cut_off for answer in group) for group in groups) > len(groups):
            warn_once(
                f"For most prompts, all answers were cut off at {self._job.sampling.max_tokens:,} "
                "tokens, and so teach nothing. Raise model.generation.max_new_tokens."
            )

    # Writing

    def write(self, split: str, records: list[int], step: int, count: int) -> list[list[Rollout]]:
        """`count` answers to each of these records. Every rank passes all, and gets all."""
        if not records:
            return []
        samples, shard = self._job.data.splits[split], self._parallelism.eval_shard
        prompts = [Sample.of_prompt(samples.sequence(record, -1).prompt) for record in records]
        requests = {
            position: self._requests(prompts[position], [step, records[position]], count)
            for position in range(shard.rank, len(records), shard.ranks)
        }
        self._run([request for own in requests.values() for request in own], count)
        own = {position: list(map(self._read, each)) for position, each in requests.items()}
        written = self._parallelism.merge_by_data_rank(own)
        return [
            [
                Rollout(Sample.of_answer(prompt.ids, a.tokens), a.text, a.is_cut_off)
                for a in written[n]
            ]
            for n, prompt in enumerate(prompts)
        ]

    def _requests(self, prompt: Sample, key: list[int], count: int) -> list[Request]:
        """`key` has the step and the record. A seed never depends on the rank.

        Only the temperature shapes the distribution, because the loss assumes that.
        """
        job = self._job
        room = min(job.sampling.max_tokens, job.sampling.context - prompt.prompt_length)
        settings = Generation(room, do_sample=True, temperature=job.objective.temperature)
        seeds = np.random.SeedSequence([job.data.seed, *key]).generate_state(count).tolist()
        return [Request(prompt, settings, seed, self._stop) for seed in seeds]

    @cached_property
    def _stop(self) -> list[int]:
        job = self._job
        stop = stop_tokens(job.spec.source, job.data.format.eos_id)
        if not job.teacher:
            return stop
        # The teacher could not read a token from the padding of a larger vocabulary.
        return [*stop, *range(job.teacher.vocabulary, vocabulary_size(self._learner.lm.config))]

    def _run(self, requests: list[Request], count: int) -> None:
        """The engine is new each time, since an update makes all cached keys stale."""
        with self._learner.evaluating(), self._plan.gathered_if_it_fits():
            engine = self._plan.make_engine(Generation())
            for request in requests:
                engine.add(request)
            # The answers to one prompt share its keys, except those in its last page.
            prompts = sum(request.sample.prompt_length for request in requests) // count
            engine.expect(prompts + sum(request.max_tokens + 2 * PAGE for request in requests))
            while engine.is_busy():
                engine.step()
        self._plan.capacity = engine.capacity
        del engine
        empty_allocator_cache(self._parallelism.device)  # the step's passes need the cache's memory

    def _read(self, request: Request) -> _Written:
        reply = Transcript(self._job.data.format, request).finish()
        return _Written(request.written, reply.text, request.finish_reason == "length")

    # Rewarding

    def reward(self, split: str, answers: Sequence[tuple[int, str]]) -> list[Scores]:
        """The rewards of answers, each of which comes with its record's index. Every rank passes
        all the answers, and computes its share. If a reward fails, every rank raises."""
        reward, samples = self._job.rewards, self._job.data.splits[split]
        assert reward is not None
        strategy = self._parallelism.strategy
        rank, ranks = getattr(strategy, "global_rank", 0), collectives.world_size(strategy)
        own: dict[int, Scores | str] = {}
        cause = None
        for position in range(rank, len(answers), ranks):
            index, text = answers[position]
            record = samples.record(index)
            try:
                own[position] = reward(text, samples.reference(index), record.fields)
            except RewardFailed as error:
                own[position], cause = _describe(error, record, text), error.__cause__
                break
        outcomes = {k: v for each in collectives.all_gather(strategy, own) for k, v in each.items()}
        scores = []
        for _, outcome in sorted(outcomes.items()):
            if isinstance(outcome, str):
                raise RewardFailed(outcome) from cause
            scores.append(outcome)
        return scores


def _describe(error: RewardFailed, record: Record, answer: str) -> str:
    fields = shortened(jsonstream.dumps(record.fields), _LONGEST_QUOTE)
    return (
        f"{error}\n  The record is {record.location}: {fields}"
        f"\n  The answer is {shortened(repr(answer), _LONGEST_QUOTE)}\n"
        "Make the reward return a number for any answer, as a function of (prediction, record)."
    )
