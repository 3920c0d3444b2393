"""Settings reach the stage that they were meant for, as they were typed."""

import re

import pytest
import yaml

from lit_sft.__main__ import COMMANDS, dispatch
from lit_sft.cli.parser import CLI
from tests import tiny
from tests.e2e.faults import callback
from tests.e2e.test_resume import RESUME


def test_max_samples_of_fit_does_not_limit_predict_and_test_warns(cli, job):
    many = tiny.write(cli.folder / "many.json", tiny.records(30))
    cli("fit", *job(), "--run=run", "--data.max_samples=10")
    cli("predict", "--run=run", "--data.predict", many)
    assert len(cli.predictions("run/predict")) == 30
    warning = "the data has more records"
    assert (
        warning in cli("predict", "--run=run", "--data.predict", many, "--data.max_samples=4").err
    )
    assert len(cli.predictions("run/predict")) == 4
    assert warning in cli("test", "--run=run", "--data.test", many).err
    assert len(cli.predictions("run/test")) == 10
    assert warning not in cli("test", "--run=run", "--data.max_samples=7").err  # just so many


@pytest.mark.parametrize(
    "options",
    [["fast_dev_run=true"], [f"limit_{split}_batches=1" for split in ("train", "val", "test")]],
)
def test_a_trial_of_fit_does_not_limit_the_evaluation(cli, job, files, options):
    fit = ("fit", *job(), "--data.val", files["train"], "--data.test", files["train"])
    cli(*fit, "--run=run", *(f"--trainer.{option}" for option in options))
    for command in ("test", "validate"):
        cli(command, "--run=run")
        assert len(cli.predictions(f"run/{command}")) == 19
    assert "of the 19 records" in cli("test", "--run=run", "--trainer.limit_test_batches=1").err


@pytest.mark.parametrize("copied", [False, True], ids=["typed", "copied-from-a-run"])
def test_the_users_config_in_the_run_folder_is_kept(cli, job, alone, copied):
    mine = cli.folder / "run/config.yaml"
    mine.parent.mkdir()
    text = "# my notes\nmodel: {weight_decay: 0.5}\n"
    if copied:
        text = (alone("13b").folder / "run/config.yaml").read_text()
    mine.write_text(text)
    fit = ("fit", "-c", mine, *job(), "--run=run", "--model.generation.max_new_tokens=2")
    assert "config.yaml is kept" in cli(*fit, *callback("Stop", step=2)).err
    cli(*RESUME)
    cli("test", "--run=run")
    assert cli.json("run/test/predict_results.json")["generation"]["max_new_tokens"] == 2
    assert mine.read_text() == text


def test_a_runs_own_config_may_be_edited_and_is_replaced_by_a_second_try(cli, job):
    cli("fit", *job(), "--run=run", "--trainer.max_epochs=0")
    cli("fit", *job(), "--run=run", *callback("Stop", step=2))
    config = cli.folder / "run/config.yaml"
    config.write_text(config.read_text().replace("max_new_tokens: 5", "max_new_tokens: 2"))
    assert "config.yaml has changed since it was written" in cli(*RESUME).err
    assert list(config.parent.glob("config*")) == [config]
    assert yaml.safe_load(config.read_bytes())["model"]["generation"]["max_new_tokens"] == 2


@pytest.mark.parametrize("text", ["### Task", "# 标题\n", "---", "&c", "Title: {a: 1, a: 2}", "5"])
def test_text_that_yaml_could_take_for_something_else_stays_text(tmp_path, text):
    config = tmp_path / "my.yaml"
    config.write_text(yaml.safe_dump({"data": {"instruction": text}}))
    for arguments in ([f"--data.instruction={text}"], ["--config", str(config)]):
        assert CLI("check", arguments).datamodule.instruction == text


def test_such_text_lasts_from_fit_to_test_and_export(cli, job):
    cli("fit", *job(), "--run", "#1", "--data.instruction", "### Task")
    cli("test", "--run", "#1")
    saved = cli.json("#1/test/predict_results.json")["provenance"]["data"]
    cli("test", "--run", "#1", "--data.instruction=null")
    assert cli.json("#1/test/predict_results.json")["provenance"]["data"] != saved
    cli("export", "--run", "#1", "--out=out")
    assert "### Task" in (cli.folder / "out/README.md").read_text()


def test_an_instruction_that_yaml_takes_for_a_comment_is_pointed_out(tmp_path, logged):
    (tmp_path / "my.yaml").write_text("data:\n  instruction: ### Task\n")
    CLI("check", ["--config", str(tmp_path / "my.yaml")])
    assert "my.yaml: there is no instruction" in logged.text


def test_a_dotted_key_is_not_lost_to_its_section(cli):
    config = cli.folder / "my.yaml"
    dotted, section = "model.learning_rate: 0.2\n", "model: {weight_decay: 0.1}\n"
    config.write_text(section + dotted)
    model = CLI("check", ["--config", str(config)]).model
    assert (model.learning_rate, model.weight_decay) == (0.2, 0.1)
    config.write_text(dotted + section)
    assert "model appears twice, in lines 1 and 2" in cli.refuses("check", "--config", config)


def test_a_dotted_key_that_its_section_also_sets(cli):
    config = cli.folder / "my.yaml"
    config.write_text("model:\n  lora:\n    rank: 4\nmodel.lora.rank: 16\n")
    message = cli.refuses("check", "--config", config)
    assert "model.lora.rank appears twice, in lines 3 and 4" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = "model:\r\n  learning_rate: 1e-4\r\ndata:\r\n  instruction: 写标题\r\ntrainer:\r\n"
    (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
    cli = CLI("check", ["--config", str(tmp_path / "my.yaml")])
    assert (cli.model.learning_rate, cli.datamodule.instruction) == (1e-4, "写标题")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_fits_a_screen_and_names_real_options(command, capsys):
    dispatch([command, "--run=x", "--help"])
    short = capsys.readouterr().out
    assert len(short.splitlines()) <= 30
    assert max(map(len, short.splitlines())) <= 100
    with pytest.raises(SystemExit, match="0"):
        dispatch([command, "--help_all"])
    entire = capsys.readouterr().out
    assert f"usage: lit_sft {command}" in entire
    named, real = (set(re.findall(r"--[\w.]*\w", text)) for text in (short, entire))
    assert named - real == {"--help_all"}


def test_help_imports_nothing_slow(cli):
    result = cli.shell("python", "-X", "importtime", "-m", "lit_sft", "fit", "--help")
    assert "Example:" in result.out
    assert " torch" not in result.err


@pytest.mark.parametrize(
    ("arguments", "right"),
    [
        ("fit --model.learnig_rate 1", "model.learning_rate"),
        ("fit --learning-rate 1", "model.learning_rate"),
        ("tune --lr 1", "model.learning_rate"),
        ("fit --model.max_length 9", "data.max_length"),
        ("fit --epochs 9", "trainer.max_epochs"),
        ("fit --config {data:{trian:a}}", "data.train"),
        ("export --out x --fromat gguf", "format"),
        ("compare a --htlm b", "html"),
    ],
)
def test_a_mistyped_key_suggests_the_right_one(cli, arguments, right):
    words = [word.replace(":", ": ") for word in arguments.split()]
    assert f"Did you mean {right}?" in cli.refuses(*words)


def test_a_config_that_is_nested_too_deeply(cli):
    (cli.folder / "deep.yaml").write_text(f"data:\n  train: {'[' * 3000}{']' * 3000}\n")
    assert "line 2: it is nested more than 64 levels" in cli.refuses("check", "--config=deep.yaml")
