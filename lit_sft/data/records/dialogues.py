"""Parsing a list of messages, in the formats of ShareGPT and the common APIs.

A message's content is text, or a list of parts, which `parts.py` reads. Throughout, `name` says
which field or message is being read, for error messages.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from lit_sft.data.records.parts import (
    FLAG_ON,
    LOSS_FLAGS,
    MEDIA_KEYS,
    Content,
    is_parts,
    only_text,
    read_parts,
    tool_result,
)
from lit_sft.data.records.record import (
    NOT_TEXT,
    BadRecord,
    FixableByColumns,
    Message,
    ToolCall,
    call_id,
)
from lit_sft.data.records.tools import read_calls
from lit_sft.data.records.values import as_text, as_text_or_json, first_value, has_value, is_blank

_CALL = "function_call"  # a ShareGPT role: the message's text is a tool call by the assistant
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
# The keys of `data.columns` that rename a message's keys and roles, as in LLaMA-Factory
_ROLE_TAGS = {
    "system_tag": "system",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": _CALL,
}
TAGS = ("role_tag", "content_tag", *_ROLE_TAGS)

_REASONING = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
# The keys that a message of each role may have, besides its role and its content
_OTHER_KEYS = {
    "system": {*LOSS_FLAGS},
    "user": {*LOSS_FLAGS},
    "assistant": {*LOSS_FLAGS, *_REASONING, *CALL_KEYS, "refusal"},
    "tool": {*LOSS_FLAGS, "tool_call_id", "name"},
    _CALL: {*LOSS_FLAGS, *_REASONING},
}


class DialogueParser:
    def __init__(self, tags: Mapping[str, str], remarks: Counter[str]) -> None:
        """`remarks` counts the records that are accepted, but that the user should know about."""
        self.remarks = remarks
        self.role_keys = [tags["role_tag"]] if "role_tag" in tags else []
        self.role_keys += ["role", "from"]
        self.content_keys = [tags["content_tag"]] if "content_tag" in tags else []
        self.content_keys += ["content", "value", "parts"]
        renamed = {tags[tag].lower(): role for tag, role in _ROLE_TAGS.items() if tag in tags}
        self.roles = _ROLES | renamed

    def is_message(self, item: Any) -> bool:
        if not isinstance(item, dict) or self._role_name(item) not in self.roles:
            return False
        return any(key in item for key in (*self.content_keys, *CALL_KEYS))

    def is_reply(self, item: Any) -> bool:
        return self.is_message(item) and self.roles[self._role_name(item)] in ("assistant", _CALL)

    def is_question(self, item: Any) -> bool:
        return self.is_message(item) and self.roles[self._role_name(item)] == "user"

    def is_raw_text(self, items: list[Any]) -> bool:
        """ms-swift writes a document as one message with the role `pretrain`."""
        is_single = len(items) == 1 and isinstance(items[0], dict)
        return is_single and self._role_name(items[0]) == "pretrain"

    def raw_text(self, items: list[Any], name: str) -> str:
        return only_text(first_value(items[0], self.content_keys), name)

    def parse(self, items: list[Any], name: str) -> list[Message]:
        messages: list[Message] = []
        for index, item in enumerate(items):
            for message in self._parse_item(item, f"{name}[{index}]"):
                is_call = self.roles.get(self._role_name(item)) == _CALL
                if is_call and messages and messages[-1].role == "assistant":
                    message = _merge_call(messages.pop(), message)
                messages.append(message)
        return list(_sort_results(_pair_results_with_calls(messages, name)))

    def _role_name(self, item: dict[str, Any]) -> str:
        default = "user" if "parts" in item else ""  # as in Gemini's API
        return str(first_value(item, self.role_keys) or default).strip().lower()

    def _parse_item(self, item: Any, name: str) -> list[Message]:
        if self.is_message(item):
            return self._parse_message(item, name)
        if isinstance(item, dict) and (role := self._role_name(item)) and role not in self.roles:
            raise FixableByColumns(
                f"{name} has the role {role!r}, which is not system, user, assistant or tool. "
                "Rename it",
                option_advice=f"""map it, as in --data.columns '{{"user_tag": "{role}"}}'""",
            )
        for question, answer in _PAIRS:
            if isinstance(item, dict) and question in item and answer in item:
                return self._pair(item, question, answer, name)
        raise BadRecord(f"{name} is not a message. Give it role and content, or from and value")

    def _pair(self, item: dict[str, Any], question: str, answer: str, name: str) -> list[Message]:
        messages = [Message("user", as_text(item[question], name))]
        messages.append(self._answer(item, as_text_or_json(item[answer], name), name))
        if system := as_text(item.get("system"), name):
            messages.insert(0, Message("system", system))
        return messages

    def _parse_message(self, item: dict[str, Any], name: str) -> list[Message]:
        """Returns several messages if an API has put tool results into a user message."""
        role = self.roles[self._role_name(item)]
        self._check_other_keys(item, role, name)
        content = first_value(item, (*self.content_keys, "refusal"))
        found = Content()
        if has_value(item.get("parts")) and content is item["parts"]:
            found = read_parts(content if isinstance(content, list) else [content], name)
            content = found.text
        elif is_parts(content, may_be_data=role not in ("user", "system")):
            found = read_parts(content, name)
            content = found.text
        if found.reasoning and role not in ("assistant", _CALL):
            raise BadRecord(f"{name} has reasoning, but is not the assistant's. Move it")
        if found.calls and role not in ("assistant", _CALL):
            raise BadRecord(f"{name} has tool calls, but is not the assistant's. Move them")
        if found.results and role not in ("user", "tool"):
            raise BadRecord(f"{name} has a tool's result. Move it to a message of its own")
        if found.results and not content:
            return found.results
        if role == "tool":
            result = tool_result(content, item.get("tool_call_id"), item.get("name"), name)
            return [*found.results, result]
        if role == _CALL and not found.calls:
            return [with_reasoning(self._parse_call(item, content, name), found.reasoning, name)]
        if content == []:
            content = ""
        if role in ("assistant", _CALL):
            answer = self._answer(item, as_text_or_json(content, name), name, found.calls)
            return [with_reasoning(answer, found.reasoning, name)]
        question = Message("system" if role == "system" else "user", as_text(content, name))
        return [*found.results, question]

    def _check_other_keys(self, item: dict[str, Any], role: str, name: str) -> None:
        others = item.keys() - {*self.role_keys, *self.content_keys} - _OTHER_KEYS[role]
        for key in sorted(key for key in others if has_value(item[key])):
            if key in MEDIA_KEYS:
                raise BadRecord(f"{name} has media: {NOT_TEXT}. Remove them")
            if key in CALL_KEYS:
                raise BadRecord(f"{name} has tool calls, but is not the assistant's. Move them")
            if key == "train_detail":  # Axolotl's
                raise BadRecord(
                    f"{name} has {key}, but an answer is learned entirely or not at all. Remove it"
                )
            self.remarks[f"messages have a field {key!r}, which the model is not shown"] += 1

    def _parse_call(self, item: dict[str, Any], content: Any, name: str) -> Message:
        """A ShareGPT call message, whose text is JSON, perhaps after a think block."""
        text = Message.answer(content if isinstance(content, str) else "")
        call = self._answer(item | {"tool_calls": text.content or content}, "", name)
        return with_reasoning(call, text.reasoning, name)

    def _answer(
        self, item: dict[str, Any], text: str, name: str, calls: tuple[ToolCall, ...] = ()
    ) -> Message:
        answer = Message.answer(text)
        for key in _REASONING:
            # some logs use the key for whether thinking was on
            if not isinstance(item.get(key), bool):
                answer = with_reasoning(answer, item.get(key), f"{name}.{key}")
        # LangChain's messages have their calls both as parts and as a field.
        calls = next((c for key in CALL_KEYS if (c := read_calls(item.get(key), name))), calls)
        learned = _is_flagged_to_learn(item, name) and (answer.learned or bool(calls))
        return replace(answer, calls=calls, learned=learned)


def with_reasoning(answer: Message, value: Any, name: str) -> Message:
    """The answer with the reasoning that a separate field holds, if any."""
    reasoning = as_text(value, name).strip()
    # Some data sets keep the tags inside the field.
    reasoning = reasoning.removeprefix("<think>").removesuffix("</think>").strip()
    if not reasoning or reasoning == answer.reasoning:
        return answer
    if answer.reasoning:
        raise BadRecord(f"{name} has reasoning in two places, and they differ. Keep one")
    return replace(answer, reasoning=reasoning, think_tags=None)


def _is_flagged_to_learn(item: dict[str, Any], name: str) -> bool:
    learned = True
    for key in LOSS_FLAGS:
        flag = str(item.get(key)).lower()
        if flag in ("false", "0", "0.0"):
            learned = False
        elif flag not in FLAG_ON and not is_blank(item.get(key)):
            raise BadRecord(
                f"{name} has {key} = {flag[:20]}, but an answer is learned entirely or not at "
                "all. Make it 0 or 1"
            )
    return learned


def _merge_call(before: Message, call: Message) -> Message:
    """ShareGPT gives each call its own message, but it is part of the assistant's turn before."""
    reasoning = "\n\n".join(filter(None, (before.reasoning, call.reasoning)))
    was_empty = not (before.content.strip() or before.calls)
    learned = call.learned and (before.learned or was_empty)
    return replace(before, calls=before.calls + call.calls, reasoning=reasoning, learned=learned)


def _pair_results_with_calls(messages: list[Message], name: str) -> Iterator[Message]:
    """Renumber the calls, and pair each result with a call: by id, by name, or else in order."""
    count = 0
    unanswered: list[tuple[str, ToolCall]] = []  # each call with the id that the record gave it
    for message in messages:
        if message.role == "tool" and unanswered:
            given_ids = [given for given, _ in unanswered]
            if message.call_id and any(given_ids) and message.call_id not in given_ids:
                raise BadRecord(
                    f"{name} has a result for {message.call_id!r}, but the calls before it are "
                    f"{given_ids}. Correct its tool_call_id"
                )
            _, call = unanswered.pop(_index_of_call(message, unanswered))
            message = replace(message, call_id=call.id, tool_name=call.name)
        elif message.role == "tool":  # a surplus result, which sorts after the others
            message = replace(message, call_id=call_id(count))
        elif message.role == "assistant":
            unanswered = []
            for call in message.calls:
                count += 1
                unanswered.append((call.id, replace(call, id=call_id(count))))
            message = replace(message, calls=tuple(call for _, call in unanswered))
        yield message


def _sort_results(messages: Iterator[Message]) -> Iterator[Message]:
    """Put results in the order of their calls, since few templates show the ids that link them."""
    for _, run in groupby(messages, key=lambda message: message.role):
        yield from sorted(run, key=lambda message: message.call_id)  # only results have a call_id


def _index_of_call(result: Message, unanswered: list[tuple[str, ToolCall]]) -> int:
    by_id = [i for i, (given, _) in enumerate(unanswered) if given and given == result.call_id]
    by_name = [i for i, (_, call) in enumerate(unanswered) if call.name == result.tool_name]
    return (by_id or by_name or [0])[0]
