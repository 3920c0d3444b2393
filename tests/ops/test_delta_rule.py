"""All of flash-linear-attention's path but its kernel, for which a plain function stands in."""

import torch

from lit_sft.models.tuning.lora import Lora
from tests import families, stand_ins, tiny
from tests.models.test_sharing import loss_and_gradients
from tests.ops.test_flash import MIXED


def test_the_kernel_gets_each_level_and_gives_the_plain_results(tmp_path, monkeypatch):
    path, lora = families.make("qwen3_5_text", tmp_path), Lora(targets="all")
    stand_ins.use_for_fla(monkeypatch)
    fast, plain = (tiny.disturb(tiny.load(path, lora, kernels=k)) for k in ("auto", "plain"))
    assert fast.kernels.versions["delta_rule"] == "fla"
    results = [loss_and_gradients(lm, [tiny.training_pack(MIXED)]) for lm in (fast, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_kernel_that_ignores_the_offsets_is_not_used(tmp_path, monkeypatch, logged):
    def leaking(*inputs, cu_seqlens, cu_seqlens_cpu, **options):
        ends = cu_seqlens[[0, -1]]
        state = options["initial_state"]
        options["initial_state"] = None if state is None else state[:1]
        output, state = stand_ins.chunk_gated_delta_rule(
            *inputs, cu_seqlens=ends, cu_seqlens_cpu=ends, **options
        )
        return output, None if state is None else state.expand(len(cu_seqlens) - 1, -1, -1, -1)

    stand_ins.use_for_fla(monkeypatch, leaking)
    lm = tiny.load(families.make("qwen3_5_text", tmp_path))
    assert lm.kernels.versions["delta_rule"] == "plain"
    assert "the fla version differs from the plain one" in logged.text
