"""Converting Lightning's strategies, given by name or as an instance, to lit_sft's.

Lightning's classes cannot run our model as they are, so each is replaced by our subclass. Every
option that the user has set is either carried over, or refused with an error that names it.
"""

import logging

from jsonargparse import Namespace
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
from lit_sft.parallel.deepspeed.config import ZERO, FlatConfig, flatten
from lit_sft.parallel.deepspeed.strategy import DeepSpeed
from lit_sft.parallel.mesh.strategy import FSDP

_HOW_TO_CHOOSE = (
    "Choose one with a config: --config ddp, zero1, zero2, zero3, zero2_offload, zero3_offload, "
    "zero3_nvme, fsdp, hsdp, cp, tp, pp or parameter_server."
)
# These attributes mean the same in our subclasses, and are copied over.
_COMMON_OPTIONS = [
    "_accelerator",
    "_checkpoint_io",
    "_parallel_devices",
    "cluster_environment",
    "_process_group_backend",
    "_timeout",
]
_DDP_HOOKS = ["_ddp_comm_state", "_ddp_comm_hook", "_ddp_comm_wrapper"]
_FP16_OPTIONS = [
    "loss_scale",
    "initial_scale_power",
    "loss_scale_window",
    "hysteresis",
    "min_loss_scale",
]
_CHECKPOINTING_OPTIONS = [
    "partition_activations",
    "cpu_checkpointing",
    "contiguous_memory_optimization",
    "synchronize_checkpoint_boundary",
]
# Lightning writes these sections into the config that it generates when the user gives none.
_GENERATED_SECTIONS = {
    "aio": {"block_size", "queue_depth", "single_submit", "overlap_events", "thread_count"},
    "activation_checkpointing": set(_CHECKPOINTING_OPTIONS),
}
_ADVICE = {
    "start_method": "Use --config ddp, or in a notebook Lightning's own Trainer",
    "precision_plugin": "Use trainer.precision",
    "mixed_precision": "Use trainer.precision",
    "cpu_offload": "Use --config zero3_offload",
    "auto_wrap_policy": "Each decoder layer is sharded by itself; leave it out",
    "sharding_strategy": "Use --config hsdp to shard within a node, or --config ddp not to shard",
    "state_dict_type": "A checkpoint is one file under every strategy; leave it out",
    **dict.fromkeys(
        ["activation_checkpointing_policy", *_CHECKPOINTING_OPTIONS], "Use model.recompute"
    ),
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
            f"trainer.strategy is {strategy}.{suggest(strategy, known)} {_HOW_TO_CHOOSE}",
        )
        strategy = StrategyRegistry.get(strategy)
    # Compare exact types, because converting a user's subclass would lose what it overrides.
    if type(strategy) is SingleDeviceStrategy:
        return _copy_options(SingleDevice(strategy.root_device), strategy, ["_root_device"])
    if type(strategy) is DDPStrategy:
        return _from_ddp(strategy)
    if type(strategy) is FSDPStrategy:
        return _from_fsdp(strategy)
    if type(strategy) is DeepSpeedStrategy:
        return _from_deepspeed(strategy)
    raise UserError(
        f"trainer.strategy is a {type(strategy).__name__}, which lit_sft cannot run. "
        f"{_HOW_TO_CHOOSE} To customise a strategy, subclass it from lit_sft.parallel."
    )


def _from_ddp(theirs: DDPStrategy) -> SFTStrategy:
    # A static graph forbids passes without an all-reduce, and a step begins with such passes.
    if theirs._ddp_kwargs.get("static_graph"):
        raise _unsupported_option(theirs, "static_graph")
    ours = DDP()
    ours._ddp_kwargs |= theirs._ddp_kwargs
    for name in _DDP_HOOKS:
        setattr(ours, name, getattr(theirs, name))
    return _copy_options(ours, theirs, ["_ddp_kwargs", *_DDP_HOOKS])


def _from_fsdp(theirs: FSDPStrategy) -> SFTStrategy:
    for name in theirs.kwargs:
        if name != "use_orig_params":  # FSDP2 always uses the original parameters
            raise _unsupported_option(theirs, name)
    if theirs._activation_checkpointing_kwargs:
        raise _unsupported_option(theirs, "activation_checkpointing_policy")
    return _copy_options(FSDP(), theirs, ["kwargs"])


def _from_deepspeed(theirs: DeepSpeedStrategy) -> SFTStrategy:
    logger = logging.getLogger("DeepSpeed")
    logging_level = logger.level  # creating a DeepSpeedStrategy resets the level
    assert theirs.config is not None
    config = dict(flatten(theirs.config))
    default = DeepSpeedStrategy()
    made_by_lightning = all(
        theirs.config.get(section, {}).keys() == keys
        for section, keys in _GENERATED_SECTIONS.items()
    )
    if made_by_lightning:
        config = _settings_from_arguments(theirs, config)
    for name in _FP16_OPTIONS:
        if getattr(theirs, name) != getattr(default, name):
            config[f"fp16.{name}"] = getattr(theirs, name)
    # The last two options are already met: our checkpoints are unsharded, and omit frozen weights.
    handled = ["config", *_FP16_OPTIONS, "load_full_weights", "exclude_frozen_parameters"]
    ours = _copy_options(DeepSpeed(config=Namespace(config).as_dict()), theirs, handled)
    logger.setLevel(logging_level)
    return ours


def _settings_from_arguments(theirs: DeepSpeedStrategy, config: FlatConfig) -> FlatConfig:
    """Keep only what the user set in a generated config, whose defaults would take gigabytes."""
    if f"{ZERO}.stage" not in config:
        raise _unsupported_option(theirs, "zero_optimization")
    if config.get(f"{ZERO}.offload_optimizer.device") == "nvme":
        raise _unsupported_option(theirs, "offload_optimizer_device")
    if "train_micro_batch_size_per_gpu" in config:
        raise _unsupported_option(theirs, "logging_batch_size_per_gpu")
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
            raise _unsupported_option(theirs, key.removeprefix("activation_checkpointing."))
    return chosen


def _copy_options(ours: SFTStrategy, theirs: Strategy, handled: list[str]) -> SFTStrategy:
    """Copy the common options, and refuse any other that was set and is not in `handled`."""
    default = vars(type(theirs)())
    for name, value in vars(theirs).items():
        if name in (*handled, "_forward_redirection") or value == default.get(name):
            continue
        if name not in _COMMON_OPTIONS:
            raise _unsupported_option(theirs, name.removeprefix("_"))
        setattr(ours, name, value)
    return ours


def _unsupported_option(strategy: Strategy, option: str) -> UserError:
    advice = _ADVICE.get(option, "Leave it out")
    return UserError(f"{type(strategy).__name__}'s {option} cannot be set with lit_sft. {advice}.")
