import numpy as np
import pytest
import torch

from lit_sft.errors import UserError
from lit_sft.models.build import (
    ModelSpec,
    build_model,
    initial_values,
)
from lit_sft.models.nn.lora import KeyedDropout
from lit_sft.models.nn.token_context import TokenContext
from lit_sft.models.tuning.lora import Lora
from lit_sft.storage.adapter import read_adapter
from tests import tiny

START = str(tiny.ASSETS / "small-13b/adapter-start")


def test_targets(models):
    def targets(model, given):
        return build_model(ModelSpec(models[model], Lora(targets=given))).tuning["target_modules"]

    assert targets("13b", None) == ["W_pack"]
    assert targets("llama", None) == ["k_proj", "q_proj", "v_proj"]
    assert targets("13b", "all") == ["W_pack", "down_proj", "gate_proj", "o_proj", "up_proj"]
    with pytest.raises(UserError, match=r"'q_proj' is not a linear layer.*W_pack"):
        targets("13b", "o_proj,q_proj")
    with pytest.raises(UserError, match="'lm_head' is not a linear layer"):
        targets("13b", ["lm_head"])


def test_the_start_depends_on_the_seed_alone(models):
    lm = build_model(ModelSpec(models["13b"], Lora()))
    first = initial_values(lm, 1)
    torch.manual_seed(7)
    assert tiny.distance(first, initial_values(lm, 1)) == 0
    assert tiny.distance(first, initial_values(lm, 2)) > 0.01


def test_an_adapter_with_other_names_is_refused(models):
    adapter = read_adapter(START)
    adapter.tensors = {key.replace("model.model", "model"): t for key, t in adapter.tensors.items()}
    with pytest.raises(UserError, match=r"does not fit this model: it lacks base_model"):
        build_model(ModelSpec(models["13b"], Lora()), adapter)


def test_an_adapter_of_another_model_is_refused(models):
    with pytest.raises(UserError, match="does not fit this model"):
        build_model(ModelSpec(models["llama"], Lora()), read_adapter(START))


def test_settings_that_an_adapter_would_override_are_refused(models):
    with pytest.raises(UserError, match=r"model\.lora\.rank is 4, but the adapter .* has 8"):
        build_model(ModelSpec(models["13b"], Lora(rank=4)), read_adapter(START))


def test_dropout_has_its_rate_and_no_pattern():
    current = TokenContext()
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, 20000, dtype=np.int32)
    with current.using(torch.from_numpy(keys)):
        one, two = (KeyedDropout(0.1, 64, name, current)(torch.ones(20000, 64)) for name in "ab")
    assert one.mean().item() == pytest.approx(1, abs=0.002)
    assert ((one == 0).float().mean(0) - 0.1).abs().max() < 0.01
    assert (torch.corrcoef(torch.cat([one, two], 1).T) - torch.eye(128)).abs().max() < 0.05
