"""Which learning rates `tune` tries, how far each goes, and which wins.

A *trial* is the beginning of a real run, on that run's own schedule, so the winner need not start
again. The trials go through two *rounds*, and after each they are judged by the validation loss,
or by whichever other score is the objective's `goal`.

Early on, a higher rate is ahead merely because it has moved further. So the first round only
narrows the field, and the rate below its leader always goes on.
"""

import math
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

from lit_sft import checksums, files
from lit_sft.errors import UserError, require
from lit_sft.parsing import plain
from lit_sft.training.job import Job

_FACTORS = (0.25, 0.5, 1, 2, 4)
_ROUNDS = (0.15, 0.4)  # where each ends, as a share of the run's steps
_FINALISTS = 3
_FEWEST_STEPS = 10


@dataclass
class Trial:
    rate: float
    losses: list[float] = field(default_factory=list)  # after each round; a reward is negated
    has_diverged: bool = False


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
        new = (trial for trial in self.trials if not (trial.losses or trial.has_diverged))
        unfinished = (trial for trial in self._finalists() if len(trial.losses) < len(self.steps))
        return next(chain(new, unfinished), None)

    def losers(self) -> list[Trial]:
        """The trials whose weights need not be kept. Should one be wanted again, it starts anew."""
        finalists, tried = self._finalists(), [t for t in self.trials if t.losses or t.has_diverged]
        if len(tried) < len(self.trials):  # the next rate may lead, and take this one with it
            finalists += tried[-1:]
        kept = finalists if self.next_trial() else [self.winner()]
        return [trial for trial in tried if trial not in kept]

    def winner(self) -> Trial:
        require(
            finalists := self._finalists(),
            f"Training has diverged at every learning rate, down to {self.trials[0].rate:g}. Give "
            "a much lower --model.learning_rate to search around, or check the model's weights.",
        )
        return min(finalists, key=lambda trial: trial.losses[-1])

    def _finalists(self) -> list[Trial]:
        """The first round's leader, the rate below it, and the best of the others."""
        stable = [trial for trial in self.trials if trial.losses and not trial.has_diverged]
        ranked = sorted(stable, key=lambda trial: trial.losses[0])
        below = [trial for trial in stable if trial.rate < ranked[0].rate][-1:]
        chosen = [*below, *(trial for trial in ranked if trial not in below)][:_FINALISTS]
        return [trial for trial in stable if trial in chosen]
