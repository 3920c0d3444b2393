"""A stored run of each kind that format version 3 can hold. Never remake these files.

Each run has four steps, and kept the checkpoint of its second step. `dpo` starts from the adapter
of `lora`, and is the teacher of `distill`. `mesh` ran on two processes, under `fsdp` and `cp`.
`lora` has records from memory, a named source and fixed choices.
"""

import json
import shutil

import pytest

from lit_sft.storage.run.folder import Run
from tests import tiny
from tests.cases import spare

STORED = tiny.ASSETS / "stored/kinds-v3"
KINDS = ["lora", "full", "qlora-moe", "dpo", "kto", "distill", "grpo", "mesh"]
SIMILAR_KINDS = ["orpo", "simpo"]


@pytest.fixture(autouse=True)
def _copied(cli):
    shutil.copytree(STORED, cli.folder, dirs_exist_ok=True)


def weights(run):
    return Run(run).read_weights_dir().tensors


@pytest.mark.parametrize("run", [*KINDS, *map(spare, SIMILAR_KINDS)])
def test_a_run_gives_the_results_that_it_gave_and_resumes_to_its_weights(cli, run):
    ranks = 2 if run == "mesh" else 1
    lines, results = cli.lines(f"{run}/test"), cli.json(f"{run}/test/predict_results.json")
    shutil.rmtree(cli.folder / run / "test")
    cli("test", f"--run={run}", ranks=ranks)
    for ours, stored in zip(cli.lines(f"{run}/test"), lines, strict=True):
        assert ours == stored | {"scores": pytest.approx(stored["scores"], abs=1.1e-4)}
    again = cli.json(f"{run}/test/predict_results.json")
    assert again["predict_also_in_train"] == results["predict_also_in_train"] is not None

    cli("fit", f"--ckpt_path={run}/checkpoints/step-00000002.ckpt", "--run=again", ranks=ranks)
    assert tiny.distance(weights(cli.folder / "again"), weights(STORED / run)) < 1e-5


def test_a_stopped_search_ends_as_the_unbroken_one_did(cli):
    cli("tune", "--run=tune-stopped", "--ckpt_path=last")
    rates = [
        cli.json(f"{run}/tune_results.json")["learning_rate"] for run in ("tune", "tune-stopped")
    ]
    assert rates[0] == rates[1]
    assert tiny.distance(weights(cli.folder / "tune-stopped"), weights(STORED / "tune")) < 1e-5


def test_the_runs_are_listed_and_compared(cli):
    listed = {run["path"]: run["state"] for run in json.loads(cli("runs", ".", "--json").out)}
    finished = dict.fromkeys([*KINDS, *SIMILAR_KINDS, "tune"], "finished")
    assert listed == finished | {"tune-stopped": "stopped"}
    compared = json.loads(cli("compare", "distill", "tune", "--json").out)
    assert compared["results"][1]["differences"]["loss"]["interval"]
