"""`lit_sft tune`: run the trials of a `RateSearch`, and finish the winner as `fit` would."""

import io
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping

from lit_sft import files
from lit_sft.cli.fit import fit
from lit_sft.cli.parser import CLI
from lit_sft.console import log, out, print_paths, print_table
from lit_sft.errors import UserError, first_line, require
from lit_sft.metrics.names import REWARD
from lit_sft.models.trained import FULL
from lit_sft.parallel import collectives
from lit_sft.parsing import read_json
from lit_sft.storage.run import trials
from lit_sft.storage.run.folder import Run
from lit_sft.training import preflight
from lit_sft.training.callbacks.run_folder import RunFolder, run_of
from lit_sft.training.callbacks.trial import Paused, PauseTrial
from lit_sft.training.optim import Diverged
from lit_sft.training.rate_search import RateSearch, Trial

RESULTS, PLOT = "tune_results.json", "tune.png"


def tune(cli: CLI) -> None:
    _check_options(cli)
    run, resumes = cli.runs.target, bool(cli.config.ckpt_path)
    with _without_repeated_messages():
        if run is None or not resumes or run.search_file.exists():
            run = _Tuning(cli).search()
        require(
            (run.path / RESULTS).exists(),
            f"{run.path} is not a run of `tune`. Resume it with `lit_sft fit`.",
        )
        results = read_json(run.path / RESULTS)
        log.info(f"Finishing the run at the learning rate {results['learning_rate']:g}.")
        cli.rebuild(run, results["learning_rate"])
        fit(cli)
    if cli.trainer.is_global_zero:
        _print_trials(results, run)


def _check_options(cli: CLI) -> None:
    options = cli.config.trainer
    require(
        cli.config.ckpt_path in (None, "last"),
        "tune starts a new run, or resumes its own with --ckpt_path last. To start from tuned "
        "weights, name them with --model.adapter.",
    )
    require(
        options.enable_checkpointing is not False and not options.fast_dev_run,
        "tune resumes its trials from their checkpoints. Leave out trainer.enable_checkpointing "
        "and trainer.fast_dev_run.",
    )
    require(
        options.limit_val_batches != 0,
        "tune judges the learning rates by the validation loss. Leave out "
        "trainer.limit_val_batches.",
    )
    require(
        options.max_time is None,
        "trainer.max_time would limit each trial, and not all of them together. Leave it out. A "
        "signal such as SIGTERM stops tune cleanly, and --ckpt_path last resumes it.",
    )


class _Tuning:
    """Every process runs the same trials and gets the same losses. Only the first writes files."""

    def __init__(self, cli: CLI) -> None:
        self._cli, self._run = cli, cli.runs.target
        self._is_first_process = cli.trainer.is_global_zero
        job, _ = cli.describe_fit()
        preflight.check_tokenizer(job)
        self._search = RateSearch.around(job)
        if cli.config.ckpt_path and self._run:
            stored = RateSearch.read(self._run.search_file)
            stored.check_matches(self._search)
            self._search = stored

    def search(self) -> Run:
        """Run the trials, and return the run, which then holds the winner's checkpoint."""
        with ExitStack() as locks:
            if self._is_first_process:
                self._open(locks)
            while trial := self._search.next_trial():
                self._run_next_round(trial)
            winner = self._search.winner()
            assert self._run is not None
            if self._is_first_process:
                self._promote_winner(self._run, winner)
        if self._cli.trainer.state.fn:  # if no trial has run, there are no other processes yet
            self._cli.trainer.strategy.barrier()
        return self._run

    def _open(self, locks: ExitStack) -> None:
        cli = self._cli
        root = Path(cli.config.trainer.default_root_dir or "")
        run = self._run = self._run or Run.new(cli.model.name_or_path, root)
        locks.enter_context(run.writing(None, "tune"))
        if cli.config.ckpt_path:
            return
        run.refuse_overwriting(None)
        if cli.model.finetuning == FULL.name:
            run.refuse_replacing_model()
        given = cli.trainer.callback(RunFolder).command_line
        assert given is not None
        run.write_config(given.config, given.files)
        self._search.write(run.search_file)
        run.make_latest()

    def _run_next_round(self, trial: Trial) -> None:
        cli, step = self._cli, self._search.steps[len(trial.losses)]
        log.info(f"\nTrying the learning rate {trial.rate:g}, up to step {step}.")
        # In a new run's first trial, the other processes learn the folder from the first one.
        folder = trials.trial_run(self._run, trial.rate) if self._run else None
        if self._is_first_process and folder and not folder.last_checkpoint.exists():
            shutil.rmtree(folder.path, ignore_errors=True)  # a killed job may have left files

        def record(score: float) -> None:
            trial.losses.append(_sign(cli.model.objective.goal) * score)
            collectives.on_first_rank(cli.trainer.strategy, self._save)

        cli.rebuild(folder, trial.rate, [PauseTrial(step, record)])
        # Early stopping applies only once the winner is chosen, so that all trials go equally far.
        trainer = cli.trainer
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, EarlyStopping)]
        try:
            trainer.fit(cli.model, cli.datamodule, ckpt_path=cli.checkpoint_file())
        except Paused:
            pass
        except Diverged as error:
            log.info(f"This rate is too high. {first_line(error).partition('. ')[0]}.")
            trial.has_diverged = True
        else:
            raise UserError(
                f"A callback has ended the trial at step {trainer.global_step}, before it could be "
                "judged. Remove that callback from trainer.callbacks."
            )
        self._run = run_of(trainer).tuned_in
        cli.model.discard()
        collectives.on_first_rank(trainer.strategy, self._save)
        collectives.on_first_rank(trainer.strategy, self._discard_losers)

    def _save(self) -> None:
        assert self._run is not None
        self._search.write(self._run.search_file)

    def _discard_losers(self) -> None:
        assert self._run is not None
        for trial in self._search.losers():
            trials.discard(trials.trial_run(self._run, trial.rate))

    def _promote_winner(self, run: Run, winner: Trial) -> None:
        self._discard_losers()
        trials.promote(trials.trial_run(run, winner.rate), run)
        results = _describe(self._search, winner, self._cli.model.objective.goal)
        files.write(run.path / PLOT, _plot(results))
        files.write_json(run.path / RESULTS, results)
        run.search_file.unlink()  # last, as it marks the search as unfinished


@contextmanager
def _without_repeated_messages() -> Iterator[None]:
    """Otherwise each trial would repeat the messages about its data and each `auto` setting."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) in seen:
            return False
        seen.add(message)
        return True

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _sign(goal: str) -> int:
    """The search minimises, so a reward is negated."""
    return -1 if goal == REWARD else 1


def _describe(search: RateSearch, winner: Trial, goal: str) -> dict[str, Any]:
    def scores(trial: Trial) -> list[float | None]:
        missing = len(search.steps) - len(trial.losses)
        return [*(_sign(goal) * loss for loss in trial.losses), *[None] * missing]

    return {
        "learning_rate": winner.rate,
        "goal": goal,
        "steps": search.steps,
        "trials": [
            {"learning_rate": each.rate, f"val_{goal}": scores(each), "diverged": each.has_diverged}
            for each in search.trials
        ],
    }


def _print_trials(results: dict[str, Any], run: Run) -> None:
    chosen, rates = results["learning_rate"], [t["learning_rate"] for t in results["trials"]]
    goal = results["goal"]
    rows = [
        [
            f"{rate:g}",
            *("" if loss is None else f"{loss:#.4g}" for loss in trial[f"val_{goal}"]),
            "chosen" if rate == chosen else "diverged" if trial["diverged"] else "stopped",
        ]
        for rate, trial in zip(rates, results["trials"], strict=True)
    ]
    header = ["learning rate", *(f"step {step}" for step in results["steps"]), ""]
    out.print()
    print_table(f"The trials' validation {goal}", header, rows, dense=True)
    print_paths({"Plot": run.path / PLOT})
    if chosen in (rates[0], rates[-1]):
        out.print(
            f"The {'lowest' if chosen == rates[0] else 'highest'} rate has won, so a better one "
            f"may lie beyond it. To search there, run tune with --model.learning_rate {chosen:g}.",
            soft_wrap=True,
        )


def _plot(results: dict[str, Any]) -> bytes:
    from matplotlib.figure import Figure  # imported late, as it takes a third of a second

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results["steps"]), sharex=True)  # their losses differ in scale
    rates = [trial["learning_rate"] for trial in results["trials"]]
    goal = results["goal"]
    for round_, (axes, step) in enumerate(zip(panels, results["steps"], strict=True)):
        axes.plot(rates, [trial[f"val_{goal}"][round_] for trial in results["trials"]], "o-")
        axes.axvline(results["learning_rate"], color="gray", linestyle=":", label="chosen")
        axes.set(title=f"validation {goal} after step {step}", xscale="log", xlabel="learning rate")
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        axes.minorticks_off()
    axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
