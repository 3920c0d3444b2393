"""Which trials go on, and which wins, given their validation losses."""

import numpy as np
import pytest

from lit_sft.errors import UserError
from lit_sft.training.rate_search import RateSearch, Trial

DIVERGES = None


def search(first, second, noise=0.0):
    """The losses after each round are by rate. Returns the search, and its second round's rates."""
    found, draw, finalists = RateSearch({}, [3, 10], list(map(Trial, first))), np.random, []
    draw.seed(0)
    while trial := found.next_trial():
        finalists += [trial.rate] * len(trial.rounds)
        assert trial not in found.losers() or DIVERGES in second.values()
        loss = (second if trial.rounds else first)[trial.rate]
        if loss is DIVERGES:
            trial.has_diverged = True
            continue
        scatter = draw.normal(0, 1, 100) * noise
        trial.rounds.append([(loss + value, 1) for value in scatter - scatter.mean()])
    return found, finalists


EARLY = {1: 2.0, 2: 1.5, 4: 1.02, 8: 1.01, 16: 1.0}


@pytest.mark.parametrize(
    ("first", "second", "noise", "finalists", "winner"),
    [
        (EARLY, {8: 0.5, 16: 0.6}, 0, [8, 16], 8),
        (EARLY, {8: 0.5, 16: 0.49}, 0, [8, 16], 16),
        (EARLY, {4: 0.5, 16: 0.49}, 0.5, [4, 16], 4),  # both leads are within the noise
        (EARLY, {4: 0.5, 16: 0.3}, 0.5, [4, 16], 16),
        ({1: 1.0, 2: 1.5, 4: 2.0}, {1: 0.9, 2: 0.5}, 0, [1, 2], 2),
        ({1: 1.0, 2: DIVERGES, 4: DIVERGES}, {1: 0.9}, 0, [1], 1),
        (EARLY, {4: 0.5, 8: 0.6, 16: DIVERGES}, 0, [8, 16, 4], 4),
    ],
)
def test_a_higher_rate_must_earn_its_win(first, second, noise, finalists, winner):
    found, tried = search(first, second, noise)
    assert (tried, found.winner().rate) == (finalists, winner)
    assert [trial.rate for trial in found.losers()] == [rate for rate in first if rate != winner]


def test_every_rate_diverges():
    with pytest.raises(UserError, match="diverged at every learning rate, down to 1"):
        search({1: DIVERGES, 2: DIVERGES}, {})[0].winner()
