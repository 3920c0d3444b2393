import gc
import weakref
from collections import Counter

import pytest
import torch

from lit_sft.memory.replica import PackShape
from lit_sft.models.build import (
    set_recompute,
)
from lit_sft.models.generation import Generation
from lit_sft.models.nn import recompute
from lit_sft.models.nn.recompute import MODES
from lit_sft.models.tuning.lora import Lora
from tests import families, tiny
from tests.launching import call_apart
from tests.memory.test_tracing import real_peak
from tests.models.test_sharing import loss_and_gradients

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
        set_recompute(lm, mode, tiles=2 if mode == "full" else 1)
    assert [type(module) for module in lm.modules()] == before


@pytest.mark.parametrize("kind", ["13b", "gpt2", "gemma2", "qwen2_moe", "qwen3_5_text"])
def test_an_mlp_in_tiles_gives_the_same_losses_and_gradients(models, kind, tmp_path):
    lm = tiny.disturb(tiny.load(models.get(kind) or families.make(kind, tmp_path), LORA))
    # The last pack has fewer tokens than there are tiles.
    packs = [tiny.training_pack(SAMPLES[:1]), tiny.training_pack([tiny.sample([5], [6, 2])])]
    wanted = loss_and_gradients(lm, packs)
    for mode in MODES[1:]:
        set_recompute(lm, mode, tiles=3)
        torch.testing.assert_close(loss_and_gradients(lm, packs), wanted, atol=1e-5, rtol=1e-5)


def test_tiles_keep_the_mlps_activations_out_of_the_peak(tmp_path):
    path = tiny.other("llama", tmp_path, intermediate_size=1024, max_position_embeddings=1024)
    lm, peaks = tiny.load(path, LORA), []
    for tiles in (1, 8):
        set_recompute(lm, "full", tiles)
        peaks.append(real_peak(lm, PackShape(1024, 1024, 1024, 0.1)))
    assert peaks[1] < peaks[0] / 4


def test_a_long_prompts_mlp_is_tiled_too(models, monkeypatch):
    lm, rows = tiny.load(models["llama"]).eval(), []
    wanted = tiny.generate(lm, SAMPLES, Generation(4), [2])
    monkeypatch.setattr(recompute, "TILE", 7)
    set_recompute(lm, "none")
    lm.layers[0].mlp.down_proj.register_forward_hook(lambda *io: rows.append(io[-1].size(1)))
    torch.testing.assert_close(tiny.generate(lm, SAMPLES, Generation(4), [2]), wanted)
    assert max(rows) == 7
