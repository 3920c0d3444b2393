"""From a row in any of the usual layouts to a record."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from lit_sft.data.columns import Columns, is_metadata, plain
from lit_sft.data.dialogues import CALL_KEYS, DialogueParser, with_reasoning
from lit_sft.data.documents import Document
from lit_sft.data.jsonstream import Fault
from lit_sft.data.records import NOT_TEXT, PREFERENCE, BadRecord, Message, Record, Tools
from lit_sft.data.tools import read_tools, unpadded_calls
from lit_sft.data.values import as_list, as_text, as_text_or_json, has_value, is_blank, kind

Learn = Literal["all", "last"]
Keys = dict[str, str]  # for each of our fields that has a value, the row's key

_MEDIA = ("image", "video", "audio")


class RowParser:
    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        instruction: str | None = None,
        learn: Learn = "all",
        needs_answer: bool = True,
    ) -> None:
        self.columns = Columns(columns or {})
        self.instruction = instruction
        self.learn = learn
        self.needs_answer = needs_answer
        self.remarks: Counter[str] = Counter()  # what was read, but perhaps not as expected
        self.dialogues = DialogueParser(columns or {}, self.remarks)

    def parse(self, row: Any, place: str = "") -> Record:
        if isinstance(row, list) and row and self.dialogues.is_message(row[0]):
            row = {self.columns.mapped.get("messages", "messages"): row}
        if isinstance(row, Document):
            return self._document(row.text, {}, place)
        if not isinstance(row, dict):
            raise BadRecord(f"{kind(row)} in place of a record. Write an object with fields")
        found = self.columns.match(tuple(row))
        keys = {name: key for name, key in found.items() if not is_blank(row[key])}
        for key in keys.values():
            if isinstance(row[key], Fault):  # a spreadsheet's cell
                raise BadRecord(row[key].message)
        unused = {plain(key): row[key] for key in row if key not in found.values()}
        unused = {key: value for key, value in unused.items() if has_value(value)}

        if "text" in found:
            for name in keys.keys() - {"text"}:
                self.remarks[f"texts also have a field {keys[name]!r}, which is not learned"] += 1
            return self._document(self._raw_text(row, found["text"], unused), row, place)

        items = _message_list(row, keys)
        is_dialogue = items is not None
        if "tools" in keys:
            tools = self._tools(row[keys["tools"]], keys["tools"], is_dialogue)
        else:
            tools, items = _take_tools_from_first_message(items)
        messages = (
            self._instruction(row, keys) if items is None else self._dialogue(items, row, keys)
        )
        messages = [m for m in messages if m.content or m.role != "system"]
        if "system" in keys and not (messages and messages[0].role == "system"):
            messages.insert(0, Message("system", as_text(row[keys["system"]], keys["system"])))
        if "reasoning" in keys:
            messages = _with_last_reasoning(messages, row[keys["reasoning"]], keys["reasoning"])
        if is_dialogue:
            self._remark_on_fields_beside(messages, row, keys)
        self._check_media(unused, messages, is_dialogue)
        if self.needs_answer:
            _refuse_preference(unused, messages, is_dialogue or "completion" in found.values())
        self._remark_on_unused(unused)

        self._require_question_and_answer(messages, row, is_dialogue)
        messages = self._ending_on_an_answer(self._with_learned_chosen(messages))
        if self.instruction is not None:
            messages = with_instruction(messages, self.instruction)
        if tools:
            messages = unpadded_calls(messages, tools)
        fields = {key: None if isinstance(v, Fault) else v for key, v in row.items()}
        return Record(tuple(messages), tools, fields, place)

    def _raw_text(self, row: dict[str, Any], key: str, unused: dict[str, Any]) -> str:
        """Articles often come as `text`, beside their answer under a name that we do not know."""
        others = [name for name, value in unused.items() if not isinstance(value, dict)]
        others = [name for name in others if not is_metadata(name)]
        if not self.needs_answer or (self.columns.mapped and "text" not in self.columns.mapped):
            raise BadRecord(self.columns.missing("instruction", tuple(row)))
        if others and "text" not in self.columns.mapped:
            raise BadRecord(
                f"it has {key!r} and {others[0]!r}, and no question. To learn one from the other, "
                f"""map them: --data.columns '{{"input": "{key}", "output": "{others[0]}"}}'. To """
                f"""learn it as raw text, pass --data.columns '{{"text": "{key}"}}'"""
            )
        text = "" if is_blank(row[key]) else as_text(row[key], key)
        if not text.strip():
            raise BadRecord(self.columns.missing("text", tuple(row)))
        return text

    def _document(self, text: str, fields: dict[str, Any], place: str) -> Record:
        if not self.needs_answer:
            raise BadRecord("it is raw text, which has no question to answer. Give it one")
        if self.instruction is not None:
            self.remarks["records are raw text, and so are not given the instruction"] += 1
        return Record.document(text, fields, place)

    def _instruction(self, row: dict[str, Any], keys: Keys) -> list[Message]:
        history = as_list(row[keys["history"]], "history") if "history" in keys else []
        parts = [
            as_text(row[keys[n]], keys[n]) if n in keys else "" for n in ("instruction", "input")
        ]
        return [*self._history(history), Message.question(*parts), *self._output(row, keys)]

    def _history(self, turns: list[Any]) -> list[Message]:
        if any(map(self.dialogues.is_message, turns)):
            return self.dialogues.parse(turns, "history")
        messages = []
        for turn in turns:
            if not (isinstance(turn, list) and len(turn) == 2):
                raise BadRecord(
                    "the field 'history' is no list of pairs. Write [[question, answer], ...]"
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

    def _remark_on_unused(self, unused: dict[str, Any]) -> None:
        for key in unused.keys() & {"reasoning", "thinking"}:
            mapping = f"""--data.columns '{{"reasoning": "{key}"}}'"""
            self.remarks[f"records have a field {key!r}, which is learned only with {mapping}"] += 1
        for key in unused.keys() & CALL_KEYS:
            self.remarks[f"records have a field {key!r}, which is learned only in a message"] += 1

    def _remark_on_fields_beside(
        self, messages: list[Message], row: dict[str, Any], keys: Keys
    ) -> None:
        """They often repeat a message. If not, something of the record goes unused."""
        for name in keys.keys() & {"system", "instruction", "input", "output", "history"}:
            value = row[keys[name]]
            if isinstance(value, str):
                is_used = any(Message.answer(value).content in m.content for m in messages)
            else:
                is_used = name != "history" or not value
            if not is_used:
                self.remarks[f"dialogues also have a field {keys[name]!r}, which is not used"] += 1

    def _tools(self, value: Any, key: str, is_dialogue: bool) -> Tools:
        try:
            return read_tools(value, key)
        except BadRecord:
            if is_dialogue or "tools" in self.columns.mapped:
                raise
        self.remarks[f"records have a field {key!r} that defines no tool, and is not shown"] += 1
        return ()

    def _check_media(
        self, unused: dict[str, Any], messages: list[Message], is_dialogue: bool
    ) -> None:
        for name in _MEDIA:
            for key in unused.keys() & {name, f"{name}s"}:
                # An article's picture is only one of its other fields.
                is_shown = any(f"<{name}>" in message.content for message in messages)
                if is_dialogue or is_shown or key != name:
                    raise BadRecord(
                        f"it has the field {key!r}: {NOT_TEXT}. To learn the text alone, remove "
                        "that field"
                    )
                self.remarks[f"records have a field {key!r}, which the model is not shown"] += 1

    def _require_question_and_answer(
        self, messages: list[Message], row: dict[str, Any], is_dialogue: bool
    ) -> None:
        questions = [message.content.strip() for message in messages if message.role == "user"]
        if not is_dialogue:
            if not questions[-1]:
                name = "input" if self.instruction else "instruction"
                raise BadRecord(self.columns.missing(name, tuple(row)))
            if self.needs_answer and not messages[-1].learned:
                raise BadRecord(self.columns.missing("output", tuple(row)))
        elif not any(questions):
            raise BadRecord("it has no question. Add a message of the user's")

    def _with_learned_chosen(self, messages: list[Message]) -> list[Message]:
        """A greeting answers nothing, so no prompt leads to it."""
        first_question = next(i for i, message in enumerate(messages) if message.role == "user")
        places = [i for i, m in enumerate(messages) if m.learned and i > first_question]
        chosen = set(places[-1:] if self.learn == "last" else places)
        return [
            replace(message, learned=False) if message.learned and index not in chosen else message
            for index, message in enumerate(messages)
        ]

    def _ending_on_an_answer(self, messages: list[Message]) -> list[Message]:
        if not self.needs_answer:
            is_open = messages[-1].role != "assistant"
            return [*messages, Message("assistant", "")] if is_open else messages
        places = [index for index, message in enumerate(messages) if message.learned]
        if not places:
            raise BadRecord(
                "it has no answer to learn. Add one that is not empty, and not marked as context"
            )
        if places[-1] < len(messages) - 1:
            self.remarks["records go on after their last answer, and that end is not used"] += 1
        return messages[: places[-1] + 1]


def _message_list(row: dict[str, Any], keys: Keys) -> list[Any] | None:
    """None if the row is no dialogue."""
    if "messages" in keys:
        return as_list(row[keys["messages"]], keys["messages"])
    prompt = row[keys["instruction"]] if "instruction" in keys else None
    return prompt if isinstance(prompt, list) else None


def _take_tools_from_first_message(items: list[Any] | None) -> tuple[Tools, list[Any] | None]:
    """ChatGLM's data has them on the system message. Any left in `items` count as not shown."""
    if not items or not isinstance(items[0], dict):
        return (), items
    first = dict(items[0])
    tools = read_tools(first.pop("tools", None), "tools")
    return tools, [first, *items[1:]]


def _with_last_reasoning(messages: list[Message], value: Any, name: str) -> list[Message]:
    answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return [
        with_reasoning(message, value, name) if index in answers[-1:] else message
        for index, message in enumerate(messages)
    ]


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """It goes before the last question."""
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    question = Message.question(instruction, messages[last].content)
    return [*messages[:last], question, *messages[last + 1 :]]


def _refuse_preference(unused: dict[str, Any], messages: list[Message], may_be_kto: bool) -> None:
    """A record that also holds its good answer in the usual place is no fault."""
    ends_on_answer = bool(messages) and messages[-1].role == "assistant"
    if "rejected" in unused and "chosen" in unused and not ends_on_answer:
        is_text = isinstance(unused["chosen"], str)
        mapping = """'{"output": "chosen"}'""" if is_text else """'{"messages": "chosen"}'"""
        raise BadRecord(
            f"it has 'chosen' and 'rejected': this is {PREFERENCE}. To learn the chosen ones, pass "
            f"--data.columns {mapping}"
        )
    # Beside an instruction, a `label` is more likely the class of the text.
    for key in ("kto_tag", "label") if may_be_kto else ("kto_tag",):
        if str(unused.get(key)).lower() == "false":
            raise BadRecord(f"its {key!r} is false: this is {PREFERENCE}. Remove such records")
