"""Every strategy against one process."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_sft.cli.parser import CLI
from lit_sft.errors import UserError
from tests import tiny
from tests.cases import spare
from tests.e2e.faults import callback
from tests.python_job import PythonJob

# Both recipes take three steps. Each strategy also has a test in which a second epoch follows.
ONE_EPOCH, TWO_EPOCHS = "--trainer.max_epochs=1", "--trainer.max_epochs=2"
# AdamW and clipping would each hide a gradient of the wrong scale.
SGD = (
    *(ONE_EPOCH, "--model.optimizer=sgd", "--model.learning_rate=0.05"),
    *("--trainer.gradient_clip_val=0", "--model.lora.dropout=0"),
)
# With dropout on, and with packs that share other prefixes than those of `alone` do.
ADAMW = (
    *("--trainer.gradient_clip_val=0.1", "--model.weight_decay=0.1", "--model.lora.targets=all"),
    *(ONE_EPOCH, "--model.lora.dropout=0.1", "--data.micro_batch_size=auto"),
)
ZERO = ["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]
STRATEGIES = ["ddp", *ZERO, "fsdp"]
# The others differ from one of these only in the optimizer's step, or in offloading.
DISTINCT = ["ddp", "zero2", "zero3", "fsdp"]


def assert_same_scores(cli, one, folder):
    ours, theirs = (c.json(f"run/{folder}/predict_results.json") for c in (cli, one))
    cli.assert_same_lines(f"run/{folder}", one.lines(f"run/{folder}"))
    assert ours["predict_loss"] == pytest.approx(theirs["predict_loss"], abs=1e-5)
    for name in ("bleu-4", "rouge-1", "rouge-l", "char-rouge-l", "sacrebleu"):
        assert ours[f"predict_{name}"] == theirs[f"predict_{name}"]


def assert_same_run(cli, one):
    assert max(t.abs().max() for key, t in one.adapter("run").items() if "lora_B" in key) > 1e-3
    assert tiny.distance(cli.adapter("run"), one.adapter("run")) < 1e-5
    assert_same_scores(cli, one, "validate")
    ours, theirs = (c.json("run/train_results.json")["val_loss_before"] for c in (cli, one))
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("recipe", [SGD, (*ADAMW, TWO_EPOCHS)], ids=["sgd", "adamw"])
@pytest.mark.parametrize("strategy", [spare(s) if s == "zero2_offload" else s for s in STRATEGIES])
def test_the_same_adapter_and_scores(cli, job, alone, files, strategy, recipe):
    """test_families.py has other models."""
    one = alone("13b", *recipe)
    said = cli("fit", "--config", strategy, *job(), *recipe, "--run", "run", ranks=2).text
    assert "could not be tried" not in said
    assert_same_run(cli, one)
    if recipe == SGD:
        cli("test", "--run", "run", "--data.micro_batch_size", 1, ranks=2)
        assert_same_scores(cli, one, "test")
        wanted = json.loads(Path(files["test"]).read_bytes())
        assert [line["input"] for line in cli.predictions("run/test")] == [
            row["input"] for row in wanted
        ]


@pytest.mark.parametrize(
    ("strategy", "finetuning"),
    [
        *((strategy, "lora") for strategy in ("ddp", "zero3", "pp")),
        ("fsdp", "full"),
        *(spare(strategy, "lora") for strategy in ("zero2", "fsdp", "tp", "cp")),
        *(spare(strategy, "full") for strategy in ("ddp", "zero2", "zero3", "tp", "pp")),
    ],
)
def test_the_same_forgetting(cli, alone, files, strategy, finetuning):
    one = alone("13b", *SGD, *["--config=full"] * (finetuning == "full"))
    shutil.copytree(one.folder / "run", cli.folder / "run")
    scores = []
    for ranks, options in ((1, []), (2, ["--config", strategy])):
        cli("test", "--run=run", f"--data.forgetting={files['test']}", *options, ranks=ranks)
        results = cli.json("run/test/predict_results.json")
        scores.append([results[f"predict_forgetting-{name}"] for name in ("kl", "loss-change")])
        assert_same_scores(cli, one, "test")
    assert scores[0][0] > 1e-4
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)


def fit_on_a_sample_of_its_own(python):
    rows = tiny.records(19, seed=int(os.environ["RANK"]))
    with pytest.raises(UserError, match=r"different records in data\.train.*a seed"):
        python.ours(devices=2).fit(python.module(), python.data(train=rows))


def test_processes_with_different_records_are_refused(cli, models, files):
    cli.call(fit_on_a_sample_of_its_own, PythonJob(models["13b"], files), ranks=2)


@pytest.fixture(scope="session")
def conversations(tmp_path_factory):
    """Arguments for two sources, of dialogues that each become several sequences."""
    folder = tmp_path_factory.mktemp("conversations")
    one, two, val = (
        tiny.write(folder / f"{count}.json", tiny.dialogues(count, seed=count))
        for count in (8, 2, 3)
    )
    train = json.dumps([{"path": one, "weight": 1}, {"path": two, "weight": 1}])
    return (
        *("--data.train", train, "--data.val", val, "--data.max_length=200"),
        *("--data.chat_template", tiny.template("thinking")),
    )


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "pp", *map(spare, ("fsdp", "tp", "cp"))])
def test_the_same_with_a_mix_of_dialogues(cli, job, alone, conversations, strategy):
    arguments = (*job("llama"), *ADAMW, *conversations, "--data.micro_batch_size=1")
    cli("fit", "--config", strategy, *arguments, "--run", "run", ranks=2)
    assert_same_run(cli, alone("llama", *ADAMW, *conversations))


@pytest.mark.parametrize("strategy", DISTINCT)
def test_fewer_records_than_ranks_and_beam_search(cli, alone, files, strategy):
    one = alone("13b", *SGD)
    arguments = (
        *("predict", "--run", one.folder / "run", "--data.predict", files["val"]),
        *("--model.generation.num_beams", 2, "--data.micro_batch_size", 1),
    )
    cli(*arguments)
    wanted = one.predictions("run/predict")
    cli(*arguments, "--config", strategy, ranks=3)
    assert len(wanted) == 2
    assert one.predictions("run/predict") == wanted


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [
        *((strategy, "bf16-mixed") for strategy in (*DISTINCT, "tp", "pp", "cp")),
        *((strategy, "16-mixed") for strategy in ("ddp", "zero3", "pp")),
        *(spare(strategy, "16-mixed") for strategy in ("zero2", "fsdp", "tp", "cp")),
        *(
            spare(strategy, precision)
            for strategy in ("zero1", "zero2_offload", "zero3_offload")
            for precision in ("bf16-mixed", "16-mixed")
        ),
    ],
)
def test_half_precision_is_close(cli, job, alone, strategy, precision):
    # fp16 starts at a loss scale that this job can take, so no step is skipped.
    one = alone("13b", *SGD)
    arguments = ("--config", strategy, *job(), *SGD, "--trainer.precision", precision)
    said = cli("fit", *arguments, "--run", "run", ranks=2).text
    assert ("bfloat16" if precision.startswith("b") else " float16") in said
    ours, theirs = (
        torch.cat([t.flatten() for key, t in sorted(c.adapter("run").items()) if "lora_B" in key])
        for c in (cli, one)
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    assert ours.dtype == torch.float32
    assert not torch.equal(ours, ours.bfloat16().float())
    assert not torch.equal(ours, ours.half().float())


@pytest.mark.parametrize(
    "strategy", ["ddp", "zero2", spare("zero3"), spare("fsdp"), "parameter_server"]
)
def test_fp16_may_skip_a_step_but_not_all(cli, job, strategy):
    arguments = ("fit", "--config", strategy, *job(), "--trainer.precision", "16-mixed")
    once = (*callback("Poison", step=1, steps=1, gradient=True), ONE_EPOCH)
    assert "Step 2 overflowed" in cli(*arguments, *once, "--run", "run", ranks=2).text
    saved = torch.load(cli.folder / "run/checkpoints/last.ckpt", weights_only=True)["optimizer"]
    assert (saved["updates"], saved["loss_scale"]) == (2, 2**15)
    always = (*callback("Poison", step=0, gradient=True), "--trainer.max_epochs", 9)
    always += ("--trainer.check_val_every_n_epoch=9", "--data.micro_batch_size=4")
    assert "12 steps in a row" in cli.fails(*arguments, *always, ranks=2)


@pytest.mark.parametrize("strategy", ["zero3", spare("fsdp")])
def test_ranks_that_do_not_divide_the_adapter(cli, job, alone, strategy):
    cli("fit", "--config", strategy, *job("llama"), *ADAMW, "--run", "run", ranks=3)
    assert_same_run(cli, alone("llama", *ADAMW))


def test_a_deepspeed_file_of_ones_own(cli, job, alone):
    def fit(config):
        (cli.folder / "ds.json").write_text(json.dumps(config))
        return "fit", "--config", "zero2", "--trainer.strategy.config", "ds.json", *job(), *SGD

    typical = json.loads((tiny.ASSETS / "llama-factory/ds_config.json").read_bytes())
    cli(*fit(typical), "--run", "run", ranks=2)
    assert_same_run(cli, alone("13b", *SGD))
    message = cli.refuses(*fit(typical | {"train_batch_size": 64, "bf16": {"enabled": True}}))
    assert "train_batch_size is 64, but data.global_batch_size makes it 8" in message
    assert "bf16.enabled is True, but trainer.precision" in message
    fixed = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    cli(*fit(fixed), "--data.micro_batch_size=auto", "--trainer.max_steps=1")
    assert "stagee" in cli.refuses(*fit({"zero_optimization": {"stagee": 2}}))
    assert "elasticity" in cli.refuses(*fit({"elasticity": {"enabled": True}}))
    # Each of these would scale the gradients by the number of ranks.
    assert "gradient_allreduce_op" in cli.refuses(*fit({"gradient_allreduce_op": "sum"}))
    by_sequence = {"sequence_parallel_size": 2, "data_parallel_size": 1}
    assert "sequence_parallel_size" in cli.refuses(*fit(by_sequence))
    assert "pre-scale gradients" in cli.fails(*fit({"prescale_gradients": True}))


def test_deepspeed_accepts_the_nvme_config(models):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    arguments = ["--config=zero3_nvme", f"--model.name_or_path={models['13b']}"]
    cli = CLI("fit", [*arguments, "--trainer.devices=1"])
    cli.trainer.strategy.check(tiny.empty_model(cli.model), None)
    zero = DeepSpeedZeroConfig(**cli.trainer.strategy.config["zero_optimization"])
    assert (zero.stage, zero.offload_param.device) == (3, "nvme")


@pytest.mark.skipif(
    not os.environ.get("LIT_SFT_TEST_NVME"),
    reason="needs libaio, and compiles for minutes: set LIT_SFT_TEST_NVME=1",
)
def test_weights_on_disk(cli, job):
    # DeepSpeed keeps pieces under a megabyte in memory.
    sizes = {"hidden_size": 768, "intermediate_size": 768, "head_dim": 384}
    model = tiny.other("llama", cli.folder / "wide", **sizes, initializer_range=0.02)
    fit = ("fit", *job(), *SGD, "--model.name_or_path", model)
    cli(*fit, "--run=one")
    cli.shell("lit_sft", *fit, "--config=zero3_nvme", "--trainer.devices=2", "--run=two")
    assert any(cli.folder.glob("offload/**/*.swp"))
    assert tiny.distance(cli.adapter("one"), cli.adapter("two")) < 1e-5
    assert cli.predictions("one/validate") == cli.predictions("two/validate")


@pytest.mark.parametrize("strategy", ["zero3", "fsdp", "tp", spare("pp")])
def test_no_rank_holds_the_unsharded_model(cli, job, strategy):
    model = tiny.other("llama", cli.folder / "deep", num_hidden_layers=8)
    arguments = (
        "--model.name_or_path",
        model,
        "--trainer.precision=bf16-mixed",
        *("--model.lora.targets=qkv", "--model.lora.dropout=0.1"),
        "--config",
        strategy,
    )
    brief = ("--trainer.max_steps=1", "--model.generation.max_new_tokens=2")
    cli("fit", *job(), *arguments, *callback("Census"), *brief, ranks=2)
    unsharded = 2 * sum(t.numel() for t in load_file(f"{model}/model.safetensors").values())
    for rank in (0, 1):
        before, after = cli.json(f"census-{rank}.json")
        assert before == after  # training and generating have left the frozen weights alone
        assert 0.45 * unsharded < before["bytes"] < 0.55 * unsharded
