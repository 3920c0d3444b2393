"""Models, tokenizers and adapters that could be loaded as something which they are not."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_sft.data.chat.template import PLAIN_TEMPLATE
from lit_sft.errors import UserError
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import load_config, load_tokenizer, own_stop_tokens
from lit_sft.models.trained import Provenance, TunedWeights
from lit_sft.models.tuning import adapter_names
from lit_sft.storage.adapter import read_adapter, write_adapter
from tests import families, tiny
from tests.plain_loop import weights

IDS = torch.tensor([[5, 80, 270, 31, 9]])
Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def llama(models, tmp_path):
    return Path(shutil.copytree(models["llama"], tmp_path / "llama"))


def store(folder, tensors):
    save_file(weights(folder) | tensors, folder / "model.safetensors", {"format": "pt"})


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def logits(model, adapter=None):
    start = (
        adapter_names.convert_adapter(read_adapter(str(adapter)), str(model)) if adapter else None
    )
    return tiny.load(model, start=start).eval().model(IDS).logits


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint8])
def test_quantised_weights_are_refused_though_the_config_is_silent(llama, dtype):
    store(llama, {f"{Q}.weight": torch.ones(32, 32).to(dtype), f"{Q}.weight_scale": torch.ones(1)})
    with pytest.raises(UserError, match=rf"stored quantised: {Q}\.weight is {str(dtype)[6:]}"):
        tiny.load(llama)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", f"{Q}.bias"),
        ("llama", f"{Q}.weight_scale"),
        ("llama", "model.layers.3.mlp.up_proj.weight"),
        ("gemma3", "language_model.model.layers.3.mlp.up_proj.weight"),
        ("gemma3", f"{Q}.bias"),  # saved from the language model alone
    ],
)
def test_a_tensor_that_the_config_has_no_place_for_is_refused(tmp_path, kind, name):
    store(Path(families.make(kind, tmp_path)), {name: torch.ones(32)})
    with pytest.raises(UserError, match=f"hold {name}, for which its config.json has no place"):
        tiny.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "visual.a"]),
        (
            "gpt2",
            ["transformer.h.0.attn.bias", "h.0.attn.bias", "h.0.attn.masked_bias"],
        ),
    ],
)
def test_tensors_that_have_no_part_in_the_logits_are_allowed(tmp_path, kind, names):
    before = logits(families.make(kind, tmp_path))
    store(tmp_path, {name: torch.ones(4, dtype=torch.uint8) for name in names})
    assert torch.equal(logits(tmp_path), before)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ({"num_attention_heads": 5}, "attention heads"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "factor"),
    ],
)
def test_a_wrong_value_in_the_config_is_named(llama, changes, cause):
    change(llama / "config.json", **changes)
    with pytest.raises(UserError, match=f"(?s)refuses a value in the config.json .*{cause}"):
        load_config(str(llama))


def test_an_index_that_belongs_to_other_shards_is_refused(llama):
    shards = dict.fromkeys([*weights(llama), f"{Q}.bias"], "shard.safetensors")
    (llama / "model.safetensors").rename(llama / "shard.safetensors")
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(UserError, match=rf"shard\.safetensors lacks {Q}\.bias"):
        tiny.load(llama)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_and_the_log_names_the_plain_one(llama, logged, file):
    (llama / "chat_template.jinja").unlink()
    (llama / file).write_text(json.dumps({"chat_template": tiny.CHATML}))
    assert tiny.chat_format(llama).template.source == tiny.CHATML
    assert "plain" not in logged.text
    (llama / file).unlink()
    assert tiny.chat_format(llama).template.source == PLAIN_TEMPLATE
    assert f"is the plain one (### Instruction:), as {llama} has none" in logged.text


@pytest.mark.parametrize("kind", ["GemmaTokenizer", "CodeLlamaTokenizer"])
def test_a_tokenizer_that_loses_text_is_refused_and_the_advice_works(llama, kind):
    config = llama / "tokenizer_config.json"
    change(config, tokenizer_class=kind)  # neither is for a vocabulary of bytes
    with pytest.raises(UserError, match=r'loses text.*"PreTrainedTokenizerFast"'):
        load_tokenizer(str(llama))
    change(config, tokenizer_class="PreTrainedTokenizerFast")
    tokenizer = load_tokenizer(str(llama))
    assert tokenizer.decode(tokenizer.encode("the 雨")) == "the 雨"


@pytest.mark.parametrize("targets", [["q_proj"], ["model.language_model.layers.1.mlp.up_proj"]])
def test_an_adapter_under_the_names_of_transformers_4_loads(tmp_path, targets):
    now, then = "model.language_model.", "language_model.model."
    model = families.make("gemma3", tmp_path / "model")
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    theirs = get_peft_model(families.pretrained(model), config)
    theirs.save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    tensors = {name.replace(now, then): t.clone() for name, t in load_file(file).items()}
    encoder = ("model.model.vision_tower.", "model.vision_tower.vision_model.")
    save_file({name.replace(*encoder): tensor for name, tensor in tensors.items()}, file)
    change(tmp_path / "adapter_config.json", target_modules=[t.replace(now, then) for t in targets])
    torch.testing.assert_close(logits(model, tmp_path), theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("end", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("saves_ends", [True, False])
def test_lora_on_the_embedding_or_the_head_is_refused_and_the_advice_works(
    llama, tmp_path, end, saves_ends
):
    config = LoraConfig(r=4, target_modules=["q_proj", end], init_lora_weights=False)
    theirs = get_peft_model(families.pretrained(llama), config)
    theirs.save_pretrained(tmp_path, save_embedding_layers=saves_ends)
    with pytest.raises(UserError, match=f"has LoRA on .*{end}.*Merge the adapter with peft"):
        logits(llama, tmp_path)
    merged = PeftModel.from_pretrained(families.pretrained(llama), tmp_path).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(tmp_path / "merged"), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_an_adapter_goes_on_other_weights_only_if_it_names_no_base(llama, tmp_path, logged):
    lm = tiny.load(llama)
    tensors = {name: parameter.detach() for name, parameter in lm.trainable.items()}
    provenance = Provenance(Base(str(llama)).fingerprint)
    write_adapter(TunedWeights(lm.tuning, tensors, provenance=provenance), tmp_path)
    store(llama, {f"{Q}.weight": torch.ones(32, 32)})
    with pytest.raises(UserError, match=r"(?s)another base model.*base_model_name_or_path to null"):
        Base(str(llama)).check_matches(read_adapter(str(tmp_path)))
    change(tmp_path / "adapter_config.json", base_model_name_or_path=None)
    Base(str(llama)).check_matches(read_adapter(str(tmp_path)))
    assert "was trained on other weights" in logged.text


def test_another_tools_adapter_is_not_put_on_main_if_it_names_a_revision(logged):
    adapter = TunedWeights(
        {"base_model_name_or_path": "owner/model", "revision": "v2"}, {}, "theirs"
    )
    with pytest.raises(UserError, match=r"would be loaded at main\. Pass --model\.revision v2"):
        Base("mirror/model").check_matches(adapter)
    Base("mirror/model@v2").check_matches(adapter)
    assert not logged.text
    Base("mirror/model@main").check_matches(adapter)
    assert "made for the revision v2" in logged.text


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_the_stop_tokens_are_those_of_transformers(llama, has_generation_config):
    change(llama / "config.json", eos_token_id=[2, 7])
    change(llama / "generation_config.json", eos_token_id=[2, 9])
    if not has_generation_config:
        (llama / "generation_config.json").unlink()
    expected = AutoModelForCausalLM.from_pretrained(llama).generation_config.eos_token_id
    assert own_stop_tokens(str(llama)) == expected == [2, 9 if has_generation_config else 7]
