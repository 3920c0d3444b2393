"""Keeping the reference model in the run folder, and showing how its pass is going."""

from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback

from lit_sft import checksums
from lit_sft.models.trained import Reference
from lit_sft.storage import reference as reference_files
from lit_sft.storage.partial_file import PartialFile
from lit_sft.training.callbacks.display import EvaluationProgress
from lit_sft.training.callbacks.run_folder import results_name, run_of
from lit_sft.training.callbacks.stopping import Interrupts
from lit_sft.training.logprobs import Logprobs, ReferenceJournal
from lit_sft.training.module import SFTModule


class ReferenceWriter(Callback, ReferenceJournal):
    """`fit` writes to the run's reference/, and any other stage to its own folder of results."""

    def __init__(self, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self.progress: EvaluationProgress | None = None  # while a pass runs

    def setup(self, trainer: pl.Trainer, module: SFTModule, stage: str) -> None:
        self._trainer, self._module, self.progress = trainer, module, None

    def open_reference(self, reference: Reference) -> Logprobs:
        run, job = run_of(self._trainer), self._module.job
        folder = run.path / results_name(job.stage, self._module.is_tuned)
        if job.trains:
            folder = run.reference_dir
            resumed = job.checkpoint.weights if job.checkpoint else None
            reference_files.write_weights(run.path, reference, resumed)
        model: list[Any] = [job.base.fingerprint, reference.name, job.spec.quantization]
        model_key = checksums.digest([*model, str(job.dtype)])[:8]
        self._file = PartialFile(folder / reference_files.LOGPROBS, model_key)
        entries = self._file.start(keep=True)
        return {key: logprob for entry in entries for key, logprob in entry["logprobs"]}

    def append_logprobs(self, logprobs: Logprobs) -> None:
        self._file.add([{"logprobs": list(logprobs.items())}])

    def report_progress(self, records: int, total: int) -> None:
        if self.progress is None:
            self.progress = EvaluationProgress("reference", total)
        self.progress.add(range(len(self.progress.finished), records))
        self.progress.log_now_and_then(self._trainer)
        if records == total:
            self.progress = None
        elif self._module.job.trains:
            self._interrupts.stop_between_steps(self._trainer)
