"""The choice of kernels in whole runs, and `doctor`."""

import re
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft.commands import job as job_module
from tests.e2e.faults import break_swiglu, callback
from tests.e2e.test_strategies import ADAMW, assert_same_run
from tests.launching import ROOT


def test_an_op_that_is_wrong_on_one_rank_is_dropped_on_all(cli, job, alone):
    fit = ("fit", *job(), *ADAMW, "--run=run", *callback("Kernels"))
    said = cli(*fit, ranks=2, before=partial(break_swiglu, rank=1)).text
    assert "Using the plain swiglu, which is slower, because the eager version differs" in said
    assert "Kernels: plain attention, swiglu; eager rms_norm, lora, cross_entropy" in said
    assert cli.json("kernels-0.json") == cli.json("kernels-1.json")
    assert_same_run(cli, alone("13b", *ADAMW))


@pytest.mark.parametrize(
    ("kernels", "layout"),
    [
        ("compiled", ("--config=zero3", "--model.recompute=full")),
        ("compiled", ("--config=tp",)),
        ("plain", ("--config=zero3",)),
    ],
    ids=["compiled-zero3", "compiled-tp", "plain-zero3"],
)
def test_other_kernels_give_the_same_run(cli, job, alone, kernels, layout):
    fit = ("fit", *job("llama"), *ADAMW, *layout, f"--model.kernels={kernels}", "--run=run")
    # What was compiled and checked at start-up is what runs, unless a rank has one key head.
    cli(*fit, *callback("Kernels", may_compile_again="--config=tp" in layout), ranks=2)
    versions = cli.json("kernels-1.json")
    assert {versions[op] for op in versions if op != "attention"} == {kernels}
    assert_same_run(cli, alone("llama", *ADAMW))


def test_zero3_gathers_an_adapter_that_it_was_told_not_to_keep(cli, job, alone):
    config = '{"zero_optimization": {"stage3_param_persistence_threshold": 0}}'
    fit = ("fit", "--config=zero3", "--trainer.strategy.config", config, *job(), *ADAMW)
    cli(*fit, "--run=run", ranks=2)
    assert_same_run(cli, alone("13b", *ADAMW))


def know_the_peak():
    job_module.peak_flops = lambda *_: 1e9


def test_mfu_is_logged_beside_the_speed_where_the_peak_is_known(cli, job):
    said = cli("fit", *job(), "--run=run", before=know_the_peak).text
    share = re.search(r"step 6/6 .* tokens/s \([\d,]+ computed\)  MFU (\d+)%", said)[1]
    curve = EventAccumulator(str(cli.folder / "run")).Reload().Scalars("train/mfu")
    assert curve[-1].value > 0
    assert 100 * curve[-1].value == pytest.approx(int(share), abs=0.51)


def test_doctor_finds_this_machine_sound_with_no_download(cli):
    doctor = ("lit_sft", "doctor", "--accelerator=cpu", "--strategies=zero2,pp")
    said = cli.shell(*doctor, env={"HF_HUB_OFFLINE": "1", "COLUMNS": "120"}).out
    for subject in ("swiglu", "7B's kind, alone", "zero2 on 2", "pp on 2"):
        assert re.search(f"^{subject} +ok ", said, re.MULTILINE), said
    assert "No fault was found" in said


def test_doctor_fails_on_a_strategy_that_learns_something_else_or_dies(cli):
    (cli.folder / "sitecustomize.py").write_text("""
import os, sys
def sabotage(event, arguments):  # as each rank opens its log
    if event == "open" and "RANK" in os.environ and str(arguments[0]).endswith(".log"):
        from lit_sft.parallel import FSDP, ModelParallel
        FSDP.sync_gradients = lambda self: None
        ModelParallel.split = lambda self: 1 / 0
sys.addaudithook(sabotage)
""")
    doctor = ("lit_sft", "doctor", "--accelerator=cpu", "--strategies=fsdp,tp")
    env = {"PYTHONPATH": f"{cli.folder}:{ROOT}", "TMPDIR": str(cli.folder), "COLUMNS": "120"}
    result = cli.finish(cli.start(*doctor, env=env))
    assert result.codes == [1]
    assert re.search("^fsdp on 2 +FAULT +off CPU fp32", result.out, re.MULTILINE), result.text
    assert re.search("^tp on 2 +FAULT .*ZeroDivisionError", result.out, re.MULTILINE)
    assert "There is a fault in: fsdp on 2; tp on 2. The logs are in" in result.err


def test_doctor_refuses_what_it_does_not_know(cli):
    assert "Did you mean zero3?" in cli.fails("doctor", "--strategies=ddp,zero33")
