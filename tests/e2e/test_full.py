"""Full runs under every strategy, against one process."""

import json
from functools import partial

import pytest
import torch

from lit_sft.lazy import LazyTensors
from lit_sft.storage.checkpoint import Checkpoint
from tests import tiny
from tests.cases import spare
from tests.e2e.faults import callback, kill_while_saving
from tests.e2e.test_strategies import STRATEGIES, assert_same_run, assert_same_scores
from tests.plain_loop import pretrained, weights
from tests.python_job import PythonJob

FULL = ("--config=full", "--model.learning_rate=0.0002", "--model.generation.max_new_tokens=2")
SGD = (
    *FULL,
    "--model.optimizer=sgd",
    "--model.learning_rate=0.05",
    "--trainer.gradient_clip_val=0",
)
ADAMW = (
    *(*FULL, "--trainer.gradient_clip_val=0.1", "--model.weight_decay=0.1"),
    "--data.micro_batch_size=auto",
)
TP, PP = "--config=tp", "--config=pp"
# ZeRO-3 steps a large model in several pieces.
SUB_GROUPS = '--trainer.strategy.config={"zero_optimization": {"sub_group_size": 3000}}'
RESUME = ("fit", "--run=run", "--ckpt_path=last", "--trainer.callbacks=null")


def assert_same_model(cli, one):
    ours, theirs = (weights(c.folder / "run/model") for c in (cli, one))
    assert tiny.distance(ours, theirs) < 1e-5
    assert_same_scores(cli, one, "validate")


@pytest.mark.parametrize(("model", "recipe"), [("13b", SGD), ("tied", ADAMW)], ids=["sgd", "adamw"])
@pytest.mark.parametrize(
    "strategy", [*(spare(each) if "offload" in each else each for each in STRATEGIES), "tp", "pp"]
)
def test_the_same_weights_and_scores(cli, job, alone, models, strategy, model, recipe):
    recipe = (*recipe, "--trainer.max_epochs=1")
    one = alone(model, *recipe)
    base = dict(pretrained(models[model]).named_parameters())
    for name, tensor in weights(one.folder / "run/model").items():
        assert (tensor - base[name]).abs().max() > 1e-4, name
    cli("fit", "--config", strategy, *job(model), *recipe, "--run=run", ranks=2)
    assert_same_model(cli, one)
    if model == "13b" and strategy in ("zero3", "fsdp", "tp", "pp"):
        cli("test", "--run=run", "--data.micro_batch_size=1", ranks=2)
        assert_same_scores(cli, one, "test")


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        spare((TP, PP, "--model.recompute=full"), 4),
        ((TP, "--trainer.strategy.sequence=true", "--model.recompute=selective"), 4),
        spare((PP,), 4),
        ((PP, "--trainer.strategy.pipeline=3"), 3),
        (("--config=fsdp", "--model.recompute=full"), 3),
        (("--config=zero3", "--model.recompute=full"), 3),
    ],
    ids=["tp-pp", "sequence-data", "pp-data", "three-stages", "fsdp", "zero3"],
)
def test_ties_biases_and_norms_of_heads_on_more_ranks(cli, job, alone, layout, ranks):
    # So large a norm is clipped in some steps only. SGD shows any gradient of the wrong scale.
    recipe = (*SGD, "--trainer.gradient_clip_val=7", "--trainer.max_epochs=1")
    cli("fit", *layout, *job("qwen3"), *recipe, "--run=run", ranks=ranks)
    assert_same_model(cli, alone("qwen3", *recipe))


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp", "pp"])
def test_frozen_parts_stay_as_they_were(cli, job, alone, models, strategy):
    # The second of two stages has nothing to train.
    recipe = (
        *SGD,
        "--model.freeze=layers.1,model.norm,lm_head,*.up_proj",
        "--trainer.max_epochs=1",
    )
    cli("fit", "--config", strategy, *job(), *recipe, "--run=run", ranks=2)
    assert_same_model(cli, alone("13b", *recipe))
    base, ours = pretrained(models["13b"]).state_dict(), weights(cli.folder / "run/model")
    changed = {name for name in base if not torch.equal(base[name], ours[name])}
    assert changed == {n for n in base if "embed" in n or (".0." in n and "up_proj" not in n)}


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [
        *((name, "bf16-mixed") for name in ("ddp", "zero1", "zero2", "zero3", "fsdp", "tp")),
        spare("pp", "bf16-mixed"),
        *((name, "16-mixed") for name in ("zero2", "fsdp", "pp")),
    ],
)
def test_half_precision_keeps_fp32_masters(cli, job, alone, models, strategy, precision):
    recipe = (*SGD, "--trainer.max_steps=2")  # in fp16, the third would overflow and be skipped
    arguments = ("--config", strategy, *job(), *recipe, "--trainer.precision", precision)
    cli("fit", *arguments, "--run=run", ranks=2)
    assert_close_in_half_precision(cli, alone("13b", *recipe), models["13b"])


def assert_close_in_half_precision(cli, one, model):
    base = pretrained(model).state_dict()
    ours, theirs = (weights(c.folder / "run/model") for c in (cli, one))
    error, change = (
        torch.cat([(theirs[name] - other[name]).flatten() for name in base]).norm()
        for other in (ours, base)
    )
    assert error < 0.03 * change
    for tensor in ours.values():
        assert not torch.equal(tensor, tensor.bfloat16().float())
        assert not torch.equal(tensor, tensor.half().float())


@pytest.mark.parametrize("strategy", ["fsdp", "pp"])
def test_all_ranks_skip_a_step_in_which_one_overflows(cli, job, strategy):
    fit = ("fit", "--config", strategy, *job(), *FULL, "--trainer.precision=16-mixed", "--run=run")
    said = cli(*fit, "--trainer.max_steps=2", *callback("OneOverflow", step=0), ranks=2).text
    assert "Step 1 overflowed" in said
    assert cli.json("scale-0.json") == cli.json("scale-1.json") == [1, 2**15]


def test_a_kill_during_a_save_and_then_two_other_strategies(cli, job, alone):
    fit = ("fit", *job("tied"), *ADAMW, "--run=run", "--checkpoint.every_n_train_steps=1")
    kill = partial(kill_while_saving, "step-00000003.ckpt")
    assert cli.launch(*fit, "--config=zero3", before=kill, ranks=2).codes[0] == -9
    checkpoints = cli.folder / "run/checkpoints"
    half_written = (checkpoints / ".step-00000003.ckpt.tmp").stat().st_size
    assert 0 < half_written < (checkpoints / "last.ckpt").stat().st_size
    said = cli(*RESUME, "--config=fsdp", *callback("Stop", step=4), ranks=3).text
    assert "Resuming at step 2" in said
    assert "Resuming at step 4" in cli(*RESUME, TP, ranks=2).text
    assert_same_model(cli, alone("tied", *ADAMW))
    assert not list(checkpoints.glob(".*"))


def fit_test_and_fit(job, strategy):
    options = {"optimizer": "sgd", "learning_rate": 0.05, "lr_schedule": "constant"}
    module, data = job.module(finetuning="full", **options), job.data()
    trainer = job.ours(strategy=strategy, max_epochs=1, gradient_clip_val=0, run="run")
    trainer.fit(module, data)
    trainer.save_checkpoint("between.ckpt")
    scores = trainer.test(module, data)[0]
    assert isinstance(module.tuned_weights.tensors, LazyTensors)  # no process has held them all
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, data)
    assert trainer.test(module, data, ckpt_path="between.ckpt")[0] == pytest.approx(scores)


@pytest.mark.parametrize("strategy", ["deepspeed_stage_3", "fsdp"])
def test_fit_test_and_fit_again_from_python(cli, alone, models, files, strategy):
    cli.call(fit_test_and_fit, PythonJob(models["13b"], files), strategy, ranks=2)
    unbroken = alone("13b", *SGD, "--model.lr_schedule=constant")
    assert tiny.distance(*(weights(c.folder / "run/model") for c in (cli, unbroken))) < 1e-5


def test_from_one_strategy_to_the_next(cli, job, alone):
    command = ("fit", *job("tied"), *ADAMW, "--run=run")
    legs = [("tp", 4), ("pp", 2), ("zero1", 3), ("zero3", 3), ("zero2", 2), ("ddp", 1)]
    for step, (strategy, ranks) in enumerate(legs, 1):
        options = [SUB_GROUPS] if strategy == "zero3" else []
        cli(*command, "--config", strategy, *options, *callback("Stop", step=step), ranks=ranks)
        assert Checkpoint.load(cli.folder / "run/checkpoints/last.ckpt").step == step
        command = RESUME
    assert_same_model(cli, alone("tied", *ADAMW))


@pytest.mark.parametrize("strategy", ["zero3", "fsdp", spare("tp"), spare("pp")])
def test_no_rank_holds_the_unsharded_state_not_even_while_it_saves(cli, job, strategy):
    model = tiny.other("llama", cli.folder / "deep", num_hidden_layers=8)
    fit = ("fit", *job(), *FULL, "--model.name_or_path", model, "--trainer.max_steps=1")
    cli(*fit, "--config", strategy, *callback("Gathered"), ranks=2)
    sizes = [tensor.nbytes for tensor in weights(cli.folder / "deep").values()]
    for rank in (0, 1):
        seen = cli.json(f"gathered-{rank}.json")
        assert 0.45 < seen["moments"] / (2 * sum(sizes)) < 0.55
        assert seen["most_at_once"] == max(sizes)


@pytest.mark.parametrize(
    ("strategy", "model", "modules"),
    [
        *((name, "13b", "embed_tokens,layers.1.mlp") for name in ("zero3", "fsdp", "tp")),
        *((name, "tied", "norm") for name in ("tp", "pp")),
    ],
)
def test_modules_to_save_and_new_tokens_beside_lora(
    cli, job, alone, new_records, strategy, model, modules
):
    recipe = (
        *(*SGD, "--model.finetuning=lora", f"--model.lora.modules_to_save={modules}"),
        *(f"--model.new_tokens={json.dumps(tiny.NEW_TOKENS)}", f"--data.train={new_records}"),
        *("--trainer.gradient_clip_val=3", "--trainer.max_steps=2"),
    )
    cli("fit", "--config", strategy, *job(model), *recipe, "--run=run", ranks=2)
    assert_same_run(cli, alone(model, *recipe))


@pytest.fixture(scope="session")
def new_records(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("new") / "train.json", tiny.with_new_tokens(19))


@pytest.mark.parametrize("strategy", ["zero3", "pp"])
def test_raw_text_beside_records_with_answers(cli, job, alone, mixed_records, strategy):
    recipe = (*SGD, f"--data.train={mixed_records}", f"--data.val={mixed_records}")
    recipe += ("--data.max_length=48", "--trainer.max_steps=2")
    cli("fit", "--config", strategy, *job("tied"), *recipe, "--run=run", ranks=2)
    one = alone("tied", *recipe)
    assert_same_model(cli, one)
    ours, theirs = (c.json("run/train_results.json")["val/perplexity"] for c in (cli, one))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.fixture(scope="session")
def mixed_records(tmp_path_factory):
    texts = [{"text": row["input"] * 3} for row in tiny.records(9)]
    return tiny.write(tmp_path_factory.mktemp("mixed") / "all.json", texts + tiny.records(1))
