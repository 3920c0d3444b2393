"""Each loss, its gradient and its scores against TRL's, on the same model and token ids.

Our side is the second step of a real `fit` from an adapter, in several packs. By then the model has
moved away from its reference.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from lightning.pytorch.callbacks import Callback
from peft import PeftModel, set_peft_model_state_dict
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from lit_sft import Generation, SFTDataModule, SFTModule, Trainer
from lit_sft.data.sample import Example
from lit_sft.models.trained import TunedWeights
from lit_sft.objectives import DPO, GRPO, KTO, ORPO, Distill, SimPO
from lit_sft.storage.adapter import write_adapter
from scripts.benchmark.post_training import padded
from tests import plain_loop, tiny
from tests.cases import spare
from tests.extensions import letters

pytestmark = pytest.mark.usefixtures("in_tmp_path")
RECORDS = 6


@pytest.fixture(scope="module")
def adapter(models, tmp_path_factory):
    lm, folder = tiny.disturb(tiny.load(models["llama"])), tmp_path_factory.mktemp("start")
    write_adapter(TunedWeights(lm.tuning, {k: p.detach() for k, p in lm.trainable.items()}), folder)
    return str(folder)


@dataclass
class LastStep(Callback):
    losses: list = field(default_factory=list)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.weights = {name: p.detach().clone() for name, p in module.lm.trainable.items()}
        self.gradients = {name: p.grad.clone() for name, p in module.lm.trainable.items()}

    def on_train_batch_end(self, trainer, module, outputs, step, index):
        self.losses.append(outputs["mean_loss"])
        self.examples, self.scores = step.examples, outputs["recent_scores"]
        self.answers = module.criterion.step_answers
        assert len(step.packs) > 1


class Comparison:
    def __init__(self, model, adapter, tmp_path):
        self.model, self.adapter, self.folder = model, adapter, tmp_path

    def ours(self, objective, rows, rate=0.05, new_tokens=1):
        module = SFTModule(
            self.model,
            objective=objective,
            adapter=self.adapter,
            **{"optimizer": "sgd", "learning_rate": rate, "lr_schedule": "constant"},
            generation=Generation(max_new_tokens=new_tokens),
        )
        train = tiny.write(self.folder / "train.json", rows)
        sizes = {"val_size": 0, "global_batch_size": len(rows), "micro_batch_size": 2}
        options = {"max_steps": 2, "gradient_clip_val": 0, "log_every_n_steps": 1}
        self.step = LastStep()
        trainer = Trainer("cpu", **options, callbacks=self.step)
        trainer.fit(module, SFTDataModule(self.model, train=train, **sizes))
        self.policy = self._with_adapter()
        set_peft_model_state_dict(self.policy, self.step.weights)
        return self.step

    def _with_adapter(self):
        base = plain_loop.pretrained(self.model)
        return PeftModel.from_pretrained(base, self.adapter, is_trainable=True)

    def trl(self, trainer, config, uses_reference=True, **settings):
        """TRL tokenises one made-up record. The tests hand it our ids."""
        row = {"prompt": "a", "chosen": "b", "rejected": "c"}
        parts = settings.pop("parts", {})
        reference = {"ref_model": self._with_adapter().merge_and_unload()} if uses_reference else {}
        usual = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
        with patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
            return trainer(
                self.policy,
                args=config(str(self.folder / "trl"), **usual, **settings),
                train_dataset=Dataset.from_list([row, row]),
                processing_class=tiny.tokenizer(),
                **reference | parts,
            )

    def assert_same(self, loss):
        loss.backward()
        named = self.policy.named_parameters()
        theirs = {n.replace(".default", ""): p.grad for n, p in named if p.grad is not None}
        assert self.step.losses[-1] == pytest.approx(loss.item(), abs=1e-5)
        assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-2
        assert tiny.distance(self.step.gradients, theirs) < 1e-5


@pytest.fixture
def compare(models, adapter, tmp_path):
    return Comparison(models["llama"], adapter, tmp_path)


def split(sample):
    return sample.ids[: sample.prompt_length], sample.ids[sample.prompt_length :]


def dpo_batch(trainer, examples):
    rows = []
    for example in examples:
        (prompt, chosen), (_, rejected) = map(split, example.sequences)
        rows.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    return trainer.data_collator(rows)


def padded_batch(examples):
    """As TRL's ORPO and CPO take it."""
    batch = {}
    for index, side in enumerate(("chosen", "rejected")):
        samples = [example.sequences[index] for example in examples]
        for name, rows, padding in (
            ("input_ids", [s.ids for s in samples], 0),
            ("attention_mask", [[1] * len(s.ids) for s in samples], 0),
            ("labels", [s.labels for s in samples], -100),
        ):
            tensors = list(map(torch.tensor, rows))
            batch[f"{side}_{name}"] = torch.nn.utils.rnn.pad_sequence(tensors, True, padding)
    return batch


def assert_same_scores(ours, theirs, names):
    trl_names = {
        "reward-margin": "rewards/margins",
        "chosen-reward": "rewards/chosen",
        "rejected-reward": "rewards/rejected",
        "chosen-logprob": "logps/chosen",
    }
    for name in names:
        assert ours[name] == pytest.approx(theirs[trl_names[name]], abs=1e-5, rel=1e-6), name


def last_metrics(trainer):
    return {name: values[-1] for name, values in trainer._metrics["train"].items()}


REWARDS = ("chosen-reward", "rejected-reward")


@pytest.mark.parametrize(("loss", "beta", "rate"), [("sigmoid", 0.2, 0.02), ("ipo", 0.5, 0.01)])
def test_dpo(compare, loss, beta, rate):
    step = compare.ours(DPO(beta, loss), tiny.pairs(RECORDS), rate)
    first = math.log(2) if loss == "sigmoid" else 1 / (2 * beta) ** 2
    assert step.losses[0] == pytest.approx(first, abs=1e-5)
    assert abs(step.losses[1] - first) > 0.01
    trainer = compare.trl(DPOTrainer, DPOConfig, beta=beta, loss_type=[loss])
    compare.assert_same(
        trainer.compute_loss(trainer.model.train(), dpo_batch(trainer, step.examples))
    )
    theirs = last_metrics(trainer)
    assert_same_scores(step.scores, theirs, ["reward-margin", *REWARDS, "chosen-logprob"])
    assert step.scores["reward-accuracy"] == pytest.approx(100 * theirs["rewards/accuracies"])


def test_dpos_cross_entropy_is_a_mean_for_each_record(compare):
    """TRL's is a mean over a micro-batch's tokens, which is the same for one record at a time."""
    step = compare.ours(DPO(sft_weight=0.3), tiny.pairs(RECORDS))
    trainer = compare.trl(
        DPOTrainer, DPOConfig, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.3]
    )
    losses = [trainer.compute_loss(trainer.model, dpo_batch(trainer, [e])) for e in step.examples]
    compare.assert_same(torch.stack(losses).mean())


def test_a_ranking_is_the_mean_over_all_its_pairs(compare):
    rows = [
        {"prompt": row["input"], "output": [row["chosen"], row["rejected"], "no"][: 2 + n % 2]}
        for n, row in enumerate(tiny.pairs(4))
    ]
    step, losses = compare.ours(DPO(), rows), []
    trainer = compare.trl(DPOTrainer, DPOConfig)
    for example in step.examples:
        sequences = example.sequences
        pairs = [Example([a, b]) for i, a in enumerate(sequences) for b in sequences[i + 1 :]]
        losses.append(trainer.compute_loss(trainer.model, dpo_batch(trainer, pairs)))
    assert sorted(len(example.sequences) for example in step.examples) == [2, 2, 3, 3]
    compare.assert_same(torch.stack(losses).mean())


def test_simpo(compare):
    """TRL adds a cross-entropy by default, which the paper does not have."""
    step = compare.ours(SimPO(beta=2.5, gamma=0.7), tiny.pairs(RECORDS))
    settings = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.5, "simpo_gamma": 0.7}
    trainer = compare.trl(CPOTrainer, CPOConfig, uses_reference=False, **settings)
    loss, metrics = trainer.get_batch_loss_metrics(trainer.model, padded_batch(step.examples))
    compare.assert_same(loss)
    assert_same_scores(step.scores, metrics, ["reward-margin", *REWARDS])


def test_orpo(compare):
    """The odds ratio is TRL's. Its cross-entropy includes the prompt, so ours is the paper's."""
    step = compare.ours(ORPO(beta=0.4), tiny.pairs(RECORDS))
    trainer = compare.trl(ORPOTrainer, ORPOConfig, uses_reference=False, beta=0.4)
    chosen, rejected, *_ = trainer.concatenated_forward(trainer.model, padded_batch(step.examples))
    weighted_ratios, *rewards = trainer.odds_ratio_loss(chosen, rejected)[:3]
    of_chosen = [plain_loop.mean_loss(trainer.model, e.sequences[:1]) for e in step.examples]
    compare.assert_same((torch.stack(of_chosen) - weighted_ratios).mean())
    wanted = [reward.mean().item() for reward in rewards]
    assert [step.scores[name] for name in REWARDS] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("rows", [tiny.ratings(RECORDS), tiny.pairs(3)], ids=["ratings", "pairs"])
def test_kto(compare, rows):
    """TRL gets the entire step as one batch, and our mismatched answers."""
    step = compare.ours(KTO(0.3, desirable_weight=3, undesirable_weight=0.2), rows, rate=0.01)
    assert step.scores["kl"] > 0.01  # or it would be clamped to 0, and not be tested
    settings = {"beta": 0.3, "desirable_weight": 3, "undesirable_weight": 0.2}
    trainer, batch = compare.trl(KTOTrainer, KTOConfig, **settings), []
    answers = [split(s)[1] for example in step.examples for s in example.sequences]
    for example in step.examples:
        prompt, other = split(example.mismatched)
        assert other in answers
        for index, (own_prompt, answer) in enumerate(map(split, example.sequences)):
            assert (own_prompt, answer != other) == (prompt, True)
            ids = {"prompt_ids": prompt, "completion_ids": answer, "KL_completion_ids": other}
            batch.append(ids | {"label": example.has_chosen and index == 0})
    compare.assert_same(trainer.compute_loss(trainer.model.train(), trainer.data_collator(batch)))
    theirs = last_metrics(trainer)
    assert step.scores["kl"] == pytest.approx(theirs["kl"], abs=1e-5)
    assert_same_scores(step.scores, theirs, [*REWARDS, "chosen-logprob"])


def test_orpo_stays_finite_for_an_answer_that_is_certain():
    logprobs = torch.tensor([0.0, -3.0], dtype=torch.float64, requires_grad=True)
    example = Example([tiny.sample([1], [2]), tiny.sample([1], [3])])
    loss, _ = ORPO().evaluate(logprobs, [example])
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-6)
    assert logprobs.grad.isfinite().all()


def letters_or_nothing(prediction, record):
    return 0 if "rain" in record["input"][:9] else letters(prediction, record)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_grpo(compare, models, temperature):
    """TRL gets our finished answers in place of generating, and computes their rewards, their
    advantages and the divisor itself."""
    compare.model, rows = models["brief"], tiny.records(RECORDS)
    objective = GRPO(letters_or_nothing, samples=4, temperature=temperature)
    step = compare.ours(objective, rows, new_tokens=150)
    rollouts = [(rows[index], answer) for index, group in step.answers.rollouts for answer in group]
    assert not any(answer.is_cut_off for _, answer in rollouts)
    assert 0 < step.scores["no-signal-share"] < 1

    class Trainer(GRPOTrainer):
        def _tokenize_prompts(self, prompts):
            return [answer.sequence.prompt for _, answer in rollouts], None, {}

        def _generate_single_turn(self, *_, **__):
            return [split(answer.sequence)[1] for _, answer in rollouts], None, None

    def reward(**_):
        return [letters_or_nothing(answer.text, row) for row, answer in rollouts]

    settings = {"num_generations": 4, "per_device_train_batch_size": len(rollouts)}
    settings |= {"temperature": temperature, "parts": {"reward_funcs": reward}}
    trainer = compare.trl(Trainer, GRPOConfig, uses_reference=False, **settings)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    batch = trainer._generate_and_score_completions([{"prompt": "a"}] * len(rollouts))
    compare.assert_same(trainer.compute_loss(trainer.model, batch))
    theirs = last_metrics(trainer)
    assert step.scores["reward"] == pytest.approx(theirs["reward"])
    assert step.scores["no-signal-share"] == pytest.approx(theirs["frac_reward_zero_std"])
    assert step.scores["answer-length"] == pytest.approx(theirs["completions/mean_length"])


@pytest.mark.parametrize(
    ("beta", "on_policy", "temperature"),
    [(0, 0, 1), (0.3, 0.5, 0.7), (1, 1, 1), spare(0, 1, 0.5), spare(0.5, 0, 1), spare(1, 0, 1.5)],
)
def test_distillation(compare, models, beta, on_policy, temperature):
    compare.model = models["brief"]
    objective = Distill(models["teacher"], beta, on_policy, temperature)
    step = compare.ours(objective, tiny.records(RECORDS), new_tokens=6)
    assert len(step.answers.rollouts) in {0: [0], 0.5: range(1, RECORDS), 1: [RECORDS]}[on_policy]

    class Trainer(GKDTrainer):
        """TRL's loss has a temperature, but its trainer uses that only to sample."""

        generalized_jsd_loss = staticmethod(
            partial(GKDTrainer.generalized_jsd_loss, temperature=temperature)
        )

    parts = {"teacher_model": plain_loop.pretrained(models["teacher"])}
    trainer = compare.trl(Trainer, GKDConfig, uses_reference=False, beta=beta, parts=parts)
    sequences = [example.sequences[0] for example in step.examples]
    batch = padded([{"input_ids": each.ids, "labels": each.labels} for each in sequences])
    compare.assert_same(trainer.compute_loss(trainer.model, batch))
    assert step.scores["divergence"] == pytest.approx(step.losses[-1])
