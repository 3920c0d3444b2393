"""What earlier releases stored must open. Never remake these files: add a folder beside them."""

import shutil

import lightning
import pytest
from peft import PeftModel
from safetensors.torch import load_file

from lit_sft import SFTDataModule, SFTModule, Trainer
from lit_sft.__main__ import dispatch
from lit_sft.storage.checkpoint import SHARES, VERSION
from lit_sft.storage.run.folder import Run, read_checkpoint
from tests import families, tiny, version_1
from tests.e2e.faults import callback
from tests.plain_loop import mean_loss

STORED = sorted((tiny.ASSETS / "stored").glob("v*"))
RESUME = ["fit", "--ckpt_path=run/checkpoints/step-00000002.ckpt", "--run=again"]


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, cli):
    shutil.copytree(tiny.ASSETS / "small-13b/model", cli.folder / "model")
    shutil.copytree(request.param, cli.folder, dirs_exist_ok=True)
    return request.param


@pytest.fixture
def as_it_ran(cli, stored, monkeypatch):
    """For jobs in this process: the run's working folder, and its kind of dropout."""
    monkeypatch.chdir(cli.folder)
    if stored.name == "v1":
        version_1.use_its_dropout(monkeypatch)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_old_files_are_converted_as_they_are_read(stored):
    content = read_checkpoint(stored / "run/checkpoints/last.ckpt")
    assert (content["version"], content["thinks"]) == (VERSION, False)
    assert "key_scheme" not in content
    assert content["identity"][SHARES] is None
    assert content["settings"] == {"model.lora.dropout": 0.1}
    assert content["auto_settings"]["model.learning_rate"] == 0.002
    config = Run(stored / "run").config()
    assert (config["model"]["kernels"], config["data"]["thinking"]) == ("auto", "auto")


def test_a_checkpoint_can_be_read_though_its_runs_config_is_damaged(cli, stored):
    (cli.folder / "run/config.yaml").write_text("model:")
    assert read_checkpoint(cli.folder / "run/checkpoints/step-00000002.ckpt")["step"] == 2


def test_a_run_gives_the_predictions_that_it_gave(cli, stored):
    then = cli.predictions(stored / "run/test")
    for choice in ((), ("--ckpt_path", "last")):
        shutil.rmtree(cli.folder / "run/test")
        cli("test", "--run", "run", *choice)
        assert cli.predictions("run/test") == then


def test_a_checkpoint_resumes_to_the_adapter_that_it_led_to(cli, stored, as_it_ran):
    dispatch(RESUME)
    then = load_file(stored / "run/adapter/adapter_model.safetensors")
    assert tiny.distance(cli.adapter("again"), then) < 1e-5


def test_python_opens_a_checkpoint_and_lightnings_trainer_resumes_one(cli, stored, as_it_ran):
    sizes = {"max_length": 96, "global_batch_size": 6, "val_size": 3, "seed": 42}
    data = SFTDataModule("model", train="train.json", test="train.json", **sizes)
    then = load_file(stored / "run/adapter/adapter_model.safetensors")
    module = SFTModule.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert module.generation.max_new_tokens == 5
    Trainer("cpu", run="scored").test(module, data)
    assert cli.predictions("scored/test") == cli.predictions(stored / "run/test")

    shutil.copy("run/checkpoints/step-00000002.ckpt", "alone.ckpt")  # away from its run's config
    module = SFTModule.load_from_checkpoint("alone.ckpt", generation=module.generation)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, gradient_clip_val=1.0)
    trainer.fit(module, data, ckpt_path="alone.ckpt")
    assert tiny.distance(module.state_dict(), then) < 1e-5


def test_a_second_resume_changes_nothing(cli, stored):
    cli(*RESUME, "--run=unbroken")
    kill = callback("Strike", hook="on_train_batch_start", step=3)
    cli.launch(*RESUME, "--checkpoint.every_n_train_steps=1", *kill)
    said = cli("fit", "--run=again", "--ckpt_path=last", "--trainer.callbacks=null", ranks=2).text
    assert "Resuming at step 3" in said
    assert tiny.distance(cli.adapter("again"), cli.adapter("unbroken")) < 1e-5


def test_its_results_are_kept_and_its_base_is_checked(cli, stored):
    cli("test", "--run=run")
    for path in (stored / "run/test").iterdir():
        assert (cli.folder / "run/test-earlier-1" / path.name).read_bytes() == path.read_bytes()
    step = cli.json("run/test/predict_results.json")["provenance"]["adapter"]["step"]
    assert step == cli.json("run/train_results.json")["steps"]
    cli("export", "--run=run", "--out=out", "--dtype=float32")
    message = cli.refuses("test", "--run=run", "--model.name_or_path=out")
    assert "was trained on another base model" in message


@pytest.mark.parametrize("run", ["full", "tokens"])
def test_a_full_run_and_an_adapter_with_new_tokens(cli, run):
    shutil.copytree(tiny.ASSETS / "small-13b/model", cli.folder / "model")
    shutil.copytree(tiny.ASSETS / "stored/v2", cli.folder, dirs_exist_ok=True)
    shutil.copytree(tiny.ASSETS / "stored/more-v2", cli.folder, dirs_exist_ok=True)
    then = cli.predictions(f"{run}/test")
    cli("test", "--run", run)
    assert cli.predictions(f"{run}/test") == then
    cli("fit", "--ckpt_path", f"{run}/checkpoints/step-00000002.ckpt", "--run=again")
    assert (
        tiny.distance(
            *(Run(cli.folder / name).read_weights_dir().tensors for name in (run, "again"))
        )
        < 1e-5
    )


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen2_moe", "qwen3_moe"])
def test_first_runs_on_multimodal_and_moe_models(cli, family, monkeypatch):
    """With `targets: all`, these had LoRA on a vision encoder, the names of another class, a
    config that peft refuses, and no LoRA on the experts."""
    shutil.copytree(tiny.ASSETS / "stored/families-v1" / family, cli.folder, dirs_exist_ok=True)
    then, texts = cli.json("run/test/predict_results.json"), cli.predictions("run/test")
    cli("test", "--run=run")
    assert cli.predictions("run/test") == texts
    cli("export", "--run=run", "--out=out")
    monkeypatch.chdir(cli.folder)
    version_1.use_its_dropout(monkeypatch)
    dispatch(RESUME)

    chat_format = tiny.chat_format(cli.folder / "model")
    samples = [tiny.encode(chat_format, row) for row in cli.json("train.json")]
    base = families.pretrained(cli.folder / "model")
    resumed = PeftModel.from_pretrained(base, cli.folder / "again/adapter")
    for model in (families.pretrained(cli.folder / "out"), resumed):
        assert mean_loss(model, samples).item() == pytest.approx(then["predict_loss"], abs=1e-5)
