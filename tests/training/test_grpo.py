"""GRPO in this process: its groups, its seeds, and what a run reports."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_sft import Generation
from lit_sft.cli.compare import compare
from lit_sft.data.sample import Sample
from lit_sft.errors import UserError
from lit_sft.objectives import GRPO, Rollout
from lit_sft.training import preflight
from lit_sft.training.job import TrainerSettings
from tests import tiny
from tests.e2e.faults import Scarce
from tests.extensions import letters

LETTERS = "tests.extensions.letters"


@dataclass
class Steps(Callback):
    seen: list = field(default_factory=list)

    def on_train_batch_end(self, trainer, module, outputs, step, index):
        self.seen.append((step, module.criterion.step_answers, outputs["scores"]))


@pytest.fixture
def fit(python, models):
    python.name = models["brief"]

    def run(reward=LETTERS, data=None, model=None, callbacks=(), **options):
        usual = {"objective": GRPO(reward, samples=4), "generation": Generation(12)}
        module, steps = python.module(**usual | (model or {})), Steps()
        trainer = python.ours(**{"max_steps": 2, "callbacks": [steps, *callbacks]} | options)
        trainer.fit(module, python.data(**{"micro_batch_size": "auto"} | (data or {})))
        return trainer, module, steps.seen

    return run


def prompts(count, seed=0):
    return [{"instruction": "title", "input": row["input"]} for row in tiny.records(count, seed)]


def weights_of(module):
    return dict(module.tuned_weights.tensors)


def judged(rewards, cut_off=()):
    group = [
        Rollout(Sample.of_answer([1], [2]), "", index in cut_off, {"reward": reward})
        for index, reward in enumerate(rewards)
    ]
    return GRPO("rouge-l").judge(group)


def test_a_metric_may_not_share_its_name_with_a_score_of_the_objective(python):
    metrics = [{"class_path": "tests.extensions.Length", "name": "reward"}]

    def try_under(objective):
        module = python.module(objective=objective, metrics=metrics)
        job = module.resolve_job(python.data(), TrainerSettings())
        return preflight.try_metrics(module.metrics, job)

    assert "reward" in try_under(None).total
    with pytest.raises(UserError, match="gives reward, a name that is taken"):
        try_under(GRPO(LETTERS))


def test_an_answer_that_was_cut_off_gets_the_lowest_reward_of_its_group():
    answers = judged([3, 1, 2, 9], cut_off={3})
    assert [answer.scores["reward"] for answer in answers] == [3, 1, 2, 1]
    assert answers[3].weight == answers[1].weight < 0 < answers[2].weight < answers[0].weight
    # Its own reward counts if that is the lowest, or nothing would tell it from the others.
    assert [answer.weight > 0 for answer in judged([1, 1, 0], cut_off={2})] == [True, True, False]


@pytest.mark.parametrize(
    ("rewards", "cut_off"), [([2, 2, 2], ()), ([0.1 + 0.2, 0.3], ()), ([1, 5, 9], {0, 1, 2})]
)
def test_a_group_with_no_signal_has_no_weight(rewards, cut_off):
    assert [answer.weight for answer in judged(rewards, cut_off)] == [0] * len(rewards)


def test_a_step_computes_each_prompt_once_and_no_group_without_signal(fit):
    def reward(prediction, record):
        return letters(prediction, record) * (len(record["input"]) % 2)

    for step, answers, scores in fit(reward)[2]:
        useful = [group for _, group in answers.rollouts if any(a.weight for a in group)]
        assert 0 < len(useful) < len(answers.rollouts) == 8
        assert scores["no-signal-share"] == 1 - len(useful) / 8
        for group in useful:
            prompt = group[0].sequence.prompt
            holders = [
                p for p in step.packs if prompt in [e.sequences[0].prompt for e in p.examples]
            ]
            assert len(holders) == 1
        written = sum(a.sequence.answer_tokens - 1 for group in useful for a in group)
        prompt_tokens = sum(group[0].sequence.prompt_length for group in useful)
        assert sum(pack.tokens for pack in step.packs) <= prompt_tokens + written
        everything = [answer for _, group in answers.rollouts for answer in group]
        assert answers.answer_tokens == sum(a.sequence.answer_tokens for a in everything)
        assert scores["cut-off-share"] == sum(a.is_cut_off for a in everything) / 32


def test_a_run_without_any_signal_changes_nothing_and_says_why(fit, logged):
    _, module, seen = fit(lambda prediction, record: 1)
    assert [[pack.tokens for pack in step.packs] for step, *_ in seen] == [[1], [1]]
    assert not any(t.any() for name, t in weights_of(module).items() if "lora_B" in name)
    assert "For 100% of the prompts, all answers had the same reward" in logged.text


def test_the_result_depends_on_neither_the_packs_nor_a_lack_of_memory(fit):
    sgd = {"optimizer": "sgd", "learning_rate": 0.05}
    _, module, seen = fit(model=sgd)
    scarce = Scarce(tokens=60, step=0)
    _, other, seen_again = fit(model=sgd, data={"micro_batch_size": 3}, callbacks=[scarce])
    assert scarce.failures
    assert [answers.rollouts for _, answers, _ in seen] == [a.rollouts for _, a, _ in seen_again]
    assert tiny.distance(weights_of(module), weights_of(other)) < 1e-6


def test_each_step_and_each_sample_has_a_seed_of_its_own(fit):
    data = {"train": prompts(1), "val": None}
    _, _, seen = fit(model={"learning_rate": 0}, data=data)
    answers = [tuple(a.sequence.ids) for _, each, _ in seen for a in each.rollouts[0][1]]
    assert len(set(answers)) == len(answers) == 8


def test_a_run_on_prompts_alone_learns_and_reports_its_reward(fit, python, logged, capsys):
    def is_short(prediction, record):
        return len(prediction) < 3

    data = {"train": prompts(16), "val": prompts(6, 1), "test": prompts(9, 2)}
    reward = [{"name": is_short, "weight": 2}, "json-valid"]
    options = {"max_steps": 8, "max_epochs": -1, "run": "run", "log_every_n_steps": 4}
    trainer, module, _ = fit(reward, data, {"learning_rate": 0.02}, **options)
    results = json.loads(Path("run/train_results.json").read_bytes())
    assert results["monitor"] == "val/reward"
    assert results["val/reward"] > results["val_reward_before"]
    assert (
        results["val/reward"]
        == 2 * results["val/reward:is_short"] + results["val/reward:json-valid"]
    )
    assert "reward" in results["outcome"]["message"]
    assert trainer.run.best_checkpoint.exists()

    events = EventAccumulator(str(trainer.run.events_dir)).Reload()
    names = ["reward", "reward:is_short", "answer-length", "no-signal-share", "cut-off-share"]
    assert {f"train/{name}" for name in names} < set(events.Tags()["scalars"])
    assert all(f" {name} " in logged.text for name in names)
    for tag in ("train", "val"):
        text = events.Tensors(f"{tag}/predictions/text_summary")[-1].tensor_proto.string_val[0]
        assert b"reward:     2, reward:is_short 1, reward:json-valid 0" in text

    untuned = python.module(objective=module.objective, generation=module.generation)
    for each in (module, untuned):
        python.ours(run="run").test(each, python.data(**data), verbose=False)
    capsys.readouterr()
    compare(["run", "--json"])
    difference = json.loads(capsys.readouterr().out)["results"][1]["differences"]["reward"]
    low, high = difference["interval"]
    assert low < difference["value"] < high


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (lambda: {}["answer"], "has raised KeyError in test_grpo.py, line"),
        (lambda: math.nan, "has returned nan, and not a finite number"),
    ],
)
def test_a_reward_that_fails_stops_the_run_and_loses_no_step(fit, python, bad, problem):
    calls = []

    def reward(prediction, record):
        calls.append((prediction, record))
        return bad() if len(calls) == 40 else letters(prediction, record)

    with pytest.raises(UserError, match=problem) as caught:
        fit(reward, {"val": None}, run="run")
    answer, record = calls[-1]
    for part in (
        repr(answer),
        record["input"],
        "train.json",
        "Step 1 is saved",
        'ckpt_path="last"',
    ):
        assert part in str(caught.value)
    module = python.module(objective=GRPO(reward, samples=4), generation=Generation(12))
    data = python.data(val=None, micro_batch_size="auto")  # as `fit` has, so both round alike
    python.ours(max_steps=2, run="run").fit(module, data, ckpt_path="last")
    assert tiny.distance(weights_of(module), weights_of(fit(data={"val": None})[1])) == 0


def test_a_score_as_the_reward_needs_references(fit):
    with pytest.raises(UserError, match=r"3 record\(s\) of data.train have none.*output"):
        fit("rouge-l", {"train": prompts(3)})


def test_a_missing_function_is_refused_before_the_model_is_loaded(fit, logged):
    with pytest.raises(UserError, match=r"nowhere\.check cannot be imported"):
        fit("nowhere.check")
    assert "Kernels" not in logged.text
