"""How much an engine works on at once, given the memory that the model leaves."""

from dataclasses import dataclass

_CACHE_SHARE = 0.7  # of the spare memory; the rest is for a pass and its logits
# Beyond these, more rows or a longer pass are hardly faster. The GPU's are estimates.
_ROWS_ON_CPU, _ROWS_ON_GPU = 32, 256
_PASS_ON_CPU, _PASS_ON_GPU = 2048, 8192
_CACHE_PER_PASS = 8  # where memory is short, a pass has an eighth of the cache's tokens


@dataclass(frozen=True)
class Capacity:
    """A request that is alone may exceed it."""

    rows: int  # requests that are generated together
    cache_tokens: int  # their number, times the longest that one of them can grow
    pass_tokens: int  # of the prompts in one pass

    @classmethod
    def within(
        cls, spare: float, token_bytes: float, on_gpu: bool, rows: int | None = None
    ) -> "Capacity":
        """`spare` is in bytes, and a token's keys and values take `token_bytes`."""
        cache_tokens = max(0, int(_CACHE_SHARE * spare / token_bytes))
        longest_pass = _PASS_ON_GPU if on_gpu else _PASS_ON_CPU
        return cls(
            rows or (_ROWS_ON_GPU if on_gpu else _ROWS_ON_CPU),
            cache_tokens,
            min(longest_pass, cache_tokens // _CACHE_PER_PASS),
        )
