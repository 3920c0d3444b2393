"""How each result's scores differ from the first result's, with confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lit_sft.comparison import bootstrap
from lit_sft.comparison.result import Answer, RecordKey, Result
from lit_sft.console import log
from lit_sft.metrics.classification import MACRO_F1
from lit_sft.metrics.collection import PERCENTAGES
from lit_sft.metrics.names import FORGETTING, LOSSES, REWARD, is_loss, is_reward, without_source
from lit_sft.metrics.scoring import DECIMALS
from lit_sft.storage.results import FORGETTING_DATA, REWARD_USED

_FEW_RECORDS = 30
_ON_OBJECTIVES_SCALE = ("loss", "reward-margin", "chosen-reward", "rejected-reward")
_ROUNDING = 2e-4  # the error from rounding a stored score and its per-record scores


@dataclass
class Difference:
    value: float
    interval: tuple[float, float] | None = None
    verdict: str | None = None  # within noise, better or worse; higher or lower if that is unknown


def higher_is_better(name: str, results: Sequence[Result]) -> bool | None:
    """None if neither the score's metric nor its name shows the direction."""
    for result in results:
        own_name = name.partition("/")[2] if result.source_of(name) else name
        if own_name in (stated := result.stored.get("higher_is_better", {})):
            return stated[own_name]
    if without_source(name) in PERCENTAGES:
        return True
    return False if is_loss(name) else None


def against_the_first(results: Sequence[Result]) -> list[dict[str, Difference]]:
    """The baseline is the first result that has scores. Its own differences are empty."""
    differences: list[dict[str, Difference]] = [{} for _ in results]
    scored = [(r, own) for r, own in zip(results, differences, strict=True) if r.scores]
    if len(scored) < 2:
        return differences
    (first, _), *others = scored
    for result, own in others:
        for name in _comparable_scores(first, result):
            own[name] = Difference(round(result.scores[name] - first.scores[name], DECIMALS))
    if paired := [(result, own) for result, own in others if own]:
        _add_intervals(first, paired)
    return differences


def _comparable_scores(first: Result, other: Result) -> list[str]:
    """Scores on different records, or losses on different tokens, cannot be compared."""
    names = [name for name in first.scores if name in other.scores]
    keys, other_keys = first.answers.keys(), other.answers.keys()
    if keys != other_keys:
        log.warning(
            f"The records differ: {first.name} has {len(keys):,} and {other.name} has "
            f"{len(other_keys):,}, of which {len(keys & other_keys):,} are the same. Their "
            "scores cannot be compared, so no differences are given. Test both on the same data."
        )
        return []
    tokens = [first.answers[key].scores.get("tokens") for key in keys]
    other_tokens = [other.answers[key].scores.get("tokens") for key in keys]
    if any(tokens) and any(other_tokens) and tokens != other_tokens:
        log.warning(
            f"{first.name} and {other.name} tokenize the answers differently, so their losses are "
            "on different scales, and are not compared."
        )
        names = [name for name in names if without_source(name) != "loss"]
    if first.stored.get("objective") != other.stored.get("objective"):
        log.warning(
            f"{first.name} and {other.name} have different objectives, so their losses and rewards "
            "are on different scales, and are not compared."
        )
        names = [name for name in names if without_source(name) not in _ON_OBJECTIVES_SCALE]
    if first.stored.get(REWARD_USED) != other.stored.get(REWARD_USED) and REWARD in names:
        log.warning(
            f"{first.name} and {other.name} have different rewards, which are not compared."
        )
        names = [name for name in names if not is_reward(name)]
    # Raw text has no lines among the predictions, so only its digest shows whether it is the same.
    has_raw_text = "perplexity" in first.scores and "perplexity" in other.scores
    if has_raw_text and first.tokens_digest != other.tokens_digest:
        log.warning(
            f"{first.name} and {other.name} were scored on different tokens, so their perplexities "
            "are not compared. Test both with the same data and tokenizer."
        )
        names = [name for name in names if without_source(name) not in LOSSES]
    if first.stored.get(FORGETTING_DATA) != other.stored.get(FORGETTING_DATA):
        names = [name for name in names if name not in FORGETTING]
    return [name for name in names if _records_of(name, first) == _records_of(name, other)]


def _records_of(score: str, result: Result) -> set[RecordKey] | None:
    """The records of a named source's score. Two results may use one name for different data."""
    if source := result.source_of(score):
        return {key for key, answer in result.answers.items() if answer.source_name == source}
    return None


def _add_intervals(first: Result, paired: list[tuple[Result, dict[str, Difference]]]) -> None:
    # Sorted, so that the order of the lines does not affect the draws.
    keys = sorted(key for key, answer in first.answers.items() if answer.scores)
    if len(keys) < 2:
        return
    if len(keys) < _FEW_RECORDS:
        log.warning(f"With only {len(keys)} records, the intervals may be too narrow.")
    statistics = {}
    results = [first, *(result for result, _ in paired)]
    for number, result in enumerate(results):
        answers = [result.answers[key] for key in keys]
        for name in result.scores:
            if statistic := _of_score(name, result, answers):
                statistics[number, name] = statistic
    if not statistics:
        return
    resampled = dict(zip(statistics, bootstrap.resample(list(statistics.values())), strict=True))
    for number, (_, differences) in enumerate(paired, start=1):
        for name, difference in differences.items():
            if (0, name) in resampled and (number, name) in resampled:
                ends = bootstrap.interval(resampled[number, name] - resampled[0, name])
                low, high = (round(end, DECIMALS) for end in ends)
                difference.interval = low, high
                difference.verdict = _verdict(low, high, higher_is_better(name, results))


def _of_score(name: str, result: Result, answers: list[Answer]) -> bootstrap.Statistic | None:
    reported, is_preference = result.scores[name], "objective" in result.stored
    if not (source := result.source_of(name)):
        return _statistic(name, answers, reported, is_preference)
    own = [answer for answer in answers if answer.source_name == source]
    statistic = _statistic(name.partition("/")[2], own, reported, is_preference) if own else None
    return statistic and statistic.among([answer.source_name == source for answer in answers])


def _statistic(
    name: str, answers: list[Answer], reported: float, is_preference: bool
) -> bootstrap.Statistic | None:
    """None if the per-record values do not reproduce the reported score, as with a ratio."""
    values = [answer.scores.get(name, 0) for answer in answers]
    statistic: bootstrap.Statistic | None
    if name == MACRO_F1:
        pairs = [answer.pair for answer in answers if answer.pair[1]]
        if not pairs or (statistic := bootstrap.macro_f1(pairs)) is None:
            return None
        statistic = statistic.among([bool(answer.pair[1]) for answer in answers])
    elif name == "sacrebleu":
        statistic = bootstrap.corpus_bleu([a.pair if a.pair[1] else ("", "") for a in answers])
    elif name == "loss" and not is_preference:
        statistic = bootstrap.mean(values, [a.scores.get("tokens", math.nan) for a in answers])
    else:  # a record may lack some scores, such as one that has a reward but no reference
        statistic = bootstrap.mean(values, [name in answer.scores for answer in answers])
    is_same = math.isclose(statistic.value(), reported, rel_tol=1e-5, abs_tol=_ROUNDING)
    return statistic if is_same else None


def _verdict(low: float, high: float, higher_is_better: bool | None) -> str:
    if low <= 0 <= high:
        return "within noise"
    is_higher = low > 0
    if higher_is_better is None:
        return "higher" if is_higher else "lower"
    return "better" if is_higher == higher_is_better else "worse"
