"""Tiny checkpoints in each scheme in which models are published quantised."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from tests import families, tiny

BLOCK = [16, 8]
# Where bitsandbytes is the peer. With AVX-512 it is right only at widths of entire blocks.
WIDE = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64, "initializer_range": 0.1}


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def _rewrite(folder, convert, settings):
    file = Path(folder, "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors = {}
    for name, tensor in stored.items():
        tensors |= convert(name, tensor) or {name: tensor}
    save_file(tensors, file, {"format": "pt"})
    change_config(folder, quantization_config=settings)
    return str(folder)


def bitsandbytes(folder, family="llama", **options):
    """As transformers saves it. One layer is left unquantised, as publishers often do."""
    plain = families.make(family, f"{folder}-plain", **WIDE)
    skipped = ["lm_head", "model.layers.1.self_attn.o_proj"]
    config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped, **options)
    model = AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def fp8(folder, family="qwen3_moe", block=BLOCK):
    """Each projection has a scale for each block, as in DeepSeek's and Qwen's files."""

    def convert(name, weight):
        if not name.endswith("proj.weight"):
            return None
        grid = [-(-size // own) for size, own in zip(weight.shape, block, strict=True)]
        scales = torch.rand(grid).add(1) * weight.abs().max() / 448
        codes = (weight / spread(scales, weight.shape, block)).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales}

    settings = FineGrainedFP8Config(weight_block_size=block).to_dict()
    return _rewrite(families.make(family, folder), convert, settings)


def spread(scales, shape, block):
    """The scale of each weight."""
    rows, columns = (torch.arange(size) // own for size, own in zip(shape, block, strict=True))
    return scales[rows][:, columns]


def mxfp4(folder):
    """Random codes, as gpt-oss's files lay them out."""

    def convert(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = weight.shape
        shape = (experts, outputs, inputs // 32)
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(121, 124, shape, dtype=torch.uint8),
        }

    return _rewrite(families.make("gpt_oss", folder), convert, {"quant_method": "mxfp4"})


def dequantized_by_transformers(folder):
    settings = json.loads(Path(folder, "config.json").read_bytes())["quantization_config"]
    options = {"dtype": torch.float32, "device_map": "cpu", "attn_implementation": "eager"}
    if settings["quant_method"] == "bitsandbytes":
        return AutoModelForCausalLM.from_pretrained(folder, **options).dequantize()
    kind = FineGrainedFP8Config if settings["quant_method"] == "fp8" else Mxfp4Config
    config = kind(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)
