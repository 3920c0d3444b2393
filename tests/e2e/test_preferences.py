"""Preference training from the command line: under every strategy, and after a kill."""

import json
import os
import shutil
import signal
from functools import partial

import pytest
import yaml
from safetensors.torch import load_file

from lit_sft.training import logprobs
from tests import tiny
from tests.cases import spare
from tests.e2e.faults import callback
from tests.e2e.test_strategies import SGD, TWO_EPOCHS
from tests.launching import replace

SLOW_SGD = (*SGD, "--model.learning_rate=0.02")  # a long answer's gradient is large


@pytest.fixture(scope="session")
def recipe(preferences, alone):
    """The arguments of an objective beside those of `job`. LoRA starts from a run of SFT."""

    def arguments(name, finetuning="lora"):
        files = preferences["ratings" if name == "kto" else "pairs"]
        start = f"--model.adapter={alone('13b', *SGD).folder}/run/adapter"
        data = (f"--data.{split}={file}" for split, file in files.items())
        return (
            f"--config={name}",
            start if finetuning == "lora" else "--config=full",
            *data,
            *SLOW_SGD,
        )

    return arguments


def weights(cli):
    (file,) = (cli.folder / "run").glob("*/*model.safetensors")
    return load_file(file)


def assert_same_results(cli, one, folder):
    for ours, theirs in zip(cli.lines(f"run/{folder}"), one.lines(f"run/{folder}"), strict=True):
        assert ours.pop("scores") == pytest.approx(theirs.pop("scores"), abs=1.1e-4)
        assert ours == theirs


def assert_same_run(cli, one):
    assert tiny.distance(weights(cli), weights(one)) < 1e-5
    assert_same_results(cli, one, "validate")
    ours, theirs = (each.json("run/train_results.json") for each in (cli, one))
    assert abs(theirs["val/reward-margin"]) > 1e-3
    for name in ("train_loss", "val_loss_before", "val_chosen-logprob_before"):
        assert ours[name] == pytest.approx(theirs[name], abs=1e-5)


STRATEGIES = [
    "ddp",
    "zero1",
    "zero2",
    "zero3",
    "zero2_offload",
    "zero3_offload",
    "fsdp",
    "tp",
    "pp",
    "cp",
    "parameter_server",
]
USUAL = {
    *(("dpo", "lora", strategy) for strategy in ("ddp", "zero2", "tp", "cp")),
    *(("kto", "lora", strategy) for strategy in ("zero3", "pp", "cp")),
    *(("dpo", "full", strategy) for strategy in ("zero3", "fsdp", "pp")),
    ("orpo", "lora", "zero1"),
    ("simpo", "lora", "pp"),
}
CASES = [
    (name, finetuning, strategy)
    for name in ("dpo", "kto", "orpo", "simpo")
    for finetuning in ("lora", "full")
    for strategy in STRATEGIES
    if name in ("dpo", "kto") or strategy == "cp" or (name, finetuning, strategy) in USUAL
]


@pytest.mark.parametrize(
    ("name", "finetuning", "strategy"), [case if case in USUAL else spare(*case) for case in CASES]
)
def test_the_same_weights_and_scores(cli, job, alone, recipe, name, finetuning, strategy):
    """An epoch ends on a step of one record, which leaves a rank with none."""
    arguments = recipe(name, finetuning)
    one = alone("13b", *arguments)
    cli("fit", "--config", strategy, *job(), *arguments, "--run=run", ranks=2)
    assert_same_run(cli, one)
    if name == "dpo":  # which puts the reference's weights into the split model
        cli("test", "--run=run", ranks=2)
        assert_same_results(cli, one, "test")


@pytest.mark.parametrize("strategy", ["zero3", spare("fsdp"), spare("pp")])
def test_half_precision_starts_at_ln_2(cli, job, recipe, strategy):
    short = ("--trainer.precision=bf16-mixed", "--trainer.max_steps=1", "--run=run")
    cli("fit", "--config", strategy, *job(), *recipe("dpo"), *short, ranks=2)
    assert cli.json("run/train_results.json")["last_loss"] == pytest.approx(0.6931, abs=2e-3)


def test_a_killed_run_resumes_under_other_strategies(cli, job, alone, recipe):
    arguments = (
        *recipe("dpo"),
        TWO_EPOCHS,
        "--model.optimizer=adamw",
        "--model.learning_rate=2e-3",
    )
    one = alone("13b", *arguments)
    shutil.copytree(arguments[1].partition("=")[2], cli.folder / "start")
    every_step = ("--model.adapter=start", "--checkpoint.every_n_train_steps=1", "--run=run")
    kill = callback("Strike", hook="on_train_batch_start", step=2)
    assert cli.launch("fit", *job(), *arguments, *every_step, *kill).codes == [-signal.SIGKILL]
    shutil.rmtree(cli.folder / "start")
    resume = ("fit", "--run=run", "--ckpt_path=last", "--trainer.callbacks=null")
    said = cli(*resume, "--config=zero3", *callback("Stop", step=4), ranks=2).text
    said += cli(*resume, "--config=pp", ranks=2).text
    assert "Computing the reference" not in said
    assert_same_run(cli, one)


def strike_in_the_reference_pass(name):
    """After the third of its chunks, which each have one record here."""
    compute, chunks = logprobs.LogprobRunner._compute_and_store, []

    def compute_and_strike(runner, bundles):
        compute(runner, bundles)
        chunks.append(bundles)
        if len(chunks) == 3:
            os.kill(os.getpid(), signal.Signals[name])

    replace(logprobs, "_PASSES_PER_CHUNK", 0)
    replace(logprobs.LogprobRunner, "_compute_and_store", compute_and_strike)


def test_the_reference_pass_is_stopped_killed_and_resumed(cli, job, alone, recipe):
    def struck(name, *arguments):
        return cli.launch(*arguments, before=partial(strike_in_the_reference_pass, name))

    resume = ("fit", "--run", "run", "--ckpt_path", "last")
    stopped = struck("SIGTERM", "fit", *job(), *recipe("dpo"), "--run=run")
    assert stopped.codes == [128 + signal.SIGTERM]
    assert "for 17 train records" in stopped.err
    assert f"To resume:\n  lit_sft {' '.join(resume)}" in stopped.err
    assert "for 14 train records" in struck("SIGKILL", *resume).err
    assert "for 11 train records" in cli(*resume, "--config=fsdp", ranks=2).err
    assert_same_run(cli, alone("13b", *recipe("dpo")))


def test_other_commands_take_such_a_run(cli, alone, recipe, files):
    shutil.copytree(alone("13b", *recipe("dpo")).folder / "run", cli.folder / "run")
    cli("export", "--run=run", "--out=model")
    card = (cli.folder / "model/README.md").read_text()
    assert "objective: DPO" in card
    assert "reward-accuracy" in card

    plain = ("--run=run", f"--data.test={files['test']}")
    assert "--model.objective SFT" in cli.refuses("test", *plain)
    cli("test", *plain, "--model.objective", "SFT")
    cli("predict", "--run=run", f"--data.predict={files['test']}")
    assert cli.predictions("run/predict") == cli.predictions("run/test")


OWN = """
from dataclasses import dataclass
from lit_sft.objectives import DPO

@dataclass
class Scaled(DPO):
    scale: float = 1.0

    def pair_loss(self, chosen, rejected):
        return self.scale * super().pair_loss(chosen, rejected)
"""


def test_a_users_class_from_a_config(cli, job, alone, recipe):
    (cli.folder / "mine.py").write_text(OWN)
    objective = {"class_path": "mine.Scaled", "init_args": {"scale": 4}}
    (cli.folder / "mine.yaml").write_text(yaml.safe_dump({"model": {"objective": objective}}))
    own = ("--config=mine.yaml", "--model.objective.scale=2", "--model.learning_rate=0.01")
    cli("fit", *job(), *recipe("dpo"), *own, "--run=run", fresh=True)
    assert tiny.distance(weights(cli), weights(alone("13b", *recipe("dpo")))) < 1e-5
    stored = yaml.safe_load((cli.folder / "run/config.yaml").read_text())["model"]["objective"]
    assert (stored["class_path"], stored["init_args"]["scale"]) == ("mine.Scaled", 2)
    assert "beta is -1.0. Set it above 0" in cli.refuses(
        "fit", *job(), "--config=dpo", "--model.objective.beta=-1"
    )


@pytest.mark.parametrize("argument", ["--model.objective=dpo", "--model.objective.beta=0.2"])
def test_an_objective_that_is_not_named(cli, argument):
    assert "as in --model.objective DPO" in cli.refuses("fit", argument)
    advised = ("--model.objective", "DPO", "--model.objective.beta", "0.2")
    printed = yaml.safe_load(cli.launch("fit", *advised, "--print_config").out)
    assert printed["model"]["objective"]["init_args"]["beta"] == 0.2


def test_check_shows_a_pair_and_plan_counts_it(cli, job, recipe):
    said = cli("check", *job(), *recipe("dpo"), "--dump=all.jsonl").out
    chosen, rejected = said.partition("Chosen:")[2].split("Rejected:")
    assert chosen.partition("⟦")[0] == rejected.partition("⟦")[0]
    assert chosen != rejected
    dumped = map(json.loads, (cli.folder / "all.jsonl").read_text().splitlines())
    assert [line["rejected"] for line in dumped] == [False, True] * 17
    report = json.loads(cli("check", *job(), *recipe("kto"), "--json").out)["train"]
    assert (report["chosen_answers"], report["rejected_answers"]) == (11, 6)
    assert "based on the training data" in cli("plan", *job(), *recipe("dpo")).out


@pytest.mark.parametrize(
    ("options", "name", "arguments"),
    [
        ({"stage": "dpo"}, "DPO", {"beta": 0.1, "loss": "sigmoid", "sft_weight": 0}),
        (
            {"stage": "dpo", "dpo_loss": "ipo", "dpo_beta": 0.2, "pref_ftx": 0.5},
            "DPO",
            {"beta": 0.2, "loss": "ipo", "sft_weight": 0.5},
        ),
        ({"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.3}, "ORPO", {"beta": 0.3}),
        ({"stage": "dpo", "pref_loss": "simpo"}, "SimPO", {"beta": 0.1, "gamma": 0.5}),
        (
            {"stage": "kto", "kto_chosen_weight": 1.5},
            "KTO",
            {"beta": 0.1, "desirable_weight": 1.5, "undesirable_weight": 1},
        ),
    ],
)
def test_migrate(cli, models, options, name, arguments):
    rows = [{"q": "a", "good": "b", "bad": "c", "liked": False}]
    columns = {"response": "bad", "kto_tag": "liked"}
    if name != "KTO":
        columns = {"chosen": "good", "rejected": "bad"}
    entry = {"file_name": "a.json", "ranking": name != "KTO", "columns": {"prompt": "q"} | columns}
    tiny.write(cli.folder / "a.json", rows)
    tiny.write(cli.folder / "dataset_info.json", {"a": entry})
    theirs = {"model_name_or_path": models["llama"], "dataset": "a", "dataset_dir": "."}
    (cli.folder / "theirs.yaml").write_text(yaml.safe_dump(theirs | options | {"cutoff_len": 64}))
    migrated = cli("migrate", "theirs.yaml")
    assert "Not carried over" not in migrated.err
    wanted = {"class_path": f"lit_sft.objectives.{name}", "init_args": arguments}
    assert yaml.safe_load(migrated.out)["model"]["objective"] == wanted
    (cli.folder / "ours.yaml").write_text(migrated.out)
    assert json.loads(cli("check", "--config=ours.yaml", "--json").out)["train"]["rejected_answers"]


@pytest.mark.parametrize(
    "line", ["pref_loss: hinge", "dpo_label_smoothing: 0.1", "ref_model: other", "ld_alpha: 0"]
)
def test_what_migrate_cannot_take(cli, line):
    (cli.folder / "theirs.yaml").write_text(f"model_name_or_path: m\nstage: dpo\n{line}")
    assert line.partition(":")[0] in cli.refuses("migrate", "theirs.yaml")
