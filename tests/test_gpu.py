"""What only a GPU can show. They skip without one: pytest -m gpu"""

import json
import os
from unittest.mock import patch

import pytest
import torch

from lit_sft import Assistant
from lit_sft.__main__ import dispatch
from lit_sft.data.batches.packing import pack
from lit_sft.models.generation import Generation
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import delta_rule, flash
from lit_sft.storage import checkpoint
from lit_sft.storage.adapter import read_adapter
from lit_sft.storage.run.folder import Run
from scripts.benchmark.workloads import random_model
from tests import families, tiny
from tests.e2e.faults import callback
from tests.e2e.test_strategies import SGD
from tests.inference.test_engine import STOP, samples
from tests.models.test_sharing import loss_and_gradients
from tests.ops.test_flash import MIXED, MODELS

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(in_tmp_path, logged):
    """Runs a command in this process, on one GPU. No op may fall back to a slower version."""

    def run(command, *arguments):
        devices = ["--trainer.accelerator=cuda", "--trainer.devices=1"] * (command != "export")
        with patch.dict(os.environ):
            dispatch([command, *map(str, arguments), *devices])
        assert "which is slower" not in logged.text

    return run


@pytest.mark.parametrize("size", ["7b", "13b"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_reference_results_in_half_precision(size, dtype):
    (results, samples), folder = tiny.expected(size), tiny.ASSETS / f"small-{size}"
    start, after = (read_adapter(f"{folder}/adapter-{name}") for name in ("start", "after-5-steps"))
    packed = pack(samples).to("cuda")
    base = tiny.load(folder / "model", dtype=dtype, device="cuda").eval()
    answers, losses = tiny.generate(base, samples, Generation(12), [2])
    assert losses.mean().item() == pytest.approx(results["base_loss"], rel=0.01)
    assert all(answers)
    lm = tiny.load(folder / "model", start=start, dtype=dtype, device="cuda")
    for wanted in results["sgd_losses"]:
        lm.zero_grad()
        loss = lm(packed).mean()
        assert loss.item() == pytest.approx(wanted, rel=0.01)
        loss.backward()
        torch.optim.SGD(lm.trainable.values(), 0.05).step()
    moved = tiny.distance(start.tensors, after.tensors)
    assert tiny.distance(lm.trainable, after.tensors) < 0.1 * moved


@pytest.mark.parametrize(("kind", "changes"), MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_flash_path_is_taken_is_right_and_never_waits(kind, changes, dtype, tmp_path):
    if reason := flash.why_unavailable(torch.device("cuda"), dtype):
        pytest.skip(reason)
    path = tiny.other(kind, tmp_path, **changes, initializer_range=0.05)
    lora, packs = Lora(targets="all"), [tiny.training_pack(MIXED), tiny.training_pack([])]
    exact = tiny.disturb(tiny.load(path, lora, kernels="plain"))
    lm = tiny.disturb(tiny.load(path, lora, dtype=dtype, device="cuda"))
    assert lm.kernels.failures == {}
    assert lm.kernels.versions["attention"] == "flash"
    on_gpu = [one.to("cuda") for one in packs]
    loss_and_gradients(lm, on_gpu)  # compiling may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = loss_and_gradients(lm, on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for ours, wanted in zip(results, loss_and_gradients(exact, packs), strict=True):
        ours, wanted = (torch.cat([x.flatten().cpu() for x in parts]) for parts in (ours, wanted))
        assert (ours - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize(
    "name", ["gemma2", "gemma4", "qwen2_moe", "qwen3_5", "gpt_oss", "deepseek_v3"]
)
def test_other_families_learn_what_they_do_on_a_cpu(name, tmp_path):
    """In fp32, where no rounding sends a token to another expert."""
    path, lora = families.make(name, tmp_path), Lora(targets="all")
    on_cpu, on_gpu = (tiny.disturb(tiny.load(path, lora, device=d)) for d in ("cpu", "cuda"))
    assert on_gpu.kernels.failures == {}
    packed = tiny.training_pack(MIXED)
    results, wanted = (
        loss_and_gradients(on_gpu, [packed.to("cuda")]),
        loss_and_gradients(on_cpu, [packed]),
    )
    torch.testing.assert_close(results, wanted, atol=1e-3, rtol=1e-3, check_device=False)


def test_the_kernels_for_sinks_and_for_recurrent_layers_pass_their_checks(tmp_path):
    widths = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    recurrent = families.make("qwen3_5_text", tmp_path / "recurrent", **widths)
    for path in (families.make("gpt_oss", tmp_path / "sinks"), recurrent):
        lm = tiny.load(path, dtype=torch.bfloat16, device="cuda")
        assert lm.kernels.failures == {}
    assert (lm.kernels.versions["delta_rule"] == "fla") == delta_rule.is_kernel_installed()


@pytest.mark.parametrize("name", ["13b", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_decoding_replays_cuda_graphs(models, name, dtype):
    """Only fp32 is sure to give the CPU's text. The start-up check covers half precision."""
    on_cpu = tiny.disturb(tiny.load(models[name], Lora(targets="all"))).eval()
    lm = tiny.disturb(tiny.load(models[name], Lora(targets="all"), dtype=dtype, device="cuda"))
    answers, _ = tiny.generate(lm.eval(), samples(12), Generation(60), STOP[:3])
    assert lm.kernels.decoding == "graphed"
    if dtype == torch.float32:
        assert answers == tiny.generate(on_cpu, samples(12), Generation(60), STOP[:3])[0]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("13b", []),
        ("7b", ["--trainer.precision=16-mixed"]),
        ("13b", ["--config=qlora"]),
        ("llama", ["--config=full"]),
        ("qwen3", ["--model.recompute=offload", "--model.generation.num_beams=2"]),
        ("qwen2_moe", ["--model.lora.targets=all"]),
        ("gpt_oss", ["--config=qlora", "--model.lora.targets=all"]),
        ("qwen3_5_moe", ["--config=full"]),
    ],
)
def test_a_run_is_trained_tested_exported_and_asked(
    on_gpu, cli, job, models, files, model, options
):
    path = models.get(model) or families.make(model, cli.folder / "model")
    on_gpu("fit", *job(), "--model.name_or_path", path, *options, "--run=run")
    results = cli.json("run/train_results.json")
    assert results["steps"] == 6
    assert results["val/loss"] < results["val_loss_before"]
    on_gpu("test", "--run=run", f"--data.forgetting={files['val']}")
    assert len(cli.lines("run/test")) == 7
    assert 0 < cli.json("run/test/predict_results.json")["predict_forgetting-kl"] < 10
    on_gpu("export", "--run=run", "--out=exported")
    assistant = Assistant("run")
    assert assistant.generate("rain", choices=["yes", "no"], num_beams=1) in ("yes", "no")
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    form = {"json_schema": schema | {"additionalProperties": False}, "max_new_tokens": 150}
    assert list(json.loads(assistant.generate("rain", **form, num_beams=1))) == ["a"]


def assert_learns_as_on_a_cpu(on_gpu, cli, fit):
    cli(*fit, "--run=cpu")
    on_gpu(*fit, "--run=gpu", "--trainer.precision=32-true")
    assert tiny.distance(cli.adapter("cpu"), cli.adapter("gpu")) < 1e-4
    on_gpu(*fit, "--run=half")
    losses = [cli.json(f"{run}/train_results.json")["train_loss"] for run in ("cpu", "half")]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize(("recipe", "kind"), [("dpo", "pairs"), ("kto", "ratings")])
def test_preferences_learn_what_they_do_on_a_cpu(on_gpu, cli, job, preferences, recipe, kind):
    data = [f"--data.{split}={path}" for split, path in preferences[kind].items()]
    fit = ("fit", "--config", recipe, *job(), *data, *SGD)
    assert_learns_as_on_a_cpu(on_gpu, cli, fit)


def test_distillation_learns_what_it_does_on_a_cpu(on_gpu, cli, job, models):
    teacher = f"--model.objective.teacher={models['teacher']}"
    fit = ("fit", "--config=distill", teacher, "--model.objective.beta=0.5", *job("brief"), *SGD)
    assert_learns_as_on_a_cpu(on_gpu, cli, fit)


@pytest.mark.parametrize("options", [[], ["--config=full", "--trainer.precision=16-mixed"]])
def test_a_student_learns_from_its_own_answers_and_a_quantised_teacher(
    on_gpu, cli, job, models, options
):
    teacher = (f"--model.objective.teacher={models['teacher']}", "--model.objective.on_policy=1")
    quantised = "--model.objective.teacher_quantization=nf4"
    on_gpu("fit", "--config=distill", *teacher, quantised, *job("brief"), *options, "--run=run")
    results = cli.json("run/train_results.json")
    assert results["val/divergence"] < results["val_divergence_before"]


@pytest.mark.parametrize("options", [[], ["--config=full", "--model.learning_rate=0.003"]])
def test_grpo_raises_a_reward(on_gpu, cli, job, options):
    """A GPU draws other random numbers than a CPU, so the two runs cannot be compared."""
    reward = ("--model.objective.reward=tests.extensions.letters", "--model.learning_rate=0.01")
    longer = ("--model.generation.max_new_tokens=24", "--trainer.max_epochs=8")
    sizes = ("--data.micro_batch_size=auto", "--run=run")
    on_gpu("fit", "--config=grpo", *job("brief"), *reward, *longer, *sizes, *options)
    rewards = checkpoint.read("run/checkpoints/last.ckpt")["callbacks"]["progress"]["rewards"]
    assert sum(rewards[-6:]) > 1.2 * sum(rewards[:6])


def test_a_deterministic_run_repeats_bit_for_bit_across_a_resume(on_gpu, cli, job):
    fit = ("fit", *job(), "--trainer.deterministic=true", "--model.lora.targets=all")
    try:
        on_gpu(*fit, "--run=whole")
        on_gpu(*fit, "--run=parts", *callback("Stop", step=2))
        assert cli.json("parts/train_results.json")["steps"] == 2
        on_gpu("fit", "--run=parts", "--ckpt_path=last", "--trainer.callbacks=[]")
    finally:
        torch.use_deterministic_algorithms(False)
    assert tiny.distance(cli.adapter("whole"), cli.adapter("parts")) == 0


def test_doctor_finds_no_problem(cli):
    """It runs each strategy on all GPUs in half precision, and so on the flash path."""
    result = cli.finish(cli.start("lit_sft", "doctor"), limit=580)
    assert result.codes == [0], result.text


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "zero3_offload", "fsdp", "tp", "pp"])
@pytest.mark.parametrize("finetuning", ["lora", "full"])
def test_a_strategy_on_the_gpus_that_there_are(cli, job, strategy, finetuning):
    fit = ("fit", *job(), *SGD, f"--model.finetuning={finetuning}")
    ranks = min(2, torch.cuda.device_count())
    if ranks == 1 and strategy in ("tp", "pp"):
        pytest.skip("needs two GPUs")
    cli(*fit, "--run=cpu")
    on_gpu = ("--trainer.accelerator=cuda", "--trainer.precision=32-true", "--config", strategy)
    cli.shell("lit_sft", *fit, *on_gpu, "--trainer.devices", ranks, "--run=gpu")
    assert (
        tiny.distance(*(Run(cli.folder / run).read_weights_dir().tensors for run in ("cpu", "gpu")))
        < 1e-4
    )


@pytest.mark.parametrize(("recipe", "gigabytes"), [("qlora", 24), ("baichuan2_13b", 40)])
def test_the_13b_shape_trains_within_memory(cli, models, recipe, gigabytes):
    if torch.cuda.get_device_properties(0).total_memory < gigabytes * 1e9:
        pytest.skip(f"needs a GPU of {gigabytes} GB")
    model = random_model("13b", cli.folder / "model", f"{models['13b']}/tokenizer.model")
    longest = [{"instruction": "title", "input": "rain in town " * 999, "output": "rain"}] * 24
    cli.shell(
        *("lit_sft", "fit", "--config", recipe, "--model.name_or_path", model, "--run=run"),
        *("--data.train", tiny.write(cli.folder / "long.json", longest), "--data.val_size=0"),
        *("--data.global_batch_size=8", "--trainer.max_steps=3", "--trainer.devices=1"),
        *("--model.recompute=full", "--data.max_length=1024"),
    )
    results = cli.json("run/train_results.json")
    assert results["steps"] == 3
    assert results["memory_gb"] < 0.9 * gigabytes


def test_a_run_recovers_when_the_gpu_really_runs_out(cli, models):
    """A callback takes the memory that the budget has counted on."""
    model = random_model("300m", cli.folder / "model", f"{models['13b']}/tokenizer.model")
    rows = [
        {"instruction": str(n), "input": "rain in town " * 60, "output": "rain"} for n in range(96)
    ]
    said = cli.shell(
        *("lit_sft", "fit", "--model.name_or_path", model, "--run=run", "--trainer.devices=1"),
        *("--data.train", tiny.write(cli.folder / "rows.json", rows), "--data.val_size=0"),
        *("--data.global_batch_size=48", "--trainer.max_steps=2", *callback("Crowd")),
    ).text
    assert "Memory ran out, so the step was repeated" in said
    assert cli.json("run/train_results.json")["steps"] == 2
