"""The real download code against a mirror on loopback."""

import shutil
from functools import partial

import pytest

from tests import hub, tiny


@pytest.mark.parametrize(
    ("lists", "trees"),
    [(True, True), (True, False), (False, False)],
    ids=["a full mirror", "no trees", "files only"],
)
def test_a_model_and_data_from_a_mirror(cli, job, alone, models, files, lists, trees):
    root = cli.folder / "hub"
    shutil.copytree(models["13b"], root / "owner/model")
    (root / "owner/model/modeling_baichuan.py").write_text("raise SystemExit('it has run')")
    (root / "owner/data/data").mkdir(parents=True)
    for split, path in files.items():
        shutil.copy(path, root / f"owner/data/data/{split}-00000.json")
    remote = ["--model.name_or_path=owner/model"]
    if trees:
        remote.append("--data.train=hf://datasets/owner/data")
    with hub.serve(root, lists, trees) as (address, asked):
        cli("fit", *job(), *remote, "--run=run", **at(address, cli))
    assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5
    assert not any(path.endswith(".py") or "test-0" in path for path in asked)


def at(address, cli):
    return {"before": partial(hub.use, address, cli.folder / "home")}


def test_a_hub_that_never_answers_gives_way_to_the_cache(cli, job, alone, models):
    shutil.copytree(models["13b"], cli.folder / "hub/owner/model")
    fit = ("fit", *job(), "--model.name_or_path=owner/model")
    with hub.serve(cli.folder / "hub") as (address, _):
        cli(*fit, "--trainer.max_steps=1", **at(address, cli))
    with hub.silent() as address:
        said = cli(*fit, "--run=run", **at(address, cli)).text
    assert "does not answer. Using the cached owner/model" in said
    assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5


@pytest.mark.parametrize("lists", [True, False], ids=["a full mirror", "files only"])
def test_a_gated_model_asks_to_log_in(cli, job, models, lists):
    shutil.copytree(models["13b"], cli.folder / "hub" / hub.GATED)
    with hub.serve(cli.folder / "hub", lists) as (address, _):
        message = cli.fails("fit", *job(), f"--model.name_or_path={hub.GATED}", **at(address, cli))
    assert "It is gated" in message
    assert "hf auth login" in message


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_hub(cli, job, models):
    shutil.copytree(models["13b"], cli.folder / "hub/owner/model")
    (cli.folder / "home").touch()
    with hub.serve(cli.folder / "hub") as (address, _):
        message = cli.fails("fit", *job(), "--model.name_or_path=owner/model", **at(address, cli))
    assert "Set the variable HF_HOME" in message


def test_a_revision_is_loaded_stored_and_taken_from_an_adapter(cli, job, alone, models):
    shutil.copytree(models["7b"], cli.folder / "hub/owner/model")
    shutil.copytree(models["13b"], cli.folder / "hub/owner/model@v2.0")
    named = (*job(), "--model.name_or_path=owner/model")
    with hub.serve(cli.folder / "hub") as (address, _):
        there = at(address, cli)
        cli("fit", *named, "--model.revision=v2.0", "--run=run", **there)
        assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5
        config = cli.json("run/adapter/adapter_config.json")
        assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", "v2.0")

        cli("export", "--run=run", "--out=merged", **there)
        assert "max_position_embeddings" not in cli.json("merged/config.json")  # the 13B's
        adapter = ("--model.adapter=run/adapter", "--trainer.max_steps=1")
        assert "owner/model@v2.0:" in cli("fit", *named, *adapter, "--run=next", **there).text
        assert "owner/model@v2.0:" in cli("test", "--run=next", **there).text
        assert "has no revision v9" in cli.fails("fit", *named, "--model.revision=v9", **there)


def test_a_local_model_needs_no_network(cli, job, models):
    """The folder is as ModelScope leaves it. test_wheel.py shows that no import asks either."""
    model = shutil.copytree(models["13b"], cli.folder / "baichuan-inc/Baichuan2-13B-Chat")
    for name in (".msc", ".mdl", ".mv", "configuration.json"):
        (model / name).write_text('{"framework": "pytorch", "task": "text-generation"}')
    local = ("--model.name_or_path=baichuan-inc/Baichuan2-13B-Chat", "--config=qlora")
    with hub.serve(cli.folder) as (address, asked):
        cli("fit", *job(), *local, "--trainer.max_steps=1", **at(address, cli))
        cli("export", "--out=merged", **at(address, cli))
    assert asked == []
