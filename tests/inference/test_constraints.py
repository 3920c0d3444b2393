"""Constrained answers fit their form, as the `jsonschema` package judges it."""

import json
import random
from contextlib import chdir
from dataclasses import replace

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_sft import Assistant, Generation, UserError
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.records.record import Message, Record, ToolCall, call_id
from lit_sft.export import llama
from lit_sft.inference.constraints.grammar import AnswerForm
from lit_sft.inference.constraints.matcher import Constrainer
from lit_sft.models.baichuan2.tokenizer import CHAT_TEMPLATE, BaichuanTokenizer
from tests import tiny
from tests.data.test_trl_templates import AFTER_A_CALL, FOLDER, NAMES, tokenizer_for


def an_object(properties, required=None):
    required = list(properties) if required is None else required
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


# Each of these has a bounded length, so that even a random model finishes.
WORDS = st.sampled_from(["标题", "rain", 'a"b', "雨 ☔", "<|im_end|>", "</s>", "\\", " x"])
LEAVES = st.one_of(
    st.sampled_from([{"type": "boolean"}, {"type": "null"}, {"type": "string", "format": "date"}]),
    st.just({"type": "string", "pattern": "^[一-龥]{1,3}$"}),
    st.integers(0, 4).map(lambda n: {"type": "string", "minLength": n, "maxLength": n + 2}),
    st.integers(-99, 99).map(lambda n: {"type": "integer", "minimum": n, "maximum": n + 150}),
    st.lists(WORDS, min_size=1, unique=True).map(lambda words: {"enum": words}),
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        inner.map(lambda items: {"type": "array", "items": items, "minItems": 1, "maxItems": 2}),
        st.lists(inner, min_size=2, max_size=2).map(lambda options: {"anyOf": options}),
        st.dictionaries(WORDS, inner, max_size=3).map(lambda p: an_object(p, list(p)[:2])),
    ),
    max_leaves=4,
)
HEADLINE = an_object({"标题": {"type": "string", "maxLength": 6}, "count": {"enum": [1, 22]}})


@pytest.fixture(scope="module")
def assistants(models):
    return [Assistant(model=models[name]) for name in ("13b", "llama")]


@settings(max_examples=40)
@given(schema=SCHEMAS, seed=st.integers(0, 999), model=st.integers(0, 1))
def test_a_random_models_answer_fits_any_schema(assistants, schema, seed, model):
    options = {"do_sample": True, "no_repeat_ngram_size": seed % 2, "max_new_tokens": 230}
    for answer in assistants[model].complete(
        ["rain"] * 2, json_schema=schema, seed=seed, **options
    ):
        assert not answer.is_cut_off
        jsonschema.validate(
            json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker()
        )


@settings(max_examples=20)
@given(choices=st.lists(st.text(min_size=1, max_size=4).map(lambda t: f"a{t}b"), min_size=1))
def test_an_answer_is_one_of_any_choices(assistants, choices):
    for assistant in assistants:
        assert assistant.generate("rain", choices=[*choices, "a"]) in [*choices, "a"]


class Writer:
    """Writes answers under a constraint without a model, and reads them as the server does."""

    def __init__(self, chat_format, stop=()):
        self.format, self.stop = chat_format, [chat_format.eos_id, *stop]
        self.constrainer = Constrainer(chat_format, len(chat_format.tokenizer) + 7, self.stop)

    def start(self, form, thinks):
        record = Record((Message("user", "Rain?"), Message("assistant", "")), form.tools)
        prompt = self.format.prompt(record, thinks).ids
        return prompt, self.constrainer.constraint(form, prompt, thinks)

    def at_random(self, form, seed):
        """In free text, it now and then writes a tag that ends such text."""
        (prompt, matcher), rng, ids = self.start(form, False), random.Random(seed), []
        syntax = self.format.replies.call_syntax
        exits = [self.format.replies.think_close, syntax.delimiters.next_key if syntax else ""]
        planned = []
        while len(ids) < 2000:
            allowed = (~matcher.forbidden()).nonzero().flatten().tolist()
            if not (planned and planned[0] in allowed):
                is_free = len(allowed) > 100 and rng.random() < 0.3
                planned = self.format.tokens.ids(rng.choice(exits).strip()) if is_free else []
            token = planned.pop(0) if planned and planned[0] in allowed else rng.choice(allowed)
            if token in self.stop:
                break
            ids.append(token)
            if matcher.advance(token):
                break
        matcher.check_complete()
        return self.format.read(ids, prompt, tools=form.tools)

    def allows(self, form, answer):
        """Whether the constraint allows the tokens that training would teach for this answer."""
        _, matcher = self.start(form, bool(answer.reasoning))
        turns = Message("user", "Rain?"), replace(answer, learned=True)
        (sample,) = self.format.answers(Record(turns, form.tools))
        for token in sample.ids[sample.prompt_length :]:
            if matcher.forbidden()[token]:
                return False
            if token in self.stop or matcher.advance(token):
                break
        return True


def tool(name, parameters):
    return {
        "type": "function",
        "function": {
            "name": name,
            "description": "It tells.",
            "parameters": parameters,
            "strict": True,
        },
    }


FORECAST = an_object(
    {
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "town": {"type": "string"},
        "unit": {"type": "string", "enum": ["摄氏", "12"]},
        "at": {"$ref": "#/$defs/hours"},
    },
    required=["town", "at"],
) | {"$defs": {"hours": {"type": "array", "items": {"enum": [1, "a,b:"]}, "maxItems": 2}}}
TOOLS = (tool("forecast", FORECAST), tool("forecast_now", an_object({})))
CALL = ToolCall("forecast", {"town": "港 Port", "unit": "12", "at": [1]}, call_id(1))


@pytest.mark.parametrize("name", NAMES)
def test_under_each_real_chat_template(name):
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    tokenizer = tokenizer_for(template)
    stop = [tokenizer.convert_tokens_to_ids(t) for t in AFTER_A_CALL if t in template]
    try:
        writer = Writer(ChatFormat(tokenizer, template, stop), stop)
    except UserError:
        pytest.skip("the template cannot render a single turn")
    form, text = AnswerForm(HEADLINE), '{"标题": "大雨", "count": 22}'
    for reasoning in ("", "Clouds {gather}."):
        assert writer.allows(form, Message("assistant", text, reasoning=reasoning))
        assert not writer.allows(form, Message("assistant", "At noon.", reasoning=reasoning))
    jsonschema.validate(json.loads(writer.at_random(form, 0).text), HEADLINE)
    assert writer.at_random(AnswerForm(choices=["是", "否"]), 0).text in ("是", "否")
    if not (syntax := writer.format.replies.call_syntax):
        return

    for must_call in (False, True):
        form = AnswerForm(tools=TOOLS, must_call=must_call)
        assert writer.allows(form, Message("assistant", "At noon.")) != must_call
        wrong = ToolCall("forecast", {"days": 1}, call_id(1))
        assert not writer.allows(form, Message("assistant", "", calls=(wrong,)))
        # Gemma 4 is held to JSON, where its template has quotes of its own. Some sort the keys.
        if not syntax._quote and "dictsort" not in template:
            assert writer.allows(form, Message("assistant", "", calls=(CALL,)))
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    for seed in range(4):
        reply = writer.at_random(
            AnswerForm(tools=TOOLS, must_call=True, is_parallel=seed > 1), seed
        )
        assert (reply.text, len(reply.calls) == 1 or seed > 1) == ("", True)
        for call in reply.calls:
            jsonschema.validate(call.arguments, schemas[call.name])


def test_beam_search_refuses_a_strict_tool(learned):
    assistant = Assistant(learned.folder / "run")
    with pytest.raises(UserError, match="cannot enforce a strict tool's schema"):
        assistant.generate("rain", tools=[tool("ships", {})], num_beams=2)


def test_what_tags_cannot_keep_is_refused():
    template = (FOLDER / f"{next(n for n in NAMES if 'qwen3_5' in n)}.jinja").read_text("utf-8")
    writer = Writer(ChatFormat(tokenizer_for(template), template))
    with pytest.raises(UserError, match="its maxLength cannot be enforced"):
        writer.start(AnswerForm(tools=(tool("title", HEADLINE),)), False)


@pytest.mark.parametrize("as_llama", [False, True])
def test_baichuan2s_real_tokenizer_writes_chinese_in_its_own_tokens(reference, as_llama):
    tokenizer = BaichuanTokenizer(str(reference / "baichuan2/published/tokenizer.model"))
    if as_llama:
        tokenizer = llama.tokenizer(tokenizer, CHAT_TEMPLATE)
    writer, form = Writer(ChatFormat(tokenizer, CHAT_TEMPLATE)), AnswerForm(HEADLINE)
    assert writer.allows(form, Message("assistant", '{"标题": "大雨使𠮷停运", "count": 1}'))
    assert not writer.allows(form, Message("assistant", '{"标题": "大雨使列车停运", "count": 1}'))
    for seed in range(3):
        jsonschema.validate(json.loads(writer.at_random(form, seed).text), HEADLINE)


def test_a_tokenizer_that_starts_each_text_with_a_space():
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁nos", "▁n", "▁no"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=[("▁", "n"), ("▁n", "o")])
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    writer, form = Writer(ChatFormat(tokenizer, template)), AnswerForm(choices=["no", "so on"])
    assert {writer.at_random(form, seed).text for seed in range(20)} == {"no", "so on"}


def test_the_form_begins_after_the_reasoning(learned):
    assistant = Assistant(learned.folder / "run")
    answer = assistant.complete("rain", choices=["at sea", "the ships"])
    assert (answer.reasoning, answer.text) == ("trains", "at sea")
    learned_answer = assistant.probabilities("town", choices=["at sea", "the ships", "the"])
    assert max(learned_answer, key=learned_answer.get) == "the ships"


def test_probabilities_and_log_probabilities_are_those_of_transformers(models, assistants):
    plain, assistant = AutoModelForCausalLM.from_pretrained(models["llama"]), assistants[1]
    tokenizer, choices = AutoTokenizer.from_pretrained(models["llama"]), ["in", "at", "at noon"]

    def logprobs(question, ids):
        prompt = tokenizer.apply_chat_template(
            tiny.say(("user", question)), add_generation_prompt=True, return_dict=False
        )
        rows = plain(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return rows[range(len(ids)), ids]

    questions = ["rain", "the ships"]
    results = assistant.probabilities(questions, choices=choices)
    for question, result in zip(questions, results, strict=True):
        sums = [logprobs(question, tokenizer.encode(f"{c}<|im_end|>")).sum() for c in choices]
        wanted = torch.stack(sums).log_softmax(0)
        torch.testing.assert_close(
            torch.tensor([*result.values()]).log(), wanted, atol=1e-4, rtol=0
        )
    tokens = assistant.complete("rain", top_logprobs=2, max_new_tokens=5).tokens
    wanted = logprobs("rain", [token.id for token in tokens]).tolist()
    assert [token.logprob for token in tokens] == pytest.approx(wanted, abs=1e-4)
    assert [(len(token.top), token.top[0].id) for token in tokens] == [(2, t.id) for t in tokens]


def test_a_run_keeps_its_schema_and_every_command_follows_it(cli, job):
    # Each of these names means something in a config or in the results.
    names = ["source", "api_key", "class_path", "init_args", "a.b", "on", "1"]
    schema = an_object({name: {"enum": ["雨", "a://b:c@d", "no"]} for name in names})
    schema |= {"description": "null", "title": "yes"}  # these must stay texts
    file = cli.folder / "schema.json"
    file.write_text(json.dumps(schema, ensure_ascii=False), "utf-8-sig")
    decoding = (
        "--model.generation.json_schema=schema.json",
        "--model.generation.max_new_tokens=300",
    )
    cli("fit", *job(), *decoding, "--run=run", "--trainer.max_steps=1")
    file.unlink()
    cli("test", "--run=run")
    assert cli.json("run/test/predict_results.json")["generation"]["json_schema"] == schema
    with chdir(cli.folder):
        answers = [Assistant(path).generate("rain") for path in ("run", "run/adapter")]
        assert Assistant("run").generate("rain", choices=["7"]) == "7"
    for text in answers + [line["predict"] for line in cli.predictions("run/test")]:
        jsonschema.validate(json.loads(text), schema)
        assert list(json.loads(text)) == names
    other = ("test", "--run=run", "--model.generation.json_schema=null")
    assert "in quotes" in cli.refuses(*other, "--model.generation.choices=[yes, no]")
    cli(*other, '--model.generation.choices=["yes", "no"]')
    assert {line["predict"] for line in cli.predictions("run/test")} <= {"yes", "no"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, 'keys: ."uniqueItems"'),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"enum": ["a" * 100_000]}}, "the limit is 100,000"),
        ({"json_schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "64 levels"),
        ({"json_schema": "missing.json"}, "no file missing.json"),
        ({"json_schema": {}, "choices": ["a"]}, "Set one of them to null"),
        ({"choices": ["a"], "num_beams": 2}, "Beams cannot"),
        ({"choices": [True]}, "in quotes"),
        ({"choices": ["a "]}, "white space"),
        ({"choices": "ab"}, "must be a list"),
    ],
)
def test_a_form_that_cannot_be_kept_is_refused_with_the_settings(options, message):
    with pytest.raises(UserError, match=message):
        Generation(**options)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {
            "type": "array",
            "prefixItems": [{"const": 1}, {"$ref": "#/$defs/a"}],
            "minItems": 2,
            "$defs": {"a": {"$ref": "#/$defs/a"}},
        },
    ],
)
def test_a_schema_that_no_text_can_finish_is_an_error_and_not_an_answer(assistants, schema):
    with pytest.raises(UserError, match="cannot be enforced"):
        assistants[1].generate("rain", json_schema=schema)
