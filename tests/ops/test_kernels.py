"""The fast ops against the plain ones, and the check that each run starts with."""

import logging

import pytest
import torch

from lit_sft.models.lora import Lora
from lit_sft.ops import cross_entropy, lora, rms_norm, rotation, swiglu
from lit_sft.ops.attention import Scoring
from lit_sft.ops.examples import Sizes
from lit_sft.ops.kernels import OPS, Kernels
from tests import stand_ins, tiny
from tests.models.test_sharing import SAMPLES, loss_and_gradients

CPU = torch.device("cpu")
SIZES = Sizes(
    48, 80, 4, 2, 16, 320, (Scoring(0.25, (0.5, 0.1, 0.03, 0.004)), Scoring(0.2, None, 9))
)
LORA = Lora(targets="all", dropout=0.2)


def chosen(dtype=torch.float32, **options):
    kernels = Kernels()
    kernels.choose(OPS, SIZES, CPU, dtype, **options)
    return kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_fast_op_passes_its_check(dtype):
    kernels = chosen(dtype)
    assert kernels.faults == {}
    eager = "rms_norm, swiglu, rotation, lora, cross_entropy, grouped_linear"
    assert str(kernels) == f"plain attention; eager {eager}"


def test_compiled_ops_equal_the_plain_ones_and_compile_once(models):
    torch.compiler.reset()
    fast, plain = (
        tiny.disturb(tiny.load(models["llama"], LORA, kernels=k)) for k in ("compiled", "plain")
    )
    dense = [op for op in OPS if op != "grouped_linear"]
    assert fast.kernels.versions == dict.fromkeys(dense, "compiled") | {"attention": "plain"}
    first, *others = map(tiny.training_pack, [*SAMPLES.values(), []])
    loss_and_gradients(fast, [first])  # this meets each width that the model has
    # 32 and 64 tokens are as many as the model is wide.
    others += [tiny.training_pack([tiny.sample([5] * n, [2])]) for n in (2, 8, 32, 64, 200)]
    with torch.compiler.set_stance("fail_on_recompile"):
        results = loss_and_gradients(fast, others)
    torch.testing.assert_close(results, loss_and_gradients(plain, others), atol=1e-5, rtol=1e-5)


def too_large(function):
    def wrong(*arguments):
        results = function(*arguments)
        return 1.05 * results if torch.is_tensor(results) else (*results[:-1], 1.05 * results[-1])

    return wrong


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("module", "name"),
    [
        *((module, "_forward") for module in (swiglu, rotation)),
        *((module, "_backward") for module in (rms_norm, swiglu, rotation)),
        (lora, "_drop"),
        (lora, "_drop_both"),
        (cross_entropy, "_loss_and_gradient"),
    ],
)
def test_an_op_that_is_a_little_wrong_is_dropped(module, name, dtype, monkeypatch):
    monkeypatch.setattr(module, name, too_large(getattr(module, name)))
    kernels, op = chosen(dtype), module.__name__.rpartition(".")[2]
    assert list(kernels.faults) == [op]
    assert "differs from the plain one" in kernels.faults[op]
    assert getattr(kernels, op) is module.plain


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flash_is_taken_unless_its_mask_or_its_gradient_is_wrong(dtype, monkeypatch):
    def one_key_more(*arguments, window_size, **options):
        left, right = window_size
        return stand_ins.varlen_attn(*arguments, window_size=(left + (left > 0), right), **options)

    def nan_in_one_row(query, *arguments, **options):
        query.register_hook(lambda grad: grad.index_fill(0, torch.tensor([64]), torch.nan))
        return stand_ins.varlen_attn(query, *arguments, **options)

    for function in (stand_ins.varlen_attn, one_key_more, nan_in_one_row):
        stand_ins.use_for_flash(monkeypatch, function)
        wanted = "flash" if function is stand_ins.varlen_attn else "plain"
        assert chosen(dtype).versions["attention"] == wanted


def test_an_op_that_fails_is_named_in_the_log_and_the_model_is_right(models, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no compiler\nand pages more")

    monkeypatch.setattr(rms_norm, "_forward", fail)
    with caplog.at_level(logging.INFO, "lit_sft"):
        lm = tiny.load(models["13b"])
    assert caplog.messages == [
        "Using the plain rms_norm, which is slower, because the eager version failed: "
        "RuntimeError: no compiler.",
        "Kernels: plain attention, rms_norm; eager swiglu, lora, cross_entropy",
    ]
    results, samples = tiny.expected("13b")
    assert lm(tiny.training_pack(samples)).mean().item() == pytest.approx(
        results["base_loss"], abs=1e-5
    )


def test_the_check_is_the_same_inside_a_callers_modes():
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert chosen().faults == {}


def test_the_check_draws_none_of_the_runs_random_numbers():
    before = torch.get_rng_state()
    chosen()
    assert torch.equal(before, torch.get_rng_state())
