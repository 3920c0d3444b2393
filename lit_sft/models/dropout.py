"""Dropout whose masks follow from the tokens, not from the process that happens to hold them."""

import zlib

import numpy as np
import torch
from torch import Tensor, nn

from lit_sft.models.token_context import TokenContext
from lit_sft.ops.lora import Mask, dropout


class KeyedDropout(nn.Module):
    def __init__(self, rate: float, features: int, name: str, context: TokenContext) -> None:
        super().__init__()
        self.rate, self.context = rate, context
        random = np.random.RandomState(zlib.crc32(name.encode()))
        # Odd, so that each product is as uniform as the token's key.
        keys = random.randint(-(2**31), 2**31, features, dtype=np.int32) | 1
        self.feature_keys: Tensor = nn.Buffer(torch.from_numpy(keys), persistent=False)

    def mask(self, x: Tensor) -> Mask | None:
        keys, tokens = self.context.dropout_keys, x.shape[:-1].numel()
        if keys is None:
            return None
        if keys.numel() != tokens:  # an expert gets some of the tokens, and we cannot tell which
            keys = torch.randint(-(2**31), 2**31, (tokens,), dtype=torch.int32, device=x.device)
        return Mask(keys.flatten(), self.feature_keys, self.rate)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.mask(x))
