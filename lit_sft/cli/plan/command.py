"""`lit_sft plan`: building its report from `fit`'s arguments."""

import json
import shlex
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_sft.cli import link_speeds
from lit_sft.cli.arguments import CONFIG_FLAGS, CONFIGS
from lit_sft.cli.parser import CLI
from lit_sft.cli.plan.report import show
from lit_sft.cli.plan.search import BEST_FEW, CHOICES, Option, Planner
from lit_sft.console import log
from lit_sft.data.batches.balance import SortedSequences
from lit_sft.device_memory import total_memory
from lit_sft.errors import UserError, first_line, require
from lit_sft.memory.budget import Workload
from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.step_time import Cluster
from lit_sft.memory.tracing import Tracer
from lit_sft.models import quantization
from lit_sft.models.build import build_model, quantizes_experts
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.precision import default_device, dtype_for_model
from lit_sft.models.pretrained.source import context_length
from lit_sft.models.quantization import Quantization
from lit_sft.models.trained import LORA, finetuning_of
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.mesh.strategy import MeshStrategy
from lit_sft.training import auto, memory_plan
from lit_sft.training.teacher import TeacherSource
from lit_sft.training.traced_loss import stand_in_loss

# In TFLOPS and GB a second. For GPUs, these describe a server with PCIe and 100 Gbit Ethernet.
_ASSUMED_SPEEDS = {
    "cuda": {"device_speed": 125.0, "link_speed": 25.0, "network_speed": 12.5},
    "cpu": {"device_speed": 0.1, "link_speed": 1.0, "network_speed": 1.0},
}
_OWN_FLAGS = ("--json", "--device_memory", *(f"--{name}" for name in _ASSUMED_SPEEDS["cpu"]))


def plan(cli: CLI) -> None:
    module, device_memory = cli.model, cli.config.device_memory
    trainer = cli.config.trainer  # only its settings, since the devices need not be here
    require(device_memory is None or device_memory > 0, "--device_memory must be above 0.")
    require(
        trainer.num_nodes > 0, f"trainer.num_nodes is {trainer.num_nodes}. Set it to 1 or more."
    )
    accelerator = default_device() if trainer.accelerator == "auto" else trainer.accelerator
    on_gpus = accelerator != "cpu" or bool(device_memory and trainer.accelerator == "auto")
    require(
        device_memory or accelerator == "cpu" or torch.cuda.is_available(),
        "This machine has no GPU whose memory could be planned for. Pass --device_memory GB.",
    )
    per_node = _devices_per_node(trainer.devices, on_gpus)
    device = torch.device("cuda" if on_gpus else "cpu")
    room = device_memory * 1e9 if device_memory else total_memory(device, per_node)
    speeds = _speeds(cli, device.type)
    tflops, link, network = (each["value"] for each in speeds.values())
    cluster = Cluster(trainer.num_nodes, per_node, tflops * 1e12, link * 1e9, network * 1e9)
    # A GPU that only --device_memory describes is taken to have bf16.
    precision = trainer.precision or ("bf16" if on_gpus and device_memory else None)
    dtype = dtype_for_model(module.base.source, precision, accelerator)
    weights = module.tuned_weights

    def build(kind: Quantization | None) -> CausalLM:
        """Planning for QLoRA must work before bitsandbytes is installed."""
        spec = module.model_spec
        lm = build_model(spec, weights, dtype, preview=not weights)
        lm.four_bit = quantization.choose(lm, kind, quantizes_experts(spec, weights), not weights)
        return lm

    lm = build(module.quantization)
    shape, objective = ModelShape.of(lm), module.objective
    workload, basis, chosen = _workload(cli, lm, device)
    if objective.teacher:
        teacher = TeacherSource.of(objective, module.kernels).memory_on(device, dtype)
        workload = replace(workload, teacher=teacher)
    loss = module.loss_to_trace() or stand_in_loss(objective, workload.teacher)
    planners = []
    for kind in (None, "nf4") if finetuning_of(lm.tuning) == LORA else (None,):
        variant = lm if kind == module.quantization else build(kind)
        if variant.four_bit or not kind:
            tracer = Tracer(partial(build, kind), device, loss)
            planners.append(Planner(variant, workload, cluster, room, tracer, is_qlora=bool(kind)))
    rows, fastest = _choose(planners, _given_mesh(cli, cluster), bool(module.quantization))
    memory_plan.warn_if_untraceable(planners[0].tracer)
    commands = [shlex.join(["lit_sft", "fit", *_for_fit(cli), *o.arguments]) for o in fastest]
    report = {
        "parameters": shape.frozen + shape.trained - shape.added,
        "trainable": shape.trained,
        "dtype": str(lm.dtype).removeprefix("torch."),
        "devices": cluster.devices,
        "device_memory": round(room),
        "speeds": speeds,
        "micro_batch_tokens": (fastest or rows)[0].budget.tokens,
        # In fp32: the weights, and AdamW's two moments
        "checkpoint": shape.trained * (12 if module.optimizer == "adamw" else 4),
        "strategies": {option.label: _row(option) for option in rows},
        "auto": chosen,
        "untimed": ["sampling"] * bool(objective.on_policy)
        + ["the teacher"] * bool(objective.teacher),
        "fastest": [
            {"name": o.label, "command": c} for o, c in zip(fastest, commands, strict=True)
        ],
        "best": fastest[0].label if fastest else None,
        "command": commands[0] if fastest else None,
    }
    if cli.config.json:
        print(json.dumps(report, indent=2))
    else:
        show(report, basis)


def _given_mesh(cli: CLI, cluster: Cluster) -> ParallelDims | None:
    """A mesh that the arguments name gets a row, whether it is among the best or not."""
    strategy = cli.config_init.trainer.strategy
    try:
        if isinstance(strategy, MeshStrategy):
            return strategy.dims_on(cluster.devices, cluster.per_node)
    except UserError as error:
        log.warning(f"The given strategy is left out: {error}")
    return None


def _choose(
    planners: list[Planner], given: ParallelDims | None, wants_qlora: bool
) -> tuple[list[Option], list[Option]]:
    """The rows of the report, and the best few that fit.

    Host memory is slow, and QLoRA changes the result. So both are last resorts, unless the user has
    asked for QLoRA.
    """
    rows: list[Option] = []
    for planner in planners:
        planner.add_each_strategy()
        if given and planner.is_qlora == wants_qlora:
            planner.add_mesh(given)
        rows += planner.options.values()
    for planner in sorted(planners, key=lambda each: each.is_qlora != wants_qlora):
        planner.add_best_meshes()
        if any(o.fits and not o.dims.offload_parameters for o in planner.options.values()):
            break

    def order(option: Option) -> tuple[bool, bool, bool, float]:
        dims = option.dims
        is_other = option.is_qlora != wants_qlora
        return dims.offload_parameters, is_other, dims.offload_optimizer, option.cost

    fitting = (o for planner in planners for o in planner.options.values() if o.fits)
    fastest = sorted(fitting, key=order)[:BEST_FEW]
    return rows + [option for option in fastest if option not in rows], fastest


def _speeds(cli: CLI, accelerator: str) -> dict[str, dict[str, Any]]:
    """Each speed with its source. With --device_memory the plan is for another machine, so what
    `doctor` has measured on this one does not apply."""
    measured = {} if cli.config.device_memory else link_speeds.saved(accelerator)
    speeds = {}
    for name, assumed in _ASSUMED_SPEEDS[accelerator].items():
        require(cli.config[name] is None or cli.config[name] > 0, f"--{name} must be above 0.")
        values = {"given": cli.config[name], "measured": measured.get(name), "assumed": assumed}
        speeds[name] = next({"value": v, "source": source} for source, v in values.items() if v)
    return speeds


def _workload(
    cli: CLI, lm: CausalLM, device: torch.device
) -> tuple[Workload, str, dict[str, float]]:
    """Return the workload, the source of its records' lengths, and the value of each `auto`."""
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
        answers, longest = records, length
        if module.objective.on_policy:
            answers *= module.objective.samples
            longest = min(length + module.generation.token_limit, context_length(lm.config))
        workload = Workload(
            [SortedSequences.unshared(answers, longest)], longest, length, *settings
        )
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
        if flag.startswith((*_OWN_FLAGS, "--trainer.strategy")):
            continue
        if flag not in CONFIG_FLAGS or value[0] not in CHOICES:
            words += [flag, *value]
    return words


def _devices_per_node(devices: int | list[int] | str, on_gpus: bool) -> int:
    """Lightning's own parser would refuse GPUs that this machine does not have."""
    if str(devices) in ("auto", "-1"):
        return max(1, torch.cuda.device_count()) if on_gpus else 1
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len(str(devices).strip(",").split(","))
    require(str(devices).isdigit() and int(devices), f"trainer.devices is {devices}. Give a count.")
    return int(devices)


def _row(option: Option) -> dict[str, Any]:
    dims, time = option.dims, option.time
    ways = {"data": dims.data} | dims.axes
    needs = asdict(option.needs) | {"memory": option.needs.memory}
    chosen = {"recompute": option.budget.recompute, "micro_batch_tokens": option.budget.tokens}
    seconds = asdict(time) | {"seconds": time.seconds}
    step = {"traffic": seconds.pop("sent"), "idle": time.idle, "time": seconds}
    return needs | step | ways | chosen | {"fits": option.fits}
