"""Reading a model whose files are quantised, as if they were not. See `schemes`."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lit_sft.errors import UserError, first_line, raise_if_out_of_memory
from lit_sft.models.nn.four_bit import FourBit
from lit_sft.models.pretrained.files import Weights
from lit_sft.models.pretrained.schemes import BitsAndBytes, Parts, Scheme, scheme_of


class QuantizedWeights(Weights):
    """`layout` lists each quantised weight in bf16, and reading one dequantises it to `dtype`."""

    def __init__(self, name_or_path: str, scheme: Scheme, dtype: torch.dtype) -> None:
        self._stored, self._scheme, self._dtype = Weights(name_or_path), scheme, dtype
        self.folder, self.files = self._stored.folder, dict(self._stored.files)
        self._parts: dict[str, list[str]] = {}  # by weight, the suffixes of its stored tensors
        for stored in self._stored.files:
            name, suffix = scheme.split(stored) or ("", "")
            if name and name + scheme.codes in self._stored.files:
                self._parts.setdefault(name, [scheme.codes]).append(suffix)
        for name, suffixes in self._parts.items():
            for suffix in suffixes:
                del self.files[name + suffix]
            self.files[name] = self._stored.files[name + scheme.codes]

    @cached_property
    def layout(self) -> dict[str, Tensor]:
        def like(name: str) -> Tensor:
            if name not in self._parts:
                return self._stored.layout[name]
            try:
                shape = self._scheme.shape(self._read_parts(name))
            except (ValueError, KeyError, RuntimeError) as error:
                raise_if_out_of_memory(error)
                raise UserError(
                    f"{name} in {self.folder} is not quantised as config.json says: "
                    f"{first_line(error)}. Download or copy the model again, or use the original "
                    "weights."
                ) from error
            return torch.empty(shape, dtype=torch.bfloat16, device="meta")

        return {name: like(name) for name in self.files}

    def read_together(self, names: Collection[str]) -> dict[str, Tensor]:
        found = self._stored.read_together([name for name in names if name not in self._parts])
        for name in self._parts.keys() & set(names):
            found[name] = self._scheme.dequantize(self._read_parts(name), self._dtype)
        return found

    def four_bit(self, name: str) -> FourBit | None:
        """The weight's format, if that is one of bitsandbytes'."""
        if isinstance(self._scheme, BitsAndBytes) and name in self._parts:
            return self._scheme.format(self._read_parts(name))
        return None

    def read_packed(self, name: str) -> Tensor:
        """A weight that has a `four_bit` format, with the codes and scales that the files hold."""
        assert isinstance(self._scheme, BitsAndBytes)
        return self._scheme.packed(self._read_parts(name))

    def _read_parts(self, name: str) -> Parts:
        return {suffix: self._stored.read(name + suffix) for suffix in self._parts[name]}


def open_weights(source: str, config: Any, dtype: torch.dtype = torch.float32) -> Weights:
    scheme = scheme_of(config, source)
    return QuantizedWeights(source, scheme, dtype) if scheme else Weights(source)
