"""What a user runs first, and what it leaves behind."""

import json
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft.metrics.text import ReferenceScores, WordRouge
from lit_sft.storage.adapter import read_adapter
from lit_sft.storage.run.folder import Run
from tests import tiny
from tests.e2e.faults import callback
from tests.launching import fork_the_worker


def test_zero2_then_a_bare_test(cli, job):
    fit = ("python", "-m", "lit_sft", "fit", "--config", "configs/zero2.yaml")
    said = cli.shell(
        *fit, *job(), "--trainer.devices", 2, env={"TORCH_EXTENSIONS_DIR": "built"}
    ).text
    assert not (cli.folder / "built").exists()  # DeepSpeed has compiled nothing
    assert "ZeRO-2 on 2 × cpu" in said
    assert len(said.splitlines()) < 48, said
    run = cli.folder / "logs/13b/version_0"
    for name in (
        "config.yaml",
        "training_loss.png",
        "checkpoints/last.ckpt",
        "checkpoints/best.ckpt",
    ):
        assert (run / name).stat().st_size
    assert cli.json(run / "train_results.json")["steps"] == 6

    tested = cli("test", before=fork_the_worker)  # which starts its second process itself
    assert "logs/13b/version_0" in tested.text
    results = cli.json(run / "test/predict_results.json")
    speeds = ("runtime", "samples_per_second", "steps_per_second")
    assert all(results[f"predict_{name}"] > 0 for name in ("loss", *speeds))
    assert results["generation"]["max_new_tokens"] == 5
    scored = json.loads(cli("score", run / "test/generated_predictions.jsonl").out)
    names = [f"predict_{name}" for name in (*ReferenceScores.names, *WordRouge.names)]
    assert scored == {name: results[name] for name in names}

    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload()
    curves = ("loss", "learning_rate", "grad_norm", "tokens_per_second", "memory_gb")
    curves += ("computed_tokens_per_second",)
    assert {f"train/{name}" for name in curves} < set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("train/loss")] == [5, 6]
    assert [event.step for event in events.Scalars("val/rouge-l")] == [3, 6]
    assert "val/predictions/text_summary" in events.Tags()["tensors"]


@pytest.mark.parametrize("size", ["7b", "13b"])
def test_the_reference_loss_and_text(cli, size, reference, end_to_end, real_tokenizer_models):
    cli(
        *("test", "--base", "--run", "run", "--model.name_or_path", real_tokenizer_models[size]),
        *("--data.test", reference / "csl/test.json", "--data.max_samples", 16),
        *("--model.generation.max_new_tokens", 6, "--trainer.precision", "32-true"),
    )
    loss = cli.json("run/test-base/predict_results.json")["predict_loss"]
    assert loss == pytest.approx(end_to_end[size]["loss"], abs=1e-4)
    texts = [line["predict"] for line in cli.predictions("run/test-base")]
    assert texts == end_to_end[size]["greedy_6"]


@pytest.mark.parametrize("size", ["7b", "13b"])
def test_a_step_of_fit_is_the_step_that_torch_would_take(cli, job, models, size):
    start = tiny.ASSETS / f"small-{size}/adapter-start"
    cli(
        *("fit", *job(size), "--run", "run", "--model.adapter", start, "--model.lora.dropout", 0),
        *("--model.lr_schedule", "linear", "--model.warmup_steps", 1, "--model.weight_decay", 0.1),
        *("--data.global_batch_size", 19, "--trainer.max_epochs", 3),
        *("--trainer.gradient_clip_val", 0.1, "--model.optimizer=sgd", "--model.learning_rate=1"),
    )
    lm = tiny.load(models[size], start=read_adapter(str(start)))
    chat_format = tiny.chat_format(models[size])
    everything = tiny.training_pack([tiny.encode(chat_format, row) for row in tiny.records(19)])
    for rate in (0, 1, 0.5):
        lm.zero_grad()
        lm(everything).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(lm.trainable.values(), 0.1) > 0.1
        torch.optim.SGD(lm.trainable.values(), rate, weight_decay=0.1).step()
    assert tiny.distance(lm.trainable, cli.adapter("run")) < 1e-5


def test_the_choice_of_weights(cli, job, models, files):
    cli("fit", *job(), "--checkpoint.monitor", "val/loss", "--checkpoint.mode", "max")
    run = cli.folder / "logs/13b/version_0"

    def loss(folder, *arguments):
        cli(*arguments)
        return cli.json(f"{folder}/predict_results.json")["predict_loss"]

    last = loss(run / "validate", "validate")
    assert last == pytest.approx(cli.json(run / "train_results.json")["val/loss"])
    assert last < loss(run / "validate", "validate", "--ckpt_path", "best")
    assert last < loss(run / "validate-base", "validate", "--base")
    alone = ("--run", "other", "--model.adapter", run / "adapter", "--data.test", files["val"])
    named = ("--model.name_or_path", models["13b"])
    assert loss("other/test", "test", *alone, *named, "--model.generation.max_new_tokens=1") == last

    rows = [{"id": 7, "instruction": "rain"}, {"id": 8, "instruction": "town"}]
    cli("predict", "--data.predict", tiny.write(cli.folder / "new.json", rows))
    lines = cli.predictions(run / "predict")
    assert [(line["id"], line["label"]) for line in lines] == [(7, ""), (8, "")]
    assert "already holds results" in cli.refuses("fit", *job(), "--run", run)


def test_a_loss_that_is_not_finite_stops_the_run(cli, job):
    saving = ("--run", "run", "--checkpoint.every_n_train_steps", 1)
    assert "at step 3" in cli.fails("fit", *job(), *saving, *callback("Poison", step=2))
    assert torch.load(cli.folder / "run/checkpoints/last.ckpt", weights_only=True)["step"] == 2
    assert all(tensor.isfinite().all() for tensor in cli.adapter("run").values())


def test_auto_comes_to_the_same_on_one_process_and_on_two(cli, models, files):
    job = ("fit", "--model.name_or_path", models["llama"], "--data.train", files["train"])
    short = ("--data.max_samples=4", "--trainer.accelerator=cpu")
    one, two = (cli(*job, *short, f"--run={ranks}", ranks=ranks).text for ranks in (1, 2))
    lines = re.findall(r"(?m)^(?:model|data|trainer)\.[\w.]+ is .*", one)
    assert len(lines) == 6
    assert all(two.count(line) == 1 for line in lines)
    configs = [Run(cli.folder / run).config() for run in "12"]
    assert configs[0] == configs[1]
