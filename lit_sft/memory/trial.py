"""Trying a budget's largest pack on the real device, before the first step.

A rank that runs out of memory between two collectives cannot continue, and leaves the others
waiting. So the pack runs on a replica, which has no collectives, and the ranks then share results.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lit_sft.console import warn_once
from lit_sft.device_memory import release_cached_memory
from lit_sft.errors import first_line, is_out_of_memory
from lit_sft.memory import replica
from lit_sft.memory.budget import Budget, BudgetPlanner
from lit_sft.memory.replica import Convert, PackShape
from lit_sft.memory.tracing import loss_from_logits
from lit_sft.models import build
from lit_sft.models.nn.answers import Answers
from lit_sft.ops import cpu_matmul
from lit_sft.ops.kernels import Kernels


def verify_budget(
    budget: Budget,
    planner: BudgetPlanner,
    kernels: Kernels,
    device: torch.device,
    any_rank: Callable[[bool], bool],
) -> Budget:
    """Return `budget`, or the first smaller one that runs on every rank. This is a collective.

    If none runs, return the smallest, because a real step takes a little less memory than a trial.
    """
    longest = planner.workload.longest
    while any_rank(_runs_out_of_memory(budget, planner, kernels, device)):
        is_one_sequence = budget.limit.sequences == 1
        smaller = planner.after_failure(budget, budget.tokens, is_one_sequence, longest)
        if smaller is None:
            break
        budget = smaller
    return budget


def _runs_out_of_memory(
    budget: Budget, planner: BudgetPlanner, kernels: Kernels, device: torch.device
) -> bool:
    has_run_out = False
    try:
        with isolate_rng(), torch.enable_grad():
            _run_largest_pack(budget, planner, kernels, device)
    except Exception as error:
        has_run_out = is_out_of_memory(error)
        if not has_run_out:  # a real error will be raised again by the first step
            warn_once(f"The largest micro-batch could not be tried: {first_line(error)}")
    release_cached_memory(device)
    return has_run_out


def _run_largest_pack(
    budget: Budget, planner: BudgetPlanner, kernels: Kernels, device: torch.device
) -> None:
    tracer, dims = planner.tracer, planner.dims
    # Lightning may have made the GPU the default device. Run the passes outside this context,
    # because it would make the ops compile again.
    with torch.device("cpu"):
        lm = replica.as_on_one_device(tracer.build(), dims).train()
        needs = planner.needs(budget)
        packs = [shape.example(dims) for shape in _largest_shapes(budget, planner)]
    lm.kernels.use(kernels.versions, kernels.on_gpu)
    build.set_recompute(lm, budget.recompute, budget.tiles)
    weights = list(lm.parameters())
    trained = (weight for weight in weights if weight.requires_grad)
    replica.fill(weights, _sharing_zeros(weights, device), _sharing_zeros(trained, device))
    lm.to(device)

    # The gradients, the optimizer state and any teacher do not exist yet, so reserve their memory.
    later = needs.gradients + needs.optimizer + needs.teacher
    _reserved = torch.empty(later, dtype=torch.uint8, device=device)
    loss: replica.Loss = Answers.cross_entropy
    if tracer.loss_communicates:
        loss = loss_from_logits
    elif tracer.make_loss:
        loss = tracer.make_loss(lm, device, lambda tensor: tensor.detach().to(device, copy=True))
    with cpu_matmul.at_full_speed(device, lm.dtype):
        for pack in packs:
            loss(lm.answers(pack.to(device))).sum().backward()


def _largest_shapes(budget: Budget, planner: BudgetPlanner) -> set[PackShape]:
    """The two extremes of the largest pack: few long sequences, and many short ones."""
    of_longest = planner.largest_pack(budget)
    if budget.limit.sequences == 1:
        return {of_longest}
    shortest = min(min(step.lengths) for step in planner.workload.steps)
    length = max(shortest, math.ceil(budget.keys / (budget.limit.records or math.inf)))
    return {of_longest, replace(of_longest, length=min(length, of_longest.length))}


def _sharing_zeros(tensors: Iterable[Tensor], device: torch.device) -> Convert:
    """Return a function that makes tensors of zeros, which all share one buffer."""
    size = max(tensor.nbytes for tensor in tensors)
    zeros = torch.zeros(size, dtype=torch.uint8, device=device)
    return lambda like: zeros[: like.nbytes].view(like.dtype).view(like.shape).detach()
