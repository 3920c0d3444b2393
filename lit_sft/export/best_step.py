"""Telling the user if the exported step is not the one that validated best."""

from contextlib import suppress
from typing import Any

from lit_sft.console import out, print_table
from lit_sft.errors import UserError
from lit_sft.parsing import read_json
from lit_sft.storage import checkpoint
from lit_sft.storage.run.best import SCORES_KEY, Scores
from lit_sft.storage.run.folder import Run
from lit_sft.storage.run.model import Tuned


def show_if_other(tuned: Tuned) -> None:
    provenance = tuned.trained.provenance
    step = provenance.step if provenance else None
    best, scores = _validations(tuned.run)
    if step is None or best == step or best not in scores:
        return
    exported = scores.get(step, {})
    print_table(
        "Validation scores",
        ["", f"step {best} (best)", f"step {step} (exported)"],
        [(name, _shown(value), _shown(exported.get(name))) for name, value in scores[best].items()],
    )
    if tuned.run.best_checkpoint.exists():
        out.print(f"Step {best} validated best. To export it, pass --ckpt_path best.")


def _validations(run: Run) -> tuple[int | None, dict[int, Scores]]:
    """The best step, and the scores of each validated step.

    An unfinished run has only checkpoints. A full run's lack their own step's scores, and a run
    may have none, so the results file is read too. A file that is damaged does not stop an export.
    """
    best, scores = None, {}
    results: dict[str, Any] = {}
    with suppress(OSError, UserError):
        results = read_json(run.results_file)
    if "best_scores" in results:
        best = results["best_step"]
        last = {name: value for name, value in results.items() if name.startswith("val/")}
        scores = {results["last_validated_step"]: last, best: results["best_scores"]}
    with suppress(UserError, KeyError):
        scores |= checkpoint.read(run.last_checkpoint)["callbacks"][SCORES_KEY]["scores"]
    with suppress(UserError):
        best = checkpoint.read(run.best_checkpoint)["step"]
    return best, scores


def _shown(score: float | None) -> str:
    return "-" if score is None else f"{score:.4g}"
