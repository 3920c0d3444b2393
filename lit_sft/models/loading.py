"""Building a model with no weights, and filling in the parts that a process holds."""

import copy
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from lit_sft.console import log
from lit_sft.errors import require
from lit_sft.lazy import Tensors
from lit_sft.models import layouts
from lit_sft.models.baichuan2.model import NormHead
from lit_sft.models.vocabulary import Vocabulary
from lit_sft.models.weights import Weights

Cut = Callable[[Tensor], Tensor]

# In these families only attention mixes tokens, and the head is a plain matrix. The tests
# compare each with transformers' own forward pass.
PACKED_TYPES = (
    *("baichuan", "gemma", "gpt2", "gpt_neox", "llama", "mistral"),
    *("olmo2", "phi3", "qwen2", "qwen3", "smollm3"),
)


def uncut(tensor: Tensor) -> Tensor:
    return tensor


def why_not_packed(config: Any) -> str | None:
    if config.model_type not in PACKED_TYPES:
        return f"{config.model_type} is not known to give the same result when packed"
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope_type in ("dynamic", "longrope"):
        return "its rotary scaling depends on the length"
    return None


def build_empty(config: Any, dtype: torch.dtype, packed: bool) -> Any:
    """The model with its parameters on the meta device. Buffers are real, and stay in fp32."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key, value in list(vars(part).items()):
            # The model's own dropout would differ from one layout to the next.
            if isinstance(value, float) and re.search("drop|jitter", key):
                setattr(part, key, 0.0)
        # Baichuan's own code saves this, and transformers would act on it. `recompute` decides.
        vars(part).pop("gradient_checkpointing", None)
        if getattr(part, "output_router_logits", False):  # they are for a loss that we lack
            part.output_router_logits = False
    softcapped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    implementation = layouts.IMPLEMENTATION if packed else "eager" if softcapped else None
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=implementation, trust_remote_code=False
        )
    model.tie_weights()
    return model.requires_grad_(False)


class Loader:
    """Knows which tensor belongs in each of the model's own weights, wherever that is moved."""

    def __init__(self, name_or_path: str, model: Any, vocabulary: Vocabulary) -> None:
        self.name_or_path, self._prefix = name_or_path, model.base_model_prefix
        self.dtype: torch.dtype = model.dtype
        self.keeps_fp32 = False  # whether what is read becomes master weights
        self.vocabulary = vocabulary
        # The weights that are still to be loaded
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.shapes = {name: p.shape for p, name in self.names.items()}
        stored = model.state_dict()
        self.buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._by_token = {self.names[p] for p in (*embedding.parameters(), *head.parameters())}
        self._normalized = self.names[head.weight] if isinstance(head, NormHead) else None
        self.untied: dict[str, str] = {}  # for each such weight, the one that it was tied to
        self._trained: Tensors = {}
        self._trained_prefix = ""

    def untie(self, module: Any, name: str) -> None:
        """Give a module a weight of its own, which starts as the one that it shared."""
        self.untied[name] = self.names[module.weight]
        weight = nn.Parameter(torch.empty_like(module.weight), requires_grad=False)
        module.weight = weight
        self.names[weight], self.shapes[name] = name, weight.shape

    def prefer(self, trained: Tensors, prefix: str = "") -> None:
        """Load these in place of the base's. They have the base's names, after `prefix`."""
        self._trained, self._trained_prefix = trained, prefix

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.name_or_path)

    def stored_name(self, name: str) -> str | None:
        candidates = (name, name.removeprefix(f"{self._prefix}."))
        return next(
            (candidate for candidate in candidates if candidate in self.weights.files), None
        )

    @cached_property
    def _converted(self) -> dict[str, Tensor]:
        log.info("transformers must convert this checkpoint, so each process reads all of it.")
        model, report = AutoModelForCausalLM.from_pretrained(
            self.weights.folder,
            dtype=torch.float32 if self.keeps_fp32 else self.dtype,
            trust_remote_code=False,
            output_loading_info=True,
        )
        require(
            not report["missing_keys"],
            f"The weights of {self.name_or_path} lack {sorted(report['missing_keys'])[:3]}. "
            "Check that they and config.json are of one model.",
        )
        return model.state_dict()

    def read(self, name: str) -> Tensor:
        """The base model's tensor, with rows for the new tokens."""
        name = self.untied.get(name, name)
        stored = self.stored_name(name)
        tensor = self.weights.read(stored) if stored else self._converted[name]
        if name in self._by_token:
            tensor = self.vocabulary.grown(tensor)
        require(
            tensor.shape == self.shapes.get(name, tensor.shape),
            f"{name} of {self.name_or_path} is {list(tensor.shape)}, but its config.json asks for "
            f"{list(self.shapes.get(name, ()))}. Check that the two are of one model.",
        )
        return tensor

    def read_tuned(self, name: str) -> Tensor:
        """The trained tensor if there is one, or else the base model's."""
        trained_name = self._trained_prefix + name
        return self._trained[trained_name] if trained_name in self._trained else self.read(name)

    def value(self, parameter: Tensor, device: torch.device, cut: Cut = uncut) -> Tensor:
        """What belongs in `parameter`, or the part of that which `cut` takes."""
        name = self.names.pop(parameter)
        stored = self.read_tuned(name)
        if name != self._normalized or parameter.requires_grad:
            return cut(stored).to(device, parameter.dtype, copy=True).contiguous()
        value = torch.empty(cut(stored).shape, dtype=parameter.dtype, device=device)
        for rows, stored_rows in zip(value.split(1024), stored.split(1024), strict=True):
            rows.copy_(cut(nn.functional.normalize(stored_rows.float())))
        return value

    def fill(self, module: nn.Module, device: torch.device, cut: Cut = uncut) -> None:
        """Load the weights of `module` that are still empty."""
        for parameter in module.parameters():
            if parameter in self.names:
                put(parameter, self.value(parameter, device, cut))

    def finish(self, model: nn.Module, device: torch.device) -> None:
        """Load whatever a strategy has not loaded in its own way."""
        self.fill(model, device)
        for name, buffer in self.buffers.items():
            buffer.copy_(self.read(name))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.names.clear()
        self.release()

    def release(self) -> None:
        """Free the whole model, if transformers had to convert it for `read`."""
        vars(self).pop("_converted", None)


def put(parameter: Tensor, value: Tensor) -> None:
    """Give a meta parameter its value in place, so that ties and references hold."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
