"""Mapping the tensors in a pretrained model's files to the weights of transformers' class.

transformers renames the tensors of many models as it loads them, and fuses some: a file may have a
matrix for each expert, where the class has one tensor for all. This module applies transformers'
own rules, but to one weight at a time, and in both directions.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from lit_sft.errors import UserError, first_line, first_of, raise_if_out_of_memory, require
from lit_sft.lazy import Tensors
from lit_sft.models.pretrained import multimodal
from lit_sft.models.pretrained.files import Weights

_PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Stored tensors that cannot affect a language model's logits, whichever class has saved them
_HARMLESS = (
    r"(^|\.)(mtp|vision|visual|audio|multi_modal|mm_projector)(_\w+)?\.",
    r"(^|\.)(inv_freq|position_ids|masked_bias)$",  # buffers that older releases saved
)


def _ignored_pattern(model: Any) -> re.Pattern[str]:
    """Matches the stored names that `model` has no weight for, and does not need."""
    patterns = [*_HARMLESS, *(model._keys_to_ignore_on_load_unexpected or ())]
    patterns += [rf"^{re.escape(name)}$" for name, _ in model.named_buffers()]
    config = model.config.get_text_config()
    # Some families store their multi-token prediction layers after the others.
    for extra in range(getattr(config, "num_nextn_predict_layers", None) or 0):
        patterns.append(rf"\.layers\.{config.num_hidden_layers + extra}\.")
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


class Rules:
    """transformers' rules for a model's stored names. Create this before the model gets LoRA."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.prefix = model.base_model_prefix
        is_multimodal = multimodal.is_multimodal(model.config)
        self.decoder = multimodal.decoder_name(model) if is_multimodal else None
        # `names` maps each name of a weight or buffer to its first name. A tied weight has two.
        first: dict[Tensor, str] = {}
        state = model.state_dict(keep_vars=True)
        self.names = {name: first.setdefault(tensor, name) for name, tensor in state.items()}
        self._floating = {name for name, tensor in state.items() if tensor.is_floating_point()}
        self._ignored = _ignored_pattern(model)
        _, self._head = multimodal.embedding_and_head(model)

    def check(self, name_or_path: str, layout: Tensors) -> None:
        """Refuse files that hold more, or something else, than config.json declares.

        Loading them would cast quantised codes to floats, or leave out biases and entire layers.
        """
        quantized, unexpected = [], []
        for stored, tensor in layout.items():
            name, _ = self.destination(stored)
            if name in self._floating and tensor.dtype not in _PLAIN_DTYPES:
                quantized.append(f"{stored} is {str(tensor.dtype).removeprefix('torch.')}")
            elif name is None and not self._may_be_left_out(stored):
                unexpected.append(stored)
        require(
            not quantized,
            f"{name_or_path} is stored quantised: {first_of(quantized)}. Use the original weights, "
            "with --config qlora if memory is short.",
        )
        unexpected.sort(key=dot_natural_key)
        require(
            not unexpected,
            f"The weights of {name_or_path} hold {first_of(unexpected)}, for which its config.json "
            "has no place. Leaving that out would change the model. Use the config.json that was "
            "saved with these weights, or the original model if this copy is quantised.",
        )

    def _may_be_left_out(self, stored: str) -> bool:
        name = self.renamed(stored)
        if any(map(self._ignored.search, (stored, name, f"{self.prefix}.{name}"))):
            return True
        if self.decoder is None:
            return False
        # Of a multimodal model, only the decoder and the head are loaded.
        inside = (f"{self.decoder}.", f"{self._head}.", "model.layers.")
        return not name.startswith(inside)

    def renamed(self, stored: str) -> str:
        """The current name of a tensor or module that an older transformers may have saved."""
        return rename_source_key(stored, self.renamings, [])[0]

    def destination(self, stored: str) -> tuple[str | None, str | None]:
        """The weight that a stored tensor goes to, if any, and its converter's pattern, if any."""
        for rules in ((self.renamings, self.converters), ([], [])):
            name, pattern = rename_source_key(stored, *rules, self.prefix, self.names)
            if self.decoder and name not in self.names:  # saved from the language model alone
                name = multimodal.multimodal_name(name, self.decoder)
            if name in self.names:
                return name, pattern
        return None, None

    def aliases(self, name: str) -> list[str]:
        """This name, and then the names of the weights that are tied to it."""
        tied = (other for other, first in self.names.items() if first == self.names[name])
        return list(dict.fromkeys([name, *tied]))

    def converter(self, pattern: str) -> WeightConverter:
        return next(each for each in reversed(self.converters) if pattern in each.source_patterns)


@dataclass
class _Group:
    """Stored tensors that are converted together, into one weight or more."""

    converter: WeightConverter
    first: str  # the name of the first weight
    patterns: dict[str, str] = field(default_factory=dict)  # by stored name, the pattern it matches
    weights: list[str] = field(default_factory=list)


class WeightMap:
    """Reads a model's files under the class's names, and converts weights back for writing."""

    def __init__(self, files: Weights, rules: Rules, build: Callable[[], Any]) -> None:
        """`build` creates the empty model, which some converters inspect."""
        self.files, self._rules, self._build = files, rules, cache(build)
        self._renamed: dict[str, str] = {}  # stored name to weight, if it needs no converter
        self._groups: dict[str, _Group] = {}  # by the first weight of each
        self.others: list[str] = []  # stored tensors that the language model does not use
        for stored in sorted(files.files, key=dot_natural_key):
            name, pattern = rules.destination(stored)
            if name is None:
                self.others.append(stored)
            elif pattern is None:
                self._renamed[stored] = name
            else:
                group = self._groups.setdefault(name, _Group(rules.converter(pattern), name))
                group.patterns[stored] = pattern
        self._sources = {name: stored for stored, name in self._renamed.items()}
        self._group_of: dict[str, _Group] = {}  # by the name of each converted weight
        for group in self._groups.values():
            group.weights = list(self._from_stored(group, files.layout))
            self._group_of |= dict.fromkeys(group.weights, group)

    def __contains__(self, name: str) -> bool:
        return name in self._sources or name in self._group_of

    def stored_name(self, name: str) -> str | None:
        """None if the weight is missing, or is made of several stored tensors."""
        return self._sources.get(name)

    def read(self, name: str) -> Tensor:
        if name in self._sources:
            return self.files.read(self._sources[name])
        group = self._group_of[name]
        return self._from_stored(group, self.files.read_together(group.patterns))[name]

    def as_stored(self, weights: Tensors) -> Iterator[tuple[str, Tensor]]:
        """The weights under the names and shapes that the files use. Leaves out `others`."""
        for stored, name in self._renamed.items():
            # The files may hold a tied weight twice.
            yield stored, weights[name if name in weights else self._rules.names[name]]
        for group in self._groups.values():
            yield from self._to_stored(group, weights)

    def _from_stored(self, group: _Group, stored: Tensors) -> dict[str, Tensor]:
        try:
            return self._convert(deepcopy(group.converter), group.first, group.patterns, stored)
        except (RuntimeError, ValueError) as error:
            raise_if_out_of_memory(error)
            raise UserError(
                f"The tensors for {group.first} in {self.files.folder} cannot be combined "
                f"({first_line(error)}). Download or copy the model again."
            ) from error

    def _to_stored(self, group: _Group, weights: Tensors) -> Iterator[tuple[str, Tensor]]:
        converter = group.converter.reverse_transform()
        matches = {name: converter.rename_source_key(name) for name in group.weights}
        first = matches[group.weights[0]][0]
        patterns = {name: pattern for name, (_, pattern) in matches.items()}
        results = self._convert(converter, first, patterns, weights)
        # Apart from a prefix, a result has the current name of its stored tensor.
        for stored in group.patterns:
            ending = self._rules.renamed(stored).removeprefix(f"{self._rules.prefix}.")
            yield stored, next(tensor for name, tensor in results.items() if name.endswith(ending))

    def _convert(
        self, converter: Any, first: str, patterns: Mapping[str, Any], tensors: Tensors
    ) -> dict[str, Tensor]:
        for name, pattern in patterns.items():
            converter.add_tensor(first, name, pattern, tensors[name])
        model = self._build()
        results = converter.convert(first, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}
