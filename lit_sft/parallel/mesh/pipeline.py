"""Pipeline parallelism: each stage holds consecutive layers.

In training, torch's 1F1B schedule moves the packs between stages. In evaluation, all stages run the
same code, and the modules that a stage lacks are replaced by stubs that communicate instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from lit_sft.data.batches.packing import Pack
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel.base import Parallelism, WithPenalty


class _Stub(nn.Module):
    """Takes the place of a module that another stage holds."""

    def __init__(self, lm: CausalLM, mesh: DeviceMesh) -> None:
        super().__init__()
        self.group = mesh.get_group()
        self.stage = mesh.get_local_rank()
        self.last = mesh.size() - 1
        self.dtype, self.config = lm.dtype, lm.config.get_text_config()


class _ReceiveHidden(_Stub):
    def forward(self, ids: Tensor) -> Tensor:
        hidden = ids.new_empty(*ids.shape, self.config.hidden_size, dtype=self.dtype)
        dist.recv(hidden, group=self.group, group_src=self.stage - 1)
        return hidden


class _SendHidden(_Stub):
    def forward(self, hidden: Tensor) -> Tensor:
        if not self.training:
            dist.send(
                hidden.to(self.dtype).contiguous(), group=self.group, group_dst=self.stage + 1
            )
        return hidden


class _ReceiveResult(_Stub):
    def __init__(self, lm: CausalLM, mesh: DeviceMesh) -> None:
        super().__init__(lm, mesh)
        self.chunk_rows, self.transform = lm.head.chunk_rows, lm.head.transform  # for `Answers`

    def forward(self, hidden: Tensor, targets: Tensor | None = None, *_loss: Any) -> Tensor:
        if targets is None:
            return self.broadcast(hidden.new_empty(*hidden.shape[:-1], self.config.vocab_size))
        return self.broadcast(hidden.new_empty(len(targets), dtype=torch.float32))

    def broadcast(self, result: Tensor) -> Tensor:
        dist.broadcast(result, group=self.group, group_src=self.last)
        return result


def keep_own_stage(lm: CausalLM, mesh: DeviceMesh) -> None:
    """Remove the modules that other stages hold, before any weight is loaded."""
    decoder, stage, stages = lm.decoder, mesh.get_local_rank(), mesh.size()
    own = np.array_split(np.arange(len(decoder.layers)), stages)[stage]
    decoder.layers = nn.ModuleList(decoder.layers[int(index)] for index in own)
    for index, layer in enumerate(decoder.layers):  # transformers' KV cache expects indices from 0
        (layer.linear_attn if layer.is_recurrent else layer.self_attn).layer_idx = index
    decoder.config.num_hidden_layers = len(own)
    if kinds := getattr(decoder.config, "layer_types", None):
        decoder.config.layer_types = [kinds[index] for index in own]
    if stage > 0:
        decoder.embed_tokens = _ReceiveHidden(lm, mesh)
    if stage < stages - 1:
        decoder.norm = _SendHidden(lm, mesh)
        lm.model.set_output_embeddings(_ReceiveResult(lm, mesh))
        lm.skips_unread = False


def share_results(lm: CausalLM, mesh: DeviceMesh) -> None:
    """In evaluation, make the last stage's head broadcast its result to the other stages."""
    if mesh.get_local_rank() < mesh.size() - 1:
        return
    sender = _ReceiveResult(lm, mesh)

    def send(head: nn.Module, _: Any, result: Tensor) -> Tensor:
        return result if head.training else sender.broadcast(result)

    lm.head.register_forward_hook(send)


class _StageModule(nn.Module):
    """One stage of the model. The schedule passes only tensors, so packs go by their index.

    With the hidden states, a stage passes on the sum of the penalties so far. So the last stage has
    the entire loss, and the ordinary backward pass reaches each stage's penalty.
    """

    def __init__(
        self,
        lm: CausalLM,
        packs: list[Pack],
        pack_loss: Callable[..., Tensor],
        with_penalty: WithPenalty,
        mesh: DeviceMesh,
    ) -> None:
        super().__init__()
        self.lm, self.packs, self.pack_loss = lm, packs, pack_loss
        self.with_penalty = with_penalty
        self.is_first = mesh.get_local_rank() == 0
        self.is_last = mesh.get_local_rank() == mesh.size() - 1

    def forward(self, received: Tensor, earlier: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        pack, run = self.packs[int(index)], self.pack_loss if self.is_last else self.lm.hidden
        forward = partial(run, pack, None if self.is_first else received)
        output, penalty = self.with_penalty(pack, forward)
        # Both outputs need a gradient even if this stage has nothing trainable.
        return output[None].requires_grad_(), (earlier + penalty).requires_grad_()


class _Stage(PipelineStage):
    """Runs each backward pass as the other strategies do: with loss scaling and the hooks."""

    def __init__(self, parallelism: Parallelism, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parallelism = parallelism

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        strategy = self.parallelism.strategy
        precision, module = strategy.precision_plugin, strategy.lightning_module
        assert module is not None
        if not self.is_last:  # only the last stage knows the loss
            loss = torch.zeros((), device=self.device)
        scaled = precision.pre_backward(loss, module)
        with self.parallelism.accumulate(is_last=kwargs["last_backward"]):
            loss = scaled if self.is_last else None
            super().backward_one_chunk(bwd_chunk_id, loss, *args, **kwargs)
        precision.post_backward(scaled, module)


def run(
    parallelism: Parallelism,
    lm: CausalLM,
    packs: list[Pack],
    mesh: DeviceMesh,
    pack_loss: Callable[..., Tensor],
    with_penalty: WithPenalty,
    weight: float,
) -> Tensor:
    """Backpropagate `weight` times each pack's loss. Return the losses' sum on every stage."""
    device = parallelism.device
    layers = _StageModule(lm, packs, pack_loss, with_penalty, mesh)
    ids = torch.stack([pack.ids for pack in packs])
    no_penalties = torch.zeros(len(packs), device=device)
    shape = (1, ids.size(1), lm.decoder.config.hidden_size)
    hidden_example = torch.empty(shape, dtype=lm.dtype, device="meta", requires_grad=True)
    loss_example = torch.empty(1, device="meta", requires_grad=True)
    # A stage is built for one input shape. Rebuilding it for every step costs less than padding all
    # steps to the same length.
    stage = _Stage(
        parallelism,
        layers,
        mesh.get_local_rank(),
        mesh.size(),
        device,
        input_args=(ids[:1], no_penalties[:1])
        if layers.is_first
        else (hidden_example, loss_example),
        output_args=(loss_example if layers.is_last else hidden_example, loss_example),
        group=mesh.get_group(),
    )
    total = torch.zeros((), device=device)

    def weighted(outputs: tuple[Tensor, Tensor], _target: Tensor) -> Tensor:
        loss, penalty = outputs
        total.add_(loss.detach()[0])
        return (loss + penalty)[0] * weight

    schedule = Schedule1F1B(stage, len(packs), weighted, scale_grads=False)
    inputs = (ids, no_penalties) if layers.is_first else ()
    indices = torch.arange(len(packs))
    schedule.step(*inputs, index=indices, target=indices, return_outputs=False)
    dist.all_reduce(total, group=mesh.get_group())
    return total
