import pytest
import torch

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.lora import Lora
from lit_sft.models.recompute import MODES
from lit_sft.parallel.estimate import Shape
from tests import tiny

SAMPLES = tiny.expected("7b")[1]


LORA = Lora(targets="all", dropout=0.2)


def gradients_and_bytes_kept(path, mode, dtype=torch.float32):
    lm = CausalLM(path, LORA, dtype=dtype)
    lm.recompute = mode
    lm.choose_kernels(torch.device("cpu"))
    lm.load(torch.device("cpu"), lm.initial_adapter(0))
    tiny.disturb(lm)
    weights, kept = {p.untyped_storage().data_ptr() for p in lm.parameters()}, {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    # Two packs before any backward pass, as in a pipeline: each must get its own dropout again.
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = lm(tiny.noisy_pack(SAMPLES[:3])).sum() + lm(tiny.noisy_pack(SAMPLES[3:])).sum()
    return torch.autograd.grad(loss, list(lm.adapter.values())), sum(kept.values())


@pytest.mark.parametrize("kind", ["13b", "llama", "gpt2", "gemma2"])
def test_each_mode_keeps_less_and_gives_the_same_gradients(models, kind, tmp_path):
    path = models.get(kind) or tiny.other(kind, tmp_path)
    gradients, sizes = zip(*(gradients_and_bytes_kept(path, mode) for mode in MODES), strict=True)
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], atol=0, rtol=0)
    assert sizes[0] > sizes[1] > sizes[2] > sizes[3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "baichuan"])
def test_the_estimate_knows_what_a_layer_keeps(tmp_path, kind, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "head_dim": 64, "num_key_value_heads": 4}
    paths = [tiny.other(kind, tmp_path / str(n), **sizes, num_hidden_layers=n) for n in (2, 3)]
    two, three = (gradients_and_bytes_kept(path, "none", dtype)[1] for path in paths)
    shape = Shape.of(CausalLM(paths[0], LORA, dtype=dtype))
    guess = shape.kept_whole + shape.kept_attention + shape.kept_mlp
    tokens = sum(len(tiny.noisy_pack(part).ids) for part in (SAMPLES[:3], SAMPLES[3:]))
    # Each of the two packs also keeps the layer's adapter in half precision.
    copies = 0 if dtype == torch.float32 else 2 * shape.trained // shape.layers * shape.width
    assert guess * tokens + copies == pytest.approx(three - two, rel=0.15)
