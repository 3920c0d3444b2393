"""The validation scores that need no generating: before a run's first step, and for `tune`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from lit_sft.data.batches.loaders import EvalBatch
from lit_sft.data.sample import IGNORE
from lit_sft.metrics.names import of_source
from lit_sft.metrics.scoring import Scores
from lit_sft.training.criterion import Criterion, mean_scores
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.memory_plan import MemoryPlan


@dataclass
class RecordLoss:
    """A record's loss is `total / weight`. Under SFT, the weight is its answers' tokens."""

    total: float = 0.0
    weight: int = 0
    scores: Scores = field(default_factory=dict)  # of an objective on preference data


def by_record(
    job: Job, learner: Learner, plan: MemoryPlan, criterion: Criterion, batches: Iterable[EvalBatch]
) -> dict[int, RecordLoss]:
    """For batches without prompts, by each record's index. It is a collective."""
    if criterion.scores_records:
        own = {}
        for batch in batches:
            indices = batch.indices.tolist()
            for index, scores in zip(indices, criterion.validation_scores(indices), strict=True):
                own[index] = RecordLoss(scores["loss"], 1, scores)
    else:
        own = _cross_entropies(job, learner, plan, batches)
    by_rank = learner.parallelism.gather_by_data_rank(own)
    return dict(sorted(item for each in by_rank for item in each.items()))


def _cross_entropies(
    job: Job, learner: Learner, plan: MemoryPlan, batches: Iterable[EvalBatch]
) -> dict[int, RecordLoss]:
    engine = plan.make_engine(job.settings.generation)
    records: defaultdict[int, RecordLoss] = defaultdict(RecordLoss)
    with learner.evaluating():
        for batch in batches:
            for group, indices in zip(batch.other_groups, batch.other_indices, strict=True):
                pairs = zip(indices, group, strict=True)
                labelled = [(i, sample) for i, sample in pairs if set(sample.labels) != {IGNORE}]
                if not engine.any_rank(bool(labelled)):
                    continue
                losses = engine.losses([sample for _, sample in labelled])
                for (index, _), own in zip(labelled, losses, strict=False):
                    records[index].total += float(own.double().sum())
                    records[index].weight += len(own)
    return dict(records)


def mean(records: Iterable[RecordLoss]) -> Scores:
    records = list(records)
    loss = sum(record.total for record in records) / sum(record.weight for record in records)
    return {"loss": loss} | mean_scores(record.scores for record in records)


def scores(job: Job, records: dict[int, RecordLoss]) -> Scores:
    """The means over all records, and over those of each named source."""
    means = mean(records.values())
    for name, indices in job.data.by_source_name("val", records).items():
        means |= of_source(name, mean(records[index] for index in indices))
    return means
