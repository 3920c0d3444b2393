"""Parsing one row into a `Record`: an instruction with its output, a dialogue, or raw text."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from lit_sft.data.formats.files import Document
from lit_sft.data.formats.jsonstream import BadRow
from lit_sft.data.records.columns import PREFERENCE_NAMES, Columns, as_option, is_metadata
from lit_sft.data.records.dialogues import CALL_KEYS, DialogueParser, with_reasoning
from lit_sft.data.records.parts import only_text
from lit_sft.data.records.record import (
    NOT_TEXT,
    BadRecord,
    FixableByColumns,
    Message,
    MissingField,
    Record,
    Tools,
    learning_only,
)
from lit_sft.data.records.tools import merge_tools, read_tools, without_null_arguments
from lit_sft.data.records.values import (
    as_json,
    as_list,
    as_rating,
    as_text,
    as_text_or_json,
    describe_type,
    has_value,
    is_blank,
    lowered,
)

Learn = Literal["all", "last"]
Keys = dict[str, str]  # the row's key for each field

USE_PAIRS = "To train on the pairs, pass --config dpo, or orpo, simpo or kto"
USE_RATINGS = "To train on the ratings, pass --config kto"

_QUESTION = ("instruction", "input")  # the fields that make up a question
_MEDIA = ("image", "video", "audio")
# In a column `reasoning` or `thinking`, these values are a model's setting, not its reasoning.
_SETTINGS = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")


@dataclass(frozen=True)
class MatchedRow:
    values: dict[str, Any]  # with each template's text in place of its columns
    found: Keys  # every field that the row has, even if it is blank
    keys: Keys  # only the fields that have a value
    unused: dict[str, Any]  # the other columns that have a value, by their lowered names


class RowParser:
    """Raises BadRecord for a row that is invalid, or of which a part would be silently lost."""

    reads_preferences = False

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        instruction: str | None = None,
        learn: Learn = "all",
        needs_answer: bool = True,
    ) -> None:
        self.columns = Columns(columns or {}, self.reads_preferences)
        self.instruction = instruction
        self.learn = learn
        self.needs_answer = needs_answer
        self.remarks: Counter[str] = Counter()  # counts of what the user should know about
        self.dialogues = DialogueParser(columns or {}, self.remarks)

    def starts_a_record(self, item: Any) -> bool:
        """Whether a list that begins with this item is one record, rather than a list of them."""
        return self.dialogues.is_message(item) or self.dialogues.is_raw_text([item])

    def parse(self, row: Any, location: str = "") -> Record:
        if isinstance(row, list) and row and self.starts_a_record(row[0]):
            row = {self.columns.mapped.get("messages", "messages"): row}
        if isinstance(row, Document):
            return replace(self._document(row.text), location=location)
        if not isinstance(row, dict):
            raise BadRecord(
                f"it is {describe_type(row)}, not a record. Write an object with fields"
            )
        fields = {key: None if isinstance(v, BadRow) else v for key, v in row.items()}
        return replace(self._parse_fields(row), fields=fields, location=location)

    def _parse_fields(self, row: dict[str, Any]) -> Record:
        matched = self._match(row)
        if self.needs_answer:
            self._refuse_preferences(matched, row)
        return self._record(matched)

    def _match(self, row: dict[str, Any]) -> MatchedRow:
        row = self.columns.fill_templates(row, self.needs_answer)
        found = self.columns.match(tuple(row))
        keys = {name: key for name, key in found.items() if not is_blank(row[key])}
        for key in keys.values():
            if isinstance(row[key], BadRow):  # a spreadsheet cell that could not be read
                raise BadRecord(row[key].message)
        unused = {lowered(key): row[key] for key in row if key not in found.values()}
        return MatchedRow(row, found, keys, {k: v for k, v in unused.items() if has_value(v)})

    def _record(self, matched: MatchedRow) -> Record:
        row, found, keys, unused = matched.values, matched.found, matched.keys, matched.unused
        if "text" in found:
            for name in keys.keys() - {"text"}:
                self.remarks[f"texts also have a field {keys[name]!r}, which is not learned"] += 1
            return self._document(self._raw_text(row, found["text"], unused))

        items = message_list(row, keys)
        is_dialogue = items is not None
        if items is not None and self.dialogues.is_raw_text(items):
            text = self.dialogues.raw_text(items, "messages")
            if not text.strip():
                raise BadRecord("its text is empty. Fill it in")
            return self._document(text)

        tools = self._tools(row, keys["tools"], is_dialogue) if "tools" in keys else ()
        if items is None:
            history = as_list(row[keys["history"]], "history") if "history" in keys else []
            tools, history = _take_tools_from_messages(tools, history)
            texts = (as_text(row[keys[n]], keys[n]) if n in keys else "" for n in _QUESTION)
            messages = [*self._history(history), Message.question(*texts), *self._output(row, keys)]
        else:
            tools, items = _take_tools_from_messages(tools, items)
            messages = self._dialogue(items, row, keys)
        messages = [m for m in messages if m.content or m.role != "system"]
        if "system" in keys:
            messages = self._with_system(messages, row[keys["system"]], keys["system"])
        if "reasoning" in keys:
            messages = _with_last_reasoning(messages, row[keys["reasoning"]], keys["reasoning"])
        if is_dialogue:
            self._check_other_fields(messages, row, keys)
        self._check_media(unused, messages, has_input="input" in keys and not is_dialogue)
        if self.needs_answer:
            self._check_no_answer_part_lost(unused, messages)

        self._check_complete(messages, row, is_dialogue)
        messages = self._end_on_answer(self._select_learned(messages))
        if self.instruction is not None:
            messages = with_instruction(messages, self.instruction)
        if tools:
            messages = without_null_arguments(messages, tools)
        return Record(tuple(messages), tools)

    def _refuse_preferences(self, matched: MatchedRow, original: dict[str, Any]) -> None:
        """Refuse preference data, unless the row has a good answer apart from the pair, or
        `data.columns` names the answer to learn."""
        row, keys, unused = matched.values, matched.keys, matched.unused
        if mapped := sorted(self.columns.given.keys() & PREFERENCE_NAMES.keys()):
            advice = USE_RATINGS if mapped == ["label"] else USE_PAIRS
            raise BadRecord(f"data.columns maps {mapped[0]}, which is preference data. {advice}")
        if "text" in keys:
            return
        items = message_list(row, keys)
        chosen, rejected = (
            next((key for key in row if lowered(key) in names and _is_answer(row[key])), None)
            for names in (PREFERENCE_NAMES["chosen"], PREFERENCE_NAMES["rejected"])
        )
        has_answer = "output" in keys or bool(items and self.dialogues.is_reply(items[-1]))
        is_named = has_answer and bool(chosen or self.columns.mapped.keys() & {"output"})
        if rejected and lowered(rejected) in unused and (chosen or has_answer) and not is_named:
            raise FixableByColumns(
                f"it has the field {rejected!r}: this is preference data. {USE_PAIRS}"
                f"{self._advice_for_chosen(original, chosen, rejected)}"
            )
        # Beside an instruction, a `label` is more likely the class of the text.
        may_be_rated = items is not None or "completion" in matched.found.values()
        for key in PREFERENCE_NAMES["label"] if may_be_rated else ("kto_tag",):
            is_bad = as_rating(unused.get(key)) is False
            if is_bad and (key == "kto_tag" or lowered(str(unused[key])) == "false"):
                raise BadRecord(
                    f"its {key!r} is false: this is preference data. {USE_RATINGS}. To learn only "
                    "the good answers, remove such records"
                )

    def _advice_for_chosen(self, row: dict[str, Any], chosen: str | None, rejected: str) -> str:
        """How to learn the chosen answers alone, if some mapping does that."""
        if chosen is None:
            return f". {self.columns.ignore_advice(rejected)}"
        for name in ("messages", "output"):
            columns = self.columns.given | {name: chosen}
            with suppress(BadRecord):
                parser = RowParser(columns)
                parser._record(parser._match(row))
                return f". To learn only the chosen answers, pass {as_option(columns)}"
        return ""

    def _raw_text(self, row: dict[str, Any], key: str, unused: dict[str, Any]) -> str:
        """Refuses a `text` that may be an input, with its answer in a column of unknown name."""
        others = [name for name, value in unused.items() if not isinstance(value, dict)]
        others = [name for name in others if not is_metadata(name)]
        if not self.needs_answer or (self.columns.mapped and "text" not in self.columns.mapped):
            raise self.columns.missing_error("instruction", tuple(row))
        if others and "text" not in self.columns.mapped:
            raise MissingField(
                f"it has {key!r} and {others[0]!r}, and no question. To learn one from the other, "
                f"map them: {as_option({'input': key, 'output': others[0]})}. "
                f"To learn it as raw text, pass {as_option({'text': key})}"
            )
        text = as_text(row[key], key)
        if not text.strip():
            raise self.columns.missing_error("text", tuple(row))
        return text

    def _document(self, text: str) -> Record:
        if not self.needs_answer:
            raise BadRecord("it is raw text, which has no question to answer. Give it one")
        if self.instruction is not None:
            self.remarks["records are raw text, and so are not given the instruction"] += 1
        return Record.document(text)

    def _history(self, turns: list[Any]) -> list[Message]:
        if any(map(self.dialogues.is_message, turns)):
            return self.dialogues.parse(turns, "history")
        messages = []
        for turn in turns:
            if not (isinstance(turn, list) and len(turn) == 2):
                raise BadRecord(
                    "the field 'history' is not a list of pairs. Write [[question, answer], ...]"
                )
            messages.append(Message("user", as_text(turn[0], "history")))
            messages.append(Message.answer(as_text_or_json(turn[1], "history")))
        return messages

    def _dialogue(self, items: list[Any], row: dict[str, Any], keys: Keys) -> list[Message]:
        key = keys.get("messages") or keys["instruction"]
        output = row[keys["output"]] if "output" in keys else None
        if isinstance(output, list) and output and self.dialogues.is_message(output[0]):
            return self.dialogues.parse(items + output, key)  # a prompt and a completion
        messages = self.dialogues.parse(items, key)
        if messages and messages[-1].role != "assistant":
            messages += self._output(row, keys)
        return messages

    def _output(self, row: dict[str, Any], keys: Keys) -> list[Message]:
        if "output" not in keys:
            return []
        key = keys["output"]
        items = row[key] if isinstance(row[key], list) else [row[key]]
        if items and self.dialogues.is_reply(items[0]):
            return self.dialogues.parse(items, key)
        return [Message.answer(as_text_or_json(row[key], key))]

    def _with_system(self, messages: list[Message], value: Any, key: str) -> list[Message]:
        text = only_text(value, key)
        if not (messages and messages[0].role == "system"):
            return [Message("system", text), *messages] if text else messages
        if text.strip() not in messages[0].content:
            raise self.columns.unused_error(
                f"it has a system message, and another system text in the field {key!r}. Join the "
                "two",
                key,
            )
        return messages

    def _check_no_answer_part_lost(self, unused: dict[str, Any], messages: list[Message]) -> None:
        """Unused reasoning or calls may be part of the answer, or only a note. The user decides."""
        for key in sorted(unused.keys() & {"reasoning", "thinking"}):
            value = unused[key]
            is_text = isinstance(value, str) and lowered(value) not in ("", *_SETTINGS)
            if is_text and not any(m.reasoning or value.strip() in m.content for m in messages):
                raise self.columns.unused_error(
                    f"it has a field {key!r}. To learn that as the answer's reasoning, pass "
                    f"{as_option(self.columns.given | {'reasoning': key})}",
                    key,
                )
        for key in sorted(unused.keys() & CALL_KEYS):
            is_call = isinstance(as_json(unused[key], key), dict | list)
            if is_call and not any(message.calls for message in messages):
                raise self.columns.unused_error(
                    f"it has a field {key!r}, but calls are learned only in an assistant message. "
                    "Move it there",
                    key,
                )

    def _check_other_fields(self, messages: list[Message], row: dict[str, Any], keys: Keys) -> None:
        """Fields such as `input` often repeat a message. One that does not would be lost."""
        for name in sorted(keys.keys() & {"instruction", "input", "output", "history"}):
            key, value = keys[name], row[keys[name]]
            if name == "history":
                is_used = not has_value(value)
            else:
                text = Message.answer(value).content.strip() if isinstance(value, str) else None
                is_used = text is None or any(text in message.content for message in messages)
            if is_used:
                continue
            # Many data sets keep, beside a dialogue, the prompt or draft that it was made from.
            if name in ("instruction", "output") and "messages" in keys:
                self.remarks[f"dialogues also have a field {key!r}, which is not used"] += 1
                continue
            raise self.columns.unused_error(
                f"it has messages, and a field {key!r} that is in none of them. Move it into a "
                "message",
                key,
            )

    def _tools(self, row: dict[str, Any], key: str, is_dialogue: bool) -> Tools:
        try:
            return read_tools(row[key], key)
        except BadRecord:
            is_meant_as_tools = re.search(r"""["']name["']\s*:""", str(row[key]))
            if is_dialogue or "tools" in self.columns.mapped or is_meant_as_tools:
                raise
        self.remarks[f"records have a field {key!r} that defines no tool, and is not shown"] += 1
        return ()

    def _check_media(
        self, unused: dict[str, Any], messages: list[Message], has_input: bool
    ) -> None:
        for name in _MEDIA:
            for key in unused.keys() & {name, f"{name}s"}:
                # Beside an input, such as a news text, a picture is only metadata. Without an
                # input, the question must be about the picture.
                is_shown = any(f"<{name}>" in message.content for message in messages)
                if not has_input or is_shown or key != name:
                    raise self.columns.unused_error(f"it has the field {key!r}: {NOT_TEXT}", key)
                self.remarks[f"records have a field {key!r}, which the model is not shown"] += 1

    def _check_complete(
        self, messages: list[Message], row: dict[str, Any], is_dialogue: bool
    ) -> None:
        questions = [message.content.strip() for message in messages if message.role == "user"]
        if not is_dialogue:
            if not questions[-1]:
                name = "input" if self.instruction else "instruction"
                raise self.columns.missing_error(name, tuple(row))
            if self.needs_answer and not messages[-1].learned:
                raise self.columns.missing_error("output", tuple(row))
        elif not any(questions):
            raise BadRecord("it has no question. Add a user message")

    def _select_learned(self, messages: list[Message]) -> list[Message]:
        """Apply `learn`. A greeting before the first question has no prompt, so is not learned."""
        first_question = next(i for i, message in enumerate(messages) if message.role == "user")
        indices = [i for i, m in enumerate(messages) if m.learned and i > first_question]
        chosen = set(indices[-1:] if self.learn == "last" else indices)
        return list(learning_only(messages, chosen))

    def _end_on_answer(self, messages: list[Message]) -> list[Message]:
        if not self.needs_answer:
            awaits_answer = messages[-1].role != "assistant"
            return [*messages, Message("assistant", "")] if awaits_answer else messages
        indices = [index for index, message in enumerate(messages) if message.learned]
        if not indices:
            raise BadRecord(
                "it has no answer to learn. Add one that is not empty, and not marked as context"
            )
        if indices[-1] < len(messages) - 1:
            self.remarks["records go on after their last answer, and that part is unused"] += 1
        return messages[: indices[-1] + 1]


def message_list(row: dict[str, Any], keys: Keys) -> list[Any] | None:
    """The row's raw messages, or None if the row is not a dialogue."""
    if "messages" in keys:
        return as_list(row[keys["messages"]], keys["messages"])
    prompt = row[keys["instruction"]] if "instruction" in keys else None
    return prompt if isinstance(prompt, list) else None


def _take_tools_from_messages(tools: Tools, items: list[Any]) -> tuple[Tools, list[Any]]:
    """ChatGLM's data defines tools on a system message, but chat templates take them separately."""
    without = []
    for item in items:
        if isinstance(item, dict) and "tools" in item:
            item = dict(item)
            tools = merge_tools(tools, read_tools(item.pop("tools"), "tools"))
        without.append(item)
    return tools, without


def _with_last_reasoning(messages: list[Message], value: Any, name: str) -> list[Message]:
    answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return [
        with_reasoning(message, value, name) if index in answers[-1:] else message
        for index, message in enumerate(messages)
    ]


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """Put the instruction at the start of the last question."""
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    question = Message.question(instruction, messages[last].content)
    question = replace(question, has_input=messages[last].has_input)
    return [*messages[:last], question, *messages[last + 1 :]]


def _is_answer(value: Any) -> bool:
    """A column called `rejected` may also say whether a record has passed a review."""
    return isinstance(value, str | list | dict) and has_value(value) and as_rating(value) is None
