"""A second device for torch's CPU build, whose tensors hold real CPU data.

Code run on it gives the CPU's results. It fails where CUDA would refuse to mix devices, and
notes each op at which CUDA would make the host wait. It says nothing of kernels or NCCL.
Importing this changes the process for good, so only a forked one does.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
DEVICE = torch.device("sim", 0)
aten = torch.ops.aten

waits = []  # the ops, in order

# The host needs a value or a size that depends on the data.
_READING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}
# CUDA lets these take a host tensor, which it copies over first.
_COPYING = {aten.copy_, aten.index, aten.index_put_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        tensor = cls._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device=DEVICE
        )
        tensor.contents = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()


class Simulation(TorchDispatchMode):
    """Catches the ops that make a tensor on the device from none that is there."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})


def _tensors_in(value):
    """This and `_map` do the job of torch's pytree, which would take most of a test's time."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _map(kind, function, value):
    if isinstance(value, dict):
        return {key: _map(kind, function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map(kind, function, item) for item in value])
    return function(value) if isinstance(value, kind) else value


def is_on_device(values):
    return any(isinstance(x, OnDevice) for x in _tensors_in(values))


def _execute(op, args, kwargs):
    tensors = _tensors_in([*args, *kwargs.values()])
    reads_device = is_on_device(tensors)
    target = kwargs.get("device")
    writes_device = reads_device if target is None else torch.device(target).type == DEVICE.type
    if not (reads_device or writes_device):
        return op(*args, **kwargs)

    kind = op.overloadpacket
    mixes = reads_device and any(not isinstance(x, OnDevice) and x.dim() for x in tensors)
    if mixes and kind not in _COPYING:
        raise RuntimeError(f"{op} got tensors on two devices")
    crosses = kind is aten._to_copy and reads_device != writes_device
    by_mask = kind is aten.index and any(x.dtype == torch.bool for x in tensors[1:])
    if mixes or by_mask or kind in _READING or (crosses and not kwargs.get("non_blocking")):
        waits.append(op)

    host_args, host_kwargs = _map(OnDevice, lambda x: x.contents, (args, kwargs))
    result = op(*host_args, **host_kwargs | ({} if target is None else {"device": "cpu"}))
    if op._schema.is_mutable and torch.is_tensor(result):
        return kwargs.get("out", args[0])
    return _map(torch.Tensor, OnDevice, result) if writes_device else result


def _empty(size, stride=None, dtype=None, **_):
    if stride is None:
        return OnDevice(torch.empty(size, dtype=dtype))
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


def _fill(source, target, non_blocking=False):
    """How torch.tensor, and indexing by a list, bring their data over."""
    waits.append(aten._copy_from)
    target.contents.copy_(source)
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
_library.impl("empty_strided", _empty, "PrivateUse1")
_library.impl("_copy_from", _fill, "PrivateUse1")
# Autocast casts nothing here, so half precision needs the fast ops, which cast for themselves.
_any_op = torch.library.Library("_", "IMPL")
_any_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
