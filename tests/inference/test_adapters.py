"""Several adapters on one base: each request gets what peft gives with its adapter alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from lit_sft import Assistant, UserError
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.model_source import ModelSource
from lit_sft.models.generation import Generation
from lit_sft.models.nn.lora import LoraLinear
from tests import families, tiny
from tests.inference.clients import answer, ask, client_of, serving
from tests.inference.test_engine import passes_of

CONFIGS = {
    "wide": {"r": 8, "target_modules": "all-linear"},
    "narrow": {"r": 2, "target_modules": "all-linear", "use_rslora": True},
    "mlp": {"r": 4, "target_modules": r".*\.1\.mlp\.(up_proj|c_fc)|.*\.1\.fc1"},
}


def make_adapter(base, folder, **config):
    torch.manual_seed(config["r"])
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    get_peft_model(
        model, LoraConfig(init_lora_weights=False, lora_alpha=24, **config)
    ).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def adapters(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: make_adapter(models["llama"], folder / name, **c) for name, c in CONFIGS.items()}


def by_peft(base, adapter, prompt):
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    model, ids = PeftModel.from_pretrained(model, adapter) if adapter else model, list(prompt)
    for _ in range(12):
        ids.append(int(model.eval()(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["13b", "llama", "gpt2", "qwen3_5_text", "opt"])
def test_one_batch_gives_each_adapters_own_text(models, tmp_path, name):
    base = models.get(name) or families.make(name, tmp_path / "base")
    paths = {key: make_adapter(base, tmp_path / key, **config) for key, config in CONFIGS.items()}
    model = LoadedModel(ModelSource.with_adapters(None, paths), "cpu")
    prompt, settings = list(range(3, 60)), Generation(12)
    wanted = [by_peft(base, path, prompt) for path in (None, *paths.values())]
    assert len(set(map(tuple, wanted))) == 4
    engine, shapes = model.new_engine(settings), passes_of(model.lm)
    for _ in range(2):  # the second time, the cache holds the prompt under every adapter
        requests = [each.request(tiny.sample(prompt, []), settings, 0) for each in model.variants]
        for request in requests:
            request.stop = [0]
        engine.run(requests)
        assert [r.tokens for r in requests] == [w[: [*w, 0].index(0)] for w in wanted]
    assert [4, 1] in shapes or model.lm.why_unpacked


def test_adapters_share_a_quantised_base(models, tmp_path):
    paths = {key: make_adapter(models["llama"], tmp_path / key, **CONFIGS[key]) for key in CONFIGS}
    (tmp_path / "wide/lit_sft.json").write_text('{"quantization": "nf4"}')
    with pytest.raises(UserError, match="trained on a quantised base"):
        ModelSource.with_adapters(None, paths)
    with serving(ModelSource.with_adapters(None, {"wide": paths["wide"]})) as server:
        text = answer(client_of(server), "rain", model="wide", max_tokens=9)
    assert text == Assistant(adapter=paths["wide"]).generate("rain", max_new_tokens=9)


@pytest.mark.parametrize(("precision", "is_merged"), [("32-true", True), ("bf16-mixed", False)])
def test_a_lone_adapter_is_merged_only_where_that_loses_nothing(adapters, precision, is_merged):
    model = LoadedModel(ModelSource.resolve(None, None, None, adapters["wide"]), "cpu", precision)
    assert any(isinstance(each, LoraLinear) for each in model.lm.modules()) != is_merged


def test_each_adapter_keeps_its_instruction_template_and_decoding(learned, tmp_path):
    base, paths = learned.folder / "base", {"learned": str(learned.folder / "run")}
    for name, generation in {"beams": {"num_beams": 2}, "picks": {"choices": ["是", "否"]}}.items():
        paths[name] = make_adapter(base, tmp_path / name, **CONFIGS["wide"])
        settings = {"instruction": name, "generation": generation | {"max_new_tokens": 7}}
        (tmp_path / name / "lit_sft.json").write_text(json.dumps(settings))
    wanted = {name: Assistant(path).generate("rain") for name, path in paths.items()}
    with serving(ModelSource.with_adapters(None, paths)) as server, ThreadPoolExecutor() as pool:
        client, names = client_of(server), [*paths] * 2
        texts = pool.map(lambda name: answer(client, "rain", model=name), names)
        assert list(texts) == [wanted[name] for name in names]
        untuned = Assistant(model=base).generate("rain", max_new_tokens=9)
        assert answer(client, "rain", model="base", max_tokens=9) == untuned
        with pytest.raises(openai.BadRequestError, match="names no model"):
            ask(client, "rain", model="")
        with pytest.raises(openai.BadRequestError, match="num_beams: 1"):
            ask(client, "rain", model="beams", logprobs=True)
        assert answer(client, "rain", model="beams", logprobs=True, extra_body={"num_beams": 1})


@pytest.mark.e2e
def test_the_command(cli, adapters):
    named = [word for name in adapters for word in ("--adapter", f"{name}={adapters[name]}")]
    allowed = ("--allow_hosts=a.example", "--allow_hosts=b.example")
    with cli.serving(*named, "--name=plain", "--kernels=plain", *allowed) as server:
        client = client_of(server).with_options(default_headers={"Host": "a.example"})
        assert [model.id for model in client.models.list()] == ["plain", *adapters]
        wanted = Assistant(adapter=adapters["mlp"]).generate("rain", max_new_tokens=9)
        assert answer(client, "rain", model="mlp", max_tokens=9) == wanted
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers={"Host": "c.example"})


def test_adapters_that_cannot_be_served_together_are_refused(cli, models, adapters, tmp_path):
    def refusal(*values, others=()):
        return cli.refuses("serve", "--port=0", *(f"--adapter={v}" for v in values), *others)

    wide, mlp = adapters["wide"], adapters["mlp"]
    assert f"--adapter name1={wide} --adapter name2={mlp}" in refusal(wide, mlp)
    assert "NAME=PATH" in refusal(f"a={wide}", mlp)
    assert "NAME=PATH" in cli.refuses("chat", "--adapter", wide, "--adapter", mlp)
    assert "Two adapters are named a" in refusal(f"a={wide}", f"a={mlp}")
    assert "both named a" in refusal(f"a={wide}", others=["--name=a"])
    assert "NAME=RUN" in refusal(f"a={wide}", others=["--run=run"])
    dora = make_adapter(models["llama"], tmp_path / "dora", use_dora=True, **CONFIGS["mlp"])
    assert "has DoRA" in refusal(f"a={wide}", f"b={dora}")
    other = make_adapter(tiny.other("llama", tmp_path / "other"), tmp_path / "b", **CONFIGS["mlp"])
    assert "name it with --model" in refusal(f"a={wide}", f"b={other}")
