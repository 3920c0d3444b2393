"""Two jobs on one run."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from lit_sft.__main__ import dispatch
from lit_sft.storage.run.folder import Run
from lit_sft.training.datamodule import SFTDataModule
from tests import tiny
from tests.e2e.faults import callback
from tests.e2e.test_resume import EVERY_STEP, RESUME


@contextmanager
def paused(cli, *arguments, **options):
    """A job that waits in a `Pause`, and is killed at the end. Gives its process id."""
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(cli.launch, *arguments, **options)
        while not (cli.folder / "paused").exists():
            assert not job.done(), job.result().text
            time.sleep(0.05)
        process = int((cli.folder / "paused").read_text())
        try:
            yield process
        finally:
            os.kill(process, signal.SIGKILL)


def test_a_second_fit_is_refused_a_test_is_not_and_a_kill_frees_the_run(cli, job, alone):
    fit = ("fit", *job(), *EVERY_STEP)
    with paused(cli, *fit, *callback("Pause", hook="on_train_batch_start", step=2)) as process:
        config = (cli.folder / "run/config.yaml").read_bytes()
        holder = f"is in use by another fit: process {process} on {socket.gethostname()}"
        # Before it reads its data, which is not there
        assert f"run {holder}" in cli.refuses(*fit, "--data.train=nowhere.json")
        assert f"run {holder}" in cli.fails(*RESUME, ranks=2)
        assert f"run/validate {holder}" in cli.refuses("validate", "--run=run")
        cli("test", "--run=run", "--trainer.callbacks=null", ranks=2)
        assert cli.json("run/test/predict_results.json")["provenance"]["adapter"]["step"] == 2
        assert (cli.folder / "run/config.yaml").read_bytes() == config
    cli(*RESUME)
    assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5


def test_a_second_predict_is_refused(cli, job, files):
    predict = ("predict", "--base", *job(), "--data.predict", files["train"], "--run=run")
    with paused(cli, *predict, *callback("Pause", hook="on_predict_batch_end")) as process:
        holder = f"run/predict-base is in use by another predict: process {process}"
        assert holder in cli.refuses(*predict)
    cli(*predict)
    assert len(cli.predictions("run/predict-base")) == 19


def test_a_run_that_appears_while_a_job_reads_its_data_is_not_overwritten(cli, job, monkeypatch):
    fit, prepare_data = ("fit", *job(), "--run=run"), SFTDataModule.prepare_data

    def slowly(data):
        cli(*fit)
        prepare_data(data)

    monkeypatch.setattr(SFTDataModule, "prepare_data", slowly)
    assert "already holds results" in cli.refuses(*fit)
    with Run(cli.folder / "run").writing(None, "fit"):  # the refused job has let go of it
        assert cli.json("run/train_results.json")["steps"] == 6


def by_rank(*commands):
    dispatch(commands[int(os.environ["RANK"])])


@pytest.mark.parametrize("option", ["--ckpt_path", "--model.adapter"])
def test_all_ranks_use_the_first_ones_weights_if_a_fit_saves_while_they_start(cli, job, option):
    cli("fit", *job(), "--run=early", *callback("Stop", step=3))
    cli("fit", *job(), "--run=late")
    test = ["test", "--run=late", "--data.micro_batch_size=1", option]
    part = "checkpoints/last.ckpt" if option == "--ckpt_path" else "adapter"
    cli(*test, f"early/{part}")
    loss = cli.json("late/test/predict_results.json")["predict_loss"]
    cli.call(by_rank, [*test, f"early/{part}"], [*test, f"late/{part}"], ranks=2)
    assert cli.json("late/test/predict_results.json")["predict_loss"] == pytest.approx(loss)
