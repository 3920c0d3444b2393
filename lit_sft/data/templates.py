"""Chat formats: from a record to token ids, and which of them are learned."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from jinja2 import TemplateError

from lit_sft.data.records import Record
from lit_sft.errors import UserError

IGNORE = -100
_BREAK = "\U0010fffe"  # a noncharacter: marks where text must not join up into a special token
# Some templates print today's date, which would change the data every day.
_FIXED_DATE = date(2025, 1, 1)

PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content + '\n\n' }}"
    "{% elif m.role == 'user' %}{{ '### Instruction:\n' + m.content + '\n\n### Response:\n' }}"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


@dataclass
class Sample:
    ids: list[int]
    labels: list[int]  # what to predict in place of ids[i], or IGNORE
    prompt_length: int
    truncated: bool = False


class ChatFormat(ABC):
    eos_id: int
    template: str  # in Jinja, for other tools

    def __init__(self, tokenizer: Any, specials: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        tails = (f"(?<={re.escape(s[0])})(?={re.escape(s[1:])})" for s in specials if len(s) > 1)
        self._inside_special = re.compile("|".join(tails) or "(?!)")

    @abstractmethod
    def _tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    def _definition(self) -> bytes:
        """All that decides the ids."""

    @abstractmethod
    def encode(self, record: Record) -> Sample:
        """The whole record. One with no output gives its prompt alone."""

    def fingerprint(self) -> str:
        return hashlib.sha256(self._definition()).hexdigest()

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def check_ids(self, sample: Sample, vocabulary: int, where: str) -> None:
        """Tokens can be added to a tokenizer without giving the model rows for them."""
        largest = max(sample.ids, default=0)
        if largest >= vocabulary:
            raise UserError(
                f"{where} has the token {self.tokenizer.convert_ids_to_tokens(largest)!r} (id "
                f"{largest}), but the model's vocabulary has only {vocabulary} tokens. Leave that "
                "text out, or use the tokenizer that the model was saved with."
            )

    def _guard(self, text: str) -> str:
        return self._inside_special.sub(_BREAK, text)

    def _ids(self, guarded: str) -> list[int]:
        return [token for piece in guarded.split(_BREAK) for token in self._tokenize(piece)]

    def fit(self, record: Record, limit: int, *, with_answer: bool) -> Sample | None:
        """The record in `limit` tokens, or None if it cannot fit.

        Only the article is cut: `input`, or the instruction where there is none. The oldest turns
        go if they would leave it under a quarter of the limit. Without `with_answer` the limit is
        on the prompt alone, so that a reference's length cannot show in the prompt.
        """
        part = "input" if record.input else "instruction"
        truncated = False
        while True:
            sample = self.encode(record)
            excess = (len(sample.ids) if with_answer else sample.prompt_length) - limit
            if excess <= 0:
                return replace(sample, truncated=truncated)
            truncated = True
            article = getattr(record, part)
            ids = self._ids(self._guard(article))
            keep = len(ids) - excess
            if record.history and keep < max(1, limit // 4):
                record = replace(record, history=record.history[1:])
                continue
            kept = self.decode(ids[: max(keep, 0)]).rstrip("\ufffd")
            shorter = article[: min(len(kept), len(article) - 1)]
            if not shorter:
                return None
            record = replace(record, **{part: shorter})


class BaichuanFormat(ChatFormat):
    """system, then for each turn: the user's token, question, the assistant's token, answer."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, tokenizer.role_tokens)
        self.user_id, self.assistant_id = map(tokenizer.sp_model.piece_to_id, tokenizer.role_tokens)
        self.eos_id, self.template = tokenizer.eos_token_id, tokenizer.chat_template

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer.sp_model.encode(text)

    def _definition(self) -> bytes:
        return self.tokenizer.sp_model.serialized_model_proto()

    def encode(self, record: Record) -> Sample:
        ids = self._ids(self._guard(record.system))
        labels = [IGNORE] * len(ids)
        turns = [*record.history, (record.question, record.output)]
        for turn, (question, answer) in enumerate(turns):
            prompt = [self.user_id, *self._ids(self._guard(question)), self.assistant_id]
            reply = self._ids(self._guard(answer or ""))
            prompt_length = len(ids) + len(prompt)
            ids += prompt + reply
            # No EOS stands between turns, so it is learned where the next turn begins.
            labels += [self.eos_id if turn else IGNORE] + [IGNORE] * (len(prompt) - 1) + reply
        end = [] if record.output is None else [self.eos_id]
        return Sample(ids + end, labels + end, prompt_length)


class TemplateFormat(ChatFormat):
    """The tokenizer's own chat template, or a plain one if it has none."""

    def __init__(self, tokenizer: Any) -> None:
        specials = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        super().__init__(tokenizer, specials | set(tokenizer.all_special_tokens))
        self.template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        # One trial turn shows what the template puts before an answer, and what ends it.
        question = {"role": "user", "content": "Q"}
        answer = {"role": "assistant", "content": _BREAK}
        before, _, after = self._render([question, answer], prompt=False).partition(_BREAK)
        prompt = self._render([question])
        lead = before[len(prompt) :] if before.startswith(prompt) else ""
        # White space is tokenised with the answer's first word. Anything else is prompt.
        self._answer_start = lead if lead.isspace() else ""
        self._prompt_end = "" if lead.isspace() else lead
        closing = tokenizer.convert_ids_to_tokens(self._tokenize(after.strip())[:1])
        end = closing[0] if closing and closing[0] in specials else tokenizer.eos_token
        if end is None:
            raise UserError("The tokenizer has no EOS token. Set eos_token in its config.")
        self.eos_id = tokenizer.convert_tokens_to_ids(end)

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _definition(self) -> bytes:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        return json.dumps([rules, self.template, self.tokenizer.special_tokens_map]).encode()

    def _render(self, messages: list[dict[str, str]], prompt: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=prompt,
                enable_thinking=False,
                strftime_now=_FIXED_DATE.strftime,
            )
        except TemplateError as error:
            raise UserError(
                f"The model's chat template refuses a record: {error}. Change the records to "
                "suit it, for example by moving `system` into `instruction`."
            ) from error

    def _turn(self, messages: list[dict[str, str]], answer: str | None) -> tuple[list[int], ...]:
        text = self._render(messages) + self._prompt_end
        prompt = self._ids(text)
        if answer is None:
            return prompt, []
        answer = self._answer_start + self._guard(answer)
        # Some tokenizers put a space before any text, so the answer is read in its context.
        whole = self._ids(text + answer)
        reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._ids(answer)
        return prompt, [*reply, self.eos_id]

    def encode(self, record: Record) -> Sample:
        messages, turns = [], []
        if record.system:
            messages.append({"role": "system", "content": self._guard(record.system)})
        for question, answer in [*record.history, (record.question, record.output)]:
            messages.append({"role": "user", "content": self._guard(question)})
            turns.append(self._turn(messages, answer))
            messages.append({"role": "assistant", "content": self._guard(answer or "")})
        ids = turns[-1][0] + turns[-1][1]
        labels = [IGNORE] * len(ids)
        for prompt, reply in turns:
            # An earlier answer is learned where the template has left it as it would be generated.
            end = len(prompt) + len(reply)
            if ids[: end - 1] == (prompt + reply)[:-1]:
                labels[len(prompt) : end] = reply
        return Sample(ids, labels, len(turns[-1][0]))


def chat_format(tokenizer: Any) -> ChatFormat:
    native = hasattr(tokenizer, "role_tokens")
    return BaichuanFormat(tokenizer) if native else TemplateFormat(tokenizer)
