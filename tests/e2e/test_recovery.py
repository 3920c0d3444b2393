"""Running out of memory in a job of several processes."""

import shlex

import pytest

from lit_sft.memory import budget
from lit_sft.models.nn import recompute
from tests.cases import spare
from tests.e2e.faults import callback
from tests.e2e.test_strategies import ADAMW, TWO_EPOCHS, assert_same_run
from tests.launching import replace


@pytest.mark.parametrize(
    ("strategy", "backward"), [("ddp", True), spare("ddp", False), spare("parameter_server", True)]
)
def test_with_unsharded_models_one_rank_recovers_alone(cli, job, alone, strategy, backward):
    scarce = callback("Scarce", tokens=40, rank=1, backward=backward)
    said = cli("fit", "--config", strategy, *job(), *ADAMW, *scarce, "--run=run", ranks=2).text
    assert "Memory ran out, so the step was repeated" in said
    assert_same_run(cli, alone("13b", *ADAMW))


@pytest.mark.parametrize(
    "strategy",
    [
        *("--config=zero2", "--config=fsdp", "--config=cp", "--config=pp"),
        *(spare("--config=tp"), spare("--config=zero3")),
        '--trainer.strategy={"class_path": "tests.extensions.WithHook"}',
    ],
)
def test_where_a_step_cannot_be_repeated_the_largest_pack_is_tried_first(cli, job, alone, strategy):
    fit = ("fit", "--model=tests.extensions.Hungry", strategy, *job(), *ADAMW, "--run=run")
    assert "The run takes micro-batches of one sequence" in cli(*fit, ranks=2).text
    assert_same_run(cli, alone("13b", *ADAMW))


@pytest.mark.parametrize(("strategy", "rank"), [("zero3", 1), spare("fsdp", 0), spare("pp", 1)])
def test_a_later_failure_ends_all_ranks_with_a_command_that_resumes(
    cli, job, alone, strategy, rank
):
    scarce = callback("Scarce", tokens=40 if strategy != "pp" else 0, step=3, rank=rank)
    fit = ("fit", f"--config={strategy}", *job(), *ADAMW, TWO_EPOCHS, *scarce, "--run=run")
    said = cli.fails(*fit, ranks=2)
    assert "cannot repeat a step" in said
    _, *command = shlex.split(said.splitlines()[-1])
    assert "--data.micro_batch_size" in command
    cli(*command, *["--trainer.callbacks=[]"] * (strategy == "pp"), ranks=2)
    assert_same_run(cli, alone("13b", *ADAMW, TWO_EPOCHS))


def test_a_loss_with_a_collective_is_not_traced(cli, job, alone):
    fit = ("fit", "--model=tests.extensions.Communicates", "--config=zero2", *job(), *ADAMW)
    assert "compute_loss cannot be traced" in cli(*fit, "--run=run", ranks=2).text
    assert_same_run(cli, alone("13b", *ADAMW))


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_sharded_weights_are_gathered_once_to_generate_and_then_let_go(cli, job, strategy):
    fit = ["fit", f"--config={strategy}", *job("llama"), *callback("Gathers"), "--run=run"]
    if strategy == "zero3":  # which never lets go of weights as small as these
        config = '{"zero_optimization": {"stage3_param_persistence_threshold": 0}}'
        fit += ["--trainer.strategy.config", config]
    cli(*fit, ranks=2)
    assert cli.json("gathers-1.json") == [3, 0, 3, 0]


def test_zero3_ranks_with_unequal_packs_run_as_many_tiles(cli, job, alone):
    fit = ("fit", "--config=zero3", *job(), *ADAMW, "--model.recompute=full", "--run=run")
    cli(*fit, ranks=2, before=use_small_tiles)
    assert_same_run(cli, alone("13b", *ADAMW))


def test_tiles_stay_inside_the_exchanges_of_tensor_parallelism(cli, job, alone):
    fit = ("fit", "--config=tp", "--trainer.strategy.sequence=true", *job(), *ADAMW, "--run=run")
    cli(*fit, "--model.recompute=selective", ranks=2, before=use_small_tiles)
    assert_same_run(cli, alone("13b", *ADAMW))


def test_a_rank_that_is_blocked_ends_without_the_help_of_a_launcher(cli, job):
    """As under NCCL, where a collective does not notice that another rank has gone."""
    faults = (
        *callback("Scarce", tokens=0, step=0, rank=1),
        *callback("Pause", hook="on_before_backward"),
    )
    said = cli.fails("fit", "--config=zero2", *job(), *faults, "--run=run", ranks=2)
    assert "Run the same command again with --data.micro_batch_size 1" in said


def use_small_tiles():
    replace(budget, "TILE", 8)
    replace(recompute, "TILE", 8)
