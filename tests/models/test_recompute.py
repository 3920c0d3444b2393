import gc
import re
import weakref
from collections import Counter

import pytest
import torch

from lit_sft.models.building import (
    build_model,
    set_recompute,
)
from lit_sft.models.lora import Lora
from lit_sft.models.recompute import MODES
from lit_sft.parallel.estimate import ModelShape
from tests import tiny
from tests.launching import call_apart

SAMPLES = tiny.expected("7b")[1]


LORA = Lora(targets="all", dropout=0.2)


def gradients_and_bytes_kept(path, mode, dtype=torch.float32):
    lm = tiny.disturb(tiny.load(path, LORA, dtype=dtype))
    set_recompute(lm, mode)
    weights, kept = {p.untyped_storage().data_ptr() for p in lm.parameters()}, {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    # Two packs before any backward pass, as in a pipeline: each must get its own dropout again.
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = lm(tiny.training_pack(SAMPLES[:3])).sum() + lm(tiny.training_pack(SAMPLES[3:])).sum()
    return torch.autograd.grad(loss, list(lm.trainable.values())), sum(kept.values())


@pytest.mark.parametrize("kind", ["13b", "llama", "gpt2", "gemma2"])
def test_each_mode_keeps_less_and_gives_the_same_gradients(models, kind, tmp_path):
    path = models.get(kind) or tiny.other(kind, tmp_path)
    gradients, sizes = zip(*(gradients_and_bytes_kept(path, mode) for mode in MODES), strict=True)
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], atol=0, rtol=0)
    assert sizes[0] > sizes[1] > sizes[2]


def layer_inputs_kept(path):
    """For `full` and `offload`: how many hidden states the backward pass finds, and where."""
    from tests import simulation

    class Counting(simulation.Simulation):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(op, types, args, kwargs)
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                made.append(weakref.ref(result))
            return result

    made, kept = [], {}
    with simulation.Simulation():
        lm = tiny.load(path, LORA, device=simulation.DEVICE)
    with Counting():
        pack = tiny.training_pack(SAMPLES).to(simulation.DEVICE)
        for mode in ("full", "offload"):
            set_recompute(lm, mode)
            made.clear()
            loss = lm(pack).sum()
            gc.collect()
            shape = (1, len(pack.ids), lm.config.hidden_size)
            alive = {
                id(t): t for t in (ref() for ref in made) if t is not None and t.shape == shape
            }
            places = ["host" if t.device.type == "cpu" else "device" for t in alive.values()]
            kept[mode] = Counter(places)
            del loss, alive
    return kept


def test_offload_keeps_each_layers_input_on_the_host_and_not_on_the_device(models):
    """On a CPU both are one place, so this runs on the simulated device."""
    kept = call_apart(layer_inputs_kept, models["llama"])
    assert kept == {"full": {"device": 3}, "offload": {"host": 3}}


def test_a_mode_can_replace_another(models):
    lm = tiny.load(models["llama"], LORA)
    before = [type(module) for module in lm.modules()]
    for mode in ("selective", "full", "selective", "none"):
        set_recompute(lm, mode)
    assert [type(module) for module in lm.modules()] == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "baichuan", "gemma3_text", "mixtral"])
def test_the_estimate_knows_what_a_layer_keeps(tmp_path, kind, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "head_dim": 64, "num_key_value_heads": 4}
    paths = [tiny.other(kind, tmp_path / str(n), **sizes, num_hidden_layers=n) for n in (2, 3)]
    two, three = (gradients_and_bytes_kept(path, "none", dtype)[1] for path in paths)
    lm = build_model(paths[0], LORA, dtype=dtype)
    shape = ModelShape.of(lm)
    guess = shape.kept_whole + shape.kept_attention + shape.kept_mlp
    tokens = sum(len(tiny.training_pack(part).ids) for part in (SAMPLES[:3], SAMPLES[3:]))
    # Each of the two packs also keeps the layer's adapter in half precision, or its experts' B.
    reordered = sum(p.numel() for name, p in lm.added.items() if re.search("experts.*_B", name))
    copied = reordered if dtype == torch.float32 else shape.trained
    copies = 2 * copied // shape.layers * shape.width
    assert guess * tokens + copies == pytest.approx(three - two, rel=0.15)
