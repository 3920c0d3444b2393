"""GRPO and distillation from the command line: under every strategy, and after a kill."""

import json

import pytest
from safetensors.torch import load_file

from tests import tiny
from tests.cases import spare
from tests.e2e.faults import callback
from tests.e2e.test_mesh import LAYOUTS
from tests.e2e.test_preferences import STRATEGIES, weights
from tests.e2e.test_resume import RESUME
from tests.e2e.test_strategies import SGD

GRPO = ("--config=grpo", "--model.objective.samples=3")
REWARD = "--model.objective.reward=[tests.extensions.letters, {name: char-rouge-1, weight: 2}]"
GOALS = {"grpo": "reward", "distill": "divergence"}


@pytest.fixture(scope="session")
def recipe(models):
    def arguments(name, finetuning="lora"):
        teacher = f"--model.objective.teacher={models['teacher']}"
        distill = ("--config=distill", teacher, "--model.objective.on_policy=0.5")
        own = (*GRPO, REWARD) if name == "grpo" else (*distill, "--model.objective.beta=0.5")
        longer = "--model.generation.max_new_tokens=8"
        return *own, *SGD, longer, f"--model.finetuning={finetuning}"

    return arguments


def assert_same_run(cli, one, name):
    assert tiny.distance(weights(cli), weights(one)) < 1e-5
    ours, theirs = (each.json("run/train_results.json") for each in (cli, one))
    assert abs(theirs["train_loss"]) > 1e-3
    for key in ("train_loss", f"val_{GOALS[name]}_before", f"val/{GOALS[name]}"):
        assert ours[key] == pytest.approx(theirs[key], abs=1e-5)


def options_and_ranks(strategy):
    return LAYOUTS.get(strategy, (["--config", strategy], 2))


def take_turns(cli, arguments, strategies):
    """A step under each. The last step has three records, so some ranks write no answer."""
    command = ("fit", *arguments, "--run=run")
    for step, strategy in enumerate(strategies, 1):
        options, ranks = options_and_ranks(strategy)
        stop = callback("Stop", step=step) if step < len(strategies) else ()
        said = cli(*command, *options, *stop, ranks=ranks).text
        assert "could not be tried" not in said
        assert "cannot be traced" not in said
        assert "other settings" not in said
        command = RESUME


RELAYS = [
    ("grpo", "lora", ("zero2", "pp", "zero3")),
    ("distill", "full", ("tp", "cp", "fsdp")),
]
EACH_ALONE = [
    spare(name, finetuning, (strategy,))
    for name in GOALS
    for finetuning in ("lora", "full")
    for strategy in (*STRATEGIES, "pp+shard", "cp+tp", "cp+pp")
]


@pytest.mark.parametrize(("name", "finetuning", "strategies"), [*RELAYS, *EACH_ALONE], ids=str)
def test_the_same_weights(cli, job, alone, recipe, name, finetuning, strategies):
    arguments = recipe(name, finetuning)
    take_turns(cli, (*job("brief"), *arguments), strategies)
    assert_same_run(cli, alone("brief", *arguments), name)


@pytest.mark.parametrize(
    "strategies", [spare(("zero3", "pp", "cp")), spare(("fsdp", "zero2", "tp"))]
)
def test_steps_without_any_signal(cli, job, strategies):
    never = "--model.objective.reward=exact-match"
    take_turns(cli, (*job("brief"), *GRPO, never, *SGD), strategies)
    assert not any(t.any() for name, t in cli.adapter("run").items() if "lora_B" in name)


@pytest.mark.parametrize(("name", "finetuning"), [("grpo", "lora"), spare("distill", "full")])
def test_a_killed_run_resumes_on_two_processes(cli, job, alone, recipe, name, finetuning):
    arguments = recipe(name, finetuning)
    kill = callback("Strike", hook="on_before_optimizer_step", step=2)
    fit = ("fit", *job("brief"), *arguments, "--checkpoint.every_n_train_steps=1", "--run=run")
    assert cli.launch(*fit, *kill).codes == [-9]
    assert "Resuming at step 2" in cli(*RESUME, "--config=ddp", ranks=2).text
    assert_same_run(cli, alone("brief", *arguments), name)


def test_a_reward_that_fails_on_one_rank_stops_all_and_the_run_resumes(cli, job):
    rows = [{"input": "rain"}] * 8 + [{"input": "noon"}]
    data = ("--data.train", tiny.write(cli.folder / "train.json", rows), "--data.val=null")
    fit = ("fit", "--config=ddp", *job("brief"), *GRPO, *data, "--data.val_size=0", "--run=run")
    failing = "--model.objective.reward=tests.extensions.fails_at_noon"
    said = cli.fails(*fit, failing, "--data.global_batch_size=1", ranks=2)
    assert "has raised ZeroDivisionError in extensions.py" in said
    assert '{"input": "noon"}' in said
    assert "lit_sft fit --run run --ckpt_path last" in said
    step = said.partition("Step ")[2].split()[0]
    corrected = ("--config=grpo", "--model.objective.reward=tests.extensions.letters")
    assert f"Resuming at step {step} " in cli(*RESUME, *corrected, "--trainer.max_steps=9").text


def test_plan_counts_the_teacher_and_the_samples(cli, job, models, recipe):
    def ddp(*arguments):
        plan = ("plan", *job("brief"), "--data.micro_batch_size=auto", "--json")
        return json.loads(cli(*plan, *arguments).out)["strategies"]["ddp"]

    plain, taught = ddp(), ddp(*recipe("distill"))
    size = sum(
        tensor.nbytes for tensor in load_file(f"{models['teacher']}/model.safetensors").values()
    )
    assert plain["teacher"] == 0
    assert size < taught["teacher"] < 1.5 * size
    assert taught["memory"] > plain["memory"] + size
    longer = ddp(*recipe("grpo"), "--model.generation.max_new_tokens=150")
    token_bytes = 3 * 2 * 16 * 4  # layers, keys and values, their width, and fp32
    assert longer["generation"] >= plain["generation"] + 32 * (150 - 5) * token_bytes
    assert longer["activations"] > plain["activations"]
