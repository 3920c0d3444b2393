"""Stopping a run in every way, and going on."""

import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import torch

from lit_sft.storage import checkpoint
from lit_sft.storage.checkpoint import Checkpoint
from tests import tiny
from tests.cases import spare
from tests.e2e.faults import callback, kill_while_writing, limit_file_size

EVERY_STEP = ("--run", "run", "--checkpoint.every_n_train_steps", 1)
RESUME = ("fit", "--run", "run", "--ckpt_path", "last", "--trainer.callbacks", "null")


def last(cli, name="last"):
    return Checkpoint.load(cli.folder / f"run/checkpoints/{name}.ckpt")


def validated_steps(cli):
    content = checkpoint.read(cli.folder / "run/checkpoints/last.ckpt")
    return list(content["callbacks"]["saver"]["scores"])


def kill(hook, step, **options):
    return callback("Strike", hook=hook, step=step, **options)


@pytest.mark.parametrize(("strategy", "ranks"), [(None, 1), spare("zero2", 2)])
def test_kills_at_several_points_change_nothing(cli, job, strategy, ranks):
    fit = ("fit", *job(), "--model.lora.dropout=0.1", *(["--config", strategy] if strategy else []))
    cli(*fit, "--run", "unbroken", ranks=ranks)
    cli.launch(*fit, *EVERY_STEP, *kill("on_train_batch_start", 1), ranks=ranks)
    assert last(cli).step == 1
    cli.launch(*RESUME, *kill("on_validation_batch_start", 3), ranks=ranks)
    assert last(cli).step == 3
    cli.launch(*RESUME, before=partial(kill_while_writing, "last.ckpt", 3), ranks=ranks)
    assert (cli.folder / "run/checkpoints/.last.ckpt.tmp").exists()
    assert last(cli).step == 4
    cli.launch(*RESUME, *kill("on_validation_batch_start", 6), ranks=ranks)
    cli(*RESUME, ranks=ranks)
    assert tiny.distance(cli.adapter("run"), cli.adapter("unbroken")) == 0
    ours, theirs = (cli.json(f"{run}/train_results.json") for run in ("run", "unbroken"))
    for key in ("steps", "epoch", "train_loss", "val/loss", "best_step"):
        assert ours[key] == theirs[key]
    assert validated_steps(cli) == [3, 6]


@pytest.mark.parametrize(
    "legs",
    [
        [("zero3", 2), ("fsdp", 3), ("ddp", 1)],
        spare([("ddp", 2), ("zero3_offload", 3), ("zero2", 3)]),
        spare([("zero1", 3), ("zero2_offload", 2), ("zero1", 2)]),
        spare([("tp", 2), ("zero2", 2), ("pp", 4)]),
        spare([("pp", 2), ("ddp", 1), ("tp", 4)]),
    ],
    ids=lambda legs: "-".join(name for name, _ in legs),
)
def test_from_one_strategy_to_the_next(cli, job, alone, legs):
    command = ("fit", *job("llama"), "--run=run")
    for (strategy, ranks), step in zip(legs, (2, 4, 6), strict=True):
        cli(*command, "--config", strategy, *callback("Stop", step=step), ranks=ranks)
        assert last(cli).step == step
        command = RESUME
    assert tiny.distance(cli.adapter("run"), alone("llama").adapter("run")) < 1e-5


def test_a_checkpoint_holds_no_frozen_weight(alone):
    path = alone("llama", "--model.lora.targets=qkv").folder / "run/checkpoints/last.ckpt"
    content = torch.load(path, weights_only=True)
    assert (content["format"], content["version"]) == ("lit_sft", 3)
    assert all(".lora_" in name for name in content["adapter"]["tensors"])
    size = sum(tensor.nbytes for tensor in content["adapter"]["tensors"].values())
    assert path.stat().st_size < 3 * size + 30_000


def test_another_job_is_refused_by_name(cli, job, models, files):
    cli("fit", *job(), "--run", "run")
    before = (cli.folder / "run/config.yaml").read_text()
    changes = {
        "data.global_batch_size": 4,
        "data.train": files["test"],
        "seed_everything": 1,
        "model.name_or_path": models["7b"],
        "model.optimizer": "sgd",
        "model.lora.rank": 4,
    }
    for key, value in changes.items():
        assert key in cli.refuses(*RESUME, f"--{key}", value)
    older = ("--ckpt_path", "run/checkpoints/step-00000003.ckpt")
    assert "already holds results" in cli.refuses("fit", "--run", "run", *older)
    assert (cli.folder / "run/config.yaml").read_text() == before
    cli("fit", "--run", "fork", *older)
    assert tiny.distance(cli.adapter("run"), cli.adapter("fork")) == 0


@pytest.mark.parametrize(
    ("name", "code", "strategy", "hook", "step", "saved"),
    [
        ("SIGINT", 130, "zero3", "on_train_batch_start", 1, 2),
        ("SIGTERM", 143, "ddp", "on_validation_batch_start", 3, 3),  # where ranks do not wait
    ],
)
def test_a_signal_to_one_rank_saves_and_says_how_to_go_on(
    cli, job, alone, files, name, code, strategy, hook, step, saved
):
    fit = ("fit", "--config", strategy, *job("llama"), "--data.val", files["train"], "--run=run")
    result = cli.launch(*fit, *kill(hook, step, name=name, rank=1), ranks=2)
    assert (result.codes[0], last(cli).step) == (code, saved)
    command = result.err.splitlines()[-1].split()
    assert command == ["lit_sft", "fit", "--run", "run", "--ckpt_path", "last"]
    cli(*command[1:], "--trainer.callbacks=null", ranks=2)
    assert tiny.distance(cli.adapter("run"), alone("llama").adapter("run")) < 1e-5


def test_a_signal_with_checkpoints_off_says_how_to_train_on_from_the_adapter(cli, job):
    fit = ("fit", *job(), "--run=run", "--trainer.enable_checkpointing=false")
    message = cli.fails(*fit, *kill("on_train_batch_start", 1, name="SIGTERM"))
    assert "--ckpt_path" not in message
    command = message.splitlines()[-1]
    assert command in cli.refuses(*fit)
    assert command in cli.refuses(*RESUME)
    cli(*shlex.split(command)[1:], "--trainer.callbacks=null", "--model.learning_rate=0")
    assert tiny.distance(cli.adapter("logs/13b/version_0"), cli.adapter("run")) == 0


@pytest.mark.parametrize("damaged", [["last"], ["last", "step-00000006"]])
def test_a_damaged_checkpoint_names_the_last_intact_one_which_resumes_in_place(cli, job, damaged):
    cli("fit", *job(), *EVERY_STEP)
    unbroken = {name: tensor.clone() for name, tensor in cli.adapter("run").items()}
    for name in damaged:
        path = cli.folder / f"run/checkpoints/{name}.ckpt"
        path.write_bytes(path.read_bytes()[:-999])
    message = cli.refuses(*RESUME)
    assert "run/checkpoints/last.ckpt is damaged" in message
    options = message.splitlines()[-1].split()
    intact = f"run/checkpoints/step-{7 - len(damaged):08d}.ckpt"
    assert options == ["--run", "run", "--ckpt_path", intact]
    cli("fit", *options)
    assert tiny.distance(last(cli).weights.tensors, unbroken) == 0

    (cli.folder / "run/checkpoints/last.ckpt").write_bytes(b"")
    said = cli("fit", "--run=run", "--ckpt_path=run/checkpoints/step-00000004.ckpt").text
    assert "Steps after step-00000004.ckpt are trained again" in said
    assert tiny.distance(last(cli).weights.tensors, unbroken) == 0


def test_the_time_limit_stops_a_job_and_each_resume_gets_the_time_anew(cli, job, alone):
    said = cli("fit", *job(), "--run=run", "--trainer.max_time", '{"microseconds": 1}').text
    assert "Training has stopped" in said
    assert "lit_sft fit --run run --ckpt_path last" in said
    assert cli.json("run/train_results.json")["stopped_by"] == "trainer.max_time"
    assert "has not finished" in cli("test", "--run=run").text

    # As the first release's checkpoints have it, after a day of training
    content = checkpoint.read(cli.folder / "run/checkpoints/last.ckpt")
    content["callbacks"]["Timer"] = {"time_elapsed": {"train": 86400.0}}
    torch.save(content, cli.folder / "run/checkpoints/last.ckpt")
    assert "Training has finished" in cli(*RESUME, "--trainer.max_time=00:01:00:00").text
    assert "stopped_by" not in cli.json("run/train_results.json")
    assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5


def test_a_full_disk(cli, job):
    message = cli.fails("fit", *job(), *EVERY_STEP, *callback("FullDisk", step=1), ranks=2)
    assert "Free some space" in message
    assert last(cli).step == 1
    assert not list(cli.folder.glob("run/**/*.tmp"))


@pytest.mark.parametrize(
    ("size", "words"), [(1.5, "cannot be resumed"), (0.5, "Nothing was saved")]
)
def test_a_disk_that_fills_in_a_full_runs_first_save(cli, job, models, size, words):
    """`size` is the largest file that fits, as a share of the model's. A checkpoint takes 3."""
    weights = Path(models["llama"], "model.safetensors").stat().st_size
    fit = ("fit", "--config=full", *job("llama"), "--trainer.max_steps=1", "--run=run")
    message = cli.fails(*fit, before=partial(limit_file_size, int(size * weights)))
    assert words in message
    advised = re.search(r"lit_sft (fit .*)", message)
    cli(*shlex.split(advised[1]) if advised else fit)


def test_a_dead_rank(cli, job):
    death = kill("on_train_batch_start", 2, rank=1)
    message = cli.fails("fit", "--config", "zero2", *job(), *EVERY_STEP, *death, ranks=2)
    assert "Another process of this job has died" in message
    assert "torch.distributed reported: " in message
    assert last(cli).step == 2


def test_out_of_memory(cli, job):
    assert "--data.micro_batch_size" in cli.fails("fit", *job(), *callback("Greed"))


def test_the_steps_before_a_validation_that_runs_out_of_memory_are_saved(cli, job):
    greed = callback("Greed", hook="on_validation_batch_start")
    assert "Out of memory" in cli.fails("fit", *job(), "--run=run", *greed)
    assert last(cli).step == 3


def test_early_stopping_and_the_best_checkpoint_survive_a_resume(cli, job):
    (cli.folder / "stop.yaml").write_text("""
checkpoint: {monitor: val/loss, mode: max, save_top_k: 1}
trainer:
  max_epochs: 9
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/loss, mode: max, patience: 2}
""")
    stopping = (*job(), "--config", "stop.yaml", "--run", "run")
    cli.launch("fit", *stopping, *kill("on_train_batch_start", 7), ranks=2)
    cli("fit", *stopping, "--ckpt_path", "last", ranks=2)
    assert (last(cli, "best").step, last(cli).step) == (3, 9)
    kept = sorted(path.stem for path in (cli.folder / "run/checkpoints").iterdir())
    assert kept == ["best", "last", "step-00000003", "step-00000009"]


def test_validation_counts_steps_across_epochs_and_kills(cli, job):
    fit = ("fit", *job(), *EVERY_STEP, "--trainer.val_check_interval=4", "--trainer.max_epochs=3")
    cli.launch(*fit, *kill("on_validation_batch_start", 4))
    cli(*RESUME)
    assert validated_steps(cli) == [4, 8, 9]
