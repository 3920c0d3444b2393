"""How fast this machine's devices exchange data. `doctor` measures that, and `plan` reads it."""

import json
import statistics
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from lit_sft import files
from lit_sft.data.cache_folder import cache_dir
from lit_sft.parsing import read_json

Speeds = dict[str, float]  # in GB a second, by the name of `plan`'s option

_MESSAGE_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}  # so large that the latency does not count
_REPEATS = 5
JOINING_LIMIT = 180  # seconds that a node waits for the others


def saved(accelerator: str) -> Speeds:
    path = _file(accelerator)
    return read_json(path, "Run `lit_sft doctor` again") if path.exists() else {}


def save(accelerator: str, speeds: Speeds) -> None:
    """A measurement on one node keeps what an earlier one has found between nodes."""
    files.write_json(_file(accelerator), saved(accelerator) | speeds, among_writers=True)


def _file(accelerator: str) -> Path:
    return cache_dir() / f"link-speeds-{accelerator}.json"


@dataclass(frozen=True)
class Measurement:
    """Times all-reduces of the kind that a step has, on one process for each device."""

    accelerator: str
    per_node: int
    nodes: int
    node_rank: int
    address: str  # HOST:PORT of the first node

    def run(self, local_rank: int, result: Path) -> None:
        """The first process of each node writes the `Speeds` to `result`."""
        device = torch.device("cpu")
        if self.accelerator == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", local_rank))
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            f"tcp://{self.address}",
            timedelta(seconds=JOINING_LIMIT),
            world_size=self.nodes * self.per_node,
            rank=self.node_rank * self.per_node + local_rank,
        )
        ranks = torch.arange(self.nodes * self.per_node).view(self.nodes, self.per_node)
        speeds = {}
        if self.per_node > 1:
            speeds["link_speed"] = _ring_speed(ranks, device)
        if self.nodes > 1:  # each device has a ring across the nodes, and all rings run at once
            speeds["network_speed"] = self.per_node * _ring_speed(ranks.T, device)
        dist.destroy_process_group()
        if local_rank == 0:
            result.write_text(json.dumps(speeds))


def _ring_speed(rings: torch.Tensor, device: torch.device) -> float:
    """The GB a second that a device sends, while each row of `rings` runs an all-reduce."""
    ring, _ = dist.new_subgroups_by_enumeration(rings.tolist())
    message = torch.zeros(_MESSAGE_BYTES[device.type] // 4, device=device)
    seconds = []
    for _ in range(1 + _REPEATS):  # the first one makes the connections
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(message, group=ring)
        message[0].item()  # which waits for a GPU
        seconds.append(time.perf_counter() - start)
    return 2 * (1 - 1 / rings.size(1)) * message.nbytes / statistics.median(seconds[1:]) / 1e9
