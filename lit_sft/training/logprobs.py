"""Log-probabilities without gradients: of the model that trains, and of its reference.

The *reference* is the model that a run starts from. Its log-probabilities are computed before the
first step and then stored, each under a hash of its sequence. If one is missing later, as in a
`test`, the reference's weights take the place of the tuned ones for a while. So there is never a
second model in memory.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
import xxhash
from torch import Tensor

from lit_sft.console import log
from lit_sft.data.sample import Example, Sample
from lit_sft.inference.engine import Engine
from lit_sft.inference.engine.sampling import non_finite_output_error
from lit_sft.models.trained import Reference
from lit_sft.parallel import collectives
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.memory_plan import MemoryPlan

_PASSES_PER_CHUNK = 4  # after each chunk, the ranks exchange their results, which are then saved

Logprobs = dict[int, float]  # by the hash of the sequence
Bundle = Sequence[Sample]  # sequences with one prompt, which a pass computes once


class ReferenceJournal:
    """Saves the reference's log-probabilities as they come, so that a stopped job keeps them."""

    def open_reference(self, reference: Reference) -> Logprobs:
        """Returns what an earlier job has saved. Only the first process calls this."""
        raise NotImplementedError

    def append_logprobs(self, logprobs: Logprobs) -> None:
        """Only the first process calls this."""
        raise NotImplementedError

    def report_progress(self, records: int, total: int) -> None:
        """Every process calls this between chunks, so it may stop the job by raising."""
        raise NotImplementedError


class LogprobRunner:
    """The `Policy` of one job. All its public methods but `stored` are collectives."""

    def __init__(
        self, job: Job, learner: Learner, plan: MemoryPlan, journal: ReferenceJournal | None = None
    ) -> None:
        self._job, self._learner, self._plan, self._journal = job, learner, plan, journal
        self._strategy = learner.parallelism.strategy

    def logprobs(self, sequences: Sequence[Sample]) -> Tensor:
        return torch.tensor(self.of_bundles([[each] for each in sequences]), dtype=torch.float64)

    def reference_logprobs(self, sequences: Sequence[Sample]) -> Tensor:
        # `prepare_reference` has foreseen all of these, unless a callback has extended the run.
        missing = [[each] for each in sequences if _key(each) not in self._stored]
        if collectives.any_rank(self._strategy, bool(missing)):
            with self._learner.as_reference():
                self._compute_and_store(missing)
        return torch.tensor(self.stored(sequences), dtype=torch.float64)

    def mean(self, values: Tensor) -> float:
        by_rank = self._learner.parallelism.gather_by_data_rank(values.tolist())
        return float(np.mean([value for own in by_rank for value in own]))

    def stored(self, sequences: Sequence[Sample]) -> list[float]:
        """The reference's log-probabilities, which `prepare_reference` must have computed."""
        return [self._stored[_key(sequence)] for sequence in sequences]

    @torch.inference_mode(False)  # what the ops cache here is used in training too
    def of_bundles(self, bundles: Sequence[Bundle]) -> list[float]:
        """The present weights' log-probability of each sequence's answer, in order."""
        passes, logprobs = in_passes(bundles, self._plan.pass_tokens), []
        with self._learner.evaluating():
            # Under sharding, a rank that has no pass left runs a dummy one.
            while self._engine.any_rank(bool(samples := next(passes, []))):
                losses = self._engine.losses(samples)[: len(samples)]
                logprobs += [-float(own.double().sum()) for own in losses]
        return logprobs

    @cached_property
    def _engine(self) -> Engine:
        return self._plan.make_engine(self._job.settings.generation)

    # The reference

    def prepare_reference(self, split: str, records: np.ndarray) -> None:
        """Compute and store the reference's log-probabilities that these records still lack."""
        examples, shard = self._job.examples(split), self._learner.parallelism.eval_shard
        stored = self._stored

        def lacking(index: int) -> list[Sample]:
            return [each for each in _all_sequences(examples[index]) if _key(each) not in stored]

        own = [index for index in records[shard.rank :: shard.ranks].tolist() if lacking(index)]
        todo = np.concatenate(self._learner.parallelism.gather_by_data_rank(own)).astype(int)
        if not len(todo):
            return
        log.info(f"Computing the reference's log-probabilities for {len(todo):,} {split} records")
        with self._learner.as_reference():
            done = 0
            for chunk in self._chunks(split, todo):
                self._report(done, len(todo))
                bundles = map(lacking, chunk[shard.rank :: shard.ranks].tolist())
                self._compute_and_store(list(filter(None, bundles)))
                done += len(chunk)
            self._report(done, len(todo))

    def _chunks(self, split: str, records: np.ndarray) -> list[np.ndarray]:
        """The longest records come first, so that a lack of memory shows at once, and so that the
        ranks' shares of a chunk are about equal. A chunk has the same count for each rank."""
        ranks = self._learner.parallelism.eval_shard.ranks
        tokens = self._job.data.splits[split].column("tokens")
        ordered = records[np.argsort(-tokens[records], kind="stable")]
        room = _PASSES_PER_CHUNK * self._plan.capacity.pass_tokens
        chunks = []
        while len(ordered):
            size = ranks * max(1, room // tokens[ordered[0]])
            chunks.append(ordered[:size])
            ordered = ordered[size:]
        return chunks

    def _compute_and_store(self, bundles: Sequence[Bundle]) -> None:
        keys = [_key(sequence) for bundle in bundles for sequence in bundle]
        own = dict(zip(keys, self.of_bundles(bundles), strict=True))
        new = self._learner.parallelism.merge_by_data_rank(own)
        if not all(map(math.isfinite, new.values())):
            raise non_finite_output_error(self._learner.parallelism.device)
        self._stored.update(new)
        if journal := self._journal:
            collectives.on_first_rank(self._strategy, lambda: journal.append_logprobs(new))

    def _report(self, records: int, total: int) -> None:
        if self._journal:
            self._journal.report_progress(records, total)

    @cached_property
    def _stored(self) -> Logprobs:
        """A `fit` keeps its values in the reference, and so in its checkpoints. Any other job has
        values of its own, since it may run in another precision."""
        reference, journal = self._learner.find_reference(), self._journal
        stored = reference.logprobs if self._job.trains else {}
        if journal:
            saved = collectives.on_first_rank(
                self._strategy, lambda: journal.open_reference(reference)
            )
            stored.update(saved | stored)
            if self._job.trains and not self._learner.lm.finetuning.fits_in_memory:
                reference.weights = None  # the run folder has them now, so free their memory
        return stored


def in_passes(bundles: Sequence[Bundle], most_tokens: int) -> Iterator[list[Sample]]:
    """The bundles' sequences in order, in passes of at most so many tokens, or of one bundle."""
    samples: list[Sample] = []
    tokens = 0
    for bundle in bundles:
        size = len(bundle) * max(len(sample.ids) for sample in bundle)
        if samples and tokens + size > most_tokens:
            yield samples
            samples, tokens = [], 0
        samples += bundle
        tokens += size
    yield samples


def _all_sequences(example: Example) -> list[Sample]:
    return [*example.sequences, *filter(None, [example.mismatched])]


def _key(sequence: Sample) -> int:
    """Checkpoints store these hashes, so their definition must not change."""
    ids = np.array([sequence.prompt_length, *sequence.ids], dtype="<i4")
    return xxhash.xxh3_64_intdigest(ids.tobytes()) >> 1  # to fit a signed integer
