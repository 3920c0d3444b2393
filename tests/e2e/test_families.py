"""Windows, experts, multimodal models and recurrent layers under each kind of strategy."""

from functools import cache

import pytest

from tests import families, tiny
from tests.cases import RUNS_ALL
from tests.e2e.test_strategies import SGD, assert_same_run
from tests.launching import Launcher
from tests.plain_loop import weights

SHARDED = ("ddp", "zero2", "zero3", "fsdp")
UNSEEN_END = "-unseen-end"  # after a name: a base model, whose end token's rows train too
CASES = [
    *(("qwen2_moe", strategy) for strategy in (*SHARDED, "pp")),
    *(("gemma3", strategy) for strategy in ("ddp", "tp")),
    ("gemma4", "fsdp"),
    ("qwen3_5", "zero3"),
    ("opt", "fsdp"),
    (f"llama{UNSEEN_END}", "zero3"),
]
if RUNS_ALL:  # what the table in docs/models.md rests on
    CASES = [
        (name, strategy)
        for name in (*families.PACKED, *families.UNPACKED)
        for strategy in (*SHARDED, *families.model_parallel(name))
    ]
    CASES += [(f"llama{UNSEEN_END}", strategy) for strategy in (*SHARDED, "tp", "pp")]


@pytest.fixture(scope="session")
def by_one_process(job, tmp_path_factory):
    """The arguments of a job of three steps, and what one process makes of it."""

    @cache
    def run(name, *recipe):
        one = Launcher(tmp_path_factory.mktemp(name))
        model = families.make(name.removesuffix(UNSEEN_END), one.folder / "model")
        if name.endswith(UNSEEN_END):
            tiny.make_unseen(model, [1])
        arguments = ("fit", *job(), *recipe, "--model.name_or_path", model, "--run=run")
        one(*arguments, "--data.micro_batch_size=3")
        return arguments, one

    return run


@pytest.mark.parametrize(("name", "strategy"), CASES)
def test_the_same_adapter_and_scores(cli, by_one_process, name, strategy):
    """With dropout and recomputation. One expert of each MoE never gets a token."""
    targets = "in_proj,dt_proj" if name == "mamba" else "all"
    recipe = (*SGD, "--model.lora.dropout=0.1", "--model.weight_decay=0.1")
    arguments, one = by_one_process(name, *recipe, f"--model.lora.targets={targets}")
    cli(*arguments, "--config", strategy, "--model.recompute=full", ranks=2)
    assert_same_run(cli, one)
    has_rows = any("trainable_tokens" in tensor for tensor in cli.adapter("run"))
    assert has_rows == name.endswith(UNSEEN_END)


@pytest.mark.parametrize(
    ("name", "strategy"), [("mixtral", "zero3"), ("mixtral", "fsdp"), ("gemma4", "fsdp")]
)
def test_the_same_weights_in_a_full_run(cli, by_one_process, name, strategy):
    arguments, one = by_one_process(name, *SGD[:-1], "--model.finetuning=full")
    cli(*arguments, "--config", strategy, ranks=2)
    assert tiny.distance(*(weights(each.folder / "run/model") for each in (cli, one))) < 1e-5
    families.pretrained(cli.folder / "run/model")
