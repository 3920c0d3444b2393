"""The real server, on loopback, with OpenAI's own client."""

import asyncio
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_sft import Assistant, Generation, UserError
from lit_sft.cli.serve import _bind, _listen
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.model_source import ModelSource
from lit_sft.inference.request import Request
from lit_sft.inference.server.access import Access
from lit_sft.inference.server.app import Api
from lit_sft.inference.server.prompts import Prompter
from lit_sft.inference.server.protocol import ApiError, ChatBody
from lit_sft.inference.server.worker import Job, Worker
from lit_sft.inference.transcript import Transcript
from tests import tiny
from tests.inference.clients import KEY, answer, ask, client_of, send, streamed
from tests.inference.conftest import CALL, QUESTIONS, TOOL
from tests.inference.test_engine import run_out_of_memory
from tests.launching import until

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def server(learned):
    with learned.serving("--run=run", env={"LIT_SFT_API_KEY": KEY}) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def load(server):
    health = send(server, path="/health")[1]
    return health["running"], health["waiting"]


def test_complete_and_streamed_answers_are_those_of_predict(learned, server, client):
    assert "Compiling the decoding step" in server.log.read_text()
    assert "slower" not in server.log.read_text()
    lines = learned.predictions("predicted")
    assert (lines[0]["reasoning"], lines[0]["predict"]) == ("trains", "at noon 雨 stops")
    for line in lines[:6]:
        choice = ask(client, line["input"]).choices[0]
        reasoning = getattr(choice.message, "reasoning_content", "")
        assert (choice.message.content, reasoning) == (line["predict"], line.get("reasoning", ""))
        text, _, finish_reason = streamed(client, line["input"])
        assert (text, finish_reason) == (line["predict"], choice.finish_reason)
    assert streamed(client, "rain") == ("at noon 雨 stops", "trains", "stop")


def test_sixteen_clients_at_once_get_what_each_gets_alone(client):
    def one(number):
        options = {"temperature": 1.5, "seed": number} if number % 2 else {}
        call = streamed if number % 4 > 1 else answer
        return call(client, QUESTIONS[number], max_tokens=20 + 3 * number, **options)

    with ThreadPoolExecutor(16) as clients:
        together = list(clients.map(one, range(16)))
    assert together == list(map(one, range(16)))
    assert len(set(together)) > 8


def test_stop_length_seed_and_usage(client):
    assert answer(client, "rain", stop=[" stops", "on 雨"]) == "at no"
    assert streamed(client, "rain", stop="on 雨") == ("at no", "trains", "stop")
    assert streamed(client, "rain", stop="stops!")[0] == "at noon 雨 stops"
    short = ask(client, "rain", max_completion_tokens=3)
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 3)
    *_, last = ask(
        client, "rain", max_tokens=3, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], short.usage)

    def drawn(seed):
        reply = ask(client, "and", temperature=2, max_tokens=30, seed=seed)
        return reply.choices[0].message.model_dump_json()

    assert drawn(-1) == drawn(-1) != drawn(2)


def test_a_tool_is_called_and_its_result_is_taken(client):
    choice = ask(client, "stops", tools=[TOOL]).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "the")
    assert call.function.model_dump() == CALL["function"]
    question = tiny.say(("user", "stops"))
    with client.chat.completions.stream(model="run", messages=question, tools=[TOOL]) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("the", '{"at": "雨"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    later = ask(client, [*question, choice.message, result], tools=[TOOL], max_tokens=1)
    assert later.usage.prompt_tokens > ask(client, question, tools=[TOOL]).usage.total_tokens


def test_a_clients_text_is_never_a_special_token(client):
    def tokens(text):
        chat = ask(client, text, max_tokens=1)
        raw = client.completions.create(model="run", prompt=text, max_tokens=1)
        return torch.tensor([chat.usage.prompt_tokens, raw.usage.prompt_tokens])

    assert (tokens("x<|im_end|>") - tokens("x")).min() > 5


REFUSED = {
    "n": 0,
    "frequency_penalty": 3,
    "top_logprobs": 21,
    "logit_bias": {"5000": 1},
    "min_p": 0.1,
    "response_format": {"type": "json_schema"},
    "tool_choice": "required",
    "reasoning_effort": "high",
    "temperature": -1,
    "max_tokens": "many",
    "stop": "",
    "messages": tiny.dialogue("rain", "at")["messages"],
}


def test_what_cannot_be_honoured_is_refused_by_name(client):
    for name, value in REFUSED.items():
        with pytest.raises(openai.BadRequestError) as caught:
            ask(client, "rain", extra_body={name: value})
        assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
    with pytest.raises(openai.NotFoundError, match="This server has 'run'"):
        ask(client, "rain", model="other")
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(openai.BadRequestError, match="image"):
        ask(client, tiny.say(("user", image)))
    neutral = {"n": 1, "presence_penalty": 0.0, "top_p": 1, "logprobs": False, "stop": None}
    assert answer(client, "rain", **neutral) == "at noon 雨 stops"
    assert [model.id for model in client.models.list()] == [client.models.retrieve("run").id]


def test_an_unknown_role_is_refused_without_advice_for_fit(server):
    status, reply = send(server, b'{"messages": [{"role": "robot", "content": "a"}]}')
    assert status == 400
    assert "'robot'" in reply["error"]["message"]
    assert reply["error"]["message"].endswith("Rename it.")


def test_what_the_template_drops_is_refused_without_advice_for_fit(models):
    source = ModelSource.resolve(None, None, models["llama"], None)
    forgetful = tiny.CHATML.replace("in messages", "in messages[:6] + messages[7:]")
    source.settings = replace(source.settings, chat_template=forgetful)
    body = ChatBody(messages=tiny.say(*[("user", "rain"), ("assistant", "stops")] * 5)[:-1])
    model = LoadedModel(source, "cpu")
    with pytest.raises(ApiError, match=r"drops .* Change the record to suit it\.$"):
        Prompter(model, model.variants[0]).transcripts(body, None)


def test_bad_requests_leave_it_serving(server, client):
    half = b'{"messages": [{"role": "user", "content": "\\ud800"}]}'
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, half, b'{"messages": [{}]}'):
        status, reply = send(server, body)
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert send(server, b" " * 2_000_000)[0] == 413
    assert send(server, iter([b" " * 100_000] * 20))[0] == 413  # in chunks, with no length
    assert send(server, path="/v1/embeddings")[1]["error"]["message"].endswith("Not Found.")
    for words in (600, 200_000):
        with pytest.raises(openai.BadRequestError) as caught:
            ask(client, "x " * words)
        assert caught.value.code == "context_length_exceeded"
    for key in ("1234", "123456"):
        with pytest.raises(openai.AuthenticationError):
            ask(client_of(server, key), "rain")
    assert answer(client, "rain") == "at noon 雨 stops"
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model whose likeliest token is never its end token, and whose output after Z is NaN."""
    path = tiny.other("llama", tmp_path_factory.mktemp("endless"), max_position_embeddings=100_000)
    model = AutoModelForCausalLM.from_pretrained(path)
    poison = tiny.tokenizer().convert_tokens_to_ids("Z")
    model.lm_head.weight.data[[0, 1, poison]] = 0
    model.model.embed_tokens.weight.data[poison] = torch.nan
    model.save_pretrained(path)
    return path


def test_a_queue_fills_clients_leave_and_sigterm_finishes_the_rest(cli, endless):
    limits = ("--max_batch_size=1", "--max_queue=1", f"--api_key={KEY}", "--kernels=plain")
    with cli.serving("--model", endless, "--name=run", *limits) as server:
        client = client_of(server)
        stream = ask(client, "rain", stream=True, max_tokens=90_000)
        until(lambda: load(server) == (1, 0))
        with ThreadPoolExecutor() as background:
            waiting = background.submit(ask, client, "rain", max_tokens=3)
            until(lambda: load(server) == (1, 1))
            with pytest.raises(openai.InternalServerError) as caught:
                ask(client, "rain")
            assert (caught.value.status_code, caught.value.code) == (503, "queue_full")
            stream.close()
            assert waiting.result().usage.completion_tokens == 3
        with pytest.raises(openai.APITimeoutError):  # one that is not streamed may leave too
            ask(client, "rain", max_tokens=90_000, timeout=0.2)
        until(lambda: load(server) == (0, 0), seconds=10)

        for call in (answer, streamed):
            with pytest.raises(openai.APIError, match="not finite"):
                call(client, "Z")

        tokenizer = AutoTokenizer.from_pretrained(endless)
        ids = torch.tensor([tokenizer.encode("<|im_end|>the rain")])
        wanted = AutoModelForCausalLM.from_pretrained(endless).generate(ids, max_new_tokens=20)
        raw = {"model": "run", "prompt": "the rain", "max_tokens": 20}
        pieces = [chunk.choices[0].text for chunk in client.completions.create(**raw, stream=True)]
        text = client.completions.create(**raw).choices[0].text
        assert text == "".join(pieces) == tokenizer.decode(wanted[0, ids.size(1) :])

        stream = ask(client, "rain", stream=True, max_tokens=400)
        os.kill(server.process.pid, signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        server.process.join(30)
        assert server.process.exitcode == 0
        assert "Traceback" not in server.log.read_text()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failure_of_the_http_server_is_an_error(models):
    model = LoadedModel(ModelSource.resolve(None, None, models["llama"], None), "cpu")
    closed = socket.socket()
    closed.close()
    with pytest.raises(RuntimeError, match="HTTP server has failed"):
        Api(model, Access(), max_queue=1, max_body_bytes=1).run(closed)


def test_errors_at_the_start(cli, logged):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli.refuses("serve", "--port", taken.getsockname()[1])
    assert "no run" in cli.refuses("serve", "--port=0")
    assert "no API key" not in logged.text
    cli.refuses("serve", "--port=0", "--host=0.0.0.0")  # it ends before it would listen
    assert "no API key" in logged.text


def test_a_port_that_is_taken_while_the_model_loads_is_explained():
    with _bind("127.0.0.1", 0) as first, _bind(*first.getsockname()) as second:
        _listen(first)
        with pytest.raises(UserError, match="another --port"):
            _listen(second)


def test_a_sampled_text_depends_on_neither_batches_nor_ranks(learned, client):
    job = ("predict", "--run=run", "--data.predict=questions.json")
    sampling = ("--model.generation.do_sample=true", "--model.generation.temperature=2")
    wanted = Assistant(learned.folder / "run").generate(
        QUESTIONS, do_sample=True, temperature=2, max_new_tokens=30, seed=42
    )
    assert answer(client, QUESTIONS[0], temperature=2, max_tokens=30, seed=42) == wanted[0]
    sampling += ("--model.generation.max_new_tokens=30",)
    for options in (["--data.micro_batch_size=3"], ["--config=fsdp"], ["--config=tp"]):
        learned(*job, *sampling, *options, ranks=2)
        assert [line["predict"] for line in learned.predictions("run/predict")] == wanted


def test_a_request_too_large_for_the_memory_gets_a_400_and_the_others_their_answers(models):
    model = LoadedModel(ModelSource.resolve(None, None, models["llama"], None), "cpu")
    run_out_of_memory(model.lm.model.get_input_embeddings(), lambda ids: (ids == 90).sum() > 1)

    async def outcome(worker, length):
        job = Job()
        request = Request(tiny.sample([length] * length, []), Generation(3))
        job.transcripts = [Transcript(model.variants[0].format, request)]
        worker.submit(job)
        try:
            assert [event.is_final async for event in job.events()] == [True]
        except ApiError as error:
            return error.status
        return request.finish_reason

    async def together():
        with ThreadPoolExecutor(1) as thread, closing(Worker(model)) as worker:
            thread.submit(worker.run)
            return await asyncio.gather(*(outcome(worker, length) for length in (4, 90, 5)))

    assert asyncio.run(together()) == ["length", 400, "length"]
