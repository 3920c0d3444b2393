"""Evaluating one split: generating for its records, saving each as it ends, and scoring all."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torchmetrics import MetricCollection

from lit_sft.data.batches.loaders import EvalBatch
from lit_sft.data.chat.replies import Reply
from lit_sft.data.sample import Sample
from lit_sft.data.sources import GENERAL
from lit_sft.inference.constraints.grammar import AnswerForm
from lit_sft.inference.constraints.matcher import Constrainer
from lit_sft.inference.engine.sampling import non_finite_output_error
from lit_sft.inference.request import Request, record_seed
from lit_sft.inference.transcript import Transcript
from lit_sft.metrics.names import of_source
from lit_sft.metrics.scoring import Scorer, Scores, mean_scores
from lit_sft.models.pretrained.source import stop_tokens, vocabulary_size
from lit_sft.parallel import collectives
from lit_sft.parallel.message_queue import MessageQueue
from lit_sft.training import forgetting
from lit_sft.training.criterion import Criterion
from lit_sft.training.job import Job
from lit_sft.training.learner import Learner
from lit_sft.training.memory_plan import MemoryPlan

_LARGEST_EXPONENT = 88  # Lightning logs in fp32, where e to a higher power overflows
_PAUSE_SECONDS = 0.02
_MOST_SILENT_SECONDS = 120


@dataclass
class Prediction:
    """What the model made of one record.

    Attributes:
        index: The record's position in its split.
        text: The generated answer, without its reasoning.
        reference: The record's own answer, or "" if it has none.
        loss: The sum of the cross-entropies of the tokens of the record's own answers.
        tokens: The number of those tokens.
        reasoning: What the model wrote in its think block.
        is_text: Whether the record is raw text, for which nothing is generated.
        is_cut_off: Whether max_new_tokens or the model's context ended the answer.
        scores: For preference data, the objective's loss and scores. The record's own answer is
            then the chosen one. `Evaluator.finish` adds any reward, or the divergence.
    """

    index: int
    text: str
    reference: str
    loss: float
    tokens: int
    reasoning: str = ""
    is_text: bool = False
    is_cut_off: bool = False
    scores: Scores = field(default_factory=dict)


@dataclass(frozen=True)
class EvaluationResult:
    scores: Scores = field(default_factory=dict)
    scorer: Scorer | None = None  # can score any of the records. Only the first process has it.


class Journal:
    """Saves predictions as they are finished, so that a stopped job need not generate them again.

    Only the first process calls these methods.
    """

    def open_journal(self) -> list[Prediction]:
        """Returns what a stopped job has saved."""
        raise NotImplementedError

    def append_to_journal(self, predictions: list[Prediction]) -> None:
        raise NotImplementedError


class Evaluator:
    """One pass over a split. Making one is a collective, and so is each of its methods.

    Its inference engine lives from batch to batch, so that the records of the next batch join
    while long answers are still being written.

    Args:
        batches: How many times `step` will be called.
    """

    def __init__(
        self,
        job: Job,
        learner: Learner,
        plan: MemoryPlan,
        criterion: Criterion,
        batches: float,
        journal: Journal | None = None,
    ) -> None:
        self._job, self._learner, self._plan, self._batches = job, learner, plan, batches
        self._criterion = criterion
        if criterion.scores_records:
            criterion.prepare_evaluation(plan.eval_batches().indices_in(batches))
        general = job.data.splits.get(GENERAL)
        # This comes before the engine, whose caches and gathered weights are the tuned model's.
        self._forgetting = forgetting.measure(learner, general) if general else {}
        strategy = learner.parallelism.strategy
        saved = collectives.on_first_rank(strategy, journal.open_journal) if journal else []
        self._saved = {prediction.index: prediction for prediction in saved}
        self._relay = _Relay(job, strategy, journal) if journal else None
        self._engine = plan.make_engine(job.settings.generation)
        self._stop = stop_tokens(job.spec.source, job.data.format.eos_id)
        size = vocabulary_size(learner.lm.config)
        self._constrainer = Constrainer(job.data.format, size, self._stop)
        plan.keep_gathered(True)
        self.predictions: list[Prediction] = []  # this rank's, until `exchange` adds the others'
        self.has_exchanged = False
        # What is known of the records that are not finished
        self._indices: dict[Request, int] = {}
        self._references: dict[int, str] = {}
        self._losses: defaultdict[int, list[Tensor]] = defaultdict(list)

    @torch.inference_mode(False)  # what the ops cache here is used in training too
    def step(self, batch: EvalBatch) -> list[Prediction]:
        """Hand a batch to the engine. Returns the predictions that have finished meanwhile.

        The last step also returns those of the other ranks, so that each rank gets all.
        """
        engine = self._engine
        finished = [self._saved[index] for index in batch.references if index in self._saved]
        new = {index: text for index, text in batch.references.items() if index not in self._saved}
        self._references |= new
        self._add_other_losses(batch)
        finished += self._save(self._prediction(i, None) for i in new if i not in batch.prompts)
        for index, sample in batch.prompts.items():
            if index in new:
                request = self._request(index, sample)
                self._indices[request] = index
                engine.add(request)

        is_last = batch.number + 1 == self._batches
        must_step = engine.is_busy if is_last else engine.is_full
        while must_step():
            finished += self._save(map(self._answered, engine.step()))
        self.predictions += finished
        return finished + (self.exchange() if is_last else [])

    def exchange(self) -> list[Prediction]:
        """Returns the other ranks' predictions. Under DDP, ranks wait for each other only here."""
        if self._relay:
            self._relay.wait_for_other_ranks()
        parallelism = self._learner.parallelism
        rank = parallelism.eval_shard.rank
        # Processes that split one model have the same predictions, so one list is kept for them.
        by_rank = dict(collectives.all_gather(parallelism.strategy, (rank, self.predictions)))
        del by_rank[rank]
        others = [prediction for predictions in by_rank.values() for prediction in predictions]
        self.predictions += others
        self.has_exchanged = True
        return others

    def finish(self, metrics: MetricCollection) -> EvaluationResult:
        """Score on the first process and in input order, so no strategy can change a score."""
        parallelism = self._learner.parallelism
        self._plan.capacity = self._engine.capacity
        del self._engine  # whose cache is no longer needed
        self._plan.keep_gathered(False)
        # The journal does not hold rewards, so a corrected reward function applies to all answers.
        added = self._criterion.answer_scores({p.index: p.text for p in self.predictions})
        for prediction in self.predictions:
            prediction.scores |= added[prediction.index]

        scorer = None
        scores: Scores = {}
        if parallelism.strategy.is_global_zero:
            ordered = sorted(self.predictions, key=lambda prediction: prediction.index)
            pairs = {
                p.index: (p.text, p.reference) for p in ordered if p.reference and not p.is_text
            }
            taken = self._job.objective.evaluation_scores
            scorer = Scorer(metrics, pairs, taken) if pairs else None
            by_index = {prediction.index: prediction for prediction in ordered}
            scores = scores_of(ordered, scorer) | self._forgetting
            named = self._job.data.by_source_name(self._job.evaluated_split, by_index)
            for name, indices in named.items():
                scores |= of_source(name, scores_of([by_index[i] for i in indices], scorer))
        return EvaluationResult(parallelism.strategy.broadcast(scores), scorer)

    def _request(self, index: int, sample: Sample) -> Request:
        data, settings = self._job.data, self._job.settings.generation
        request = Request(sample, settings, record_seed(data.seed, index), self._stop)
        form = AnswerForm.of(settings)
        request.constraint = self._constrainer.constraint(form, request.prompt, data.thinks)
        return request

    def _save(self, finished: Iterable[Prediction]) -> list[Prediction]:
        predictions = list(finished)
        if self._relay:
            self._relay.send(predictions)
        return predictions

    def _add_other_losses(self, batch: EvalBatch) -> None:
        """Score the sequences that nothing is generated from, such as earlier turns."""
        for samples, indices in zip(batch.other_groups, batch.other_indices, strict=True):
            if not self._engine.any_rank(any(index in self._references for index in indices)):
                continue  # a stopped job has done all of these
            for index, losses in zip(indices, self._engine.losses(samples), strict=False):
                if index in self._references:
                    self._losses[index].append(losses)

    def _answered(self, request: Request) -> Prediction:
        index = self._indices.pop(request)
        self._losses[index].append(request.losses)
        reply = Transcript(self._job.data.format, request).finish()
        return replace(self._prediction(index, reply), is_cut_off=request.finish_reason == "length")

    def _prediction(self, index: int, reply: Reply | None) -> Prediction:
        """Raw text has no reply."""
        by_sequence = self._losses.pop(index)
        sums = [float(losses.double().sum()) for losses in by_sequence]
        if not math.isfinite(sum(sums)):
            raise non_finite_output_error(self._learner.parallelism.device)
        text, reasoning = (reply.text, reply.reasoning) if reply else ("", "")
        reference = self._references.pop(index)
        scores: Scores = {}
        if self._criterion.scores_records:  # the last sequence is the prompt alone
            scores = self._criterion.record_scores(index, [-loss for loss in sums[:-1]])
            sums, by_sequence = (sums[:1], by_sequence[:1]) if reference else ([], [])
        tokens = sum(map(len, by_sequence))
        return Prediction(
            index, text, reference, sum(sums), tokens, reasoning, reply is None, scores=scores
        )


class _Relay:
    """Brings each rank's predictions to the first process's journal, and lets no rank wait."""

    def __init__(self, job: Job, strategy: Strategy, journal: Journal) -> None:
        self._samples = job.data.splits[job.evaluated_split]
        self._strategy, self._journal = strategy, journal
        self._predictions = MessageQueue(strategy)
        self._done = MessageQueue(strategy)  # a message from each process that has finished

    def send(self, predictions: Sequence[Prediction]) -> None:
        """The first process posts its own too, so that the others can see that it is at work."""
        for prediction in predictions:
            # A reference may be too large to post, and the first process can look it up.
            self._predictions.post(vars(prediction) | {"reference": None})
        if self._strategy.is_global_zero and (posted := list(self._predictions.take())):
            for fields in posted:
                fields["reference"] = self._samples.reference(fields["index"])
            self._journal.append_to_journal([Prediction(**fields) for fields in posted])

    def wait_for_other_ranks(self) -> None:
        """A collective would time out if a rank is far behind, and would save nothing meanwhile.

        But only a collective notices a dead process, so this returns after a long silence.
        """
        self._done.post(None)
        posts, heard_at = len(self._predictions), time.monotonic()
        while len(self._done) < collectives.world_size(self._strategy):
            time.sleep(_PAUSE_SECONDS)
            self.send([])  # on the first process, this saves what the others have posted
            if len(self._predictions) > posts:
                posts, heard_at = len(self._predictions), time.monotonic()
            elif time.monotonic() - heard_at > _MOST_SILENT_SECONDS:
                return


def scores_of(predictions: Sequence[Prediction], scorer: Scorer | None) -> Scores:
    """The scores of these predictions together. A preference objective has its own loss."""
    scores: Scores = {}
    if scorer and (indices := [p.index for p in predictions if p.index in scorer.pairs]):
        scores |= scorer.total if len(indices) == len(scorer.pairs) else scorer.of(indices)
    if scored := [p for p in predictions if p.reference or p.is_text]:
        scores["loss"] = _mean_loss(scored)
    if raw_text := [p for p in scored if p.is_text]:
        scores["perplexity"] = math.exp(min(_mean_loss(raw_text), _LARGEST_EXPONENT))
    return scores | mean_scores(p.scores for p in predictions)


def _mean_loss(predictions: list[Prediction]) -> float:
    return sum(p.loss for p in predictions) / sum(p.tokens for p in predictions)
