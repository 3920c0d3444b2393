"""Writing a grammar in llguidance's variant of Lark, from texts that may hold special tokens."""

import json
import re
from collections.abc import Iterable

from lit_sft.data.chat.tokens import Tokens
from lit_sft.models.json_schema import Schema, as_lark

ANY_TEXT = "/(?s:.*)/"  # no regular expression matches a special token


class Lark:
    """Collects rules. Each method returns an expression that another rule can use."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._around_specials = re.compile(f"({tokens.special.pattern})")
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def json(self, schema: Schema, lenient: bool = False) -> str:
        return self.rule(as_lark(schema, lenient))

    def frame(self, text: str) -> str:
        """Fixed text from the chat template. Unlike a user's text, it may hold special tokens."""
        symbols = []
        for index, part in enumerate(self._around_specials.split(text)):
            if index % 2:
                symbols.append(f"<[{self._tokens.tokenizer.convert_tokens_to_ids(part)}]>")
            else:  # the lexer never goes back, so texts that begin alike must split alike
                symbols += map(quoted, re.findall(r"\s|\S+", part))
        return " ".join(symbols)

    def optional(self, *frames: str) -> str:
        """One of these texts from the chat template, or nothing."""
        given = [self.frame(text) for text in dict.fromkeys(frames) if text]
        return f"{self.one_of(given)}?" if given else ""

    def text_between(self, opening: str, closing: str) -> str:
        """`opening`, any text, and the first `closing` after it."""
        *before, opening_text = self._around_specials.split(opening)
        closing_text, *after = self._around_specials.split(closing)
        # The lexer is greedy, so texts that touch the free text must be one lexeme with it.
        parts = [quoted(opening_text), ANY_TEXT, quoted(closing_text)]
        body = " ".join(part for part in parts if part != quoted(""))
        middle = self.rule(body, "[lazy]") if closing_text else self.rule(self._lexeme(body))
        return f"{self.frame(''.join(before))} {middle} {self.frame(''.join(after))}"

    def _lexeme(self, body: str) -> str:
        name = f"LEXEME{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


def quoted(text: str) -> str:
    """A user's text, which stays text even if it spells a special token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
