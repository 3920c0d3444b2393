"""Timing the links between the devices, within this node and to other nodes."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from lit_sft.cli import link_speeds
from lit_sft.cli.doctor import processes
from lit_sft.cli.doctor.trials import Finding
from lit_sft.errors import require

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
_SUBJECTS = {"link_speed": "within a node", "network_speed": "between nodes"}


def check_nodes(nodes: int) -> None:
    require(nodes > 0, f"--num_nodes is {nodes}. Set it to 1 or more.")
    address, port, rank = (os.environ.get(name, "") for name in _VARIABLES)
    require(
        nodes == 1 or (address and port.isdecimal() and rank.isdecimal() and int(rank) < nodes),
        f"--num_nodes {nodes} needs the variables {', '.join(_VARIABLES)}. Run this on each node, "
        f"with its own NODE_RANK from 0 to {nodes - 1}:\n  MASTER_ADDR=node0 MASTER_PORT=29500 "
        f"NODE_RANK=0 lit_sft doctor --num_nodes {nodes}",
    )


def findings(folder: Path, accelerator: str, devices: int, nodes: int) -> Iterator[Finding]:
    if devices * nodes == 1:
        return
    result = folder / "links.json"
    with processes.reserved_port() as port:
        address, node_rank = f"127.0.0.1:{port}", "0"
        if nodes > 1:
            host, port, node_rank = (os.environ[name] for name in _VARIABLES)
            address = f"{host}:{port}"
        measurement = link_speeds.Measurement(accelerator, devices, nodes, int(node_rank), address)
        work = partial(measurement.run, result=result)
        problem = processes.call(work, devices, folder / "links.log")
    if problem:
        advice = " Start doctor on all nodes at once, with the same --devices." if nodes > 1 else ""
        yield Finding("links", "FAILED", f"{problem.rstrip('.')}.{advice}")
        return
    speeds = json.loads(result.read_bytes())
    link_speeds.save(accelerator, speeds)
    for name, speed in speeds.items():
        detail = f"{speed:.3g} GB/s; plan uses it here, and elsewhere with --{name} {speed:.3g}"
        yield Finding(_SUBJECTS[name], "ok", detail)
