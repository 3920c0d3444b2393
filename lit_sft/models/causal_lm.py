"""A causal LM with LoRA, and its loss on a pack."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lit_sft.console import log
from lit_sft.data.packing import Pack
from lit_sft.models import anatomy, recompute
from lit_sft.models import layers as own_layers
from lit_sft.models import lora as adapters
from lit_sft.models import quantization as four_bits
from lit_sft.models.baichuan2.model import NormHead
from lit_sft.models.current import Current
from lit_sft.models.head import Head
from lit_sft.models.layouts import KVCache, Layout, Packed
from lit_sft.models.loading import Loader, build_empty, put, why_not_packed
from lit_sft.models.lora import Adapter, Lora
from lit_sft.models.shortcuts import WhereRead
from lit_sft.models.source import load_config, split_revision
from lit_sft.ops import cross_entropy
from lit_sft.ops.kernels import Gather, KernelChoice, Kernels, alone


class CausalLM(nn.Module):
    """Made with no weights, which checks the settings cheaply. A strategy then loads its share."""

    def __init__(
        self,
        name_or_path: str,
        lora: Lora,
        start: Adapter | None = None,
        dtype: torch.dtype = torch.float32,
        quantization: four_bits.Quantization | None = None,
        kernels: KernelChoice = "auto",
    ) -> None:
        super().__init__()
        self.config = load_config(name_or_path)
        self.dtype, self.start, self.quantization = dtype, start, quantization
        self.kernels, self.current = Kernels(kernels), Current()
        self.recompute: recompute.Recompute = "none"
        self.slow_reason = why_not_packed(self.config)
        self.skips_unread = not self.slow_reason
        self.model = build_empty(self.config, dtype, packed=not self.slow_reason)
        self.has_own_layers = not self.slow_reason and self.config.model_type in own_layers.FAMILY
        if self.has_own_layers:
            own_layers.install(self.decoder, self.kernels, self.current)
        self.loader = Loader(name_or_path, self.model, isinstance(self.head, NormHead))
        self.frozen_size = sum(parameter.numel() for parameter in self.model.parameters())
        self.adapter_config = adapters.inject(self.model, lora, start, self.kernels, self.current)
        self.adapter_config["base_model_name_or_path"], revision = split_revision(name_or_path)
        if revision:
            self.adapter_config["revision"] = revision
        if not self.slow_reason:
            self.model.set_output_embeddings(Head(self.head.weight, self.kernels))
        # Held apart from the module tree, which a strategy may cut up.
        self.adapter = {
            adapters.saved_name(name): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }
        self.adapter_shapes = {name: parameter.shape for name, parameter in self.adapter.items()}
        self.trained_size = sum(shape.numel() for shape in self.adapter_shapes.values())
        if start:
            start.check_fit(self.adapter_shapes)
        if quantization:
            four_bits.check(self.layers)

    @property
    def decoder(self) -> Any:
        return self.model.base_model

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    @property
    def layers(self) -> nn.ModuleList:
        stacks = (module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        return max(stacks, key=lambda stack: len(list(stack.modules())))

    def initial_adapter(self, seed: int) -> dict[str, Tensor]:
        if self.start:
            return self.start.tensors
        tensors = {}
        for name, shape in self.adapter_shapes.items():
            layer, is_dora, _ = name.removeprefix(adapters.PREFIX).partition(".lora_magnitude")
            if is_dora:
                inputs = 0 if self.adapter_config["fan_in_fan_out"] else 1
                weight = self.loader.read(f"{layer}.weight").to(self.dtype)
                weight = four_bits.rounded(weight) if self.quantization else weight
                tensors[name] = weight.float().norm(dim=inputs)
            else:
                tensors[name] = adapters.initial_value(name, shape, seed)
        return tensors

    def choose_kernels(self, device: torch.device, gather: Gather = alone) -> None:
        """Check the fast ops on this device, and take those that pass."""
        # Our own attention never takes cuDNN's kernel. This keeps it from that of transformers.
        torch.backends.cuda.enable_cudnn_sdp(False)
        ops, sizes = anatomy.ops_of(self.model), anatomy.sizes_of(self.model)
        self.kernels.choose(ops, sizes, device, self.dtype, gather)
        for op, fault in self.kernels.faults.items():
            log.warning(f"Using the plain {op}, which is slower, because {fault}.")
        log.info(f"Kernels: {self.kernels}")

    def load_adapter(self, device: torch.device, adapter: dict[str, Tensor]) -> None:
        """It is fp32 whatever the base is."""
        for name, parameter in self.adapter.items():
            if parameter.is_meta:
                put(parameter, adapter[name].to(device, copy=True))

    def load(self, device: torch.device, adapter: dict[str, Tensor]) -> None:
        """Load all that is still empty."""
        self.load_adapter(device, adapter)
        layers: Any = self.layers
        if self.quantization:
            four_bits.load(layers, self.loader, device)
        self.loader.finish(self, device)
        if self.skips_unread and self.has_own_layers:
            layers[-1].is_last = True
        elif self.skips_unread:
            layers[-1].mlp = WhereRead(layers[-1].mlp, self.current)
        recompute.apply(layers, self.recompute, self.current)

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        half = self.dtype != torch.float32
        return torch.autocast(device.type, self.dtype if half else None, half, cache_enabled=False)

    def decode(self, positions: Tensor, layout: Layout, **inputs: Tensor) -> Tensor:
        """The last hidden states, given `input_ids` or `inputs_embeds`."""
        # transformers leaves a four-dimensional mask alone, and would build one for a missing one.
        no_mask = positions.new_empty(0, 0, 0, 0)
        with self.autocast(positions.device):
            output = self.decoder(
                **inputs,
                position_ids=positions,
                attention_mask=no_mask,
                use_cache=False,
                layout=layout,
            )
        return output.last_hidden_state

    def hidden(self, pack: Pack, **inputs: Tensor) -> Tensor:
        """The last hidden state of each of a pack's tokens."""
        return self._run(pack, None, None, inputs)

    def hidden_where_read(
        self, pack: Pack, cache: KVCache | None = None, **inputs: Tensor
    ) -> Tensor:
        """The last hidden states at `pack.read_at`."""
        hidden = self._run(pack, pack.read_at, cache, inputs)
        if self.skips_unread and self.has_own_layers:
            return hidden  # the last layer has computed no others
        return hidden.index_select(0, pack.read_at)

    def _run(
        self, pack: Pack, read_at: Tensor | None, cache: KVCache | None, inputs: dict[str, Tensor]
    ) -> Tensor:
        layout = Packed(pack, self.kernels.attention, cache)
        inputs = inputs or {"input_ids": pack.ids[None]}
        with self.current.using(pack.dropout_keys if self.training else None, read_at):
            return self.decode(pack.positions[None], layout, **inputs).squeeze(0)

    def forward(self, pack: Pack, **inputs: Tensor) -> Tensor:
        """The cross-entropy of each answer token."""
        if self.slow_reason:
            return self._padded_losses(pack)
        hidden = self.hidden_where_read(pack, None, **inputs)
        return self.head(hidden.index_select(0, pack.answer_rows), pack.targets)

    def _padded_losses(self, pack: Pack) -> Tensor:
        """Right for any model: a row to a sample, and the model's own logits."""
        ids, real = pack.ids[pack.paths], (pack.paths >= 0).long()
        keys = pack.dropout_keys[pack.paths] if self.training else None
        with self.current.using(keys), self.autocast(ids.device):
            logits = self.model(ids, attention_mask=real, use_cache=False).logits
        return cross_entropy.losses(logits.flatten(0, 1)[pack.answer_cells], pack.targets)
