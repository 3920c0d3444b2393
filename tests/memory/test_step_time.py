"""The traffic and the time of a step. e2e/test_mesh.py holds the traffic to real collectives."""

from dataclasses import replace

import pytest

from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.step_time import Cluster, step_time
from lit_sft.memory.traffic import RankLoad
from lit_sft.parallel.dims import ParallelDims

SIZE = 7_500_000_000
SHAPE = ModelShape(0, SIZE, layer=SIZE // 30, layers=30, trained_in_layers=SIZE, hidden=4096)
CLUSTER = Cluster(nodes=8, per_node=8, device_speed=1e14, link_speed=1e11, network_speed=1e10)
LOAD = RankLoad(packs=1, tokens=4096)


def time_of(dims, load=LOAD, cluster=CLUSTER):
    return step_time(SHAPE, dims, load, cluster)


def test_sharded_weights_cost_half_as_much_again_as_in_the_zero_paper():
    ddp = time_of(ParallelDims(64)).sent
    assert ddp == 2 * 2 * SIZE * 63 / 64
    assert time_of(ParallelDims(64, 3)).sent == 1.5 * ddp
    assert time_of(ParallelDims(64, 3, deepspeed=True)).sent == 1.5 * ddp


def test_hybrid_sharding_keeps_each_packs_traffic_off_the_network():
    load = replace(LOAD, packs=4)
    everywhere = time_of(ParallelDims(64, 3), load)
    hybrid = time_of(ParallelDims(64, 3, sharded_copies=8), load)
    assert (everywhere.within_node, everywhere.between_nodes) == (0, everywhere.sent / 1e10)
    assert hybrid.within_node == pytest.approx(4 * 3 * 2 * SIZE * 7 / 8 / 1e11)
    # A node's eight shards make up one gradient, which is all-reduced over the eight nodes.
    assert hybrid.between_nodes == pytest.approx(2 * 2 * SIZE * 7 / 8 / 1e10)


def test_a_full_run_in_a_pipeline_gathers_once_however_many_packs_it_has():
    dims = ParallelDims(32, 3, pipeline=2)
    few, many = (time_of(dims, replace(LOAD, packs=packs)) for packs in (2, 8))
    assert few.sent == many.sent
    assert (few.idle, many.idle) == pytest.approx((1 / 3, 1 / 9))


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_ring_beats_the_parameter_server_by_the_number_of_ranks(ranks):
    cluster, shape = replace(CLUSTER, nodes=1, per_node=ranks), replace(SHAPE, gradient_width=4)
    ring, star = (
        step_time(shape, ParallelDims(ranks, parameter_server=flag), LOAD, cluster).within_node
        for flag in (False, True)
    )
    assert star / ring == pytest.approx(ranks)
