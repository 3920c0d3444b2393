"""Generating for a batch, and scoring what was generated."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torchmetrics import MetricCollection

from lit_sft import metrics as text_metrics
from lit_sft.data.batching import EvalBatch
from lit_sft.data.packing import Pack
from lit_sft.errors import require
from lit_sft.inference.decoding import NOT_FINITE, generate, has_stopped
from lit_sft.parallel import collectives
from lit_sft.parallel.base import Parallelism

if TYPE_CHECKING:
    from lit_sft.training.module import SFTModule


@dataclass
class Prediction:
    """What the model made of one record.

    Attributes:
        index: The record's place in its split.
        text: The generated answer, without its reasoning.
        reference: The record's own answer, or "" if it has none.
        loss: The sum of the cross-entropies of the tokens of the record's own answers.
        tokens: How many those are.
        reasoning: What the model wrote in its think block.
    """

    index: int
    text: str
    reference: str
    loss: float
    tokens: int
    reasoning: str = ""


@torch.inference_mode(False)  # what the ops cache here is used in training too
def predict(module: "SFTModule", batch: EvalBatch) -> list[Prediction]:
    """The predictions for the batches of all data-parallel ranks."""
    parallelism, data, pack = module.parallelism, module.data, batch.pack

    def any_rank(value: bool) -> bool:
        return collectives.any_rank(parallelism.strategy, value)

    # A batch is generated whole or not at all, since a text can depend on the others in it. The
    # ranks decide together, since sharded ones must all call the model.
    before = module.generated_before
    if before and not any_rank(any(index not in before for index in batch.indices)):
        return _gather(parallelism, [before[index] for index in batch.indices])

    if module.generation.do_sample:  # a batch holds the same records on any number of ranks
        torch.manual_seed(data.seed + min(batch.indices, default=0))
    lockstep = any_rank if parallelism.in_lockstep else None
    answers, losses = generate(module.lm, pack, module.generation, module.stop_tokens, lockstep)

    by_record = dict(zip(batch.indices, _by_sequence(losses, pack), strict=False))
    with torch.no_grad():
        for other, indices in zip(batch.other_packs, batch.other_indices, strict=True):
            for index, more in zip(indices, _by_sequence(module.lm(other), other), strict=False):
                by_record[index] = torch.cat([by_record[index], more])

    ids, paths = pack.ids.cpu(), pack.paths.cpu()
    own = []
    for row, (index, reference) in enumerate(zip(batch.indices, batch.references, strict=True)):
        prompt = ids[paths[row, : pack.prompt_lengths[row]]].tolist()
        finished = has_stopped(module.lm, module.generation, prompt, answers[row])
        reply, loss = data.format.read(answers[row], prompt, finished), by_record[index]
        own.append(
            Prediction(index, reply.text, reference, float(loss.sum()), len(loss), reply.reasoning)
        )
    return _gather(parallelism, own)


def _by_sequence(losses: Tensor, pack: Pack) -> tuple[Tensor, ...]:
    return losses.cpu().double().split(pack.answer_lengths)


def _gather(parallelism: Parallelism, own: list[Prediction]) -> list[Prediction]:
    # Processes that split a model have the same predictions, so one list is kept for each shard.
    by_shard = dict(collectives.all_gather(parallelism.strategy, (parallelism.shard.rank, own)))
    predictions = [prediction for shard in by_shard.values() for prediction in shard]
    require(all(math.isfinite(prediction.loss) for prediction in predictions), NOT_FINITE)
    return predictions


def score(
    metrics: MetricCollection, predictions: list[Prediction], strategy: Strategy
) -> dict[str, float]:
    """The first process scores them in input order, so how they were dealt out cannot matter."""
    scores = {}
    if predictions and strategy.is_global_zero:
        ordered = sorted(predictions, key=lambda prediction: prediction.index)
        texts, references = [p.text for p in ordered], [p.reference for p in ordered]
        scores = text_metrics.score(metrics, texts, references)
        scores["loss"] = sum(p.loss for p in ordered) / sum(p.tokens for p in ordered)
    return strategy.broadcast(scores)
