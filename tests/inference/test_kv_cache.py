"""The paged cache gives each request its own text, and its memory follows the tokens held."""

import random
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from lit_sft.inference.request import Request
from lit_sft.models.generation import Generation
from lit_sft.ops.paged_attention import PAGE
from tests import tiny

TEXTS = [random.Random(n).choices(range(3, tiny.VOCABULARY), k=100) for n in range(2)]
# A prefix of one of two texts, which may end at a page's edge, and then perhaps a token of its own
PROMPTS = st.builds(
    lambda text, length, end: (*text[:length], *end),
    st.sampled_from(TEXTS),
    st.sampled_from([1, 9, PAGE, PAGE + 1, 3 * PAGE - 1, 100]),
    st.sampled_from([(), (7,)]),
)
ARRIVALS = st.tuples(st.just("add"), st.tuples(PROMPTS, st.sampled_from([1, 3, 18, 80])))
STEPS, DEPARTURES = (st.tuples(st.just(kind), st.integers(0, 9)) for kind in ("step", "cancel"))


@pytest.fixture(scope="module")
def lm(models):
    return tiny.load(models["13b"]).eval()


@pytest.fixture(scope="module")
def alone(models):
    plain = AutoModelForCausalLM.from_pretrained(models["13b"], dtype="float32")

    @cache
    def greedy(prompt):
        ids = torch.tensor([prompt])
        options = {
            "max_new_tokens": 80,
            "eos_token_id": None,
            "do_sample": False,
            "repetition_penalty": 1.0,
        }
        output = plain.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return output[0, len(prompt) :].tolist()

    return greedy


@settings(max_examples=40)
@given(
    events=st.lists(ARRIVALS | ARRIVALS | STEPS | DEPARTURES, min_size=4, max_size=16),
    rows=st.integers(1, 6),
    tokens=st.sampled_from([192, 256, 10_000]),
    pass_tokens=st.sampled_from([32, 45, 1000]),
)
def test_any_arrivals_and_departures(lm, alone, events, rows, tokens, pass_tokens):
    engine, requests = tiny.engine(lm, Generation(), rows, tokens, pass_tokens), []
    for kind, value in events:
        if kind == "add":
            requests.append(Request(tiny.sample(list(value[0]), []), Generation(value[1])))
            engine.add(requests[-1])
        elif kind == "step":
            for _ in range(value):
                engine.step()
        elif requests:
            requests[value % len(requests)].cancel()
    while engine.is_busy():
        engine.step()
        assert engine.cache.size <= tokens // PAGE + 1  # a page may be held while it is copied
    for request in requests:
        length = len(request.tokens) if request.finish_reason == "cancelled" else request.max_tokens
        assert request.tokens == alone(tuple(request.prompt))[:length]
    assert engine.cache.held_pages == 0


def test_a_request_that_loses_its_place_continues_its_own_text(lm, alone):
    requests = [Request(tiny.sample(text[:9], []), Generation(80)) for text in TEXTS]
    engine = tiny.engine(lm, Generation(), tokens=10 * PAGE)
    for request in requests:
        engine.add(request)
    rows = []
    while engine.is_busy():
        engine.step()
        rows.append((len(engine.running), len(engine.waiting)))
    assert rows.index((2, 0)) < rows.index((1, 1))
    assert [request.tokens for request in requests] == [alone(tuple(t[:9])) for t in TEXTS]


def stored_tokens(engine):
    keys, _ = engine.cache.layer(engine.lm.layers[0].self_attn)
    return (len(keys) - 1) * PAGE


def short_requests(count):
    return [Request(tiny.sample([3 + n] * 5, []), Generation(4)) for n in range(count)]


def test_a_long_request_costs_its_own_length_and_only_for_a_while(tmp_path):
    lm = tiny.load(tiny.other("llama", tmp_path, max_position_embeddings=2000))
    engine = tiny.engine(lm, Generation())
    engine.run(short_requests(31))
    engine.run([Request(tiny.sample([5] * 1500, []), Generation(4))])
    assert 1500 < stored_tokens(engine) < 1.3 * 1500
    for request in short_requests(70):
        engine.run([request])
    assert stored_tokens(engine) < 400


def test_a_shared_prefix_is_stored_once(lm):
    engine = tiny.engine(lm, Generation(), pass_tokens=100)
    for own in range(3, 23):
        engine.add(Request(tiny.sample([*TEXTS[0][: 6 * PAGE], own], []), Generation(15)))
    while len(engine.running) < 20:
        engine.step()
    assert engine.cache.held_pages == 6 + 20
    assert stored_tokens(engine) < 1.3 * 26 * PAGE


def test_a_pool_that_has_room_from_the_start_is_never_moved(lm):
    """On a GPU, each move would make all CUDA graphs useless."""
    engine = tiny.engine(lm, Generation())
    engine.cache.least_pages = 8 * 6
    engine.run(Request(tiny.sample(TEXTS[0][:20], []), Generation(70)) for _ in range(8))
    assert (engine.cache.size, engine.cache.resizes) == (48, 1)
