"""One message with the cause and the fix, before any weights are read."""

import json
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from lit_sft.__main__ import dispatch
from lit_sft.storage.adapter import read_adapter, write_adapter
from tests import tiny

CASES = {
    "--data.train nowhere.json": ["nowhere.json does not exist", "--config demo"],
    "--data.train bad.json": ["bad.json", "record 2", "'output'"],
    "--data.max_lenght 5": ["max_lenght", "Did you mean data.max_length"],
    "--config typo.yaml": ["rnak", "Did you mean model.lora.rank"],
    "--config zero7": ["no config zero7", "zero2"],
    "--data.max_length 5000": ["the model takes 4096"],
    "--data.global_batch_size 0": ["data.global_batch_size is 0", "1 or more"],
    "--model.lora.targets q_proj": ["'q_proj'", "W_pack"],
    "--model.adapter other": ["does not fit this model", "[4, 48], not [8, 48]"],
    "--model.adapter ./nowhere/": ["is not a folder"],
    "--model.generation.top_p 0.5": ["do_sample"],
    "--trainer.accumulate_grad_batches 4": ["data.global_batch_size", "data.micro_batch_size"],
    "--trainer.precision 64": ["bf16-mixed"],
    "--trainer.strategy ddp_spawn": ["start_method", "--config ddp"],
    "--trainer.strategy deepspeed_stage2": ["Did you mean deepspeed_stage_2"],
    "--trainer.val_check_interval 0": ["val_check_interval is 0", "limit_val_batches"],
    "--trainer.max_epochs -1": ["needs an end", "--model.lr_schedule constant"],
    "--trainer.barebones true": ["trainer.barebones cannot be set"],
    "--model nowhere.Module": ["nowhere.Module cannot be imported", "PYTHONPATH"],
    "--model lit_sft.Trainer": ["not a subclass of lit_sft.SFTModule"],
    "--trainer.limit_val_batches 1.5": ["limit_val_batches", "trainer.* options"],
    "--checkpoint.monitor rouge-l": ["val/rouge-l"],
    "--ckpt_path last": ["There is no run"],
    "--ckpt_path bad.json": ["bad.json is damaged, or is not a checkpoint"],
    "--ckpt_path nowhere://a.ckpt": ["Could not open nowhere://a.ckpt"],
    "--run bad.json": ["Could not write bad.json", "a folder that you may write to"],
    "--model.warmup_steps .inf": ["model.warmup_steps is infinite"],
    "--trainer.devices [0,1]": ["`devices`", "trainer.* options"],
    "--trainer.num_nodes 0": ["`num_nodes`", "trainer.* options"],
    "--trainer.accelerator foo": ["accelerator='foo'"],
    "--config dup.yaml": ["dup.yaml: model appears twice, in lines 1 and 3"],
    "--config gbk.yaml": ["gbk.yaml is not UTF-8", "Save it as UTF-8"],
    "--data gbk.yaml": ["gbk.yaml is not UTF-8"],
    "--trainer gbk.yaml": ["is not UTF-8"],
    "--config bad.json": ["bad.json holds no settings"],
    "-c zero2 --trainer.strategy.config ds_autotp.json": ["autotp_size to 2", "--config tp"],
    "-c zero3 --trainer.strategy.config ds_force_cpu.json": ["zero_force_ds_cpu_optimizer"],
}


@pytest.mark.parametrize("arguments", CASES)
def test_fit(cli, job, models, arguments):
    shutil.copytree(models["13b"], cli.folder / "model", ignore=shutil.ignore_patterns("*.bin*"))
    shutil.copytree(tiny.ASSETS / "inputs", cli.folder, dirs_exist_ok=True)
    tiny.write(cli.folder / "bad.json", [*tiny.records(1), {"instruction": "a", "output": None}])
    (cli.folder / "typo.yaml").write_text("model: {lora: {rnak: 4}}")
    adapter = read_adapter(str(tiny.ASSETS / "small-13b/adapter-start"))
    adapter.tensors = {key: tensor[:4].clone() for key, tensor in adapter.tensors.items()}
    write_adapter(adapter, cli.folder / "other")
    message = cli.refuses("fit", *job(), "--model.name_or_path", "model", *arguments.split())
    for words in CASES[arguments]:
        assert words in message
    assert not (cli.folder / "logs").exists()


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json"]
)
def test_a_models_file_that_is_cut_short(cli, job, models, name):
    model = Path(shutil.copytree(models["llama"], cli.folder / "model"))
    (model / name).write_text('{"metadata": {"total_si')
    if "index" in name:  # which is read only if there is no single file
        (model / "model.safetensors").unlink()
    message = cli.refuses("fit", *job(), "--model.name_or_path", model)
    assert f"{model / name} is truncated" in message
    assert not (cli.folder / "logs").exists()


@pytest.mark.parametrize(("command", "split"), [(["fit"], "train"), (["test", "--base"], "test")])
def test_a_token_that_the_model_has_no_row_for(cli, job, command, split):
    model = tiny.other("llama", cli.folder / "model")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"[T{n}]" for n in range(40)])
    tokenizer.save_pretrained(model)
    (cli.folder / "model/model.safetensors").unlink()
    records = (f"--data.{split}", tiny.ASSETS / "inputs/added_token.jsonl")
    message = cli.refuses(*command, *job(), "--model.name_or_path", model, *records)
    assert f"Record 1 of data.{split} has the token '[T39]'" in message


def test_a_home_that_cannot_be_written_to(cli, job, monkeypatch):
    (cli.folder / "home").touch()  # a file, since root may write to any folder
    monkeypatch.setenv("XDG_CACHE_HOME", str(cli.folder / "home/.cache"))
    monkeypatch.delenv("LIT_SFT_CACHE")
    assert "Set the variable LIT_SFT_CACHE" in cli.refuses("check", *job())
    monkeypatch.setenv("LIT_SFT_CACHE", str(cli.folder / "cache"))
    dispatch(["check", *map(str, job())])
    assert any((cli.folder / "cache").glob("*.arrow"))


@pytest.mark.parametrize("command", [["score"], ["prepare", "--corpora", "lcsts", "--lcsts"]])
@pytest.mark.parametrize(
    ("content", "fix"),
    [(b"a,b\n", "the right file"), ("Поезда стоят".encode("cp1251"), "as UTF-8")],
)
def test_advice_names_no_option_that_the_command_lacks(cli, command, content, fix):
    (cli.folder / "file.csv").write_bytes(content)
    message = cli.refuses(*command, cli.folder / "file.csv")
    assert fix in message
    assert "--data." not in message


@pytest.mark.parametrize(
    ("name", "given", "records"),
    [
        ("unknown-columns.jsonl", [], 5),
        ("unknown-columns.jsonl", ["--data.columns", '{"input": "tiket", "system": "rules"}'], 5),
        ("choices.csv", ["--data.columns.input", r"{input}\nA. {A}"], 2),
    ],
)
def test_wrong_columns_end_on_a_command_that_works(cli, models, capsys, name, given, records):
    job = ("--model.name_or_path", models["13b"], "--data.train", tiny.INPUTS / name)
    message = cli.refuses("check", *job, "--json", *given)
    program, *arguments = shlex.split(message.splitlines()[-1])
    assert (program, len(message.splitlines())) == ("lit_sft", 2)
    with chdir(cli.folder):
        dispatch(arguments)
    assert json.loads(capsys.readouterr().out)["train"]["records"] == records


def test_a_fresh_machine_is_told_what_is_missing(cli):
    message = cli.fails("fit", "--config", "configs/zero2.yaml")
    assert message.count("Error:") == 1
    assert "data/train.json does not exist" in message
    assert "lit_sft fit --config demo" in message
    assert "There is no run in logs/" in cli.fails("test")
    assert "Did you mean fit?" in cli.fails("fitt")
