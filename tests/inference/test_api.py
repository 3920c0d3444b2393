"""What applications ask for, with OpenAI's own client, of a random model that never writes JSON."""

import json
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.inference.clients import answer, ask, client_of, serving, streamed


class Weather(BaseModel):
    sky: Literal["雨", "晴"]
    hours: list[bool] = Field(max_length=2)


class Headline(BaseModel):
    title: str = Field(pattern="^[一-龥]{2,4}$")
    count: int = Field(ge=1, le=12)
    weather: Weather | None


CONTEXT = 1500
TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Headline)]
QUESTION = tiny.say(("user", "rain"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.other("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as server:
        yield client_of(server)


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def logprobs_of(model):
    """Of the next token, after each of these tokens."""
    plain = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    return lambda ids: plain(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_parse_gives_the_pydantic_model(client):
    assert not answer(client, "rain", max_tokens=9).startswith("{")
    given = {"model": "run", "messages": QUESTION, "response_format": Headline}
    several = client.chat.completions.parse(**given, n=4, temperature=1, seed=0)
    assert len({choice.message.parsed.title for choice in several.choices}) == 4
    with client.chat.completions.stream(**given) as stream:
        parsed = stream.get_final_completion().choices[0].message.parsed
    assert parsed == client.chat.completions.parse(**given).choices[0].message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**given, max_tokens=5)


def test_json_mode(client, tokenizer):
    hurry = {tokenizer.convert_tokens_to_ids(mark): 50 for mark in '"}'}
    text = answer(client, "rain", response_format={"type": "json_object"}, logit_bias=hurry)
    assert isinstance(json.loads(text), dict)


def test_a_required_or_named_tool_is_called_with_valid_arguments(client):
    def calls(**options):
        reply = client.chat.completions.parse(
            model="run", messages=QUESTION, tools=TOOLS, n=6, temperature=2, seed=0, **options
        )
        assert {(c.finish_reason, c.message.content) for c in reply.choices} == {
            ("tool_calls", None)
        }
        return [
            [type(call.function.parsed_arguments) for call in choice.message.tool_calls]
            for choice in reply.choices
        ]

    single = calls(tool_choice="required", parallel_tool_calls=False)
    assert set(map(tuple, single)) == {(Weather,), (Headline,)}
    assert (
        calls(tool_choice={"type": "function", "function": {"name": "Weather"}}) == [[Weather]] * 6
    )
    free = ask(client, "rain", tools=TOOLS, max_tokens=5).choices[0]
    assert (free.finish_reason, free.message.tool_calls) == ("length", None)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": schema_format(UNIQUE)}, "uniqueItems"),
        ({"response_format": schema_format({"enum": list(range(99_000))})}, "limit is 100,000"),
        ({"response_format": schema_format({"$ref": "#"})}, "cannot be enforced"),
        (
            {"tools": [{"function": {"name": "a", "parameters": UNIQUE, "strict": True}}]},
            "the tool a cannot be enforced",
        ),
        ({"tool_choice": {"type": "function", "function": {"name": "b"}}}, "not among the tools"),
        ({"stop": list("abcdefghijklmnopq")}, "at most 16 items"),
    ],
)
def test_what_cannot_be_kept_gets_a_400(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        ask(client, "rain", **options)
    assert caught.value.param == next(iter(options))


def test_a_tool_that_is_not_strict_keeps_what_it_can(client):
    schema = {"properties": {"a": {"enum": [[1]], "uniqueItems": True}}, "required": ["a"]}
    tool = {"function": {"name": "a", "parameters": schema | {"additionalProperties": False}}}
    reply = ask(client, "rain", tools=[tool], tool_choice="required", parallel_tool_calls=False)
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"a": [1]}


def test_a_chats_log_probabilities_are_those_of_transformers(client, tokenizer, logprobs_of):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 12}
    choice = ask(client, "rain", **options).choices[0]
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert len(choice.logprobs.content) == 12
    for entry in choice.logprobs.content:
        best = logprobs_of(ids)[-1].topk(3)
        ours = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        assert ours == pytest.approx(best.values[[0, 0, 1, 2]].tolist(), abs=1e-4)
        ids.append(int(best.indices[0]))
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content
    chunks = (chunk.choices[0].logprobs for chunk in ask(client, "rain", stream=True, **options))
    pieces = [entry.bytes for chunk in filter(None, chunks) for entry in chunk.content]
    assert pieces == [entry.bytes for entry in choice.logprobs.content]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_lists_of_token_ids_as_lm_eval_asks(client, logprobs_of, max_tokens):
    prompts = [list(range(3, 300)) * 2, [9], [*range(3, 40), 1, 5]]
    # The stop token comes at once, and must still have the last entry.
    options = {"max_tokens": max_tokens, "logprobs": 1, "echo": True, "logit_bias": {1: 100}}
    reply = client.completions.create(model="run", prompt=prompts, temperature=0, **options)
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        targets = prompt[1:] + [1] * max_tokens
        rows = logprobs_of(prompt)[: len(targets)]
        first, *ours = choice.logprobs.token_logprobs
        assert (first, choice.logprobs.top_logprobs[0]) == (None, None)
        assert ours == pytest.approx(rows[range(len(targets)), targets].tolist(), abs=1e-4)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(rows.amax(-1).tolist(), abs=1e-4)


def test_echo_of_a_text_has_offsets_into_that_text(client):
    options = {"model": "run", "prompt": "the rain stops", "echo": True, "logprobs": 0}
    choice = client.completions.create(**options, max_tokens=0).choices[0]
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert choice.text == "".join(tokens) == "the rain stops"
    assert all(choice.text.startswith(token, at) for token, at in zip(tokens, offsets, strict=True))
    entire = client.completions.create(**options, max_tokens=6).choices[0]
    chunks = [c.choices[0] for c in client.completions.create(**options, max_tokens=6, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == entire.text
    scored = [chunk.logprobs for chunk in chunks if chunk.logprobs]
    assert [at for each in scored for at in each.text_offset] == entire.logprobs.text_offset
    for prompt in ([[320]], [-1], [], [[]], [1.5], ["a"] * 129):
        with pytest.raises(openai.BadRequestError, match="prompt"):
            client.completions.create(model="run", prompt=prompt)


def test_n_answers_for_each_prompt_in_order(client):
    options = {"model": "run", "max_tokens": 8}
    greedy = [client.completions.create(prompt=p, **options).choices[0].text for p in "ab"]
    reply = client.completions.create(prompt=["a", "b"], n=2, **options)
    assert [choice.text for choice in reply.choices] == [greedy[0]] * 2 + [greedy[1]] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 32)

    sampling = {"temperature": 1, "seed": 3, "max_tokens": 8}
    texts = [choice.message.content for choice in ask(client, "rain", n=3, **sampling).choices]
    assert (len(set(texts)), texts[0]) == (3, answer(client, "rain", **sampling))
    pieces = [""] * 3
    for chunk in ask(client, "rain", n=3, stream=True, **sampling):
        pieces[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert pieces == texts


def test_penalties_and_the_bias_reach_the_engine(client, tokenizer):
    bias = {"logit_bias": {tokenizer.convert_tokens_to_ids("a"): 25}, "max_tokens": 40}
    assert answer(client, "rain", **bias) == "a" * 40
    assert answer(client, "rain", frequency_penalty=2, **bias).count("aa") < 12
    plain = answer(client, "rain", max_tokens=60)
    assert answer(client, "rain", presence_penalty=-2, max_tokens=60) != plain


def test_fields_that_cannot_change_the_answer_are_accepted(client):
    fields = {"metadata": {"a": "b"}, "prompt_cache_key": "a", "safety_identifier": "a"}
    fields |= {"store": True, "user": "a", "top_k": -1, "min_p": 0, "parallel_tool_calls": False}
    dialogue = tiny.dialogue("rain", "at", "ships")["messages"]
    named = [message | {"name": "agent"} for message in dialogue]
    wanted = answer(client, dialogue, max_tokens=9)
    assert streamed(client, named, max_tokens=9, extra_body=fields)[0] == wanted


def test_without_a_limit_a_base_model_writes_to_the_end_of_its_context(client):
    reply = ask(client, "x " * 450, logit_bias={1: -100})
    assert (reply.usage.total_tokens, reply.usage.completion_tokens > 512) == (CONTEXT, True)
