"""Whether a run says that it has helped, and the loss before training that it goes by."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest

from lit_sft import Lora
from lit_sft.models.trained import LORA
from lit_sft.training.callbacks.baseline import Baseline
from lit_sft.training.outcome import History, judge
from tests import tiny
from tests.e2e.faults import Stop


def outcome(training, validation=(), best=None, rate=1e-3):
    return judge(History(training, dict(validation), best, rate, LORA, ("trainer.max_epochs", 2)))


FLAT, FALLING = [2.0] * 100, np.linspace(2, 0.1, 100)


@pytest.mark.parametrize(
    ("training", "validation", "best", "verdict", "words"),
    [
        (FALLING, {0: 2, 50: 1, 100: 0.9}, 100, "helped", "from 2.0000 to 0.9000"),
        (FALLING, {0: 2, 50: 1, 100: 1.01}, 50, "helped", "from 2.0000 to 1.0100"),
        (FALLING, {0: 2, 50: 1, 100: 1.4}, 50, "got worse", "--ckpt_path best"),
        (FALLING, {50: 1, 100: 1.4}, 50, "got worse", "after step 50"),
        (FLAT, {0: 2, 50: 3, 100: 4}, 50, "got worse", "--model.learning_rate 0.0002"),
        (FLAT, {0: 2, 100: 1.99}, 100, "learned nothing", "--model.learning_rate 0.005"),
        (FLAT[:10], {0: 2, 10: 1.99}, 10, "learned nothing", "--trainer.max_epochs 20"),
        (FLAT[:10], {0: 2, 10: 1.9}, 10, "helped a little", "--trainer.max_epochs 20"),
        (FLAT, {0: 2, 100: 1.9}, 100, "helped", "from 2.0000 to 1.9000"),
        (FALLING, {0: 2, 100: 2}, 100, "learned nothing", "does not carry over"),
        (FLAT, {0: -2, 100: -1.99}, 100, "learned nothing", "went from -2.0000 to -1.9900"),
        (FALLING, {}, None, "helped", "the training loss fell"),
        (FALLING[::-1], {}, None, "got worse", "the training loss rose"),
        ([4, 1, *[0.1] * 998], {}, None, "helped", "the training loss fell"),
    ],
)
def test_the_verdict_and_its_advice(training, validation, best, verdict, words):
    ours = outcome(training, validation, best)
    assert ours.verdict == verdict
    assert words in ours.message


def test_the_noise_of_batches_is_seldom_taken_for_a_change():
    runs = np.random.default_rng(0).normal(2, 0.3, (200, 40))
    assert sum(outcome(losses).verdict == "learned nothing" for losses in runs) >= 180


def test_the_loss_before_is_that_of_a_validation_and_changes_no_weight(python, cli, monkeypatch):
    """On dialogues and raw text, in the one batch that the limit leaves, with dropout on."""
    rows = [*tiny.dialogues(5), {"text": "rain in town and ships at noon " * 8}]
    python.files = python.files | {"val": tiny.write(Path("val.json"), rows)}
    options = {"max_steps": 2, "limit_val_batches": 2}

    def fit():
        return python.fit(module=python.module(lora=Lora(dropout=0.5)), **options)

    untuned = python.ours(**options).validate(python.module(), python.data(), verbose=False)
    trainer, module = fit()
    before = cli.json(trainer.run.results_file)["val_loss_before"]
    assert before == pytest.approx(untuned[0]["val/loss"], abs=1e-5)
    monkeypatch.delattr(Baseline, "on_train_epoch_start")
    assert tiny.distance(module.state_dict(), fit()[1].state_dict()) == 0


def test_a_resume_remembers_the_loss_before_unless_it_validates_on_other_records(python, cli):
    python.fit(run="run", callbacks=Stop(2))
    before = cli.json("run/train_results.json")["val_loss_before"]
    python.fit(run="run", callbacks=Stop(4), ckpt_path="last")
    assert cli.json("run/train_results.json")["val_loss_before"] == before
    python.files = python.files | {"val": python.files["test"]}
    python.fit(run="run", ckpt_path="last")
    assert "val_loss_before" not in cli.json("run/train_results.json")


def test_following_the_advice_makes_a_run_learn(python, cli, logged):
    settings = {"model.learning_rate": 1e-6, "trainer.max_epochs": 2}
    advised = []
    for _ in range(5):
        module = python.module(learning_rate=settings["model.learning_rate"])
        epochs = int(settings["trainer.max_epochs"])
        trainer, _ = python.fit(module=module, max_epochs=epochs, check_val_every_n_epoch=epochs)
        said = logged.records[-1]
        assert said.message == cli.json(trainer.run.results_file)["outcome"]["message"]
        if said.levelno == logging.INFO:
            break
        option, value = re.search(r"--(\S+) (\S+)\.$", said.message).groups()
        settings[option] = float(value)
        advised.append(option)
    assert set(advised) == settings.keys()
    assert "has helped:" in said.message


@pytest.mark.parametrize(
    ("validation", "best", "no_signal", "verdict", "words"),
    [
        ({0: -3, 100: -2}, 100, 0.1, "helped", "reward rose from -3.0000 to -2.0000"),
        ({0: 0, 100: 0.5}, 100, 0.1, "helped", "rose"),
        ({0: 0.2, 50: 0.9, 100: 0.5}, 50, 0.1, "got worse", "--ckpt_path best"),
        ({50: 0.9, 100: 0.5}, 50, 0.1, "got worse", "its reward fell from 0.9000 to 0.5000"),
        ({0: 0.5, 50: 0.4, 100: 0.2}, 50, 0.1, "got worse", "--model.learning_rate 2e-05"),
        ({0: 0, 100: 0}, 100, 0.9, "learned nothing", "For 90% of the prompts"),
        ({0: 0.5, 100: 0.5}, 100, 0.1, "learned nothing", "--model.learning_rate 0.0005"),
    ],
)
def test_a_run_on_a_reward(validation, best, no_signal, verdict, words):
    limit = ("trainer.max_epochs", 2)
    history = History([0.5] * 100, validation, best, 1e-4, LORA, limit, 0.1, "reward", [no_signal])
    outcome = judge(history)
    assert outcome.verdict == verdict
    assert words in outcome.message
