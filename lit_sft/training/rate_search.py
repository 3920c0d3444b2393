"""Which learning rates `tune` tries, how far each goes, and which wins.

A *trial* is the beginning of a real run, on that run's own schedule, so the winner need not start
again. The trials go through two *rounds*, and after each they are judged by the validation loss.

Early on, a higher rate is ahead merely because it has moved further. So the leader of the first
round meets a lower rate in the second: the lowest that it has not clearly beaten, or else the next
one down. There the higher of the two wins only if it is clearly better.
"""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from lit_sft import checksums, files
from lit_sft.errors import UserError, require
from lit_sft.parsing import plain
from lit_sft.training.job import Job

_FACTORS = (0.25, 0.5, 1, 2, 4)
_ROUNDS = (0.15, 0.5)  # where each ends, as a share of the run's steps
_FEWEST_STEPS = 10

RecordLosses = list[tuple[float, int]]  # for each validation record, a sum and its weight


@dataclass
class Trial:
    rate: float
    rounds: list[RecordLosses] = field(default_factory=list)  # for each that it has finished
    has_diverged: bool = False

    def loss(self, round_: int) -> float:
        """The validation loss after a round. It is infinite for a trial that did not get there."""
        if self.has_diverged or round_ >= len(self.rounds):
            return math.inf
        totals, weights = np.transpose(self.rounds[round_])
        return float(totals.sum() / weights.sum())


@dataclass
class RateSearch:
    job: dict[str, Any]  # what all trials must share
    steps: list[int]  # at which the rounds end
    trials: list[Trial]  # from the lowest rate to the highest

    @classmethod
    def around(cls, job: Job) -> Self:
        """A new search around the job's learning rate."""
        require(
            "val" in job.data.splits,
            "tune judges the learning rates by the validation loss, and there are no validation "
            "records. Name some with --data.val, or hold some out with --data.val_size.",
        )
        require(
            _FEWEST_STEPS <= job.total_steps < math.inf,
            f"tune needs a run of a known length, and of at least {_FEWEST_STEPS} steps. This one "
            f"has {job.total_steps}. Set --trainer.max_epochs or --trainer.max_steps.",
        )
        shared = job.identity() | job.schedule() | job.changeable_settings()
        del shared["trainer.precision"]  # which is not known before the Trainer has started
        shared["the validation records"] = job.data.splits["val"].notes.digest
        steps = [math.ceil(share * job.total_steps) for share in _ROUNDS]
        trials = [Trial(factor * float(job.settings.learning_rate)) for factor in _FACTORS]
        return cls(plain(shared), steps, trials)

    @classmethod
    def read(cls, path: Path) -> Self:
        if (stored := checksums.verified(path.read_bytes())) is None:
            raise UserError(f"{path} is damaged. Restore it, or tune again in a new run.")
        return cls(stored["job"], stored["steps"], [Trial(**each) for each in stored["trials"]])

    def write(self, path: Path) -> None:
        files.write_json(path, checksums.with_checksum(asdict(self)))

    def check_matches(self, other: "RateSearch") -> None:
        changed = [key for key, value in other.job.items() if self.job.get(key) != value]
        require(
            not changed,
            f"The trials so far differ from this command in {', '.join(changed)}, so they cannot "
            "be compared. Resume with their settings, or start a new run.",
        )

    def next_trial(self) -> Trial | None:
        """The trial to take through its next round. None once the winner is known."""
        for round_ in range(len(self.steps)):
            for trial in self._in_round(round_):
                if len(trial.rounds) <= round_:
                    return trial
        return None

    def losers(self) -> list[Trial]:
        """The trials whose weights need not be kept. Should one be wanted again, it starts anew."""
        measured = [trial for trial in self.trials if trial.rounds or trial.has_diverged]
        left = self._in_round(1) if self.next_trial() else [self.winner()]
        if len(measured) < len(self.trials):  # a later trial may yet need the one below it
            left = [*left, measured[-1]] if measured else left
        return [trial for trial in measured if trial not in left]

    def winner(self) -> Trial:
        finalists = self._in_round(1)
        require(
            finalists,
            f"Training has diverged at every learning rate, down to {self.trials[0].rate:g}. Give "
            "a much lower --model.learning_rate to search around, or check the model's weights.",
        )
        lower, higher = finalists[0], finalists[-1]
        return higher if _is_clearly_lower(higher.rounds[1], lower.rounds[1]) else lower

    def _in_round(self, round_: int) -> list[Trial]:
        stable = [trial for trial in self.trials if not trial.has_diverged]
        if round_ == 0:
            return stable
        measured = [trial for trial in stable if trial.rounds]
        leader = min(measured, key=lambda trial: trial.loss(0), default=None)
        if leader is None or leader is measured[0]:
            return measured[:2]
        lower = measured[: measured.index(leader)]
        close = (each for each in lower if not _is_clearly_lower(leader.rounds[0], each.rounds[0]))
        return [next(close, lower[-1]), leader]


def _is_clearly_lower(losses: RecordLosses, others: RecordLosses) -> bool:
    """By more than the standard error of the difference, with the records paired."""
    (totals, weights), (other_totals, _) = np.transpose(losses), np.transpose(others)
    differences = totals - other_totals
    mean = differences.sum() / weights.sum()
    error = math.sqrt(((differences - mean * weights) ** 2).sum()) / weights.sum()
    return bool(mean < -error)
