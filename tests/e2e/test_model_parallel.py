"""Tensor and pipeline parallelism against one process."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.cases import spare
from tests.e2e.test_strategies import ADAMW, SGD, TWO_EPOCHS, assert_same_run, assert_same_scores

TP, PP = ("--config", "tp"), ("--config", "pp")
SEQUENCE = (*TP, "--trainer.strategy.sequence", "true")
ALL = (*SGD, "--model.lora.targets=all", "--model.lora.dropout=0.1")


@pytest.mark.parametrize(("model", "ranks"), [spare("13b", 2), spare("13b", 4), ("7b", 2)])
@pytest.mark.parametrize("layout", [TP, PP], ids=["tp", "pp"])
def test_the_same_adapter_and_scores(cli, job, alone, layout, ranks, model):
    recipe = (*ALL, TWO_EPOCHS) if model == "13b" else ALL
    cli("fit", *layout, *job(model), *recipe, "--run", "run", ranks=ranks)
    assert_same_run(cli, alone(model, *recipe))
    if ranks == 2:
        cli("test", "--run", "run", "--data.micro_batch_size", 1, ranks=ranks)
        assert_same_scores(cli, alone(model, *recipe), "test")


@pytest.mark.parametrize(
    ("layout", "ranks", "model"),
    [
        ((*SEQUENCE, "--trainer.strategy.tensor=3", "--model.recompute=selective"), 3, "13b"),
        ((*PP, "--trainer.strategy.pipeline=3", "--model.recompute=full"), 3, "llama"),
        spare((*SEQUENCE, *PP, "--model.recompute=full"), 8, "llama"),
    ],
    ids=["sequence", "three-stages", "all-three"],
)
def test_with_adamw_clipping_and_recomputation(cli, job, alone, layout, ranks, model):
    cli("fit", *layout, *job(model), *ADAMW, "--run", "run", ranks=ranks)
    assert_same_run(cli, alone(model, *ADAMW))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {"tie_word_embeddings": True, "intermediate_size": 63}),
        ("qwen3", {"attention_bias": True}),
        spare("mistral", {"sliding_window": 9}),
        spare("smollm3", {"no_rope_layer_interval": 2}),
    ],
)
def test_the_llama_family_with_biases_ties_and_beams(cli, job, kind, changes):
    model = tiny.other(kind, cli.folder / kind, **changes)
    file, generator = f"{model}/model.safetensors", torch.Generator().manual_seed(0)
    weights = load_file(file)
    for name in filter(lambda name: name.endswith(".bias"), weights):
        weights[name] = 0.1 * torch.randn(weights[name].shape, generator=generator)
    save_file({name: tensor.clone() for name, tensor in weights.items()}, file)
    fit = ("fit", *job(), *ALL, "--model.name_or_path", model)
    cli(*fit, "--model.generation.num_beams=2", "--run", "one")
    cli(*fit, "--model.generation.num_beams=2", *TP, *PP, "--run", "four", ranks=4)
    assert tiny.distance(cli.adapter("one"), cli.adapter("four")) < 1e-5
    assert cli.predictions("one/validate") == cli.predictions("four/validate")
    losses = (cli.json(f"{run}/train_results.json")["train_loss"] for run in ("one", "four"))
    assert next(losses) == pytest.approx(next(losses), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*TP, "--trainer.strategy.tensor=4", "--trainer.devices=4"), "one of 1, 2, 3, 6"),
        ((*PP, "--trainer.strategy.pipeline=3", "--trainer.devices=3"), "2 or less"),
        ((*TP, *PP, "--trainer.devices=6"), "--trainer.devices to 4, 8, 12"),
        ((*TP, "--trainer.devices=2", "--model.lora.use_dora=true"), "DoRA"),
        ((*PP, "--trainer.strategy.sequence=true"), "needs --config tp"),
    ],
)
def test_what_cannot_be_split_is_refused_at_the_start(cli, job, arguments, words):
    assert words in cli.refuses("fit", *job(), *arguments)
    assert not (cli.folder / "logs").exists()
