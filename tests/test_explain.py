"""Which errors the program takes for the loss of another process, or for a lack of memory."""

import errno
import os
from datetime import timedelta

import pytest
import torch
from torch import distributed

from lit_sft.cli.error_messages import explain
from lit_sft.errors import is_out_of_memory, raise_if_out_of_memory

GLOO = RuntimeError(
    "[/pytorch/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1000ms "
    "for recv operation to complete"
)
NCCL = distributed.DistBackendError(
    "NCCL error: remote process exited or there was a network error"
)


@pytest.mark.parametrize("error", [GLOO, NCCL])
def test_a_lost_connection_keeps_its_text(monkeypatch, error):
    monkeypatch.setenv("WORLD_SIZE", "2")
    message = explain(error, ["fit"])
    assert message.startswith("Another process of this job")
    assert message.endswith(str(error))
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert explain(error, ["fit"]) is None


def test_a_process_that_never_joins(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError) as caught:
        distributed.HashStore().wait(["rank 1"], timedelta(milliseconds=1))
    assert explain(caught.value, ["fit"]).startswith("Another process of this job")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: the launch timed out and was terminated"),
        RuntimeError("The reward server: Connection reset by peer"),
        RuntimeError("The reward server is out of memory"),
        ValueError("Could not parse 'CUDA out of memory'"),
        RuntimeError("A compilation subprocess exited unexpectedly"),
        distributed.DistBackendError("NCCL error: invalid usage"),
    ],
)
def test_other_errors_keep_their_traceback(monkeypatch, error):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert explain(error, ["fit"]) is None


def raised_from(cause):
    error = RuntimeError("[Stage 1] failed to run forward")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB."),
        raised_from(torch.OutOfMemoryError()),
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
        RuntimeError("std::bad_alloc"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        distributed.DistBackendError("NCCL error\nLast error:\nCuda failure 2 'out of memory'"),
    ],
)
def test_recovery_readers_and_messages_agree_on_a_lack_of_memory(error):
    assert is_out_of_memory(error)
    assert explain(error, ["fit"]).startswith("Out of memory")
    with pytest.raises(MemoryError):
        raise_if_out_of_memory(error)
