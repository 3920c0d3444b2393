"""modules_to_save and new tokens beside LoRA, against peft."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from transformers import AutoTokenizer

from lit_sft import Assistant, Lora, UserError
from lit_sft.cli.export import export
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.pretrained.vocabulary import parse_new_tokens
from lit_sft.storage.adapter import read_adapter
from tests import plain_loop, tiny
from tests.cases import spare
from tests.plain_loop import pretrained
from tests.tiny import NEW_TOKENS

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "lr_schedule": "constant"}
ROWS = tiny.with_new_tokens(19)


@pytest.fixture
def job(python, models):
    """Sets the model. The records use the new tokens."""
    python.files = dict.fromkeys(("train", "test"), tiny.write(Path("new.json"), ROWS))

    def choose(model):
        python.name = models.get(model) or tiny.other(model, Path(model))
        return python

    return choose


def resized(name, tokenizer):
    model = pretrained(name)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model


def in_peft(name, adapter):
    """As peft's users load an adapter, with the tokenizer that lies beside it."""
    source = adapter if (adapter / "tokenizer_config.json").exists() else name
    tokenizer = AutoTokenizer.from_pretrained(source, config=pretrained(name).config)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|not set to)")
        model = PeftModel.from_pretrained(resized(name, tokenizer), adapter)
    return model.eval()


def samples(name, new_tokens):
    chat_format = load_chat_format(name, new_tokens=parse_new_tokens(new_tokens))
    return [tiny.encode(chat_format, row) for row in ROWS]


def loss_of(python, module):
    return python.ours().test(module, python.data(), verbose=False)[0]["test/loss"]


@pytest.mark.parametrize(
    ("model", "modules", "new_tokens"),
    [
        ("7b", None, NEW_TOKENS),
        ("13b", "lm_head,input_layernorm", None),
        spare("llama", None, NEW_TOKENS),
        ("llama", "embed_tokens,layers.0.mlp", NEW_TOKENS),
        ("tied", None, NEW_TOKENS),
        ("tied", "lm_head", NEW_TOKENS),
        ("gemma", None, NEW_TOKENS),  # whose embedding scales its rows
        ("phi", None, NEW_TOKENS),  # which is not packed, and with a bias in its head
    ],
)
def test_peft_and_the_export_give_the_runs_loss(job, model, modules, new_tokens):
    python = job(model)
    lora = Lora(targets="all", modules_to_save=modules)
    module = python.module(lora=lora, new_tokens=new_tokens, learning_rate=0.01)
    trainer, _ = python.fit(module=module, run="run", max_epochs=1)
    loss, wanted = loss_of(python, module), samples(python.name, new_tokens)
    assert read_adapter("run/adapter").digest() == trainer.run.read_weights("last").digest()
    assert loss_of(python, python.module(adapter="run/adapter")) == loss

    export(out="out", run="run", dtype="float32")
    exported = pretrained("out")
    assert [tiny.encode(tiny.chat_format("out"), row) for row in ROWS] == wanted
    assert exported.config.tie_word_embeddings == pretrained(python.name).config.tie_word_embeddings
    for theirs in (in_peft(python.name, trainer.run.adapter_dir), exported):
        assert plain_loop.mean_loss(theirs, wanted).item() == pytest.approx(loss, abs=2e-5)


@pytest.mark.parametrize("model", ["13b", "llama", "tied"])
def test_new_rows_start_from_the_mean_and_only_they_learn(job, model):
    python = job(model)
    module = python.module(lora=Lora(dropout=0), new_tokens=NEW_TOKENS, **SGD)
    module.configure_model()
    module.save_adapter("start")
    trainer = python.ours(max_epochs=2, gradient_clip_val=0, run="run")
    trainer.fit(module, python.data(global_batch_size=19))
    export(out="out", run="run", dtype="float32")

    # The same steps in plain torch, with the gradient of the old rows zeroed
    old = len(tiny.chat_format(python.name).tokenizer)
    theirs = in_peft(python.name, Path("start")).merge_and_unload().requires_grad_(False)
    base = pretrained(python.name)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        mean = base.get_parameter(name)[:old].mean(0)
        assert torch.allclose(theirs.get_parameter(name)[old : old + 2], mean, atol=1e-7)
    theirs = get_peft_model(
        theirs, LoraConfig(lora_alpha=32, target_modules=module.lm.tuning["target_modules"])
    )
    start = read_adapter("start").tensors
    set_peft_model_state_dict(theirs, {name: start[name] for name in start if ".lora_" in name})
    is_new = torch.isin(torch.arange(theirs.config.vocab_size), torch.tensor([old, old + 1]))
    for end in (theirs.get_input_embeddings(), theirs.get_output_embeddings()):
        end.weight.requires_grad_().register_hook(lambda gradient: gradient * is_new[:, None])
    optimizer = torch.optim.SGD(theirs.parameters(), 0.05)
    plain_loop.train(theirs, optimizer, samples(python.name, NEW_TOKENS), steps=2)
    merged = dict(theirs.merge_and_unload().named_parameters())
    assert tiny.distance(plain_loop.weights(Path("out")), merged) < 1e-5


@pytest.mark.parametrize(
    ("model", "options", "rows"),
    [
        ("llama", {"modules_to_save": ["lm_head", "post_attention_layernorm", "score"]}, None),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, 384),
        ("llama", {}, 384),  # peft then stores both, though they are frozen
        spare("llama", {"trainable_token_indices": [5, 7]}, None),
        ("llama", {"trainable_token_indices": {"embed_tokens": [5, 321], "lm_head": [6]}}, 384),
        spare("tied", {"trainable_token_indices": [5, 7]}, None),
        ("tied", {"trainable_token_indices": [5, 321]}, 384),
        ("tied", {"modules_to_save": ["lm_head"]}, None),  # which unties it
        ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}, 384),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 384),
    ],
)
def test_an_adapter_from_peft_is_scored_trained_on_and_exported(job, model, options, rows):
    python = job(model)
    theirs = pretrained(python.name)
    if rows:
        tokenizer = AutoTokenizer.from_pretrained(python.name)
        tokenizer.add_tokens(NEW_TOKENS)
        tokenizer.save_pretrained("theirs")
        theirs.resize_token_embeddings(rows, mean_resizing=False)
    theirs = get_peft_model(theirs, LoraConfig(target_modules=["q_proj"], **options))
    wanted = samples(python.name, NEW_TOKENS if rows else None)
    plain_loop.train(theirs, torch.optim.SGD(theirs.parameters(), 0.5), wanted, steps=1)
    theirs.save_pretrained("theirs")

    loss = plain_loop.mean_loss(theirs, wanted).item()
    assert loss_of(python, python.module(adapter="theirs")) == pytest.approx(loss, abs=2e-5)
    _, module = python.fit(module=python.module(adapter="theirs"), run="run", max_steps=1)
    export(out="out", run="run", dtype="float32")
    base = pretrained(python.name)
    base.resize_token_embeddings(rows, mean_resizing=False)
    loss = loss_of(python, module)
    for model in (pretrained("out"), PeftModel.from_pretrained(base, "run/adapter")):
        assert plain_loop.mean_loss(model.eval(), wanted).item() == pytest.approx(loss, abs=2e-5)


def test_an_adapter_with_more_rows_needs_its_tokenizer(job):
    python = job("llama")
    theirs = pretrained(python.name)
    theirs.resize_token_embeddings(384, mean_resizing=False)
    get_peft_model(theirs, LoraConfig(target_modules=["q_proj"])).save_pretrained("theirs")
    with pytest.raises(UserError, match=r"rows for 384 tokens.*Save the tokenizer"):
        loss_of(python, python.module(adapter="theirs"))


def test_a_token_that_answers_would_garble_is_refused(job):
    python = job("llama")
    with pytest.raises(UserError, match="'Müller', which this tokenizer would write as"):
        python.fit(module=python.module(new_tokens=["Müller"]))


def test_a_model_learns_to_say_a_new_token_also_as_a_llama(job):
    python = job("7b")
    rows = [{"instruction": "rain", "output": f"{NEW_TOKENS[0]} at {NEW_TOKENS[1]}"}] * 2
    python.files = {"train": tiny.write(Path("say.json"), rows)}
    options = {"lora": Lora(targets="all", dropout=0), "lr_schedule": "constant"}
    module = python.module(new_tokens=NEW_TOKENS, learning_rate=0.02, **options)
    python.fit(module=module, run="run", max_epochs=25, enable_checkpointing=False)
    assert Assistant("run").generate("rain") == rows[0]["output"]
    export(out="out", run="run", format="llama", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained("out")
    prompt = tokenizer.apply_chat_template(tiny.say(("user", "rain")), return_tensors="pt")
    answer = pretrained("out").generate(**prompt)[0, prompt.input_ids.size(1) :]
    assert tokenizer.decode(answer, skip_special_tokens=True) == rows[0]["output"]
    assert json.loads(Path("out/config.json").read_bytes())["vocab_size"] == 322


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"lora": Lora(modules_to_save="lm_haed")},
            "not a module with weights.*Did you mean lm_head",
        ),
        (
            {"lora": Lora(targets="qkv", modules_to_save="self_attn")},
            "Change model.lora.targets or modules_to",
        ),
        ({"new_tokens": ["a"]}, "has already"),
        ({"new_tokens": ["<a>", "<a>"]}, "twice"),
        ({"new_tokens": "<a>"}, "Give a list"),
        ({"new_tokens": [" "]}, "Give a list"),
        ({"new_tokens": ["a</s>"]}, "overlaps the special token </s>"),
        ({"new_tokens": ["reserved"]}, "overlaps the special token <reserved_106>"),
        ({"new_tokens": ["<a>"], "adapter": tiny.ASSETS / "small-13b/adapter-start"}, "has none"),
    ],
)
def test_what_cannot_work_is_refused(python, options, words):
    with pytest.raises(UserError, match=words):
        python.fit(module=python.module(**options))
    assert not Path("logs").exists()
