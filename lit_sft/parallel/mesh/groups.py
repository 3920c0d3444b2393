"""The process groups along the axes of a device mesh."""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lit_sft.parallel.dims import Axis, ParallelDims


class Mesh:
    """torch's `DeviceMesh` for a job's dims. Making one is a collective."""

    def __init__(self, dims: ParallelDims, device_type: str) -> None:
        # Each axis costs a process group, with its buffers and threads, so idle ones are left out.
        axes = {axis: size for axis, size in dims.axes.items() if size > 1} or {"shard": 1}
        self._axes = tuple(axes)
        self._mesh = init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=self._axes)

    def along(self, *axes: Axis) -> DeviceMesh | None:
        """The ranks that differ from this one only along `axes`, or None if it is alone there.

        The first call for several axes is a collective.
        """
        used = tuple(axis for axis in self._axes if axis in axes)
        if not used:
            return None
        return self._mesh[used]._flatten() if used[1:] else self._mesh[used]

    def rank(self, axis: Axis) -> int:
        return self._mesh.get_local_rank(axis) if axis in self._axes else 0

    @cached_property
    def end_stages(self) -> dist.ProcessGroup:
        """The first and the last stage of this rank's pipeline. The first call is a collective."""
        pairs = self._mesh.mesh[[0, -1]].reshape(2, -1).T
        return dist.new_subgroups_by_enumeration(pairs.tolist())[0]


class Group:
    """The ranks along one axis, which move activations and their gradients between them."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.size, self.rank = mesh, mesh.size(), mesh.get_local_rank()

    def move(
        self, x: Tensor, source: Placement, target: Placement, gradient: Placement | None = None
    ) -> Tensor:
        """Redistribute `x`. This is a collective.

        `gradient` is the placement of the result's gradient, if that differs from `target`.
        """
        moved = DTensor.from_local(x, self.mesh, [source], run_check=False)
        return moved.redistribute(placements=[target]).to_local(
            grad_placements=[gradient] if gradient else None
        )

    def all_gather(self, x: Tensor) -> Tensor:
        return self.move(x, Shard(0), Replicate()) if len(x) else x

    def all_to_all(self, x: Tensor) -> Tensor:
        return _AllToAll.apply(x, self.mesh.get_group())

    def local_view(self, tensor: Tensor, dim: int = 0, sections: int = 1) -> Tensor:
        """Divide `dim` into equal `sections`, and return a view of this rank's part of each."""
        return tensor.unflatten(dim, (sections, -1)).tensor_split(self.size, dim + 1)[self.rank]

    def local(self, tensor: Tensor, dim: int = 0, sections: int = 1) -> Tensor:
        """Like `local_view`, with the sections joined into one dimension."""
        return self.local_view(tensor, dim, sections).flatten(dim, dim + 1)


class _AllToAll(torch.autograd.Function):
    """DTensor would gather all ranks' tensors on a CPU, in place of this exchange."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
