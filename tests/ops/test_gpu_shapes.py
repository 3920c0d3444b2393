"""The forms that ops take for a GPU's sake, and for a CPU without half precision, run on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import cpu_matmul, grouped_linear
from tests import families, tiny
from tests.models.test_sharing import loss_and_gradients
from tests.ops.test_flash import MIXED


@pytest.mark.parametrize("method", [Lora(targets="all"), Full()])
def test_a_head_of_odd_size_multiplies_at_aligned_widths_with_the_same_result(method, tmp_path):
    lm = tiny.disturb(tiny.load(tiny.other("llama", tmp_path, vocab_size=323), method))
    packs = [tiny.training_pack(MIXED)]
    wanted = loss_and_gradients(lm, packs)
    lm.head.chunk_size = 3
    lm.kernels.use(lm.kernels.versions, on_gpu=True)
    assert lm.head.chunk_rows == 1024
    with torch.profiler.profile(record_shapes=True) as profiler:
        results = loss_and_gradients(lm, packs)
    torch.testing.assert_close(results, wanted)
    products = [event for event in profiler.events() if event.name == "aten::mm"]
    sizes = {size for event in products for shape in event.input_shapes for size in shape}
    assert 320 in sizes
    assert 323 not in sizes


def test_without_a_grouped_kernel_a_layer_waits_once_and_skips_empty_experts(tmp_path, monkeypatch):
    lm = tiny.disturb(tiny.load(families.make("qwen2_moe", tmp_path), Lora(targets="all")))
    packs = [tiny.training_pack(MIXED)]
    wanted = loss_and_gradients(lm, packs)
    monkeypatch.setattr(grouped_linear, "_can_use_grouped_mm", lambda *_: False)
    tolist, mm, waits, sizes = torch.Tensor.tolist, torch.mm, [], []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: waits.append(x) or tolist(x))
    monkeypatch.setattr(torch, "mm", lambda x, y, out: sizes.append(x.numel()) or mm(x, y, out=out))
    results = loss_and_gradients(lm, packs)
    assert len(waits) == len(lm.layers)
    assert min(sizes) > 0
    torch.testing.assert_close(results, wanted)


@pytest.mark.parametrize(
    ("capability", "dtype", "wanted"),
    [
        ((9, 0), torch.bfloat16, True),
        ((9, 0), torch.float16, False),
        ((8, 0), torch.bfloat16, False),
        ((12, 0), torch.bfloat16, False),
    ],
)
def test_the_grouped_kernel_is_taken_only_where_it_is_one(capability, dtype, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    x, weights = torch.empty(4, 16, dtype=dtype), torch.empty(2, 16, 16, dtype=dtype)
    assert grouped_linear._can_use_grouped_mm(x, weights) == wanted


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_in_fp32_are_the_exact_ones_rounded_once(dtype):
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (torch.randint(-30, 30, (64, 64), generator=generator) for _ in range(3))
    leaves = [tensor.to(dtype).requires_grad_() for tensor in (x, weight)]
    with FlopCounterMode(display=False) as counter, cpu_matmul.InFp32():
        result = F.linear(*leaves)
        gradients = torch.autograd.grad(result, leaves, grad.to(dtype))
    wanted = [exact.to(dtype) for exact in (x @ weight.T, grad @ weight, grad.T @ x)]
    torch.testing.assert_close([result, *gradients], wanted, atol=0, rtol=0)
    assert counter.get_total_flops() == 3 * 2 * 64**3


@pytest.mark.parametrize(
    ("avx512", "bf16", "in_training", "in_generation"),
    [(False, False, True, True), (True, False, True, False), (True, True, False, False)],
)
def test_which_cpus_multiply_copies(avx512, bf16, in_training, in_generation, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: avx512)
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: avx512)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    cpu = torch.device("cpu")
    assert cpu_matmul.is_slow(cpu, torch.bfloat16) == in_training
    assert cpu_matmul.is_slow(cpu, torch.bfloat16, generates=True) == in_generation
