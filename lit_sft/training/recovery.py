"""Going on after a pack has run out of memory. Smaller packs never change the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_sft.console import log
from lit_sft.data.batches.loaders import Step
from lit_sft.data.batches.packing import Pack
from lit_sft.device_memory import NeedsSmallerBudget, release_cached_memory
from lit_sft.errors import UserError, is_out_of_memory
from lit_sft.memory import trial
from lit_sft.memory.budget import Budget, BudgetPlanner, smallest
from lit_sft.models import build
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel import collectives
from lit_sft.parallel.base import Parallelism

# Runs some packs forward and backward, and returns the sum of their losses
Passes = Callable[[list[Pack]], Tensor]


class Recovery:
    """Owns a job's budget, and lowers it when memory runs out. All ranks make it together."""

    def __init__(self, planner: BudgetPlanner, lm: CausalLM, parallelism: Parallelism) -> None:
        self.planner, self._lm, self._parallelism = planner, lm, parallelism
        # Ranks that split a step differently would lose records, and a loss may trace differently
        # on each.
        self.budget = smallest(collectives.all_gather(parallelism.strategy, planner.budget()))
        # This rank's own. An engine may lower it, and the next validation starts from there.
        self.capacity = self.budget.generation
        self._pack: Pack | None = None  # the one that is running

    def try_largest_pack(self) -> None:
        """Before the first step, if the strategy could not repeat one. It is a collective."""
        parallelism = self._parallelism
        if parallelism.can_repeat_passes:
            return
        any_rank = partial(collectives.any_rank, parallelism.strategy)
        kernels, device = self._lm.kernels, parallelism.device
        budget = trial.verify_budget(self.budget, self.planner, kernels, device, any_rank)
        if budget != self.budget:
            log.warning(f"A trial of the largest pack ran out of memory. The run takes {budget}.")
            self._take(budget)

    @contextmanager
    def running(self, pack: Pack) -> Iterator[None]:
        """Surrounds a pack's passes, so that a failure can be told from its size."""
        self._pack = pack
        yield
        self._pack = None

    def run(self, step: Step, passes: Passes) -> Tensor:
        """Call `passes` on this rank's part of a step, until it fits. It is a collective."""
        if not self._parallelism.can_repeat_passes:
            try:
                return passes(step.packs)
            except Exception as error:
                if is_out_of_memory(error):
                    raise self._needs_smaller_budget(step.packs) from error
                raise
        before = self.budget
        outcome = self._repeat_until_it_fits(step, passes)
        too_long = outcome if isinstance(outcome, int) else 0
        # A rank has recovered alone. All take its budget, since they must split later steps alike.
        strategy = self._parallelism.strategy
        if collectives.any_rank(strategy, bool(too_long) or self.budget != before):
            reports = collectives.all_gather(strategy, (self.budget, too_long))
            budgets, lengths = zip(*reports, strict=True)
            if any(lengths):
                raise self._too_long(min(filter(None, lengths)))
            self._take(smallest(budgets))
            log.warning(
                f"Memory ran out, so the step was repeated. The run goes on with {self.budget}, "
                "which changes no result."
            )
        assert isinstance(outcome, Tensor)
        return outcome

    def _repeat_until_it_fits(self, step: Step, passes: Passes) -> Tensor | int:
        """The sum of the losses, or else the length of a sequence that cannot fit."""
        packs, device = step.packs, self._parallelism.device
        restore_random_state = _random_state(device)
        while True:
            try:
                return passes(packs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Only outside the handler has the traceback let go of the failed pass's tensors.
            for parameter in self._lm.trainable.values():
                parameter.grad = None
            release_cached_memory(device)
            restore_random_state()
            smaller = self._after_failure(packs)
            if smaller is None:
                return len(self._failed(packs).ids)
            self._take(smaller)
            packs = [pack.to(device) for pack in step.repack(smaller.limit)]

    def _failed(self, packs: list[Pack]) -> Pack:
        """A pipeline runs several packs at once, so there the largest is taken."""
        return self._pack or max(packs, key=lambda pack: len(pack.ids))

    def _after_failure(self, packs: list[Pack]) -> Budget | None:
        failed, longest = self._failed(packs), max(pack.paths.size(1) for pack in packs)
        # No option makes a pack smaller than one record, though that may have several sequences.
        is_one_record = self.budget.limit.records == 1 and not self._parallelism.can_repeat_passes
        is_one_sequence = len(failed.paths) == 1 or is_one_record
        return self.planner.after_failure(self.budget, len(failed.ids), is_one_sequence, longest)

    def _take(self, budget: Budget) -> None:
        self.budget = budget
        build.set_recompute(self._lm, budget.recompute, budget.tiles)

    def _needs_smaller_budget(self, packs: list[Pack]) -> UserError:
        failed, smaller = self._failed(packs), self._after_failure(packs)
        if smaller is None:
            return NeedsSmallerBudget(str(self._too_long(failed.paths.size(1))), {})
        # However long the records are, so many of them have half the failed pack's tokens.
        records = max(1, len(failed.ids) // 2 // self.planner.workload.longest)
        options: dict[str, Any] = {"data.micro_batch_size": records}
        if smaller.recompute != "none":
            options["model.recompute"] = smaller.recompute
        return NeedsSmallerBudget(
            f"A micro-batch of {len(failed.ids):,} tokens ran out of memory, and "
            f"{self._parallelism.label} cannot repeat a step.",
            options,
        )

    def _too_long(self, length: int) -> UserError:
        traced = 0 if self.planner.tracer.model_problem else self.planner.longest_that_fits(length)
        advice = f"By a trace of the model, {traced:,} tokens fit: pass --data.max_length {traced}"
        if not 0 < traced < length:  # the trace knows nothing of what else takes memory
            advice = f"Free the device of other programs, or try --data.max_length {length // 2}"
        return UserError(
            f"One sequence of {length:,} tokens does not fit in memory, even with model.recompute "
            f"{self.budget.recompute}. {advice}, in a new run. To keep the length, leave more room "
            "with --config fsdp or tp on several devices, or with --config qlora. `lit_sft plan` "
            "shows which of them fit."
        )


def _random_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that puts torch's generators back, for a loss that draws from them."""
    of_host = torch.get_rng_state()
    of_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore() -> None:
        torch.set_rng_state(of_host)
        if of_gpu is not None:
            torch.cuda.set_rng_state(of_gpu, device)

    return restore
