"""Objectives from Python: their reference, their scores and results, and a user's own."""

import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import Callback, LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from peft import PeftModel

from lit_sft import Lora, SFTModule, UserError
from lit_sft.cli.score import score
from lit_sft.comparison.table import read_columns
from lit_sft.data.batches.balance import DataShard, PackLimit
from lit_sft.metrics.names import PREFERENCE_SCORES
from lit_sft.objectives import DPO, KTO, ORPO, SFT, Objective, PairwiseObjective, SimPO
from lit_sft.storage.adapter import read_adapter
from lit_sft.training.callbacks.monitors import natural_mode
from lit_sft.training.job import TrainerSettings
from lit_sft.training.logprobs import LogprobRunner
from tests import families, plain_loop, tiny
from tests.e2e.faults import Scarce, Stop
from tests.launching import ROOT
from tests.python_job import PythonJob

LN_2 = pytest.approx(math.log(2), abs=1e-5)
SGD = {"optimizer": "sgd", "learning_rate": 0.02, "lr_schedule": "constant"}


@pytest.fixture
def pairs(python, models, preferences):
    return PythonJob(models["llama"], preferences["pairs"])


@pytest.fixture
def ratings(python, models, preferences):
    return PythonJob(models["llama"], preferences["ratings"])


class Steps(Callback):
    def __init__(self):
        self.losses, self.scores = [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["mean_loss"])
        self.scores.append(outputs["recent_scores"])


@pytest.fixture
def scored_by_reference(monkeypatch):
    """The number of sequences in each chunk that the reference has been run on."""
    counts, compute = [], LogprobRunner._compute_and_store

    def counted(runner, bundles):
        counts.append(sum(map(len, bundles)))
        compute(runner, bundles)

    monkeypatch.setattr(LogprobRunner, "_compute_and_store", counted)
    return counts


def tuned_by_sft(job, files, **options):
    module = job.module(**options)
    job.ours(run="sft", max_epochs=1).fit(module, PythonJob(job.name, files).data(val=None))
    return module


def lines(folder):
    return list(
        map(json.loads, Path(folder, "generated_predictions.jsonl").read_text().splitlines())
    )


def logprobs(model, job, split="test"):
    """Of each record's answers, by transformers alone."""
    examples = job.examples(split)
    return [
        [
            -plain_loop.mean_loss(model, [s]).item() * (len(s.ids) - s.prompt_length)
            for s in examples[index].sequences
        ]
        for index in range(len(job.data.splits[split]))
    ]


def with_adapter(name, folder):
    return PeftModel.from_pretrained(plain_loop.pretrained(name), folder)


# The reference


@pytest.mark.parametrize("start", ["base", "adapter", "memory", "full", "full in memory"])
def test_the_reference_is_the_model_that_the_run_starts_from(pairs, files, start):
    """The run is then tested from its files alone, once the earlier run is gone."""
    options = {"finetuning": "full", "learning_rate": 1e-3} if "full" in start else {}
    module, reference = pairs.module(objective=DPO(), **options), plain_loop.pretrained(pairs.name)
    if start not in ("base", "full"):
        earlier = tuned_by_sft(pairs, files, **options)
        if options:
            reference = plain_loop.pretrained("sft/model")
            reference.load_state_dict(plain_loop.weights(Path("sft/model")))
        else:
            reference = with_adapter(pairs.name, "sft/adapter")
        module = pairs.module(adapter="sft/adapter") if start == "adapter" else earlier
        module.objective = DPO()
    pairs.fit(module=module, run="run", max_epochs=1, callbacks=(steps := Steps()))
    assert steps.losses[0] == LN_2
    assert steps.losses[-1] != LN_2
    shutil.rmtree("sft", ignore_errors=True)

    loaded = SFTModule.load_from_checkpoint("run/checkpoints/last.ckpt")
    for tested, run in ((module, "a"), (loaded, "b")):
        pairs.ours(run=run).test(tested, pairs.data(), verbose=False)
        tuned = (
            plain_loop.pretrained("run/model")
            if options
            else with_adapter(pairs.name, "run/adapter")
        )
        after, before = (torch.tensor(logprobs(model, tested.job)) for model in (tuned, reference))
        names = ("chosen-reward", "rejected-reward", "chosen-logprob")
        found = torch.tensor([[line["scores"][n] for n in names] for line in lines(f"{run}/test")])
        torch.testing.assert_close(found[:, :2], 0.1 * (after - before), atol=1e-4, rtol=0)
        torch.testing.assert_close(found[:, 2], after[:, 0], atol=2e-4, rtol=0)


def test_an_adapter_needs_its_runs_reference_and_says_so(pairs, files, logged):
    tuned_by_sft(pairs, files)
    pairs.fit(module=pairs.module(objective=DPO(), adapter="sft/adapter"), run="run", max_epochs=1)

    def test(adapter):
        return pairs.ours().test(pairs.module(objective=DPO(), adapter=adapter), pairs.data())[0]

    assert test("run/adapter")["test/reward-margin"] > 0.01
    with pytest.raises(UserError, match=r"reference/weights\.safetensors is missing"):
        test(shutil.copytree("run/adapter", "elsewhere/adapter"))
    untrained = test("sft/adapter")
    assert (untrained["test/reward-accuracy"], untrained["test/loss"]) == (50, LN_2)
    assert "so they are their own" in logged.text


def test_each_sequence_is_scored_by_the_reference_once_and_only_if_it_is_needed(
    ratings, scored_by_reference
):
    def fit(**options):
        scored_by_reference.clear()
        module = ratings.module(objective=KTO(), **SGD)
        ratings.fit(module=module, max_epochs=None, **options)
        return sum(scored_by_reference), module.state_dict()

    count, unbroken = fit(run="unbroken", max_steps=7)
    assert count == 2 * 17 + 3  # a training record also has a mismatched sequence
    assert fit(run="run", max_steps=1)[0] == 2 * 8 + 3
    # The run is extended, so the reference's weights are put back for the other records.
    assert fit(run="run", max_steps=4, ckpt_path="last")[0] == 2 * 9
    shutil.rmtree("run/reference")  # a checkpoint is enough
    count, resumed = fit(run="run", max_steps=7, ckpt_path="last")
    assert count == 0
    assert tiny.distance(resumed, unbroken) < 1e-6


def test_a_run_that_a_callback_extends_and_a_second_fit_keep_their_reference(pairs):
    def extend(trainer, *_):
        trainer.fit_loop.epoch_loop.max_steps = 3

    _, unbroken = pairs.fit(module=pairs.module(objective=DPO(), **SGD), max_steps=4)
    options = {"max_steps": 1, "callbacks": LambdaCallback(on_train_batch_start=extend)}
    trainer, module = pairs.fit(module=pairs.module(objective=DPO(), **SGD), **options)
    trainer.callbacks.remove(options["callbacks"])
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(module, pairs.data())
    assert tiny.distance(module.state_dict(), unbroken.state_dict()) < 1e-6


def test_lightnings_own_trainer_resumes_with_the_same_reference(pairs, files):
    tuned_by_sft(pairs, files)

    def fit(trainer, **options):
        module = pairs.module(objective=DPO(), adapter="sft/adapter", warmup_steps=0)
        return pairs.fit(trainer, module, **options)

    unbroken = fit("ours")[1].state_dict()
    fit("lightnings", callbacks=Stop(2))[0].save_checkpoint("stopped.ckpt")
    shutil.move("sft/adapter", "moved")
    module = SFTModule.load_from_checkpoint("stopped.ckpt")
    assert module.objective == DPO()
    pairs.fit("lightnings", module, ckpt_path="stopped.ckpt")
    assert tiny.distance(module.state_dict(), unbroken) < 1e-6


def test_a_resume_keeps_the_objective_and_names_a_changed_setting(pairs, logged):
    pairs.fit(module=pairs.module(objective=DPO()), run="run", callbacks=Stop(1))
    with pytest.raises(UserError, match=r"model\.objective was DPO, and is SimPO"):
        pairs.fit(module=pairs.module(objective=SimPO()), run="run", ckpt_path="last")
    pairs.fit(module=pairs.module(objective=DPO(0.3)), run="run", ckpt_path="last", max_steps=2)
    assert "model.objective.beta was 0.1, and is 0.3" in logged.text


@pytest.mark.parametrize(("objective", "is_off"), [(DPO(), True), (SimPO(), False)])
def test_dropout_is_off_where_there_is_a_reference(pairs, objective, is_off):
    def fit(dropout):
        module = pairs.module(objective=objective, lora=Lora(dropout=dropout))
        return pairs.fit(module=module, max_steps=2, limit_val_batches=0)[1].state_dict()

    assert (tiny.distance(fit(0.5), fit(0)) == 0) == is_off


# Packs


@pytest.mark.parametrize("objective", [DPO(sft_weight=0.2), ORPO(), SimPO(), KTO()])
def test_the_micro_batch_changes_nothing_and_nor_does_running_out_of_memory(pairs, objective):
    def fit(micro_batch_size, *callbacks):
        module, steps = pairs.module(objective=objective, **SGD), Steps()
        options = {"max_epochs": 1, "gradient_clip_val": 0, "limit_val_batches": 0}
        trainer = pairs.ours(**options, callbacks=[steps, *callbacks])
        trainer.fit(module, pairs.data(micro_batch_size=micro_batch_size))
        return module.state_dict(), steps.scores[-1]

    (one, scores), (other, other_scores) = fit(1), fit(8, scarce := Scarce(tokens=70))
    assert scarce.failures
    assert tiny.distance(one, other) < 1e-5
    assert other_scores == pytest.approx(scores, abs=1e-4)


def test_a_pair_computes_its_prompt_once(pairs):
    job = pairs.module(objective=DPO()).resolve_job(pairs.data(), TrainerSettings())
    examples = job.examples("train")
    step = job.data.step_maker(examples=examples).step(0, PackLimit(records=1), DataShard())
    assert len(step.packs) == 8
    for pack in step.packs:
        (example,) = pack.examples
        assert len(pack.ids) <= example.tokens - 2  # an answer's end token is no input
    assert step.computed_tokens == sum(len(pack.ids) for pack in step.packs)


def test_a_pair_that_cannot_fit_ends_with_advice(pairs):
    with pytest.raises(UserError, match=r"One record of \d+ tokens does not fit in memory"):
        pairs.fit(module=pairs.module(objective=DPO()), callbacks=Scarce(tokens=5))


@pytest.mark.parametrize("options", [{"quantization": "nf4"}, {"lora": Lora(use_dora=True)}])
def test_qlora_and_dora_start_at_ln_2_and_are_tested_against_their_start(pairs, options):
    module = pairs.module(objective=DPO(), **options)
    trainer, _ = pairs.fit(module=module, max_epochs=1, callbacks=(steps := Steps()))
    assert steps.losses[0] == LN_2
    validated = trainer.callback_metrics["val/reward-margin"].item()
    scores = pairs.ours().validate(module, pairs.data(), verbose=False)[0]
    assert scores["val/reward-margin"] == pytest.approx(validated, abs=1e-5)


@pytest.mark.parametrize("family", ["qwen3_5_text", "phi3-longrope", "opt"])
def test_a_model_that_is_recurrent_rotates_by_length_or_is_unpacked(
    python, preferences, tmp_path, family
):
    job = PythonJob(families.make(family, tmp_path / "model"), preferences["pairs"])
    module = job.module(objective=DPO())
    job.fit(module=module, max_steps=2, callbacks=(steps := Steps()), run="run")
    assert bool(module.lm.why_unpacked) == (family == "opt")
    assert steps.losses[0] == LN_2
    wanted = logprobs(with_adapter(job.name, "run/adapter"), module.job, "val")
    found = [line["scores"]["chosen-logprob"] for line in lines("run/validate")]
    assert found == pytest.approx([chosen for chosen, _ in wanted], abs=2e-4)


# Scores


def test_what_is_logged_and_what_chooses_the_best_step(pairs):
    logger = CSVLogger("csv")
    trainer, _ = pairs.fit(module=pairs.module(objective=DPO()), run="run", logger=logger)
    logged = Path(logger.log_dir, "metrics.csv").read_text().splitlines()[0].split(",")
    assert {f"{stage}/{n}" for stage in ("train", "val") for n in PREFERENCE_SCORES} <= set(logged)
    results = json.loads(trainer.run.results_file.read_text())
    assert results["monitor"] == "val/reward-accuracy"
    assert (results["val_loss_before"], results["val_reward-accuracy_before"]) == (LN_2, 50)
    assert results["val/reward-accuracy"] == 100
    assert results["outcome"]["verdict"].startswith("helped")
    provenance = read_adapter("run/adapter").provenance
    assert (provenance.objective, provenance.reference) == ("DPO", "base")


def test_ratings_have_each_lines_scores_and_intervals(ratings, capsys):
    ratings.files = ratings.files | {
        "test": tiny.write(Path("test.json"), tiny.ratings(12, seed=5))
    }
    ratings.ours(run="run").test(ratings.module(objective=KTO()), ratings.data())
    trainer, module = ratings.fit(module=ratings.module(objective=KTO()), run="run")
    total = trainer.test(module, ratings.data(), verbose=False)[0]
    for line in (tested := lines("run/test")):
        is_good, scores = line["record_label"], line["scores"]
        assert line["label"] == (line["completion"] if is_good else "")
        assert ("rouge-l" in scores, "rejected-reward" in scores) == (is_good, not is_good)
        signed = scores["chosen-reward"] if is_good else -scores["rejected-reward"]
        assert (scores["reward-margin"], scores["reward-accuracy"]) == (signed, 100 * (signed > 0))
        assert scores["loss"] == pytest.approx(1 / (1 + math.exp(signed)), abs=1e-4)
    mean = sum(line["scores"]["loss"] for line in tested) / 12
    assert total["test/loss"] == pytest.approx(mean, abs=1e-4)

    differences = read_columns(["run"])[1].differences
    assert all(differences[name].interval for name in (*PREFERENCE_SCORES, "loss", "sacrebleu"))
    assert differences["rejected-reward"].verdict == "lower"
    capsys.readouterr()
    score("run/test/generated_predictions.jsonl")
    rescored = json.loads(capsys.readouterr().out)
    assert rescored["predict_rouge-l"] == pytest.approx(total["test/rouge-l"], abs=1e-4)


def test_rewards_of_different_objectives_are_not_compared(pairs):
    for objective in (DPO(), SimPO()):
        pairs.ours(run=type(objective).__name__).test(
            pairs.module(objective=objective), pairs.data()
        )
    column = read_columns(["DPO/test-base", "SimPO/test-base"])[1]
    assert {"reward-accuracy", "chosen-logprob"} <= column.differences.keys()
    assert not {"loss", "reward-margin", "chosen-reward"} & column.differences.keys()
    assert column.settings["model.objective"]["class_path"] == "lit_sft.objectives.SimPO"


def test_a_stopped_test_keeps_its_scores_and_its_references(pairs, scored_by_reference):
    _, module = pairs.fit(module=pairs.module(objective=DPO()), max_epochs=1)
    wanted = pairs.ours().test(module, pairs.data(), verbose=False)[0]

    def stop(*_):
        raise UserError("stopped")

    with pytest.raises(UserError, match="stopped"):
        pairs.ours(run="run", callbacks=LambdaCallback(on_test_epoch_end=stop)).test(
            module, pairs.data()
        )
    scored_by_reference.clear()
    assert pairs.ours(run="run").test(module, pairs.data(), verbose=False)[0] == wanted
    assert not scored_by_reference


@pytest.mark.parametrize(
    ("objective", "rates"),
    [(None, (3e-3, 3e-4)), (DPO(), (3e-5, 3e-6)), (ORPO(), (1e-3, 1e-4))],
)
def test_auto_gives_each_objective_its_rate(pairs, files, objective, rates):
    data = pairs.data() if objective else PythonJob(pairs.name, files).data()
    for finetuning, rate in zip(("lora", "full"), rates, strict=True):
        module = SFTModule(pairs.name, objective=objective, finetuning=finetuning)
        assert module.resolve_job(data, TrainerSettings()).settings.learning_rate == rate


# A user's own


@dataclass
class Smoothed(Objective):
    scores = {"top-1": True}  # noqa: RUF012
    smoothing: float = 0.1

    def compute_loss(self, answers):
        logits, targets = answers.logits(), answers.targets
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)
        return losses, {"top-1": logits.argmax(-1) == targets}


def test_a_loss_on_tokens_as_an_objective_and_as_compute_loss(python, logged):
    class Overriding(SFTModule):
        def compute_loss(self, answers):
            return Smoothed(0.2).compute_loss(answers)[0]

    trainer, module = python.fit(module=python.module(objective=Smoothed(0.2)), max_epochs=1)
    _, other = python.fit(module=python.module(Overriding), max_epochs=1)
    assert tiny.distance(module.state_dict(), other.state_dict()) == 0
    assert 0 <= trainer.callback_metrics["train/top-1"] < 1
    assert "cannot be traced" not in logged.text
    assert SFTModule.load_from_checkpoint(trainer.run.last_checkpoint).objective == Smoothed(0.2)


def test_the_documented_objective(pairs):
    page = (ROOT / "docs/preferences.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(example.splitlines()) < 30
    Path("HuggingFaceTB").mkdir()
    Path("HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(pairs.name)
    tiny.write(Path("pairs.jsonl"), tiny.pairs(4))
    exec(compile(example, "example", "exec"), {"__name__": __name__})
    (results,) = Path("logs").glob("*/*/train_results.json")
    results = json.loads(results.read_text())
    assert results["last_loss"] < results["train_loss"] < 1


class Careless(PairwiseObjective):
    def __init__(self, mistake):
        self.mistake = mistake
        self.uses_reference = mistake != "reference"

    def reward(self, answer):
        return answer.log_ratio

    def pair_loss(self, chosen, rejected):
        return (self.reward(rejected) - self.reward(chosen)).mean()


class Forgetful(SFT):
    def __init__(self, size=1):
        pass


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Careless("mean"), r"pair_loss returned the shape \[\] for 2 pair"),
        (lambda: Careless("reference"), "Set its uses_reference to True"),
        (Forgetful, "takes size, but has no attribute"),
        (lambda: DPO, "Give an instance"),
        (lambda: "DOP", "DOP cannot be imported"),
        (lambda: DPO(beta=0), r"model\.objective\.beta is 0\. Set it above 0"),
        (lambda: DPO(loss="hinge"), "one of sigmoid, ipo"),
    ],
)
def test_mistakes_in_an_objective(pairs, make, words):
    with pytest.raises(UserError, match=words):
        pairs.fit(module=pairs.module(objective=make()), limit_val_batches=0)


def test_a_sanity_check_does_not_make_later_weights_their_own_reference(pairs):
    """`tune` validates in this way, and would see a loss of ln 2 at every learning rate."""
    losses = []
    quickly = LambdaCallback(
        on_train_batch_end=lambda _, module, *__: losses.append(module.validate_quickly()["loss"])
    )
    module = pairs.module(objective=DPO(), **SGD)
    trainer, _ = pairs.fit(module=module, max_steps=1, num_sanity_val_steps=1, callbacks=[quickly])
    assert losses[0] != LN_2
    assert losses == [pytest.approx(float(trainer.callback_metrics["val/loss"]), abs=1e-5)]


def test_an_objective_says_whether_less_of_its_score_is_better():
    class Entropic(SFT):
        scores = MappingProxyType({"entropy": False})

    modes = [natural_mode("train/entropy", each, None) for each in (Entropic(), SFT())]
    assert modes == ["min", "max"]
