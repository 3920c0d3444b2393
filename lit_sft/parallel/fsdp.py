"""FSDP: each process keeps a slice of every frozen weight, and gathers one layer at a time."""

from datetime import timedelta
from typing import Any

from lightning.pytorch.strategies import FSDPStrategy, Strategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.host_memory import free_gathered_layers
from lit_sft.parallel.strategy import SFTStrategy


class FSDP(SFTStrategy, FSDPStrategy):
    """Fully sharded data parallelism.

    It is torch's FSDP2. In the FSDP1 of Lightning's own strategy, fp32 trainable parameters
    cannot share a layer with frozen ones in bf16.

    Args:
        timeout: Seconds to wait for another process before giving up.
    """

    label = "FSDP"
    in_lockstep = True
    # FSDPStrategy's setter accepts only FSDPPrecision, so the plain Strategy's is used.
    precision_plugin: Any = Strategy.precision_plugin

    def __init__(self, timeout: int = 1800) -> None:
        super().__init__(timeout=timedelta(seconds=timeout))

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.world_size, stage=3)

    def parallelize(self, lm: CausalLM, values: dict[str, Tensor]) -> None:
        free_gathered_layers(self.device)
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        embedding = lm.model.get_input_embeddings()
        tied = embedding.weight is lm.head.weight
        ends = [] if tied else [embedding, lm.head]
        units = [*lm.layers, *ends]
        whole = set(lm.parameters()) - {p for unit in units for p in unit.parameters()}
        whole |= set(lm.trainable.values())
        for unit in units:
            lm.loader.fill(unit, self.device)
            fully_shard(unit, mesh=mesh, ignored_params=whole, reshard_after_forward=True)
        if ends and not lm.why_padded:
            # The backward passes of the embedding and of the chunked loss read no weights.
            embedding.set_unshard_in_backward(False)
            lm.head.set_unshard_in_backward(False)
            lm.head.register_forward_pre_hook(_gather_for_gradient_of_logits)
        # A common root lets a layer's backward pass fetch the next one's weights.
        fully_shard(lm.decoder, mesh=mesh, ignored_params=whole)


def _gather_for_gradient_of_logits(head: Any, arguments: tuple[Tensor, ...]) -> None:
    """A loss that asks for the logits themselves does need the head in its backward pass."""
    hidden, *targets = arguments
    if hidden.requires_grad and not targets:
        FSDPModule.set_unshard_in_backward(head, True)
