"""The classes from Python, on several processes, in a script and in a notebook."""

import re
from pathlib import Path

import nbformat
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from nbclient import NotebookClient

from lit_sft import Lora, SFTModule
from lit_sft.parallel import ModelParallel
from lit_sft.parallel.base import SFTStrategy
from tests import tiny
from tests.cases import RUNS_ALL, spare
from tests.e2e.test_strategies import SGD, TWO_EPOCHS
from tests.launching import LIMIT, ROOT
from tests.python_job import PythonJob

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)


@pytest.fixture
def folder(cli, models):
    """What the examples expect, with a tiny model in a folder of the hub model's name."""
    (cli.folder / NAME).parent.mkdir()
    (cli.folder / NAME).symlink_to(models["13b"])
    tiny.write(cli.folder / "train.json", tiny.records(19))
    tiny.write(cli.folder / "test.json", tiny.records(4, seed=1))
    return cli.folder


def assert_the_examples_ran(cli):
    first = f"logs/{Path(NAME).name}/version_0"
    options = ("--model.lora.targets=all", "--model.learning_rate=5e-4", "--trainer.max_epochs=1")
    data = ("--data.train=train.json", "--data.val_size=4", "--data.global_batch_size=8")
    short = "--model.generation.max_new_tokens=1"
    cli("fit", f"--model.name_or_path={NAME}", *options, *data, short, "--run=cli")
    assert tiny.distance(cli.adapter(first), cli.adapter("cli")) < 1e-5
    assert len(cli.predictions(f"{first}/test")) == 4
    assert (cli.folder / "adapter/adapter_model.safetensors").exists()


def test_the_documented_examples_in_a_script(cli, folder):
    (folder / "examples.py").write_text("\n".join(EXAMPLES))
    assert "step 2/2  loss" in cli.shell("python", "examples.py").err
    assert_the_examples_ran(cli)


def test_a_notebook_forks_processes_and_runs_the_documented_examples(
    cli, folder, alone, models, files, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    forking = (
        "from tests.python_job import PythonJob\n"
        f"job = PythonJob({str(models['13b'])!r}, {files!r})\n"
        "_, module = job.fit('lightnings', strategy='ddp_notebook', devices=2)\n"
        "module.save_adapter('forked/adapter')"
    )
    examples = [code for code in EXAMPLES if "strategy=" not in code]
    if not RUNS_ALL:  # the test of a script runs the others
        examples = [examples[0], *(code for code in examples if "lightning.Trainer(" in code)]
    cells = [nbformat.v4.new_code_cell(code) for code in (forking, *examples)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=LIMIT, resources={"metadata": {"path": folder}}).execute()
    assert tiny.distance(cli.adapter("forked"), alone("13b").adapter("run")) < 1e-5
    assert_the_examples_ran(cli)


def fit_once(job, trainer, options):
    _, module = job.fit(trainer, **options)
    module.save_adapter("run/adapter")


@pytest.mark.parametrize(
    ("trainer", "options", "ranks"),
    [
        ("lightnings", {}, 1),
        ("lightnings", {"strategy": "ddp", "devices": 2}, 2),
        ("ours", {"strategy": "deepspeed_stage_2_offload"}, 2),
    ],
    ids=["lightnings", "lightnings-ddp", "ours-offload"],
)
def test_python_gives_the_command_lines_adapter(cli, alone, models, files, trainer, options, ranks):
    cli.call(fit_once, PythonJob(models["13b"], files), trainer, options, ranks=ranks)
    assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5


class Unchanged(SFTStrategy, DDPStrategy):
    """The start of a new strategy, as docs/python.md describes it."""

    label = "mine"


def fit_with_a_new_strategy(job):
    fit_once(job, "ours", {"strategy": Unchanged()})


def test_a_new_strategy_that_overrides_nothing_is_data_parallelism(cli, alone, models, files):
    cli.call(fit_with_a_new_strategy, PythonJob(models["13b"], files), ranks=2)
    assert tiny.distance(cli.adapter("run"), alone("13b").adapter("run")) < 1e-5


def fit_test_and_fit(job, strategy):
    module = job.module(
        optimizer="sgd", learning_rate=0.05, lr_schedule="constant", lora=Lora(dropout=0.1)
    )
    strategy = ModelParallel(pipeline=2) if strategy == "pp" else strategy
    trainer, data = job.ours(strategy=strategy, max_epochs=1, gradient_clip_val=0), job.data()
    trainer.fit(module, data)
    trainer.save_checkpoint("between.ckpt")
    scores = trainer.test(module, data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, data)
    module.save_adapter("run/adapter")
    # Another strategy takes the same module, and a checkpoint's values replace the later ones.
    other = job.ours(strategy="ddp")
    assert other.test(module, data)[0]["test/loss"] < scores[0]["test/loss"]
    assert other.test(module, data, ckpt_path="between.ckpt")[0] == pytest.approx(scores[0])
    loaded = SFTModule.load_from_checkpoint("between.ckpt")
    assert trainer.test(loaded, data)[0] == pytest.approx(scores[0])
    # That was a second module on one Trainer. Each keeps its own values.
    trainer.test(module, data)
    trainer.test(job.module(), data)
    assert tiny.distance(module.state_dict(), loaded.state_dict()) == 0
    assert torch.load("between.ckpt", weights_only=True)["step"] == 3


@pytest.mark.parametrize(
    "strategy", ["ddp", "fsdp", *map(spare, ("deepspeed_stage_2", "deepspeed_stage_3", "pp"))]
)
def test_fit_test_and_fit_again_under_a_strategy(cli, alone, models, files, strategy):
    cli.call(fit_test_and_fit, PythonJob(models["13b"], files), strategy, ranks=2)
    settings = (*SGD, TWO_EPOCHS, "--model.lora.dropout=0.1", "--model.lr_schedule=constant")
    unbroken = alone("13b", *settings)
    assert tiny.distance(cli.adapter("run"), unbroken.adapter("run")) < 1e-5
