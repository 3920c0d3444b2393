"""`lit_sft fit`: training, and the report at its end."""

import json
import shlex
from typing import Any

from lit_sft.cli.evaluate import format_result
from lit_sft.cli.parser import CLI
from lit_sft.console import out, print_paths, print_table
from lit_sft.metrics.collection import is_minor
from lit_sft.metrics.names import ALSO_IN_TRAIN, CUT_OFF
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.resume_advice import how_to_resume
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.callbacks.summary import PLOT, key_before

_TRAINING_RESULTS = (
    "steps",
    "epoch",
    "train_loss",
    "last_loss",
    "train_runtime",
    "train_samples_per_second",
    "train_tokens_per_second",
    "memory_gb",
)


def fit(cli: CLI) -> None:
    cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=cli.checkpoint_file())
    if not cli.trainer.is_global_zero:
        return
    run = run_of(cli.trainer)
    if not run.results_file.exists():
        out.print("No step was taken. Check trainer.max_epochs and trainer.max_steps.")
        return
    results = json.loads(run.results_file.read_bytes())
    stopped_by = results.get("stopped_by")
    checkpoints = cli.trainer.callback(RunCheckpoint)
    rows = [(name, format_result(name, results[name])) for name in _TRAINING_RESULTS]
    print_table(f"Training has {'stopped' if stopped_by else 'finished'}", [], rows, dense=True)
    if checkpoints.scores:
        _print_validation(checkpoints.scores, results, checkpoints.monitor)

    folder = shlex.quote(str(run.path))
    test = f"lit_sft test --run {folder}"
    if not cli.datamodule.split_sources.may_have_test():
        test += " --data.test FILE"
    paths = {
        run.weights_dir.name.title(): run.weights_dir,
        "Loss plot": run.path / PLOT,
        "Curves": f"tensorboard --logdir {folder}",
        "Next": test,
    }
    if results.get("best_step") != results["steps"] and run.best_checkpoint.exists():
        paths["Best step"] = f"{test} --ckpt_path best"
    print_paths(paths)
    if "outcome" in results:
        out.print(f"\n{results['outcome']['message']}", soft_wrap=True)
    if stopped_by:
        out.print(f"{stopped_by} has stopped the run. {how_to_resume(cli.trainer)}", soft_wrap=True)


def _print_validation(
    by_step: dict[int, dict[str, float]], results: dict[str, Any], monitor: str
) -> None:
    best, last = results.get("best_step"), max(by_step)
    role = "last" if last == results["steps"] else "last validated"
    columns = {last: f"step {last} ({role})"}
    if best == last:
        columns = {last: f"step {last} (best and {role})"}
    elif best is not None:
        columns = {best: f"step {best} (best)"} | columns
    scores = dict(by_step)
    keys = {name: key_before(name) for name in by_step[last]}
    if before := {name: results[key] for name, key in keys.items() if key in results}:
        columns, scores[0] = {0: "before"} | columns, before
    # The scores that all columns have come first.
    first = ("val/loss", *scores.get(0, ()))
    names = sorted(by_step[last], key=lambda name: (name not in first, name.endswith(CUT_OFF)))
    rows = [
        [name, *(format_result(name, scores[step].get(name, "")) for step in columns)]
        for name in names
        if not is_minor(name.removeprefix("val/"))
    ]
    overlap = format_result(ALSO_IN_TRAIN, results[f"val_{ALSO_IN_TRAIN}"])
    rows.append([f"val/{ALSO_IN_TRAIN}", *(overlap if step else "" for step in columns)])
    print_table(f"Validation, by {monitor}", ["", *columns.values()], rows, dense=True)
