"""A causal language model's forward passes over a pack. `build.py` creates the model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_sft.data.batches.packing import Pack, long_ones, pack
from lit_sft.data.sample import Sample
from lit_sft.models.families import can_be_padded, family_of, short_length, why_unpacked
from lit_sft.models.nn import moe
from lit_sft.models.nn.answers import Answers
from lit_sft.models.nn.attention import AttentionBackend, PackedBackend, PromptCache
from lit_sft.models.nn.decoder import DecoderLayer, layers_of
from lit_sft.models.nn.four_bit import FourBit
from lit_sft.models.nn.head import Head
from lit_sft.models.nn.lora import AdapterCopies, LoraLinear
from lit_sft.models.nn.recurrent import GatedDeltaNet
from lit_sft.models.nn.split_tokens import ContextGroup, SplitBackend
from lit_sft.models.nn.token_context import TokenContext
from lit_sft.models.pretrained.loader import Loader
from lit_sft.models.trained import TuningConfig, finetuning_of
from lit_sft.ops.kernels import Kernels


@dataclass(frozen=True)
class ModelParts:
    """A model that is being built, its loader, and the objects that its layers share."""

    model: Any
    loader: Loader
    kernels: Kernels
    context: TokenContext
    dropped_encoders: list[str]  # the names of a multimodal model's vision and audio modules
    adapter_copies: AdapterCopies = field(default_factory=AdapterCopies)


class CausalLM(nn.Module):
    """One of transformers' models, with lit_sft's layers, head and kernels where they apply."""

    def __init__(
        self,
        parts: ModelParts,
        config: Any,
        tuning: TuningConfig,
        trainable: dict[str, nn.Parameter],
    ) -> None:
        super().__init__()
        self.model = model = parts.model
        self.loader, self.kernels, self.context = parts.loader, parts.kernels, parts.context
        # The layers are looked up by their path, because a pipeline replaces their list.
        layers = layers_of(model)
        self._layers_path = next(path for path, each in model.named_modules() if each is layers)
        self.adapter_copies = parts.adapter_copies
        # Describes the entire model. `model.config` may cover only its text part, or one stage.
        self.config = config
        self.tuning, self.finetuning = tuning, finetuning_of(tuning)
        self.four_bit: dict[str, FourBit] = {}  # by the weight's name; see quantization.py
        self.dtype = self.loader.dtype
        self.why_unpacked = why_unpacked(config)
        self.can_be_padded = can_be_padded(model)
        self.has_own_layers = isinstance(self.layers[0], DecoderLayer)
        self.is_recurrent = any(isinstance(module, GatedDeltaNet) for module in model.modules())
        self.short_length = None if self.why_unpacked else short_length(config)  # see nn/rotary.py
        family = family_of(config)
        self.can_tile_mlp = family is not None  # known MLPs treat each token separately
        self.mlp_name = family.mlp if family else "mlp"
        routers = moe.routers(model)
        self.trains_routers = any(p.requires_grad for each in routers for p in each.parameters())
        # The MoE blocks whose routers see every token. The last layer computes only the tokens that
        # the head reads, unless the routers train, and so need their load-balancing loss.
        routed = self.layers if self.trains_routers else self.layers[:-1]
        self.moe_blocks = [] if self.why_unpacked else moe.blocks(routed)
        # A strategy may change the next three attributes before the model is loaded.
        # `skips_unread` takes effect in `skip_unread_tokens`, in build.py.
        self.skips_unread = not (self.why_unpacked or self.trains_routers)
        self.calls_are_collective = False  # whether calling a module gathers its weights
        self.context_group: ContextGroup | None = None  # for packs whose tokens are split

        # By saved name. If a strategy shards a parameter, this holds the process's own shard.
        self.trainable = trainable
        # The parameters that the base model lacks: LoRA's matrices, and the rows of new tokens
        self.added = {name: p for name, p in trainable.items() if p not in self.loader.names}
        self.trains_base_weights = len(self.added) < len(trainable)
        # Collected here, because a strategy may later move, slice or drop parts of the model.
        self.lora_matrices = [
            holder["default"].weight
            for layer in model.modules()
            if isinstance(layer, LoraLinear)
            for holder in (layer.lora_A, layer.lora_B)
        ]
        self.trainable_shapes = {name: p.shape for name, p in trainable.items()}
        self.trainable_size = sum(p.numel() for p in trainable.values())
        self.frozen_size = sum(p.numel() for p in model.parameters() if not p.requires_grad)

    @property
    def decoder(self) -> Any:
        return self.model.base_model

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.get_submodule(self._layers_path)

    def pack(self, samples: Sequence[Sample]) -> Pack:
        """Pack the samples so that this model gives each one the result that it has alone."""
        lengths = (len(sample.inputs) for sample in samples)
        return pack(samples, is_long=long_ones(lengths, self.short_length))

    def forward(self, pack: Pack) -> Tensor:
        """The cross-entropy of each answer token."""
        return self.answers(pack).cross_entropy()

    def answers(self, pack: Pack, inputs_embeds: Tensor | None = None) -> Answers:
        """The model's output at the positions that predict an answer token."""
        if self.why_unpacked and not isinstance(self.head, Head):
            return Answers(pack, self._unknown_logits(pack, partial(_at_answers, pack)))
        hidden = self.head_inputs(pack, inputs_embeds)
        if self.context_group:
            return Answers(pack, hidden, self.head, self.context_group.all_gather)
        return Answers(pack, hidden, self.head)

    def head_inputs(self, pack: Pack, inputs_embeds: Tensor | None = None) -> Tensor:
        """The last hidden states at the positions that predict an answer token."""
        if not self.why_unpacked:
            hidden = self.hidden_where_read(pack, inputs_embeds=inputs_embeds)
            return hidden.index_select(0, pack.answer_rows)
        if isinstance(self.head, Head):
            return _at_answers(pack, self._run_padded(self.decoder, pack).last_hidden_state)
        kept = []

        def keep(hidden: Tensor) -> Tensor:
            kept.append(_at_answers(pack, hidden))
            return kept[0][:0]  # so that the head has nothing to compute

        self._unknown_logits(pack, keep)
        return kept[0]

    def logits_of(self, head_inputs: Tensor) -> Tensor:
        """The logits for some rows that `head_inputs` has returned."""
        if isinstance(self.head, Head):
            return self.head.transform(self.head(head_inputs))
        return self._unknown_logits(self.pack([]).to(head_inputs.device), lambda _: head_inputs)

    def hidden(self, pack: Pack, inputs_embeds: Tensor | None = None) -> Tensor:
        """The last hidden state of each of a pack's tokens."""
        return self._run(pack, None, None, inputs_embeds)

    def hidden_where_read(
        self, pack: Pack, cache: PromptCache | None = None, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        """The last hidden states at `pack.read_at`."""
        hidden = self._run(pack, pack.read_at, cache, inputs_embeds)
        if self.skips_unread and self.has_own_layers:
            return hidden  # the last layer has computed only these tokens
        return hidden.index_select(0, pack.read_at)

    def decode(self, positions: Tensor, backend: AttentionBackend, **inputs: Tensor) -> Tensor:
        """The last hidden states, given `input_ids` or `inputs_embeds`."""
        # Given no mask, transformers would build one. It passes a 4-dimensional mask on unread.
        no_mask = positions.new_empty(0, 0, 0, 0)
        with self.autocast(positions.device):
            output = self.decoder(
                **inputs,
                position_ids=positions,
                attention_mask=no_mask,
                use_cache=False,
                attention_backend=backend,
            )
        return output.last_hidden_state

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        half = self.dtype != torch.float32
        return torch.autocast(device.type, self.dtype if half else None, half, cache_enabled=False)

    def adapter_cast_once(self) -> AbstractContextManager[None]:
        """A context for all passes of one step. See `AdapterCopies`."""
        return self.adapter_copies.using(self.lora_matrices, self.dtype)

    def _run(
        self,
        pack: Pack,
        read_at: Tensor | None,
        cache: PromptCache | None,
        inputs_embeds: Tensor | None,
    ) -> Tensor:
        if pack.split:
            assert self.context_group is not None
            backend: PackedBackend = SplitBackend(pack, self.kernels.attention, self.context_group)
        else:
            backend = PackedBackend(pack, self.kernels.attention, cache)
        if inputs_embeds is None:
            inputs = {"input_ids": pack.ids[None]}
        else:  # from the previous pipeline stage
            inputs = {"inputs_embeds": inputs_embeds}
        may_be_long = self.short_length and pack.paths.size(1) > self.short_length
        assert pack.is_long is not None or not may_be_long, "Make the pack with `CausalLM.pack`."
        with (
            self.context.using(pack.dropout_keys if self.training else None, read_at),
            self.context.with_rotation(pack.is_long),
        ):
            return self.decode(pack.positions[None], backend, **inputs).squeeze(0)

    def _unknown_logits(self, pack: Pack, head_inputs: Callable[[Tensor], Tensor]) -> Tensor:
        """In an unknown family, only the model's own code knows what surrounds the head. So all of
        that code runs, and `head_inputs` chooses the rows that the head gets."""
        with self.head.register_forward_pre_hook(lambda _, given: head_inputs(given[0])[None]):
            return self._run_padded(self.model, pack).logits[0]

    def _run_padded(self, model: nn.Module, pack: Pack) -> Any:
        """Run the pack as a batch that is padded on the right, which works for any model.

        A training pack holds one sequence, and so has no padding, unless its record has several
        answers to compare.
        """
        ids = pack.ids[pack.paths]
        keys = pack.dropout_keys[pack.paths] if self.training else None
        with self.context.using(keys), self.autocast(ids.device):
            return model(ids, attention_mask=(pack.paths >= 0).long(), use_cache=False)


def _at_answers(pack: Pack, padded: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, pack.answer_cells)
