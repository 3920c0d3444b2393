"""Windows, experts, multimodal models and recurrent layers under each kind of strategy."""

from functools import cache

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import families, quantized, tiny
from tests.cases import RUNS_ALL, spare
from tests.e2e.faults import callback
from tests.e2e.test_resume import RESUME
from tests.e2e.test_strategies import SGD, assert_same_run
from tests.launching import Launcher
from tests.plain_loop import weights

SHARDED = ("ddp", "zero2", "zero3", "fsdp")
UNSEEN_END = "-unseen-end"  # after a name: a base model, whose end token's rows train too
FOUR_BIT = "llama-four-bit"  # a checkpoint that bitsandbytes has quantised
CASES = [
    *(("qwen2_moe", strategy) for strategy in ("zero3", "pp")),
    ("gemma3", "tp"),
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
        if name == FOUR_BIT:
            model = quantized.bitsandbytes(one.folder / "model")
        else:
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
    ("name", "strategy", "ranks"),
    [
        ("qwen2_moe", "fsdp", 3),
        ("qwen2_moe", "zero3", 2),
        spare("qwen2_moe", "zero3", 3),
        *(spare("qwen2_moe", strategy, 2) for strategy in ("fsdp", "zero2", "zero3_offload", "pp")),
        *(spare(name, "zero3", 3) for name in ("gpt_oss", "qwen3_5_moe", FOUR_BIT)),
        *(spare(name, "fsdp", 2) for name in ("gpt_oss", "qwen3_5_moe", FOUR_BIT)),
    ],
)
def test_sharded_qlora_is_resumed_on_one_process(cli, by_one_process, name, strategy, ranks):
    recipe = ("--config=qlora", *SGD, "--model.lora.dropout=0.1", "--model.lora.targets=all")
    arguments, one = by_one_process(name, *recipe)
    stop = callback("Stop", step=2)
    cli(*arguments, "--config", strategy, "--model.recompute=selective", *stop, ranks=ranks)
    cli(*RESUME, "--config=ddp", "--trainer.devices=1")
    assert_same_run(cli, one)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--config=tp"], "cannot split recurrent layers"),
        (["--config=pp", "--model.generation.num_beams=2"], "Beam search does not work"),
    ],
)
def test_what_recurrent_layers_refuse(cli, job, options, said):
    model = families.make("qwen3_5_text", cli.folder / "model")
    assert said in cli.refuses(
        "fit", *job(), "--model.name_or_path", model, *options, "--trainer.devices=2"
    )


def curve(cli, tag):
    events = EventAccumulator(str(cli.folder / "run/tensorboard")).Reload()
    return [event.value for event in events.Scalars(tag)]


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *(("mixtral", strategy) for strategy in ("zero3", "fsdp", "pp", "cp")),
        *(spare(name, "cp") for name in ("gpt_oss", "deepseek_v3", "granitemoe")),
        spare("gemma4", "fsdp"),
        *(spare("mixtral", strategy) for strategy in ("ddp", "zero2")),
        *(spare(name, each) for name in ("gpt_oss", "qwen3_5_moe") for each in ("zero3", "pp")),
        *(spare("deepseek_v3", strategy) for strategy in ("zero3", "fsdp")),
    ],
)
def test_the_same_weights_in_a_full_run(cli, by_one_process, name, strategy):
    """The balancing loss is strong enough to show in the routers."""
    recipe = (*SGD[:-1], "--model.finetuning=full", "--model.load_balancing=0.5")
    arguments, one = by_one_process(name, *recipe)
    cli(*arguments, "--config", strategy, ranks=2)
    if name != "gemma4":
        for tag in ("train/balancing_loss", "train/expert_evenness"):
            assert curve(cli, tag) == pytest.approx(curve(one, tag), abs=1e-5)
    assert tiny.distance(*(weights(each.folder / "run/model") for each in (cli, one))) < 1e-5
    families.pretrained(cli.folder / "run/model")
