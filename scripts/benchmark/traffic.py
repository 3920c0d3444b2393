"""The bytes that each rank sends in a step under each layout, beside `plan`'s figure."""

import shlex
from collections import defaultdict
from typing import Any

import psutil
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_sft.console import print_table
from lit_sft.memory import traffic as estimated
from scripts.benchmark.workloads import Workload, layout_arguments, on_ranks, workload

LAYOUTS = (
    "ddp:4,zero1:4,zero2:4,zero3:4,fsdp:4,hsdp:4,cp:2,tp:2,pp:2,fsdp+cp:4,fsdp+tp:4,fsdp+pp:4,"
    "cp+tp:4,parameter_server:2,parameter_server:3,parameter_server:4"
)
_STEPS = 6
# For each of torch's collectives: the argument that holds what this rank contributes, and how often
# a rank sends that much in a ring of n.
_ALL_REDUCE, _GATHER, _SCATTER = lambda n: 2 * (n - 1) / n, lambda n: n - 1, lambda n: (n - 1) / n
_COLLECTIVES = {
    "c10d::allreduce_": (0, _ALL_REDUCE),
    "c10d::allgather_": (1, _GATHER),
    "c10d::_allgather_base_": (1, _GATHER),
    "c10d::_reduce_scatter_base_": (1, _SCATTER),
    "c10d::reduce_scatter_": (1, _SCATTER),
    "c10d::alltoall_base_": (1, _SCATTER),
    "c10d::reduce_": (0, _SCATTER),  # on a chain, all ranks but one pass the tensor on
    "c10d::broadcast_": (0, _SCATTER),
    "c10d::send": (0, lambda _: 1),
    "_c10d_functional::all_reduce": (0, _ALL_REDUCE),
    "_c10d_functional::all_gather_into_tensor": (0, _GATHER),
    "_c10d_functional::reduce_scatter_tensor": (0, _SCATTER),
}
_SILENT = ("recv_", "barrier", "wait_tensor", "_wrap_tensor_autograd")


class SentBytes(TorchDispatchMode):
    """Counts at torch's dispatcher, which all of FSDP's, DeepSpeed's and our collectives pass."""

    total = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace and not op.name().endswith(_SILENT):
            argument, times = _COLLECTIVES[op.name()]
            size = sum(tensor.nbytes for tensor in tree_leaves(args[argument]))
            self.total += size * times(_group_of(args).size())
        return op(*args, **kwargs or {})


def _group_of(arguments: Any) -> dist.ProcessGroup:
    boxed = [each for each in arguments if isinstance(each, torch.ScriptObject)]
    return dist.ProcessGroup.unbox(boxed[0]) if boxed else _resolve_process_group(arguments[-1])


class Probe(Callback):
    """Measures the mean step, and takes `plan`'s figure from the job's own planner.

    The first step is left out, because DeepSpeed learns the order of the layers in it.
    """

    def __init__(self) -> None:
        self.counter, self.written = SentBytes(), 0

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step > 0:
            self.written -= psutil.Process().io_counters().write_chars
            self.counter.__enter__()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step > 1:
            self.counter.__exit__(None, None, None)
            self.written += psutil.Process().io_counters().write_chars

    def on_train_end(self, _trainer: Any, module: Any) -> None:
        planner, budget = module.memory_plan.planner, module.memory_plan.budget
        transfers = estimated.transfers(planner.shape, planner.dims, planner.load(budget))
        steps = _STEPS - 1
        self.figures = self.counter.total / steps, self.written / steps, estimated.total(transfers)


def _rank(work: Workload, layouts: list[str], job: list[str]) -> list[Any]:
    """One process runs all its layouts, since it takes longer to start than they take to run."""
    figures = []
    for layout in layouts:
        cli, probe = work.cli("fit", *layout_arguments(layout), *job), Probe()
        cli.trainer.callbacks.append(probe)
        cli.trainer.fit(cli.model, cli.datamodule)
        figures.append(probe.figures)
    return figures


def traffic(
    model: str = "small-alibi",
    layouts: str = LAYOUTS,
    finetuning: str = "full",
    precision: str = "32-true",
    records: int = 16,
    micro_batch_size: int = 16,
    recompute: str = "none",
) -> None:
    """MB that each rank sends in a step. A layout is its configs, and after a colon its ranks."""
    job = shlex.split(
        f"--data.global_batch_size={records} --data.micro_batch_size={micro_batch_size} "
        f"--model.recompute={recompute} --trainer.max_steps={_STEPS} --trainer.logger=false "
        "--data.max_length=128 --data.skip_bad_records=true --data.max_samples=1024"
    )
    by_ranks, rows = defaultdict(list), []
    for layout, _, count in (each.partition(":") for each in layouts.split(",")):
        by_ranks[int(count)].append(layout)
    with workload(model, finetuning, targets="all", precision=precision) as work:
        for ranks, names in by_ranks.items():
            by_rank = on_ranks(ranks, _rank, work, names, job)
            for name, *figures in zip(names, *by_rank, strict=True):
                counted, written, (expected, *_) = zip(*figures, strict=True)
                each_rank = " ".join(f"{each / 1e6:.2f}" for each in counted)
                compared = f"{expected / 1e6:.2f}", f"{expected / max(counted) - 1:+.1%}"
                rows.append([name, each_rank, *compared, f"{max(written) / 1e6:.2f}"])
    header = ["", "counted on each rank", "plan", "off by", "on gloo's sockets"]
    print_table(
        f"{model}, {finetuning}: MB in a step. The last three are for the most.", header, rows
    )
