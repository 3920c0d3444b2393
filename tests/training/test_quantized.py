"""Checkpoints that are published quantised, and QLoRA on experts, against the libraries' own."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file

from lit_sft import Lora
from lit_sft.cli.export import export
from lit_sft.errors import UserError
from lit_sft.models import quantization
from lit_sft.models.build import ModelSpec, build_model
from lit_sft.models.nn.four_bit import FourBit
from lit_sft.models.pretrained.source import load_config
from lit_sft.models.trained import QUANTIZES_EXPERTS, TunedWeights
from lit_sft.storage.adapter import read_adapter, write_adapter
from tests import families, quantized, tiny
from tests.plain_loop import mean_loss
from tests.python_job import PythonJob

ROWS = tiny.records(4, seed=3)
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
LAYOUTS = {
    "nf4": partial(quantized.bitsandbytes, **NF4),
    "fp4": partial(quantized.bitsandbytes, family="qwen2", bnb_4bit_quant_storage="bfloat16"),
    "fp8": quantized.fp8,
    "mxfp4": quantized.mxfp4,
}
ALL = Lora(targets="all", dropout=0)


def samples_of(base):
    chat_format = tiny.chat_format(base)
    return [tiny.encode(chat_format, row) for row in ROWS]


def fit(base, **options):
    job = PythonJob(base, {"train": tiny.write(Path("rows.json"), ROWS), "val_size": 0})
    module = job.module(learning_rate=0.01, **options)
    job.fit(module=module, run="run", logger=False)
    return module.lm.eval()


def assert_same_loss(lm, theirs, base):
    samples = samples_of(base)
    wanted = mean_loss(theirs.eval(), samples).item()
    assert lm(lm.pack(samples)).mean().item() == pytest.approx(wanted, abs=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_weights_of_transformers_and_exports_them(layout, python):
    base = LAYOUTS[layout](Path("base").resolve())
    theirs = quantized.dequantized_by_transformers(base)
    empty = build_model(ModelSpec(base, ALL))
    wanted = dict(theirs.named_parameters())
    ours = {name: quantization.read_as_computed(empty, name) for name in wanted}
    torch.testing.assert_close(ours, wanted, atol=0, rtol=0)
    # Only bitsandbytes' weights stay quantised in memory, and its config tells which they are.
    assert len(empty.four_bit) == (20 if layout in ("nf4", "fp4") else 0)
    assert build_model(ModelSpec(base, ALL), preview=True).four_bit == empty.four_bit

    lm = fit(base, lora=ALL)
    assert_same_loss(lm, PeftModel.from_pretrained(theirs, "run/adapter"), base)
    export(out="out", run="run")
    assert not hasattr(load_config(str(Path("out").resolve())), "quantization_config")
    assert_same_loss(lm, families.pretrained("out"), base)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("nf4", {"finetuning": "full", "freeze": ["layers.0"]}),
        ("nf4", {"quantization": "nf4"}),
        ("fp8", {"quantization": "nf4"}),
    ],
)
def test_a_full_run_or_qlora_starts_from_such_a_checkpoint(layout, options, python):
    base = LAYOUTS[layout](Path("base").resolve())
    lm = fit(base, **options)
    export(out="out", run="run")
    for folder in ["out", "run/model"] if "finetuning" in options else ["out"]:
        assert_same_loss(lm, families.pretrained(folder), base)


def test_the_last_block_of_an_fp8_weight_may_be_partial(tmp_path):
    """As in DeepSeek-V3. transformers would take 32 rows with two scales for two blocks of 16."""
    block, name = [24, 24], "model.layers.0.self_attn.q_proj.weight"
    base = quantized.fp8(tmp_path, "llama", block)
    stored = load_file(tmp_path / "model.safetensors")
    wanted = stored[name].float() * quantized.spread(stored[f"{name}_scale_inv"], (32, 32), block)
    assert torch.equal(build_model(ModelSpec(base, ALL)).loader.read(name), wanted)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"quant_method": "gptq", "bits": 4}, "in gptq"),
        ({"quant_method": "compressed-tensors"}, "in compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "in bitsandbytes' 8 bits"),
        ({"quant_method": "fp8", "weight_block_size": None}, "one scale for each tensor"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, r"not for blocks of \[8, 8\]"),
        (None, "is stored quantised: .* is float8_e4m3fn"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tmp_path, settings, said):
    base = quantized.fp8(tmp_path, "llama")
    quantized.change_config(base, quantization_config=settings)
    with pytest.raises(UserError, match=said):
        tiny.load(base)


def test_codes_whose_scales_are_missing_are_refused(tmp_path):
    base, file = quantized.fp8(tmp_path, "llama"), tmp_path / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del stored["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(stored, file)
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.weight is float8_e4m3fn"):
        tiny.load(base)


@pytest.mark.parametrize("shape", [(48, 32), (7, 96), (5, 33), (3, 64, 160), (4, 128)])
def test_a_weight_of_any_width_gets_its_own_scales(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    format = FourBit(weight.shape)
    error = format.dequantize(format.quantize(weight), torch.float32) - weight
    assert error.norm() < 0.1 * weight.norm()  # NF4's own is 0.092, and with wrong scales over 0.2


def rounded_by_bitsandbytes(base, with_experts):
    model = families.pretrained(base)
    for name, weight in model.named_parameters():
        is_expert = ".experts." in name and weight.dim() == 3
        if name.endswith("proj.weight") or (is_expert and with_experts):
            packed = quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4")
            weight.data = dequantize_4bit(*packed)
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_qlora_quantises_the_experts(family, tmp_path):
    base = families.make(family, tmp_path / "base", **quantized.WIDE)
    lm = tiny.disturb(tiny.load(base, ALL, quantization="nf4"))
    matrices = (p for name, p in lm.layers.named_parameters() if name.endswith("_proj"))
    assert {weight.dtype for weight in matrices} == {torch.uint8}
    tensors = {name: p.detach() for name, p in lm.trainable.items()}
    write_adapter(TunedWeights(lm.tuning, tensors), tmp_path)
    plain = rounded_by_bitsandbytes(base, with_experts=True)
    theirs = PeftModel.from_pretrained(plain, tmp_path, is_trainable=True)
    assert_same_loss(lm, theirs, base)
    samples = samples_of(base)
    (lm(lm.pack(samples)).mean() + mean_loss(theirs, samples)).backward()
    wanted = {ALL.saved_name(n): p.grad for n, p in plain.named_parameters() if p.requires_grad}
    ours = {name: parameter.grad for name, parameter in lm.trainable.items()}
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=1e-4)
    assert read_adapter(str(tmp_path)).config[QUANTIZES_EXPERTS]


def test_an_adapter_of_an_earlier_release_keeps_its_unquantised_experts(tmp_path, logged):
    base = families.make("qwen3_moe", tmp_path / "base", **quantized.WIDE)
    new = tiny.disturb(tiny.load(base))
    adapter = TunedWeights(new.tuning, {name: p.detach() for name, p in new.trainable.items()})
    config = {key: value for key, value in new.tuning.items() if key != QUANTIZES_EXPERTS}
    write_adapter(replace(adapter, config=config), tmp_path)
    lm = tiny.load(base, start=read_adapter(str(tmp_path)), quantization="nf4")
    plain = rounded_by_bitsandbytes(base, with_experts=False)
    assert_same_loss(lm, PeftModel.from_pretrained(plain, tmp_path), base)
    assert QUANTIZES_EXPERTS not in lm.tuning
    assert "leaves the experts unquantised" in logged.text


@pytest.mark.parametrize("make", [partial(families.make, "llama"), quantized.fp8])
def test_the_codes_do_not_depend_on_the_precision(make, tmp_path):
    """An export is made in fp32, and must get the weights on which a run in bf16 has trained."""
    base = make(tmp_path)
    packed = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        lm = tiny.load(base, dtype=dtype, quantization="nf4")
        packed.append(torch.cat([p for p in lm.parameters() if p.dtype == torch.uint8]))
    assert all(torch.equal(packed[0], other) for other in packed[1:])
