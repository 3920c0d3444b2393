"""The default precision on a GPU without bf16. The CPU stands in for that GPU."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch

from lit_sft import SFTModule
from lit_sft.__main__ import dispatch
from lit_sft.errors import UserError
from lit_sft.inference.engine.sampling import non_finite_output_error
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.model_source import ModelSource
from lit_sft.models import precision
from lit_sft.training.optim import FiniteGuard
from tests import tiny
from tests.python_job import PythonJob


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny.other("gemma3_text", tmp_path_factory.mktemp("gemma"))


@pytest.fixture
def gpu(monkeypatch):
    """Only the choice of a dtype sees this GPU, so all else still runs on the CPU."""
    dtype_of, state = precision.dtype_of, SimpleNamespace(has_bf16=False)

    def as_on_the_gpu(name, _device):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: state.has_bf16)
            return dtype_of(name, "cuda")

    monkeypatch.setattr(precision, "dtype_of", as_on_the_gpu)
    monkeypatch.setattr("lit_sft.training.trainer.dtype_of", as_on_the_gpu)
    return state


@pytest.mark.parametrize(
    ("kind", "has_bf16", "given", "dtype"),
    [
        *(
            (kind, False, None, torch.float32)
            for kind in ("gemma2", "gemma3", "gemma3n", "gemma4", "glm4", "gpt_oss", "qwen3_5")
        ),
        ("llama", False, None, torch.float16),
        ("gemma3", True, None, torch.bfloat16),
        ("gemma3", False, "16-mixed", torch.float16),
    ],
)
def test_the_config_alone_decides(gpu, tmp_path, kind, has_bf16, given, dtype):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    gpu.has_bf16 = has_bf16
    assert precision.dtype_for_model(str(tmp_path), given, "cuda") == dtype


def test_the_trainer_takes_fp32_for_gemma_and_says_so_once(gpu, python, gemma, logged):
    job = PythonJob(gemma, python.files)
    trainer, module = job.fit(max_epochs=None, max_steps=1)
    trainer.test(module, job.data())
    assert (trainer.precision, module.lm.dtype) == ("32-true", torch.float32)
    assert logged.text.count("so it runs in fp32") == 1

    other = python.module()
    trainer.test(other, python.data())
    assert (trainer.precision, other.lm.dtype) == ("16-mixed", torch.float16)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2"])
def test_each_strategy_takes_the_new_precision(gpu, python, gemma, strategy):
    trainer = python.ours(strategy=strategy, devices=2)
    assert trainer.precision == "16-mixed"
    trainer._choose_precision(SFTModule(gemma))
    assert trainer.precision == "32-true"


def test_chat_and_serve_take_fp32_for_gemma(gpu, gemma):
    assert (
        LoadedModel(ModelSource.resolve(None, None, gemma, None), "cpu").lm.dtype == torch.float32
    )


def test_plan_counts_with_the_dtype_that_fit_would_take(gpu, models, gemma, tmp_path, capsys):
    for model, dtype in ((gemma, "float32"), (models["llama"], "float16")):
        shutil.copy(f"{model}/config.json", tmp_path)
        dispatch(["plan", f"--model.name_or_path={tmp_path}", "--data.max_length=64", "--json"])
        assert json.loads(capsys.readouterr().out)["dtype"] == dtype


@pytest.mark.parametrize(("has_bf16", "advice"), [(True, "bf16-mixed"), (False, "32-true")])
def test_advice_after_an_overflow_suits_the_gpu(gpu, has_bf16, advice):
    gpu.has_bf16, device = has_bf16, torch.device("cuda")
    with pytest.raises(UserError, match=f"precision {advice}"):
        FiniteGuard(torch.float16, device).check(step=2, loss=math.nan, grad_norm=1)
    assert f"precision {advice}" in str(non_finite_output_error(device))
