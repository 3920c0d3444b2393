"""Timing the links between the devices, within this node and to other nodes."""

import json
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from lit_sft.cli import link_speeds
from lit_sft.cli.doctor import processes
from lit_sft.cli.doctor.trials import Finding
from lit_sft.errors import UserError, require

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
_SUBJECTS = {"link_speed": "within a node", "network_speed": "between nodes"}
_MESSAGE_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}  # large enough to hide the latency
_REPEATS = 5
_JOINING_LIMIT = timedelta(minutes=3)  # how long a node waits for the others


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    address: str | None = None  # HOST:PORT of the first node, if there are several

    @classmethod
    def from_environment(cls, count: int) -> "Nodes":
        require(count > 0, f"--num_nodes is {count}. Set it to 1 or more.")
        if count == 1:
            return cls()
        host, port, rank = (os.environ.get(name, "") for name in _VARIABLES)
        require(
            host and port.isdecimal() and rank.isdecimal() and int(rank) < count,
            f"--num_nodes {count} needs the variables {', '.join(_VARIABLES)}. Run this on each "
            f"node, with its own NODE_RANK from 0 to {count - 1}:\n  MASTER_ADDR=node0 "
            f"MASTER_PORT=29500 NODE_RANK=0 lit_sft doctor --num_nodes {count}",
        )
        return cls(count, int(rank), f"{host}:{port}")


def findings(folder: Path, accelerator: str, devices: int, nodes: Nodes) -> Iterator[Finding]:
    """Measure the speeds, and save them for `plan`."""
    if devices * nodes.count == 1:
        return
    result = folder / "links.json"
    with processes.reserved_port() as port:
        nodes = nodes if nodes.address else Nodes(address=f"127.0.0.1:{port}")
        work = partial(_measure, accelerator, devices, nodes, result)
        problem = processes.call(work, devices, folder / "links.log")
    if problem:
        advice = " Start doctor on all nodes at once, with the same --devices." * (nodes.count > 1)
        yield Finding("links", "FAILED", f"{problem.rstrip('.')}.{advice}")
        return
    speeds = json.loads(result.read_bytes())
    for name, speed in speeds.items():
        yield Finding(_SUBJECTS[name], "ok", f"{speed:.3g} GB/s, which is plan's --{name}")
    try:
        link_speeds.save(accelerator, speeds)
    except UserError as error:  # the other checks do not need that folder
        yield Finding("saving the speeds for plan", "FAILED", str(error))


def _measure(accelerator: str, devices: int, nodes: Nodes, result: Path, local_rank: int) -> None:
    """Runs in a process for each device. The first of each node writes the speeds to `result`."""
    device = torch.device("cpu")
    if accelerator == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", local_rank))
    ranks = torch.arange(nodes.count * devices).view(nodes.count, devices)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        f"tcp://{nodes.address}",
        _JOINING_LIMIT,
        world_size=ranks.numel(),
        rank=int(ranks[nodes.rank, local_rank]),
    )
    speeds = {}
    if devices > 1:
        speeds["link_speed"] = _ring_speed(ranks, device)
    if nodes.count > 1:  # each device has a ring across the nodes, and all rings run at once
        speeds["network_speed"] = devices * _ring_speed(ranks.T, device)
    dist.barrier()  # the first process must stay until all are done, since it holds the store
    dist.destroy_process_group()
    if local_rank == 0:
        result.write_text(json.dumps(speeds))


def _ring_speed(rings: torch.Tensor, device: torch.device) -> float:
    """The GB a second that a device sends, while each row of `rings` runs an all-reduce."""
    ring, _ = dist.new_subgroups_by_enumeration(rings.tolist())
    message = torch.zeros(_MESSAGE_BYTES[device.type] // 4, device=device)
    seconds = []
    for _ in range(1 + _REPEATS):  # the first repeat opens the connections, and is not counted
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(message, group=ring)
        message[0].item()  # waits until a GPU has finished
        seconds.append(time.perf_counter() - start)
    return 2 * (1 - 1 / rings.size(1)) * message.nbytes / statistics.median(seconds[1:]) / 1e9
