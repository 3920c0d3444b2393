"""A model's passes and its loading. training/test_families.py compares them with transformers'."""

import shutil

import pytest
import torch

from lit_sft.data.batches.packing import pack
from lit_sft.errors import UserError
from lit_sft.models.pretrained.files import Weights
from tests import tiny

SAMPLES = tiny.expected("7b")[1]


def test_the_heads_chunks_do_not_show(models):
    lm = tiny.disturb(tiny.load(models["13b"]))
    results = []
    for lm.head.chunk_size in (1000, 3):
        losses = lm(pack(SAMPLES))
        results.append((losses, *torch.autograd.grad(losses.sum(), list(lm.trainable.values()))))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_weights_of_another_shape_are_refused(tmp_path):
    path = tiny.other("llama", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('_size": 64', '_size": 48'))
    with pytest.raises(UserError, match=r"config\.json asks for"):
        tiny.load(path)


def test_a_file_cut_short_is_named(tmp_path):
    path = tiny.other("llama", tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors.*cut short"):
        tiny.load(path)


def test_a_single_file_of_weights_counts_before_an_old_index(models, tmp_path):
    model = shutil.copytree(models["llama"], tmp_path / "model")
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert set(Weights(str(model)).files.values()) == {model / "model.safetensors"}
