"""Matching an answer against its grammar, a token at a time, with llguidance."""

from collections.abc import Sequence
from functools import cached_property

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor

from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.tokens import BREAK, Tokens
from lit_sft.errors import UserError
from lit_sft.inference.constraints.grammar import AnswerForm, answer_grammar
from lit_sft.inference.token_bytes import token_bytes
from lit_sft.models.json_schema import short_error

_ANCHOR = "\n"  # goes before a text to tokenise, as some tokenizers prepend a space to any text


class Constrainer:
    """Makes the constraints for one model's answers. The tokenizer is read on first use.

    Args:
        size: The number of the model's logits.
        stop: The tokens that end an answer.
    """

    def __init__(self, chat_format: ChatFormat, size: int, stop: Sequence[int]) -> None:
        self._format, self._size, self._stop = chat_format, size, stop

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return token_bytes(self._format.tokenizer, self._size)

    @cached_property
    def _vocabulary(self) -> "_Vocabulary":
        return _Vocabulary(self._format.tokens, self.token_bytes, self._stop)

    def constraint(self, form: AnswerForm, prompt: list[int], thinks: bool) -> "Matcher | None":
        """The constraint on the answer to `prompt`, or None if the form allows any answer."""
        if form.is_free:
            return None
        vocabulary = self._vocabulary
        grammar = answer_grammar(form, self._format, prompt, thinks, vocabulary.drops_first_space)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary.for_llguidance, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some grammars turn out to be too large only here
        if matcher.is_error():
            raise _unenforceable(matcher)
        return Matcher(matcher)


class Matcher:
    """The `Constraint` of one answer."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        """A matcher for another answer to the same prompt. The grammar is not compiled again."""
        return Matcher(self._matcher.deep_copy())

    def forbidden(self) -> Tensor:
        allowed = bytearray(self._matcher.compute_logit_bias())
        return torch.frombuffer(allowed, dtype=torch.uint8) == 0

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    def check_complete(self) -> None:
        if self._matcher.is_error() or not self._matcher.is_accepting():
            raise _unenforceable(self._matcher)


def _unenforceable(matcher: LLMatcher) -> UserError:
    reason = short_error(matcher.get_error()) or "no token can continue the answer"
    return UserError(f"The answer's form cannot be enforced: {reason}. Simplify the schema.")


class _Vocabulary:
    """A tokenizer as llguidance's `TokenizerWrapper` reads it.

    llguidance's own reader cannot read SentencePiece, and takes every added token such as <think>
    for a special one. Here the special tokens are exactly those that decoding leaves out.
    """

    bos_token_id = None

    def __init__(self, tokens: Tokens, spelled: list[bytes], stop: Sequence[int]) -> None:
        self._tokens, self.tokens = tokens, spelled
        ends = [index for index in stop if index < len(spelled)]
        self.eos_token_id = ends[0]
        special = tokens.special_ids | set(ends)
        self.special_token_ids = sorted(index for index in special if index < len(spelled))
        self.drops_first_space = self._spelling(tokens.ids("a")) == b" a"
        self._anchor = tokens.ids(_ANCHOR)
        self.for_llguidance = LLTokenizer(TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: str) -> list[int]:
        """Tokenise text that the grammar forces, into the tokens that the model was trained on.

        llguidance needs tokens that spell exactly this text. If the tokenizer's normalizer changes
        the text, the longest matching tokens are used instead.
        """
        if BREAK not in text:
            ids = self._tokens.ids(self._tokens.guard(text))
            anchored = self._tokens.ids(self._tokens.guard(_ANCHOR + text))[len(self._anchor) :]
            for each in (ids, anchored):
                if self._spelling(each) == text.encode():
                    return each
        return self.for_llguidance.greedy_tokenize(text)

    def _spelling(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[index] for index in ids if index < len(self.tokens))
