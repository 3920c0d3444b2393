"""Long records: measured memory on small models, and the longest that fit GPUs by the trace."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from lit_sft.console import print_table
from lit_sft.data.batches.balance import SortedSequences
from lit_sft.memory.budget import BudgetPlanner
from lit_sft.memory.budget import Workload as Job
from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.replica import PackShape
from lit_sft.memory.tracing import Tracer
from lit_sft.models import build
from lit_sft.models.generation import Generation
from lit_sft.models.tuning.lora import Lora
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.host_memory import free_gathered_layers
from scripts.benchmark.workloads import DEVICE, Workload, apart, config_of, peak_memory, workload

_LORA = Lora(targets="all", dropout=0.1)
_MOST_TOKENS = 1 << 20
_LLAMA_8B = {
    **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096},
    **{"intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8},
}


def _peak(work: Workload, length: int) -> int:
    device = torch.device(DEVICE)
    free_gathered_layers(device)  # so that the process's size follows its tensors
    lm = build.build_model(work.model, _LORA, dtype=work.dtype)
    build.choose_kernels(lm, device)
    build.load_model(lm, device, build.initial_values(lm, seed=0))
    pack = PackShape(length, length, length, answer_share=0.5).example().to(device)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        idle = torch.cuda.memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
        idle = psutil.Process().memory_info().rss
    lm(pack).sum().backward()
    return peak_memory() - idle


def lengths(
    models: str = "small-alibi,small-softcap", tokens: str = "2048,4096,8192,16384"
) -> None:
    """GB above the loaded model, for one record forward and backward with no recomputation."""
    rows = []
    for name in models.split(","):
        with workload(name) as work:
            peaks = [apart(_peak, work, int(length)) for length in tokens.split(",")]
        rows.append([name, *(f"{peak / 1e9:.2f}" for peak in peaks)])
    print_table("peak GB, by the record's tokens", ["", *tokens.split(",")], rows)


def longest(gigabytes: str = "24,80") -> None:
    """By the trace: the longest record that fits one GPU, in bf16 with LoRA on all layers."""
    baichuan_7b = config_of("7b") | {"model_type": "baichuan"}
    configs = {
        "Baichuan2-7B": baichuan_7b,
        "Baichuan2-13B": config_of("13b"),
        "Llama 8B": _LLAMA_8B,
    }
    sizes, rows = [float(size) for size in gigabytes.split(",")], []
    # Only the training pass is asked about, and every token of it is learned.
    job = Job([SortedSequences.unshared(1, 1)], 1, 1, "auto", "auto", Generation())
    for name, config in configs.items():
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            for label, quantization in (("LoRA", None), ("QLoRA", "nf4")):
                make = partial(build.build_model, folder, _LORA, None, torch.bfloat16, quantization)
                shape, tracer = ModelShape.of(make()), Tracer(make, torch.device("cuda"))
                planners = (
                    BudgetPlanner(shape, tracer, ParallelDims(), job, n * 1e9) for n in sizes
                )
                found = [planner.longest_that_fits(_MOST_TOKENS) for planner in planners]
                rows.append([name, label, *(f"{tokens:,}" for tokens in found)])
    print_table("tokens, by the trace", ["", "", *(f"{size:g} GB" for size in sizes)], rows)
