"""The longest common subsequence, for ROUGE-L."""

from collections import defaultdict
from collections.abc import Sequence


def lcs_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Hyyrö's bit-parallel form of the usual table, which takes a gigabyte for two long texts.

    An integer holds a whole row of that table: bit i is 0 where the row rises at `one[i]`.
    """
    places: defaultdict[str, int] = defaultdict(int)
    for place, token in enumerate(one):
        places[token] |= 1 << place
    ones = (1 << len(one)) - 1
    row = ones
    for token in other:
        matches = row & places[token]
        row = ((row + matches) | (row - matches)) & ones
    return len(one) - row.bit_count()
