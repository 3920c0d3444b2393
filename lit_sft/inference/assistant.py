"""`Assistant`: generating answers from Python or from `lit_sft chat`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch

from lit_sft.console import log
from lit_sft.data.chat.replies import Reply
from lit_sft.data.records.record import BadRecord, Message, Record
from lit_sft.data.records.values import as_text
from lit_sft.data.sample import Sample
from lit_sft.errors import UserError, require
from lit_sft.inference.constraints.grammar import AnswerForm, may_reason
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.model_source import ModelSource, OptionalPath
from lit_sft.inference.request import Request, record_seed
from lit_sft.inference.token_bytes import token_text
from lit_sft.inference.transcript import Transcript
from lit_sft.inference.variant import read_messages
from lit_sft.models.generation import Generation

Messages = Sequence[Mapping[str, Any]]  # in OpenAI's format
Prompt = str | Messages
ByChoice = dict[str, float]


@dataclass
class Token:
    """A token with its log-probability under the model, before any penalty or constraint."""

    id: int
    text: str
    logprob: float
    top: list["Token"]  # the likeliest tokens at its position


@dataclass
class Completion:
    """An answer from `Assistant.complete`. Its `tokens` include those of the reasoning."""

    text: str
    reasoning: str
    is_cut_off: bool
    tokens: list[Token]


class Assistant:
    """Generates answers on one device, from a run, or from a `model` and an optional `adapter`.

    Args:
        run: The run's folder. By default the latest.
        ckpt_path: `best`, `last` or a file, in place of what the run has last saved.
        device: By default a GPU, if there is one.
        precision: 32-true, bf16-mixed or 16-mixed. By default the same as for training.
        model: A base model or an export, as a folder or a hub name.
        adapter: A PEFT adapter. By default it is applied to the base model that it names.
    """

    def __init__(
        self,
        run: OptionalPath = None,
        *,
        ckpt_path: str | None = None,
        device: str | None = None,
        precision: str | None = None,
        model: OptionalPath = None,
        adapter: OptionalPath = None,
    ) -> None:
        source = ModelSource.resolve(run, ckpt_path, model, adapter)
        self._model = LoadedModel(source, device, precision)
        (self._variant,) = self._model.variants
        self._engine: Engine | None = None  # kept, so that a dialogue's next turn reuses its cache
        self._lock = threading.RLock()

    @overload
    def generate(self, instruction: Prompt, input: str = "", **options: Any) -> str: ...
    @overload
    def generate(
        self, instruction: Sequence[Prompt], input: str = "", **options: Any
    ) -> list[str]: ...

    def generate(
        self,
        instruction: Prompt | Sequence[Prompt],
        input: str = "",
        *,
        history: Sequence[tuple[str, str]] = (),
        system: str = "",
        on_text: Callable[[str], object] | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        seed: int | None = None,
        **decoding: Any,
    ) -> str | list[str]:
        """The answer to a record with these fields. The run's `data.instruction` goes before it.

        Args:
            instruction: The question, or what to do with `input`; or messages in OpenAI's format.
                Several prompts in a list are generated together, and give a list of answers.
            input: The text to work on. It is cut if it does not fit into the model's context.
            history: Earlier questions and their answers.
            system: The system text.
            on_text: Called with each new piece of the answer.
            on_reasoning: Called with each new piece of the reasoning, which is not returned.
            tools: Their definitions, in OpenAI's format. A call is returned as the model's text.
            seed: For sampling. By default it is drawn from torch's random numbers.
            decoding: Any of `model.generation`'s keys, in place of the run's.
        """
        completions = self.complete(
            instruction,
            input,
            top_logprobs=None,
            history=history,
            system=system,
            on_text=on_text,
            on_reasoning=on_reasoning,
            tools=tools,
            seed=seed,
            **decoding,
        )
        if isinstance(completions, Completion):
            return completions.text
        return [completion.text for completion in completions]

    @overload
    def complete(self, instruction: Prompt, input: str = "", **options: Any) -> Completion: ...
    @overload
    def complete(
        self, instruction: Sequence[Prompt], input: str = "", **options: Any
    ) -> list[Completion]: ...

    def complete(
        self,
        instruction: Prompt | Sequence[Prompt],
        input: str = "",
        *,
        top_logprobs: int | None = 0,
        history: Sequence[tuple[str, str]] = (),
        system: str = "",
        on_text: Callable[[str], object] | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        seed: int | None = None,
        **decoding: Any,
    ) -> Completion | list[Completion]:
        """Like `generate`, but an answer comes with its reasoning and its log-probabilities.

        Args:
            top_logprobs: How many of the likeliest tokens to give at each position. With None, no
                log-probabilities are computed.
        """
        settings = self._variant.settings.generation.changed(**decoding)
        if top_logprobs is not None:
            size = self._variant.encoder.vocabulary
            require(0 <= top_logprobs <= size, f"top_logprobs must be from 0 to {size}.")
            require(settings.num_beams == 1, "Beams have no log-probabilities. Pass num_beams=1.")
        prompts = self._prompts(instruction, input, history, system, tools, settings)
        streams = bool(on_text or on_reasoning)
        require(
            _is_single(instruction) or not streams,
            "on_text and on_reasoning need a single prompt. Give only one.",
        )

        def on_piece(piece: Reply) -> None:
            if on_reasoning and piece.reasoning:
                on_reasoning(piece.reasoning)
            if on_text and piece.text:
                on_text(piece.text)

        done = self._complete(prompts, settings, seed, top_logprobs, on_piece if streams else None)
        return done[0] if _is_single(instruction) else done

    @overload
    def probabilities(self, instruction: Prompt, input: str = "", **options: Any) -> ByChoice: ...
    @overload
    def probabilities(
        self, instruction: Sequence[Prompt], input: str = "", **options: Any
    ) -> list[ByChoice]: ...

    def probabilities(
        self,
        instruction: Prompt | Sequence[Prompt],
        input: str = "",
        *,
        history: Sequence[tuple[str, str]] = (),
        system: str = "",
        seed: int | None = None,
        **decoding: Any,
    ) -> ByChoice | list[ByChoice]:
        """The probability of each of `choices` as the entire answer, given that it is one of them.

        The arguments are `generate`'s. A model that reasons writes its reasoning first.
        """
        variant = self._variant
        settings = variant.settings.generation.changed(**decoding)
        choices, thinks = settings.choices or [], variant.settings.thinks
        require(choices, "probabilities needs the possible answers. Pass choices=[...].")
        prompts = self._prompts(instruction, input, history, system, (), settings)
        reasonings = [""] * len(prompts)
        if any(may_reason(variant.format, sample.ids, thinks) for _, sample in prompts):
            reasonings = [each.reasoning for each in self._complete(prompts, settings, seed)]

        def with_answer(record: Record, choice: str, reasoning: str) -> Sample:
            """The sequence that training would make of this answer, with its end token."""
            answer = Message("assistant", choice, reasoning=reasoning, learned=True)
            *_, last = variant.format.answers(Record((*record.messages[:-1], answer)), thinks)
            require(
                len(last.inputs) <= self._model.context,
                f"With the choice {choice[:80]!r}, a prompt exceeds the context. Shorten it.",
            )
            return last

        requests = [
            variant.request(with_answer(record, choice, reasoning), settings, 0, only_scores=True)
            for (record, _), reasoning in zip(prompts, reasonings, strict=True)
            for choice in choices
        ]
        self._run(requests, settings)
        logprobs = torch.tensor([-request.losses.double().sum() for request in requests])
        rows = logprobs.view(-1, len(choices)).softmax(1).tolist()
        results = [dict(zip(choices, row, strict=True)) for row in rows]
        return results[0] if _is_single(instruction) else results

    def _prompts(
        self,
        instruction: Any,
        input_text: str,
        history: Sequence[tuple[str, str]],
        system: str,
        tools: Sequence[Mapping[str, Any]],
        settings: Generation,
    ) -> list[tuple[Record, Sample]]:
        """Each prompt's record and tokens, cut to fit the model's context."""
        if isinstance(instruction, Mapping):  # a lone message
            instruction = [instruction]
        earlier = [Message("system", system)]
        for question, answer in history:
            earlier += [Message("user", question), Message.answer(answer)]
        is_single, prompts = _is_single(instruction), []
        for index, prompt in enumerate([instruction] if is_single else instruction):
            name = "The prompt" if is_single else f"Prompt {index}"
            try:
                record = self._variant.record(earlier + _messages(prompt, input_text), list(tools))
                prompts.append(self._fit_to_context(record, settings, name))
            except BadRecord as error:
                raise UserError(f"{name} cannot be made: {error.message}.") from error
        return prompts

    def _complete(
        self,
        prompts: list[tuple[Record, Sample]],
        settings: Generation,
        seed: int | None,
        top_logprobs: int | None = None,
        on_piece: Callable[[Reply], object] | None = None,
    ) -> list[Completion]:
        variant, transcripts = self._variant, []
        if seed is None:
            seed = int(torch.randint(2**32, ())) if settings.do_sample else 0
        for index, (record, sample) in enumerate(prompts):
            request = variant.request(sample, settings, record_seed(seed, index))
            request.top_logprobs = top_logprobs
            form, thinks = AnswerForm.of(settings, record.tools), variant.settings.thinks
            require(
                form.is_free or settings.num_beams == 1,
                "Beam search cannot enforce a strict tool's schema. Pass num_beams=1.",
            )
            request.constraint = variant.constrainer.constraint(form, sample.ids, thinks)
            transcripts.append(Transcript(variant.format, request, on_piece))

        self._run([transcript.request for transcript in transcripts], settings)
        if cut_off := [t.request for t in transcripts if t.request.finish_reason == "length"]:
            log.warning(
                f"{len(cut_off):,} answer(s) were cut off after {cut_off[0].max_tokens:,} tokens. "
                "A larger max_new_tokens allows more, up to the model's context."
            )
        return list(map(self._completion, transcripts))

    def _completion(self, transcript: Transcript) -> Completion:
        def text(token: int) -> str:
            return token_text(self._variant.constrainer.token_bytes[token])

        reply, request = transcript.finish(), transcript.request
        tokens = [
            Token(token, text(token), logprob, [Token(i, text(i), own, []) for i, own in top])
            for token, logprob, top in request.scores[: len(request.tokens)]
        ]
        return Completion(reply.text, reply.reasoning, request.finish_reason == "length", tokens)

    def _fit_to_context(
        self, record: Record, settings: Generation, name: str
    ) -> tuple[Record, Sample]:
        variant, context = self._variant, self._model.context
        max_prompt = context - min(settings.token_limit, context // 4)
        fitted = variant.encoder.prompt(record, max_prompt, variant.settings.thinks)
        if fitted is None:
            raise UserError(
                f"{name} is over {max_prompt} tokens even with its text cut. Shorten it."
            )
        truncated, sample = fitted
        variant.encoder.check_ids([sample.ids], name)
        if truncated is not record:
            log.warning(
                f"{name} was cut to {max_prompt} tokens: old turns first, then the question."
            )
        return fitted

    def _run(self, requests: list[Request], settings: Generation) -> None:
        with self._lock:
            # Keep the engine only after a success: an error or Ctrl-C may interrupt a pass.
            engine, self._engine = self._engine, None
            if engine is None or not isinstance(engine, engine_class(self._model.lm, settings)):
                engine = self._model.new_engine(settings)
            engine.run(requests)
            self._engine = engine


def _is_single(prompts: Any) -> bool:
    return isinstance(prompts, str | Mapping) or _is_messages(prompts)


def _is_messages(value: Any) -> bool:
    return isinstance(value, Sequence) and bool(value) and isinstance(value[0], Mapping)


def _messages(prompt: Any, input_text: str) -> list[Message]:
    if isinstance(prompt, str):
        return [Message.question(as_text(prompt, "instruction"), as_text(input_text, "input"))]
    if not _is_messages(prompt):
        raise BadRecord("it is neither a text nor a list of messages. Give one of those")
    if input_text:
        raise BadRecord("messages take no `input`. Put it into the last question")
    return read_messages(prompt)
