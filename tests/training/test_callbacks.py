"""Lightning's callbacks, loggers and profilers, and a user's own, on a real run."""

import csv
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft import RunCheckpoint, UserError
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.training.callbacks import monitors, progress
from tests import tiny
from tests.cases import spare
from tests.extensions import Length, PeakAt

BOTH = pytest.mark.parametrize("trainer", ["ours", "lightnings"])


def column(logger, name):
    """From the file, as {step: value}."""
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row.get(name)}


@BOTH
def test_a_csv_logger_gets_the_settings_and_each_entry_at_once(python, trainer):
    logger, on_disk = CSVLogger("csv"), []

    def look(own, *_):
        if own.global_step == 4:
            on_disk.extend(column(logger, "train/loss"))

    losses = []
    note = LambdaCallback(
        on_train_batch_start=look,
        on_train_batch_end=lambda _, __, outputs, *___: losses.append(float(outputs["loss"])),
    )
    python.fit(trainer, logger=logger, log_every_n_steps=2, callbacks=note)
    assert on_disk == [2, 4]
    means = {step: sum(losses[step - 2 : step]) / 2 for step in (2, 4, 6)}
    assert column(logger, "train/loss") == pytest.approx(means)
    assert list(column(logger, "val/rouge-l")) == [3, 6]
    settings = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert (settings["learning_rate"], settings["global_batch_size"]) == (0.002, 8)
    assert settings["lora"]["rank"] == 8


@BOTH
def test_steps_go_on_after_a_resume(python, trainer):
    every_step = ModelCheckpoint("all", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken, rest = CSVLogger("csv", "unbroken"), CSVLogger("csv", "rest")
    options = {"log_every_n_steps": 1, "val_check_interval": 2}
    python.fit(trainer, logger=unbroken, callbacks=[every_step, LearningRateMonitor()], **options)
    resumed = {"ckpt_path": "all/step=2.ckpt", "callbacks": LearningRateMonitor()}
    python.fit(trainer, logger=rest, **resumed, **options)
    for name, first in (("train/loss", 3), ("lr-AdamW", 2)):  # the monitor logs before a step
        later = {step: value for step, value in column(unbroken, name).items() if step >= first}
        assert column(rest, name) == later
    rates = list(column(unbroken, "train/learning_rate").values())
    assert list(column(unbroken, "lr-AdamW").values()) == pytest.approx(rates)


def test_mlflow_gets_the_settings_the_curves_and_the_scores(python, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    store = (tmp_path / "mlruns").as_uri()
    logger = MLFlowLogger(tracking_uri=store)
    trainer, module = python.fit(logger=logger)
    scores = trainer.test(module, python.data())[0]
    client = MlflowClient(store)
    run = client.get_run(logger.run_id).data
    assert (run.params["lora/rank"], run.params["global_batch_size"]) == ("8", "8")
    assert run.metrics["test/loss"] == pytest.approx(scores["test/loss"])
    assert [m.step for m in client.get_metric_history(logger.run_id, "train/loss")] == [5, 6]


def test_the_runs_tensorboard_keeps_the_stages_apart(python):
    trainer = python.ours()
    module = python.module()
    trainer.test(module, python.data())
    trainer.fit(module, python.data())
    assert "val/loss" in trainer.validate(module, python.data())[0]
    trainer.test(module, python.data())
    events = EventAccumulator(str(trainer.run.events_dir)).Reload()
    for section, steps in {
        "test-base": [0],
        "val": [0, 3, 6],
        "validate": [6],
        "test": [6],
    }.items():
        assert [event.step for event in events.Scalars(f"{section}/loss")] == steps


def test_a_metric_of_the_users_is_logged_returned_and_written(python, cli):
    module = python.module()
    module.metrics.add_metrics({"length": Length()})
    trainer, _ = python.fit(module=module, callbacks=RunCheckpoint(monitor="val/length"))
    assert "val/length" in trainer.callback_metrics
    references = [row["output"] for row in cli.json(python.files["test"])]
    mean = pytest.approx(sum(map(len, references)) / len(references), abs=1e-4)
    assert trainer.test(module, python.data())[0]["test/length"] == mean
    assert cli.json(trainer.run.path / "test/predict_results.json")["predict_length"] == mean


def test_less_is_better_where_a_metric_says_so(python):
    class Rising(Length):
        higher_is_better = False

        def compute(self):
            return {"rising": module.global_step}

    module = python.module()
    module.metrics.add_metrics({"any": Rising()})
    trainer, _ = python.fit(module=module, callbacks=RunCheckpoint(monitor="val/rising"))
    assert Checkpoint.load(trainer.run.best_checkpoint).step == 3


def test_a_value_that_a_callback_logs_chooses_the_best_checkpoint(python):
    callbacks = [PeakAt(6), RunCheckpoint(monitor="val/em")]
    trainer, module = python.fit(max_epochs=3, callbacks=callbacks)
    best = Checkpoint.load(trainer.checkpoint_callback.best_model_path)
    assert (best.step, trainer.checkpoint_callback.best_model_score) == (6, 0)
    trainer.test(datamodule=python.data(), ckpt_path="best")
    assert tiny.distance(module.state_dict(), best.weights.tensors) == 0
    assert list(trainer.checkpoint_callback.scores) == [3, 6, 9]


def test_the_names_accepted_before_training_are_those_that_get_logged(python, monkeypatch):
    monkeypatch.setattr(progress, "peak_flops", lambda *_: 1e9)
    trainer, module = python.fit(module=python.module(metrics="json-match"), max_epochs=1)
    # "step" is the loggers' x, and "mfu" is train/mfu again, for the bar.
    logged = set(trainer.callback_metrics) - {"step", "mfu"}
    assert logged == set(monitors.logged_names(module)) - {
        "val/perplexity"
    }  # which is for raw text


def test_a_monitor_that_nobody_logs_is_named_and_no_step_is_lost(python):
    trainer = python.ours(callbacks=[PeakAt(6), RunCheckpoint(monitor="val/emm")])
    with pytest.raises(UserError, match=r"val/emm, which is not logged\. Did you mean val/em"):
        trainer.fit(python.module(), python.data())
    assert Checkpoint.load(trainer.run.last_checkpoint).step == 3


@BOTH
def test_model_checkpoint_and_early_stopping(python, trainer):
    kept = ModelCheckpoint("kept", "{step}", monitor="val/em", mode="max", save_last=True)
    timed = ModelCheckpoint("timed", "{step}", train_time_interval=timedelta(microseconds=1))
    stopper = EarlyStopping("val/em", mode="max", patience=1)
    own, _ = python.fit(trainer, max_epochs=9, callbacks=[PeakAt(6), kept, timed, stopper])
    assert own.global_step == 9
    assert own.checkpoint_callback is kept
    assert Path(kept.best_model_path).name == "step=6.ckpt"
    assert torch.load(timed.best_model_path, weights_only=True)["step"] == 9


def test_early_stopping_on_the_training_loss_needs_no_validation(python):
    trainer = python.ours(
        max_epochs=9, callbacks=EarlyStopping("train/loss", min_delta=9, patience=1)
    )
    trainer.fit(python.module(), python.data(val=None, val_size=0))
    assert trainer.global_step == 6
    with pytest.raises(UserError, match="needs validation data"):
        python.ours(callbacks=EarlyStopping("val/loss")).fit(
            python.module(), python.data(val=None, val_size=0)
        )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("simple", "on_before_backward"),
        ("advanced", "compute_loss"),
        spare("pytorch", "ProfilerStep"),
    ],
)
def test_a_profiler(python, name, words):
    trainer = python.ours(profiler=name, max_epochs=3)
    trainer.profiler.dirpath, trainer.profiler.filename = ".", "profile"
    trainer.fit(python.module(), python.data())
    assert words in Path("fit-profile.txt").read_text()


@pytest.mark.parametrize(
    "options", [{"max_steps": 2}, {"val_check_interval": 50}, {"check_val_every_n_epoch": 9}]
)
def test_a_run_that_ends_before_its_first_validation_is_validated_at_its_end(python, options):
    trainer, _ = python.fit(**options)
    assert Checkpoint.load(trainer.run.best_checkpoint).step == trainer.global_step
    assert list(trainer.checkpoint_callback.scores) == [trainer.global_step]


@pytest.mark.parametrize("finetuning", ["lora", "full"])
def test_the_last_step_is_validated_where_the_interval_does_not_divide_the_steps(
    python, finetuning
):
    module, by_loss = python.module(finetuning=finetuning), RunCheckpoint(monitor="val/loss")
    trainer, _ = python.fit(module=module, val_check_interval=4, callbacks=by_loss)
    assert list(by_loss.scores) == [4, 6]
    assert Checkpoint.load(trainer.run.best_checkpoint).step == 6


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_lower_loss_breaks_a_tie(mode):
    saver = RunCheckpoint(monitor="val/em", mode=mode)
    saver.scores = {
        step: {"val/em": 0, "val/loss": loss} for step, loss in {1: 3, 2: 1, 3: 2}.items()
    }
    assert saver.ranking() == [2, 3, 1]


@pytest.mark.parametrize(
    ("answer", "monitor"), [("Rain at noon", "val/word-rouge-l"), ("雨 at noon", "val/rouge-l")]
)
def test_the_references_decide_which_rouge_chooses_the_best_step(python, cli, answer, monitor):
    rows = [{"input": "ships", "output": "Ships stop"}, {"input": "rain", "output": answer}]
    python.files = python.files | {"val": tiny.write(Path("val.json"), rows)}
    trainer, _ = python.fit(max_steps=1)
    assert cli.json(trainer.run.results_file)["monitor"] == monitor


def test_a_run_from_before_word_rouge_keeps_its_monitor():
    saver = RunCheckpoint()
    saver.monitor, saver._is_fitting = "val/word-rouge-l", True  # as English references set it
    stored = torch.load(tiny.ASSETS / "stored/v2/run/checkpoints/last.ckpt", weights_only=True)
    saver.load_state_dict(stored["callbacks"][saver.state_key])
    assert saver.monitor == "val/rouge-l"
    assert saver.ranking()


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every_n_train_steps": 4}, [4, 8, 9]),
        ({"every_n_epochs": 2}, [6, 9]),
        ({"train_time_interval": timedelta(microseconds=1)}, [*range(1, 10)]),
    ],
)
def test_a_checkpoint_is_written_at_each_interval_and_at_the_end(python, options, steps):
    checkpoints = RunCheckpoint(save_top_k=-1, **options)
    run = python.fit(callbacks=checkpoints, max_epochs=3, limit_val_batches=0)[0].run
    assert [Checkpoint.load(path).step for path in sorted(run.checkpoints.glob("step-*"))] == steps


def test_a_disk_that_cannot_hold_one_save_is_refused_before_training(python, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    trainer = python.ours()
    with pytest.raises(UserError, match="one save of this run takes"):
        trainer.fit(python.module(finetuning="full"), python.data())
    assert trainer.global_step == 0


def test_no_limit_on_the_epochs(python):
    endless = {"max_epochs": -1, "max_time": timedelta(seconds=1)}
    trainer, _ = python.fit(module=python.module(lr_schedule="constant"), **endless)
    assert Checkpoint.load(trainer.run.last_checkpoint).step == trainer.global_step > 0
    with pytest.raises(UserError, match="schedule needs an end"):
        python.fit(**endless)


@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"num_sanity_val_steps": 1}])
def test_lightnings_debugging_options(python, options):
    trainer, _ = python.fit(**options)
    assert Checkpoint.load(trainer.run.last_checkpoint).step == trainer.global_step
    assert 0 not in trainer.checkpoint_callback.scores
