"""The package as it is installed, away from the checkout."""

from tests import hub
from tests.launching import ROOT


def test_the_wheel_runs_the_demo_from_an_empty_folder_with_no_network(
    cli, models, tmp_path_factory
):
    site = tmp_path_factory.mktemp("site")
    pip = ("python", "-m", "pip", "--disable-pip-version-check")
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    cli.shell(*pip, "wheel", *offline, "--wheel-dir", site, ROOT)
    cli.shell(*pip, "install", *offline, "--target", site, *site.glob("*.whl"))
    env = {"PYTHONPATH": str(site)}
    where = cli.shell("python", "-c", "import lit_sft; print(lit_sft.__file__)", env=env).out
    assert where.startswith(str(site))
    small = ("--model.name_or_path", models["13b"], "--trainer.max_steps=2", "--run=run")
    demo = ("fit", "--config", "qlora", "--config", "demo", "--trainer.devices", 1)
    # QLoRA imports bitsandbytes, which would ask the hub for a kernel.
    with hub.serve(cli.folder) as (address, asked):
        env |= hub.environment(address, tmp_path_factory.mktemp("home"))
        cli.shell(site / "bin/lit_sft", *demo, *small, "--trainer.accelerator=cpu", env=env)
    assert asked == []
    assert cli.json("run/train_results.json")["steps"] == 2


def test_help_imports_nothing_heavy(cli):
    result = cli.shell("python", "-X", "importtime", "-m", "lit_sft", "--help")
    assert "migrate" in result.out
    for heavy in ("torch", "transformers", "lightning"):
        assert f" {heavy}\n" not in result.err
