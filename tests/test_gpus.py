"""GPUs and drivers that this build of torch cannot use. Here torch is told what it would find."""

import logging
import os

import pytest
import torch

from lit_sft import gpus
from lit_sft.errors import UserError
from lit_sft.models.build import (
    ModelSpec,
    build_model,
)
from lit_sft.models.tuning.lora import Lora
from lit_sft.training.callbacks.progress import peak_flops
from lit_sft.training.trainer import Trainer

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    def set_up(built_for="13.0", **answers):
        program = tmp_path / "nvidia-smi"
        program.write_text("#!/bin/sh\ncase $1 in *name) echo Tesla T4;; *) echo 535.54;; esac\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return set_up


@pytest.mark.parametrize(
    ("capability", "build", "advice"),
    [
        ((7, 0), CUDA_13, "--torch-backend cu126"),
        ((12, 0), CUDA_12, "--torch-backend cu130"),
        ((8, 9), CUDA_13, None),
        ((7, 0), CUDA_12, None),
        ((12, 0), ["sm_90a", "compute_90"], None),
    ],
)
def test_a_gpu_that_the_build_has_no_code_for(pretend, capability, build, advice):
    pretend(get_device_capability=capability, get_arch_list=build, get_device_name="GPU")
    if advice is None:
        assert gpus.check_architectures([GPU]) is None
    else:
        with pytest.raises(UserError, match=f"no code for the GPU(.|\n)*{advice}"):
            gpus.check_architectures([GPU])


def test_a_driver_that_is_too_old_is_named_as_the_trainer_is_made(pretend, monkeypatch):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12020). Please update"
        )

    pretend(is_available=True)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(UserError, match=r"driver 535\.54(.|\n)*580(.|\n)*--torch-backend auto"):
        Trainer()


def test_a_cpu_build_beside_a_gpu(pretend, caplog):
    pretend(built_for=None, is_available=False)
    with caplog.at_level(logging.WARNING, "lit_sft"):
        Trainer()
    assert "the Tesla T4 is unused" in caplog.text
    with pytest.raises(UserError, match="built for the CPU alone"):
        Trainer(accelerator="cuda")


def test_a_gpu_that_cuda_does_not_find_unless_the_user_hid_it(pretend, monkeypatch):
    pretend(is_available=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "cannot start CUDA 13.0 on the driver 535.54" in gpus.unused_gpus_message()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.unused_gpus_message() is None


@pytest.mark.parametrize(
    ("gpu", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA A800-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L40S", 362),
        ("Tesla V100-SXM2-32GB", 125),
        ("NVIDIA A10G", None),
        ("NVIDIA L40", None),
        ("NVIDIA H20", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_peak_is_known_or_not_guessed(pretend, models, gpu, teraflops):
    pretend(built_for=None, get_device_name=gpu)
    lm = build_model(ModelSpec(models["13b"], Lora()), dtype=torch.bfloat16)
    assert peak_flops(lm, GPU, devices=8) == (teraflops and 8 * teraflops * 1e12)
