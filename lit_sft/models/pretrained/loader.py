"""Building a model with no weights, and loading the parts that a process holds."""

import copy
import re
from functools import cached_property, partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from lit_sft.errors import require
from lit_sft.lazy import Tensors, in_fp32
from lit_sft.models.baichuan2.model import NormHead
from lit_sft.models.nn import attention
from lit_sft.models.nn.four_bit import FourBit
from lit_sft.models.nn.token_rows import Cut, uncut
from lit_sft.models.pretrained import multimodal
from lit_sft.models.pretrained.key_mapping import Rules, WeightMap
from lit_sft.models.pretrained.quantized import QuantizedWeights, open_weights
from lit_sft.models.pretrained.schemes import BitsAndBytes, scheme_of
from lit_sft.models.pretrained.vocabulary import Vocabulary


def build_empty(config: Any, dtype: torch.dtype, packed: bool) -> Any:
    """transformers' model with its parameters on the meta device. Buffers are real, in fp32."""
    config = copy.deepcopy(config)
    # Phi-MoE's jitter must stay, because it also decides how much each expert counts.
    noise = "drop" if config.model_type == "phimoe" else "drop|jitter"
    for part in (config, config.get_text_config()):
        for key, value in list(vars(part).items()):
            # The model's own dropout masks would depend on the packing and on the strategy.
            if isinstance(value, float) and re.search(noise, key):
                setattr(part, key, 0.0)
        # Baichuan's code saves this key, and transformers would obey it over `model.recompute`.
        vars(part).pop("gradient_checkpointing", None)
        if getattr(part, "output_router_logits", False):  # only a balancing loss needs them
            part.output_router_logits = False
    implementation = None
    if packed:
        implementation = attention.IMPLEMENTATION
    elif getattr(config.get_text_config(), "attn_logit_softcapping", None):
        implementation = "eager"  # transformers' SDPA path ignores the soft cap
    auto = AutoModelForImageTextToText if multimodal.is_multimodal(config) else AutoModelForCausalLM
    with init_empty_weights(include_buffers=False):
        model = auto.from_config(
            config, dtype=dtype, attn_implementation=implementation, trust_remote_code=False
        )
    model.tie_weights()
    return model.requires_grad_(False)


class Loader:
    """Knows which stored tensor belongs in each base weight, even after a strategy has moved it."""

    def __init__(self, name_or_path: str, model: Any, vocabulary: Vocabulary) -> None:
        self.name_or_path = name_or_path
        self.dtype: torch.dtype = model.dtype
        self.vocabulary = vocabulary
        self._config, self._scheme = model.config, scheme_of(model.config, name_or_path)
        self._packed: dict[str, FourBit] = {}  # the weights whose parameter holds four-bit bytes
        self._cuts: dict[str, Cut] = {}  # the weights whose parameter holds only a slice
        # The weights that are still to be loaded
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.shapes = {name: p.shape for p, name in self.names.items()}
        stored = model.state_dict()
        self.buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._per_token = {self.names[p] for p in (*embedding.parameters(), *head.parameters())}
        self._normalized = self.names[head.weight] if isinstance(head, NormHead) else None
        self._rules = Rules(model)
        self._embedding, self._head = multimodal.embedding_and_head(model)
        self._build = partial(build_empty, model.config, self.dtype, packed=False)
        self.untied = False  # whether the head has its own weight, although the config ties it
        self._trained: Tensors = {}
        self._trained_prefix = ""

    @property
    def token_modules(self) -> tuple[str, ...]:
        """The names of the embedding and the head. Only the embedding's, if the two are tied."""
        is_tied = f"{self._head}.weight" not in self.shapes
        return (self._embedding,) if is_tied else (self._embedding, self._head)

    def untie_head(self, model: Any) -> None:
        """Give the head a weight of its own. Unless the files hold one, it starts as a copy."""
        head, name = model.get_output_embeddings(), f"{self._head}.weight"
        head.weight = nn.Parameter(torch.empty_like(head.weight), requires_grad=False)
        self.names[head.weight], self.shapes[name] = name, head.weight.shape
        self._per_token.add(name)
        self.untied = True
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False

    def has_own_head(self) -> bool:
        """Whether the config ties the head to the embedding, but the files hold a different head.
        In that case transformers uses the head in the files."""
        head = f"{self._head}.weight"
        embedding = self._rules.names[head]
        if head == embedding or head not in self.stored or embedding not in self.stored:
            return False
        return not torch.equal(self.stored.read(head), self.stored.read(embedding))

    def layout(self) -> dict[str, Tensor]:
        """The weights in fp32, and the buffers that are stored, as tensors without values."""
        return in_fp32(self.shapes) | {name: b.to("meta") for name, b in self.buffers.items()}

    def prefer(self, trained: Tensors, prefix: str = "") -> None:
        """Load these tensors in place of the base model's. Their names start with `prefix`."""
        self._trained, self._trained_prefix = trained, prefix

    @cached_property
    def stored(self) -> WeightMap:
        """The base model's files. A hub model is downloaded here."""
        dequantized = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32
        files = open_weights(self.name_or_path, self._config, dequantized)
        self._rules.check(self.name_or_path, files.layout)
        return WeightMap(files, self._rules, self._build)

    def check_files(self) -> None:
        """Refuse unsuitable files early, without waiting until the first tensor is read."""
        _ = self.stored

    def read(self, name: str) -> Tensor:
        """The base model's tensor, with rows for the new tokens."""
        # The files may hold a tied weight under any of its names.
        found = [each for each in self._rules.aliases(name) if each in self.stored]
        require(
            found,
            f"The weights of {self.name_or_path} lack {name}. Check that they and config.json "
            "belong to the same model.",
        )
        tensor = self.stored.read(found[0])
        if name in self._per_token:
            tensor = self.vocabulary.grown(tensor)
        require(
            tensor.shape == self.shapes.get(name, tensor.shape),
            f"{name} of {self.name_or_path} is {list(tensor.shape)}, but its config.json asks for "
            f"{list(self.shapes.get(name, ()))}. Check that both belong to the same model.",
        )
        return tensor

    def read_tuned(self, name: str) -> Tensor:
        """The trained tensor if there is one, or else the base model's."""
        trained_name = self._trained_prefix + name
        return self._trained[trained_name] if trained_name in self._trained else self.read(name)

    def stored_four_bit(self, name: str, preview: bool = False) -> FourBit | None:
        """The weight's format, if it is stored in bitsandbytes' four bits and has not been tuned.

        With `preview`, the answer comes from the config, and the files stay closed.
        """
        if (
            not isinstance(self._scheme, BitsAndBytes)
            or self._trained_prefix + name in self._trained
        ):
            return None
        if preview:
            return self._scheme.format_by_config(name, self.shapes[name])
        format = self._quantized_files.four_bit(self.stored.stored_name(name) or "")
        return format if format and format.shape == self.shapes[name] else None

    @property
    def _quantized_files(self) -> QuantizedWeights:
        assert isinstance(self.stored.files, QuantizedWeights)
        return self.stored.files

    def expect_packed(self, weight: Tensor, packed: Tensor, format: FourBit) -> None:
        """Load `packed` with the weight's four-bit bytes, in place of `weight`."""
        name = self.names[packed] = self.names.pop(weight)
        self._packed[name] = format

    def expect_slice(self, weight: Tensor, cut: Cut) -> None:
        """Shrink an empty weight to the slice that `cut` takes, and later load only that slice."""
        self._cuts[self.names[weight]] = cut
        materialize(weight, weight.new_empty(cut(weight.detach()).shape))

    def read_packed(self, name: str, format: FourBit, device: torch.device) -> Tensor:
        """A weight's four-bit bytes. They are the same in any precision, so that an export in fp32
        gets the codes on which a run in bf16 has trained."""
        if self.stored_four_bit(name):
            return self._quantized_files.read_packed(self.stored.stored_name(name) or "").to(device)
        weight = self.read_tuned(name)
        if self._scheme:  # a run in bf16 never has the dequantised values in fp32
            weight = weight.bfloat16()
        return format.quantize(weight.to(device))

    def value(self, parameter: Tensor, device: torch.device) -> Tensor:
        """Read the value for `parameter`, and mark the parameter as loaded."""
        name = self.names.pop(parameter)
        if name in self._packed:
            return self.read_packed(name, self._packed[name], device)
        stored, cut = self.read_tuned(name), self._cuts.get(name, uncut)
        if name != self._normalized or parameter.requires_grad:
            return cut(stored).to(device, parameter.dtype, copy=True).contiguous()
        # Normalise a frozen NormHead once, in blocks, so that no full copy exists in fp32.
        value = torch.empty(cut(stored).shape, dtype=parameter.dtype, device=device)
        for rows, stored_rows in zip(value.split(1024), stored.split(1024), strict=True):
            rows.copy_(cut(nn.functional.normalize(stored_rows.float())))
        return value

    def fill(self, module: nn.Module, device: torch.device) -> None:
        """Load the weights of `module` that are still empty."""
        for parameter in module.parameters():
            if parameter in self.names:
                materialize(parameter, self.value(parameter, device))

    def finish(self, model: nn.Module, device: torch.device) -> None:
        """Load whatever a strategy has not loaded in its own way."""
        self.fill(model, device)
        for name, buffer in self.buffers.items():
            buffer.copy_(self.read(name))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.names.clear()


def materialize(parameter: Tensor, value: Tensor) -> None:
    """Give a meta parameter its value in place, so that tied weights and references stay valid."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
