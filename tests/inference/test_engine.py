"""Each request gets what transformers gives it alone, whatever else the engine is doing."""

import random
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
from tests.cases import spare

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
    options = request.settings.for_transformers()
    if not request.settings.do_sample:
        del options["top_k"]
    options["repetition_penalty"] = float(options["repetition_penalty"])
    ids = torch.tensor([request.prompt])
    torch.manual_seed(request.seed)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), eos_token_id=STOP, pad_token_id=0, **options
    )
    return [token for token in output[0, ids.size(1) :].tolist() if token not in STOP]


@pytest.mark.parametrize("name", ["13b", "llama", spare("qwen3_5_text"), "opt"])
def test_text_and_loss_under_any_capacity(models, tmp_path, name):
    path = models.get(name) or families.make(name, tmp_path)
    lm, plain = tiny.load(path).eval(), AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    given = samples(8 if lm.why_unpacked else 24)
    wanted = None
    for capacity in ({"rows": 1}, {"rows": 5}, {"tokens": 200, "pass_tokens": 33}, {}):
        requests = [Request(s, SETTINGS[n % 4], n, STOP) for n, s in enumerate(given)]
        tiny.engine(lm, SETTINGS[0], **capacity).run(requests)
        wanted = wanted or [by_transformers(plain, request) for request in requests]
        assert [request.tokens for request in requests] == wanted
        losses = torch.cat([request.losses for request in requests])
        torch.testing.assert_close(losses, lm(pack(given)), atol=1e-4, rtol=0)
    assert {request.finish_reason for request in requests} == {"stop", "length"}


@pytest.mark.parametrize("do_sample", [False, True])
def test_beams(models, do_sample):
    lm, plain = tiny.load(models["llama"]), AutoModelForCausalLM.from_pretrained(models["llama"])
    settings = Generation(6, do_sample, num_beams=2, repetition_penalty=1.5)
    requests = [Request(sample, settings, n, STOP) for n, sample in enumerate(samples(5))]
    state = torch.get_rng_state()
    tiny.engine(lm, settings).run(requests)
    assert torch.equal(state, torch.get_rng_state())
    assert [r.tokens for r in requests] == [by_transformers(plain, r) for r in requests]


def test_beams_end_when_all_their_clients_have_left(models):
    lm, settings = tiny.load(models["llama"]), Generation(50, num_beams=2)
    shapes, request = passes_of(lm), Request(tiny.sample([5], []), settings, stop=[1])
    lm.head.register_forward_hook(lambda *_: request.cancel())
    tiny.engine(lm, settings).run([request])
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
    tiny.engine(lm, Generation(), rows=2).run(requests)
    assert shapes == [[1, 8], *[[2, 1]] * 2, [1, 4], *[[2, 1]] * 3, *[[1, 1]] * 3]


def test_a_prefix_is_computed_once_also_after_its_request_has_finished(models):
    lm, system = tiny.load(models["13b"]), list(range(3, 103))
    shapes, engine = passes_of(lm), tiny.engine(lm, Generation(), rows=2)
    requests = [Request(tiny.sample([*system, n, n], []), Generation(n)) for n in (5, 3, 4)]
    engine.run(requests)
    first = requests[2]
    engine.run([Request(tiny.sample([*first.prompt, *first.tokens, 6], []), Generation(1))])
    # Only full pages are shared, which here hold the first 96 tokens.
    assert [tokens for _, tokens in shapes if tokens > 1] == [104, 102 - 96, 107 - 96]


def test_a_long_prompt_is_prefilled_in_chunks_between_decoding_steps(models):
    lm = tiny.load(models["13b"])
    engine = tiny.engine(lm, Generation(), pass_tokens=40)
    engine.add(Request(tiny.sample([5] * 3, []), Generation(6)))
    engine.step()
    shapes = passes_of(lm)
    engine.run([Request(tiny.sample(list(range(3, 103)), []), Generation(2))])
    assert shapes == [[1, 1], [1, 40], [1, 1], [1, 40], [1, 1], [1, 20], [2, 1], [1, 1]]


@pytest.mark.parametrize("name", ["13b", "llama", "opt"])
def test_log_probabilities_are_those_of_transformers(models, tmp_path, name):
    path = models.get(name) or families.make(name, tmp_path)
    lm, plain = tiny.load(path).eval(), AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    prompts = [sample.ids[: sample.prompt_length] for sample in samples(6)]
    requests = [
        Request(tiny.sample(ids[:1], ids[1:]), SETTINGS[3], n, STOP, top_logprobs=n)
        for n, ids in enumerate(prompts)
    ]
    for request in requests:  # the entire prompt is scored, and then continued
        request.sample.prompt_length = len(request.sample.ids)
    tiny.engine(lm, SETTINGS[0], pass_tokens=33).run(requests)
    for request in requests:
        scores = request.prompt_scores + request.scores
        ids = request.prompt[:1] + [each.token for each in scores]
        assert ids[: len(request.all_tokens)] == request.all_tokens
        wanted = plain(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        for each, row in zip(scores, wanted, strict=True):
            best = row.topk(request.top_logprobs)
            assert [token for token, _ in each.top] == best.indices.tolist()
            ours = [each.logprob, *(logprob for _, logprob in each.top)]
            assert ours == pytest.approx([row[each.token].item(), *best.values.tolist()], abs=1e-4)


def test_the_bias_and_both_penalties_follow_openais_formula(models):
    lm, plain = tiny.load(models["llama"]), AutoModelForCausalLM.from_pretrained(models["llama"])
    changes = {"logit_bias": {9: 9.0, 11: 8.0}, "frequency_penalty": 0.9, "presence_penalty": 1.5}
    request = Request(tiny.sample([9, 9, 5], []), Generation(25), **changes)
    tiny.engine(lm, Generation()).run([request])
    wanted = []
    for _ in range(25):
        logits = plain(torch.tensor([[9, 9, 5, *wanted]])).logits[0, -1]
        counts = torch.tensor(wanted, dtype=torch.long).bincount(minlength=len(logits))
        logits[[9, 11]] += torch.tensor([9.0, 8.0])
        wanted.append(int((logits - 0.9 * counts - 1.5 * (counts > 0)).argmax()))
    assert request.tokens == wanted
    assert 2 < wanted.count(9) < 15


def test_an_unpacked_model_writes_long_answers_in_rounds(tmp_path, monkeypatch):
    lm = tiny.load(families.make("opt", tmp_path)).eval()
    wanted, requests = (
        [Request(s, Generation(9 + n, True), n, [1]) for n, s in enumerate(samples(3))]
        for _ in range(2)
    )
    tiny.engine(lm, Generation()).run(wanted)
    monkeypatch.setattr("lit_sft.inference.engine.by_transformers._ROUND_TOKENS", 4)
    shapes = passes_of(lm)
    tiny.engine(lm, Generation()).run(requests)
    assert [r.tokens for r in requests] == [r.tokens for r in wanted]
    torch.testing.assert_close([r.losses for r in requests], [r.losses for r in wanted])
    assert [3, 1] in shapes  # their limits differ, and yet they run together


def test_a_cancelled_request_leaves_whether_it_runs_or_waits(models):
    engine = tiny.engine(tiny.load(models["llama"]), Generation(), rows=1)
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


@pytest.mark.parametrize("name", ["13b", "qwen3_5_text", "opt"])
@pytest.mark.parametrize("part", ["layer", "head"])
def test_when_memory_runs_out_fewer_requests_give_the_same_texts(models, tmp_path, name, part):
    lm = tiny.load(models.get(name) or families.make(name, tmp_path)).eval()
    given = samples(8)
    wanted, requests = (
        [Request(s, SETTINGS[n % 3], n, STOP) for n, s in enumerate(given)] for _ in range(2)
    )
    tiny.engine(lm, SETTINGS[0]).run(wanted)
    calls = count(1)  # the first pass fails, and some in the middle of the answers
    run_out_of_memory(lm.head if part == "head" else lm.layers[1], lambda _: next(calls) in FAILING)
    engine = tiny.engine(lm, SETTINGS[0])
    engine.run(requests)
    assert engine.capacity != tiny.engine(lm, SETTINGS[0]).capacity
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
    run_out_of_memory(lm.model.get_input_embeddings(), lambda ids: (ids == 95).sum() > 1)
    engine = tiny.engine(lm, Generation(4))
    with pytest.raises(RequestTooLarge, match="one prompt of 90 tokens"):
        engine.run(requests)
    engine.run([])
    assert [len(request.tokens) for request in requests] == [4, 0, 4]


def test_a_prompt_that_does_not_fit_one_pass_takes_smaller_chunks(models):
    lm, given = tiny.load(models["llama"]).eval(), [tiny.sample(list(range(3, 153)), [9, 2])]
    wanted = tiny.generate(lm, given, Generation(4), [])
    run_out_of_memory(lm.layers[0], lambda hidden: hidden.size(1) > 50)
    torch.testing.assert_close(tiny.generate(lm, given, Generation(4), []), wanted)


def test_scoring_splits_a_pack_that_does_not_fit(models):
    lm = tiny.load(models["llama"]).eval()
    given = [tiny.sample([5 + n] * 20, [9] * n + [2]) for n in range(5)]
    engine = tiny.engine(lm, Generation(4))
    wanted = engine.losses(given)
    run_out_of_memory(lm.layers[0], lambda hidden: hidden.size(1) > 50)
    torch.testing.assert_close(engine.losses(given), wanted)
    with pytest.raises(UserError, match="one sequence of 60 tokens"):
        engine.losses([tiny.sample([5] * 60, [2])])


@pytest.mark.parametrize("name", ["13b", "qwen3_5_text"])
def test_samples_of_one_prompt_compute_it_once_and_keep_their_own_texts(models, tmp_path, name):
    """One prompt ends at the end of a page, and the other takes two passes."""
    lm = tiny.load(models.get(name) or families.make(name, tmp_path)).eval()
    prompts = [tiny.sample(list(range(n, 2 * n)), []) for n in (32, 70)]
    settings = Generation(20, do_sample=True)

    def texts(**capacity):
        requests = [Request(p, settings, seed, STOP) for p in prompts for seed in range(4)]
        tiny.engine(lm, settings, **capacity).run(requests)
        return [request.written for request in requests]

    alone, prefilled = texts(rows=1), []

    def count(_embedding, arguments):
        if arguments[0].size(1) > 1:
            prefilled.append(arguments[0].numel())

    lm.model.get_input_embeddings().register_forward_pre_hook(count)
    assert texts(pass_tokens=64) == alone
    assert prefilled == [64, 38]
    assert len(set(map(tuple, alone))) == 8
