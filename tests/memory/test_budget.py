"""What `auto` makes of the memory, for the 13B's shape."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lit_sft.data.batches.balance import SortedSequences
from lit_sft.data.batches.loaders import Step
from lit_sft.memory.budget import BudgetPlanner, Workload
from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.tracing import Tracer
from lit_sft.models.build import (
    ModelSpec,
    build_model,
)
from lit_sft.models.generation import Generation
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.parallel.dims import ParallelDims
from lit_sft.training.callbacks.progress import step_flops
from tests import tiny
from tests.e2e.test_plan import THIRTEEN_B


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("13b")
    (folder / "config.json").write_text(json.dumps(THIRTEEN_B))
    build = partial(
        build_model, ModelSpec(str(folder), Lora(targets="qkv", dropout=0.1)), dtype=torch.bfloat16
    )
    shape = ModelShape.of(build())
    tracers = {True: Tracer(build, torch.device("cuda")), False: Tracer(build, torch.device("cpu"))}

    def make(gigabytes, dims=None, prefix=8, own=200, micro="auto", on_gpu=True, **decoding):
        ids = [np.array([0] * prefix + [1 + n] * own) for n in range(256)]
        steps = [SortedSequences.of(ids, sharing=True)]
        workload = Workload(steps, prefix + own, 1024, micro, "auto", Generation(**decoding))
        return BudgetPlanner(
            shape, tracers[on_gpu], dims or ParallelDims(), workload, gigabytes * 1e9
        )

    return make


def test_a_pack_grows_with_the_memory_and_fills_most_of_it(planner):
    sizes = []
    for gigabytes in (40, 48, 80):
        own = planner(gigabytes)
        budget = own.budget()
        assert budget.recompute == "none"
        spare = 0.9 * own.room - own.needs(budget).weights
        assert 0.5 * spare < own.needs(budget).activations < 0.85 * spare
        sizes.append(budget.limit.tokens)
    assert 1024 <= sizes[0] < sizes[1] < sizes[2]


def test_recomputing_comes_before_a_pack_too_small_for_a_gpu(planner):
    budget = planner(34).budget()
    assert budget.recompute != "none"
    assert budget.tokens >= 1024
    assert not planner(24).fits(planner(24).budget())


def test_on_a_cpu_a_pack_is_small_unless_that_would_repeat_a_long_prefix(planner):
    assert planner(500, on_gpu=False).budget().tokens <= 640
    assert planner(500, on_gpu=False, prefix=400, own=50).budget().tokens > 4000


def test_a_number_of_records_is_kept_and_recomputed_for(planner):
    budget = planner(40, micro=32).budget()
    assert (budget.limit.records, budget.limit.tokens, budget.packs) == (32, None, 8)
    assert budget.tokens == 8 + 32 * 200
    assert budget.recompute == "full"


def test_a_pipeline_gets_enough_packs_to_stay_busy(planner):
    own = planner(80, ParallelDims(pipeline=4))
    assert own.load(own.budget()).packs >= 4 * 4


def test_generation_is_sized_by_the_memory_that_is_left(planner):
    row, cache = 1024 + 512, 2 * 40 * 5120 * 2
    for micro in ("auto", 8):
        tokens = planner(34, micro=micro).budget().generation.cache_tokens
        assert row <= tokens < (0.9 * 34 - 27.8) * 1e9 / cache
    sizes = [planner(n).budget().generation.cache_tokens for n in (48, 80, 140)]
    assert 8 * row < sizes[0] < sizes[1] / 2 < sizes[2] / 4
    for gigabytes in (34, 80):
        own = planner(gigabytes)
        assert own.needs(own.budget()).memory < 0.9 * own.room


@pytest.mark.parametrize(
    "method", [Lora(targets="qkv"), Full(), Full(("embed_tokens", "layers.[0-5]"))]
)
def test_mfu_counts_the_arithmetic_that_torch_counts(tmp_path, method):
    sizes = {"hidden_size": 128, "intermediate_size": 352, "head_dim": 32, "num_hidden_layers": 12}
    lm = tiny.load(tiny.other("llama", tmp_path, **sizes), method)
    packed = tiny.training_pack([tiny.sample([9] * 20 + [n] * 30, [5, 6, 2]) for n in range(4)])
    with FlopCounterMode(display=False) as counter:  # it leaves the CPU's attention out
        lm(packed).sum().backward()
    step = Step([packed], 4, 4 * 53, len(packed.targets), len(packed.ids), 0, repack=None)
    assert step_flops(ModelShape.of(lm), step) == pytest.approx(counter.get_total_flops(), rel=0.03)
