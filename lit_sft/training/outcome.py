"""Whether a run has helped, in plain words, and what to try if it has not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lit_sft.console import log
from lit_sft.metrics.names import REWARD
from lit_sft.models.trained import FULL, LORA, Finetuning

Verdict = Literal["helped", "helped a little", "learned nothing", "got worse"]

_LEAST_GAIN = 0.02  # a value that has moved by a smaller share counts as unchanged
_LEAST_RELAPSE = 0.05  # the same for getting worse after the best step
_SMALL_GAIN = 0.1
_LEAST_CHANGE = 0.01  # a value close to 0 must also get worse by this much
_MEMORIZED = 0.25  # a gain of this share in training, with none in validation, is overfitting
_FIRST_STEPS = 5  # the loss can fall so quickly that later steps no longer show where it began
_FEW_STEPS = 50
_MOSTLY_NO_SIGNAL = 0.8  # of the prompts
_RATE_FACTOR = 5
# Below these learning rates, more steps of SFT do little.
_LOW_RATES = {LORA: 2e-4, FULL: 1e-5}


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    message: str

    def log(self) -> None:
        (log.info if self.verdict == "helped" else log.warning)(self.message)


@dataclass(frozen=True)
class History:
    """A finished run's values of its `goal`, and the settings that advice may refer to."""

    training: Sequence[float]  # of each step
    validation: dict[int, float]  # by step; step 0 is before training
    best_step: int | None
    learning_rate: float
    finetuning: Finetuning
    limit: tuple[str, int]  # the option that has ended the run, and its value
    rate_factor: float = 1.0  # how the objective's usual learning rate compares with SFT's
    goal: str = "loss"  # what the values are: the loss, the divergence or the reward
    # For each step, the share of the prompts whose answers all had the same reward
    no_signal: Sequence[float] = ()

    def gain(self, before: float, after: float) -> float:
        """By how much `after` is the better value. It is negative if `after` is the worse one."""
        return after - before if self.goal == REWARD else before - after

    @property
    def verbs(self) -> tuple[str, str]:
        """For a message: what the goal did when it improved, and when it got worse."""
        return ("rose", "fell") if self.goal == REWARD else ("fell", "rose")

    @property
    def low_rate(self) -> float:
        return _LOW_RATES[self.finetuning] * self.rate_factor

    @property
    def has_low_rate(self) -> bool:
        return self.learning_rate < self.low_rate


def judge(history: History) -> Outcome | None:
    """None if there is only one training step to go by."""
    validation, best, last = history.validation, history.best_step, len(history.training)
    if best and last in validation and _has_relapsed(history, best, last):
        return Outcome(
            "got worse",
            f"Validation got worse after step {best}: its {history.goal} {history.verbs[1]} from "
            f"{validation[best]:.4f} to {validation[last]:.4f}. Use that step's weights, with "
            "--ckpt_path best.",
        )
    if 0 in validation and last in validation:
        name = f"validation {history.goal}"
        return _compare(history, name, validation[0], validation[last], noise=0)
    if last < 2:
        return None
    return _compare(history, f"training {history.goal}", *_training_trend(history.training))


def _has_relapsed(history: History, best: int, last: int) -> bool:
    """Whether the best step had gained something, and the last step has lost some of it again."""
    before, at_best = history.validation.get(0), history.validation[best]
    has_gained = before is None or history.gain(before, at_best) > _LEAST_GAIN * abs(before)
    lost = -history.gain(at_best, history.validation[last])
    return has_gained and lost > max(_LEAST_RELAPSE * abs(at_best), _LEAST_CHANGE)


def _training_trend(losses: Sequence[float]) -> tuple[float, float, float]:
    """The mean loss at the start and at the end, and by how much the two may differ by chance.

    Each step has other records. The differences between neighbouring steps show how much that
    alone moves the loss, and their median is not misled by the steep fall of the first steps.
    """
    quarter = max(1, len(losses) // 4)
    first, last = losses[: min(quarter, _FIRST_STEPS)], losses[-quarter:]
    differences = np.diff(losses)
    # For normal noise, this median is 0.95 of one step's standard deviation.
    deviation = float(np.median(np.abs(differences - np.median(differences)))) / 0.95
    standard_error = deviation * math.sqrt(1 / len(first) + 1 / len(last))
    return float(np.mean(first)), float(np.mean(last)), 2 * standard_error


def _compare(history: History, name: str, before: float, after: float, noise: float) -> Outcome:
    gain, margin = history.gain(before, after), max(_LEAST_GAIN * abs(before), noise)
    (improved, worsened), change = history.verbs, f"from {before:.4f} to {after:.4f}"
    if gain > margin:
        is_held_back = history.has_low_rate or len(history.training) < _FEW_STEPS
        if is_held_back and gain < _SMALL_GAIN * abs(before):
            message = f"The run has helped only a little: the {name} {improved} {change}."
            return Outcome("helped a little", f"{message} {_to_learn(history)}")
        return Outcome("helped", f"The run has helped: the {name} {improved} {change}.")
    if -gain > max(margin, _LEAST_CHANGE):
        return Outcome(
            "got worse",
            f"The run has made the model worse: the {name} {worsened} {change}. Train again with "
            f"--model.learning_rate {history.learning_rate / _RATE_FACTOR:.2g}.",
        )
    return Outcome(
        "learned nothing",
        f"The run has learned next to nothing: the {name} went {change}. {_to_learn(history)}",
    )


def _to_learn(history: History) -> str:
    """The advice for a run that has learned little or nothing."""
    if history.no_signal and (share := float(np.mean(history.no_signal))) > _MOSTLY_NO_SIGNAL:
        return (
            f"For {share:.0%} of the prompts, all answers had the same reward, which teaches "
            "nothing. If those were all wrong, give partial credit, or start from an SFT run."
        )
    rate, steps = history.learning_rate, len(history.training)
    if not history.has_low_rate and steps < _FEW_STEPS:
        option, value = history.limit
        return f"Train for more steps, with --{option} {math.ceil(value * 2 * _FEW_STEPS / steps)}."
    start, end, noise = _training_trend(history.training) if steps > 1 else (0, 0, 0)
    if history.gain(start, end) > max(_MEMORIZED * abs(start), noise):
        return (
            f"The training {history.goal} {history.verbs[0]}, so what the model has learned does "
            "not carry over. Train on more records like those of the validation data."
        )
    higher = max(_RATE_FACTOR * rate, history.low_rate)
    return f"Train again with --model.learning_rate {higher:.2g}."
