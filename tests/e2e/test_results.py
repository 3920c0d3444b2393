"""What results say of themselves, which are kept, and going on after a kill."""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Callback
from safetensors.torch import load_file, save_file

from lit_sft.inference.engine import Engine
from tests import tiny
from tests.cases import spare
from tests.e2e.faults import limit_file_size
from tests.e2e.test_resume import RESUME, kill
from tests.launching import until

PREDICTIONS = "generated_predictions.jsonl"
PARTIAL = "generated_predictions.partial.jsonl"


def results(cli, folder):
    return cli.json(f"{folder}/predict_results.json")


def test_results_name_their_base_adapter_step_and_data(cli, alone, models, files):
    one = alone("llama")
    of_fit = one.json("run/train_results.json")["provenance"]
    of_test = results(one, "run/test")["provenance"]
    for provenance, split, records in ((of_fit, "train", 19), (of_test, "test", 7)):
        assert provenance["base"]["source"] == models["llama"]
        assert provenance["adapter"]["source"] == str(one.folder / "run/adapter")
        assert provenance["adapter"]["step"] == 6
        sha256 = hashlib.sha256(Path(files[split]).read_bytes()).hexdigest()
        assert provenance["data"]["files"] == [{"source": files[split], "sha256": sha256}]
        assert provenance["data"]["records"] == records
    assert of_test["adapter"] == of_fit["adapter"]
    assert of_test["adapter"]["train_tokens"] == of_fit["data"]["tokens"]
    assert results(one, "run/validate")["provenance"]["adapter"]["step"] == 6


@pytest.mark.parametrize("checkpoints", ["true", "false"])
def test_every_command_refuses_another_base(cli, job, models, checkpoints):
    model = Path(shutil.copytree(models["llama"], cli.folder / "model"))
    fit = ("fit", *job(), "--model.name_or_path", model, "--run=run")
    cli(*fit, f"--trainer.enable_checkpointing={checkpoints}")
    weights = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    weights["model.layers.2.self_attn.v_proj.weight"][-1, -1] += 0.01
    save_file(weights, model / "model.safetensors")

    commands = [["test"], ["validate"], ["predict", "--data.predict=demo://test"], ["chat"]]
    commands.append(["export", "--out=out"])
    if checkpoints == "true":
        commands += [[*command, "--ckpt_path=best"] for command in commands]
        commands.append(["fit", "--ckpt_path=last"])
    for command in commands:
        assert "was trained on another base model" in cli.refuses(*command, "--run=run")
    adapter = ("test", "--run=run", "--model.adapter=run/adapter")
    assert "was trained on another base model" in cli.refuses(*adapter)
    config = cli.json("run/adapter/adapter_config.json") | {"base_model_name_or_path": None}
    (cli.folder / "run/adapter/adapter_config.json").write_text(json.dumps(config))
    said = cli(*adapter).text
    assert "was trained on other weights" in said
    of_fit, of_test = cli.json("run/train_results.json"), results(cli, "run/test")
    assert of_fit["provenance"]["base"] != of_test["provenance"]["base"]


def test_earlier_results_are_kept_beside_the_latest(cli, job):
    cli("fit", *job(), "--run=run", "--checkpoint.monitor=val/loss", "--checkpoint.mode=max")
    (cli.folder / "run/test").mkdir()
    (cli.folder / "run/test/notes.txt").write_text("mine")

    def steps():
        folders = sorted((cli.folder / "run").glob("test*"))
        return [results(cli, folder)["provenance"]["adapter"]["step"] for folder in folders]

    cli("test", "--run=run", "--ckpt_path=last")
    first = (cli.folder / "run/test/predict_results.json").read_bytes()
    said = cli("test", "--run=run", "--ckpt_path=best").text
    (kept,) = (cli.folder / "run").glob("test-step-6-*")
    assert kept.name in said
    assert (kept / "predict_results.json").read_bytes() == first
    assert (steps(), len(cli.predictions(kept))) == ([3, 6], 7)
    cli("test", "--run=run", "--ckpt_path=last")  # the same again makes no second copy
    assert steps() == [6, 3]
    cli("test", "--run=run", "--ckpt_path=last", "--model.generation.max_new_tokens=2")
    assert steps() == [6, 3, 6]
    assert (cli.folder / "run/test/notes.txt").read_text() == "mine"

    cli("validate", "--run=run", "--ckpt_path=best")
    cli(*RESUME, "--trainer.max_epochs=4")
    folders = (cli.folder / "run").glob("validate*")
    assert sorted(results(cli, f)["provenance"]["adapter"]["step"] for f in folders) == [3, 6, 12]


class CountGenerated(Callback):
    """Prints a line for each record that the engine is given."""

    def setup(self, *_, **__):
        self.add = Engine.add

        def counting(engine, request):
            print("generating", flush=True)
            self.add(engine, request)

        Engine.add = counting

    def teardown(self, *_, **__):
        Engine.add = self.add


COUNT = f"--trainer.callbacks+={__name__}.CountGenerated"


@pytest.mark.parametrize(
    ("command", "options", "ranks"),
    [
        ("predict", ["--model.generation.do_sample=true"], (1, 1)),
        spare("test", ["--config=zero3"], (2, 2)),
        ("test", ["--config=fsdp"], (1, 3)),
    ],
)
def test_a_killed_job_goes_on_to_the_same_files(cli, alone, files, command, options, ranks):
    for run in ("run", "unbroken"):
        shutil.copytree(alone("llama").folder / "run", cli.folder / run)
    job = (command, f"--data.{command}", files["train"], "--data.micro_batch_size=1", *options)
    unbroken = cli(*job, "--run=unbroken", COUNT, ranks=ranks[1])
    cli.launch(*job, "--run=run", *kill(f"on_{command}_batch_end", 0), ranks=ranks[0])
    partial_file = cli.folder / "run" / command / PARTIAL
    done = list(map(json.loads, partial_file.read_bytes().splitlines()))
    expected = cli.lines(f"unbroken/{command}")
    for line in done:
        unbroken_line = expected[line["index"]]
        assert line["prediction"] | {"scores": unbroken_line["scores"]} == unbroken_line
    with partial_file.open("ab") as file:
        file.write(b'{"index": 3, "predi')

    cli(*job, "--run=run", "--model.generation.max_new_tokens=1")  # another job, in between
    rest = cli(*job, "--run=run", COUNT, ranks=ranks[1])
    assert f"Going on: {len(done)} of 19 records" in rest.text
    assert rest.out.count("generating") == unbroken.out.count("generating") - len(done) < 19
    ours, theirs = (cli.folder / run / command / PREDICTIONS for run in ("run", "unbroken"))
    cli.assert_same_lines(ours.parent, cli.lines(theirs.parent))
    got, wanted = (results(cli, path.parent) for path in (ours, theirs))
    assert all(got[key] == wanted[key] for key in ("predict_bleu-4", "predict_samples"))
    # The first record after the break computes the shared prefix itself, which rounds otherwise.
    assert got["predict_loss"] == pytest.approx(wanted["predict_loss"], rel=1e-6)
    assert not partial_file.exists()


class OneAfterTheOther(Callback):
    """After its first record, rank 1 waits until rank 0 has finished its 10, and goes on only as
    each of its own is saved."""

    def on_predict_batch_start(self, trainer, module, batch, number):
        def saved():
            return (Path("run/predict-base") / PARTIAL).read_bytes().count(b"\n")

        if trainer.global_rank == 1 and number > 0:
            until(lambda: saved() == 10 + number)


def test_ranks_with_unsharded_models_do_not_wait_and_the_first_saves_for_all(cli, job, files):
    predict = ("predict", "--base", *job(), "--data.predict", files["train"], "--run=run")
    in_turn = f"--trainer.callbacks+={__name__}.OneAfterTheOther"
    cli(*predict, "--data.micro_batch_size=1", in_turn, ranks=2)
    assert len(cli.predictions("run/predict-base")) == 19


def test_a_full_disk_in_predict_gets_advice_that_works(cli, job):
    records = tiny.write(cli.folder / "many.json", tiny.records(60))
    predict = ("predict", "--base", *job(), "--data.predict", records)
    cli(*predict, "--run=unbroken")  # which also fills the token cache
    message = cli.fails(*predict, "--run=run", before=partial(limit_file_size, 8000))
    assert "Free some space. Then run the same command again" in message
    assert "Going on" in cli(*predict, "--run=run").text
    assert cli.predictions("run/predict-base") == cli.predictions("unbroken/predict-base")


def test_a_disk_that_the_curves_fill(cli, job):
    fit = ("fit", *job(), "--data.val=null", "--data.val_size=0", "--trainer.log_every_n_steps=1")
    cli("check", *fit[1:])  # fills the token cache
    message = cli.fails(*fit, "--trainer.max_epochs=50", before=partial(limit_file_size, 4000))
    assert "The disk is full" in message
