"""Answering with no run, and to many prompts."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_sft import Assistant, UserError
from tests import tiny
from tests.inference.conftest import QUESTIONS


def test_an_adapter_and_an_export_answer_as_their_run_does(learned, tmp_path):
    wanted = [line["predict"] for line in learned.predictions("predicted")][:4]
    adapter, export = (
        shutil.copytree(learned.folder / "run/adapter", tmp_path / "a"),
        tmp_path / "e",
    )
    learned("export", "--run=run", "--out", export, "--dtype=f32")
    for choice in (
        {"adapter": adapter},
        {"model": learned.folder / "base", "adapter": adapter},
        {"model": export},
        {"run": export},
        {"run": adapter},
    ):
        assert Assistant(**choice).generate(QUESTIONS[:4]) == wanted

    card = ModelCard.load(adapter / "README.md")
    assert card.data.library_name == "peft"
    assert all(fact in card.text for fact in ("step: 120", "rows.json", "before each text: in"))
    assert str(learned.folder) not in card.content
    (adapter / "lit_sft.json").write_text('{"generation": {"top_k": -1}}')
    with pytest.raises(UserError, match=r"Correct .*lit_sft\.json: .*top_k"):
        Assistant(adapter=adapter)
    with pytest.raises(UserError, match="A run has its own"):
        Assistant(learned.folder / "run", adapter=adapter)


def test_a_base_model_takes_messages_and_lists(models):
    assistant, tokenizer = (
        Assistant(model=models["llama"]),
        AutoTokenizer.from_pretrained(models["llama"]),
    )
    messages = tiny.say(("system", "in"), ("user", "rain"), ("assistant", "at"), ("user", "ships"))
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoModelForCausalLM.from_pretrained(models["llama"]).generate(
        **prompt, max_new_tokens=8
    )
    wanted = tokenizer.decode(output[0, prompt["input_ids"].size(1) :], skip_special_tokens=True)

    def generate(*arguments, **options):
        return assistant.generate(*arguments, max_new_tokens=8, **options)

    assert generate(messages) == generate("ships", system="in", history=[("rain", "at")]) == wanted
    assert generate([messages, "rain"]) == [wanted, generate("rain")]
    assert generate([]) == []
    with torch.inference_mode():  # the cache grows in there, and is used again outside
        assert generate([messages[-1:]] * 9) == [generate(messages[-1])] * 9
    with pytest.raises(ZeroDivisionError):
        generate("town", on_text=lambda _: 1 / 0)
    assert generate(messages) == wanted
    with pytest.raises(UserError, match="Prompt 1 cannot be made: the last message is the assist"):
        generate(["rain", messages[:-1]])
    with pytest.raises(UserError, match="need a single prompt"):
        generate(["rain"], on_text=print)


def test_a_call_may_be_greedy_where_the_run_samples(models, tmp_path):
    model = shutil.copytree(models["llama"], tmp_path / "model")
    greedy = Assistant(model=model).generate("rain", max_new_tokens=4)
    (model / "lit_sft.json").write_text('{"generation": {"do_sample": true, "temperature": 9}}')
    assert Assistant(model=model).generate("rain", max_new_tokens=4, do_sample=False) == greedy
