"""The fast versions of the decoding step, and the check that they must pass first."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from lit_sft.inference.engine import decode, decode_check
from lit_sft.models import build
from lit_sft.models.generation import Generation
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import few_rows
from tests import families, tiny
from tests.inference.test_engine import STOP, samples

CPU = torch.device("cpu")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile traces. They run as they are, without the C++ compiler."""
    traced = []
    torch._dynamo.reset()
    backend = lambda graph, _, options: traced.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(few_rows, "_LEAST_WEIGHTS", 1)
    decode._compiled_layer.cache_clear()
    yield traced
    decode._compiled_layer.cache_clear()


@pytest.mark.parametrize(
    ("name", "recompute", "count"),
    [("13b", "selective", 2), ("llama", "full", 2), ("gemma2", "none", 4)],
)
def test_a_few_graphs_serve_all_layers_and_sizes(models, tmp_path, graphs, name, recompute, count):
    """There is one for each of `few_rows`' products, and in Gemma 2 for each kind of layer."""
    path = models.get(name) or families.make(name, tmp_path)
    lm = tiny.disturb(tiny.load(path, Lora(targets="all", dropout=0.1))).eval()
    build.set_recompute(lm, recompute)
    wanted, _ = tiny.generate(lm, samples(9), Generation(20), STOP)
    decode_check.choose_decoding(lm, CPU)
    checked = len(graphs)
    assert lm.kernels.decoding == "compiled"
    assert tiny.generate(lm, samples(9), Generation(20), STOP)[0] == wanted
    assert len(graphs) == checked <= count

    tiny.disturb(lm)  # as training does between two validations
    moved, _ = tiny.generate(lm, samples(9), Generation(20), STOP)
    lm.kernels.decoding = "eager"
    assert wanted != moved == tiny.generate(lm, samples(9), Generation(20), STOP)[0]


def test_a_long_job_on_a_cpu_compiles_in_its_course(models, graphs, monkeypatch):
    lm = tiny.load(models["llama"]).eval()
    wanted, _ = tiny.generate(lm, samples(3), Generation(20), [])
    assert (lm.kernels.decoding, graphs) == (None, [])
    monkeypatch.setattr(decode_check, "_EAGER_CALLS_ON_CPU", lm.kernels.decoded_layers + 10)
    assert tiny.generate(lm, samples(3), Generation(20), [])[0] == wanted
    assert lm.kernels.decoding == "compiled"


def slightly_wrong(*arguments):
    return decode.run_eager_layer(*arguments) * 1.001


def forgetful(layer, hidden, rotary, pages):
    copy = decode.LayerPages(pages.keys.clone(), pages.values, pages.table, pages.bias)
    return decode.run_eager_layer(layer, hidden, rotary, copy)


@pytest.mark.parametrize(
    ("compiled", "reason"),
    [(slightly_wrong, "differs"), (forgetful, "differs"), (lambda *_: 1 / 0, "needs a C++")],
)
def test_a_version_that_is_wrong_is_not_used(models, monkeypatch, logged, compiled, reason):
    lm = tiny.load(models["llama"]).eval()
    wanted, _ = tiny.generate(lm, samples(3), Generation(9), [])
    monkeypatch.setattr(decode, "_compiled_layer", lambda: compiled)
    decode_check.choose_decoding(lm, CPU)
    assert "Using the eager decoding" in logged.text
    assert reason in logged.text
    assert tiny.generate(lm, samples(3), Generation(9), [])[0] == wanted


def test_steps_padded_for_cuda_graphs_have_few_shapes_and_the_same_text(models, monkeypatch):
    """The graphs themselves need a GPU, so here each step is run instead of being replayed."""
    lm, shapes = tiny.load(models["13b"]).eval(), Counter()
    wanted, _ = tiny.generate(lm, samples(12), Generation(60), STOP[:3])

    def run(_, function, inputs):
        shapes[tuple(tensor.shape for tensor in tree_leaves(inputs))] += 1
        return function(inputs)

    monkeypatch.setattr(decode.CudaGraphs, "run", run)
    monkeypatch.setattr(decode, "_compiled_layer", lambda: decode.run_eager_layer)
    with torch.no_grad():
        assert decode_check._failure("graphed", lm, CPU) is None
    shapes.clear()
    lm.kernels.decoding = "graphed"
    assert tiny.generate(lm, samples(12), Generation(60), STOP[:3])[0] == wanted
    assert shapes.total() == 59
    assert len(shapes) <= 6


@pytest.mark.parametrize("shape", [(1,), (1, 1), (3, 1), (4,), (5, 1), (33,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_product_for_a_few_rows(shape, has_bias):
    x, weight, bias = torch.randn(*shape, 24), torch.randn(40, 24), torch.randn(40)
    given = x, weight, bias if has_bias else None
    torch.testing.assert_close(few_rows.linear(*given), F.linear(*given))
