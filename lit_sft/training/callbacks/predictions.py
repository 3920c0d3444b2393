"""Writing predictions as they come, and the scores of each source."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_sft import files, metrics
from lit_sft.console import as_code, log
from lit_sft.parallel import collectives
from lit_sft.storage.partial import PartialFile, json_line
from lit_sft.storage.results import PARTIAL, PREDICTIONS, RESULTS, ResultsFolder, Subject, key_of
from lit_sft.training.callbacks import provenance
from lit_sft.training.callbacks.run_folder import RunLogger, results_name, run_of
from lit_sft.training.datamodule import SPLITS
from lit_sft.training.evaluation import Prediction
from lit_sft.training.module import SFTModule
from lit_sft.training.relay import Relay, Values

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

_EXAMPLES = 5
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
        self._started = time.perf_counter()
        module.relay = Relay(trainer.strategy, self._save_early)
        # The file holds what the step returned. A subclass's step would change that a second time.
        steps = ("validation_step", "test_step", "predict_step")
        has_own_step = any(is_overridden(name, module, SFTModule) for name in steps)
        self._can_resume = self._stage != "fit" and not has_own_step
        module.generated_before = collectives.on_first_rank(trainer.strategy, self._open)

    def _subject_of(self, trainer: "Trainer", module: SFTModule) -> Subject:
        trained = module.current() if module.origin else None
        return {
            "stage": self._stage,
            "provenance": provenance.describe(module, trained, self._split),
            "generation": asdict(module.generation),
            "seed": module.data.seed,
            "module": type(module).__qualname__,
            "metrics": sorted(module.metrics),
            "limit_batches": getattr(trainer, f"limit_{self._split}_batches"),
        }

    def _open(self) -> dict[int, Prediction]:
        """Returns what a stopped job of the same subject has generated."""
        self.folder.make_room_for(self._subject)
        self._partial = PartialFile(self.folder.path / PARTIAL, key_of(self._subject))
        self._partial.start(keep=self._can_resume)
        before, seconds = {}, 0.0
        for entry in self._partial.entries():
            index, line = entry["index"], entry["prediction"]
            texts = line["predict"], entry["reference"]
            loss = entry["loss"], entry["tokens"]
            before[index] = Prediction(index, *texts, *loss, entry["reasoning"], entry["is_text"])
            seconds = max(seconds, entry["seconds"])
        self._started -= seconds
        if before:
            log.info(f"Going on: {len(before):,} of {len(self._samples):,} records were done.")
        return before

    def _add(
        self, trainer: "Trainer", module: SFTModule, predictions: list[Prediction], *_: Any
    ) -> None:
        self._batches += 1
        if trainer.is_global_zero:
            self._save(predictions)

    def _save_early(self, finished: list[Values]) -> None:
        """Before a step has returned them, which for another process's is only the last."""
        if not self._can_resume:
            return
        for values in finished:
            values["reference"] = self._samples.reference(values["index"])
        self._save(Prediction(**values) for values in finished)

    def _save(self, predictions: Iterable[Prediction]) -> None:
        self._seconds = time.perf_counter() - self._started
        self._partial.add(self._entry(p) for p in predictions if p.index not in self._partial)

    def _entry(self, prediction: Prediction) -> dict[str, Any]:
        fields = self._samples.record(prediction.index).fields
        return {
            "index": prediction.index,
            "prediction": _line(fields, prediction),
            "reference": prediction.reference,
            "reasoning": prediction.reasoning,
            "is_text": prediction.is_text,
            "loss": prediction.loss,
            "tokens": prediction.tokens,
            "seconds": round(self._seconds, 4),
        }

    def _finish(self, trainer: "Trainer", module: SFTModule) -> None:
        """The module has computed its scores by now."""
        if not trainer.is_global_zero:
            return
        with files.atomic(self.folder.path / PREDICTIONS) as scratch, scratch.open("wb") as file:
            file.writelines(map(json_line, self._lines()))
        count = len(self._partial)
        self.results = _prefixed(module.scores) | {
            "predict_samples": count,
            "predict_runtime": round(self._seconds, 4),
            "predict_samples_per_second": round(count / self._seconds, 3),
            "predict_steps_per_second": round(self._batches / self._seconds, 3),
        }
        if by_source := self._scores_by_source(module):
            self.results["by_source"] = by_source
        self.results["generation"] = self._subject["generation"]
        if self._stage != "fit":
            self.results["adapter"] = module.origin
        self.results["provenance"] = self._subject["provenance"]
        self.results["predictions_sha256"] = self.folder.predictions_sha256()
        self.folder.write(RESULTS, self.results)
        if module.scores and not trainer.sanity_checking:
            self._log(trainer, module.scores)
        self._partial.path.unlink()
        if count < len(self._samples) and self._stage != "fit":
            log.warning(
                f"These are only {count:,} of the {len(self._samples):,} records, because of "
                f"trainer.limit_{self._split}_batches or trainer.fast_dev_run."
            )

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _add  # type: ignore[assignment]
    on_validation_end = on_test_end = on_predict_end = _finish  # type: ignore[assignment]

    def _lines(self) -> Iterator[dict[str, Any]]:
        """Nothing is generated for raw text, so it has none."""
        return (entry["prediction"] for entry in self._partial.entries() if not entry["is_text"])

    def _scores_by_source(self, module: SFTModule) -> dict[str, Any]:
        pairs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for entry in self._partial.entries():
            line = entry["prediction"]
            if entry["reference"] and line.get("source") not in (None, ""):
                pairs[str(line["source"])].append((line["predict"], entry["reference"]))
        if len(pairs) > _MOST_SOURCES:
            return {}
        by_source = {}
        for source in sorted(pairs):
            texts, references = zip(*pairs[source], strict=True)
            scores = metrics.score(module.metrics.clone(), list(texts), list(references))
            by_source[source] = _prefixed(scores | {"samples": len(texts)})
        return by_source

    def _log(self, trainer: "Trainer", scores: dict[str, float]) -> None:
        step = trainer.global_step
        examples = "\n\n".join(
            f"reference:  {line['label']}\nprediction: {line['predict']}"
            for line in islice(self._lines(), _EXAMPLES)
        )
        for logger in trainer.loggers:
            if trainer.predicting:  # the module cannot log in this stage
                logger.log_metrics({f"predict/{name}": v for name, v in scores.items()}, step)
            if examples and isinstance(logger, TensorBoardLogger):
                tag = f"{self._split}/predictions"
                tag = logger.tag(tag) if isinstance(logger, RunLogger) else tag
                logger.experiment.add_text(tag, as_code(examples), step)
        if trainer.state.fn == "fit":
            line = f"step {step}  val loss {scores['loss']:.4f}"
            if "rouge-l" in scores:  # a subclass may have replaced the metrics
                line += f"  ROUGE-L {scores['rouge-l']:.2f}"
            if "perplexity" in scores:
                line += f"  perplexity {scores['perplexity']:.2f}"
            log.info(line)


def _line(fields: dict[str, Any], prediction: Prediction) -> dict[str, Any]:
    """A record's own field that one of ours would replace moves to `record_<name>`."""
    ours = {"label": prediction.reference, "predict": prediction.text}
    if not prediction.reference and "label" in fields:
        del ours["label"]
    if prediction.reasoning:
        ours["reasoning"] = prediction.reasoning
    clashes = [name for name in ours if name in fields and str(fields[name]) != ours[name]]
    return fields | {f"record_{name}": fields[name] for name in clashes} | ours


def _prefixed(scores: dict[str, float]) -> dict[str, Any]:
    """The names that LLaMA-Factory's results have."""
    return {f"predict_{name}": value for name, value in scores.items()}
