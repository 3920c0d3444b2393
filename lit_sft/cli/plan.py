"""`lit_sft plan`: what each strategy would need, and which to choose."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_sft.cli.arguments import CONFIG_FLAGS, CONFIGS
from lit_sft.cli.parser import CLI
from lit_sft.console import out, print_table
from lit_sft.data.batches.balance import SortedSequences
from lit_sft.device_memory import total_memory
from lit_sft.errors import UserError, first_line, require
from lit_sft.memory.budget import Budget, BudgetPlanner, Workload
from lit_sft.memory.estimate import Estimate, ModelShape
from lit_sft.memory.tracing import Tracer
from lit_sft.models import quantization
from lit_sft.models.build import build_model, quantizes_experts
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.precision import default_device, dtype_for_model
from lit_sft.models.pretrained.source import context_length
from lit_sft.models.quantization import Quantization
from lit_sft.models.trained import LORA, finetuning_of
from lit_sft.models.tuning import trainable
from lit_sft.parallel import fsdp
from lit_sft.parallel.base import ParallelDims
from lit_sft.parallel.model_parallel.strategy import why_cannot_split
from lit_sft.training import auto, memory_plan

_ZERO = partial(ParallelDims, deepspeed=True)
_DATA_PARALLEL = {
    "ddp": ParallelDims(),
    "zero1": _ZERO(stage=1),
    "zero2": _ZERO(stage=2),
    "zero2_offload": _ZERO(stage=2, offload_optimizer=True),
    "zero3": _ZERO(stage=3),
    "zero3_offload": _ZERO(stage=3, offload_optimizer=True, offload_parameters=True),
    "fsdp": ParallelDims(stage=3),
}
CHOICES = (*_DATA_PARALLEL, "zero3_nvme", "tp", "pp", "qlora")
# These costs only rank the strategies that fit. Sending a byte costs what it does on PCIe.
_ARITHMETIC = {"none": 1, "selective": 1.22, "full": 1.5, "offload": 1.55}
_OPERATIONS_PER_BYTE = 5000


@dataclass
class Option:
    name: str
    dims: ParallelDims
    budget: Budget
    needs: Estimate
    fits: bool
    cost: float
    is_qlora: bool

    @property
    def label(self) -> str:
        """Without a strategy of its own, the qlora recipe runs under DDP."""
        if not self.is_qlora:
            return self.name
        return "qlora" if self.name == "ddp" else f"qlora+{self.name}"

    @property
    def arguments(self) -> list[str]:
        key = {"tp": "tensor", "pp": "pipeline"}.get(self.name)
        size = [f"--trainer.strategy.{key}", str(getattr(self.dims, key))] if key else []
        return [*(word for name in self.label.split("+") for word in ("--config", name)), *size]


@dataclass
class Planner:
    lm: CausalLM
    workload: Workload
    devices: int
    room: float
    tracer: Tracer
    is_qlora: bool

    def option(self, name: str, shape: ModelShape, dims: ParallelDims) -> Option:
        planner = BudgetPlanner(shape, self.tracer, dims, self.workload, self.room)
        budget = planner.budget()
        needs = planner.needs(budget)
        per_token = 4 * shape.layers * shape.layer + 2 * shape.trained_in_layers
        work = per_token * self.workload.step_tokens / self.devices
        work *= _ARITHMETIC[budget.recompute] / (1 - needs.idle)
        cost = work + _OPERATIONS_PER_BYTE * needs.traffic
        return Option(name, dims, budget, needs, planner.fits(budget), cost, self.is_qlora)

    def options(self) -> Iterator[Option]:
        lm, devices = self.lm, self.devices
        shape = ModelShape.of(lm)
        for name, dims in _DATA_PARALLEL.items():
            if self._is_worth_a_row(name):
                yield self.option(name, shape, replace(dims, data=devices))
        for name in ("tp", "pp"):
            if option := self._fewest_ways(name, shape):
                yield option

    def _is_worth_a_row(self, name: str) -> bool:
        if name.startswith("zero3") and trainable.needs_unsharded_weights(self.lm):
            return False
        if name == "fsdp" and fsdp.why_cannot_shard(self.lm):
            return False
        # Under QLoRA, only sharding the weights saves more than a little.
        return (
            not self.is_qlora or name == "ddp" or (name in ("zero3", "fsdp") and self.devices > 1)
        )

    def _fewest_ways(self, name: str, shape: ModelShape) -> Option | None:
        """The smallest split that fits, or else the largest possible one."""
        option = None
        for ways in range(2, self.devices + 1):
            tensor, pipeline = (ways, 1) if name == "tp" else (1, ways)
            if why_cannot_split(self.lm, tensor, pipeline, self.devices):
                continue
            dims = ParallelDims(self.devices // ways, tensor=tensor, pipeline=pipeline)
            option = self.option(name, shape, dims)
            if option.fits:
                break
        return option


def plan(cli: CLI) -> None:
    module, device_memory = cli.model, cli.config.device_memory
    trainer = cli.config.trainer  # only its settings, since the devices need not be here
    require(device_memory is None or device_memory > 0, "--device_memory must be above 0.")
    device = default_device() if trainer.accelerator == "auto" else trainer.accelerator
    on_gpus = device != "cpu" or (device_memory and trainer.accelerator == "auto")
    require(
        device_memory or device == "cpu" or torch.cuda.is_available(),
        "There is no GPU here to take the size from. Pass --device_memory GB.",
    )
    local = _count(trainer.devices, bool(on_gpus))
    here = torch.device("cuda" if on_gpus else "cpu")
    room = device_memory * 1e9 if device_memory else total_memory(here, local)
    # A GPU that only --device_memory describes is taken to have bf16.
    precision = trainer.precision or ("bf16" if on_gpus and device_memory else None)
    dtype = dtype_for_model(module.base.source, precision, device)
    weights = module.tuned_weights

    def build(kind: Quantization | None) -> CausalLM:
        """Planning for QLoRA must work before bitsandbytes is installed."""
        spec = module.model_spec
        lm = build_model(spec, weights, dtype, preview=not weights)
        lm.four_bit = quantization.choose(lm, kind, quantizes_experts(spec, weights), not weights)
        return lm

    lm = build(module.quantization)
    shape = ModelShape.of(lm)
    workload, basis, chosen = _workload(cli, lm, here)
    loss = module.loss_to_trace()
    devices = local * trainer.num_nodes

    def planner(kind: Quantization | None) -> Planner:
        tracer = Tracer(partial(build, kind), here, loss)
        return Planner(build(kind), workload, devices, room, tracer, is_qlora=bool(kind))

    plain, quantized = planner(None), planner("nf4")
    options = list(plain.options())
    if finetuning_of(lm.tuning) == LORA and quantized.lm.four_bit:
        options += quantized.options()
    options = [o for o in options if on_gpus or not o.dims.offload_optimizer]
    # Weights in host memory are slow, and QLoRA changes the result: both are last resorts, unless
    # the user has asked for QLoRA.
    best = min(
        (option for option in options if option.fits),
        key=lambda o: (
            o.dims.offload_parameters,
            o.is_qlora != bool(module.quantization),
            o.cost,
        ),
        default=None,
    )
    memory_plan.warn_if_untraceable(plain.tracer)
    report = {
        "parameters": shape.frozen + shape.trained - shape.added,
        "trainable": shape.trained,
        "dtype": str(lm.dtype).removeprefix("torch."),
        "devices": devices,
        "device_memory": round(room),
        "micro_batch_tokens": (best or options[0]).budget.tokens,
        "strategies": {option.label: _row(option) for option in options},
        "auto": chosen,
        "best": best and best.label,
        "command": best and shlex.join(["lit_sft", "fit", *_for_fit(cli), *best.arguments]),
    }
    if cli.config.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, basis)


def _workload(
    cli: CLI, lm: CausalLM, device: torch.device
) -> tuple[Workload, str, dict[str, float]]:
    """Return the workload, the source of its records' lengths, and the value of each auto."""
    module, data = cli.model, cli.datamodule
    try:
        job, chosen = cli.describe_fit()
        steps = memory_plan.step_maker(job, ModelShape.of(lm), device)
        return memory_plan.workload_of(job, steps), "the training data", chosen
    except UserError as error:
        records, length = data.global_batch_size, data.max_length
        if records == "auto":
            records = auto.LARGEST_BATCH
        if length == "auto":
            length = min(auto.SHORTEST_MAX_LENGTH, context_length(lm.config))
        settings = data.micro_batch_size, module.recompute, module.generation
        workload = Workload([SortedSequences.unshared(records, length)], length, length, *settings)
        basis = f"steps of {records:,} records of {length:,} tokens (data.max_length)"
        return workload, f"{basis}, as the data was not read: {first_line(error)}", {}


def _for_fit(cli: CLI) -> list[str]:
    """The arguments for `fit`: all but `plan`'s own options and any choice of strategy."""
    options: list[list[str]] = []  # each flag with its value
    for word in cli.arguments.words:
        if word.startswith("-"):
            options.append([word])
        else:
            options[-1].append(Path(word).stem if Path(word).parent == CONFIGS else word)
    words = []
    for flag, *value in options:
        if flag.startswith(("--json", "--device_memory", "--trainer.strategy")):
            continue
        if flag not in CONFIG_FLAGS or value[0] not in CHOICES:
            words += [flag, *value]
    return words


def _count(devices: int | list[int] | str, on_gpus: bool) -> int:
    if str(devices) in ("auto", "-1"):
        return max(1, torch.cuda.device_count()) if on_gpus else 1
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len(str(devices).strip(",").split(","))
    require(str(devices).isdigit() and int(devices), f"trainer.devices is {devices}. Give a count.")
    return int(devices)


def _row(option: Option) -> dict[str, Any]:
    ways = {key: getattr(option.dims, key) for key in ("data", "tensor", "pipeline")}
    needs = asdict(option.needs) | {"memory": option.needs.memory}
    chosen = {"recompute": option.budget.recompute, "micro_batch_tokens": option.budget.tokens}
    return needs | ways | chosen | {"fits": option.fits}


def _show(report: dict[str, Any], basis: str) -> None:
    out.print(
        f"{report['parameters']:,} parameters in {report['dtype']}, and {report['trainable']:,} "
        f"to train.\nA micro-batch has up to {report['micro_batch_tokens']:,} tokens, by {basis}"
    )
    sizes = ("weights", "gradients", "optimizer", "activations", "generation", "memory", "traffic")
    rows, notes = [], []
    for name, row in report["strategies"].items():
        ways = row["tensor"] * row["pipeline"]
        verdict = row["recompute"] if row["fits"] else "no fit"
        cells = (f"{row[key] / 1e9:.{2 if row[key] < 1e10 else 1}f}" for key in sizes)
        rows.append([name if ways == 1 else f"{name} × {ways}", *cells, verdict])
        if row["idle"]:
            notes.append(f"A stage of {name} is idle for {row['idle']:.0%} of each step.")
    print_table(
        f"GB on each of {report['devices']} device(s) of {report['device_memory'] / 1e9:.3g} GB, "
        "and sent in a step",
        ["", "weights", "grads", "optim.", "activ.", "gen.", "total", "sent", "recompute"],
        rows,
        dense=True,
    )
    advice = "Nothing fits. Lower --data.max_length or --data.micro_batch_size, or add devices."
    if report["best"]:
        advice = f"The best that fits is {report['best']}:\n  {report['command']}"
    out.print("\n".join([*notes, advice]), soft_wrap=True)
