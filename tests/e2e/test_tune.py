"""`tune`, and how `runs` shows a run in each state."""

import json
import shutil

import pytest
from lightning.pytorch.callbacks import Callback

from tests import tiny
from tests.cases import spare
from tests.e2e.faults import callback
from tests.launching import ROOT, Launcher, until

LONGER = ("--trainer.max_epochs=4", "--trainer.check_val_every_n_epoch=2")  # 12 steps
RESUME = ("tune", "--ckpt_path=last")


class FailsAbove(Callback):
    def __init__(self, rate: float):
        self.rate = rate

    def on_train_start(self, _, module):
        if module.learning_rate > self.rate:
            module.lm.decoder.norm.register_forward_hook(lambda *call: call[-1] * float("inf"))


@pytest.fixture(scope="module")
def tuned(job, tmp_path_factory):
    cli = Launcher(tmp_path_factory.mktemp("tuned"))
    return cli, cli("tune", *job(), *LONGER, "--run=run")


def states(cli, *folder):
    return {run["path"]: run for run in json.loads(cli("runs", "--json", *folder).out)}


def test_the_winner_is_the_run_that_fit_gives_at_its_rate(tuned, job):
    cli, said = tuned
    results = cli.json("run/tune_results.json")
    trials, rate = results["trials"], results["learning_rate"]
    assert [trial["learning_rate"] for trial in trials] == [0.0005, 0.001, 0.002, 0.004, 0.008]
    assert [sum(t["val_loss"][n] is not None for t in trials) for n in (0, 1)] == [5, 3]
    assert (results["steps"], said.out.count("stopped"), said.out.count("chosen")) == ([2, 5], 4, 1)
    assert (cli.folder / "run/tune.png").read_bytes().startswith(b"\x89PNG")
    assert {path.name for path in cli.folder.glob("run/trials/*/*")} == {"tensorboard"}

    cli("fit", *job(), *LONGER, f"--model.learning_rate={rate}", "--run=plain")
    assert tiny.distance(cli.adapter("run"), cli.adapter("plain")) == 0
    ours, plain = (cli.json(f"{run}/train_results.json") for run in ("run", "plain"))
    for key in ("train_loss", "val_loss_before", "best_step", "best_scores"):
        assert ours[key] == plain[key]
    configs = [(cli.folder / run / "config.yaml").read_text() for run in ("run", "plain")]
    assert configs[0] == configs[1]
    assert "not a run of `tune`" in cli.refuses(*RESUME, "--run=plain")


def test_a_killed_search_resumes_on_two_processes(cli, job, tuned):
    pause = callback("Pause", hook="on_train_batch_end", step=4)  # in the second round
    with cli.background("tune", *job(), *LONGER, *pause):
        until((cli.folder / "paused").exists)
        ((path, run),) = states(cli).items()
        assert run["state"] == "tuning"
        assert "is in use by another tune" in cli.refuses(*RESUME)
    assert states(cli)[path]["state"] == "stopped"
    for command in (
        ["fit", "--ckpt_path=last"],
        ["test"],
        ["tune", *job(), *LONGER, f"--run={path}"],
    ):
        assert f"lit_sft tune --run {path} --ckpt_path last" in cli.refuses(*command)
    assert "differ from this command in model.weight_decay" in cli.refuses(
        *RESUME, "--model.weight_decay=0.1"
    )

    said = cli(*RESUME, "--trainer.callbacks=[]", "--trainer.devices=2", ranks=2).text
    assert said.count("Trying the learning rate") == 3
    assert tiny.distance(cli.adapter(path), tuned[0].adapter("run")) < 1e-5
    run = states(cli)[path]
    assert (run["state"], run["step"], run["monitor"]) == ("finished", 12, "val/word-rouge-l")


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), spare("zero3", 2), spare("fsdp", 2)])
def test_any_strategy_searches_alike_and_passes_over_a_rate_that_diverges(
    cli, job, tuned, strategy, ranks
):
    fails = (f"--trainer.callbacks+={__name__}.FailsAbove", "--trainer.callbacks.rate=0.005")
    spread = ["--config", strategy, f"--trainer.devices={ranks}"] * (ranks > 1)
    cli("tune", *spread, *job(), *LONGER, *fails, ranks=ranks)
    (path,) = states(cli)
    *stable, highest = cli.json(f"{path}/tune_results.json")["trials"]
    assert highest == {"learning_rate": 0.008, "val_loss": [None, None], "diverged": True}
    wanted = tuned[0].json("run/tune_results.json")["trials"]
    assert [trial["val_loss"][0] for trial in stable] == pytest.approx(
        [trial["val_loss"][0] for trial in wanted[:4]], abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--data.val=null", "--data.val_size=0"], "no validation records"),
        (["--trainer.limit_val_batches=0"], "Leave out trainer.limit_val_batches"),
        (["--trainer.max_epochs=1"], "at least 10 steps. This one has 3"),
        (["--trainer.max_time=00:01:00:00"], "would limit each trial"),
        (["--trainer.enable_checkpointing=false"], "from their checkpoints"),
    ],
)
def test_what_cannot_be_tuned_is_refused_and_leaves_no_folder(cli, job, options, words):
    assert words in cli.refuses("tune", *job(), *LONGER, *options)
    assert not (cli.folder / "logs").exists()


def test_runs_lists_old_stopped_and_damaged_runs_without_torch(cli, job):
    shutil.copytree(ROOT / "tests/assets/stored/v1/run", cli.folder / "logs/old")
    damaged = shutil.copytree(cli.folder / "logs/old", cli.folder / "logs/a/b/damaged")
    (damaged / "config.yaml").write_text("model: [")
    (cli.folder / "logs/notes").mkdir()
    (cli.folder / "logs/notes/config.yaml").write_text("model: {name_or_path: mine}\ndata: {}")
    stop = callback("Strike", hook="on_train_batch_end", step=4, name="SIGTERM")
    cli.launch("fit", *job(), *stop, "--run=elsewhere")

    result = cli.shell("python", "-X", "importtime", "-m", "lit_sft", "runs")
    assert " torch" not in result.err
    rows = {line.split()[0]: line.split()[1:] for line in result.out.splitlines()[2:]}
    assert rows.keys() == {"logs/old", "logs/a/b/damaged", "elsewhere"}
    assert rows["logs/old"][:4] == ["model", "train.json", "finished", "6"]
    assert rows["elsewhere"][:5] == ["13b", "train.json", "stopped", "4/6", "word-rouge-l"]
    assert rows["logs/a/b/damaged"][0] == "damaged"
    assert states(cli, "logs/a").keys() == {"logs/a/b/damaged"}
