"""What an evaluation tells the log and the loggers, beside the scores that the module logs."""

from collections.abc import Iterable
from itertools import islice

from lightning import pytorch as pl
from lightning.pytorch.loggers import TensorBoardLogger

from lit_sft.console import as_code, printable
from lit_sft.metrics.collection import NAMES
from lit_sft.metrics.scoring import LOSSES, Scores
from lit_sft.storage.results import Line
from lit_sft.training.callbacks.display import log_line
from lit_sft.training.callbacks.monitors import rouge_for
from lit_sft.training.callbacks.run_folder import RunLogger
from lit_sft.training.trainer_support import datamodule_of

_EXAMPLES = 5


def log_evaluation(trainer: pl.Trainer, split: str, scores: Scores, lines: Iterable[Line]) -> None:
    step = trainer.global_step
    examples = "\n\n".join(
        f"reference:  {line['label']}\nprediction: {line['predict']}"
        for line in islice(lines, _EXAMPLES)
    )
    for logger in trainer.loggers:
        if trainer.predicting:  # the module cannot log in this stage
            logger.log_metrics({f"predict/{name}": v for name, v in scores.items()}, step)
        if examples and isinstance(logger, TensorBoardLogger):
            tag = f"{split}/predictions"
            tag = logger.tag(tag) if isinstance(logger, RunLogger) else tag
            logger.experiment.add_text(tag, as_code(examples), step)
    if trainer.state.fn == "fit":
        rouge = rouge_for(datamodule_of(trainer).splits[split])
        log_line(trainer, [f"step {step}", *_headline(scores, rouge)])


def _headline(scores: Scores, rouge: str) -> list[str]:
    """Of the usual scores only the ROUGE-L named `rouge`, and then all that the user has added."""
    words = [f"val loss {scores['loss']:.4f}"]
    if rouge in scores:
        words.append(f"{rouge} {scores[rouge]:.2f}")
    if "perplexity" in scores:
        words.append(f"perplexity {scores['perplexity']:.2f}")
    added = [name for name in scores if name not in (*NAMES, *LOSSES)]
    return [*words, *(f"{printable(name)} {scores[name]:.4g}" for name in added)]
