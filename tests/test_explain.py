"""Which errors the program takes for the loss of another process."""

from datetime import timedelta

import pytest
from torch import distributed

from lit_sft.__main__ import explain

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
        RuntimeError("A compilation subprocess exited unexpectedly"),
        distributed.DistBackendError("NCCL error: invalid usage"),
    ],
)
def test_other_errors_keep_their_traceback(monkeypatch, error):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert explain(error, ["fit"]) is None
