"""The choice of kernels in real runs, and `doctor`."""

import os
import re
from functools import partial
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft import console
from lit_sft.cli.doctor import command as doctor_module
from lit_sft.cli.doctor import processes
from lit_sft.errors import UserError
from lit_sft.parallel import FSDP, ModelParallel
from lit_sft.training.callbacks import progress
from tests.cases import spare
from tests.e2e.faults import break_swiglu, callback
from tests.e2e.test_strategies import ADAMW, assert_same_run
from tests.launching import LOOPBACK, replace


def test_an_op_that_is_wrong_on_one_rank_is_dropped_on_all(cli, job, alone):
    fit = ("fit", *job(), *ADAMW, "--run=run", *callback("Kernels"))
    said = cli(*fit, ranks=2, before=partial(break_swiglu, rank=1)).text
    assert "Using the plain swiglu, which is slower, because the eager version differs" in said
    assert "Kernels: plain attention, swiglu; eager rms_norm, lora, cross_entropy" in said
    assert cli.json("kernels-0.json") == cli.json("kernels-1.json")
    assert_same_run(cli, alone("13b", *ADAMW))


@pytest.mark.parametrize("kernels", ["compiled", spare("plain")])
def test_other_kernels_give_the_same_run(cli, job, alone, kernels):
    fit = ("fit", "--config=zero3", *job("llama"), *ADAMW, "--model.recompute=full", "--run=run")
    # What was compiled and checked at start-up is what runs.
    cli(*fit, f"--model.kernels={kernels}", *callback("Kernels"), ranks=2)
    versions = cli.json("kernels-1.json")
    assert {versions[op] for op in versions if op != "attention"} == {kernels}
    assert_same_run(cli, alone("llama", *ADAMW))


def test_zero3_gathers_an_adapter_that_it_was_told_not_to_keep(cli, job, alone):
    config = '{"zero_optimization": {"stage3_param_persistence_threshold": 0}}'
    fit = ("fit", "--config=zero3", "--trainer.strategy.config", config, *job(), *ADAMW)
    cli(*fit, "--run=run", ranks=2)
    assert_same_run(cli, alone("13b", *ADAMW))


def know_the_peak():
    replace(progress, "peak_flops", lambda *_: 1e9)


def test_mfu_is_logged_beside_the_speed_where_the_peak_is_known(cli, job):
    said = cli("fit", *job(), "--run=run", before=know_the_peak).text
    share = re.search(r"step 6/6 .* tokens/s \([\d,]+ computed\)  MFU (\d+)%", said)[1]
    curve = EventAccumulator(str(cli.folder / "run/tensorboard")).Reload().Scalars("train/mfu")
    assert curve[-1].value > 0
    assert 100 * curve[-1].value == pytest.approx(int(share), abs=0.51)


def rank_with_broken_strategies(*arguments):
    os.environ.update(LOOPBACK)
    replace(FSDP, "reduce_gradients", lambda *_: None)
    replace(ModelParallel, "parallelize", lambda *_: 1 / 0)
    command, rank = arguments[:2]
    if "--config=ddp" in command and rank == 1:
        break_swiglu()
    if "--config=pp" in command:
        command.append("--trainer.strategy.pipeline=3")
    processes._rank(*arguments)


@pytest.mark.parametrize("strategy", ["cp", spare("zero2")])
def test_doctor_finds_this_machine_sound_with_no_download(cli, strategy):
    command = ("lit_sft", "doctor", "--accelerator=cpu", f"--strategies={strategy}")
    said = cli.shell(*command, env={"HF_HUB_OFFLINE": "1", "COLUMNS": "120"}).out
    for subject in ("swiglu", "within a node", "tiny 7B, one process", f"{strategy} on 2"):
        assert re.search(f"^{subject} +ok ", said, re.MULTILINE), said
    assert "All checks passed" in said


def test_doctor_fails_on_a_strategy_that_learns_something_else_or_dies(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(processes, "_PRELOADED", ["tests.preload"])  # the fork server is shared
    monkeypatch.setattr(processes, "_GRACE", 0)  # or it waits for a rank with the same error
    monkeypatch.setattr(processes, "_rank", rank_with_broken_strategies)
    monkeypatch.setattr(doctor_module, "tempfile", SimpleNamespace(mkdtemp=lambda **_: tmp_path))
    monkeypatch.setattr(console.out, "width", 120)
    with pytest.raises(
        UserError, match=r"failed: fsdp on 2; tp on 2; ddp on 2; pp on 2\. The logs"
    ):
        doctor_module.doctor(accelerator="cpu", strategies="fsdp,tp,ddp,pp")
    table = capsys.readouterr().out
    assert re.search("^fsdp on 2 +FAILED +differs from CPU fp32", table, re.MULTILINE)
    assert re.search("^tp on 2 +FAILED .*ZeroDivisionError", table, re.MULTILINE)
    assert re.search("^ddp on 2 +FAILED +Using the plain swiglu", table, re.MULTILINE)
    assert re.search("^pp on 2 +FAILED +Error: pipeline 3 does not divide", table, re.MULTILINE)


def test_doctor_refuses_what_it_does_not_know(cli):
    assert "Did you mean zero3?" in cli.fails("doctor", "--strategies=ddp,zero33")
