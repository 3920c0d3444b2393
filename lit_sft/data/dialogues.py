"""A list of messages, in any of the usual spellings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lit_sft.data.records import BadRecord, Message, ToolCall, call_id
from lit_sft.data.tools import read_calls
from lit_sft.data.values import as_text, as_text_or_json, is_blank

_CALL = "function_call"  # a role of ShareGPT's, whose text is the assistant's call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
# The keys of `data.columns` that rename the parts of a message. They are LLaMA-Factory's.
_ROLE_TAGS = {
    "system_tag": "system",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": _CALL,
}
TAGS = ("role_tag", "content_tag", *_ROLE_TAGS)

_FLAGS = ("loss", "train", "weight", "loss_weight")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call")
_MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
NOT_TEXT = "this is image, audio or video data, and lit_sft learns from text only"


class DialogueParser:
    def __init__(self, tags: Mapping[str, str], remarks: Counter[str]) -> None:
        """`remarks` counts what is read, but perhaps not as the user expects."""
        self.remarks = remarks
        self.role_keys = [tags["role_tag"]] if "role_tag" in tags else []
        self.role_keys += ["role", "from"]
        self.content_keys = [tags["content_tag"]] if "content_tag" in tags else []
        self.content_keys += ["content", "value"]
        renamed = {tags[tag].lower(): role for tag, role in _ROLE_TAGS.items() if tag in tags}
        self.roles = _ROLES | renamed

    def is_message(self, item: Any) -> bool:
        if not isinstance(item, dict) or self._role_name(item) not in self.roles:
            return False
        return any(key in item for key in (*self.content_keys, *_CALLS))

    def parse(self, items: list[Any], name: str) -> list[Message]:
        messages: list[Message] = []
        for index, item in enumerate(items):
            for message in self._messages(item, f"{name}[{index}]"):
                is_call = self.roles.get(self._role_name(item)) == _CALL
                if is_call and messages and messages[-1].role == "assistant":
                    message = _joined(messages.pop(), message)
                messages.append(message)
        return list(_with_results_paired(messages, name))

    def _role_name(self, item: dict[str, Any]) -> str:
        return str(_first(item, self.role_keys) or "").strip().lower()

    def _messages(self, item: Any, name: str) -> list[Message]:
        if self.is_message(item):
            return [self._message(item, name)]
        if isinstance(item, dict) and (role := self._role_name(item)) and role not in self.roles:
            raise BadRecord(
                f"{name} has the role {role!r}, which is none of system, user, assistant and tool. "
                f"""Rename it, or pass such as --data.columns '{{"user_tag": "{role}"}}'"""
            )
        for question, answer in _PAIRS:
            if isinstance(item, dict) and question in item and answer in item:
                return self._pair(item, question, answer, name)
        raise BadRecord(f"{name} is no message. Give it role and content, or from and value")

    def _pair(self, item: dict[str, Any], question: str, answer: str, name: str) -> list[Message]:
        messages = [Message("user", as_text(item[question], name))]
        messages.append(self._answer(item, as_text_or_json(item[answer], name), name))
        if system := as_text(item.get("system"), name):
            messages.insert(0, Message("system", system))
        return messages

    def _message(self, item: dict[str, Any], name: str) -> Message:
        role = self.roles[self._role_name(item)]
        content = _first(item, (*self.content_keys, "refusal"))
        if any(item.get(key) for key in _MEDIA):
            raise BadRecord(f"{name} has media: {NOT_TEXT}. Remove them")
        if role == _CALL:
            return self._answer(item | {"tool_calls": content}, "", name)
        text = _content(content, name, may_be_json=role in ("assistant", "tool"))
        if role == "tool":
            given_id, tool = (as_text(item.get(key), name) for key in ("tool_call_id", "name"))
            return Message("tool", text, call_id=given_id, tool_name=tool)
        if item.get("name"):
            self.remarks["messages have a `name`, which the model is not shown"] += 1
        if role == "assistant":
            return self._answer(item, text, name)
        if _first(item, _CALLS):
            raise BadRecord(f"{name} has tool calls, but is not the assistant's. Move them")
        return Message("system" if role == "system" else "user", text)

    def _answer(self, item: dict[str, Any], text: str, name: str) -> Message:
        answer = with_reasoning(Message.answer(text), _first(item, _REASONING), name)
        calls = read_calls(_first(item, _CALLS), name)
        learned = _is_flagged_to_learn(item, name) and (answer.learned or bool(calls))
        return replace(answer, calls=calls, learned=learned)


def with_reasoning(answer: Message, value: Any, name: str) -> Message:
    reasoning = as_text(value, name).strip()
    if not reasoning or reasoning == answer.reasoning:
        return answer
    if answer.reasoning:
        raise BadRecord(
            f"{name} has other reasoning in a field than in its <think> block. Keep one"
        )
    # Some data sets keep the tags inside the field.
    reasoning = reasoning.removeprefix("<think>").removesuffix("</think>").strip()
    return replace(answer, reasoning=reasoning, think_tags=None)


def _first(item: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((item[key] for key in keys if not is_blank(item.get(key))), None)


def _content(content: Any, name: str, may_be_json: bool) -> str:
    """OpenAI's content may be a list of typed parts."""
    if isinstance(content, list) and content and all(map(_is_part, content)):
        return "".join(_text_of_part(part, name) for part in content)
    if content == []:
        return ""
    return as_text_or_json(content, name) if may_be_json else as_text(content, name)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = str(part.get("type"))
    return "text" in part or kind in _MEDIA or kind.endswith(("text", "_image", "_audio", "_url"))


def _text_of_part(part: dict[str, Any], name: str) -> str:
    kind = str(part.get("type") or "text")
    if not kind.endswith("text"):
        raise BadRecord(f"{name} has a part of the type {kind!r}: {NOT_TEXT}. Remove that part")
    return as_text(_first(part, ("text", "value", "content")), name)


def _is_flagged_to_learn(item: dict[str, Any], name: str) -> bool:
    learned = True
    for key in _FLAGS:
        flag = str(item.get(key)).lower()
        if flag in ("false", "0", "0.0"):
            learned = False
        elif flag not in ("true", "1", "1.0") and not is_blank(item.get(key)):
            raise BadRecord(
                f"{name} has {key} = {flag[:20]}, but an answer is learned whole or not at all. "
                "Make it 0 or 1"
            )
    return learned


def _joined(before: Message, call: Message) -> Message:
    """ShareGPT gives each call a message of its own, but they are one turn with the text before."""
    reasoning = "\n\n".join(filter(None, (before.reasoning, call.reasoning)))
    was_empty = not (before.content.strip() or before.calls)
    learned = call.learned and (before.learned or was_empty)
    return replace(before, calls=before.calls + call.calls, reasoning=reasoning, learned=learned)


def _with_results_paired(messages: list[Message], name: str) -> Iterator[Message]:
    """Numbers the calls. A result answers the call with its id, or else the next open one."""
    count = 0
    waiting: list[tuple[str, ToolCall]] = []  # each with the id that the record gave it
    for message in messages:
        if message.role == "tool" and waiting:
            given_ids = [given for given, _ in waiting]
            if message.call_id and any(given_ids) and message.call_id not in given_ids:
                raise BadRecord(
                    f"{name} has a result for {message.call_id!r}, but the calls before it are "
                    f"{given_ids}. Correct its tool_call_id"
                )
            _, call = waiting.pop(_index_of_call(message, waiting))
            message = replace(message, call_id=call.id, tool_name=call.name)
        elif message.role == "assistant":
            waiting = []
            for call in message.calls:
                count += 1
                waiting.append((call.id, replace(call, id=call_id(count))))
            message = replace(message, calls=tuple(call for _, call in waiting))
        yield message


def _index_of_call(result: Message, waiting: list[tuple[str, ToolCall]]) -> int:
    by_id = [i for i, (given, _) in enumerate(waiting) if given and given == result.call_id]
    by_name = [i for i, (_, call) in enumerate(waiting) if call.name == result.tool_name]
    return (by_id or by_name or [0])[0]
