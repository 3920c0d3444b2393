"""Sharding with FSDP2: each rank keeps some rows of every weight, and gathers a layer at a time.

Lightning's own strategy uses FSDP1, in which a layer cannot mix trainable parameters in fp32 with
frozen ones in bf16.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.head import Head


class Sharding:
    """Loads and shards a model, or the part of it that the other axes have left to this rank.

    In `lm.trainable`, each sharded weight becomes a plain tensor that shares its shard's memory.
    So the optimizer and the checkpoints never see a DTensor.

    Attributes:
        rows: For each of those plain tensors, the rows of the weight that it holds.
    """

    def __init__(self, lm: CausalLM, mesh: DeviceMesh, device: torch.device) -> None:
        self.rows: dict[nn.Parameter, slice] = {}
        # FSDP's DTensors, by their plain tensor. A tied weight has two.
        self._sharded: dict[nn.Parameter, list[Any]] = {}
        self._mesh = mesh
        self._units: list[Any] = _units(lm)
        unsharded = set(lm.parameters()) - {p for unit in self._units for p in unit.parameters()}
        shard = partial(
            fully_shard,
            mesh=mesh,
            ignored_params=unsharded | set(lm.added.values()),
            mp_policy=MixedPrecisionPolicy(lm.dtype, torch.float32, cast_forward_inputs=False),
        )
        # Keyed by id, because a reference would keep the unsharded weight in memory.
        names = {id(p): name for name, p in lm.trainable.items() if name not in lm.added}
        for unit in self._units:
            lm.loader.fill(unit, device)
            trained = {path: names[id(p)] for path, p in unit.named_parameters() if id(p) in names}
            shard(unit, reshard_after_forward=True)
            for path, name in trained.items():
                self._register(lm, name, unit.get_parameter(path))
        if isinstance(lm.head, Head) or lm.has_own_layers:  # so the family is a known one
            _gather_less_in_backward(lm.model.get_input_embeddings(), lm.head)
        # With a common root, each layer's backward pass prefetches the next layer's weights.
        shard(lm.decoder)

    def _register(self, lm: CausalLM, name: str, sharded: Any) -> None:
        """FSDP units cannot share a weight, so a tied weight is sharded twice and kept in sync."""
        if lm.trainable[name] not in self.rows:
            local = lm.trainable[name] = nn.Parameter(sharded.detach().to_local())
            count = math.ceil(len(sharded) / self._mesh.size())  # as torch.chunk splits them
            first = self._mesh.get_local_rank() * count
            self.rows[local] = slice(first, first + count)
        self._sharded.setdefault(lm.trainable[name], []).append(sharded)

    def take_gradients(self, factor: float) -> None:
        """Move the gradients, which the backward passes have averaged, to the plain tensors."""
        for local, copies in self._sharded.items():
            for sharded in copies:
                if sharded.grad is not None:
                    gradient, sharded.grad = sharded.grad.to_local().mul_(factor), None
                    local.grad = gradient if local.grad is None else local.grad.add_(gradient)

    @torch.no_grad()
    def sync_tied_copies(self) -> None:
        for local, (_, *others) in self._sharded.items():
            for other in others:
                other.to_local().copy_(local)

    def keep_gathered(self, keep: bool) -> None:
        """While `keep` is true, a forward pass leaves each weight gathered."""
        for unit in self._units:
            unit.set_reshard_after_forward(not keep, recurse=False)
            if not keep:
                unit.reshard()

    def defer_reduction(self, defer: bool) -> None:
        """While `defer` is true, a backward pass leaves the weights and gradients unsharded."""
        for unit in self._units:
            unit.set_reshard_after_backward(not defer, recurse=False)
            unit.set_requires_gradient_sync(not defer, recurse=False)


def _units(lm: CausalLM) -> list[nn.Module]:
    """The modules that are each gathered at once. A stage may lack the embedding and the head."""
    embedding, head = lm.model.get_input_embeddings(), lm.head
    outer = [module for module in (embedding, head) if hasattr(module, "weight")]
    if outer[1:] and embedding.weight is head.weight and not head.weight.requires_grad:
        outer = []
    # Gemma 4 has a second token embedding, which can be as large as all its layers together.
    others = (
        m for m in lm.decoder.children() if isinstance(m, nn.Embedding) and m is not embedding
    )
    return [*lm.layers, *outer, *(m for m in others if len(m.weight) >= len(embedding.weight))]


def _gather_less_in_backward(embedding: Any, head: Any) -> None:
    """The backward pass needs neither the embedding's weight nor that of our frozen head."""
    if isinstance(embedding, FSDPModule):
        embedding.set_unshard_in_backward(False)
    if isinstance(head, FSDPModule) and isinstance(head, Head) and not head.weight.requires_grad:
        head.set_unshard_in_backward(False)
        head.register_forward_pre_hook(_gather_for_gradient_of_logits)


def _gather_for_gradient_of_logits(head: Any, arguments: tuple[Tensor, ...]) -> None:
    """A loss that uses the logits does need the head's weight in its backward pass."""
    hidden, *targets = arguments
    if hidden.requires_grad and not targets:
        FSDPModule.set_unshard_in_backward(head, True)
