"""The names of the scores that no metric gives, and of a named source's scores."""

from collections.abc import Mapping

# Entries of the results that are not scores of a metric
CUT_OFF = "cut_off"  # answers that the model did not end itself
ALSO_IN_TRAIN = "also_in_train"  # records whose input is among the training records
_TIMES = ("runtime", "samples_per_second", "steps_per_second")
COUNTS_AND_TIMES = ("samples", "tokens", CUT_OFF, ALSO_IN_TRAIN, *_TIMES)
LOSSES = ("loss", "perplexity")
# How far a tuned model has moved from its base, on general text
FORGETTING_KL, FORGETTING_LOSS = FORGETTING = ("forgetting-kl", "forgetting-loss-change")
# What an objective on preference data logs, and for each score whether more is better, if either is
PREFERENCE_SCORES: Mapping[str, bool | None] = {
    "reward-accuracy": True,
    "reward-margin": True,
    "chosen-reward": None,
    "rejected-reward": None,
    "chosen-logprob": True,
}
DIVERGENCE = "divergence"  # of a student from its teacher
REWARD = "reward"
# What a step logs of the answers that the model has written for it
NO_SIGNAL, ANSWER_LENGTH, CUT_OFF_SHARE = SAMPLING_SCORES = (
    "no-signal-share",
    "answer-length",
    "cut-off-share",
)
RESERVED = (*LOSSES, *FORGETTING, *COUNTS_AND_TIMES, *PREFERENCE_SCORES)


def reward_part(name: str) -> str:
    return f"{REWARD}:{name}"


def is_reward(name: str) -> bool:
    """Whether this is a reward for generated answers, or one of its parts."""
    return without_source(name).partition(":")[0] == REWARD


def of_source(source: str, scores: Mapping[str, float]) -> dict[str, float]:
    """The scores of a named source, as `NAME/loss` and so on."""
    return {f"{source}/{name}": value for name, value in scores.items()}


def without_source(name: str) -> str:
    """`loss`, for `loss`, `NAME/loss` and `val/NAME/loss`."""
    return name.rpartition("/")[2]


def is_loss(name: str) -> bool:
    """Lower is better for such a score, unless its metric says otherwise."""
    name = without_source(name)
    has_word = any(word in name for word in LOSSES) and not is_reward(name)
    return has_word or name in (*FORGETTING, DIVERGENCE)
