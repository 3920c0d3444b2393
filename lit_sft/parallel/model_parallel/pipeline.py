"""Pipeline parallelism: each stage holds a run of layers.

To train, torch's 1F1B schedule moves the packs. To generate, all stages run the same code, and
the parts that a stage lacks are stand-ins that receive, send or wait for a result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from lit_sft.data.batches.packing import Pack
from lit_sft.models.causal_lm import CausalLM


class _StandIn(nn.Module):
    def __init__(self, lm: CausalLM, mesh: DeviceMesh) -> None:
        super().__init__()
        self.group = mesh.get_group()
        self.stage = mesh.get_local_rank()
        self.last = mesh.size() - 1
        self.dtype, self.config = lm.dtype, lm.config.get_text_config()


class _Embedding(_StandIn):
    def forward(self, ids: Tensor) -> Tensor:
        hidden = ids.new_empty(*ids.shape, self.config.hidden_size, dtype=self.dtype)
        dist.recv(hidden, group=self.group, group_src=self.stage - 1)
        return hidden


class _Norm(_StandIn):
    def forward(self, hidden: Tensor) -> Tensor:
        if not self.training:
            dist.send(
                hidden.to(self.dtype).contiguous(), group=self.group, group_dst=self.stage + 1
            )
        return hidden


class _Head(_StandIn):
    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return self.broadcast(hidden.new_empty(*hidden.shape[:-1], self.config.vocab_size))
        return self.broadcast(hidden.new_empty(len(targets), dtype=torch.float32))

    def broadcast(self, result: Tensor) -> Tensor:
        dist.broadcast(result, group=self.group, group_src=self.last)
        return result


def cut(lm: CausalLM, mesh: DeviceMesh) -> None:
    """Take away, before anything is loaded, what other stages hold."""
    decoder, stage, stages = lm.decoder, mesh.get_local_rank(), mesh.size()
    own = np.array_split(np.arange(len(decoder.layers)), stages)[stage]
    decoder.layers = nn.ModuleList(decoder.layers[int(index)] for index in own)
    for index, layer in enumerate(decoder.layers):  # transformers' cache counts from 0
        layer.self_attn.layer_idx = index
    decoder.config.num_hidden_layers = len(own)
    if kinds := getattr(decoder.config, "layer_types", None):
        decoder.config.layer_types = [kinds[index] for index in own]
    if stage > 0:
        decoder.embed_tokens = _Embedding(lm, mesh)
    if stage < stages - 1:
        decoder.norm = _Norm(lm, mesh)
        lm.model.set_output_embeddings(_Head(lm, mesh))
        lm.skips_unread = False


def share_results(lm: CausalLM, mesh: DeviceMesh) -> None:
    """In evaluation, the last stage's head sends its result to the stand-ins of the others."""
    if mesh.get_local_rank() < mesh.size() - 1:
        return
    sender = _Head(lm, mesh)

    def send(head: nn.Module, _: Any, result: Tensor) -> Tensor:
        return result if head.training else sender.broadcast(result)

    lm.head.register_forward_hook(send)


class _Layers(nn.Module):
    """One stage's part of the model. The schedule passes tensors only, so a pack is a number."""

    def __init__(
        self, lm: CausalLM, packs: list[Pack], loss_of: Callable[..., Tensor], mesh: DeviceMesh
    ) -> None:
        super().__init__()
        self.lm, self.packs, self.loss_of = lm, packs, loss_of
        self.is_first = mesh.get_local_rank() == 0
        self.is_last = mesh.get_local_rank() == mesh.size() - 1

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        pack = self.packs[int(number)]
        if self.is_last:
            return self.loss_of(pack, received)[None]
        hidden = self.lm.hidden(pack, None if self.is_first else received)
        return hidden[None].requires_grad_()  # even if this stage has nothing trainable


class _Stage(PipelineStage):
    """Gives each backward pass what `manual_backward` would: the loss scale and the hooks."""

    def __init__(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.strategy = strategy

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        precision, module = self.strategy.precision_plugin, self.strategy.lightning_module
        assert module is not None
        if not self.is_last:  # only the last stage knows the loss
            loss = torch.zeros((), device=self.device)
        scaled = precision.pre_backward(loss, module)
        super().backward_one_chunk(bwd_chunk_id, scaled if self.is_last else None, *args, **kwargs)
        precision.post_backward(scaled, module)


def run(
    strategy: Strategy,
    lm: CausalLM,
    packs: list[Pack],
    mesh: DeviceMesh,
    loss_of: Callable[..., Tensor],
    weight: float,
) -> Tensor:
    """Backpropagate `weight` times each pack's loss. Returns the losses' sum on every stage."""
    device = strategy.root_device
    layers = _Layers(lm, packs, loss_of, mesh)
    ids = torch.stack([pack.ids for pack in packs])
    shape = (1, ids.size(1), lm.decoder.config.hidden_size)
    hidden_example = torch.empty(shape, dtype=lm.dtype, device="meta", requires_grad=True)
    loss_example = torch.empty(1, device="meta", requires_grad=True)
    # A stage is built for one shape. Building one for each step costs less than padding all steps.
    stage = _Stage(
        strategy,
        layers,
        mesh.get_local_rank(),
        mesh.size(),
        device,
        input_args=ids[:1] if layers.is_first else hidden_example,
        output_args=loss_example if layers.is_last else hidden_example,
        group=mesh.get_group(),
    )
    total = torch.zeros((), device=device)

    def weighted(loss: Tensor, _target: Tensor) -> Tensor:
        total.add_(loss.detach()[0])
        return loss[0] * weight

    schedule = Schedule1F1B(stage, len(packs), weighted, scale_grads=False)
    inputs = (ids,) if layers.is_first else ()
    numbers = torch.arange(len(packs))
    schedule.step(*inputs, number=numbers, target=numbers, return_outputs=False)
    dist.all_reduce(total, group=mesh.get_group())
    return total
