"""One message with the cause and the fix, before any weights are read."""

import shutil

import pytest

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
    "--model lit_sft.Trainer": ["no subclass of lit_sft.SFTModule"],
    "--trainer.limit_val_batches 1.5": ["limit_val_batches", "trainer.* options"],
    "--checkpoint.monitor rouge-l": ["val/rouge-l"],
    "--ckpt_path last": ["There is no run"],
}


@pytest.mark.parametrize("arguments", CASES)
def test_fit(cli, job, models, arguments):
    shutil.copytree(models["13b"], cli.folder / "model", ignore=shutil.ignore_patterns("*.bin*"))
    tiny.write(cli.folder / "bad.json", [*tiny.records(1), {"instruction": "a", "output": None}])
    (cli.folder / "typo.yaml").write_text("model: {lora: {rnak: 4}}")
    adapter = read_adapter(str(tiny.ASSETS / "small-13b/adapter-start"))
    adapter.tensors = {key: tensor[:4].clone() for key, tensor in adapter.tensors.items()}
    write_adapter(adapter, cli.folder / "other")
    message = cli.refuses("fit", *job(), "--model.name_or_path", "model", *arguments.split())
    for words in CASES[arguments]:
        assert words in message
    assert not (cli.folder / "logs").exists()


def test_a_fresh_machine_is_told_what_is_missing(cli):
    message = cli.fails("fit", "--config", "configs/zero2.yaml")
    assert message.count("Error:") == 1
    assert "data/train.json does not exist" in message
    assert "lit_sft fit --config demo" in message
    assert "There is no run in logs/" in cli.fails("test")
    assert "Did you mean fit?" in cli.fails("fitt")
