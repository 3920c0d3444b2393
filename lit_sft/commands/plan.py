"""`lit_sft plan`: what each strategy would need, and which to choose."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from lit_sft.console import out, print_table
from lit_sft.datamodule import SFTDataModule
from lit_sft.errors import UserError, require
from lit_sft.models import quantization
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.precision import default_device, dtype_of
from lit_sft.module import SFTModule
from lit_sft.parallel.budget import Budget, Budgeter, Workload, capacity
from lit_sft.parallel.estimate import Estimate, Shape, Spread
from lit_sft.parallel.model_parallel import refusal

_DATA_PARALLEL = {
    "ddp": Spread(),
    "zero1": Spread(stage=1),
    "zero2": Spread(stage=2),
    "zero2_offload": Spread(stage=2, offload_optimizer=True),
    "zero3": Spread(stage=3),
    "zero3_offload": Spread(stage=3, offload_optimizer=True, offload_parameters=True),
    "fsdp": Spread(stage=3),
}
CHOICES = (*_DATA_PARALLEL, "zero3_nvme", "tp", "pp", "qlora")
# Only to rank the strategies that fit. A byte sent is taken to cost what it does on PCIe.
_ARITHMETIC = {"none": 1, "selective": 1.22, "full": 1.5, "offload": 1.55}
_OPERATIONS_PER_BYTE = 5000


@dataclass
class Option:
    name: str
    spread: Spread
    budget: Budget
    needs: Estimate
    fits: bool
    cost: float

    @property
    def arguments(self) -> list[str]:
        key = {"tp": "tensor", "pp": "pipeline"}.get(self.name)
        size = [f"--trainer.strategy.{key}", str(getattr(self.spread, key))] if key else []
        return ["--config", self.name, *size]


@dataclass
class Planner:
    lm: CausalLM
    workload: Workload
    devices: int
    room: float
    on_gpu: bool

    def option(self, name: str, shape: Shape, spread: Spread) -> Option:
        budgeter = Budgeter(shape, spread, self.workload, self.room, self.on_gpu)
        budget = budgeter.budget()
        needs = budgeter.needs(budget)
        work = 4 * shape.layers * shape.layer * self.workload.step_tokens / self.devices
        work *= _ARITHMETIC[budget.recompute] / (1 - needs.idle)
        cost = work + _OPERATIONS_PER_BYTE * needs.traffic
        return Option(name, spread, budget, needs, budgeter.fits(budget), cost)

    def options(self) -> Iterator[Option]:
        lm, devices = self.lm, self.devices
        shape = replace(Shape.of(lm), quantized=0)
        for name, spread in _DATA_PARALLEL.items():
            if not (name.startswith("zero3") and lm.adapter_config.get("use_dora")):
                yield self.option(name, shape, replace(spread, data=devices))
        for name in ("tp", "pp"):  # the fewest ways that fit, or else the most
            sizes = [(n, 1) if name == "tp" else (1, n) for n in range(2, devices + 1)]
            tried = [
                self.option(name, shape, Spread(devices // (t * p), tensor=t, pipeline=p))
                for t, p in sizes
                if not refusal(lm, t, p, devices)
            ]
            yield from [option for option in tried if option.fits][:1] or tried[-1:]
        if quantized := quantization.size(lm.layers):
            yield self.option("qlora", replace(shape, quantized=quantized), Spread(devices))


def plan(
    module: SFTModule,
    data: SFTDataModule,
    trainer: Any,
    device_memory: float | None,
    arguments: list[str],
    as_json: bool,
) -> None:
    """`trainer` is its config, for the devices need not be there. `arguments` are for `fit`."""
    require(device_memory is None or device_memory > 0, "--device_memory must be above 0.")
    device = default_device() if trainer.accelerator == "auto" else trainer.accelerator
    on_cards = device != "cpu" or (device_memory and trainer.accelerator == "auto")
    require(
        device_memory or device == "cpu" or torch.cuda.is_available(),
        "There is no GPU here to take the size from. Pass --device_memory GB.",
    )
    local = _count(trainer.devices, bool(on_cards))
    here = torch.device("cuda" if on_cards else "cpu")
    room = device_memory * 1e9 if device_memory else capacity(here, local)
    module.build(dtype_of(trainer.precision or ("bf16" if on_cards else None), device))
    try:
        data.prepare("fit")
        basis = "the training data"
    except UserError as error:
        basis = f"data.max_length, as the data was not read: {str(error).splitlines()[0]}"
    workload = module.workload(data, training=True)
    planner = Planner(module.lm, workload, local * trainer.num_nodes, room, bool(on_cards))
    options = [o for o in planner.options() if on_cards or not o.spread.offload_optimizer]
    # Weights in host memory are slow, and four bits change the result: both are last resorts.
    best = min(
        (option for option in options if option.fits),
        key=lambda o: (
            o.spread.offload_parameters,
            (o.name == "qlora") != bool(module.quantization),
            o.cost,
        ),
        default=None,
    )
    shape = Shape.of(module.lm)
    report = {
        "parameters": shape.frozen,
        "trainable": shape.trained,
        "dtype": str(module.lm.dtype).removeprefix("torch."),
        "devices": planner.devices,
        "device_memory": round(room),
        "micro_batch_tokens": (best or options[0]).budget.tokens,
        "strategies": {option.name: _row(option) for option in options},
        "best": best and best.name,
        "command": best and shlex.join(["lit_sft", "fit", *arguments, *best.arguments]),
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, basis)


def _count(devices: int | list[int] | str, on_cards: bool) -> int:
    if str(devices) in ("auto", "-1"):
        return max(1, torch.cuda.device_count()) if on_cards else 1
    if isinstance(devices, list) or "," in str(devices):
        return len(str(devices).strip(",").split(","))
    require(str(devices).isdigit() and int(devices), f"trainer.devices is {devices}. Give a count.")
    return int(devices)


def _row(option: Option) -> dict[str, Any]:
    ways = {key: getattr(option.spread, key) for key in ("data", "tensor", "pipeline")}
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
