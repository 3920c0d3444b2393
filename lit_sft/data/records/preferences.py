"""Parsing one row of preference data: a pair of answers, a ranking, or one rated answer.

Each answer is parsed with the row's prompt, as a record of its own that is called a *side*. The
sides are then checked to have the same prompt, and joined into one record.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lit_sft.data.records.columns import PREFERENCE_NAMES, as_option
from lit_sft.data.records.record import (
    BadRecord,
    Message,
    MissingField,
    Record,
    RecordKind,
    learning_only,
)
from lit_sft.data.records.row_parser import USE_RATINGS, MatchedRow, RowParser, message_list
from lit_sft.data.records.values import as_json, as_rating, describe_type, has_value, lowered

_USE_SFT = "To learn the answers as they are, pass --model.objective SFT"
# Anthropic's transcripts are one text, as in "\n\nHuman: Hello.\n\nAssistant: Hello."
_TRANSCRIPT = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:^\s*|(?:\r?\n){2})(Human|Assistant):")
_PYTHON_MESSAGES = re.compile(r"\[?\{'(role|content|from|value)': ")  # as pandas writes a list

_Answer = tuple[str, Any]  # a column's key, and its value or one item of it


class PreferenceParser(RowParser):
    reads_preferences = True

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        instruction: str | None = None,
        needs_answer: bool = True,
        kind: RecordKind = "pairs",
    ) -> None:
        super().__init__(columns, instruction, "last", needs_answer)
        self.kind = kind

    def _document(self, text: str) -> Record:
        if self.needs_answer:
            raise BadRecord(f"it is raw text, and not preference data. {_USE_SFT}")
        return super()._document(text)

    def _parse_fields(self, row: dict[str, Any]) -> Record:
        matched = self._match(_unnested(_without_other_layouts(row)))
        answers = self._ranked_answers(matched)
        if answers:
            record = self._compared(matched, answers)
        elif "label" in matched.keys and self.needs_answer:
            record = self._rated(matched)
        else:
            record = self._record(matched)  # which reports a row that has no question or answer
            if self.needs_answer:
                raise self._not_preference_data()
        return record if self.needs_answer else replace(record, rejected=())

    # Pairs and rankings

    def _ranked_answers(self, matched: MatchedRow) -> list[_Answer | None]:
        """The answers, best first. None stands for the answer in `output` or in the messages."""
        row, keys = matched.values, matched.keys
        if "rejected" in keys:
            chosen = (keys["chosen"], row[keys["chosen"]]) if "chosen" in keys else None
            if not (chosen or "output" in keys or message_list(row, keys)):
                raise self.columns.missing_error("chosen", tuple(row))
            if chosen and "output" in keys:
                self.remarks[f"pairs also have a field {keys['output']!r}, which is not used"] += 1
            return [chosen, (keys["rejected"], row[keys["rejected"]])]
        if "chosen" in keys and not self.needs_answer:
            return [(keys["chosen"], row[keys["chosen"]])]
        if "chosen" in keys:
            raise self.columns.missing_error("rejected", tuple(row))
        is_rated = "label" in keys and as_rating(row[keys["label"]]) is not None
        ranking = _decoded(row[keys["output"]], keys["output"]) if "output" in keys else None
        if isinstance(ranking, list) and len(ranking) > 1 and not is_rated:
            return [(keys["output"], answer) for answer in ranking]
        return []

    def _side(self, matched: MatchedRow, answer: _Answer | None) -> Record:
        if answer is None:
            return self._record(matched)
        key, value = answer[0], self._as_messages_or_text(*answer)
        if not has_value(value.strip() if isinstance(value, str) else value):
            raise BadRecord(f"an answer in the field {key!r} is empty. Fill it in")
        row, keys = matched.values | {key: value}, dict(matched.keys)
        keys.pop("output", None)
        if key == keys.get("rejected"):  # a column of reasoning goes with the good answer
            keys.pop("reasoning", None)
        prompt_key = keys.get("messages") or keys.get("instruction", "")
        if _is_transcript(row.get(prompt_key)) and row[prompt_key].rstrip().endswith("Assistant:"):
            row[prompt_key] = _read_transcript(row[prompt_key])
            row[key] = value.strip() if isinstance(value, str) else value
        prompt = message_list(row, keys) or []
        if prompt and self.dialogues.is_reply(prompt[-1]):  # the row's own answer is replaced
            row[prompt_key] = prompt = prompt[:-1]

        if not (isinstance(value, list) and any(map(self.dialogues.is_question, value))):
            return self._record(replace(matched, values=row, keys=keys | {"output": key}))
        # The side is an entire dialogue, so the row's other messages can only repeat its start.
        start = self.dialogues.parse(prompt, prompt_key)
        if self.dialogues.parse(value, key)[: len(start)] != start:
            raise self.columns.unused_error(
                f"the dialogue in {key!r} does not begin with the messages in {prompt_key!r}. Make "
                "them agree",
                prompt_key,
            )
        return self._record(replace(matched, values=row, keys=keys | {"messages": key}))

    def _as_messages_or_text(self, key: str, value: Any) -> Any:
        if _is_transcript(value):
            return _read_transcript(value)
        if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
            raise BadRecord(
                f"the field {key!r} has messages in Python's syntax. Write them as JSON"
            )
        decoded = _decoded(value, key)  # a table's cell holds messages as JSON
        first = decoded[0] if isinstance(decoded, list) and decoded else decoded
        return decoded if self.dialogues.is_message(first) else value

    def _end_on_answer(self, messages: list[Message]) -> list[Message]:
        """SFT would fall back on an earlier answer, but that is not the one that was judged."""
        if self.needs_answer and not messages[-1].learned:
            raise BadRecord("its last answer is missing or empty. Fill it in")
        return super()._end_on_answer(messages)

    def _compared(self, matched: MatchedRow, answers: list[_Answer | None]) -> Record:
        chosen = self._side(matched, answers[0])
        remarks = self.remarks.copy()
        others = [self._side(matched, answer) for answer in answers[1:]]
        self.remarks &= remarks  # the sides share their prompt, whose remarks count once
        prompt = learning_only(chosen.messages[:-1], ())
        for other in others:
            if (learning_only(other.messages[:-1], ()), other.tools) != (prompt, chosen.tools):
                raise BadRecord(
                    "its dialogues differ before their last answers, and only those are compared. "
                    "End both at the first answer in which they differ"
                )
        rejected = tuple(other.messages[-1] for other in others)
        return replace(chosen, messages=(*prompt, chosen.messages[-1]), rejected=rejected)

    # Ratings

    def _rated(self, matched: MatchedRow) -> Record:
        key = matched.keys["label"]
        is_good = as_rating(value := matched.values[key])
        record = self._record(matched)
        if is_good is None and self.kind == "pairs":
            raise self._not_preference_data()
        if is_good is None:
            shown = repr(value[:40]) if isinstance(value, str) else describe_type(value)
            raise BadRecord(f"its {key!r} is {shown}. Make it true or false. {_USE_SFT}")
        if self.kind == "pairs":
            raise BadRecord(f"it rates one answer, and this objective needs two. {USE_RATINGS}")
        if is_good:
            return record
        *prompt, answer = record.messages
        return replace(record, messages=(*prompt, Message("assistant", "")), rejected=(answer,))

    def _not_preference_data(self) -> MissingField:
        name, needed = "rejected", "a rejected answer beside it"
        if self.kind == "ratings":
            name, needed = "label", "a label that is true or false"
        return MissingField(
            f"it has one answer, and this objective needs {needed}. If a column has that, map it "
            f"with {as_option(self.columns.given | {name: 'COLUMN'})}. {_USE_SFT}"
        )


def _without_other_layouts(row: dict[str, Any]) -> dict[str, Any]:
    """Drop an empty column such as `chosen` if the row fills another name of the same field, such
    as `chosen_response`. A table that mixes layouts has both, and the empty one could match."""
    filled = {lowered(key) for key, value in row.items() if has_value(value)}
    others = {name for names in PREFERENCE_NAMES.values() if filled & set(names) for name in names}
    return {key: value for key, value in row.items() if lowered(key) not in others - filled}


def _unnested(row: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's files have the messages and the tools inside `input`."""
    key = next((key for key in row if lowered(key) == "input"), None)
    inside = _decoded(row[key], key) if key else None
    if not (isinstance(inside, dict) and "messages" in inside):
        return row
    return {name: value for name, value in row.items() if name != key} | inside


def _decoded(value: Any, key: str) -> Any:
    is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return as_json(value, key) if is_json else value


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_TRANSCRIPT.match(value)) and "Assistant:" in value


def _read_transcript(text: str) -> list[dict[str, str]]:
    _, *parts = _SPEAKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": speaker, "content": content.strip()} for speaker, content in turns]
