"""From Lightning's names and instances of a strategy to lit_sft's.

Lightning's classes cannot run this model as they are, so each is replaced by our subclass of it.
An option that was set either carries over or is refused by name.
"""

import logging

from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    SingleDeviceStrategy,
    Strategy,
    StrategyRegistry,
)

from lit_sft.errors import UserError, require, suggest
from lit_sft.parallel.base import SFTStrategy
from lit_sft.parallel.ddp import DDP, SingleDevice
from lit_sft.parallel.deepspeed.config import ZERO, Flat, flatten, nest
from lit_sft.parallel.deepspeed.strategy import DeepSpeed
from lit_sft.parallel.fsdp import FSDP

_CHOICES = (
    "Choose one with a config: --config ddp, zero1, zero2, zero3, zero2_offload, zero3_offload, "
    "zero3_nvme, fsdp, tp or pp."
)
# These mean the same in our subclass, and are copied to it.
_COMMON = (
    *("_accelerator", "_checkpoint_io", "_parallel_devices", "cluster_environment"),
    *("_process_group_backend", "_timeout"),
)
_DDP_HOOKS = ("_ddp_comm_state", "_ddp_comm_hook", "_ddp_comm_wrapper")
_FP16_OPTIONS = (
    *("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"),
)
# Lightning writes these sections into the config that it makes when it is given none.
_GENERATED = {
    "aio": {"block_size", "queue_depth", "single_submit", "overlap_events", "thread_count"},
    "activation_checkpointing": {
        *("partition_activations", "cpu_checkpointing"),
        *("contiguous_memory_optimization", "synchronize_checkpoint_boundary"),
    },
}
_RECOMPUTE = "Use model.recompute"
_PRECISION = "Use trainer.precision"
_ADVICE = {
    "start_method": "Use --config ddp, or in a notebook Lightning's own Trainer",
    "precision_plugin": _PRECISION,
    "mixed_precision": _PRECISION,
    "cpu_offload": "Use --config zero3_offload",
    "auto_wrap_policy": "Each decoder layer is sharded by itself; leave it out",
    "sharding_strategy": "All weights are sharded; to keep them whole, use --config ddp",
    "state_dict_type": "A checkpoint is one file under every strategy; leave it out",
    "activation_checkpointing_policy": _RECOMPUTE,
    "partition_activations": _RECOMPUTE,
    "cpu_checkpointing": _RECOMPUTE,
    "contiguous_memory_optimization": _RECOMPUTE,
    "synchronize_checkpoint_boundary": _RECOMPUTE,
    "zero_optimization": "Without ZeRO, use --config ddp",
    "offload_optimizer_device": "Only weights go to disk; use --config zero3_nvme",
    "logging_batch_size_per_gpu": "Use data.micro_batch_size",
}


def convert(strategy: str | Strategy) -> SFTStrategy:
    if isinstance(strategy, SFTStrategy):
        return strategy
    if isinstance(strategy, str):
        known = [name for name in StrategyRegistry if name.startswith(("ddp", "deepspeed", "fsdp"))]
        require(
            strategy in known,
            f"trainer.strategy is {strategy}.{suggest(strategy, known)} {_CHOICES}",
        )
        strategy = StrategyRegistry.get(strategy)
    # Not isinstance: what a user's subclass overrides would be lost.
    if type(strategy) is SingleDeviceStrategy:
        return _finish(SingleDevice(strategy.root_device), strategy, ["_root_device"])
    if type(strategy) is DDPStrategy:
        return _from_ddp(strategy)
    if type(strategy) is FSDPStrategy:
        return _from_fsdp(strategy)
    if type(strategy) is DeepSpeedStrategy:
        return _from_deepspeed(strategy)
    raise UserError(
        f"trainer.strategy is a {type(strategy).__name__}, which lit_sft cannot run. {_CHOICES} "
        "To change one of those, subclass it from lit_sft.parallel."
    )


def _from_ddp(theirs: DDPStrategy) -> SFTStrategy:
    # A static graph does not allow the passes without an all-reduce that a step begins with.
    if theirs._ddp_kwargs.get("static_graph"):
        raise _refusal(theirs, "static_graph")
    ours = DDP()
    ours._ddp_kwargs |= theirs._ddp_kwargs
    for name in _DDP_HOOKS:
        setattr(ours, name, getattr(theirs, name))
    return _finish(ours, theirs, ["_ddp_kwargs", *_DDP_HOOKS])


def _from_fsdp(theirs: FSDPStrategy) -> SFTStrategy:
    options = [name for name in theirs.kwargs if name != "use_orig_params"]  # FSDP2 always does
    if options:
        raise _refusal(theirs, options[0])
    if theirs._activation_checkpointing_kwargs:
        raise _refusal(theirs, "activation_checkpointing_policy")
    return _finish(FSDP(), theirs, ["kwargs"])


def _from_deepspeed(theirs: DeepSpeedStrategy) -> SFTStrategy:
    logger = logging.getLogger("DeepSpeed")
    logging_level = logger.level  # each strategy that is made sets it anew
    assert theirs.config is not None
    config = dict(flatten(theirs.config))
    default = DeepSpeedStrategy()
    made_by_lightning = all(
        theirs.config.get(section, {}).keys() == keys for section, keys in _GENERATED.items()
    )
    if made_by_lightning:
        config = _set_by_arguments(theirs, config)
    for name in _FP16_OPTIONS:
        if getattr(theirs, name) != getattr(default, name):
            config[f"fp16.{name}"] = getattr(theirs, name)
    # The last two ask for what every checkpoint here is: whole, and without frozen weights.
    handled = ["config", *_FP16_OPTIONS, "load_full_weights", "exclude_frozen_parameters"]
    ours = _finish(DeepSpeed(config=nest(config)), theirs, handled)
    logger.setLevel(logging_level)
    return ours


def _set_by_arguments(theirs: DeepSpeedStrategy, config: Flat) -> Flat:
    """Of the config that Lightning made, what the user chose. Its defaults take gigabytes."""
    if f"{ZERO}.stage" not in config:
        raise _refusal(theirs, "zero_optimization")
    if config.get(f"{ZERO}.offload_optimizer.device") == "nvme":
        raise _refusal(theirs, "offload_optimizer_device")
    if "train_micro_batch_size_per_gpu" in config:
        raise _refusal(theirs, "logging_batch_size_per_gpu")
    offloading = DeepSpeedStrategy(offload_optimizer=True, offload_parameters=True)
    defaults = dict(flatten(offloading.config or {}))
    chosen = {
        key: value
        for key, value in config.items()
        if key.endswith(".device") or value != defaults.get(key)
    }
    if config.get(f"{ZERO}.offload_param.device") == "nvme":
        chosen[f"{ZERO}.offload_param.nvme_path"] = config[f"{ZERO}.offload_param.nvme_path"]
    for key in chosen:
        if key.startswith("activation_checkpointing."):
            raise _refusal(theirs, key.removeprefix("activation_checkpointing."))
    return chosen


def _finish(ours: SFTStrategy, theirs: Strategy, handled: list[str]) -> SFTStrategy:
    """Copy the common options. Any other that was set, and is not `handled`, is refused."""
    default = vars(type(theirs)())
    for name, value in vars(theirs).items():
        if name in (*handled, "_forward_redirection") or value == default.get(name):
            continue
        if name not in _COMMON:
            raise _refusal(theirs, name.removeprefix("_"))
        setattr(ours, name, value)
    return ours


def _refusal(strategy: Strategy, option: str) -> UserError:
    advice = _ADVICE.get(option, "Leave it out")
    return UserError(f"{type(strategy).__name__}'s {option} cannot be set with lit_sft. {advice}.")
