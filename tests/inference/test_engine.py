"""Each request gets what transformers gives it alone, whatever else the engine is doing."""

import random
from dataclasses import asdict
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_sft.data.batches.packing import pack
from lit_sft.errors import UserError
from lit_sft.inference.engine.sampling import Sampler
from lit_sft.inference.request import Request, RequestTooLarge
from lit_sft.models.generation import Generation
from tests import families, tiny

STOP = list(range(0, tiny.VOCABULARY, 16))  # so that answers end at different lengths
FAILING = (1, 5, 14)
SETTINGS = [
    Generation(30),
    Generation(30, repetition_penalty=1.5, no_repeat_ngram_size=2),
    Generation(30, do_sample=True),
    Generation(9, do_sample=True, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=2),
]


def samples(number):
    """Prefixes of three texts, some with an end or an answer of their own, and some twice."""
    rng = random.Random(0)
    texts = [rng.choices(range(3, tiny.VOCABULARY), k=90) for _ in range(3)]
    return [
        tiny.sample(
            rng.choice(texts)[: rng.choice([1, 5, 40, 90])] + [7] * rng.randint(0, 2),
            [9, 8, 2][: rng.choice([0, 3])],
        )
        for _ in range(number)
    ]


def by_transformers(model, request):
    options = asdict(request.settings)
    if not request.settings.do_sample:
        del options["top_k"]
    options["repetition_penalty"] = float(options["repetition_penalty"])
    ids = torch.tensor([request.prompt])
    torch.manual_seed(request.seed)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), eos_token_id=STOP, pad_token_id=0, **options
    )
    return [token for token in output[0, ids.size(1) :].tolist() if token not in STOP]


@pytest.mark.parametrize("name", ["13b", "llama", "qwen3_5_text"])
def test_text_and_loss_under_any_capacity(models, tmp_path, name):
    path = models.get(name) or families.make(name, tmp_path)
    lm, plain = tiny.load(path).eval(), AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    given = samples(8 if lm.why_unpacked else 24)
    wanted = None
    for capacity in ({"rows": 1}, {"rows": 5}, {"tokens": 400}, {}):
        requests = [Request(s, SETTINGS[n % 4], seed=n) for n, s in enumerate(given)]
        tiny.engine(lm, SETTINGS[0], STOP, **capacity).run(requests)
        wanted = wanted or [by_transformers(plain, request) for request in requests]
        assert [request.tokens for request in requests] == wanted
        losses = torch.cat([request.losses for request in requests])
        torch.testing.assert_close(losses, lm(pack(given)), atol=1e-4, rtol=0)
    assert {request.finish_reason for request in requests} == {"stop", "length"}


@pytest.mark.parametrize("do_sample", [False, True])
def test_beams(models, do_sample):
    lm, plain = tiny.load(models["llama"]), AutoModelForCausalLM.from_pretrained(models["llama"])
    settings = Generation(6, do_sample, num_beams=2, repetition_penalty=1.5)
    requests = [Request(sample, settings, seed=n) for n, sample in enumerate(samples(5))]
    state = torch.get_rng_state()
    tiny.engine(lm, settings, STOP).run(requests)
    assert torch.equal(state, torch.get_rng_state())
    assert [r.tokens for r in requests] == [by_transformers(plain, r) for r in requests]


def test_beams_end_when_all_their_clients_have_left(models):
    lm, settings = tiny.load(models["llama"]), Generation(50, num_beams=2)
    shapes, request = passes_of(lm), Request(tiny.sample([5], []), settings)
    lm.head.register_forward_hook(lambda *_: request.cancel())
    tiny.engine(lm, settings, [1]).run([request])
    assert len(shapes) == 1


def passes_of(lm):
    """The shape of each pass from now on: [1, tokens] over prompts, and [rows, 1] to decode."""
    shapes = []
    embedding = lm.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: shapes.append(list(ids[0].shape)))
    return shapes


def test_a_request_joins_when_another_has_finished(models):
    lm = tiny.load(models["llama"])
    shapes = passes_of(lm)
    requests = [Request(tiny.sample([n] * 4, []), Generation(n)) for n in (9, 3, 4)]
    tiny.engine(lm, Generation(), [], rows=2).run(requests)
    assert shapes == [[1, 8], *[[2, 1]] * 2, [1, 4], *[[2, 1]] * 3, *[[1, 1]] * 3]


def test_a_prefix_is_computed_once_also_after_its_request_has_finished(models):
    lm, system = tiny.load(models["13b"]), list(range(3, 103))
    shapes, engine = passes_of(lm), tiny.engine(lm, Generation(), [], rows=2)
    requests = [Request(tiny.sample([*system, n, n], []), Generation(n)) for n in (5, 3, 4)]
    engine.run(requests)
    first = requests[2]
    engine.run([Request(tiny.sample([*first.prompt, *first.tokens, 6], []), Generation(1))])
    assert [tokens for _, tokens in shapes if tokens > 1] == [104, 2, 2]


def test_the_cache_stays_within_its_capacity(models):
    engine = tiny.engine(tiny.load(models["llama"]), Generation(), [], tokens=600)
    for sample in samples(30):
        engine.add(Request(sample, Generation(random.Random(len(sample.ids)).choice([2, 90]))))
    sizes, rows = set(), set()
    while engine.is_busy():
        engine.step()
        sizes.add(engine._cache.ids.size)
        rows.add(len(engine.running))
    assert max(rows) > 3
    assert max(sizes) <= 600 + 16 * max(rows)  # a row's length is rounded up


def test_a_cancelled_request_leaves_whether_it_runs_or_waits(models):
    engine = tiny.engine(tiny.load(models["llama"]), Generation(), [], rows=1)
    running, waiting, last = (Request(tiny.sample([5], []), Generation(9)) for _ in range(3))
    for request in (running, waiting, last):
        engine.add(request)
    engine.step()
    running.cancel()
    waiting.cancel()
    assert engine.step() == [waiting, running]
    engine.run([])
    assert [len(request.tokens) for request in (running, waiting, last)] == [1, 0, 9]


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[3]])
def test_output_that_is_not_finite_is_refused(models, settings):
    lm = tiny.load(models["llama"])
    lm.head.weight.data[5] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        tiny.generate(lm, samples(2), settings, STOP)


def run_out_of_memory(module, is_too_much):
    def strike(_module, inputs):
        if is_too_much(inputs[0]):
            raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")

    return module.register_forward_pre_hook(strike)


@pytest.mark.parametrize("name", ["13b", "qwen3_5_text"])
@pytest.mark.parametrize("part", ["layer", "head"])
def test_when_memory_runs_out_fewer_requests_give_the_same_texts(models, tmp_path, name, part):
    lm = tiny.load(models.get(name) or families.make(name, tmp_path)).eval()
    given = samples(8)
    wanted, requests = (
        [Request(s, SETTINGS[n % 3], seed=n) for n, s in enumerate(given)] for _ in range(2)
    )
    tiny.engine(lm, SETTINGS[0], STOP).run(wanted)
    calls = count(1)  # the first pass fails, and some in the middle of the answers
    run_out_of_memory(lm.head if part == "head" else lm.layers[1], lambda _: next(calls) in FAILING)
    engine = tiny.engine(lm, SETTINGS[0], STOP)
    engine.run(requests)
    assert engine.capacity.rows < 8
    assert [request.tokens for request in requests] == [request.tokens for request in wanted]
    torch.testing.assert_close([r.losses for r in requests], [r.losses for r in wanted])


def test_a_draw_that_ran_out_of_memory_is_made_again_alike(models, monkeypatch):
    lm = tiny.load(models["llama"]).eval()
    wanted, _ = tiny.generate(lm, samples(4), SETTINGS[2], STOP)
    noise, calls = Sampler._noise, count(1)

    def failing(*arguments):
        result = noise(*arguments)
        if next(calls) == 7:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(Sampler, "_noise", failing)
    assert tiny.generate(lm, samples(4), SETTINGS[2], STOP)[0] == wanted


def test_a_request_that_cannot_fit_alone_fails_alone(models):
    lm = tiny.load(models["llama"]).eval()
    requests = [Request(tiny.sample([5 + n] * n, []), Generation(4)) for n in (3, 90, 4)]
    run_out_of_memory(lm.layers[0], lambda hidden: hidden.size(1) > 50)
    engine = tiny.engine(lm, Generation(4), [])
    with pytest.raises(RequestTooLarge, match="one prompt of 90 tokens"):
        engine.run(requests)
    engine.run([])
    assert [len(request.tokens) for request in requests] == [4, 0, 4]


def test_scoring_splits_a_pack_that_does_not_fit(models):
    lm = tiny.load(models["llama"]).eval()
    given = [tiny.sample([5 + n] * 20, [9] * n + [2]) for n in range(5)]
    engine = tiny.engine(lm, Generation(4), [])
    wanted = engine.losses(given)
    run_out_of_memory(lm.layers[0], lambda hidden: hidden.size(1) > 50)
    torch.testing.assert_close(engine.losses(given), wanted)
    with pytest.raises(UserError, match="one sequence of 60 tokens"):
        engine.losses([tiny.sample([5] * 60, [2])])
