"""Whether a run has helped, in plain words, and what to try if it has not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lit_sft.console import log
from lit_sft.metrics.names import REWARD
from lit_sft.models.trained import FULL, LORA, Finetuning

Verdict = Literal["helped", "helped a little", "learned nothing", "got worse"]

_LEAST_GAIN = 0.02  # a loss that has moved by a smaller share has stayed where it was
_LEAST_RELAPSE = 0.05  # the same for a rise after the best step
_SMALL_GAIN = 0.1
_LEAST_CHANGE = 0.01  # in nats, for losses that are close to 0
_MEMORIZED = 0.25  # a training loss that falls by this share, while validation stays where it was
_FIRST_STEPS = 5  # the loss can fall so quickly that later steps no longer show where it began
_FEW_STEPS = 50
_MOSTLY_IDLE = 0.8  # of the prompts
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
    """A finished run's losses, and the settings that advice may refer to."""

    training: Sequence[float]  # the loss of each step
    validation: dict[int, float]  # the loss by step; step 0 is before training
    best_step: int | None
    learning_rate: float
    finetuning: Finetuning
    limit: tuple[str, int]  # the option that has ended the run, and its value
    rate_factor: float = 1.0  # how the objective's usual learning rate compares with SFT's
    goal: str = "loss"  # what the values are, if they are not the loss

    @property
    def low_rate(self) -> float:
        return _LOW_RATES[self.finetuning] * self.rate_factor

    @property
    def has_low_rate(self) -> bool:
        return self.learning_rate < self.low_rate


def judge(history: History) -> Outcome | None:
    """None if there is only one training loss to go by."""
    validation, best, last = history.validation, history.best_step, len(history.training)
    if best and last in validation and _has_relapsed(validation, best, last):
        return Outcome(
            "got worse",
            f"Validation got worse after step {best}: its {history.goal} rose from "
            f"{validation[best]:.4f} to {validation[last]:.4f}. Use that step's weights, with "
            "--ckpt_path best.",
        )
    if 0 in validation and last in validation:
        name = f"validation {history.goal}"
        return _compare(history, name, validation[0], validation[last], noise=0)
    if last < 2:
        return None
    return _compare(history, f"training {history.goal}", *_training_trend(history.training))


def judge_rewards(history: History, no_signal: Sequence[float]) -> Outcome | None:
    """For a history of rewards, which have any scale and sign.

    `no_signal` is each step's share of the prompts whose answers all had the same reward.
    """
    validation, best, last = history.validation, history.best_step, len(history.training)
    if 0 in validation and last in validation:
        name, before, after, noise = "validation", validation[0], validation[last], 0.0
    elif last > 1:
        name, (before, after, noise) = "training", _training_trend(history.training)
    else:
        return None
    margin = max(_LEAST_GAIN * max(abs(before), abs(after)), noise)
    relapse = _LEAST_RELAPSE * max(abs(before), abs(after))
    change = f"from {before:.4f} to {after:.4f}"
    if best and name == "validation" and validation[best] - max(before, after) > relapse:
        return Outcome(
            "got worse",
            f"Validation got worse after step {best}: its reward fell from {validation[best]:.4f} "
            f"to {after:.4f}. Use that step's weights, with --ckpt_path best.",
        )
    if after > before + margin:
        return Outcome("helped", f"The run has helped: the {name} reward rose {change}.")
    if after < before - margin:
        return Outcome(
            "got worse",
            f"The run has made the model worse: the {name} reward fell {change}. Train again with "
            f"--model.learning_rate {history.learning_rate / _RATE_FACTOR:.2g}.",
        )
    advice = _to_learn(replace(history, training=[-reward for reward in history.training]))
    if (idle := float(np.mean(no_signal))) > _MOSTLY_IDLE:
        advice = (
            f"For {idle:.0%} of the prompts, all answers had the same reward, which teaches "
            "nothing. If those were all wrong, give partial credit, or start from an SFT run."
        )
    message = f"The run has learned next to nothing: the {name} reward went {change}."
    return Outcome("learned nothing", f"{message} {advice}")


def _has_relapsed(validation: dict[int, float], best: int, last: int) -> bool:
    """Whether the best step had gained something, and the last step has lost some of it again."""
    before = validation.get(0, math.inf)
    has_gained = validation[best] < (1 - _LEAST_GAIN) * before
    rise = validation[last] - validation[best]
    return has_gained and rise > max(_LEAST_RELAPSE * validation[best], _LEAST_CHANGE)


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
    margin, change = max(_LEAST_GAIN * before, noise), f"from {before:.4f} to {after:.4f}"
    if after < before - margin:
        is_held_back = history.has_low_rate or len(history.training) < _FEW_STEPS
        if is_held_back and after > (1 - _SMALL_GAIN) * before:
            message = f"The run has helped only a little: the {name} fell {change}."
            return Outcome("helped a little", f"{message} {_to_learn(history)}")
        return Outcome("helped", f"The run has helped: the {name} fell {change}.")
    if after > before + max(margin, _LEAST_CHANGE):
        return Outcome(
            "got worse",
            f"The run has made the model worse: the {name} rose {change}. Train again with "
            f"--model.learning_rate {history.learning_rate / _RATE_FACTOR:.2g}.",
        )
    return Outcome(
        "learned nothing",
        f"The run has learned next to nothing: the {name} went {change}. {_to_learn(history)}",
    )


def _to_learn(history: History) -> str:
    rate, steps = history.learning_rate, len(history.training)
    if not history.has_low_rate and steps < _FEW_STEPS:
        option, value = history.limit
        return f"Train for more steps, with --{option} {math.ceil(value * 2 * _FEW_STEPS / steps)}."
    start, end, noise = _training_trend(history.training) if steps > 1 else (0, 0, 0)
    if end < start - max(_MEMORIZED * abs(start), noise):
        return (
            f"The training {history.goal} did {'rise' if history.goal == REWARD else 'fall'}, so "
            "what it has learned does not carry over. Train on "
            "more records like those of the validation data."
        )
    higher = max(_RATE_FACTOR * rate, history.low_rate)
    return f"Train again with --model.learning_rate {higher:.2g}."
