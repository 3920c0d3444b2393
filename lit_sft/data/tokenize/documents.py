"""Encoding a document of raw text, of which every token is learned."""

import re
from collections.abc import Iterator

from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.tokens import Tokens
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.errors import require

# A tokenizer needs a hundred times the memory of its text, so long text is tokenised in blocks.
_BLOCK = 100_000  # characters
_BLOCK_CONTEXT = 64
# Blocks end at a *seam*, where a token most likely ends: at a line's start, before a word, or after
# Chinese punctuation.
_SEAMS = tuple(map(re.compile, (r"(?<=\S\n)(?=\S)", r"(?<=\S)(?= \S)", r"(?<=[。，])(?=\w)")))


def document_sequences(
    text: str, chat: ChatFormat, max_length: int, prerendered: bool
) -> Iterator[Sample]:
    """Split raw text into sequences, each of which starts with the last token of the previous one,
    so that every token is a target exactly once.

    In `prerendered` text, the spelling of a special token becomes that token.
    """
    tokens, end = chat.tokens, chat.tokenizer.eos_token_id
    require(max_length > 1, "data.max_length is 1, and raw text needs at least 2. Raise it.")
    require(
        end is not None, "Raw text needs an EOS token. Set eos_token in the tokenizer's config."
    )
    guarded = tokens.guard(text)
    pending, ending = [first_token(tokens)], [end]
    if prerendered:
        guarded = text
        if chat.begins_with_marker(text):  # start exactly as a prompt will
            pending = chat.missing_start(text)
        if text.rstrip().endswith(tuple(tokens.stops)):
            ending = []
    for ids in _tokenize_in_blocks(guarded, tokens):
        pending += ids
        start = 0
        while len(pending) - start >= max_length:
            yield _all_learned(pending[start : start + max_length])
            start += max_length - 1
        del pending[:start]
    if len(last := pending + ending) > 1:
        yield _all_learned(last)


def first_token(tokens: Tokens) -> int:
    """The token before raw text: BOS, or else EOS, which separated documents in pretraining."""
    begin = tokens.tokenizer.bos_token_id
    return tokens.tokenizer.eos_token_id if begin is None else begin


def _all_learned(ids: list[int]) -> Sample:
    return Sample(ids, [IGNORE, *ids[1:]], prompt_length=1)


def _tokenize_in_blocks(guarded: str, tokens: Tokens) -> Iterator[list[int]]:
    start = 0
    while start < len(guarded):
        stop = _next_seam(guarded, start + _BLOCK)
        # Some tokenizers prepend a space to any text, so tokenise a block after some context.
        context = guarded[max(0, start - _BLOCK_CONTEXT) : start]
        before, ids = tokens.ids(context), tokens.ids(context + guarded[start:stop])
        is_separable = ids[: len(before)] == before
        yield ids[len(before) :] if is_separable else tokens.ids(guarded[start:stop])
        start = stop


def _next_seam(text: str, earliest: int) -> int:
    if earliest + _BLOCK >= len(text):
        return len(text)
    found = (pattern.search(text, earliest, earliest + _BLOCK) for pattern in _SEAMS)
    return next((match.start() for match in found if match), earliest)
