"""Which trials go on, and which wins, given their validation losses."""

import pytest

from lit_sft.errors import UserError
from lit_sft.training.rate_search import RateSearch, Trial

DIVERGES = None


def search(first, second):
    """The losses after each round are by rate. Returns the search, and its second round's rates."""
    found, finalists = RateSearch({}, [3, 10], list(map(Trial, first))), []
    discarded = set()
    while trial := found.next_trial():
        finalists += [trial.rate] * len(trial.losses)
        assert trial.rate not in discarded or DIVERGES in second.values()
        loss = (second if trial.losses else first)[trial.rate]
        trial.has_diverged = loss is DIVERGES
        trial.losses += [] if loss is DIVERGES else [loss]
        if found.next_trial():
            discarded |= {loser.rate for loser in found.losers()}
    return found, finalists


EARLY = {1: 2.0, 2: 1.5, 4: 1.2, 8: 1.1, 16: 1.0}


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        (EARLY, {4: 0.5, 8: 0.6, 16: 0.7}, 4),
        (EARLY, {4: 0.7, 8: 0.6, 16: 0.5}, 16),
        ({1: 2.7, 2: 0.62, 4: 0.2, 8: 0.35, 16: 0.6}, {2: 0.5, 4: 0.5, 8: 0.6}, 2),
        ({1: 1.0, 2: 1.1, 4: 1.2, 8: 3.0, 16: 0.9}, {1: 0.5, 8: 0.4, 16: 0.6}, 8),
        ({1: 1.0, 2: 1.5, 4: 2.0, 8: 3.0}, {1: 0.9, 2: 0.5, 4: 0.6}, 2),
        ({1: 1.0, 2: DIVERGES, 4: DIVERGES}, {1: 0.9}, 1),
        (EARLY, {4: 0.5, 8: 0.6, 16: DIVERGES, 2: 0.7}, 4),
    ],
)
def test_the_leader_meets_the_rate_below_it_and_the_best_of_the_others(first, second, winner):
    found, finalists = search(first, second)
    assert (finalists, found.winner().rate) == (list(second), winner)
    assert [trial.rate for trial in found.losers()] == [rate for rate in first if rate != winner]


def test_every_rate_diverges():
    with pytest.raises(UserError, match="diverged at every learning rate, down to 1"):
        search({1: DIVERGES, 2: DIVERGES}, {})[0].winner()
