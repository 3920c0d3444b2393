"""The devices and nodes of a job, as set by the launcher that started this process, if any."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)

from lit_sft.console import log
from lit_sft.errors import UserError, require

_LAUNCHER_FIX = (
    "Start at most {gpus} with torchrun's --nproc-per-node, DeepSpeed's --num_gpus or accelerate's "
    "--num_processes. Or make more GPUs visible, with CUDA_VISIBLE_DEVICES or SLURM's "
    "--gpus-per-node."
)
_SLURM_FIX = (
    "Ask SLURM for --gpus-per-node={processes}, and leave out --gpus-per-task, --ntasks-per-gpu "
    "and --gpu-bind, which hide the other tasks' GPUs. If a node has fewer GPUs than that, lower "
    "--ntasks-per-node."
)


@dataclass(frozen=True)
class Launch:
    devices: Any  # as Lightning takes them
    num_nodes: int
    environment: ClusterEnvironment | None = None  # where Lightning would detect the wrong one


def as_launched(devices: Any, num_nodes: int, accelerator: str) -> Launch:
    env = os.environ
    names = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")  # torchrun's and accelerate's; DeepSpeed's
    if processes := next((int(env[name]) for name in names if name in env), 0):
        if "CROSS_RANK" in env:  # DeepSpeed's name for it, which Lightning does not know
            env.setdefault("NODE_RANK", env["CROSS_RANK"])
        _check_enough_gpus(accelerator, processes, _LAUNCHER_FIX)
        nodes = int(env.get("WORLD_SIZE", processes)) // processes
        return Launch(_one_device_each(devices, processes), nodes)
    if SLURMEnvironment.detect():
        return _under_slurm(devices, accelerator)
    return Launch(devices, num_nodes)


def _under_slurm(devices: Any, accelerator: str) -> Launch:
    env = os.environ
    tasks, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    require(
        tasks == 1 or "SLURM_STEP_ID" in env,  # only srun sets it
        f"This SLURM job has {tasks} tasks, but srun did not start this process, so it would wait "
        "for the others in vain. Put srun before the command, or ask for one task.",
    )
    env.setdefault("SLURM_NTASKS_PER_NODE", str(tasks // nodes))  # Lightning insists on it
    if tasks > nodes:
        _check_enough_gpus(accelerator, tasks // nodes, _SLURM_FIX)
        return Launch(_one_device_each(devices, tasks // nodes), nodes)
    # With one task on each node, that task starts a process for each of the node's devices.
    if nodes > 1:
        slurm = SLURMEnvironment()
        env["MASTER_ADDR"], env["MASTER_PORT"] = slurm.main_address, str(slurm.main_port)
        env["NODE_RANK"] = str(slurm.node_rank())
    return Launch(devices, nodes, LightningEnvironment())


def _check_enough_gpus(accelerator: str, processes: int, fix: str) -> None:
    """Lightning gives each process the GPU of its local rank, so each must see them all."""
    if accelerator == "cuda" and (gpus := torch.cuda.device_count()) < processes:
        raise UserError(
            f"This job has {processes} processes on each node, but this one sees only {gpus} "
            "GPU(s). Each needs a GPU of its own, and must see those of the others too. "
            + fix.format(gpus=gpus, processes=processes)
        )


def _one_device_each(devices: Any, processes: int) -> Any:
    """The launcher's count wins, since trainer.devices may come from another machine's config."""
    if isinstance(devices, list) and len(devices) == processes:
        return devices
    if str(devices) not in ("auto", "-1", str(processes)):
        log.warning(
            f"trainer.devices is {devices}, but the launcher started {processes} process(es) on "
            "each node, and each takes one device. For another number, change the launcher's."
        )
    return processes
