"""Learner and Evaluator on their own, with no Trainer and no module."""

import math

import pytest
import torch

from lit_sft import Generation, Lora, UserError
from lit_sft.data.batches.packing import pack
from lit_sft.lazy import ShardedTensors, gather_all
from lit_sft.metrics.collection import make_metrics
from lit_sft.models.build import ModelSpec
from lit_sft.models.trained import Provenance
from lit_sft.storage.adapter import read_adapter
from lit_sft.training import quick_validation
from lit_sft.training.criterion import Criterion
from lit_sft.training.evaluator import Evaluator
from lit_sft.training.job import TrainerSettings
from lit_sft.training.learner import Learner
from lit_sft.training.memory_plan import MemoryPlan
from tests import plain_loop, tiny

CPU = torch.device("cpu")


def take_step(learner, optimizer, packs, number, scale=1.0):
    tokens = sum(len(each.targets) for each in packs)
    total = learner.compute_gradients(packs, tokens, lambda each: scale * learner.lm(each).sum())
    return learner.update(optimizer, None, total, tokens, Provenance("base", number))


def learner_of(size):
    folder = tiny.ASSETS / f"small-{size}"
    spec = ModelSpec(str(folder / "model"), Lora(dropout=0))
    learner = Learner.on_device(spec, read_adapter(str(folder / "adapter-start")), CPU)
    return learner, torch.optim.SGD(learner.lm.trainable.values(), 0.05)


@pytest.mark.parametrize("size", ["7b", "13b"])
@pytest.mark.parametrize("per_pack", [1, 3])
def test_steps_give_the_losses_and_the_adapter_of_baichuans_own_code(size, per_pack):
    (learner, optimizer), (expected, samples) = learner_of(size), tiny.expected(size)
    packs = [pack(samples[start : start + per_pack]) for start in range(0, 4, per_pack)]
    losses = [take_step(learner, optimizer, packs, number).mean_loss for number in range(1, 6)]
    assert losses == pytest.approx(expected["sgd_losses"], abs=1e-5)
    after = read_adapter(str(tiny.ASSETS / f"small-{size}/adapter-after-5-steps"))
    assert tiny.distance(learner.snapshot().tensors, after.tensors) < 1e-6


def test_it_knows_where_its_weights_are_from(tmp_path):
    (learner, optimizer), (_, samples) = learner_of("13b"), tiny.expected("13b")
    start = learner.snapshot()
    assert start.path.endswith("adapter-start")
    assert learner.was_loaded_from(start)

    take_step(learner, optimizer, [pack(samples)], 1)
    assert (learner.weights.path, learner.weights.provenance.step) == (None, 1)
    assert not learner.was_loaded_from(start)
    assert tiny.distance(learner.snapshot().tensors, start.tensors) > 0  # which was a copy
    learner.note_saved(tmp_path)
    assert learner.weights_to_keep().path == str(tmp_path)

    assert learner.replace_weights(start)
    assert learner.weights.digest() == start.digest()
    other_rank = Learner.on_device(ModelSpec(learner.spec.source, Lora(rank=2)), None, CPU).weights
    assert other_rank.is_initial
    assert not learner.replace_weights(other_rank)


def test_a_loss_that_is_not_finite_stops_it_and_such_weights_are_not_handed_out():
    (learner, optimizer), (_, samples) = learner_of("13b"), tiny.expected("13b")
    with pytest.raises(UserError, match="The loss is nan at step 7"):
        take_step(learner, optimizer, [pack(samples)], 7, scale=math.nan)
    with pytest.raises(UserError, match="is not finite after step 7"):
        learner.snapshot()


def test_a_lookup_never_starts_a_collective():
    tensors = ShardedTensors({"a": torch.empty(2, device="meta")}, lambda _: torch.ones(2))
    with pytest.raises(RuntimeError, match="all processes must gather it"):
        dict(tensors)
    assert gather_all(tensors)["a"].tolist() == [1, 1]


class ListJournal:
    def __init__(self, saved=()):
        self.saved, self.appended = list(saved), []

    def open_journal(self):
        return self.saved

    def append_to_journal(self, predictions):
        self.appended += predictions


def test_an_evaluator_scores_saves_and_resumes(python):
    module = python.module(generation=Generation(max_new_tokens=4))
    job = module.resolve_job(python.data(), TrainerSettings("test"))
    learner = Learner.on_device(job.spec, None, CPU)
    plan = MemoryPlan(job, learner)
    batches = plan.loaders(lambda: plan.budget, int)["test"]

    def evaluate(journal):
        evaluator = Evaluator(
            job, learner, plan, Criterion(job, learner, plan), len(batches), journal
        )
        with learner.evaluating():
            predictions = [p for batch in batches for p in evaluator.step(batch)]
        by_index = {prediction.index: prediction.text for prediction in predictions}
        return by_index, evaluator.finish(make_metrics(None)).scores

    texts, scores = evaluate(first := ListJournal())
    assert {prediction.index: prediction.text for prediction in first.appended} == texts
    samples = [job.data.splits["test"].sequence(index, -1) for index in range(7)]
    loss = plain_loop.mean_loss(plain_loop.pretrained(python.name), samples).item()
    assert scores["loss"] == pytest.approx(loss, abs=1e-5)
    criterion = Criterion(job, learner, plan, None)
    parts = job, learner, plan, criterion, make_metrics(None)
    quick = quick_validation.validate(*parts, batches, len(batches))
    assert quick == {"loss": pytest.approx(loss, abs=1e-5)}

    resumed = ListJournal(first.appended[:3])
    assert evaluate(resumed) == (texts, pytest.approx(scores))
    assert len(resumed.appended) == 4
