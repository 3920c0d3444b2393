"""Writing an evaluation's predictions and scores into the run folder, and into the log."""

import time
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_sft import files
from lit_sft.console import log, warn_once
from lit_sft.data.sources import GENERAL
from lit_sft.metrics.classification import CLASSIFICATION, MACRO_F1
from lit_sft.metrics.collection import NAMES
from lit_sft.metrics.names import ALSO_IN_TRAIN, CUT_OFF, LOSSES, REWARD, without_source
from lit_sft.metrics.scoring import DECIMALS, Scorer, Scores
from lit_sft.models.trained import TunedWeights
from lit_sft.objectives.config import as_config
from lit_sft.parsing import plain
from lit_sft.storage import results
from lit_sft.storage.partial_file import PartialFile
from lit_sft.storage.predictions import SCORES, Line, json_line, make_line, scores_field
from lit_sft.storage.results import PREFIX, ResultsFolder, finite, prefixed
from lit_sft.storage.run.config_file import portable
from lit_sft.storage.run.folder import Run
from lit_sft.training.callbacks.display import EvaluationProgress, log_line
from lit_sft.training.callbacks.monitors import rouge_for
from lit_sft.training.callbacks.run_folder import results_name, run_of
from lit_sft.training.evaluator import Journal, Prediction, scores_of
from lit_sft.training.job import Job
from lit_sft.training.lightning_compat import number_of_batches
from lit_sft.training.loggers import LoggedAnswer
from lit_sft.training.loggers.local import log_samples
from lit_sft.training.module import SFTModule

_IN_MEMORY = "memory"  # what results call weights that no file holds
_MOST_SOURCES = 50  # a field `source` with more values than this does not name corpora
_EXAMPLES = 5  # records, for the loggers
_STEPS = ("validation_step", "test_step", "predict_step")


class ResultsWriter(Callback, Journal):
    """Writes the results from the predictions that the module's steps return.

    It is also the Evaluator's `Journal`. That partial file serves only to resume a stopped job.
    """

    def __init__(self) -> None:
        self.progress: EvaluationProgress | None = None  # while an evaluation runs
        self.results: dict[str, Any] = {}  # of the latest evaluation

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        name = results_name(module.job.stage, module.is_tuned)
        self.folder = ResultsFolder(run_of(trainer).path / name)
        self.progress, self.results = None, {}

    def _start(self, trainer: pl.Trainer, module: SFTModule) -> None:
        job, split = module.job, module.job.evaluated_split
        self._trainer, self._split, self._samples = trainer, split, job.data.splits[split]
        self._source_names = job.data.names_of_records(split)
        self._is_rejected = self._samples.column("is_rejected")
        self._predictions: dict[int, Prediction] = {}
        self._batches, self._seconds = 0, 0.0
        self._started = time.perf_counter()
        # A subclass's own step may change the predictions, in ways that the settings do not show.
        self._can_resume = not (
            job.trains or any(is_overridden(s, module, SFTModule) for s in _STEPS)
        )
        in_batch = job.data.eval_batch_size * module.learner.parallelism.eval_shard.ranks
        self._total = int(min(len(self._samples), number_of_batches(trainer) * in_batch))

        weights = None
        if module.is_tuned or job.trains:
            weights = module.learner.read_on_first_rank(lambda w: describe_weights(w, job.trains))
        self._spec: results.EvaluationSpec = {
            "stage": job.stage,
            "provenance": describe_provenance(job, weights, split),
            "generation": asdict(module.generation),
            "seed": job.data.seed,
            "module": type(module).__qualname__,
            "metrics": sorted(map(str, module.metrics)),
            "chosen_metrics": module.hparams.get("metrics"),
            "limit_batches": getattr(trainer, f"limit_{split}_batches"),
        }
        if module.criterion.scores_records:
            self._spec["objective"] = plain(as_config(job.objective))
        if job.rewards:
            self._spec[results.REWARD_USED] = job.rewards.as_config()
        if not job.trains:
            names = results.scored_files(self._spec["provenance"])
            log.info(f"Evaluating {len(self._samples):,} records of {names}")

    def open_journal(self) -> list[Prediction]:
        self.folder.make_room_for(self._spec)
        self._journal = PartialFile(
            self.folder.path / results.PARTIAL, results.spec_key(self._spec)
        )
        entries = self._journal.start(keep=self._can_resume)
        self._started -= max((entry["seconds"] for entry in entries), default=0)
        self.progress = EvaluationProgress(self._split, self._total, (e["index"] for e in entries))
        if entries:
            log.info(f"Going on: {len(entries):,} of {len(self._samples):,} records were done.")
        return [
            Prediction(
                index=entry["index"],
                text=entry["prediction"]["predict"],
                reference=entry["reference"],
                loss=entry["loss"],
                tokens=entry["tokens"],
                reasoning=entry["reasoning"],
                is_text=entry["is_text"],
                is_cut_off=entry["prediction"][CUT_OFF],
                scores=entry.get("scores", {}),
            )
            for entry in entries
        ]

    def append_to_journal(self, predictions: list[Prediction]) -> None:
        assert self.progress is not None
        now = time.perf_counter()
        # The processes that split one model all send its predictions.
        new = {p.index: p for p in predictions if p.index not in self.progress.finished}
        self._journal.add(
            {
                "index": prediction.index,
                "prediction": self._line(prediction),
                "reference": prediction.reference,
                "reasoning": prediction.reasoning,
                "is_text": prediction.is_text,
                "loss": prediction.loss,
                "tokens": prediction.tokens,
                "scores": prediction.scores,
                "seconds": round(now - self._started, 4),
            }
            for prediction in new.values()
        )
        self.progress.add(new)
        self.progress.log_now_and_then(self._trainer)

    def _collect(self, _: pl.Trainer, __: SFTModule, outputs: list[Prediction], *___: Any) -> None:
        self._batches, self._seconds = self._batches + 1, time.perf_counter() - self._started
        self._predictions.update((prediction.index, prediction) for prediction in outputs)

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: SFTModule) -> None:
        """The count is logged so that the checkpoints keep it beside each step's scores."""
        if module.job.trains and not module.job.data.only_text("val"):
            count = sum(prediction.is_cut_off for prediction in self._predictions.values())
            module.log(f"val/{CUT_OFF}", float(count))

    def _finish(self, trainer: pl.Trainer, module: SFTModule) -> None:
        predictions = [self._predictions[index] for index in sorted(self._predictions)]
        self._predictions, self.progress = {}, None
        if not trainer.is_global_zero:
            return
        self._write(trainer, module, predictions)
        self._journal.path.unlink()
        if module.evaluation_result.scores and not trainer.sanity_checking:
            self._tell_loggers(trainer, module, predictions)
        if not module.job.trains:
            self._explain_counts(len(predictions))

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _collect  # type: ignore[assignment]
    on_validation_end = on_test_end = on_predict_end = _finish  # type: ignore[assignment]

    # The files

    def _write(self, trainer: pl.Trainer, module: SFTModule, predictions: list[Prediction]) -> None:
        scorer, weights = module.evaluation_result.scorer, module.tuned_weights
        path = weights.path if weights else None
        if path:  # it may be another run's adapter or checkpoint
            is_of_this_run = Path(path).resolve().is_relative_to(run_of(trainer).path.resolve())
        else:
            is_of_this_run = trainer.global_step > 0
        is_of_this_run |= module.job.trains
        run = run_of(trainer) if is_of_this_run else _run_that_holds(path)
        in_train = None
        if run and weights:
            in_train = run.find_train_inputs(weights.provenance, self._samples)

        scores_field, by_source = self._write_lines(predictions, scorer)
        speed = {
            "samples": len(predictions),
            "runtime": round(self._seconds, 4),
            "samples_per_second": round(len(predictions) / self._seconds, 3),
            "steps_per_second": round(self._batches / self._seconds, 3),
        }

        def of_group(own: list[Prediction]) -> dict[str, Any]:
            scores = _rounded(scores_of(own, scorer)) | {"samples": len(own)}
            return prefixed(scores) | self._counts(own, in_train)

        by_index = {prediction.index: prediction for prediction in predictions}
        named = module.job.data.by_source_name(self._split, by_index)
        scores = module.evaluation_result.scores.items()
        overall = {
            name: value
            for name, value in scores
            if name.partition("/")[0] not in named or "/" not in name
        }
        self.results = prefixed(overall | speed) | self._counts(predictions, in_train)
        if named:
            self.results[results.BY_NAME] = {
                name: of_group([by_index[index] for index in indices])
                for name, indices in named.items()
            }
        if 0 < len(by_source) <= _MOST_SOURCES:
            self.results["by_source"] = {s: of_group(own) for s, own in sorted(by_source.items())}
        if scorer and (report := scorer.classification_report()):
            self.results[CLASSIFICATION] = report
        if general := module.job.data.splits.get(GENERAL):
            self.results[results.FORGETTING_DATA] = general.notes.digest
        self.results["generation"] = self._spec["generation"]
        if not module.job.trains:
            self.results["adapter"] = (path or _IN_MEMORY) if module.is_tuned else None
        higher_is_better = scorer.higher_is_better if scorer else {}
        if objective := self._spec.get("objective"):
            self.results["objective"] = objective
            higher_is_better = higher_is_better | module.job.objective.higher_is_better
        if reward := self._spec.get(results.REWARD_USED):
            self.results[results.REWARD_USED] = reward
            higher_is_better = higher_is_better | {REWARD: True}
        self.results |= {
            "trained_in_this_run": is_of_this_run,
            "metrics": self._spec["chosen_metrics"],
            "higher_is_better": higher_is_better,
            "scores_field": scores_field,
            "provenance": self._spec["provenance"],
            "predictions_sha256": self.folder.predictions_sha256(),
        }
        self.folder.write(results.RESULTS, self.results)

    def _write_lines(
        self, predictions: list[Prediction], scorer: Scorer | None
    ) -> tuple[str, dict[str, list[Prediction]]]:
        """Returns the field that has each line's scores, and the scored predictions by source."""
        generated = [prediction for prediction in predictions if not prediction.is_text]
        field = scores_field({name for p in generated for name in self._line(p)})
        if scorer and field != SCORES:
            warn_once(f"Records have a field {SCORES!r}, so each line's scores are in {field!r}.")
        by_source = defaultdict(list)
        path = self.folder.path / results.PREDICTIONS
        with files.atomic(path) as scratch, scratch.open("wb") as file:
            for prediction in generated:
                line = self._line(prediction)
                if scores := finite(_rounded(scores_of([prediction], scorer))):
                    scores.pop(MACRO_F1, None)  # a single record has none
                    line[field] = scores | {"tokens": prediction.tokens}
                    if line.get("source") not in (None, ""):
                        by_source[str(line["source"])].append(prediction)
                file.write(json_line(line))
        return field, by_source

    def _line(self, p: Prediction) -> Line:
        fields = self._samples.record(p.index).fields
        # An answer that is rated as bad leaves no reference, and its `label` is that rating.
        reference = p.reference if p.reference or self._is_rejected[p.index] else None
        name = self._source_names[p.index]
        return make_line(fields, p.text, reference, p.reasoning, p.is_cut_off, name)

    def _counts(
        self, predictions: list[Prediction], in_train: np.ndarray | None
    ) -> dict[str, int | None]:
        """The counts that put the scores of these predictions into perspective."""
        counts: dict[str, int | None] = {}
        if not self._samples.column("is_text").all():
            counts[CUT_OFF] = sum(prediction.is_cut_off for prediction in predictions)
        if self._spec["provenance"]["adapter"]:  # the untuned model has no training records
            indices = [prediction.index for prediction in predictions]
            counts[ALSO_IN_TRAIN] = None if in_train is None else int(in_train[indices].sum())
        return {PREFIX + name: count for name, count in counts.items()}

    # The log

    def _tell_loggers(
        self, trainer: pl.Trainer, module: SFTModule, predictions: list[Prediction]
    ) -> None:
        step, scores = trainer.global_step, module.evaluation_result.scores
        shown = [prediction for prediction in predictions if not prediction.is_text][:_EXAMPLES]
        samples = [
            LoggedAnswer.of(self._samples.record(p.index), p.reference, p.text, p.scores)
            for p in shown
        ]
        if trainer.predicting:  # the module cannot log in this stage
            for logger in trainer.loggers:
                logger.log_metrics({f"predict/{name}": v for name, v in scores.items()}, step)
        log_samples(trainer.loggers, self._split, samples, step)
        if module.job.trains:
            log_line(trainer, [f"step {step}", *_main_scores(scores, rouge_for(self._samples))])

    def _explain_counts(self, records: int) -> None:
        if records < len(self._samples):
            log.warning(
                f"These are only {records:,} of the {len(self._samples):,} records, because of "
                f"trainer.limit_{self._split}_batches or trainer.fast_dev_run."
            )
        if cut_off := self.results.get(PREFIX + CUT_OFF):
            limit = self._spec["generation"]["max_new_tokens"]
            log.warning(
                f"{cut_off:,} of the {records:,} answers were cut off, at {limit:,} new tokens or "
                "at the end of the model's context. For longer answers, raise "
                "model.generation.max_new_tokens."
            )
        if overlap := self.results.get(PREFIX + ALSO_IN_TRAIN):
            log.warning(
                f"{overlap:,} of the {records:,} records have an input that is also in the "
                "training data, so the scores may be higher than on new data."
            )


def _rounded(scores: Scores) -> Scores:
    return {name: round(value, DECIMALS) for name, value in scores.items()}


def describe_provenance(job: Job, weights: dict[str, Any] | None, split: str) -> dict[str, Any]:
    """The `provenance` of a file of results. Its `adapter` describes a full run's weights too."""
    samples = job.data.splits[split]
    return {
        "base": {
            "source": portable(job.spec.source),
            "fingerprint": job.base.fingerprint,
            "quantization": job.spec.quantization,
            "dtype": str(job.dtype).removeprefix("torch."),
        },
        "adapter": weights,
        "data": {
            "files": [{"source": path, "sha256": sha256} for path, sha256 in samples.files.items()],
            "records": len(samples),
            "tokens": samples.notes.digest,
        },
    }


def describe_weights(weights: TunedWeights, is_training: bool = False) -> dict[str, Any]:
    """While a run trains, no file is named, since its next save replaces that file."""
    provenance = weights.provenance
    return {
        "source": portable(weights.path) if weights.path and not is_training else _IN_MEMORY,
        "digest": weights.digest(),
        "step": provenance.step if provenance else None,
        "train_tokens": provenance.train_tokens if provenance else None,
    }


def _run_that_holds(path: str | None) -> Run | None:
    if path is None:
        return None
    resolved = Path(path).resolve()
    return Run(resolved.parent) if resolved.is_dir() else Run.holding(resolved)


def _main_scores(scores: Scores, rouge: str) -> list[str]:
    """The loss, the ROUGE-L that is named `rouge`, and the objective's and the user's scores."""
    words = [f"loss {scores['loss']:.4f}"] if "loss" in scores else []
    if rouge in scores:
        words.append(f"{rouge} {scores[rouge]:.2f}")
    if "perplexity" in scores:
        words.append(f"perplexity {scores['perplexity']:.2f}")
    added = [name for name in scores if name not in LOSSES and without_source(name) not in NAMES]
    first, *others = [*words, *(f"{name} {scores[name]:.4g}" for name in added)]
    return [f"val {first}", *others]
