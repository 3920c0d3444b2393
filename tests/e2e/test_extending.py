"""Lightning's strategy classes, and a user's own classes, named on the command line."""

import json

import pytest
import torch
import yaml

from tests import tiny
from tests.cases import spare
from tests.e2e.faults import callback
from tests.e2e.test_resume import RESUME
from tests.e2e.test_strategies import ADAMW, SGD, assert_same_run, assert_same_scores
from tests.extensions import GRADIENT_HOOKS
from tests.launching import fork_the_worker

SMOOTHED = (*SGD, "--model", "tests.extensions.Smoothed", "--model.smoothing=0.3")


@pytest.mark.parametrize(
    ("name", "options", "label"),
    [
        ("DDPStrategy", {"timeout": "0:09:00"}, "DDP"),
        ("DeepSpeedStrategy", {"stage": 3, "offload_optimizer": True}, "ZeRO-3"),
        ("FSDPStrategy", {}, "FSDP"),
    ],
)
def test_lightnings_strategy_class_in_a_config(cli, job, alone, name, options, label):
    strategy = {"class_path": f"lightning.pytorch.strategies.{name}", "init_args": options}
    (cli.folder / "strategy.yaml").write_text(json.dumps({"trainer": {"strategy": strategy}}))
    said = cli("fit", "--config", "strategy.yaml", *job(), *ADAMW, "--run=run", ranks=2).text
    assert f"{label} on 2 × cpu" in said
    assert_same_run(cli, alone("13b", *ADAMW))
    assert f"{label} on 2" in cli("test", "--run=run", "--data.micro_batch_size=1", ranks=2).text
    assert_same_scores(cli, alone("13b", *ADAMW), "test")


@pytest.mark.parametrize(
    "strategy",
    ["ddp", "zero3", "fsdp", "tp", "pp", "parameter_server", spare("zero2"), spare("cp")],
)
def test_a_subclasss_loss_and_the_hooks_hold_under_a_strategy(cli, job, alone, strategy):
    hooks = "--trainer.callbacks=tests.extensions.Hooks"
    cli("fit", "--config", strategy, *job(), *SMOOTHED, hooks, "--run=run", ranks=2)
    assert_same_run(cli, alone("13b", *SMOOTHED))
    assert tiny.distance(cli.adapter("run"), alone("13b", *SGD).adapter("run")) > 1e-4
    for rank in (0, 1):
        calls = cli.json(f"hooks-{rank}.json")
        assert [calls[hook] for hook in GRADIENT_HOOKS] == [calls["packs"], calls["packs"], 3]
        assert calls["on_save_checkpoint"] > 0


def test_a_run_remembers_its_subclass_however_it_was_named(cli, job, alone):
    section = {"class_path": "tests.extensions.Smoothed", "init_args": {"smoothing": 0.3}}
    (cli.folder / "sub.yaml").write_text(yaml.safe_dump({"model": section}))
    fit = ("fit", "--config=sub.yaml", *job(), *SGD, "--run=run")
    cli(*fit, *callback("Stop", step=2))
    cli(*RESUME)
    assert_same_run(cli, alone("13b", *SMOOTHED))

    config = cli.folder / "run/config.yaml"
    config.write_text(config.read_text().replace("tests.extensions", "__main__"))
    assert "pass --model lit_sft.SFTModule" in cli.refuses("test", "--run=run")
    cli("test", "--run=run", "--model=lit_sft.SFTModule", "--data.micro_batch_size=1")
    assert_same_scores(cli, alone("13b", *SMOOTHED), "test")


def test_a_subclasss_optimizer_resumes_under_deepspeed(cli, job, alone):
    own = ("--model", "tests.extensions.WithMomentum", "--trainer.gradient_clip_val=0")
    cli("fit", *job(), *own, "--run=run", *callback("Stop", step=2))
    cli(*RESUME, "--config=zero3", *callback("Stop", step=4), ranks=2)
    cli(*RESUME, "--config=ddp")
    assert_same_run(cli, alone("13b", *own))


@pytest.mark.parametrize(
    ("optimizer", "cause"), [("NAdam", "NAdam's mu_product"), ("Adafactor", "entire matrices")]
)
def test_an_optimizer_that_zero_cannot_split_is_refused(cli, job, optimizer, cause):
    message = cli.fails(
        "fit", *job(), f"--model=tests.extensions.With{optimizer}", "--config=zero2"
    )
    assert cause in message
    assert "--config ddp" in message


def test_a_datamodule_that_makes_its_file_in_prepare_data(cli, job):
    data = ("--data", "tests.extensions.Generated", "--data.init_args.count=5")
    said = cli("fit", *job(), *data, "--data.train=made.json", *SGD, ranks=2).text
    assert "train: 5 records" in said


def test_a_callbacks_value_decides_best_and_a_branch_from_it_starts_its_own_workers(cli, job):
    peak = ("--trainer.callbacks=tests.extensions.PeakAt", "--trainer.callbacks.step=3")
    cli("fit", *job(), *peak, "--checkpoint.monitor=val/em")
    first, branch = "logs/13b/version_0", "logs/13b/version_1"
    assert torch.load(cli.folder / first / "checkpoints/best.ckpt", weights_only=True)["step"] == 3
    said = cli("fit", "--ckpt_path=best", "--trainer.devices=2", before=fork_the_worker).text
    assert "on 2 × cpu" in said
    assert tiny.distance(cli.adapter(branch), cli.adapter(first)) < 1e-5
