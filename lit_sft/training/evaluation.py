"""Generating for an epoch's batches, and scoring what was generated."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torchmetrics import MetricCollection

from lit_sft.data.batches.loaders import EvalBatch
from lit_sft.data.chat.replies import Reply
from lit_sft.data.sample import IGNORE
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.inference.engine.sampling import non_finite_output_error
from lit_sft.inference.request import Request, record_seed
from lit_sft.inference.transcript import Transcript
from lit_sft.metrics.scoring import Scorer, Scores
from lit_sft.parallel import collectives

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
        is_cut_off: Whether max_new_tokens or the model's context ended the answer.
    """

    index: int
    text: str
    reference: str
    loss: float
    tokens: int
    reasoning: str = ""
    is_text: bool = False
    is_cut_off: bool = False


class Evaluation:
    """One epoch on one process. Its engine lives from batch to batch, so that the records of the
    next join while long answers are still being written."""

    def __init__(self, module: "SFTModule") -> None:
        self._module = module
        self._engine = _make_engine(module)
        if module.budget.gathers_to_generate:
            module.parallelism.keep_gathered(module.lm, True)
        self._indices: dict[Request, int] = {}  # of the record that each request is for
        # Of the records that are not finished
        self._references: dict[int, str] = {}
        self._losses: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._own: list[Prediction] = []
        self.is_gathered = False

    @torch.inference_mode(False)  # what the ops cache here is used in training too
    def step(self, batch: EvalBatch) -> list[Prediction]:
        module, engine = self._module, self._engine
        before = module.generated_before
        resumed = [before[index] for index in batch.references if index in before]
        new = {index: text for index, text in batch.references.items() if index not in before}
        self._references |= new
        self._add_other_losses(batch)
        finished = self._relayed([self._prediction(i, None) for i in new if i not in batch.prompts])
        for index, sample in batch.prompts.items():
            if index in new:
                request = Request(sample, module.generation, record_seed(module.data.seed, index))
                self._indices[request] = index
                engine.add(request)

        is_last = batch.number + 1 == number_of_batches(module.trainer)
        must_step = engine.is_busy if is_last else engine.is_full
        while must_step():
            finished += self._relayed(list(map(self._answered, engine.step())))
        self._own += resumed + finished
        return resumed + finished + (self.gather() if is_last else [])

    def close(self) -> None:
        module = self._module
        if module.budget.gathers_to_generate:
            module.parallelism.keep_gathered(module.lm, False)
        module.recovery.capacity = self._engine.capacity

    def _relayed(self, predictions: list[Prediction]) -> list[Prediction]:
        if self._module.relay:  # a reference may be too large to post, and is known there
            self._module.relay.send([vars(p) | {"reference": None} for p in predictions])
        return predictions

    def gather(self) -> list[Prediction]:
        """The other processes' predictions. Only here do those with whole models wait."""
        if self._module.relay:
            self._module.relay.wait_for_the_others()
        parallelism = self._module.parallelism
        shard = parallelism.shard.rank
        # Processes that split a model have the same predictions, so one list is kept for each.
        by_shard = dict(collectives.all_gather(parallelism.strategy, (shard, self._own)))
        del by_shard[shard]
        self.is_gathered = True
        return [prediction for theirs in by_shard.values() for prediction in theirs]

    def _add_other_losses(self, batch: EvalBatch) -> None:
        for samples, indices in zip(batch.other_groups, batch.other_indices, strict=True):
            if not self._engine.any_rank(any(index in self._references for index in indices)):
                continue  # a stopped job has done all of these
            for index, losses in zip(indices, self._engine.losses(samples), strict=False):
                if index in self._references:
                    self._losses[index].append(losses)

    def _answered(self, request: Request) -> Prediction:
        index = self._indices.pop(request)
        self._losses[index].append(request.losses)
        reply = Transcript(self._module.data.format, request).finish()
        return replace(self._prediction(index, reply), is_cut_off=request.finish_reason == "length")

    def _prediction(self, index: int, reply: Reply | None) -> Prediction:
        """Raw text has no reply."""
        losses = torch.cat(self._losses.pop(index))
        loss = float(losses.double().sum())
        if not math.isfinite(loss):
            raise non_finite_output_error(self._module.trainer.strategy.root_device)
        text, reasoning = (reply.text, reply.reasoning) if reply else ("", "")
        reference = self._references.pop(index)
        return Prediction(index, text, reference, loss, len(losses), reasoning, reply is None)


def _make_engine(module: "SFTModule") -> Engine:
    lm, parallelism = module.lm, module.parallelism
    any_rank = partial(collectives.any_rank, parallelism.strategy)
    return engine_class(lm, module.generation)(
        lm,
        parallelism.device,
        module.stop_tokens,
        module.recovery.capacity,
        any_rank if parallelism.in_lockstep else None,
        parallelism.generates_alone,
    )


def loss_without_generating(module: "SFTModule", batches: Iterable[EvalBatch]) -> float:
    """The loss that an evaluation would report, for batches that have no prompts. Every process
    must call this."""
    engine, parallelism = _make_engine(module), module.parallelism
    total, tokens = 0.0, 0
    for batch in batches:
        for group in batch.other_groups:
            samples = [sample for sample in group if set(sample.labels) != {IGNORE}]
            if engine.any_rank(bool(samples)):
                for losses in engine.losses(samples):
                    total += float(losses.double().sum())
                    tokens += len(losses)
    # Processes that split a model have the same sums, so one pair is kept for each.
    own = (parallelism.shard.rank, (total, tokens))
    sums = dict(collectives.all_gather(parallelism.strategy, own)).values()
    return sum(total for total, _ in sums) / sum(tokens for _, tokens in sums)


def number_of_batches(trainer: Trainer) -> float:
    """In this epoch, after any `limit_*_batches`."""
    if trainer.sanity_checking:
        return trainer.num_sanity_val_batches[0]
    if trainer.validating:
        return trainer.num_val_batches[0]
    return (trainer.num_test_batches if trainer.testing else trainer.num_predict_batches)[0]


def score(
    metrics: MetricCollection, predictions: list[Prediction], strategy: Strategy
) -> tuple[Scorer | None, Scores]:
    """The first process scores them in input order, so how they were dealt out cannot matter."""
    scoring = None
    scores: Scores = {}
    if predictions and strategy.is_global_zero:
        ordered = sorted(predictions, key=lambda prediction: prediction.index)
        if pairs := {p.index: (p.text, p.reference) for p in ordered if not p.is_text}:
            scoring = Scorer(metrics, pairs)
            scores |= scoring.total
        scores["loss"] = _mean_loss(ordered)
        if raw := [p for p in ordered if p.is_text]:
            scores["perplexity"] = math.exp(min(_mean_loss(raw), _LARGEST_EXPONENT))
    return scoring, strategy.broadcast(scores)


def _mean_loss(predictions: list[Prediction]) -> float:
    return sum(p.loss for p in predictions) / sum(p.tokens for p in predictions)
