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
from lit_sft.data.chat.replies import Reply
from lit_sft.data.packing import Pack
from lit_sft.errors import require
from lit_sft.inference.decoding import NOT_FINITE, AnyRank, generate, has_stopped
from lit_sft.parallel import collectives
from lit_sft.parallel.base import Parallelism

if TYPE_CHECKING:
    from lit_sft.training.module import SFTModule

_LARGEST_EXPONENT = 88  # that fp32 can take, in which Lightning logs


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
        is_text: Whether the record is raw text, for which nothing is generated.
    """

    index: int
    text: str
    reference: str
    loss: float
    tokens: int
    reasoning: str = ""
    is_text: bool = False


@torch.inference_mode(False)  # what the ops cache here is used in training too
def predict(module: "SFTModule", batch: EvalBatch) -> list[Prediction]:
    """The predictions for the batches of all data-parallel ranks."""
    parallelism = module.parallelism

    def any_rank(value: bool) -> bool:
        return collectives.any_rank(parallelism.strategy, value)

    # A batch is generated whole or not at all, since a text can depend on the others in it. The
    # ranks decide together, since sharded ones must all call the model.
    before = module.generated_before
    if before and not any_rank(any(index not in before for index in batch.indices)):
        return _gather(parallelism, [before[index] for index in batch.indices])

    replies, losses = _generate(module, batch, any_rank)
    with torch.no_grad():
        for other, indices in zip(batch.other_packs, batch.other_indices, strict=True):
            for index, more in zip(indices, _by_sequence(module.lm(other), other), strict=False):
                losses[index] = torch.cat([losses[index], more]) if index in losses else more

    own = []
    for index, reference in zip(batch.indices, batch.references, strict=True):
        reply, loss = replies.get(index, Reply("")), losses[index]
        figures = float(loss.sum()), len(loss)
        is_text = index not in replies
        own.append(Prediction(index, reply.text, reference, *figures, reply.reasoning, is_text))
    return _gather(parallelism, own)


def _generate(
    module: "SFTModule", batch: EvalBatch, any_rank: AnyRank
) -> tuple[dict[int, Reply], dict[int, Tensor]]:
    """For each record that has a prompt: the reply, and the losses of its last sequence."""
    data, pack = module.data, batch.pack
    if pack is None:
        return {}, {}
    if module.generation.do_sample:  # a batch holds the same records on any number of ranks
        torch.manual_seed(data.seed + min(batch.indices, default=0))
    lockstep = any_rank if module.parallelism.in_lockstep else None
    answers, losses = generate(module.lm, pack, module.generation, module.stop_tokens, lockstep)

    ids, paths = pack.ids.cpu(), pack.paths.cpu()
    replies = {}
    for row, index in enumerate(batch.prompted):
        prompt = ids[paths[row, : pack.prompt_lengths[row]]].tolist()
        finished = has_stopped(module.lm, module.generation, prompt, answers[row])
        replies[index] = data.format.read(answers[row], prompt, finished)
    return replies, dict(zip(batch.prompted, _by_sequence(losses, pack), strict=False))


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
        if answered := [p for p in ordered if not p.is_text]:
            texts, references = [p.text for p in answered], [p.reference for p in answered]
            scores = text_metrics.score(metrics, texts, references)
        scores["loss"] = _mean_loss(ordered)
        if raw := [p for p in ordered if p.is_text]:
            scores["perplexity"] = math.exp(min(_mean_loss(raw), _LARGEST_EXPONENT))
    return strategy.broadcast(scores)


def _mean_loss(predictions: list[Prediction]) -> float:
    return sum(p.loss for p in predictions) / sum(p.tokens for p in predictions)
