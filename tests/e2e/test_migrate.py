import json
import re
import shutil

import pytest
import torch
import yaml

from lit_sft import SFTModule, UserError
from lit_sft.cli.llama_factory.script import Script
from tests import tiny

SAMPLING = {"do_sample": True, "temperature": 0.95, "top_p": 0.7, "top_k": 50}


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
        **{"learning_rate": 1e-5, "lr_schedule": "cosine", "warmup_steps": 0},
        "generation": {"max_new_tokens": 512, **SAMPLING},
    }
    assert config["data"] == {
        **{"train": "data/headlines.json", "max_length": 1024, "max_samples": 100_000},
        **{"val_size": 0, "global_batch_size": 256, "micro_batch_size": 8},
    }
    lost = re.findall(r"Not carried over: (\w+);", result.err)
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
    entry = {"file_name": "a.json", "columns": {"prompt": "q", "response": "a", "kto_tag": "t"}}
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
    for words in ("neftune_noise_alpha", "kto_tag", "2 × 1 × 3"):
        assert words in result.err
    (cli.folder / "ours.yaml").write_text(result.out)
    assert "step 3  val loss" in cli("fit", "--config", "ours.yaml", "--run=run").text
    assert 0 < tiny.distance(cli.adapter("run"), start) < 1e-3
    cli("test", "--config", "ours.yaml", "--data.test=a.json", "--run=before")
    assert cli.json("before/test/predict_results.json")["adapter"] == "old"


@pytest.fixture
def migrated(cli):
    """The config for a file among LLaMA-Factory's data, and what is said of it."""
    shutil.copytree(tiny.INPUTS / "lf", cli.folder, dirs_exist_ok=True)

    def migrate(name, text=None):
        if text:
            (cli.folder / name).write_text(text)
        result = cli("migrate", name)
        (cli.folder / "ours.yaml").write_text(result.out)
        return yaml.safe_load(result.out), result.err

    return migrate


def test_the_defaults_of_an_old_release_and_each_guess(migrated):
    config, said = migrated("old_defaults.sh")
    assert config["data"]["max_length"] == 1024
    assert "lora_alpha is not given, and 16 is a guess: the default was 32 up to v0.2.2" in said
    assert "lora_dropout is not given, and 0.0 is a guess: the default was 0.1 up to v0.4.0" in said


def test_no_setting_is_left_to_lit_sfts_own_defaults(migrated):
    config, _ = migrated("run.yaml", "model_name_or_path: m\ndataset: plain\ntemplate: qwen3")
    assert config == {
        "model": {
            "name_or_path": "m",
            "lora": {"rank": 8, "alpha": 16, "targets": ["all"], "dropout": 0},
            **{"learning_rate": 5e-5, "warmup_steps": 0, "lr_schedule": "linear"},
            "generation": {"max_new_tokens": 1024, **SAMPLING},
        },
        "data": {
            **{"train": "data/plain.jsonl", "max_length": 2048, "val_size": 0, "thinking": True},
            **{"global_batch_size": 8, "micro_batch_size": 8},
        },
        "checkpoint": {"save_top_k": -1, "every_n_train_steps": 500},
        "trainer": {"max_epochs": 3},
    }


@pytest.mark.parametrize(
    ("options", "key", "value"),
    [
        ("do_sample: false\ntop_p: 0.9", "generation", {"max_new_tokens": 1024}),
        ("top_p: 0.9", "generation", {"max_new_tokens": 1024, **SAMPLING, "top_p": 0.9}),
        ("lr_scheduler_type: constant\nwarmup_steps: 9", "warmup_steps", 0),
        ("lr_scheduler_type: constant_with_warmup\nwarmup_steps: 9", "warmup_steps", 9),
    ],
)
def test_options_that_depend_on_each_other(migrated, options, key, value):
    assert migrated("run.yaml", f"model_name_or_path: m\n{options}")[0]["model"][key] == value


def test_a_file_that_the_command_names_is_never_ignored(tmp_path):
    command, options = tmp_path / "train.sh", tmp_path / "options.yaml"
    command.write_text("llamafactory-cli train options.yaml model_name_or_path=m")
    options.write_text("lora_rank: 64")
    assert Script.read(command).options == {"lora_rank": 64, "model_name_or_path": "m"}
    options.write_text("lora_rank: [64")
    with pytest.raises(UserError, match=r"options\.yaml is not a YAML or JSON file"):
        Script.read(command)


def test_the_same_part_of_a_hub_data_set_or_a_folder_is_read(cli, migrated):
    (cli.folder / "data/parts").mkdir()
    info = {
        "a": {"hf_hub_url": "o/n", "subset": "main", "split": "train_sft"},
        "b": {"file_name": "parts"},
        "c": {"hf_hub_url": "o/n", "folder": "python"},
    }
    tiny.write(cli.folder / "data/dataset_info.json", info)
    config, said = migrated("run.yaml", "model_name_or_path: m\ndataset: a,b\neval_dataset: c")
    assert config["data"]["train"] == [
        {"path": "hf://datasets/o/n", "subset": "main", "split": "train_sft"},
        {"path": "data/parts", "split": "all"},
    ]
    assert config["data"]["val"] == {"path": "hf://datasets/o/n/python", "split": "train"}
    assert "Not carried over" not in said


@pytest.mark.parametrize(
    "text",
    [
        (tiny.INPUTS / "secrets.yaml").read_text(),
        "KEY=not-a-real-key\nHF_TOKEN=not-a-real-token lmf train --model_name_or_path m "
        "--hf_hub_token=$KEY --swanlab_lark_webhook_url https://localhost/not-a-real-hook",
    ],
    ids=["yaml", "shell"],
)
def test_no_secret_is_printed_or_written(migrated, text):
    config, said = migrated("theirs", text)
    assert "Not carried over: hf_hub_token;" in said
    assert "not-a-real" not in f"{config} {said}"


def test_deepspeed_settings_in_place_of_a_file_are_refused_unseen(cli):
    settings = "{comet: {api_key: not-a-real-key}}"
    (cli.folder / "theirs").write_text(f"model_name_or_path: m\ndeepspeed: {settings}")
    message = cli.refuses("migrate", "theirs")
    assert "Save them as a JSON file" in message
    assert "not-a-real" not in message


def test_shell_variables_are_filled_in(migrated):
    assert migrated("variable.sh")[0]["model"]["name_or_path"] == "m"
    script = """
ROOT=/models  # it's shared
export NAME="$ROOT/my model" GPUS=0,1
LORA='--lora_rank 4'
RATE=${RATE:-3e-4}
OUT=saves/$(date +%F)
CUDA_VISIBLE_DEVICES=$GPUS lmf train --model_name_or_path "${NAME}" $LORA \\
    --learning_rate=$RATE --output_dir $OUT
"""
    config, said = migrated("go.sh", script)
    model = config["model"]
    assert model["name_or_path"] == "/models/my model"
    assert (model["lora"]["rank"], model["learning_rate"]) == (4, 3e-4)
    assert "8 × 1 × 2 GPU(s)" in said


def test_data_sets_of_two_layouts(cli, migrated, models):
    migrated("mixed_layouts.yaml")
    small = ("--model.name_or_path", models["llama"], "--data.max_length=64")
    report = json.loads(cli("check", "--config=ours.yaml", *small, "--json").out)
    assert [source["records"] for source in report["train"]["sources"]] == [2, 1]


def test_mixing_history_tools_and_tags(cli, migrated, models):
    (row,) = tiny.input_rows("tools_sharegpt")
    roles = {"human": "client", "gpt": "agent", "function_call": "act", "observation": "seen"}
    log = [{"who": roles[m["from"]], "said": m["value"]} for m in row["conversations"]]
    tiny.write(cli.folder / "data/calls.json", [{"log": log, "kit": row["tools"]}] * 3)
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "client"}
    tags |= {"assistant_tag": "agent", "function_tag": "act", "observation_tag": "seen"}
    calls = {
        "file_name": "calls.json",
        "columns": {"messages": "log", "tools": "kit"},
        "tags": tags,
    }
    info = {"plain": {"file_name": "plain.jsonl"}, "calls": calls}
    tiny.write(cli.folder / "data/dataset_info.json", info)
    theirs = {"model_name_or_path": models["llama"], "dataset": "plain,calls", "max_samples": 2}
    theirs |= {"mix_strategy": "interleave_over", "interleave_probs": "0.75,0.25"}
    _, said = migrated("theirs.yaml", yaml.safe_dump(theirs | {"mask_history": True}))
    assert "Not carried over" not in said

    model = tiny.other("llama", cli.folder / "long", max_position_embeddings=2048)
    arguments = ("--config=ours.yaml", "--model.name_or_path", model, "--json", "--dump=all.jsonl")
    sources = json.loads(cli("check", *arguments).out)["train"]["sources"]
    assert [(s["records"], s["share"]) for s in sources] == [(2, 0.75), (2, 0.25)]
    last = json.loads((cli.folder / "all.jsonl").read_text().splitlines()[-1])
    wanted = list(tiny.chat_format(model).answers(tiny.record(row)))[-1]
    assert (last["ids"], last["labels"]) == (wanted.ids, wanted.labels)


@pytest.mark.parametrize(
    ("entry", "words"),
    [({"ranking": True}, "preference data"), ({"columns": {"images": "i"}}, "image, audio")],
)
def test_a_data_set_that_cannot_be_migrated(cli, entry, words):
    tiny.write(cli.folder / "dataset_info.json", {"a": entry})
    (cli.folder / "theirs").write_text("model_name_or_path: m\ndataset: a")
    assert words in cli.refuses("migrate", "theirs")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("python src/train_bash.py --stage ppo --model_name_or_path m", "stage is ppo"),
        ("model_name_or_path: m\nfinetuning_type: oft", "does only lora, full and freeze"),
        ("python src/train.py --model_name_or_path $MODEL", "shell variable"),
        ("M=a\nif true; then\nM=b\nfi\nlmf train --model_name_or_path $M", "no single value"),
        ("lmf train --model_name_or_path m $MORE", "shell variable in $MORE"),
        ("model_name_or_path: m\ncutoff_len: long", "cutoff_len is 'long'"),
        ("model_name_or_path: m\nadapter_name_or_path: a,b", "merges adapters"),
        ("model_name_or_path: m\nadapter_name_or_path: a\ncreate_new_adapter: true", "merges"),
        ("model_name_or_path: m\ntrain_on_prompt: true", "learns only answers"),
        ("model_name_or_path: m\ndefault_system: Be brief.", "no default_system"),
        ("model_name_or_path: m\nlr_scheduler_type: polynomial", "one of cosine, linear"),
        ("hello", "0 LLaMA-Factory commands"),
    ],
)
def test_what_cannot_be_migrated(cli, text, words):
    (cli.folder / "theirs").write_text(text)
    assert words in cli.refuses("migrate", "theirs")


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ("finetuning_type: full", ""),
        ("finetuning_type: freeze", r"layers\.[12]\."),
        ("finetuning_type: freeze\nfreeze_trainable_layers: -1", r"layers\.0\."),
        (
            "finetuning_type: freeze\nfreeze_trainable_layers: 1\n"
            "freeze_trainable_modules: mlp,input_layernorm\nfreeze_extra_modules: lm_head",
            r"layers\.2\.(mlp|input)|lm_head",
        ),
    ],
    ids=["full", "last-two", "first", "modules"],
)
def test_a_full_or_frozen_run_trains_the_same_weights(migrated, models, options, trained):
    config, said = migrated("run.yaml", f"model_name_or_path: {models['llama']}\n{options}")
    assert "Not carried over" not in said
    lm = tiny.empty_model(SFTModule(**config["model"]))
    assert list(lm.trainable) == [name for name in lm.loader.shapes if re.search(trained, name)]


def test_additional_targets_and_tokens(migrated):
    options = "additional_target: embed_tokens,lm_head\nadd_tokens: <a>,<b>\nresize_vocab: true"
    config, said = migrated("run.yaml", f"model_name_or_path: m\n{options}")
    assert config["model"]["lora"]["modules_to_save"] == ["embed_tokens", "lm_head"]
    assert config["model"]["new_tokens"] == ["<a>", "<b>"]
    assert "Not carried over" not in said


def test_pretraining_learns_the_prompts_column_as_text(cli, migrated, models):
    tiny.write(cli.folder / "data/c4.json", [{"content": "rain at noon", "title": "rain"}])
    (cli.folder / "data/wiki.txt").write_text("The town\n\nstops ships.")
    info = {
        "a": {"file_name": "plain.jsonl"},
        "c4": {"file_name": "c4.json", "columns": {"prompt": "content"}},
        "wiki": {"file_name": "wiki.txt", "columns": {"prompt": "text"}},
    }
    (cli.folder / "data/dataset_info.json").write_text(json.dumps(info))
    options = f"model_name_or_path: {models['llama']}\nstage: pt\ndataset: c4,wiki\ncutoff_len: 99"
    assert (
        "not 'input' after it"
        in migrated("run.yaml", "model_name_or_path: m\nstage: pt\ndataset: a")[1]
    )
    migrated("run.yaml", options)
    cli("check", "--config=ours.yaml", "--dump=dump.jsonl")
    lines = map(json.loads, (cli.folder / "dump.jsonl").read_text().splitlines())
    learned = [
        tiny.chat_format(models["llama"]).tokenizer.decode(line["labels"][1:-1]) for line in lines
    ]
    assert learned == ["rain at noon", "The town\n\nstops ships."]


def test_shares_of_all_steps_and_a_comment_that_ends_in_a_backtick(cli):
    (cli.folder / "train.sh").write_text(
        "# run it with `bash train.sh`\n"
        "export CUDA_VISIBLE_DEVICES=0,1\n"
        "llamafactory-cli train --model_name_or_path a/b --dataset a.json `\n"
        "  --save_steps 0.1 --logging_steps 2 --warmup_steps 0.1\n"
    )
    (cli.folder / "dataset_info.json").write_text('{"a.json": {"file_name": "a.json"}}')
    result = cli("migrate", "train.sh")
    config = yaml.safe_load(result.out)
    assert config["data"]["global_batch_size"] == 16
    assert (config["model"]["warmup_steps"], config["trainer"]["log_every_n_steps"]) == (0.1, 2)
    assert "every_n_train_steps" not in config["checkpoint"]
    assert "Not carried over: save_steps = 0.1" in result.err
