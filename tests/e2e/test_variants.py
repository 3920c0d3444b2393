"""QLoRA, rsLoRA, DoRA and recomputation, under the strategies that take them."""

import pytest

from tests import tiny
from tests.e2e.faults import callback
from tests.e2e.test_resume import RESUME
from tests.e2e.test_strategies import ADAMW, ONE_EPOCH, assert_same_run, assert_same_scores

# On the MLP a few gradients are close to AdamW's epsilon, where it magnifies their rounding.
QKV = "--model.lora.targets=qkv"
QLORA = ("--config", "qlora", QKV)
DORA = ("--model.lora.use_dora=true", "--model.lora.use_rslora=true", ONE_EPOCH)


@pytest.mark.parametrize(
    ("strategy", "mode"),
    [("ddp", "selective"), ("zero2", "offload"), ("zero3", "selective"), ("fsdp", "selective")],
)
def test_recomputation(cli, job, alone, strategy, mode):
    """test_families.py has full recomputation under each of these strategies."""
    arguments = ("--config", strategy, *job(), *ADAMW, "--model.recompute", mode)
    cli("fit", *arguments, "--run", "run", ranks=2)
    assert_same_run(cli, alone("13b", *ADAMW))


def test_qlora_trains_resumes_and_tests_under_ddp(cli, job, alone):
    cli("fit", *job(), *QLORA, "--run=run", *callback("Stop", step=4), ranks=2)
    assert "model.quantization" in cli.refuses(*RESUME, "--model.quantization=null")
    cli(*RESUME, ranks=2)
    cli("test", "--run", "run", ranks=2)
    one = alone("13b", *QLORA)
    assert_same_run(cli, one)
    assert_same_scores(cli, one, "test")
    assert tiny.distance(cli.adapter("run"), alone("13b", QKV).adapter("run")) > 1e-4


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "fsdp", "pp"])
def test_dora_and_rslora(cli, job, alone, strategy):
    cli("fit", "--config", strategy, *job(), *DORA, "--run", "run", ranks=2)
    assert_same_run(cli, alone("13b", *DORA))


@pytest.mark.parametrize(
    ("strategy", "arguments", "words"),
    [
        ("tp", QLORA, "cannot split weights that are in four bits"),
        ("zero3", DORA, "DoRA"),
    ],
)
def test_a_combination_that_cannot_work(cli, job, strategy, arguments, words):
    assert words in cli.refuses(
        "fit", "--config", strategy, *job(), *arguments, "--trainer.devices=2"
    )
    assert not (cli.folder / "logs").exists()
