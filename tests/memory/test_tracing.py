"""The trace against the peak that torch's profiler sees in the CPU's allocator."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.profiler import profile

from lit_sft import SFTModule
from lit_sft.memory.replica import PackShape
from lit_sft.memory.tracing import Tracer
from lit_sft.models.build import ModelSpec, build_model, set_recompute
from lit_sft.models.nn.answers import Answers
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import cpu_matmul
from lit_sft.parallel.dims import ParallelDims
from tests import families, tiny
from tests.extensions import Smoothed

CPU, ONE = torch.device("cpu"), ParallelDims()
LORA = Lora(targets="all", dropout=0.1)
SIZES = {
    **{"hidden_size": 128, "intermediate_size": 352, "head_dim": 32, "num_hidden_layers": 8},
    **{"max_position_embeddings": 4096, "vocab_size": 1000},
}
WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 4}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"] * 4,
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 32},
    **{"linear_num_value_heads": 4, "linear_value_head_dim": 32},
}
MODELS = {
    "baichuan": {"max_position_embeddings": None, "num_key_value_heads": 4},
    "llama": {},
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
    "qwen3_5_text": RECURRENT,
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    # Families that lit_sft does not know
    "mpt": {"max_seq_len": 512},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
PACK, ONE_SEQUENCE = PackShape(768, 800, 300, 0.5), PackShape(512, 512, 512, 0.5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")

    def path(kind):
        if not (folder / kind).exists():
            tiny.other(kind, folder / kind, **SIZES | MODELS[kind])
        return str(folder / kind)

    return path


def real_peak(lm, shape, loss=Answers.cross_entropy, gradients=True):
    """Of a pack that is not the step's first, so the parameters have their gradients."""
    pack = shape.example()
    pack.ids.random_(0, tiny.VOCABULARY, generator=torch.Generator().manual_seed(0))
    for parameter in lm.trainable.values():
        parameter.grad = torch.zeros_like(parameter)
    with (
        lm.train(gradients).adapter_cast_once(),
        torch.set_grad_enabled(gradients),
        cpu_matmul.at_full_speed(CPU, lm.dtype),
        profile(profile_memory=True) as profiler,
    ):
        total = loss(lm.answers(pack)).sum()
        if gradients:
            total.backward()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def tracer_of(path, method=LORA, dtype=torch.float32, device=CPU):
    return Tracer(partial(build_model, ModelSpec(path, method), dtype=dtype), device)


@pytest.mark.parametrize(
    ("kind", "mode", "dtype", "method"),
    [
        *((kind, "none", torch.float32, LORA) for kind in MODELS),
        ("baichuan", "selective", torch.bfloat16, LORA),
        ("gemma2", "full", torch.bfloat16, LORA),
        ("qwen3_5_text", "full", torch.bfloat16, LORA),
        ("llama", "none", torch.bfloat16, Full()),
        ("llama", "none", torch.float32, Full(("embed_tokens", "layers.[0-3]"))),
        ("baichuan", None, torch.float32, LORA),
    ],
)
def test_the_trace_is_within_a_tenth_of_the_real_peak(model, kind, mode, dtype, method):
    lm, tracer = tiny.load(model(kind), method, dtype=dtype), tracer_of(model(kind), method, dtype)
    set_recompute(lm, mode or "none")
    shape = ONE_SEQUENCE if lm.why_unpacked else PACK
    traced = tracer.trace(ONE, shape, mode).peak
    assert tracer.model_problem is None
    assert traced == pytest.approx(real_peak(lm, shape, gradients=bool(mode)), rel=0.1)


@pytest.mark.parametrize("kind", ["baichuan", "gemma2"])
@pytest.mark.parametrize("mode", ["none", "full"])
def test_the_same_for_a_record_of_many_blocks_and_tiles(model, kind, mode):
    lm, shape = tiny.load(model(kind), LORA), PackShape(1536, 1536, 1536, 0.5)
    set_recompute(lm, mode, tiles=3)
    traced = tracer_of(model(kind)).trace(ONE, shape, mode, tiles=3).peak
    assert traced == pytest.approx(real_peak(lm, shape), rel=0.1)


def test_a_loss_that_calls_logits_is_counted(tmp_path):
    path = tiny.other("llama", tmp_path, **SIZES | {"vocab_size": 16000})
    module, build = Smoothed(path), partial(build_model, ModelSpec(path, LORA))
    traced = Tracer(build, CPU, module.loss_to_trace()).trace(ONE, PACK, "none").peak
    real = real_peak(tiny.load(path, LORA), PACK, module.compute_loss)
    assert traced == pytest.approx(real, rel=0.1)
    assert (
        traced
        > 1.2 * Tracer(build, CPU, SFTModule(path).loss_to_trace()).trace(ONE, PACK, "none").peak
    )


class Stateful(SFTModule):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("class_weights", torch.ones(SIZES["vocab_size"]))
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.seen, self.counts = 0, [], torch.zeros(1)

    def compute_loss(self, answers):
        losses = answers.cross_entropy() * self.class_weights[answers.targets]
        self.calls += 1
        self.counts += 1
        self.seen.append(losses)
        self.total += losses.detach().sum()
        self.log("mine", losses.mean())
        kept = losses[answers.targets > 3]  # whose shape depends on the data
        return losses * (torch.rand(()) + random.random()) + 0 * kept.sum()


def test_tracing_leaves_the_users_module_as_it_was(model):
    module = Stateful(model("llama"))
    tracer = Tracer(partial(tiny.empty_model, module), CPU, module.loss_to_trace())
    before = torch.get_rng_state(), random.getstate()
    assert tracer.trace(ONE, PACK, "none").peak
    assert (tracer.loss_problem, tracer.model_problem) == (None, None)
    assert (module.calls, module.seen, module.total.item(), module.counts.item()) == (0, [], 0, 0)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert module.lm is None


class ReadsValues(SFTModule):
    def compute_loss(self, answers):
        losses = answers.cross_entropy()
        return losses / max(1.0, losses.mean().item())


def test_a_loss_that_reads_values_is_sized_as_one_that_calls_logits(tmp_path):
    path = tiny.other("llama", tmp_path, **SIZES | {"vocab_size": 16000})
    tracer = Tracer(
        partial(build_model, ModelSpec(path, LORA)), CPU, ReadsValues(path).loss_to_trace()
    )

    def from_logits(answers):
        return torch.nn.functional.cross_entropy(answers.logits(), answers.targets)

    real = real_peak(tiny.load(path, LORA), PACK, from_logits)
    assert tracer.trace(ONE, PACK, "none").peak == pytest.approx(real, rel=0.1)
    assert tracer.loss_problem
    assert tracer.model_problem is None


@pytest.mark.parametrize("name", [*families.PACKED, *families.UNPACKED])
def test_each_family_can_be_traced_for_a_gpu(name, tmp_path):
    path = families.make(name, tmp_path)
    lora = Lora(targets="in_proj") if name == "mamba" else LORA
    tracer = tracer_of(path, lora, torch.bfloat16, torch.device("cuda"))
    shape = PackShape(64, 64, 64)
    peaks = [tracer.trace(ONE, shape, mode).peak for mode in ("none", None)]
    assert tracer.model_problem is None
    assert peaks[0] > peaks[1] > 0


def test_tensor_parallelism_splits_the_blocks_and_with_sequence_all_else(model):
    tracer = tracer_of(model("baichuan"))
    splits = (ONE, ParallelDims(tensor=4), ParallelDims(tensor=4, sequence=True))
    unsharded, by_tensor, by_sequence = (
        tracer.trace(dims, PACK, "full").kept[3] for dims in splits
    )
    assert unsharded == by_tensor == 4 * by_sequence == 4 * PACK.tokens * SIZES["hidden_size"]
    unsharded, by_tensor = (tracer.trace(dims, PACK, "none").kept[3] for dims in splits[:2])
    assert unsharded / 4 < by_tensor < unsharded / 2


@pytest.mark.parametrize("kind", ["baichuan", "gemma2", "llama"])
@pytest.mark.parametrize("gradients", [True, False])
def test_real_memory_is_linear_in_the_length(kind, gradients, tmp_path):
    """With ALiBi, with a window and a soft cap, and with a last layer that has fewer queries."""
    changes = MODELS[kind] | {"num_hidden_layers": 2, "layer_types": WINDOWS["layer_types"][:2]}
    lm = tiny.load(tiny.other(kind, tmp_path, **changes), LORA)
    short, long = (real_peak(lm, PackShape(n, n, n, 0.5), gradients=gradients) for n in (768, 3072))
    assert long < 4.4 * short
