"""What is particular to multimodal models, MoE models, and models that cannot be packed."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from lit_sft import Lora
from lit_sft.cli.export import export
from lit_sft.data.batches.packing import pack
from lit_sft.errors import UserError
from lit_sft.export import companions
from lit_sft.export.weights import write_shards
from lit_sft.models.build import ModelSpec, build_model
from lit_sft.models.pretrained.files import Weights
from lit_sft.models.pretrained.key_mapping import WeightMap
from tests import families, tiny
from tests.plain_loop import mean_loss, pretrained, weights
from tests.python_job import PythonJob
from tests.quantized import change_config

ROWS = tiny.with_new_tokens(4)
MANY_TOKENS = [*tiny.NEW_TOKENS, *(f"[T{n}]" for n in range(40))]  # more than the spare rows


@pytest.fixture
def job(python):
    def of(name, model=None):
        model = model or families.make(name, Path("base").resolve())
        rows = tiny.write(Path("rows.json"), ROWS)
        return PythonJob(model, {"train": rows, "test": rows, "val_size": 0})

    return of


def fit(python, **options):
    """The loss that the run ends with."""
    module = python.module(learning_rate=0.01, **options)
    python.fit(module=module, run="run", logger=False)
    return loss_of(python, module)


def loss_of(python, module):
    return python.ours(logger=False).test(module, python.data(), verbose=False)[0]["test/loss"]


def assert_loss(model, tokenizer, wanted):
    samples = [tiny.encode(tiny.chat_format(tokenizer), row) for row in ROWS]
    assert mean_loss(model.eval(), samples).item() == pytest.approx(wanted, abs=2e-5)


def test_a_head_in_the_files_is_used_though_the_config_ties_it(job, logged):
    python = job(None, tiny.other("llama", Path("base").resolve()))
    change_config("base", tie_word_embeddings=True)
    loss = fit(python)
    assert "hold another head" in logged.text
    export(out="out", run="run")
    assert_loss(families.pretrained("out"), "base", loss)
    assert_loss(PeftModel.from_pretrained(families.pretrained("base"), "run/adapter"), "base", loss)


def test_a_vision_encoder_is_never_read_to_train_and_is_exported_as_it_is(job, monkeypatch):
    python, read = job("gemma3"), []
    Path("base/preprocessor_config.json").write_text("{}")
    with monkeypatch.context() as patch:
        original = Weights.read
        patch.setattr(Weights, "read", lambda self, name: read.append(name) or original(self, name))
        fit(python, lora=Lora(targets="all"))
    stored = weights(Path("base"))
    others = [name for name in stored if "language_model" not in name]
    assert others
    assert set(read) == stored.keys() - others
    assert all(
        "language_model" in name for name in load_file("run/adapter/adapter_model.safetensors")
    )
    export(out="out", run="run", dtype="bfloat16")
    written = weights(Path("out"))
    assert all(torch.equal(written[name], stored[name]) for name in others)
    assert Path("out/preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"lora": Lora(modules_to_save="lm_head,norm")}),
        ("gemma3", {"new_tokens": MANY_TOKENS}),
        ("qwen3_5", {"lora": Lora(modules_to_save="embed_tokens"), "new_tokens": MANY_TOKENS}),
        ("qwen3_5_moe", {"finetuning": "full", "freeze": ["visual"]}),
    ],
)
def test_a_multimodal_model_may_train_more_than_lora(job, name, options):
    loss = fit(job(name), **options)
    export(out="out", run="run")
    assert weights(Path("out")).keys() == weights(Path("base")).keys()
    assert_loss(families.pretrained("out"), "out", loss)
    if "finetuning" in options:
        assert_loss(families.pretrained("run/model"), "out", loss)
        return
    base = families.pretrained("base")
    base.resize_token_embeddings(families.pretrained("out").config.text_config.vocab_size)
    assert_loss(PeftModel.from_pretrained(base, "run/adapter"), "out", loss)


def test_new_tokens_are_refused_where_a_second_embedding_has_no_room(job):
    with pytest.raises(UserError, match="second embedding"):
        fit(job("gemma4"), new_tokens=MANY_TOKENS)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gemma3", {"target_modules": ["q_proj", "fc1"]}),
        ("gemma3", {"target_modules": r".*language_model.*\.(q|v)_proj"}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_an_adapter_that_peft_has_made(job, name, config):
    python = job(name)
    config = LoraConfig(**config, init_lora_weights=False)
    theirs = get_peft_model(families.pretrained("base"), config)
    theirs.save_pretrained("theirs")
    assert_loss(theirs, "base", loss_of(python, python.module(adapter="theirs")))
    if "fc1" in config.target_modules:
        return  # training on would drop what the vision encoder has learned, and is refused
    loss = fit(python, adapter="theirs")
    export(out="out", run="run")
    assert_loss(families.pretrained("out"), "base", loss)
    assert_loss(PeftModel.from_pretrained(families.pretrained("base"), "run/adapter"), "base", loss)


@pytest.mark.parametrize(
    ("targets", "said"),
    [
        ("all", "v_proj, the down_proj and gate_up_proj of all 5 experts"),
        ("experts", "LoRA is on the down_proj and gate_up_proj of all 5 experts"),
        (None, "k_proj, q_proj, v_proj. The experts stay as they are."),
    ],
)
def test_the_log_says_what_is_adapted_in_an_moe(job, logged, targets, said):
    loss = fit(job("mixtral"), lora=Lora(targets=targets))
    assert said in logged.text
    assert_loss(PeftModel.from_pretrained(families.pretrained("base"), "run/adapter"), "base", loss)
    export(out="out", run="run")
    stored, written = weights(Path("base")), weights(Path("out"))
    changed = {name for name in stored if not torch.equal(stored[name], written[name])}
    experts = {int(name.split(".")[5]) for name in changed if ".experts." in name}
    assert experts == (set(range(families.IDLE_EXPERT)) if targets else set())


@pytest.mark.parametrize(
    ("name", "options"),
    [("gemma4_text", {}), ("qwen2_moe", {"use_dora": True}), ("qwen2_moe", {"use_rslora": True})],
)
def test_all_spares_the_router_and_has_one_scale(job, name, options):
    loss = fit(job(name), lora=Lora(targets="all", **options))
    theirs = PeftModel.from_pretrained(families.pretrained("base"), "run/adapter")
    assert_loss(theirs, "base", loss)
    scales = {n: m.scaling["default"] for n, m in theirs.named_modules() if hasattr(m, "lora_A")}
    assert not any("router" in name for name in scales)
    assert any(".experts" in name for name in scales) != ("use_dora" in options)
    assert max(scales.values()) == pytest.approx(min(scales.values()))


def test_a_router_with_code_of_its_own_and_layers_in_a_list(job):
    model = tiny.other("phimoe", Path("base").resolve(), num_local_experts=4)
    lm = tiny.load(model, Lora(targets="all"), quantization="nf4")
    assert lm(tiny.training_pack(tiny.expected("7b")[1])).isfinite().all()
    tiny.other("ctrl", "listed", dff=64)
    assert "ffn.0" in build_model(ModelSpec("listed", Lora(targets="all"))).tuning["target_modules"]


@pytest.mark.parametrize(
    ("lora", "said"),
    [
        (Lora(targets="all", modules_to_save="layers.2"), "covers experts that would get LoRA"),
        (Lora(targets="experts", use_dora=True), "Only plain LoRA can go on experts"),
    ],
)
def test_what_peft_could_not_load_on_experts_is_refused(job, lora, said):
    job("mixtral")
    with pytest.raises(UserError, match=said):
        build_model(ModelSpec("base", lora))


def test_a_multimodal_config_may_name_the_class_of_its_language_model(job):
    python = job("qwen3_5")
    change_config("base", architectures=["Qwen3_5ForCausalLM"])
    loss = fit(python)
    export(out="out", run="run")
    assert_loss(pretrained("out"), "base", loss)


def test_a_layer_that_the_model_never_calls_is_named(job, logged):
    fit(job("mamba"), lora=Lora(targets="in_proj,dt_proj"))
    assert "never calls dt_proj," in logged.text
    with pytest.raises(UserError, match=r"out_proj.*Change model\.lora\.targets"):
        build_model(ModelSpec("base", Lora(targets="all")))


def test_without_packing_no_padding_is_computed_and_the_head_only_at_answers(job):
    python, tokens, answers = job("opt"), [], []
    module = python.module()
    module.configure_model()
    embedding = module.lm.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: tokens.append(given[0].numel()))
    module.lm.head.register_forward_hook(lambda _, given, __: answers.append(given[0].size(-2)))
    python.fit(module=module, max_epochs=1, logger=False)
    packs = [pack([tiny.encode(tiny.chat_format("base"), row)]) for row in ROWS]
    assert sorted(tokens) == sorted(len(each.ids) for each in packs)
    assert sorted(answers) == sorted(len(each.targets) for each in packs)


def test_records_do_not_change_each_others_rotation(job):
    python = job("phi3-longrope")
    assert_loss(families.pretrained("base"), "base", loss_of(python, python.module()))


def test_a_model_that_sees_ahead_is_refused(job):
    job("gemma3_text")
    change_config("base", use_bidirectional_attention=True)
    with pytest.raises(UserError, match="not a causal LM"):
        build_model(ModelSpec("base", Lora()))


def test_tensors_in_fp32_stay_so_in_a_model_of_half_precision(job):
    python = job("qwen3_5")
    stored = {n: t if "A_log" in n else t.bfloat16() for n, t in weights(Path("base")).items()}
    save_file(stored, "base/model.safetensors")
    change_config("base", dtype="bfloat16")
    fit(python)
    export(out="out", run="run")
    assert {n: t.dtype for n, t in weights(Path("out")).items()} == {
        n: t.dtype for n, t in stored.items()
    }


def test_only_a_copied_tensor_may_be_infinite(tmp_path):
    tensors = {"bound": torch.tensor([torch.inf])}
    write_shards(tensors, tensors.items(), tmp_path, copied={"bound"})
    assert weights(tmp_path)["bound"].isinf()
    with pytest.raises(UserError, match="bound is not finite"):
        write_shards(tensors, tensors.items(), tmp_path)


def test_an_export_under_other_names_is_refused_though_our_loader_reads_it(job, monkeypatch):
    fit(job("qwen3_moe"))
    with monkeypatch.context() as patch:
        patch.setattr(WeightMap, "as_stored", lambda _, weights: weights.items())
        with pytest.raises(UserError, match=r"not laid out as .* it lacks .*experts\.0"):
            export(out="out", run="run")
    assert not Path("out").exists()


def test_an_export_that_its_class_cannot_load_is_refused(job, monkeypatch):
    fit(job("llama"))
    write = companions.write_config

    def for_another_class(values, *rest):
        write(values | {"architectures": ["LlamaForSequenceClassification"]}, *rest)

    monkeypatch.setattr(companions, "write_config", for_another_class)
    with pytest.raises(UserError, match=r"LlamaForSequenceClassification: it lacks score\.weight"):
        export(out="out", run="run")
    assert not Path("out").exists()
