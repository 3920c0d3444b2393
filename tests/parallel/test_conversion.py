"""Lightning's strategies, given to lit_sft's Trainer."""

from datetime import timedelta

import pytest
import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from lit_sft import SFTModule, Trainer, UserError, parallel
from tests import tiny


def converted(strategy):
    return Trainer(accelerator="cpu", devices=1, strategy=strategy).strategy


def deepspeed_config(strategy, model):
    ours = converted(strategy)
    ours.check(tiny.empty_model(SFTModule(model), torch.float16), None)
    return ours.config


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *(("ddp", "DDP"), ("ddp_find_unused_parameters_true", "DDP"), ("fsdp", "FSDP")),
        *(("deepspeed", "ZeRO-2"), ("deepspeed_stage_1", "ZeRO-1")),
        *(("deepspeed_stage_2_offload", "ZeRO-2"), ("deepspeed_stage_3_offload", "ZeRO-3")),
    ],
)
def test_names(name, label):
    assert converted(name).label == label


@pytest.mark.parametrize("kind", [DDPStrategy, DeepSpeedStrategy, FSDPStrategy])
def test_common_options_carry_over(kind):
    ours = converted(kind(timeout=timedelta(seconds=7), process_group_backend="mpi"))
    assert isinstance(ours, kind)
    assert (ours._timeout.seconds, ours.process_group_backend) == (7, "mpi")


def test_ddps_options_carry_over():
    ours = converted(DDPStrategy(ddp_comm_hook=bf16_compress_hook, bucket_cap_mb=3))
    assert (ours._ddp_comm_hook, ours._ddp_kwargs["bucket_cap_mb"]) == (bf16_compress_hook, 3)
    assert converted("ddp_find_unused_parameters_true")._ddp_kwargs["find_unused_parameters"]
    assert converted(SingleDeviceStrategy("cpu")).label == "one process"


def test_deepspeeds_options_carry_over_and_its_defaults_do_not(models):
    def config(*arguments, **options):
        return deepspeed_config(DeepSpeedStrategy(*arguments, **options), models["13b"])

    assert config(stage=3) == deepspeed_config(parallel.DeepSpeed(3), models["13b"])
    ours = config(stage=3, offload_parameters=True, pin_memory=True, reduce_bucket_size=99)
    assert ours["zero_optimization"]["offload_param"] == {"device": "cpu", "pin_memory": True}
    assert ours["zero_optimization"]["reduce_bucket_size"] == 99
    assert config(initial_scale_power=4)["fp16"]["initial_scale_power"] == 4
    own_file = {"zero_optimization": {"stage": 1, "allgather_bucket_size": 200_000_000}}
    assert (
        config(config=own_file)["zero_optimization"].items() > own_file["zero_optimization"].items()
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DDPStrategy, {"start_method": "spawn"}),
        (DDPStrategy, {"static_graph": True}),
        (DDPStrategy, {"model_averaging_period": 4}),
        (DDPStrategy, {"precision_plugin": Precision()}),
        (DeepSpeedStrategy, {"zero_optimization": False}),
        (DeepSpeedStrategy, {"cpu_checkpointing": True}),
        (DeepSpeedStrategy, {"remote_device": "cpu"}),
        (DeepSpeedStrategy, {"logging_batch_size_per_gpu": 4}),
        (DeepSpeedStrategy, {"offload_optimizer_device": "nvme", "offload_optimizer": True}),
        (FSDPStrategy, {"cpu_offload": True}),
        (FSDPStrategy, {"sharding_strategy": "SHARD_GRAD_OP"}),
        (FSDPStrategy, {"auto_wrap_policy": {torch.nn.Linear}}),
        (FSDPStrategy, {"activation_checkpointing_policy": {torch.nn.Linear}}),
        (FSDPStrategy, {"state_dict_type": "sharded"}),
        (FSDPStrategy, {"limit_all_gathers": False}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value.__name__,
)
def test_an_option_that_cannot_carry_over_is_refused_by_name(kind, options):
    with pytest.raises(UserError, match=f"{kind.__name__}'s {next(iter(options))} cannot be set"):
        converted(kind(**options))


def test_other_strategies_are_refused():
    class Mine(DDPStrategy):
        pass

    for strategy in (Mine(), ModelParallelStrategy(), "xla"):
        with pytest.raises(UserError, match="--config ddp"):
            converted(strategy)
