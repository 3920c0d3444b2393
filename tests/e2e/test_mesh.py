"""Context parallelism, hybrid sharding, their combinations and the parameter server, against one
process."""

import json
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Callback

from lit_sft.memory import traffic
from scripts.benchmark.traffic import SentBytes
from tests import tiny
from tests.cases import spare
from tests.e2e import test_full as full
from tests.e2e.faults import callback
from tests.e2e.test_model_parallel import ALL
from tests.e2e.test_strategies import assert_same_run

SHARD = "--trainer.strategy.shard=2"
# Each layout's arguments and its ranks
LAYOUTS = {
    "cp": (["--config=cp"], 2),
    "hsdp": (["--config=hsdp", SHARD], 4),
    "tp+shard": (["--config=tp", SHARD], 4),
    "pp+shard": (["--config=pp", SHARD], 4),
    "cp+tp": (["--config=cp", "--config=tp"], 4),
    "parameter_server": (["--config=parameter_server"], 3),
    "fsdp+cp": (["--config=fsdp", "--config=cp"], 4),
    "cp+pp": (["--config=cp", "--config=pp"], 4),
    "hsdp+cp": (["--config=cp", "--config=hsdp", "--trainer.strategy.shard=1"], 4),
    "cp+sequence": (["--config=cp", "--config=tp", "--trainer.strategy.sequence=true"], 4),
    "three-shards+tp": (["--config=fsdp", "--config=tp"], 6),
    "shard+tp+pp": (["--config=tp", "--config=pp", SHARD], 8),
    "fsdp+cp+tp+pp": (["--config=fsdp", "--config=cp", "--config=tp", "--config=pp"], 8),
}
# A run takes one step under each of these in turn. So each layout also reads a checkpoint that
# another has written, and writes one that another reads.
RELAYS = [
    ("cp", "hsdp", "tp+shard"),
    ("pp+shard", "parameter_server", "cp+tp"),
]
FULL_SGD = (*full.SGD, "--trainer.max_epochs=1")
FULL_ADAMW = (*full.ADAMW, "--trainer.max_epochs=1")


def run_in_turns(cli, arguments, layouts):
    command = ("fit", *arguments, "--run=run")
    for step, name in enumerate(layouts, 1):
        options, ranks = LAYOUTS[name]
        stop = callback("Stop", step=step) if step < len(layouts) else ()
        said = cli(*command, *options, *stop, ranks=ranks).text
        assert "could not be tried" not in said
        assert "cannot be traced" not in said
        command = full.RESUME


@pytest.mark.parametrize("layouts", [*RELAYS, *(spare((name,)) for name in LAYOUTS)], ids=">".join)
def test_the_same_adapter_with_sgd_and_dropout(cli, job, alone, layouts):
    run_in_turns(cli, (*job(), *ALL), layouts)
    assert_same_run(cli, alone("13b", *ALL))


@pytest.mark.parametrize("layouts", [*RELAYS, *(spare((name,)) for name in LAYOUTS)], ids=">".join)
def test_the_same_weights_with_sgd(cli, job, alone, layouts):
    run_in_turns(cli, (*job(), *FULL_SGD), layouts)
    full.assert_same_model(cli, alone("13b", *FULL_SGD))


@pytest.mark.parametrize(
    "layouts",
    [
        ("parameter_server", "pp+shard", "fsdp+cp"),
        *(spare(layouts) for layouts in RELAYS),
        spare(("tp+shard", "cp+tp", "cp")),
        spare(("hsdp+cp", "cp+pp", "cp+sequence")),
        spare(("shard+tp+pp", "fsdp+cp+tp+pp", "hsdp")),
    ],
    ids=">".join,
)
def test_tied_weights_and_adamws_moments_pass_between_layouts(cli, job, alone, layouts):
    run_in_turns(cli, (*job("tied"), *FULL_ADAMW, "--model.recompute=full"), layouts)
    full.assert_same_model(cli, alone("tied", *FULL_ADAMW))


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("pp+shard", "bf16-mixed"),
        *(spare(name, "bf16-mixed") for name in ("tp+shard", "fsdp+cp", "hsdp")),
        *(spare(name, "16-mixed") for name in ("pp+shard", "tp+shard", "fsdp+cp")),
    ],
)
def test_half_precision_is_close(cli, job, alone, models, name, precision):
    recipe, (options, ranks) = (*full.SGD, "--trainer.max_steps=2"), LAYOUTS[name]
    cli(
        "fit",
        *options,
        *job(),
        *recipe,
        f"--trainer.precision={precision}",
        "--run=run",
        ranks=ranks,
    )
    full.assert_close_in_half_precision(cli, alone("13b", *recipe), models["13b"])


NEW_TOKENS = f"--model.new_tokens={json.dumps(tiny.NEW_TOKENS)}"
RECIPES = {
    "biases": ("qwen3", *FULL_SGD, "--trainer.gradient_clip_val=7", "--model.recompute=selective"),
    "frozen": ("13b", *FULL_SGD, "--model.freeze=embed_tokens,*.up_proj"),
    "mostly-frozen": ("13b", *FULL_SGD, "--model.freeze=*,!layers.0"),
    "beside-lora": ("tied", *ALL, "--model.lora.modules_to_save=norm,layers.1.mlp", NEW_TOKENS),
    "logits": ("13b", *ALL, "--model=tests.extensions.Smoothed"),
    "beams": ("llama", *ALL, "--model.generation.num_beams=2"),
}


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        (recipe, name) if (recipe, name) == ("biases", "tp+shard") else spare(recipe, name)
        for recipe in RECIPES
        for name in ("tp+shard", "pp+shard", "fsdp+cp", "three-shards+tp")
    ],
)
def test_other_models_and_settings(cli, job, alone, recipe, name):
    model, *arguments = RECIPES[recipe]
    run_in_turns(cli, (*job(model), *arguments), [name])
    compare = full.assert_same_model if "--config=full" in arguments else assert_same_run
    compare(cli, alone(model, *arguments))


@pytest.mark.parametrize("name", [spare("cp"), spare("pp+shard"), spare("fsdp+cp")])
@pytest.mark.parametrize("variant", ["--config=qlora", "--model.lora.use_dora=true"])
def test_qlora_and_dora(cli, job, alone, variant, name):
    run_in_turns(cli, (*job(), *ALL, variant), [name])
    assert_same_run(cli, alone("13b", *ALL, variant))


class Audit(Callback):
    """Notes the second step's traffic beside its estimate, and the bytes of the optimizer state."""

    def on_train_batch_start(self, *_):
        self.counter = SentBytes().__enter__()

    def on_train_batch_end(self, *_):
        self.counter.__exit__(None, None, None)

    def on_train_end(self, trainer, module):
        planner, budget = module.memory_plan.planner, module.memory_plan.budget
        expected = traffic.total(
            traffic.transfers(planner.shape, planner.dims, planner.load(budget))
        )
        states = trainer.optimizers[0].state.values()
        moments = sum(t.nbytes for state in states for key, t in state.items() if key != "step")
        figures = self.counter.total, expected, moments / (8 * module.lm.trainable_size)
        Path(f"audit-{trainer.global_rank}.json").write_text(json.dumps(figures))


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("pp+shard", [0.25] * 4),
        ("parameter_server", [1, 0, 0]),
        ("cp+tp", [0.5] * 4),
        spare("hsdp", [0.5] * 4),
        spare("tp+shard", [0.25] * 4),
        spare("fsdp+cp", [0.25] * 4),
    ],
)
def test_what_a_rank_sends_and_its_share_of_the_optimizer_state(cli, job, name, shares):
    options, ranks = LAYOUTS[name]
    rows = [{"instruction": f"{n % 10} {n // 10} rain", "output": "at noon"} for n in range(16)]
    data = f"--data.train={tiny.write(cli.folder / 'even.json', rows)}"
    brief = ("--trainer.max_steps=2", "--trainer.limit_val_batches=0")
    audit = "--trainer.callbacks=tests.e2e.test_mesh.Audit"
    cli("fit", *options, *job(), *full.FULL, data, *brief, audit, ranks=ranks)
    sent, expected, held = zip(*(cli.json(f"audit-{n}.json") for n in range(ranks)), strict=True)
    assert expected[0] == pytest.approx(max(sent), rel=0.1)
    assert held == pytest.approx(shares, abs=0.01)
