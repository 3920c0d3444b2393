"""Building DeepSpeed's config, from lit_sft's defaults and the user's JSON file if there is one."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace

from lit_sft.errors import UserError, require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel.base import (
    INITIAL_LOSS_SCALE,
    LOSS_SCALE_WINDOW,
    TrainingSettings,
)
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parsing import read_json

FlatConfig = dict[str, Any]  # {"zero_optimization.stage": 2, ...}
ZERO = "zero_optimization"
LARGEST_BUCKET = 50_000_000  # the most elements that DeepSpeed reduces or updates at once
# lit_sft implements these itself. They are checked against its settings, and then left out.
_HANDLED_BY_US = ("optimizer", "scheduler", "train_batch_size", "train_micro_batch_size_per_gpu")
_NO_TP = "lit_sft uses DeepSpeed for data parallelism only (see --config tp and cp)"
# With any other value, each of these keys makes DeepSpeed fail or scale the gradients wrongly.
_ALLOWED_VALUES: dict[str, tuple[Any, str]] = {
    "tensor_parallel.autotp_size": ((0, 1), _NO_TP),
    "gradient_allreduce_op": (("mean",), "the loss is weighted for a mean over the ranks"),
    "managed_gradient_accumulation": ((True,), "lit_sft tells DeepSpeed where a step ends"),
    f"{ZERO}.compute_grad_norm": ((True,), "lit_sft logs the norm, and watches it for overflow"),
}


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif value != "auto":
            yield prefix + key, value


def read(config: str | dict[str, Any]) -> FlatConfig:
    """Read a user's config, and drop its "auto" values."""
    if not isinstance(config, dict):
        path = Path(config).expanduser()
        require(path.is_file(), f"There is no DeepSpeed config {config}. Give a JSON file.")
        config = read_json(path, "Correct it")
    return dict(flatten(config))


def check_supported(given: FlatConfig, device: torch.device) -> None:
    """Refuse settings on which DeepSpeed would fail only after the weights have been loaded."""
    allowed = dict(_ALLOWED_VALUES)
    offloads = given.get(f"{ZERO}.offload_optimizer.device", "none") != "none"
    if offloads or given.get(f"{ZERO}.cpu_offload"):
        allowed["zero_force_ds_cpu_optimizer"] = ((False,), "lit_sft offloads torch's optimizer")
    if "data_parallel_size" in given:  # DeepSpeed ignores the sequence size without this key
        allowed["sequence_parallel_size"] = ((1,), _NO_TP)
    if device.type == "cpu":
        for part in ("weights", "nontrainable_weights", "gradients"):
            allowed[f"{ZERO}.zero_quantized_{part}"] = ((False,), "that needs a GPU")
    for key, (values, reason) in allowed.items():
        if key in given and given[key] not in values:
            raise UserError(
                f"The DeepSpeed config sets {key} to {given[key]}, but {reason}. Remove that key."
            )


def check_supports_four_bits(given: FlatConfig) -> None:
    """Refuse settings under which ZeRO-3 would treat a four-bit weight's bytes as floats."""
    require(
        given.get(f"{ZERO}.offload_param.device") != "nvme",
        "DeepSpeed's NVMe buffers cannot hold weights in four bits. Use --config zero3_offload.",
    )
    for key in ("zero_quantized_weights", "zero_quantized_nontrainable_weights"):
        require(
            not given.get(f"{ZERO}.{key}"),
            f"The DeepSpeed config sets {ZERO}.{key}, but the weights are in four bits already. "
            "Remove that key.",
        )


def check_matches_settings(
    user: FlatConfig, settings: TrainingSettings, dims: ParallelDims, dtype: torch.dtype
) -> None:
    decided = _keys_set_by_lit_sft(settings, dims, dtype)
    problems = []
    for key, value in user.items():
        if key in decided:
            setting, ours = decided[key]
            if value != ours and str(value).lower() != str(ours).lower():
                problems.append(
                    f'{key} is {value}, but {setting} makes it {ours}. Change one, or write "auto".'
                )
        elif value and key.startswith(("optimizer.params", "scheduler.params", "amp.enabled")):
            problems.append(f"{key} is not something that lit_sft can set. Remove it.")
    require(not problems, "\n  ".join(["The DeepSpeed config contradicts the recipe:", *problems]))


def _keys_set_by_lit_sft(
    settings: TrainingSettings, dims: ParallelDims, dtype: torch.dtype
) -> dict[str, tuple[str, Any]]:
    """Map each DeepSpeed key that a lit_sft setting decides to that setting's name and value."""
    micro = settings.micro_batch_size
    shard = dims.train_shard()
    packs = micro if micro == "auto" else shard.packs(settings.global_batch_size, micro)
    schedules = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}
    adam = "lit_sft's AdamW"
    return {
        f"{ZERO}.stage": ("the strategy config", dims.stage),
        "bf16.enabled": ("trainer.precision", dtype == torch.bfloat16),
        "fp16.enabled": ("trainer.precision", dtype == torch.float16),
        "torch_autocast.enabled": ("lit_sft", False),
        "gradient_clipping": ("trainer.gradient_clip_val", settings.max_grad_norm),
        "train_batch_size": ("data.global_batch_size", settings.global_batch_size),
        "train_micro_batch_size_per_gpu": ("data.micro_batch_size", micro),
        "gradient_accumulation_steps": ("data.global_batch_size", packs),
        "optimizer.type": ("model.optimizer", settings.optimizer),
        "optimizer.params.lr": ("model.learning_rate", settings.learning_rate),
        "optimizer.params.weight_decay": ("model.weight_decay", settings.weight_decay),
        "optimizer.params.betas": (adam, [0.9, 0.999]),
        "optimizer.params.eps": (adam, 1e-8),
        "scheduler.type": ("model.lr_schedule", schedules[settings.lr_schedule]),
        "scheduler.params.warmup_min_lr": ("lit_sft's warm-up", 0),
        "scheduler.params.warmup_max_lr": ("model.learning_rate", settings.learning_rate),
        "scheduler.params.warmup_num_steps": ("model.warmup_steps", settings.warmup_steps),
    }


def build(lm: CausalLM, max_grad_norm: float, ranks: int, given: FlatConfig) -> dict[str, Any]:
    added = [lm.trainable_shapes[name].numel() for name in lm.added]
    # DeepSpeed counts elements, and those of a weight in four bits are its bytes.
    saved = sum(format.shape.numel() - format.nbytes for format in lm.four_bit.values())
    layer = (lm.frozen_size + lm.trainable_size - saved) // len(lm.layers)
    # DeepSpeed's default buckets take gigabytes, however few parameters train.
    defaults: FlatConfig = {
        f"{ZERO}.reduce_bucket_size": min(lm.trainable_size or 1, layer, LARGEST_BUCKET),
        f"{ZERO}.sub_group_size": LARGEST_BUCKET,
        f"{ZERO}.stage3_param_persistence_threshold": max([10_000, *added]),
        f"{ZERO}.stage3_prefetch_bucket_size": layer // 2,
        f"{ZERO}.stage3_max_live_parameters": layer,
        f"{ZERO}.stage3_max_reuse_distance": 0,
        "fp16.initial_scale_power": int(math.log2(INITIAL_LOSS_SCALE)),
        "fp16.loss_scale_window": LOSS_SCALE_WINDOW,
        "fp16.hysteresis": 1,
        "data_types.grad_accum_dtype": "fp32",
        "communication_data_type": "fp32",
        "timers.throughput.enabled": False,  # the timer would sync the device for every pack
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # it needs a compiler, and torch's is also fused
    }
    if given[f"{ZERO}.stage"] == 1 and lm.trains_base_weights:
        # Stage 1 does not shard the gradients, so with fp32 copies it would save nothing over DDP.
        del defaults["data_types.grad_accum_dtype"]
    fixed: FlatConfig = {
        "bf16.enabled": lm.dtype == torch.bfloat16,
        "fp16.enabled": lm.dtype == torch.float16,
        "gradient_clipping": max_grad_norm,
        # lit_sft weights the loss itself, and tells DeepSpeed where each step ends.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
    }
    kept = {key: value for key, value in given.items() if key.split(".")[0] not in _HANDLED_BY_US}
    if given.get(f"{ZERO}.offload_param.device") == "nvme":
        # A buffer must hold the largest shard, and two layers may be loading at the same time.
        largest = max(parameter.numel() for parameter in lm.parameters())
        defaults[f"{ZERO}.offload_param.buffer_size"] = largest // ranks + 2**20
        defaults[f"{ZERO}.offload_param.buffer_count"] = 12
    return Namespace(defaults | kept | fixed).as_dict()
