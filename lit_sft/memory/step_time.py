"""Estimating how long a step takes, in order to rank the layouts of a job's devices.

The estimate adds the time of the arithmetic to that of the traffic. It leaves out that some traffic
overlaps with arithmetic, that each message has a latency, and that small products are slower.
"""

import math
from dataclasses import dataclass

from lit_sft.memory import traffic
from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.traffic import RankLoad, Transfer
from lit_sft.parallel.dims import ParallelDims

# The factor by which each mode of model.recompute lengthens a layer's two passes
_RECOMPUTE_COST = {"none": 1, "selective": 1.22, "full": 1.5, "offload": 1.55}
_PYTHON_PER_LAYER = 0.003  # seconds to start the ops of one layer's two passes; an estimate


@dataclass(frozen=True)
class Cluster:
    """The machines that a job would run on. All speeds are per second."""

    nodes: int
    per_node: int  # devices
    device_speed: float  # the operations that one device sustains
    link_speed: float  # the bytes that one device sends within its node
    network_speed: float  # the bytes that all of a node's devices together send to other nodes

    @property
    def devices(self) -> int:
        return self.nodes * self.per_node


@dataclass(frozen=True)
class StepTime:
    """The parts of a step's time, in seconds, on the device that takes the longest."""

    arithmetic: float
    waiting: float  # how long a pipeline's stage waits for the other stages
    within_node: float
    between_nodes: float
    sent: int  # bytes

    @property
    def seconds(self) -> float:
        return self.arithmetic + self.waiting + self.within_node + self.between_nodes

    @property
    def idle(self) -> float:
        """The share of a pipeline's passes for which a stage waits."""
        return self.waiting / (self.arithmetic + self.waiting)


def step_time(shape: ModelShape, dims: ParallelDims, load: RankLoad, cluster: Cluster) -> StepTime:
    arithmetic = _arithmetic(shape, dims, load, cluster.device_speed)
    transfers = traffic.transfers(shape, dims, load)
    within = between = 0.0
    for transfer in transfers:
        on_links, on_network = _seconds(transfer, dims, cluster)
        if on_network > on_links:  # both carry their part at once, so the slower one counts
            between += on_network
        else:
            within += on_links
    waiting = arithmetic * (dims.pipeline - 1) / load.packs
    return StepTime(arithmetic, waiting, within, between, round(traffic.total(transfers)))


def _arithmetic(shape: ModelShape, dims: ParallelDims, load: RankLoad, speed: float) -> float:
    """A pipeline goes at the pace of its first stage, or of its last, which has the head."""
    speed *= dims.size("context", "tensor")
    head = shape.head_operations * load.answer_tokens / speed
    total = shape.operations(load.tokens, load.answer_tokens, load.attention_scores) / speed
    layer = max((total - head) / shape.layers, load.packs * _PYTHON_PER_LAYER)
    layer *= _RECOMPUTE_COST[load.recompute]
    per_stage = shape.layers / dims.pipeline
    return max(math.ceil(per_stage) * layer, math.floor(per_stage) * layer + head)


def _seconds(transfer: Transfer, dims: ParallelDims, cluster: Cluster) -> tuple[float, float]:
    """How long the transfer takes on a node's own links, and on the network."""
    size, stride, on_node = dims.size(*transfer.axes), 1, 1
    for axis, length in reversed(dims.axes.items()):
        if axis in transfer.axes:
            on_node *= min(length, max(1, cluster.per_node // stride))
        stride *= length
    elsewhere = (size - on_node) / (size - 1)
    sent = transfer.sent
    if transfer.pattern == "ring":  # a ring leaves each node once, and a node is in several rings
        leaving = sent * cluster.per_node / on_node if elsewhere else 0
    elif transfer.pattern == "all-to-all":
        leaving = sent * cluster.per_node * elsewhere
    else:  # a star's centre first receives as much as it sends
        sent *= 2
        leaving = sent * elsewhere
    return sent / cluster.link_speed if on_node > 1 else 0, leaving / cluster.network_speed
