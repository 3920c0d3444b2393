"""Resuming with other settings, or in another folder."""

import shutil
from contextlib import chdir

import pytest

from lit_sft import Lora, RunCheckpoint
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.storage.run.folder import Run
from tests.e2e.faults import Stop
from tests.extensions import PeakAt, Smoothed


def best_steps(trainer, cli):
    """By best.ckpt, and by the results."""
    results = cli.json(trainer.run.results_file)
    return Checkpoint.load(trainer.run.best_checkpoint).step, results["best_step"]


def four_epochs(python, peak, ckpt_path=None, run="run", stop=9, **saving):
    """It is validated at steps 3, 6, 9 and 12, and val/loss falls from each to the next."""
    callbacks = [PeakAt(peak), Stop(stop), RunCheckpoint(**saving)]
    return python.fit(run=run, max_epochs=4, callbacks=callbacks, ckpt_path=ckpt_path)[0]


def test_another_monitor_changes_the_best_checkpoint(python, cli):
    assert best_steps(four_epochs(python, 6, monitor="val/loss"), cli) == (9, 9)
    assert best_steps(four_epochs(python, 6, "last", stop=12, monitor="val/em"), cli) == (6, 6)
    assert best_steps(four_epochs(python, 6, "last", stop=12, monitor="val/loss"), cli) == (12, 12)


def test_a_best_step_that_no_file_holds_gives_way_to_the_next(python, cli, logged):
    four_epochs(python, 3, monitor="val/loss", save_top_k=1)
    trainer = four_epochs(python, 3, "last", stop=12, monitor="val/em", save_top_k=1)
    assert best_steps(trainer, cli) == (9, 9)
    assert "step 3 was the best so far, but no checkpoint of it is left" in logged.text


def test_a_branch_gets_the_best_checkpoint_of_the_steps_that_it_shares(python, cli):
    four_epochs(python, 3, monitor="val/em")
    start = "run/checkpoints/step-00000006.ckpt"
    assert best_steps(four_epochs(python, 3, start, "branch", monitor="val/em"), cli) == (3, 3)

    # Beside another run's files, whose step 3 is not its own
    python.fit(module=python.module(learning_rate=0.01), run="other", max_epochs=1)
    moved = shutil.copy(start, "other/checkpoints/moved.ckpt")
    assert best_steps(four_epochs(python, 3, moved, "moved", monitor="val/em"), cli) == (6, 6)


def test_which_run_holds_a_checkpoint(tmp_path, monkeypatch):
    run = Run(tmp_path / "run")
    run.checkpoints.mkdir(parents=True)
    for path in (run.config_file, run.best_checkpoint, tmp_path / "config.yaml"):
        path.touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Run.holding("~/run/checkpoints/best.ckpt") == run
    assert run.checkpoint("~/run/checkpoints/best.ckpt") == run.best_checkpoint
    with chdir(run.checkpoints):
        assert Run.holding("best.ckpt").path.resolve() == run.path.resolve()
    with chdir(tmp_path):  # a project's folder, with a config.yaml of the user's
        assert Run.holding("copied.ckpt") is Run.holding("downloads/copied.ckpt") is None


def test_a_resume_that_keeps_no_last_checkpoint_leaves_no_old_one(python):
    four_epochs(python, 3, stop=2)
    trainer = four_epochs(python, 3, "last", save_last=False)
    assert Checkpoint.load(trainer.run.last_checkpoint).step == 9


@pytest.mark.parametrize("trainer", ["ours", "lightnings"])
def test_each_changed_setting_is_named(python, trainer, logged):
    path = python.fit(module=python.module(Smoothed), callbacks=Stop(5))[0].run.last_checkpoint
    python.fit(trainer, python.module(Smoothed), path)
    assert "other settings" not in logged.text

    changed = {
        "smoothing": 0.2,
        "lora": Lora(dropout=0.3),
        "weight_decay": 0.1,
        "learning_rate": 0.1,
    }
    options = {"gradient_clip_val": 0, "precision": "bf16-mixed", "max_epochs": 3}
    python.fit(trainer, python.module(Smoothed, **changed), path, **options)
    for change in (
        "model.smoothing was 0.1, and is 0.2",
        "model.lora.dropout was 0.0, and is 0.3",
        "model.weight_decay was 0.0, and is 0.1",
        "model.learning_rate was 0.002, and is 0.1",
        "trainer.gradient_clip_val was 1.0, and is 0",
        "trainer.precision was 32-true, and is bf16-mixed",
        "length in steps was 6, and is 9",
    ):
        assert change in logged.text


def test_a_second_fit_of_one_trainer_gets_the_time_anew(python):
    trainer, module = python.fit(max_time={"microseconds": 1})
    for step in (2, 3):
        trainer.fit(module, python.data(), ckpt_path="last")
        assert trainer.global_step == step
