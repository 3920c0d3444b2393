"""Launchers that start more processes than each can see GPUs. torch is told what it would find."""

import os
from unittest.mock import patch

import pytest
import torch

from lit_sft import Trainer
from lit_sft.errors import UserError
from lit_sft.training.launchers import as_launched

SRUN = {"SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "job"}
TORCHRUN = {"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "8"}
DEEPSPEED = {"LOCAL_SIZE": "4", "WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("environment", "advice"),
    [
        (SRUN, "--gpus-per-node=4, and leave out --gpus-per-task"),
        (TORCHRUN, "at most 1 with torchrun's --nproc-per-node"),
        (DEEPSPEED, "--num_gpus"),
    ],
)
def test_too_few_visible_gpus_are_refused(monkeypatch, environment, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with patch.dict(os.environ, environment):
        with pytest.raises(UserError, match=f"4 processes .* only 1 GPU.*{advice}"):
            Trainer()
        assert as_launched("auto", 1, "cpu").devices == 4
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        assert as_launched("auto", 1, "cuda").devices == 4


def test_one_slurm_task_on_each_node_takes_whatever_it_sees(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with patch.dict(os.environ, SRUN | {"SLURM_NTASKS": "1", "SLURM_NNODES": "1"}):
        assert as_launched("auto", 1, "cuda").devices == "auto"
