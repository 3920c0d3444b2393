"""The decoding step: one new token for each running sequence.

Run eagerly, a step is over a thousand small ops, and Python sets its speed. So it has two faster
versions. In the `compiled` one, all layers run one compiled graph, which takes any number of rows.
The `graphed` one also pads each step to one of a few fixed shapes, and replays a CUDA graph of that
shape. `decode_check` chooses among them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.utils._pytree import tree_leaves

from lit_sft.inference.engine.cuda_graphs import CudaGraphs
from lit_sft.inference.engine.kv_cache import CachedSequence, KVCache
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.attention import AttentionBackend
from lit_sft.models.nn.decoder import DecoderLayer
from lit_sft.models.nn.recurrent import GatedDeltaNet
from lit_sft.models.nn.rotary import Rotary
from lit_sft.ops import few_rows
from lit_sft.ops.attention import AttentionSpec
from lit_sft.ops.paged_attention import PAGE, PageTable, paged_attention

_LEAST_SIZE = 2  # torch would compile again for a size of 1
_MOST_COMPILED_GRAPHS = 64  # for all models of a process, of which each needs up to about six


class _Inputs(NamedTuple):
    ids: Tensor  # [rows]
    adapters: Tensor  # [rows]
    is_long: Tensor  # [rows]
    table: PageTable
    biases: dict[AttentionSpec, Tensor]  # each is computed once for all layers


class LayerPages(AttentionBackend):
    """One layer's part of the cache. It has only tensors, so that all layers compile alike."""

    def __init__(self, keys: Tensor, values: Tensor, table: PageTable, bias: Tensor) -> None:
        self.keys, self.values, self.table, self.bias = keys, values, table, bias

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        pages, offsets = self.table.last_pages, self.table.positions % PAGE
        self.keys[pages, :, offsets] = key[:, 0].to(self.keys.dtype)
        self.values[pages, :, offsets] = value[:, 0].to(self.values.dtype)
        output = paged_attention(query[:, 0], self.keys, self.values, self.table, self.bias, spec)
        return output[:, None]


class _Pages(AttentionBackend):
    """The entire cache, for the layers of any family."""

    def __init__(
        self, cache: KVCache, inputs: _Inputs, sequences: Sequence[CachedSequence]
    ) -> None:
        self.cache, self.inputs, self.sequences = cache, inputs, sequences

    def of(self, layer: nn.Module, spec: AttentionSpec, *like: Tensor) -> LayerPages:
        table, biases = self.inputs.table, self.inputs.biases
        if spec not in biases:
            biases[spec] = table.bias(spec)
        return LayerPages(*self.cache.layer(layer, *like), table, biases[spec])

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        return self.of(layer, spec, key, value).attend(layer, query, key, value, spec)

    def recur(self, layer: GatedDeltaNet, inputs: Tensor, gates: Tensor) -> Tensor:
        output, states = layer.step(inputs, gates, [each.states[layer] for each in self.sequences])
        for sequence, state in zip(self.sequences, states, strict=True):
            sequence.states[layer] = state
        return output


LayerRunner = Callable[[DecoderLayer, Tensor, Rotary, LayerPages], Tensor]
_Override = tuple[nn.Module, str, Any]  # the name of a module's attribute, and its replacement


def run_eager_layer(
    layer: DecoderLayer, hidden: Tensor, rotary: Rotary, pages: LayerPages
) -> Tensor:
    return DecoderLayer.forward(layer, hidden, position_embeddings=rotary, attention_backend=pages)


@cache
def _compiled_layer() -> LayerRunner:
    # torch.compile checks the inputs' sizes before each call, so the generated code need not.
    return torch.compile(
        run_eager_layer, dynamic=False, fullgraph=True, options={"size_asserts": False}
    )


def run_compiled_layer(
    layer: DecoderLayer, hidden: Tensor, rotary: Rotary, pages: LayerPages
) -> Tensor:
    for tensor in (hidden, *rotary, pages.keys, pages.values):
        _mark_varying(tensor)
    return _compiled_layer()(layer, hidden, rotary, pages)


def _mark_varying(tensor: Tensor, dimensions: Sequence[int] = (0,)) -> None:
    """Only the numbers of rows, pages and visits vary. All widths are constants of the graph."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


class DecodeStep:
    """Decodes for the sequences of one cache. `is_alone` means that a pass has no collectives."""

    def __init__(self, lm: CausalLM, cache: KVCache, device: torch.device, is_alone: bool) -> None:
        self._lm, self._cache, self._device = lm, cache, device
        self._layers = [m for m in lm.layers.modules() if isinstance(m, DecoderLayer)]
        self._alike = [each for layer in self._layers for each in _like_any_layer(layer)]
        # A split model's layers keep the matrix multiplications that their strategy has set up.
        uses_few_rows = is_alone and lm.dtype == torch.float32
        self._products = _few_rows_products(lm) if uses_few_rows else []
        has_fast_head = uses_few_rows and few_rows.applies_to(lm.head.weight)
        self._head_product = [(lm.head, "linear", few_rows.linear)] if has_fast_head else []
        self._graphs, self._graphs_resizes = CudaGraphs(), 0

    def __call__(self, sequences: Sequence[CachedSequence], tokens: Sequence[int]) -> Tensor:
        """Add a token to each sequence, and return the last hidden state of each."""
        kernels = self._lm.kernels
        kernels.decoded_layers += len(self._layers)
        self._cache.reserve({sequence: len(sequence.tokens) + 1 for sequence in sequences})
        hidden = self.run(kernels.decoding or "eager", sequences, tokens)
        for sequence, token in zip(sequences, tokens, strict=True):
            self._cache.extend(sequence, [token])
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with _overriding(self._head_product):
            return self._lm.head(hidden)

    def run(
        self,
        version: str,
        sequences: Sequence[CachedSequence],
        tokens: Sequence[int],
        run_layer: LayerRunner = run_compiled_layer,
    ) -> Tensor:
        """One pass in the given version. The sequences must have room for their new tokens."""
        inputs = self._inputs(sequences, tokens, _PADDING[version])
        if version == "eager":
            return self._forward(inputs, sequences)
        # These are computed here because a CUDA graph could not copy ALiBi's slopes from the host.
        specs = dict.fromkeys(layer.self_attn.spec for layer in self._layers)
        inputs.biases.update({spec: inputs.table.bias(spec) for spec in specs})
        forward = partial(self._forward_compiled, run_layer)
        if version != "graphed":
            return forward(inputs)[: len(sequences)]
        if self._graphs_resizes != self._cache.resizes:  # a graph holds the tensors' addresses
            self._graphs, self._graphs_resizes = CudaGraphs(), self._cache.resizes
        return self._graphs.run(forward, inputs)[: len(sequences)]

    def _inputs(
        self,
        sequences: Sequence[CachedSequence],
        tokens: Sequence[int],
        padded: Callable[[int], int],
    ) -> _Inputs:
        positions = [len(sequence.tokens) for sequence in sequences]
        table = PageTable.of([each.page_indices for each in sequences], positions, padded)

        def column(values: Sequence[int]) -> Tensor:
            padding = [values[0]] * (len(table.positions) - len(values))
            return torch.tensor([*values, *padding]).to(self._device, non_blocking=True)

        adapters = column([sequence.adapter for sequence in sequences])
        is_long = column([sequence.is_long for sequence in sequences])
        return _Inputs(column(tokens), adapters, is_long, table.to(self._device), {})

    def _forward(self, inputs: _Inputs, sequences: Sequence[CachedSequence] = ()) -> Tensor:
        """Only recurrent layers need the `sequences`, and those layers are never compiled."""
        positions, backend = inputs.table.positions[:, None], _Pages(self._cache, inputs, sequences)
        with (
            self._lm.context.with_adapters(inputs.adapters),
            self._lm.context.with_rotation(inputs.is_long[:, None]),
            _overriding(self._products),
        ):
            return self._lm.decode(positions, backend, input_ids=inputs.ids[:, None])[:, 0]

    def _forward_compiled(self, run_layer: LayerRunner, inputs: _Inputs) -> Tensor:
        for tensor in tree_leaves(inputs):
            _mark_varying(tensor)
        _mark_varying(inputs.table.row_visits, (0, 1))
        layers = [(m, "forward", partial(_call_through, run_layer, m)) for m in self._layers]
        with (
            self._lm.kernels.plain(),  # the compiler fuses these itself
            torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_GRAPHS),
            _overriding(layers + self._alike),
        ):
            return self._forward(inputs)


def _call_through(
    run_layer: LayerRunner, layer: DecoderLayer, hidden: Tensor, **arguments: Any
) -> Tensor:
    """transformers' model still embeds the tokens and calls the layers, as its family does."""
    pages = arguments["attention_backend"].of(layer.self_attn, layer.self_attn.spec)
    return run_layer(layer, hidden, arguments["position_embeddings"], pages)


@contextmanager
def _overriding(overrides: Sequence[_Override]) -> Iterator[None]:
    """The same modules also prefill and may train, so they are changed only for one pass."""
    before = [vars(module).get(name) for module, name, _ in overrides]
    for module, name, value in overrides:
        vars(module)[name] = value
    try:
        yield
    finally:
        for (module, name, _), value in zip(overrides, before, strict=True):
            if value is None:
                del vars(module)[name]
            else:
                vars(module)[name] = value


def _like_any_layer(layer: DecoderLayer) -> list[_Override]:
    """Overrides that hide what only training and prefills use, so that layers share one graph."""
    mlp = next(m for m in layer.mlp.modules() if not isinstance(m, CheckpointWrapper))
    untiled = MethodType(type(mlp).forward, mlp)
    return [(layer, "is_last", False), (layer, "mlp", mlp), (mlp, "forward", untiled)]


def _few_rows_products(lm: CausalLM) -> list[_Override]:
    linears = (module for module in lm.layers.modules() if type(module) is nn.Linear)
    return [
        (linear, "forward", MethodType(few_rows.forward, linear))
        for linear in linears
        if few_rows.applies_to(linear.weight)
    ]


def _power_of_two(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _LEAST_SIZE)


_PADDING: dict[str, Callable[[int], int]] = {
    "eager": lambda size: size,
    "compiled": lambda size: max(size, _LEAST_SIZE),
    "padded": _power_of_two,  # what a graph captures; only the check runs it directly
    "graphed": _power_of_two,
}
