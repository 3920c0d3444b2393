"""Validating outside Lightning's loop: before a run's first step, and for `tune`.

If the objective's `goal` is the loss, nothing is generated, and only the losses are reported.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import torch
from torchmetrics import MetricCollection

from lit_sft.data.batches.loaders import EvalBatch, EvalBatches
from lit_sft.metrics.names import of_source
from lit_sft.metrics.scoring import Scores, mean_scores
from lit_sft.training.criterion import Criterion
from lit_sft.training.evaluator import Evaluator
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.memory_plan import MemoryPlan


@dataclass
class RecordLoss:
    """A record's loss is `total / weight`. Under SFT, the weight is its answers' tokens."""

    total: float = 0.0
    weight: int = 0
    scores: Scores = field(default_factory=dict)  # of an objective on preference data


@torch.no_grad()
def validate(
    job: Job,
    learner: Learner,
    plan: MemoryPlan,
    criterion: Criterion,
    metrics: MetricCollection,
    batches: EvalBatches,
    count: int,
    on_batch: Callable[[EvalBatch], object] = lambda _: None,
) -> Scores:
    """The scores of the first `count` batches. `on_batch` follows each. It is a collective."""

    def taken(batches: EvalBatches) -> Iterator[EvalBatch]:
        for batch in islice(batches, count):
            yield batch
            on_batch(batch)

    if job.objective.goal == "loss":
        return _means(
            job, _by_record(job, learner, plan, criterion, taken(batches.without_prompts()))
        )
    with learner.evaluating():
        evaluator = Evaluator(job, learner, plan, criterion, count)
        for batch in taken(batches):
            evaluator.step(batch)
        return evaluator.finish(metrics).scores


def _by_record(
    job: Job, learner: Learner, plan: MemoryPlan, criterion: Criterion, batches: Iterable[EvalBatch]
) -> dict[int, RecordLoss]:
    """The losses of batches without prompts, by each record's index. It is a collective."""
    if criterion.scores_records:
        own = {}
        for batch in batches:
            indices = batch.indices.tolist()
            for index, scores in zip(indices, criterion.validation_scores(indices), strict=True):
                own[index] = RecordLoss(scores["loss"], 1, scores)
    else:
        own = _cross_entropies(job, learner, plan, batches)
    return dict(sorted(learner.parallelism.merge_by_data_rank(own).items()))


def _cross_entropies(
    job: Job, learner: Learner, plan: MemoryPlan, batches: Iterable[EvalBatch]
) -> dict[int, RecordLoss]:
    engine = plan.make_engine(job.settings.generation)
    records: defaultdict[int, RecordLoss] = defaultdict(RecordLoss)
    with learner.evaluating():
        for batch in batches:
            for group, indices in zip(batch.other_groups, batch.other_indices, strict=True):
                pairs = zip(indices, group, strict=True)
                labelled = [(i, sample) for i, sample in pairs if sample.answer_tokens]
                if not engine.any_rank(bool(labelled)):
                    continue
                losses = engine.losses([sample for _, sample in labelled])
                for (index, _), own in zip(labelled, losses, strict=False):
                    records[index].total += float(own.double().sum())
                    records[index].weight += len(own)
    return dict(records)


def _mean(records: Iterable[RecordLoss]) -> Scores:
    records = list(records)
    loss = sum(record.total for record in records) / sum(record.weight for record in records)
    return {"loss": loss} | mean_scores(record.scores for record in records)


def _means(job: Job, records: dict[int, RecordLoss]) -> Scores:
    """The means over all records, and over those of each named source."""
    means = _mean(records.values())
    for name, indices in job.data.by_source_name(job.evaluated_split, records).items():
        means |= of_source(name, _mean(records[index] for index in indices))
    return means
