"""The rules for the settings that change the result and may be `auto`.

Each follows from the data, the model and what trains, and never from the hardware, so a run gives
the same result anywhere. docs/experiments.md has the measurements behind the numbers.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lit_sft.console import log
from lit_sft.errors import at_least
from lit_sft.models.generation import TOKENS_WITHOUT_DATA
from lit_sft.models.nn import moe
from lit_sft.objectives import Objective

Auto = Literal["auto"]

SHORTEST_MAX_LENGTH = 1024  # which is also the length that raw text is split at
_LORA_RATE, _AT_WIDTH, _AT_ALPHA = 3e-4, 4096, 32
_LORA_TO_FULL = 10
LARGEST_BATCH = 128
_ENOUGH_STEPS = 100
_EPOCHS_FOR_BATCH = 4  # a batch is small enough that so many epochs give enough steps
_EPOCHS_OF_RAW_TEXT = (1, 3)  # the fewest and the most
_WARMUP_SHARE, _LONGEST_WARMUP = 0.05, 100
_FEWEST_NEW_TOKENS = 64
_NEW_TOKENS_TO_THINK = 4096
_LOAD_BALANCING = 0.001  # transformers' default for every family that has the setting


@dataclass(frozen=True)
class Choice:
    value: Any
    reason: str = ""  # a choice without one is not logged


class Choices:
    """The values that were chosen for one object's `auto` settings, by their config keys.

    The object replaces each auto by its value. This remembers which settings were auto, so that
    the next job chooses them again.
    """

    def __init__(self) -> None:
        self.made: dict[str, Choice] = {}
        self._earlier: dict[str, Choice] = {}  # these take precedence over the rules
        self._trains = False
        self._logged: dict[str, Any] = {}

    def begin_job(self, stored: Mapping[str, Any], trains: bool) -> None:
        """A job takes a checkpoint's `stored` values, and an evaluation those of the last `fit`."""
        self._trains = trains
        if stored or trains:
            self._earlier = {k: Choice(v, "as in the checkpoint") for k, v in stored.items()}

    def earlier_value(self, key: str) -> Any:
        return self._earlier[key].value if key in self._earlier else None

    def forget(self, key: str) -> None:
        """Let the rule decide this setting, whatever a checkpoint or the last `fit` had."""
        self._earlier.pop(key, None)

    def is_auto(self, key: str, current: Any) -> bool:
        """`current` is the setting as it stands: auto, the user's value, or an earlier choice."""
        return current == "auto" or (key in self.made and self.made[key].value == current)

    def resolve(self, key: str, current: Any, rule: Callable[[], Choice]) -> Any:
        """The user's value, or for auto an earlier choice, or else what `rule` chooses."""
        if not self.is_auto(key, current):
            self.made.pop(key, None)
            return current
        self.made[key] = choice = self._earlier.get(key) or rule()
        if self._trains:
            self._earlier[key] = choice
        return choice.value

    def log_new(self) -> None:
        for key, choice in self.made.items():
            if choice.reason and self._logged.get(key) != choice.value:
                self._logged[key] = choice.value
                log.info(f"{key} is {choice.value}: {choice.reason}.")


def check_at_least(least: int, section: str, **settings: Any) -> None:
    at_least(least, section, **{key: value for key, value in settings.items() if value != "auto"})


def lora_learning_rate(width: int, alpha: float) -> Choice:
    """A step moves a layer's output more where the layer is wider, or alpha larger."""
    rate = _LORA_RATE * math.sqrt(_AT_WIDTH / width * _AT_ALPHA / alpha)
    return Choice(
        _one_digit(rate), f"for LoRA with alpha {alpha:.3g} on a model of width {width:,}"
    )


def full_learning_rate(width: int) -> Choice:
    rate = lora_learning_rate(width, _AT_ALPHA).value / _LORA_TO_FULL
    return Choice(_one_digit(rate), f"for a full run on a model of width {width:,}")


def rate_for_objective(for_sft: Choice, objective: Objective) -> Choice:
    factor, name = objective.learning_rate_factor, type(objective).__name__
    if factor == 1:
        return for_sft
    reason = f"{name} takes {factor:.2g} times SFT's {for_sft.value}, which is {for_sft.reason}"
    return Choice(_one_digit(factor * for_sft.value), reason)


def global_batch_size(records: int) -> Choice:
    """A small data set gets its steps from a small batch, since more epochs would overfit it."""
    for_enough_steps = records * _EPOCHS_FOR_BATCH / _ENOUGH_STEPS
    most = min(math.sqrt(records) / 2, for_enough_steps, LARGEST_BATCH)
    size = 2 ** math.floor(math.log2(max(1, most)))
    steps = math.ceil(records / size)
    return Choice(size, f"an epoch of {records:,} record(s) then has {steps:,} step(s)")


def max_epochs(steps_per_epoch: int, is_text: bool, objective: Objective) -> Choice:
    """`is_text` says that the training data is all raw text, which is soon learned by heart."""
    fewest, most = _EPOCHS_OF_RAW_TEXT if is_text else objective.epochs
    enough = math.ceil(_ENOUGH_STEPS / steps_per_epoch)
    epochs = min(max(enough, fewest), most)
    why = f"a run needs about {_ENOUGH_STEPS}"
    if epochs != enough:
        why = f"{'raw text' if is_text else 'a run'} gets {fewest} to {most} epochs"
    return Choice(epochs, f"that makes {epochs * steps_per_epoch:,} steps, and {why}")


def load_balancing(config: Any) -> Choice:
    if moe.per_token_by_config(config) is None:
        return Choice(0.0)
    own = getattr(config, "router_aux_loss_coef", None)
    return Choice(_LOAD_BALANCING if own is None else own)


def warmup_steps(total_steps: float) -> Choice:
    steps = math.floor(min(_WARMUP_SHARE * total_steps, _LONGEST_WARMUP))
    return Choice(steps, f"{_WARMUP_SHARE:.0%} of the steps, and at most {_LONGEST_WARMUP}")


def max_length(longest: int, context: int) -> Choice:
    """`longest` is the longest sequence of any record that is not raw text, or 0."""
    length = max(_power_of_two(longest), SHORTEST_MAX_LENGTH)
    if length >= context:
        return Choice(context, "the model's context")
    if not longest:
        return Choice(length, "raw text is split at this length")
    return Choice(length, f"that holds the longest record, of {longest:,} tokens")


def max_new_tokens(
    longest_answer: int, context: int, must_think: bool, is_unguided: bool = False
) -> Choice:
    """`must_think` says that the model will reason first, though the answers at hand do not.
    `is_unguided` says that it will not be trained on answers like those."""
    tokens = max(_power_of_two(2 * longest_answer), _FEWEST_NEW_TOKENS)
    reason = f"at least twice the longest answer, of {longest_answer:,} tokens"
    if must_think and tokens < _NEW_TOKENS_TO_THINK:
        tokens, reason = _NEW_TOKENS_TO_THINK, "that leaves room for reasoning"
    elif not longest_answer:
        tokens, reason = TOKENS_WITHOUT_DATA, "the data has no answers to go by"
    elif is_unguided and tokens < TOKENS_WITHOUT_DATA:
        tokens = TOKENS_WITHOUT_DATA
        reason = "the model's own answers may be longer than the data's"
    return Choice(tokens, reason) if tokens < context else Choice(context, "the model's context")


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _one_digit(value: float) -> float:
    """A rate matters only to within a factor of two, and a round one is easier to type."""
    return float(f"{value:.0e}")
