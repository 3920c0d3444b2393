"""The fast ops against the plain ones, and the check that each run starts with."""

import logging
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import _registry, current_flash_attention_impl

from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import flash, fused, lora
from lit_sft.ops.attention import AttentionSpec
from lit_sft.ops.examples import Sizes
from lit_sft.ops.kernels import OPS, Kernels
from tests import stand_ins, tiny
from tests.models.test_sharing import SAMPLES, loss_and_gradients

CPU = torch.device("cpu")
SIZES = Sizes(
    48,
    80,
    4,
    2,
    16,
    320,
    (AttentionSpec(0.25, (0.5, 0.1, 0.03, 0.004)), AttentionSpec(0.2, None, 9)),
)
LORA = Lora(targets="all", dropout=0.2)


def chosen(dtype=torch.float32, **options):
    kernels = Kernels()
    kernels.choose(OPS, SIZES, CPU, dtype, **options)
    return kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_fast_op_passes_its_check(dtype):
    kernels = chosen(dtype)
    assert kernels.failures == {}
    eager = "rms_norm, swiglu, rotation, lora, cross_entropy, grouped_linear, convolution"
    assert str(kernels) == f"plain attention, delta_rule; eager {eager}"


def test_compiled_ops_equal_the_plain_ones_and_compile_once(models):
    torch.compiler.reset()
    fast, plain = (
        tiny.disturb(tiny.load(models["llama"], LORA, kernels=k)) for k in ("compiled", "plain")
    )
    dense = ["rms_norm", "swiglu", "rotation", "lora", "cross_entropy"]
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
    ("op", "name"),
    [
        ("rms_norm", "_rms_norm_backward"),
        ("swiglu", "_swiglu_forward"),
        ("swiglu", "_swiglu_backward"),
        ("rotation", "_rotation_forward"),
        ("rotation", "_rotation_backward"),
        ("lora", "_drop"),
        ("lora", "_drop_backward"),
        ("cross_entropy", "_cross_entropy_forward"),
    ],
)
def test_an_op_that_is_a_little_wrong_is_dropped(op, name, dtype, monkeypatch):
    module, plain = (lora, lora.plain) if op == "lora" else (fused, getattr(fused, op))
    monkeypatch.setattr(module, name, too_large(getattr(module, name)))
    kernels = chosen(dtype)
    assert list(kernels.failures) == [op]
    assert "differs from the plain one" in kernels.failures[op]
    assert getattr(kernels, op) is plain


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

    monkeypatch.setattr(fused, "_rms_norm_forward", fail)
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
        assert chosen().failures == {}


def test_the_check_draws_none_of_the_runs_random_numbers():
    before = torch.get_rng_state()
    chosen()
    assert torch.equal(before, torch.get_rng_state())


def test_without_a_compiler_ops_are_eager_and_the_log_says_what_to_install(models, cli):
    said = cli.shell(
        *(
            "python",
            "-c",
            f"from tests import tiny; tiny.load({models['13b']!r}, kernels='compiled')",
        ),
        env={"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(cli.folder)},
    ).err
    assert said.count("Using the") == 1
    assert "Using the eager rms_norm, swiglu, lora, cross_entropy, which is slower" in said
    assert "apt install g++ python3-dev" in said


@pytest.mark.parametrize(
    ("broken", "wanted"), [((), "FA3"), (["FA3"], "FA4"), (["FA3", "FA4"], None)]
)
def test_a_newer_flash_attention_is_taken_if_it_passes_the_check(broken, wanted, monkeypatch):
    """torch's own registry, with kernels that stand in."""
    for name in ("FA3", "FA4"):
        handle = SimpleNamespace(remove=lambda: None)
        monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, name, lambda handle=handle: handle)
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_ACTIVE", None)

    def kernel(*arguments, **options):
        error = 1.1 if current_flash_attention_impl() in broken else 1
        return error * stand_ins.varlen_attn(*arguments, **options)

    stand_ins.use_for_flash(monkeypatch, kernel)
    monkeypatch.setattr(flash, "_capability", lambda _: 9)
    monkeypatch.setattr(flash, "_is_installed", lambda _: True)
    versions = {"FA3": "flash3", "FA4": "flash4", None: "flash"}
    assert chosen(torch.bfloat16).versions["attention"] == versions[wanted]
    assert current_flash_attention_impl() == wanted
