import json
import shutil

import pytest
import torch
import yaml

from tests import tiny


def test_the_reference_command_runs(cli, models, files):
    shutil.copytree(tiny.ASSETS / "llama-factory", cli.folder, dirs_exist_ok=True)
    (cli.folder / "data").mkdir()
    shutil.copy(files["train"], cli.folder / "data/headlines.json")
    info = {"summary_instruction_train": {"file_name": "headlines.json"}}
    (cli.folder / "data/dataset_info.json").write_text(json.dumps(info))
    result = cli("migrate", "command.txt")
    config = yaml.safe_load(result.out)
    assert config["model"] == {
        "name_or_path": "baichuan-inc/Baichuan2-13B-Chat",
        "lora": {"rank": 8, "alpha": 32, "targets": ["W_pack"], "dropout": 0.1},
        **{"learning_rate": 1e-5, "lr_schedule": "cosine"},
    }
    assert config["data"] == {
        **{"train": "data/headlines.json", "max_length": 1024, "max_samples": 100_000},
        **{"val_size": 0, "global_batch_size": 256, "micro_batch_size": 8},
    }
    lost = [line.split()[3] for line in result.err.splitlines() if line.startswith("Not carried")]
    assert lost == ["overwrite_cache", "flash_attn", "output_dir"]
    (cli.folder / "ours.yaml").write_text(result.out)
    small = ("--model.name_or_path", models["13b"], "--trainer.accelerator=cpu", "--run=run")
    said = cli("fit", "--config", "ours.yaml", *small, ranks=2).text
    assert "in float16" in said
    assert "ZeRO-2 on 2" in said
    assert cli.json("run/train_results.json")["steps"] == 5


def test_a_yaml_file_with_an_old_adapter_and_columns_of_its_own(cli, models):
    old = shutil.copytree(tiny.ASSETS / "small-7b/adapter-start", cli.folder / "old")
    start = torch.load(old / "adapter_model.bin")
    tiny.write(
        cli.folder / "a.json", [{"q": r["input"], "a": r["output"]} for r in tiny.records(9)]
    )
    entry = {"file_name": "a.json", "columns": {"prompt": "q", "response": "a", "tools": "t"}}
    (cli.folder / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    (cli.folder / "theirs.yaml").write_text(f"""
model_name_or_path: {models["7b"]}
adapter_name_or_path: old
do_train: true
dataset: mine
eval_dataset: mine
dataset_dir: .
per_device_train_batch_size: 2
learning_rate: 1e-4
warmup_ratio: 0.1
max_steps: 4
eval_strategy: steps
eval_steps: 3
max_new_tokens: 2
neftune_noise_alpha: 5
""")
    (cli.folder / "go.sh").write_text(
        "export CUDA_VISIBLE_DEVICES=0,1,2\nllamafactory-cli train theirs.yaml seed=7 > log.txt"
    )
    result = cli("migrate", "go.sh")
    assert yaml.safe_load(result.out)["seed_everything"] == 7
    assert (
        result.out.replace("seed_everything: 7\n", "")
        == cli("migrate", "theirs.yaml", "--devices=3").out
    )
    for words in ("neftune_noise_alpha", "tools", "2 × 1 × 3"):
        assert words in result.err
    (cli.folder / "ours.yaml").write_text(result.out)
    assert "step 3  val loss" in cli("fit", "--config", "ours.yaml", "--run=run").text
    assert 0 < tiny.distance(cli.adapter("run"), start) < 1e-3
    cli("test", "--config", "ours.yaml", "--data.test=a.json", "--run=before")
    assert cli.json("before/test/predict_results.json")["adapter"] == "old"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("python src/train_bash.py --stage dpo --model_name_or_path m", "stage is dpo"),
        ("model_name_or_path: m\nfinetuning_type: full", "does only lora"),
        ("python src/train.py --model_name_or_path $MODEL", "shell variable"),
        ("model_name_or_path: m\ncutoff_len: long", "cutoff_len is 'long'"),
        ("hello", "0 LLaMA-Factory commands"),
    ],
)
def test_what_cannot_be_migrated(cli, text, words):
    (cli.folder / "theirs").write_text(text)
    assert words in cli.refuses("migrate", "theirs")
