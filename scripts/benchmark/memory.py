"""Peak memory under each strategy and for long records, and the longest records that fit a GPU."""

import json
import os
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from lightning.pytorch.callbacks import Callback
from torch.distributed.device_mesh import init_device_mesh

from lit_sft.console import print_table
from lit_sft.data.batches.balance import SortedSequences
from lit_sft.device_memory import free_temporary_weights
from lit_sft.memory.budget import BudgetPlanner
from lit_sft.memory.budget import Workload as Job
from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.replica import PackShape
from lit_sft.memory.tracing import Tracer
from lit_sft.models import build
from lit_sft.models.build import build_model
from lit_sft.models.generation import Generation
from lit_sft.models.tuning.lora import Lora
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.mesh.groups import Group
from scripts.benchmark.workloads import (
    DEVICE,
    Workload,
    config_of,
    in_new_process,
    layout_arguments,
    on_ranks,
    peak_memory,
    reset_peak_memory,
    workload,
)

_LORA = Lora(targets="all", dropout=0.1)
_MAX_TOKENS = 1 << 20
_IN_THE_PAPER = ("ddp", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload", "fsdp")


class Probe(Callback):
    """Records peaks above an idle process, which has read the data but built no model."""

    def _peak(self) -> int:
        peak = peak_memory() - self.idle
        reset_peak_memory()
        return peak

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.idle = 0 if DEVICE == "cuda" else psutil.Process().memory_info().rss
        self._peak()

    def on_train_start(self, *_: Any) -> None:
        self.loading = self._peak()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            self.training = self._peak()

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        shape = module.learner.shape
        estimate = replace(
            module.memory_plan.planner.needs(module.memory_plan.budget), generation=0
        ).memory
        paper = _by_the_zero_paper(shape.trained, trainer.strategy.dims)
        size = shape.frozen + shape.trained
        self.figures = [self.loading, self.training, self._peak(), estimate, paper, size]


def _by_the_zero_paper(parameters: int, dims: ParallelDims) -> int:
    """The ZeRO paper's bytes for Adam in mixed precision. It counts no activations."""
    by_stage = {1: 12, 2: 2, 3: 2}  # the optimizer's state, the gradients, the weights
    return sum(
        parameters * size // (dims.data if dims.stage >= stage else 1)
        for stage, size in by_stage.items()
    )


def _rank(work: Workload, arguments: list[str]) -> list[int]:
    cli, probe = work.cli("fit", *arguments), Probe()
    cli.trainer.strategy.connect(cli.model)  # as `fit` does before it builds a model
    build_model(cli.model.model_spec)  # an empty model, so that its imports count as idle
    cli.trainer.callbacks.append(probe)
    cli.trainer.fit(cli.model, cli.datamodule)
    return probe.figures


def memory(
    model: str = "1b",
    strategies: str = "ddp,zero1,zero2,zero2_offload,zero3,zero3_offload,fsdp,tp,pp",
    devices: int = 4,
    precision: str = "32-true",
    max_length: int = 64,
    finetuning: str = "lora",
    packs: int = 1,
    qlora: bool = False,
) -> None:
    """GB above an idle process on the fullest rank, over two steps of `packs` records a rank."""
    rows = []
    with workload(model, finetuning) as work:
        for name in strategies.split(","):
            arguments = shlex.split(
                f"--trainer.precision={precision} --trainer.max_steps=2 "
                f"--data.global_batch_size={devices * packs} --data.micro_batch_size=1 "
                f"--data.max_length={max_length} --model.recompute=none "
                "--data.skip_bad_records=true"  # some answers exceed the maximum length
            )
            arguments += layout_arguments(name) + ["--config=qlora"] * qlora
            if axis := {"tp": "tensor", "pp": "pipeline"}.get(name):
                arguments.append(f"--trainer.strategy.{axis}={devices}")
            *measured, estimate, paper, size = map(max, *on_ranks(devices, _rank, work, arguments))
            figures = (f"{value / 1e9:.2f}" for value in (*measured, paper, estimate))
            rows.append([name, *figures, f"{estimate / max(measured[1:]) - 1:+.0%}"])
            if finetuning == "lora" or name not in _IN_THE_PAPER:  # the paper does not cover these
                rows[-1][-3] = ""
            print(*rows[-1], flush=True)
            work.remove_runs()
    header = ["", "loading", "training", "saving", "ZeRO paper", "estimate", "off by"]
    print_table(f"{model}: {size:,} parameters", header, rows)


def _peak(work: Workload, length: int, context: int = 1) -> int:
    device, rank = torch.device(DEVICE), int(os.environ.get("RANK", 0))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    free_temporary_weights(device)  # so that the process's size tracks its tensors
    lm = build.build_model(build.ModelSpec(work.model, _LORA), dtype=work.dtype)
    build.choose_kernels(lm, device)
    build.load_model(lm, device, build.initial_values(lm, seed=0))
    if context > 1:
        lm.context_group = Group(init_device_mesh(DEVICE, (context,)))
    pack = PackShape(length, length, length, answer_share=0.5).example()
    pack = pack.part(rank, context).to(device)
    reset_peak_memory()
    idle = torch.cuda.memory_allocated() if DEVICE == "cuda" else psutil.Process().memory_info().rss
    lm(pack).sum().backward()
    return peak_memory() - idle


def lengths(
    models: str = "small-alibi,small-softcap", tokens: str = "2048,4096,8192,16384"
) -> None:
    """GB above the loaded model, for one record forward and backward with no recomputation."""
    rows = []
    for name in models.split(","):
        with workload(name) as work:
            peaks = [in_new_process(_peak, work, int(length)) for length in tokens.split(",")]
        rows.append([name, *(f"{peak / 1e9:.2f}" for peak in peaks)])
    print_table("peak GB, by the record's tokens", ["", *tokens.split(",")], rows)


def context(model: str = "proportioned", tokens: int = 4096, ranks: str = "1,2,4") -> None:
    """The same on the fullest rank, when context parallelism splits the record."""
    rows, peaks = [], []
    with workload(model) as work:
        make = partial(build.build_model, build.ModelSpec(work.model, _LORA), dtype=work.dtype)
        tracer, shape = Tracer(make, torch.device(DEVICE)), PackShape(tokens, tokens, tokens, 0.5)
        for count in map(int, ranks.split(",")):
            peaks.append(max(on_ranks(count, _peak, work, tokens, count)))
            traced = tracer.trace(ParallelDims(context=count), shape, "none").peak
            figures = peaks[-1] / 1e9, peaks[-1] / peaks[0], traced / 1e9
            rows.append([str(count), *(f"{figure:.2f}" for figure in figures)])
    print_table(
        f"{model}: one record of {tokens:,} tokens", ["ranks", "GB", "share", "traced"], rows
    )


def longest(gigabytes: str = "24,80") -> None:
    """Trace the longest record that fits one GPU, in bf16 with LoRA on all layers."""
    baichuan_7b = config_of("7b") | {"model_type": "baichuan"}
    configs = {
        "Baichuan2-7B": baichuan_7b,
        "Baichuan2-13B": config_of("13b"),
        "Llama 8B": config_of("llama-8b"),
    }
    sizes, rows = [float(size) for size in gigabytes.split(",")], []
    # Only the training pass matters here, and every token is learned.
    job = Job([SortedSequences.unshared(1, 1)], 1, 1, "auto", "auto", Generation())
    for name, config in configs.items():
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            for label, quantization in (("LoRA", None), ("QLoRA", "nf4")):
                spec = build.ModelSpec(folder, _LORA, quantization=quantization)
                make = partial(build.build_model, spec, dtype=torch.bfloat16)
                shape, tracer = ModelShape.of(make()), Tracer(make, torch.device("cuda"))
                planners = (
                    BudgetPlanner(shape, tracer, ParallelDims(), job, n * 1e9) for n in sizes
                )
                found = [planner.longest_that_fits(_MAX_TOKENS) for planner in planners]
                rows.append([name, label, *(f"{tokens:,}" for tokens in found)])
    print_table("tokens, by the trace", ["", "", *(f"{size:g} GB" for size in sizes)], rows)
