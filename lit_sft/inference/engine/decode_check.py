"""Choosing the version of the decoding step.

Like any fast op, a version is used only after it has matched the eager one on this device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_sft.console import log
from lit_sft.errors import is_out_of_memory
from lit_sft.inference.engine.decode import (
    DecodeStep,
    LayerPages,
    run_compiled_layer,
    run_eager_layer,
)
from lit_sft.inference.engine.kv_cache import CachedSequence, KVCache
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe
from lit_sft.models.nn.decoder import DecoderLayer
from lit_sft.models.nn.rotary import Rotary
from lit_sft.ops import cpu_matmul
from lit_sft.ops.kernels import TOLERANCE, crash_reason, relative_error

# On a CPU, compiling pays for itself after about this many calls of a layer. Compiling changes the
# rounding, so this is a count and not a time: every run of a job then compiles at the same step.
_EAGER_CALLS_ON_CPU = 30_000
_OPS_PER_LAYER = 4  # a layer's rounding errors add up to about this many times one op's
# The sequences' lengths in the check's steps. They cover both of `few_rows`' products.
_CHECKED_LENGTHS = ((37, 1, 16), (5, 50, 15, 31, 2, 20, 7, 9, 33, 4, 12))


def is_worth_compiling(lm: CausalLM, device: torch.device) -> bool:
    return lm.kernels.compiles_on(device) or lm.kernels.decoded_layers >= _EAGER_CALLS_ON_CPU


@torch.inference_mode(False)
@torch.no_grad()
def choose_decoding(lm: CausalLM, device: torch.device, is_alone: bool = True) -> None:
    """Set `lm.kernels.decoding` to the best version that matches the eager one."""
    versions = ["compiled", "graphed"] if device.type == "cuda" else ["compiled"]
    # Collectives, bitsandbytes' kernels, routing and recurrent states stay out of the compiler.
    has_other_work = lm.four_bit or moe.routers(lm) or lm.is_recurrent
    can_compile = is_alone and lm.has_own_layers and not has_other_work
    chosen = "eager"
    if can_compile and lm.kernels.choice != "plain":
        log.info("Compiling the decoding step.")
        for version in versions:
            if failure := _failure(version, lm, device):
                message = f"Using the {chosen} decoding, which is slower, because the {version} "
                log.warning(f"{message}version {failure}.", extra={"kernel_fallback": True})
                break
            chosen = version
    lm.kernels.decoding = chosen


def _failure(version: str, lm: CausalLM, device: torch.device) -> str | None:
    """What is wrong with a version, if anything."""
    try:
        with cpu_matmul.at_full_speed(device, lm.dtype, generates=True):
            errors = [_error(version, lm, device, lengths) for lengths in _CHECKED_LENGTHS]
    except Exception as error:  # a compiler or a driver can raise anything
        if is_out_of_memory(error):
            raise
        return crash_reason(error, version)
    worst = float(torch.tensor(errors).max())
    if not worst <= _OPS_PER_LAYER * TOLERANCE[lm.dtype]:  # NaN fails this too
        return f"differs from the eager one by {worst:.2g}"
    return None


def _error(version: str, lm: CausalLM, device: torch.device, lengths: Sequence[int]) -> float:
    """The largest relative error in a step on the model's weights and a cache of random keys."""
    cache, generator = KVCache(0, device), torch.Generator().manual_seed(0)
    step = DecodeStep(lm, cache, device, is_alone=True)
    adapters = lm.context.adapter_count + 1
    sequences = [CachedSequence(row % adapters, [0] * n) for row, n in enumerate(lengths)]
    cache.reserve({sequence: len(sequence.tokens) + 1 for sequence in sequences})
    tokens = list(range(len(sequences)))
    step.run("eager", sequences, tokens)  # creates each layer's keys and values

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    for layer in lm.layers.modules():
        if isinstance(layer, DecoderLayer):
            for pool in cache.layer(layer.self_attn):
                pool.copy_(noise(pool))
    if version == "graphed":  # the second step replays the graph that the first has captured
        step.run(version, sequences, tokens)
        replayed, wanted = (step.run(each, sequences[::-1], tokens) for each in (version, "padded"))
        return relative_error(replayed, wanted.float())

    errors: list[float] = []

    def compare(layer: DecoderLayer, hidden: Tensor, rotary: Rotary, pages: LayerPages) -> Tensor:
        """Each layer gets a small input of its own. A large one would hide the layer's errors in
        the residual connection, and the previous layer's output would add that layer's."""
        hidden = 0.02 * noise(hidden)
        pools = [pages.keys, pages.values]
        copies = [pool.clone() for pool in pools]
        eager = LayerPages(copies[0], copies[1], pages.table, pages.bias)
        wanted = run_eager_layer(layer, hidden, rotary, eager)
        output = run_compiled_layer(layer, hidden, rotary, pages)
        pairs = zip([output, *pools], [wanted, *copies], strict=True)
        errors.extend(relative_error(ours, theirs.float()) for ours, theirs in pairs)
        return output

    step.run(version, sequences, tokens, compare)
    return float(torch.tensor(errors).max())
