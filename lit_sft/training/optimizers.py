"""The default optimizer, and its schedule."""

import math
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler

from lit_sft.models.causal_lm import CausalLM

OptimizerName = Literal["adamw", "sgd"]
Schedule = Literal["cosine", "linear", "constant"]


def make_optimizer(
    name: OptimizerName, lm: CausalLM, learning_rate: float, weight_decay: float
) -> Optimizer:
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for key, parameter in lm.trainable.items():
        is_norm_or_bias = len(lm.trainable_shapes[key]) < 2 or "norm" in key.lower()
        (exempt if is_norm_or_bias and key not in lm.added else decayed).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
    groups = [group for group in groups if group["params"]]
    if name == "sgd":
        return torch.optim.SGD(groups, learning_rate, weight_decay=weight_decay)
    # The unfused step takes a copy of the moments. But in fp16, the fused one would unscale the
    # gradients only after the hooks have seen them.
    fused = True if lm.trains_base_weights and lm.dtype != torch.float16 else None
    return torch.optim.AdamW(groups, learning_rate, weight_decay=weight_decay, fused=fused)


def make_scheduler(
    schedule: Schedule, optimizer: Optimizer, warmup: float, total_steps: float
) -> LRScheduler:
    """A `warmup` below 1 is a share of all steps."""
    if 0 < warmup < 1:
        warmup *= total_steps
    name = "constant_with_warmup" if schedule == "constant" else schedule
    return get_scheduler(name, optimizer, math.ceil(warmup), total_steps)
