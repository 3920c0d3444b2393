"""Which of a row's columns holds each of our fields."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from lit_sft.data.dialogues import TAGS
from lit_sft.data.records import BadRecord
from lit_sft.errors import require, suggest

# Each field, and the names under which it is found without `data.columns`.
_NAMES = {
    "instruction": ("instruction", "prompt"),
    "input": ("input",),
    "output": ("output", "completion", "response"),
    "reasoning": ("reasoning_content",),
    "system": ("system",),
    "history": ("history",),
    "messages": ("messages", "conversations"),
    "tools": ("tools", "functions"),
    "text": (),  # raw text, whose usual name counts only in a row that has no question
}
# Beside another question, these could mean anything.
_NAMES_IF_ALONE = {"instruction": "query", "messages": "conversation"}
_QUESTIONS = {"instruction", "input", "messages"}
_LIKE_INPUT = ("inputs", "imput", "inptu", "context", "query")
_METADATA = re.compile(
    r"(^|[_ ])(id|uuid|index|url|source|meta|metadata|date|time|timestamp|lang|language|license"
    r"|path|file|filename|dump|subset|split|count|length)$"
)


def check_columns(columns: Mapping[str, str], where: str) -> None:
    for key, column in columns.items():
        require(
            key in _NAMES or key in TAGS,
            f"{where} maps {key!r}, which is none of {', '.join([*_NAMES, *TAGS])}. Write our "
            """name first and your column second: '{"input": "text"}'.""",
        )
        require(isinstance(column, str), f"{where} maps {key!r} to {column!r}. Put that in quotes.")


def plain(name: str) -> str:
    return name.strip().lower()


def is_metadata(key: str) -> bool:
    """Whether a field of this name, beside `text`, cannot be meant as that text's answer."""
    return bool(_METADATA.search(plain(key)))


class Columns:
    def __init__(self, columns: Mapping[str, str]) -> None:
        self.mapped = {name: column for name, column in columns.items() if name in _NAMES}
        self._taken = set(map(plain, self.mapped.values()))
        # The rows of a file mostly have the same keys.
        self.match = lru_cache(self._match)
        self.missing = lru_cache(self._missing)

    def is_header(self, names: Sequence[str]) -> bool:
        if "text" in self.mapped:
            return plain(self.mapped["text"]) in map(plain, names)
        if "text" in map(plain, names) and len(names) == 1 + sum(map(is_metadata, names)):
            return True
        known = {name for names in _NAMES.values() for name in names}
        known |= {*_NAMES_IF_ALONE.values(), *self._taken}
        return len(known.intersection(map(plain, names))) >= min(2, max(1, len(names)))

    def _match(self, keys: tuple[str, ...]) -> dict[str, str]:
        """For each of our fields that a row has, its key."""
        found = {}
        for name, names in _NAMES.items():
            if key := self._find(keys, name, names):
                found[name] = key
        if not _QUESTIONS & found.keys():
            for name, other in _NAMES_IF_ALONE.items():
                if key := self._find(keys, name, [other]):
                    found[name] = key
        if not found and "text" not in self.mapped and (key := self._find(keys, "text", ["text"])):
            found["text"] = key
        if not found.keys() & {"input", "text"}:
            self._refuse_lost_input(key for key in keys if key not in found.values())
        return found

    def _find(self, keys: tuple[str, ...], field: str, names: Sequence[str]) -> str | None:
        if field in self.mapped:
            names = [plain(self.mapped[field])]
        else:
            names = [name for name in names if name not in self._taken]
        for name in names:
            spellings = [key for key in keys if plain(key) == name]
            if len(spellings) > 1:
                raise BadRecord(f"both {spellings[0]!r} and {spellings[1]!r} are there. Keep one")
            if spellings:
                return spellings[0]
        return None

    def _refuse_lost_input(self, unused: Iterable[str]) -> None:
        """`input` is optional, so a misspelt one would train on instructions alone."""
        for key in unused:
            if plain(key) in _LIKE_INPUT:
                raise BadRecord(
                    f"it has no 'input', but has {key!r}. Rename that field, or pass "
                    f"""--data.columns '{{"input": "{key}"}}'"""
                )

    def _missing(self, name: str, keys: tuple[str, ...]) -> str:
        """What to say of a row that has no value for a field."""
        if key := self.match(keys).get(name):
            return f"the field {key!r} is empty. Fill it in"
        column = self.mapped.get(name, name)
        return (
            f"the field {column!r} is missing (it has {list(keys)[:8]}).{suggest(column, keys)} "
            f"""Add it, or map a column with --data.columns '{{"{name}": "COLUMN"}}'"""
        )
