"""Pipeline parallelism: each stage holds a run of layers.

To train, torch's 1F1B schedule moves the packs. To generate, all stages run the same code, and
the parts that a stage lacks are stand-ins that receive, send or wait for a result.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from lit_sft.data.packing import Pack
from lit_sft.models.causal_lm import CausalLM


class _StandIn(nn.Module):
    def __init__(self, lm: CausalLM, mesh: DeviceMesh) -> None:
        super().__init__()
        self.group, self.stage, self.last = mesh.get_group(), mesh.get_local_rank(), mesh.size() - 1
        self.dtype, self.config = lm.dtype, lm.config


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
            return self.share(hidden.new_empty(*hidden.shape[:-1], self.config.vocab_size))
        return self.share(hidden.new_empty(len(targets), dtype=torch.float32))

    def share(self, result: Tensor) -> Tensor:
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
    """Let the last stage's head answer the stand-ins of the others."""
    if mesh.get_local_rank() == mesh.size() - 1:
        share = _Head(lm, mesh).share
        lm.head.register_forward_hook(lambda head, _, x: x if head.training else share(x))


class _Stage(nn.Module):
    """The schedule hands over tensors alone, so a pack comes as its number."""

    def __init__(self, lm: CausalLM, packs: list[Pack], first: bool, last: bool) -> None:
        super().__init__()
        self.lm, self.packs, self.first, self.last = lm, packs, first, last

    def forward(self, x: Tensor, number: Tensor) -> Tensor:
        pack = self.packs[int(number)]
        inputs: Any = {"input_ids" if self.first else "inputs_embeds": x}
        if self.last:
            return self.lm(pack, **inputs).sum()[None]
        return self.lm.hidden(pack, **inputs)[None].requires_grad_()  # it may hold no LoRA layer


def run(lm: CausalLM, packs: list[Pack], mesh: DeviceMesh, scale: Tensor) -> Tensor:
    """Backpropagate `scale` times the packs' loss. The last stage returns that loss, unscaled."""
    index, device, size = mesh.get_local_rank(), scale.device, len(packs[0].ids)
    first, last = index == 0, index == mesh.size() - 1
    ids = torch.stack([pack.ids for pack in packs])
    hidden = torch.empty(1, size, lm.config.hidden_size, dtype=lm.dtype, device="meta")
    # A stage is built for one shape. Building one for each step costs less than padding all steps.
    stage = PipelineStage(
        _Stage(lm, packs, first, last),
        index,
        mesh.size(),
        device,
        input_args=ids[:1] if first else hidden.requires_grad_(),
        output_args=(torch.empty(1, device="meta") if last else hidden).requires_grad_(),
        group=mesh.get_group(),
    )
    total = torch.zeros((), device=device)

    def scaled(loss: Tensor, _: Tensor) -> Tensor:
        total.add_(loss.detach()[0])
        return loss[0] * scale

    numbers = torch.arange(len(packs))
    schedule = Schedule1F1B(stage, len(packs), scaled, scale_grads=False)
    schedule.step(*[ids] * first, number=numbers, target=numbers, return_outputs=False)
    return total
