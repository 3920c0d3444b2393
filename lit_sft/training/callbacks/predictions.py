"""Writing predictions as they come, and their scores at the end."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_sft import files
from lit_sft.console import log, printable, warn_once
from lit_sft.metrics.scoring import ALSO_IN_TRAIN, CUT_OFF, DECIMALS, Scorer
from lit_sft.parallel import collectives
from lit_sft.storage.results import (
    PARTIAL,
    PREDICTIONS,
    PREFIX,
    RESULTS,
    SCORES,
    Entry,
    EvaluationSpec,
    PartialFile,
    ResultsFolder,
    json_line,
    make_line,
    prefixed,
    scored_files,
    scores_field,
    spec_key,
)
from lit_sft.storage.run.folder import Run
from lit_sft.training.callbacks import provenance
from lit_sft.training.callbacks.display import display_of, is_watched, log_line
from lit_sft.training.callbacks.evaluation_log import log_evaluation
from lit_sft.training.callbacks.run_folder import results_name, run_of
from lit_sft.training.datamodule import SPLITS
from lit_sft.training.evaluation import Prediction, number_of_batches
from lit_sft.training.model_holder import IN_MEMORY
from lit_sft.training.module import SFTModule
from lit_sft.training.relay import Relay, Values
from lit_sft.training.status import Tally

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

_SECONDS_BETWEEN_LINES = 60  # of a long evaluation, in a pipe
_MOST_SOURCES = 50  # with more values than this, `source` is not the name of a corpus


class PredictionWriter(Callback):
    """The first process appends each prediction to a partial file, and sorts that at the end.

    If that file is there from a stopped job, the module is given what it holds.
    """

    folder: ResultsFolder
    results: dict[str, Any]

    def setup(self, trainer: "Trainer", module: SFTModule, stage: str) -> None:
        self.folder = ResultsFolder(run_of(trainer).path / results_name(stage, bool(module.origin)))
        self.results = {}
        self._stage = TrainerFn(stage).value
        self._split = "val" if stage == "fit" else SPLITS[stage]

    def _start(self, trainer: "Trainer", module: SFTModule) -> None:
        self._samples = module.data.splits[self._split]
        self._subject = self._subject_of(trainer, module)
        self._batches = 0
        self._cut_off: set[int] = set()  # the indices of those records
        self._started = time.perf_counter()
        module.relay = Relay(trainer.strategy, partial(self._save_early, trainer))
        # The file holds what the step returned. A subclass's step would change that a second time.
        steps = ("validation_step", "test_step", "predict_step")
        has_own_step = any(is_overridden(name, module, SFTModule) for name in steps)
        self._can_resume = self._stage != "fit" and not has_own_step
        if self._stage != "fit":
            names = scored_files(self._subject["provenance"])
            log.info(printable(f"Evaluating {len(self._samples):,} records of {names}"))
        module.generated_before = collectives.on_first_rank(trainer.strategy, self._open)
        in_batch = module.data.eval_batch_size * module.parallelism.shard.ranks
        total = int(min(len(self._samples), number_of_batches(trainer) * in_batch))
        self._tally = Tally(self._split, total, module.generated_before)
        self._told_at = time.monotonic()
        if display := display_of(trainer):
            display.tally = self._tally

    def _subject_of(self, trainer: "Trainer", module: SFTModule) -> EvaluationSpec:
        trained = module.current() if module.origin else None
        return {
            "stage": self._stage,
            "provenance": provenance.describe(module, trained, self._split),
            "generation": asdict(module.generation),
            "seed": module.data.seed,
            "module": type(module).__qualname__,
            "metrics": sorted(module.metrics),
            "chosen_metrics": module.hparams.get("metrics"),
            "limit_batches": getattr(trainer, f"limit_{self._split}_batches"),
        }

    def _open(self) -> dict[int, Prediction]:
        """Returns what a stopped job of the same subject has generated."""
        self.folder.make_room_for(self._subject)
        self._partial = PartialFile(self.folder.path / PARTIAL, spec_key(self._subject))
        self._partial.start(keep=self._can_resume)
        before, seconds = {}, 0.0
        for entry in self._partial.entries():
            before[entry["index"]] = Prediction(
                index=entry["index"],
                text=entry["prediction"]["predict"],
                reference=entry["reference"],
                loss=entry["loss"],
                tokens=entry["tokens"],
                reasoning=entry["reasoning"],
                is_text=entry["is_text"],
                is_cut_off=entry["prediction"][CUT_OFF],
            )
            seconds = max(seconds, entry["seconds"])
        self._started -= seconds
        if before:
            log.info(f"Going on: {len(before):,} of {len(self._samples):,} records were done.")
        return before

    def _add(
        self, trainer: "Trainer", module: SFTModule, predictions: list[Prediction], *_: Any
    ) -> None:
        self._batches += 1
        self._cut_off.update(p.index for p in predictions if p.is_cut_off)
        if trainer.is_global_zero:
            self._save(predictions)

    def _save_early(self, trainer: "Trainer", finished: list[Values]) -> None:
        """Before a step has returned them, which for another process's is only the last."""
        self._tally.add(values["index"] for values in finished)
        if not is_watched(trainer) and time.monotonic() - self._told_at > _SECONDS_BETWEEN_LINES:
            log_line(trainer, [self._tally.count_text(), *self._tally.outlook()])
            self._told_at = time.monotonic()
        if not self._can_resume:
            return
        for values in finished:
            values["reference"] = self._samples.reference(values["index"])
        self._save(Prediction(**values) for values in finished)

    def _save(self, predictions: Iterable[Prediction]) -> None:
        self._seconds = time.perf_counter() - self._started
        self._partial.add(self._entry(p) for p in predictions if p.index not in self._partial)

    def _entry(self, prediction: Prediction) -> Entry:
        fields = self._samples.record(prediction.index).fields
        line = make_line(
            fields,
            prediction.text,
            prediction.reference,
            prediction.reasoning,
            prediction.is_cut_off,
        )
        return {
            "index": prediction.index,
            "prediction": line,
            "reference": prediction.reference,
            "reasoning": prediction.reasoning,
            "is_text": prediction.is_text,
            "loss": prediction.loss,
            "tokens": prediction.tokens,
            "seconds": round(self._seconds, 4),
        }

    def on_validation_epoch_end(self, trainer: "Trainer", module: SFTModule) -> None:
        """Logged, so that the checkpoints keep the count beside each step's scores."""
        if self._stage == "fit" and not module.data.only_text("val"):
            module.log(f"val/{CUT_OFF}", float(len(self._cut_off)))

    def _finish(self, trainer: "Trainer", module: SFTModule) -> None:
        """The module has computed its scores by now."""
        if not trainer.is_global_zero:
            return
        field = self._write_lines(module.scoring)
        self.results = prefixed(module.scores | self._speed())
        run = _training_run(trainer, module)
        self._in_train = run.find_train_inputs(module.provenance, self._samples) if run else None
        self.results |= self._counts([entry["index"] for entry in self._partial.entries()])
        if module.scoring and (by_source := self._scores_by_source(module.scoring)):
            self.results["by_source"] = by_source
        self.results["generation"] = self._subject["generation"]
        if self._stage != "fit":
            self.results["adapter"] = module.origin
        self.results |= {
            "trained_in_this_run": _is_trained_in_this_run(trainer, module),
            "metrics": self._subject["chosen_metrics"],
            "higher_is_better": module.scoring.higher_is_better if module.scoring else {},
            "scores_field": field,
            "provenance": self._subject["provenance"],
            "predictions_sha256": self.folder.predictions_sha256(),
        }
        self.folder.write(RESULTS, self.results)
        if module.scores and not trainer.sanity_checking:
            lines = (entry["prediction"] for entry in self._entries())
            log_evaluation(trainer, self._split, module.scores, lines)
        count = len(self._partial)
        self._partial.path.unlink()
        if count < len(self._samples) and self._stage != "fit":
            log.warning(
                f"These are only {count:,} of the {len(self._samples):,} records, because of "
                f"trainer.limit_{self._split}_batches or trainer.fast_dev_run."
            )
        if self._stage != "fit":
            self._explain_counts(count)

    def _counts(self, indices: list[int]) -> dict[str, int | None]:
        """What puts the scores of these records into perspective."""
        counts: dict[str, int | None] = {}
        if not self._samples.column("is_text").all():
            counts[CUT_OFF] = len(self._cut_off.intersection(indices))
        if self._subject["provenance"]["adapter"]:  # the untuned model has no training records
            in_train = self._in_train
            counts[ALSO_IN_TRAIN] = None if in_train is None else int(in_train[indices].sum())
        return {PREFIX + name: count for name, count in counts.items()}

    def _explain_counts(self, records: int) -> None:
        if cut_off := self.results.get(PREFIX + CUT_OFF):
            limit = self._subject["generation"]["max_new_tokens"]
            log.warning(
                f"{cut_off:,} of the {records:,} answers were cut off, at {limit:,} new tokens or "
                "at the end of the model's context. For longer ones, raise "
                "model.generation.max_new_tokens."
            )
        if overlap := self.results.get(PREFIX + ALSO_IN_TRAIN):
            log.warning(
                f"{overlap:,} of the {records:,} records have an input that is also in the "
                "training data, so the scores may be higher than on new data."
            )

    def _speed(self) -> dict[str, float]:
        count = len(self._partial)
        return {
            "samples": count,
            "runtime": round(self._seconds, 4),
            "samples_per_second": round(count / self._seconds, 3),
            "steps_per_second": round(self._batches / self._seconds, 3),
        }

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _add  # type: ignore[assignment]
    on_validation_end = on_test_end = on_predict_end = _finish  # type: ignore[assignment]

    def _entries(self) -> Iterator[Entry]:
        """Nothing is generated for raw text, so it has no line."""
        return (entry for entry in self._partial.entries() if not entry["is_text"])

    def _write_lines(self, scoring: Scorer | None) -> str:
        """Returns the field in which they have their scores."""
        field = scores_field({name for entry in self._entries() for name in entry["prediction"]})
        if scoring and field != SCORES:
            warn_once(f"Records have a field {SCORES!r}, so each line's scores are in {field!r}.")
        with files.atomic(self.folder.path / PREDICTIONS) as scratch, scratch.open("wb") as file:
            for entry in self._entries():
                line = entry["prediction"]
                if scoring and entry["index"] in scoring.pairs:
                    loss = round(entry["loss"] / entry["tokens"], DECIMALS)
                    scores = scoring.of([entry["index"]])
                    line[field] = scores | {"loss": loss, "tokens": entry["tokens"]}
                file.write(json_line(line))
        return field

    def _scores_by_source(self, scoring: Scorer) -> dict[str, Any]:
        indices: defaultdict[str, list[int]] = defaultdict(list)
        for entry in self._entries():
            source = entry["prediction"].get("source")
            if entry["index"] in scoring.pairs and source not in (None, ""):
                indices[str(source)].append(entry["index"])
        if len(indices) > _MOST_SOURCES:
            return {}
        return {
            source: prefixed(scoring.of(own) | {"samples": len(own)}) | self._counts(own)
            for source, own in sorted(indices.items())
        }


def _training_run(trainer: "Trainer", module: SFTModule) -> Run | None:
    """The run that has made the weights. They may be another run's adapter or checkpoint."""
    if _is_trained_in_this_run(trainer, module):
        return run_of(trainer)
    if module.origin in (None, IN_MEMORY):
        return None
    origin = Path(module.origin).resolve()
    return Run(origin.parent) if origin.is_dir() else Run.holding(origin)


def _is_trained_in_this_run(trainer: "Trainer", module: SFTModule) -> bool:
    """Whether the run's settings say how these weights were made."""
    if module.origin in (None, IN_MEMORY):
        return trainer.global_step > 0 or trainer.state.fn == "fit"
    return Path(module.origin).resolve().is_relative_to(run_of(trainer).path.resolve())
