"""Reading files of weights. The huge ones are sparse, and take no room on the disk."""

import errno
import json
import mmap
import os
import shutil
import zipfile

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_sft import lazy
from lit_sft.errors import UserError
from lit_sft.models.pretrained.files import DTYPES, Weights, WeightsFile
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.key_mapping import WeightMap
from lit_sft.storage import checkpoint, tensor_file
from lit_sft.storage.tensor_file import TensorFile
from tests import tiny

GIGABYTE = 1 << 30
MARK = torch.arange(1, 9, dtype=torch.uint8)


def huge_layout():
    """Tensors of a gigabyte each, which together exceed RAM and swap."""
    count = (psutil.virtual_memory().total + psutil.swap_memory().total) // GIGABYTE + 2
    return {f"t{n}": torch.empty(GIGABYTE, dtype=torch.uint8, device="meta") for n in range(count)}


def write_sparse_safetensors(path, layout):
    """The tensors of `layout` are zeros, and MARK comes after them."""
    layout = layout | {"mark": MARK}
    metadata = {"notes": {}, "tensors": dict.fromkeys(layout, lazy.checksum(MARK))}
    tensor_file.SafetensorsWriter(path, layout, metadata).write("mark", MARK)


def write_sparse_bin(path, layout):
    tensors = {name: torch.empty_like(like, device="cpu") for name, like in layout.items()}
    with torch.serialization.skip_data():
        torch.save(tensors | {"mark": MARK}, path)
    archive = torch._C.PyTorchFileReader(str(path))
    with path.open("r+b") as file:
        file.seek(archive.get_record_offset(f"data/{len(layout)}"))
        file.write(lazy.as_bytes(MARK))


@pytest.mark.parametrize(
    ("name", "write"),
    [("model.safetensors", write_sparse_safetensors), ("pytorch_model.bin", write_sparse_bin)],
)
def test_a_read_only_file_larger_than_memory_is_read(models, tmp_path, name, write):
    shutil.copy(f"{models['llama']}/config.json", tmp_path)
    layout = huge_layout()
    write(tmp_path / name, layout)
    (tmp_path / name).chmod(0o444)
    weights = Weights(str(tmp_path))
    assert weights.layout.keys() == {*layout, "mark"}
    assert not weights.read("t1")[-8:].any()
    weights.read("mark").zero_()  # which must not reach the file
    assert torch.equal(weights.read("mark"), MARK)
    assert len(Base(str(tmp_path)).fingerprint) == 64


def test_a_checkpoint_larger_than_memory_is_read(tmp_path):
    write_sparse_safetensors(tmp_path / "last.ckpt", huge_layout())
    assert torch.equal(TensorFile(tmp_path / "last.ckpt").tensors(["mark"])["mark"], MARK)


def test_safetensors_of_every_dtype_and_shape(tmp_path):
    tensors = {name: torch.ones(3, 5).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 4), "long": torch.rand(5000)}
    save_file(tensors, tmp_path / "a.safetensors")
    file = WeightsFile(tmp_path / "a.safetensors")
    alone = {name: file.read([name])[name] for name in tensors}
    for read in (alone, file.read(tensors)):
        assert lazy.checksums_of(read) == lazy.checksums_of(tensors)


@pytest.mark.parametrize("kind", ["zip", "repacked", "before torch 1.6"])
def test_a_bin_file_with_shared_storage_and_views(tmp_path, kind):
    matrix = torch.rand(40, 50)
    tensors = {
        "matrix": matrix,
        "empty": torch.empty(0),
        "tied": matrix,
        "transposed": matrix.T,
        "part": matrix[3:30:2, 7:11],
        "parameter": torch.nn.Parameter(torch.rand(3).bfloat16()),
        "scalar": torch.tensor(3),
    }
    path = tmp_path / "a.bin"
    torch.save(tensors, path, _use_new_zipfile_serialization=kind != "before torch 1.6")
    if kind == "repacked":
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b.bin", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        path = tmp_path / "b.bin"
    file = WeightsFile(path)
    read = {name: file.read([name])[name] for name in tensors}
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)


def test_a_bin_file_that_holds_more_than_tensors_is_refused(tmp_path):
    torch.save({"weight": MARK, "step": 3}, tmp_path / "a.bin")
    with pytest.raises(UserError, match="holds more than tensors"):
        WeightsFile(tmp_path / "a.bin")


def test_a_dtype_that_cannot_be_read_is_named(tmp_path):
    header = json.dumps({"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(UserError, match="stores a as F4"):
        WeightsFile(tmp_path / "a.safetensors")


def test_a_file_that_was_rewritten_is_not_read_at_its_old_offsets(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"mark": MARK}, path)
    file = WeightsFile(path)
    save_file({"first": torch.zeros(100), "mark": MARK}, path)
    assert torch.equal(file.read(["mark"])["mark"], MARK)


def test_the_fingerprint_is_the_same_in_both_formats(models, tmp_path):
    shutil.copy(f"{models['llama']}/config.json", tmp_path)
    torch.save(load_file(f"{models['llama']}/model.safetensors"), tmp_path / "pytorch_model.bin")
    assert Base(str(tmp_path)).fingerprint == Base(models["llama"]).fingerprint


def test_a_refused_mapping_is_not_taken_for_damage(models, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    tensor_file.write(tmp_path / "last.ckpt", {"mark": MARK}, {})
    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(MemoryError):
        Weights(models["llama"]).read("lm_head.weight")
    with pytest.raises(MemoryError):
        TensorFile(tmp_path / "last.ckpt").tensors(["mark"])["mark"]


def test_a_failed_allocation_is_not_taken_for_damage(tmp_path, monkeypatch):
    def allocate_too_much(*_, **__):
        return torch.empty(1 << 60, dtype=torch.uint8)

    torch.save({"mark": MARK}, tmp_path / "a.bin", _use_new_zipfile_serialization=False)
    experts = tiny.other("mixtral", tmp_path / "experts")
    monkeypatch.setattr(torch, "load", allocate_too_much)
    with pytest.raises(MemoryError):
        WeightsFile(tmp_path / "a.bin")
    with pytest.raises(MemoryError):
        checkpoint.read(tiny.ASSETS / "stored/v1/run/checkpoints/last.ckpt")
    monkeypatch.setattr(WeightMap, "_convert", allocate_too_much)
    with pytest.raises(MemoryError):
        tiny.load(experts)
