import platform

import torch
from jsonargparse import auto_cli

from lit_sft.cli.logging_setup import set_up_logging
from scripts.benchmark.defaults import defaults, distilled, objectives
from scripts.benchmark.everyday import forgetting, tuning
from scripts.benchmark.generation import generation
from scripts.benchmark.memory import context, lengths, longest, memory
from scripts.benchmark.operations import operations
from scripts.benchmark.post_training import distillation, grpo
from scripts.benchmark.preferences import preferences
from scripts.benchmark.scale import checks, comparing, scale
from scripts.benchmark.serving import server_memory, serving
from scripts.benchmark.traffic import traffic
from scripts.benchmark.training import curve, profile, recompute, training
from scripts.benchmark.workloads import DEVICE

if __name__ == "__main__":
    set_up_logging()
    cpu = f"{platform.machine()}, {torch.get_num_threads()} threads"
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else cpu, "| torch", torch.__version__)
    auto_cli(
        [
            training,
            preferences,
            grpo,
            distillation,
            profile,
            operations,
            lengths,
            context,
            longest,
            generation,
            serving,
            server_memory,
            recompute,
            curve,
            memory,
            traffic,
            scale,
            checks,
            comparing,
            defaults,
            objectives,
            distilled,
            tuning,
            forgetting,
        ],
        as_positional=False,
    )
