import json
import shlex

import pytest

from lit_sft.__main__ import dispatch
from lit_sft.memory.estimate import ModelShape, estimate
from lit_sft.models.nn.decoder import RMSNorm
from lit_sft.parallel.dims import ParallelDims
from tests.cases import spare, spare_test

THIRTEEN_B = {
    **{"model_type": "baichuan", "vocab_size": 125696, "hidden_size": 5120},
    **{"intermediate_size": 13696, "num_attention_heads": 40, "num_hidden_layers": 40},
}


@pytest.fixture
def plan(cli):
    (cli.folder / "13b").mkdir()
    (cli.folder / "13b/config.json").write_text(json.dumps(THIRTEEN_B))

    def report(devices, memory, *arguments):
        sizes = ("--trainer.devices", devices, "--device_memory", memory)
        return json.loads(cli("plan", "--model.name_or_path=13b", *sizes, *arguments, "--json").out)

    return report


def test_the_figures_of_the_zero_paper():
    stages = [estimate(ModelShape(0, 7_500_000_000), ParallelDims(64, stage)) for stage in range(4)]
    assert [round(stage.memory / 1e9, 1) for stage in stages] == [120, 31.4, 16.6, 1.9]


def test_the_13b_from_its_config_alone(plan):
    by_records = ("--data.micro_batch_size=8", "--data.global_batch_size=256")
    report = plan(8, 80, "--model.lora.targets=W_pack", *by_records)
    assert (report["parameters"], report["trainable"]) == (13_896_668_160, 6_553_600)
    assert report["strategies"]["ddp"]["weights"] == 2 * (13_896_668_160 + 6_553_600)
    assert report["strategies"]["fsdp"]["optimizer"] == 12 * 6_553_600  # the adapter is not sharded
    assert report["strategies"]["pp"]["idle"] == pytest.approx(1 / 9)  # two stages, eight packs
    assert all(row["fits"] for row in report["strategies"].values())
    small = plan(1, 24)
    assert small["best"] == "qlora"
    assert not small["strategies"]["ddp"]["fits"]
    assert plan(1, 2)["command"] is None


@spare_test
def test_a_full_run_of_the_13b(plan):
    report, size = plan(8, 80, "--config=full"), 13_896_668_160
    assert (report["parameters"], report["trainable"]) == (size, size)
    rows = report["strategies"]
    assert {name for name, row in rows.items() if not row["fits"]} == {
        "ddp",
        "zero1",
        "parameter_server",
    }
    assert "qlora" not in rows
    for name in ("fsdp", "tp", "pp"):
        ways = 8 if name == "fsdp" else rows[name]["tensor"] * rows[name]["pipeline"]
        assert rows[name]["optimizer"] == pytest.approx(12 * size / ways, rel=0.1)
    assert "--config full" in report["command"]
    assert report["checkpoint"] == 12 * size
    frozen = plan(8, 80, "--config=full", "--model.freeze=*,!layers.-1")
    assert frozen["trainable"] == 315_238_400
    assert frozen["strategies"]["ddp"]["fits"]


def test_a_slow_network_is_crossed_by_a_pipeline_and_a_given_mesh_gets_a_row(plan):
    cluster = ("--trainer.num_nodes=2", "--link_speed=300", "--network_speed=1")
    report = plan(2, 400, "--config=full", "--config=hsdp", "--config=cp", *cluster)
    rows = report["strategies"]
    assert [rows[each["name"]]["pipeline"] > 1 for each in report["fastest"]] == [True] * 3
    given = rows["hsdp1+cp2"]
    assert (given["replicate"], given["context"]) == (2, 2)
    assert given["time"]["between_nodes"] == pytest.approx(4 * report["trainable"] / 1e9, rel=0.06)
    assert "speed" not in report["command"]


def test_one_long_record_is_split_by_its_tokens(cli, models):
    sizes = ("--trainer.devices=2", "--device_memory=80", "--device_speed=0.001")
    record = ("--data.max_length=256", "--data.global_batch_size=1", "--json")
    report = json.loads(cli("plan", "--model.name_or_path", models["tied"], *sizes, *record).out)
    assert report["command"].endswith("--config cp --trainer.strategy.context 2")


def test_the_printed_command_runs(cli, job):
    sizes = ("--trainer.devices=2", "--device_memory=0.0005", "--model.lora.targets=qkv")
    said = cli("plan", "--config", "zero3_offload", *job(), *sizes, "--run=run").out
    assert "no fit" in said
    program, *command = shlex.split(said.splitlines()[-1])
    cli(*command, ranks=2)
    assert (program, cli.json("run/train_results.json")["steps"]) == ("lit_sft", 6)


def test_fit_warns_before_it_fetches_a_model_that_cannot_fit(cli, job, models):
    (cli.folder / "huge").mkdir()
    huge = THIRTEEN_B | {"hidden_size": 10240, "num_hidden_layers": 400}
    (cli.folder / "huge/config.json").write_text(json.dumps(huge))
    (cli.folder / "huge/tokenizer.model").symlink_to(f"{models['13b']}/tokenizer.model")
    said = cli.fails("fit", *job(), "--model.name_or_path=huge")
    assert said.index("unlikely to fit") < said.index("has no model")


@spare_test
def test_qlora_on_an_8b_llama_takes_78000_tokens_in_24_gb(cli, plan):
    llama = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072}
    llama |= {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    (cli.folder / "13b/config.json").write_text(json.dumps(llama))
    report = plan(1, 24, "--data.max_length=78000", "--model.lora.targets=all", "--config=qlora")
    assert report["best"] == "qlora"
    assert report["strategies"]["qlora"]["recompute"] == "offload"


QWEN3_30B = {
    **{"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128},
    **{"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
LLAMA_70B = {
    **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192},
    **{"intermediate_size": 28672, "num_hidden_layers": 80},
    **{"num_attention_heads": 64, "num_key_value_heads": 8},
}


@pytest.mark.parametrize(
    ("config", "devices", "memory", "fitting"),
    [
        (QWEN3_30B, 1, 24, {"qlora"}),
        spare(LLAMA_70B, 2, 48, {"qlora+zero3", "qlora+fsdp", "qlora+pp"}),
    ],
)
def test_what_fits_only_in_four_bits(cli, plan, config, devices, memory, fitting):
    (cli.folder / "13b/config.json").write_text(json.dumps(config))
    report = plan(devices, memory)
    rows = report["strategies"]
    assert {name for name in rows if rows[name]["fits"]} == fitting | {"zero3_offload"}
    assert report["best"] in fitting
    assert "--config qlora" in report["command"]


def test_plan_says_when_a_model_cannot_be_traced(models, logged, monkeypatch, capsys):
    monkeypatch.setattr(RMSNorm, "forward", lambda _, x, **__: x.sum().item())
    dispatch(["plan", f"--model.name_or_path={models['13b']}", "--data.max_length=96", "--json"])
    assert "This model's memory cannot be traced" in logged.text
    assert json.loads(capsys.readouterr().out)["micro_batch_tokens"] == 96
