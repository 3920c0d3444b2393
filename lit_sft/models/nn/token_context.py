"""Per-token values of the current pass, for layers that transformers passes no arguments to."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor


class TokenContext:
    dropout_keys: Tensor | None = None  # one for each token; None turns dropout off
    read_at: Tensor | None = None  # the tokens whose last hidden state will be read; None is all
    # The number of each row's adapter, or one number for all rows. 0 is the base model.
    adapters: Tensor | None = None
    adapter_count = 0
    is_long: Tensor | None = None  # for each token, whether its sequence has the long rotation

    @contextmanager
    def using(self, dropout_keys: Tensor | None, read_at: Tensor | None = None) -> Iterator[None]:
        before = self.dropout_keys, self.read_at
        self.dropout_keys, self.read_at = dropout_keys, read_at
        try:
            yield
        finally:
            self.dropout_keys, self.read_at = before

    @contextmanager
    def with_adapters(self, adapters: Tensor | None) -> Iterator[None]:
        before, self.adapters = self.adapters, adapters
        try:
            yield
        finally:
            self.adapters = before

    @contextmanager
    def with_rotation(self, is_long: Tensor | None) -> Iterator[None]:
        before, self.is_long = self.is_long, is_long
        try:
            yield
        finally:
            self.is_long = before

    def only(self, tokens: Tensor | None) -> AbstractContextManager[None]:
        """A context for layers that get only these tokens. None means all tokens."""
        keys = self.dropout_keys
        return self.using(keys if keys is None or tokens is None else keys[tokens])
