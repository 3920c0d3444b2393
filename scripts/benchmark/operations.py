"""The kernel launches and syncs that a GPU would perform, counted on the simulated device."""

from collections import Counter
from functools import partial
from typing import Any

import torch

from lit_sft.console import print_table
from lit_sft.data.batches.balance import DataShard, PackLimit
from lit_sft.memory.budget import gather_cost
from lit_sft.memory.estimate import ModelShape
from lit_sft.models.build import ModelSpec, build_model, initial_values, load_model
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import flash, kernels
from scripts.benchmark.workloads import Workload, in_new_process, workload

_COST_ON_THE_13B = gather_cost(
    ModelShape(0, 0, layer=315_238_400, key_heads=40, head_width=128), on_gpu=True
)
# These ops only allocate or rename a tensor, and launch no kernel.
_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh")


class _Counter:
    def __init__(self) -> None:
        self.ops: Counter[str] = Counter()
        self.inside = False

    def as_one(self, name: str, function: Any) -> Any:
        """Count a function as one GPU launch, however many ops it takes here."""

        def counted(*arguments: Any) -> Any:
            self.ops[name] += 1
            self.inside = True
            try:
                return function(*arguments)
            finally:
                self.inside = False

        return counted

    def note(self, op: Any) -> None:
        name = op.overloadpacket.__name__
        if not (self.inside or op.is_view or name in _FREE):
            self.ops[name] += 1


def _use_gpu_kernels(lm: CausalLM, counter: _Counter) -> None:
    """Only the number of calls matters here, so the flash kernel computes nothing."""

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
            ctx.inputs = inputs
            return counter.as_one("attention", torch.zeros_like)(inputs[0])

        @staticmethod
        def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return counter.as_one("attention", lambda: tuple(map(torch.zeros_like, ctx.inputs)))()

    flash.varlen_attn = lambda query, key, value, *_, **__: Flash.apply(query, key, value)
    versions = dict.fromkeys(kernels.OPS, "compiled") | {"attention": "flash"}
    lm.kernels.use(versions, on_gpu=True, compiler=partial(counter.as_one, "compiled"))


def _count(work: Workload, records: int, gathers: bool) -> tuple[dict[str, int], int]:
    from tests import simulation

    counter = _Counter()

    class Counting(simulation.Simulation):
        def __torch_dispatch__(self, op: Any, *rest: Any, **options: Any) -> Any:
            result = super().__torch_dispatch__(op, *rest, **options)
            if simulation.is_on_device((result, rest)):
                counter.note(op)
            return result

    cli = work.cli("fit", f"--data.global_batch_size={records}", "--data.max_samples=64")
    data = cli.datamodule.read_splits()
    maker = data.step_maker(packed=True, gather_cost=0 if gathers else _COST_ON_THE_13B)
    (pack,) = maker.step(0, PackLimit(), DataShard()).packs
    lm = build_model(
        ModelSpec(work.model, Lora(targets=work.targets, dropout=0.1)), dtype=torch.bfloat16
    )
    _use_gpu_kernels(lm, counter)
    with Counting():
        load_model(lm, simulation.DEVICE, initial_values(lm, 0))
        with lm.adapter_cast_once():
            for _ in range(2):  # the second pack also adds to the gradients of the first
                counter.ops.clear()
                simulation.waits.clear()
                lm(pack.to(simulation.DEVICE)).sum().backward()
    return dict(counter.ops), len(simulation.waits)


def operations(records: str = "2,8,32", targets: str = "all", gathers: bool = False) -> None:
    """For one micro-batch of CSL records, forward and backward, at the 13B's depth in bf16.

    With `gathers`, the records share their prefix even if that does not pay.
    """
    rows = []
    with workload("deep", targets=targets) as work:
        for count in map(int, records.split(",")):
            ops, waits = in_new_process(_count, work, count, gathers)
            rows.append([count, sum(ops.values()), ops["attention"], ops["compiled"], waits])
    print_table("one micro-batch", ["records", "ops", "attention", "compiled", "syncs"], rows)
    print(", ".join(f"{name} {count}" for name, count in Counter(ops).most_common(12)))
