"""Writing predictions as they come, and the scores of each source."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import TensorBoardLogger

from lit_sft import files, metrics
from lit_sft.console import as_code, log
from lit_sft.training.callbacks.run_folder import RunLogger, results_name, run_of
from lit_sft.training.datamodule import SPLITS
from lit_sft.training.evaluation import Prediction
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

PREDICTIONS = "generated_predictions.jsonl"
PARTIAL = "generated_predictions.partial.jsonl"
RESULTS = "predict_results.json"
_EXAMPLES = 5
_MOST_SOURCES = 50  # with more values than this, `source` is not the name of a corpus


class PredictionWriter(Callback):
    """The first process appends each batch to a partial file, and sorts that at the end."""

    folder: Path
    results: dict[str, Any]

    def setup(self, trainer: "Trainer", module: SFTModule, stage: str) -> None:
        self.folder = run_of(trainer).path / results_name(stage, module)
        self.results = {}
        self._split = "val" if stage == "fit" else SPLITS[stage]

    def _start(self, trainer: "Trainer", module: SFTModule) -> None:
        self._samples = module.data.splits[self._split]
        self._offsets = np.full(len(self._samples), -1)  # of each record's line in the partial file
        self._batches = 0
        self._started = time.perf_counter()
        if trainer.is_global_zero:
            files.write(self.folder / PARTIAL, "")

    def _add(
        self, trainer: "Trainer", _: SFTModule, predictions: list[Prediction], *__: Any
    ) -> None:
        self._batches += 1
        self._seconds = time.perf_counter() - self._started
        if not trainer.is_global_zero:
            return
        with (self.folder / PARTIAL).open("ab") as file:
            for prediction in predictions:
                fields = self._samples.record(prediction.index).fields
                line = {**fields, "label": prediction.reference, "predict": prediction.text}
                self._offsets[prediction.index] = file.tell()
                file.write(_encode({"index": prediction.index, "prediction": line}))

    def _finish(self, trainer: "Trainer", module: SFTModule) -> None:
        """The module has computed its scores by now."""
        if not trainer.is_global_zero:
            return
        with files.atomic(self.folder / PREDICTIONS) as scratch, scratch.open("wb") as file:
            file.writelines(map(_encode, self._lines()))
        count = int((self._offsets >= 0).sum())
        self.results = _prefixed(module.scores) | {
            "predict_samples": count,
            "predict_runtime": round(self._seconds, 4),
            "predict_samples_per_second": round(count / self._seconds, 3),
            "predict_steps_per_second": round(self._batches / self._seconds, 3),
        }
        if by_source := self._scores_by_source(module):
            self.results["by_source"] = by_source
        self.results["generation"] = asdict(module.generation)
        if trainer.state.fn != "fit":
            self.results["adapter"] = module.origin
        files.write_json(self.folder / RESULTS, self.results)
        if module.scores and not trainer.sanity_checking:
            self._log(trainer, module.scores)
        (self.folder / PARTIAL).unlink()

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _add  # type: ignore[assignment]
    on_validation_end = on_test_end = on_predict_end = _finish  # type: ignore[assignment]

    def _lines(self) -> Iterator[dict[str, Any]]:
        """In the order of the input."""
        with (self.folder / PARTIAL).open("rb") as file:
            for offset in self._offsets[self._offsets >= 0]:
                file.seek(offset)
                yield json.loads(file.readline())["prediction"]

    def _scores_by_source(self, module: SFTModule) -> dict[str, Any]:
        pairs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for line in self._lines():
            if line["label"] and line.get("source") not in (None, ""):
                pairs[str(line["source"])].append((line["predict"], line["label"]))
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
            if isinstance(logger, TensorBoardLogger):
                tag = f"{self._split}/predictions"
                tag = logger.tag(tag) if isinstance(logger, RunLogger) else tag
                logger.experiment.add_text(tag, as_code(examples), step)
        if trainer.state.fn == "fit":
            line = f"step {step}  val loss {scores['loss']:.4f}"
            if "rouge-l" in scores:  # a subclass may have replaced the metrics
                line += f"  ROUGE-L {scores['rouge-l']:.2f}"
            log.info(line)


def _prefixed(scores: dict[str, float]) -> dict[str, Any]:
    """The names that LLaMA-Factory's results have."""
    return {f"predict_{name}": value for name, value in scores.items()}


def _encode(line: dict[str, Any]) -> bytes:
    text = json.dumps(line, ensure_ascii=False)
    # Some readers end a line at these three, which JSON itself leaves unescaped.
    text = re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")
