"""The settings that are auto: their rules, and that a run keeps what they came to."""

import json
import shutil
from pathlib import Path

import lightning
import pytest
import yaml
from safetensors.torch import load_file

from lit_sft import Lora, SFTDataModule, SFTModule, Trainer, UserError
from lit_sft.__main__ import dispatch
from lit_sft.cli.parser import CLI
from lit_sft.objectives import SFT
from lit_sft.storage.run import config_file
from lit_sft.storage.run.folder import Run
from lit_sft.training import auto
from tests import families, tiny, version_1

STORED = tiny.ASSETS / "stored"


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.other("llama", tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


def chosen(model, train, *arguments):
    words = [*arguments, f"--model.name_or_path={model}", f"--data.train={train}"]
    return CLI("check", words).describe_fit()[1]


def written(name, rows):
    return tiny.write(Path(name), rows)


@pytest.mark.parametrize(
    ("records", "batch", "epochs"),
    [
        (2, 1, 4),
        (22, 1, 4),
        (90, 2, 3),
        (270, 8, 3),
        (4500, 32, 2),
        (79_500, 128, 2),
        (10**7, 128, 2),
    ],
)
def test_the_batch_and_the_epochs_follow_the_records(records, batch, epochs):
    assert auto.global_batch_size(records).value == batch
    assert auto.max_epochs(-(-records // batch), is_text=False, objective=SFT()).value == epochs


def test_raw_text_is_repeated_less():
    assert [
        auto.max_epochs(steps, is_text=True, objective=SFT()).value for steps in (11, 60, 600)
    ] == [3, 2, 1]


def test_the_rate_follows_the_width_and_what_trains(python, files):
    assert [auto.lora_learning_rate(width, 32).value for width in (576, 5120)] == [8e-4, 3e-4]

    def rate(*arguments):
        return chosen(python.name, files["train"], *arguments)["model.learning_rate"]

    assert rate("--model.lora.rank=64") == rate()
    assert rate("--config=full") == pytest.approx(rate() / 10)
    assert rate("--model.lora.alpha=128") < rate()
    stabilized = rate("--model.lora.rank=16", "--model.lora.use_rslora=true")
    assert stabilized == rate("--model.lora.alpha=128")
    with pytest.raises(UserError, match="rule is for AdamW"):
        rate("--model.optimizer=sgd")


def test_the_rate_follows_the_alpha_of_an_adapter_that_a_run_starts_from(python, files):
    run = python.fit(module=python.module(lora=Lora(alpha=128)), max_steps=1)[0].run

    def rate(*arguments):
        return chosen(python.name, files["train"], *arguments)["model.learning_rate"]

    assert rate(f"--model.adapter={run.adapter_dir}") == rate("--model.lora.alpha=128") != rate()


def test_a_datamodule_resolves_its_settings_without_a_trainer(python, files):
    data = SFTDataModule(python.name, train=files["train"], val_size=0)
    data.setup("fit")
    assert data.global_batch_size == data.hparams["global_batch_size"] == 1
    with pytest.raises(UserError, match="Give this datamodule to a Trainer"):
        data.train_dataloader()


def test_the_lengths_hold_the_longest_record_and_answer(python, roomy):
    data = SFTDataModule(roomy, train=written("a.json", [tiny.dialogue("a", "x" * 1500)]))
    assert data.read_splits().splits["train"].column("longest_answer").tolist() == [1501]
    values = chosen(roomy, "a.json")
    assert (values["data.max_length"], values["model.generation.max_new_tokens"]) == (2048, 4096)
    past = written("b.json", [tiny.dialogue(*["x" * 900] * 12)])
    assert chosen(roomy, past)["data.max_length"] == 8192


@pytest.mark.parametrize("answer", [1, 1500])
def test_the_stored_length_gives_the_tokens_that_auto_gave(python, roomy, answer):
    file = written("a.json", [{"text": "x" * 5000}, tiny.dialogue("a", "x" * answer)])
    first = SFTDataModule(roomy, train=file)
    identity = first.read_splits().identity()
    again = SFTDataModule(roomy, train=file, max_length=first.max_length)
    assert first.max_length == (1024 if answer == 1 else 2048)
    assert again.read_splits().identity() == identity


def test_a_run_stores_the_numbers_and_later_prompts_are_not_cut_to_them(python, roomy, logged):
    train = written("train.json", [tiny.dialogue(f"{n}", "a") for n in range(12)])
    test = written("test.json", [tiny.dialogue("x" * 1500, "a" * 200)])
    model, trainer = SFTModule(roomy), Trainer("cpu", max_steps=2, run="run")
    data = SFTDataModule(roomy, train=train, test=test)
    trainer.fit(model, data)
    stored = config_file.flatten(Run(Path("run")).config())
    for key, value in chosen(roomy, train, "--trainer.max_steps=2").items():
        assert stored[key] == value
        assert f"{key} is {value}: " in logged.text
    assert {key for key, value in stored.items() if value == "auto"} == {
        *("model.lora.targets", "model.recompute", "model.kernels", "data.micro_batch_size"),
        *("data.thinking", "trainer.strategy", "trainer.devices"),
    } | ({"checkpoint.monitor"} if stored["checkpoint.monitor"] == "auto" else set())
    assert (
        json.loads(Path("run/adapter/lit_sft.json").read_bytes())["generation"]["max_new_tokens"]
        == 64
    )

    def cut(*arguments):
        later = CLI("test", ["--run=run", *arguments]).datamodule
        return later.read_splits("test").splits["test"].column("truncated").tolist()

    assert (cut(), cut("--data.max_length=1024")) == ([False], [True])
    trainer.test(model, data)
    assert model.generation.max_new_tokens == 64
    untuned = SFTModule(roomy)
    Trainer("cpu", limit_test_batches=0).test(untuned, SFTDataModule(roomy, test=test))
    assert untuned.generation.max_new_tokens in (256, 512)  # by the reference at hand


def test_a_new_max_length_also_limits_prompts_when_a_checkpoint_stores_another(python):
    path = python.fit(max_steps=1)[0].run.last_checkpoint
    for length, prompts in ((96, 96), (48, 48), ("auto", 96)):
        data = python.data(max_length=length)
        python.ours(limit_test_batches=0).test(python.module(), data, ckpt_path=path)
        assert data.max_prompt_length == prompts


def test_check_and_plan_show_the_same_values(python, files, capsys):
    shown = []
    for command in ("check", "plan"):
        dispatch(
            [command, "--json", "--model.name_or_path", python.name, "--data.train", files["train"]]
        )
        shown.append(json.loads(capsys.readouterr().out)["auto"])
    assert shown[0] == shown[1] == chosen(python.name, files["train"])
    assert len(shown[0]) == 6


def test_a_value_that_a_program_sets_later_is_used(python):
    model, data = python.module(learning_rate="auto"), python.data(global_batch_size="auto")
    trainer = python.ours(max_epochs="auto", max_steps=1)
    trainer.fit(model, data)
    model.learning_rate, data.global_batch_size = 0.125, 19
    python.ours(max_epochs=1).fit(model, data)
    assert (model.trainer.global_step, model.hparams.learning_rate) == (1, 0.125)


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_moe"])
def test_lora_goes_on_all_linear_layers_but_the_routed_experts(models, tmp_path, family):
    def adapted(model, **options):
        names = tiny.load(model, Lora(**options)).trainable
        return {name.partition(".layers.")[2].partition(".")[2] for name in names}

    assert adapted(models["llama"]) == adapted(models["llama"], targets="all")
    assert adapted(models["llama"], targets="qkv") == adapted(models["llama"], targets=None)
    assert len(adapted(models["llama"], targets="qkv")) == 6
    moe = families.make(family, tmp_path / family)
    everything = adapted(moe, targets="all")
    assert adapted(moe) == {name for name in everything if ".experts." not in name} != everything


@pytest.fixture(params=["v1", "v2"])
def stored(request, python, monkeypatch):
    if request.param == "v1":
        version_1.use_its_dropout(monkeypatch)
    shutil.copytree(tiny.ASSETS / "small-13b/model", "model")
    shutil.copytree(STORED / request.param, ".", dirs_exist_ok=True)
    return load_file("run/adapter/adapter_model.safetensors")


@pytest.mark.parametrize("kind", [Trainer, lightning.Trainer])
def test_an_earlier_releases_checkpoint_decides_what_is_auto(stored, kind):
    model = SFTModule("model")
    data = SFTDataModule("model", train="train.json", val_size=3, max_length=96)
    trainer = kind(accelerator="cpu", max_epochs=2, gradient_clip_val=1.0)
    trainer.fit(model, data, ckpt_path="run/checkpoints/step-00000002.ckpt")
    assert tiny.distance(model.state_dict(), stored) < 1e-5


def test_an_earlier_releases_config_keeps_the_defaults_that_it_left_out(stored):
    config = yaml.safe_load(Path("run/config.yaml").read_bytes())
    del config["trainer"]["max_epochs"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    for arguments in (["--config=run/config.yaml"], ["--run=run", "--ckpt_path=last"]):
        settings = CLI("check", arguments).config
        assert (settings.trainer.max_epochs, settings.data.rules_version) == (5, 1)
        assert (settings.model.lora.targets, settings.model.lora.dropout) == (None, 0.1)
    assert CLI("check", [*arguments, "--trainer.max_steps=900"]).config.trainer.max_epochs == "auto"


@pytest.mark.parametrize("recipe", ["baichuan2_13b", "baichuan2_7b"])
def test_the_reference_recipes_leave_nothing_to_auto(python, files, recipe):
    roomy = shutil.copytree(python.name, "model")
    config = json.loads(Path("model/config.json").read_bytes()) | {"model_max_length": 4096}
    Path("model/config.json").write_text(json.dumps(config))
    assert chosen(roomy, files["train"], f"--config={recipe}") == {}
    lora = CLI("check", [f"--config={recipe}"]).model.lora
    assert lora == Lora(rank=8, alpha=32, dropout=0.1, targets="W_pack")


def test_a_runs_config_holds_no_secret(tmp_path):
    options = {
        **{"api_key": "s1", "token": "s2", "kwargs": {"hf_token": "s3", "password": "s4"}},
        **{"tracking_uri": "https://me:s5@example.org/x", "project": "kept"},
    }
    config = {
        "model": {"name_or_path": "a", "eos_token": "kept"},
        "data": {},
        "trainer": {"logger": [{"class_path": "my.Logger", "init_args": options}]},
    }
    config_file.write(tmp_path / "config.yaml", config)
    saved = config_file.read(tmp_path / "config.yaml")
    assert saved["model"] == config["model"]
    assert saved["trainer"]["logger"][0]["init_args"] == {
        **{"kwargs": {}, "tracking_uri": "https://example.org/x", "project": "kept"}
    }
