"""Running out of memory in one process. tests/e2e/test_recovery.py has several."""

import pytest
import torch
from lightning.pytorch.callbacks import Callback

from lit_sft import Lora, SFTModule, UserError
from lit_sft.models.causal_lm import CausalLM
from lit_sft.training import learner
from tests import tiny
from tests.e2e.faults import Scarce
from tests.extensions import Hungry, Smoothed
from tests.inference.test_engine import run_out_of_memory

LORA = Lora(targets="all", dropout=0.3)


def fit(python, kind=SFTModule, trainer="ours", callbacks=(), **options):
    module = python.module(kind, lora=LORA, optimizer="sgd", learning_rate=0.05)
    short = {"max_epochs": 1, "limit_val_batches": 0, "gradient_clip_val": 0}
    own = getattr(python, trainer)(callbacks=list(callbacks), **short, **options)
    own.fit(module, python.data(micro_batch_size="auto"))
    return module


@pytest.fixture
def undisturbed(python):
    return fit(python).state_dict()


@pytest.mark.parametrize("backward", [False, True])
def test_a_step_is_repeated_with_smaller_packs_and_the_run_keeps_them(
    python, undisturbed, logged, backward
):
    scarce = Scarce(tokens=50, backward=backward)
    module = fit(python, callbacks=[scarce])
    assert tiny.distance(module.state_dict(), undisturbed) < 1e-6
    assert scarce.failures > 0
    assert module.memory_plan.budget.limit.tokens <= 50
    assert module.memory_plan.budget.recompute == "none"
    assert logged.text.count("Memory ran out, so the step was repeated") == 1


def test_recomputation_comes_once_a_pack_of_one_sequence_fails(python, undisturbed):
    module = fit(python, callbacks=[Scarce(tokens=0, backward=True, enough="full")])
    assert module.memory_plan.budget.tokens == module.memory_plan.planner.workload.longest
    assert module.memory_plan.budget.recompute == "full"
    assert tiny.distance(module.state_dict(), undisturbed) < 1e-6


def test_a_device_without_room_recomputes_from_the_start_and_says_so(
    python, undisturbed, logged, monkeypatch
):
    monkeypatch.setattr(learner, "free_memory", lambda *_: 1)
    module = fit(python)
    assert "This job is unlikely to fit" in logged.text
    recompute = module.memory_plan.budget.recompute
    assert f"Memory is short, so model.recompute is {recompute}." in logged.text
    assert tiny.distance(module.state_dict(), undisturbed) < 1e-6


@pytest.mark.parametrize("trainer", ["ours", "lightnings"])
def test_the_error_may_come_from_a_users_loss(python, undisturbed, trainer):
    module = fit(python, Hungry, trainer)
    assert tiny.distance(module.state_dict(), undisturbed) < 1e-6


def test_the_hosts_own_error_is_one_too(python, undisturbed):
    class Greedy(SFTModule):
        def compute_loss(self, answers):
            if len(answers.lengths) > 2 and not answers.targets.is_meta:
                torch.empty(1 << 60, dtype=torch.uint8)
            return answers.cross_entropy()

    assert tiny.distance(fit(python, Greedy).state_dict(), undisturbed) < 1e-6


def test_one_sequence_that_cannot_fit_says_what_would(python):
    with pytest.raises(UserError, match=r"(?s)One sequence of \d+ tokens.*--data.max_length \d+"):
        fit(python, callbacks=[Scarce(tokens=0)])


def test_a_users_loss_is_traced_under_a_trainer(python, logged):
    module = fit(python, Smoothed)
    assert module.memory_plan.planner.tracer.make_loss
    assert "cannot be traced" not in logged.text


def test_validation_recovers_too_with_the_same_scores(python):
    module, data = python.module(), python.data(val=python.files["test"], micro_batch_size="auto")
    (wanted,) = python.ours().validate(module, data)
    run_out_of_memory(module.lm.layers[1], lambda hidden: hidden.shape[:2].numel() > 30)
    (scores,) = python.ours().validate(module, data)
    assert module.memory_plan.capacity != module.memory_plan.budget.generation
    assert scores == pytest.approx(wanted, abs=1e-5)


def test_another_error_is_not_retried(python):
    class Broken(SFTModule):
        def compute_loss(self, answers):
            raise RuntimeError("mine")

    with pytest.raises(RuntimeError, match="mine"):
        fit(python, Broken)


def test_a_model_that_cannot_be_traced_trains_a_sequence_at_a_time(
    python, undisturbed, logged, monkeypatch
):
    hidden_where_read = CausalLM.hidden_where_read

    def reads_values(*arguments, **options):
        hidden = hidden_where_read(*arguments, **options)
        assert hidden.sum().item() != 0
        return hidden

    monkeypatch.setattr(CausalLM, "hidden_where_read", reads_values)
    module = fit(python)
    assert "This model's memory cannot be traced" in logged.text
    assert module.memory_plan.budget.limit.sequences == 1
    assert tiny.distance(module.state_dict(), undisturbed) < 1e-6


def test_in_half_precision_each_pack_has_added_its_gradient_in_fp32_by_the_hook(python):
    """The adapter is cast once a step, which must give what casting it at each use does."""

    class Compare(Callback):
        def on_train_batch_start(self, trainer, module, step, _):
            self.wanted, weights = [], list(module.lm.trainable.values())
            total = [torch.zeros_like(weight) for weight in weights]
            for pack in step.packs:
                terms = torch.autograd.grad(module(pack) * (1 / step.answer_tokens), weights)
                total = [a + b for a, b in zip(total, terms, strict=True)]
                self.wanted.append(total)

        def on_after_backward(self, trainer, module):
            found = [weight.grad for weight in module.lm.trainable.values()]
            for ours, wanted in zip(found, self.wanted.pop(0), strict=True):
                assert ours.dtype == torch.float32
                assert (ours - wanted).norm() <= 0.03 * wanted.norm()

    compare = Compare()
    short = {"max_steps": 2, "limit_val_batches": 0, "precision": "bf16-mixed"}
    python.fit(module=python.module(lora=LORA), callbacks=[compare], **short)
    assert compare.wanted == []
