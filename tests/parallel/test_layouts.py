"""From a strategy's options to a mesh, and what is refused."""

from collections import defaultdict

import pytest
import torch

from lit_sft import UserError
from lit_sft.cli.parser import CLI
from lit_sft.models.nn.split_tokens import exchanged_heads
from lit_sft.parallel import FSDP, ModelParallel
from tests import families


def shape(dims):
    return {axis: size for axis, size in dims.axes.items() if size > 1}


@pytest.mark.parametrize(
    ("configs", "wanted", "shards"),
    [
        ("fsdp", {"shard": 16}, 16),
        ("hsdp", {"replicate": 2, "shard": 8}, 8),
        ("cp", {"replicate": 8, "context": 2}, 1),
        ("hsdp cp tp", {"replicate": 2, "shard": 2, "context": 2, "tensor": 2}, 4),
        ("tp cp hsdp", {"replicate": 2, "shard": 2, "context": 2, "tensor": 2}, 4),
        ("fsdp pp", {"pipeline": 2, "shard": 8}, 8),
        ("pp fsdp", {"pipeline": 2, "shard": 8}, 8),
    ],
)
def test_configs_combine_in_any_order(models, configs, wanted, shards):
    arguments = [f"--config={name}" for name in configs.split()]
    cli = CLI("plan", [*arguments, f"--model.name_or_path={models['13b']}"])
    dims = cli.config_init.trainer.strategy.dims_on(16, per_node=8)
    assert (shape(dims), dims.shards) == (wanted, shards)


def test_sharding_within_a_node_takes_what_the_other_axes_leave():
    assert shape(FSDP(shard="node").dims_on(12, 6)) == {"replicate": 2, "shard": 6}
    assert FSDP(shard="node", tensor=8).dims_on(16, 8).stage == 0
    assert FSDP(shard="node", context=8).dims_on(16, 8).shards == 8
    assert FSDP(shard="node", context=16).dims_on(32, 8).shards == 16


def test_each_rank_gets_the_data_of_its_place_in_the_mesh():
    dims = ModelParallel(tensor=2, pipeline=2, context=3, shard=2).dims_on(48, 8)
    places = defaultdict(set)
    for rank in range(dims.devices):
        index = torch.unravel_index(torch.tensor(rank), tuple(dims.axes.values()))
        _, replica, shard, context, _ = map(int, index)
        training = dims.train_shard(rank)
        assert (training.rank, training.context_rank) == (2 * replica + shard, context)
        places[dims.eval_shard(rank).rank].add((replica, shard, context))
    assert sorted(places) == list(range(12))
    assert {len(own) for own in places.values()} == {1}


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks", "wanted"),
    [(40, 40, 8, (40, 40)), (32, 8, 16, (32, 16)), (9, 3, 2, (10, 10)), (28, 4, 8, (32, 32))],
)
def test_the_fewest_heads_are_added(heads, key_heads, ranks, wanted):
    assert exchanged_heads(heads, key_heads, ranks) == wanted


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--config=cp --trainer.devices=3", "context 2 does not divide the 3 device(s)"),
        ("--config=tp --trainer.strategy.shard=4 --trainer.devices=4", "devices to 8, 16, 24"),
        ("--config=hsdp --trainer.strategy.shard=0", "shard is 0"),
        ("--config=cp --trainer.strategy.context=0", "context is 0"),
        ("--config=hsdp --trainer.strategy.shard=nod", "Set it to a number, all or node"),
        ("--trainer.strategy.shard=2 --config=hsdp", "Use --config hsdp, and put that before"),
        ("--config=zero3 --trainer.strategy.context=2", "Use --config cp"),
        ("--config=zero2 --config=tp", "use --config fsdp --config tp"),
        ("--config=cp --config=zero3", "use --config fsdp --config cp"),
        ("--config=parameter_server --config=pp", "Use --config pp alone"),
    ],
)
def test_an_impossible_mesh_is_refused_before_the_model_is_looked_for(cli, arguments, words):
    assert words in cli.refuses("fit", "--model.name_or_path=./missing", *arguments.split())


def test_the_advice_counts_the_devices_of_one_node():
    with pytest.raises(UserError, match=r"devices to 2, 4, 6"):
        ModelParallel(tensor=2, pipeline=2).dims_on(6, per_node=3)
    with pytest.raises(UserError, match="a number, all or node"):
        FSDP(shard="nodes")


@pytest.mark.parametrize(
    ("name", "context", "words"),
    [("llama", 5, "context to 4 or less"), ("qwen3_5_text", 2, "recurrent"), ("opt", 2, "packed")],
)
def test_what_context_parallelism_refuses(cli, job, name, context, words):
    model = families.make(name, cli.folder / "model")
    options = f"--trainer.strategy.context={context}", f"--trainer.devices={context}"
    assert words in cli.refuses(
        "fit", *job(), "--model.name_or_path", model, "--config=cp", *options
    )
