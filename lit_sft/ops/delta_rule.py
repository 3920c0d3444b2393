"""The gated delta rule, which is the recurrence in Qwen3.5's layers.

Each head has a *memory*, a matrix in fp32 that maps keys to values. For each token in turn:

    memory = exp(log_decay) * memory
    memory = memory + outer(key, strength * (value - key @ memory))
    output = query @ memory

Queries and keys are [tokens, key heads, width], values [tokens, heads, width], and `log_decay` and
`strength` [tokens, heads]. Consecutive heads share a key head. Memories are [segments, heads, key
width, value width].
"""

from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from lit_sft.ops.fused import Compiler
from lit_sft.ops.segments import Level

_CHUNK = 64  # tokens
_LEAST_LOG_DECAY = -25  # a factor below exp(-25) is far smaller than fp32's rounding error


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor


def step(inputs: Inputs, memory: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each memory, as in decoding. Returns the outputs, and the new memories."""
    query, key, value, log_decay, strength = (x.float() for x in inputs)
    query, key = (x.repeat_interleave(value.size(1) // x.size(1), 1) for x in (query, key))
    with torch.autocast(memory.device.type, enabled=False):
        memory = memory * log_decay.exp()[..., None, None]
        update = strength[..., None, None] * (value[:, :, None] - key[:, :, None] @ memory)
        memory.addcmul_(key[..., None], update)
        return (query[:, :, None] @ memory).squeeze(2).to(inputs.value.dtype), memory


def plain(inputs: Inputs, memory: Tensor | None, level: Level) -> tuple[Tensor, Tensor | None]:
    """A level's outputs, and the memories after its segments if the level keeps those.

    `memory` is None if all are zero. Within a chunk, the tokens' updates depend on one another
    through a triangular system. So only the chunks follow in turn, and all else is matrix products.
    """
    size, heads = min(_CHUNK, level.lengths[0]), inputs.value.size(1)
    chunks = level.chunks(size)

    def in_chunks(x: Tensor) -> Tensor:
        """[chunks, heads, size, ...] in fp32."""
        own_head = torch.arange(heads, device=x.device) // (heads // x.size(1))
        rows = chunks.tokens[:, None] * x.size(1) + own_head[:, None]
        return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape).float()

    query, key, value, log_decay, strength = map(in_chunks, inputs)
    # Padding neither decays nor updates the memory.
    log_decay, strength = (x * chunks.is_real[:, None] for x in (log_decay, strength))
    with torch.autocast(value.device.type, enabled=False):
        log_kept = log_decay.cumsum(-1)[..., None]  # of the memory from before the chunk
        is_later = torch.ones(size, size, dtype=torch.bool, device=value.device).triu(1)
        # What remains at each token (row) of the update of each earlier token (column)
        remaining = _exp((log_kept - log_kept.mT).masked_fill(is_later, -torch.inf))
        # Decay only scales the system's rows and columns, so it is applied to the solution.
        system = (key @ key.mT) * strength[..., None]
        to_updates = remaining * torch.linalg.solve_triangular(
            system, torch.diag_embed(strength), upper=False, unitriangular=True
        )
        to_outputs = (query @ key.mT) * remaining
        remaining_at_end = remaining[..., -1, :, None]

        outputs: list[Tensor] = []
        finished: list[Tensor] = []  # the memories of the segments that have ended
        by_chunk = query, key, value, _exp(log_kept), remaining_at_end, to_updates, to_outputs
        steps = zip(*(x.split(chunks.counts) for x in by_chunk), strict=True)
        for continuing, own in zip([*chunks.counts[1:], 0], steps, strict=True):
            needed = len(own[0]) if level.keeps_states else continuing
            output, memory = _chunk(memory, needed, *own)
            outputs.append(output)
            if memory is not None and needed > continuing:
                memory, ended = memory.split([continuing, needed - continuing])
                finished.insert(0, ended)

    rows = chunks.places // size * heads * size + chunks.places % size
    rows = rows[:, None] + torch.arange(heads, device=rows.device) * size
    output = torch.cat(outputs).flatten(0, 2).index_select(0, rows.flatten()).view_as(inputs.value)
    return output.to(inputs.value.dtype), torch.cat(finished) if finished else None


def _exp(log_decay: Tensor) -> Tensor:
    """Tiny factors become 0. A CPU is many times slower on the subnormal numbers they lead to."""
    return log_decay.clamp(min=_LEAST_LOG_DECAY).exp() * (log_decay > _LEAST_LOG_DECAY)


def _chunk(
    memory: Tensor | None,
    needed: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kept: Tensor,
    remaining_at_end: Tensor,
    to_updates: Tensor,
    to_outputs: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """One chunk of several segments: their outputs, and the memories of the first `needed`."""
    if memory is None:
        updates = to_updates @ value
        output = to_outputs @ updates
    else:
        updates = to_updates @ torch.addcmul(value, -kept, key @ memory)
        output = torch.addcmul(to_outputs @ updates, kept, query @ memory)
    if not needed:
        return output, None

    def first(x: Tensor) -> Tensor:
        return x if needed == len(x) else x[:needed]

    added = first(key).mT @ (first(updates) * first(remaining_at_end))
    if memory is None:
        return output, added
    return output, torch.addcmul(added, first(kept)[..., -1:, :], first(memory))


def suits_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash-linear-attention is made for this device and precision."""
    return device.type == "cuda" and dtype != torch.float32


def is_kernel_installed() -> bool:
    return find_spec("fla") is not None


def fast(
    _compiler: Compiler, inputs: Inputs, memory: Tensor | None, level: Level
) -> tuple[Tensor, Tensor | None]:
    """flash-linear-attention's kernel, which takes the segments' offsets."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    offsets_on_host, offsets = level.offsets
    output, memory = chunk_gated_delta_rule(
        *(x[None] for x in inputs),
        scale=1.0,
        initial_state=memory,
        output_final_state=level.keeps_states,
        cu_seqlens=offsets,
        cu_seqlens_cpu=offsets_on_host,
    )
    return output[0], memory
