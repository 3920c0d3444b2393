"""Mappings of tensors that are too many to hold in memory at once."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Self

import torch
import xxhash
from torch import Tensor

Tensors = Mapping[str, Tensor]
NamedTensors = Iterable[tuple[str, Tensor]]  # each is produced only when it is needed


class LazyTensors(Mapping[str, Tensor]):
    """Each tensor is read or computed anew when it is asked for, and none is kept.

    Args:
        layout: The names, shapes and dtypes, as tensors on the meta device.
        read: Returns the tensor of a name.
        checksums: The tensors' checksums, if they are known without reading.
    """

    def __init__(
        self,
        layout: Tensors,
        read: Callable[[str], Tensor],
        checksums: Mapping[str, str] | None = None,
    ) -> None:
        self.layout = layout
        self.checksums = checksums
        self._read = read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.layout

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout)

    def __len__(self) -> int:
        return len(self.layout)

    def checked(self, check: Callable[[str, Tensor], None]) -> Self:
        """Return the same tensors, each of which is passed to `check` when it is read."""

        def read(name: str) -> Tensor:
            check(name, tensor := self._read(name))
            return tensor

        return type(self)(self.layout, read, self.checksums)


class ShardedTensors(LazyTensors):
    """Tensors whose parts are spread over the processes.

    Putting one together is a collective. So that no process starts a collective by accident, a
    lookup is refused: call `gather`, `gather_all` or `collectives.read_on_first_rank`.
    """

    def __getitem__(self, name: str) -> Tensor:
        raise RuntimeError(f"{name} is sharded, so all processes must gather it together.")

    def gather(self, name: str) -> Tensor:
        """Return the unsharded tensor. This is a collective, so all processes must call it."""
        return self._read(name)


def gather_all(tensors: Tensors) -> dict[str, Tensor]:
    """Read all tensors into this process's memory. This is a collective if they are sharded."""
    read = tensors.gather if isinstance(tensors, ShardedTensors) else tensors.__getitem__
    return {name: read(name) for name in tensors}


def in_fp32(shapes: Mapping[str, Collection[int]]) -> dict[str, Tensor]:
    """Return fp32 tensors of these shapes on the meta device, for use as a `layout`."""
    return {
        name: torch.empty(tuple(shape), dtype=torch.float32, device="meta")
        for name, shape in shapes.items()
    }


def layout_of(tensors: Tensors) -> Tensors:
    """Return tensors with the same shapes and dtypes, without reading any lazy tensor."""
    return tensors.layout if isinstance(tensors, LazyTensors) else tensors


def checksums_of(tensors: Tensors) -> dict[str, str]:
    if isinstance(tensors, LazyTensors) and tensors.checksums:
        return dict(tensors.checksums)
    return {name: checksum(tensors[name]) for name in tensors}


def checksum(tensor: Tensor) -> str:
    digest = xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(as_bytes(tensor))
    return digest.hexdigest()


def as_bytes(tensor: Tensor) -> memoryview:
    """Return the tensor's bytes, without a copy if it is contiguous and in host memory."""
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
