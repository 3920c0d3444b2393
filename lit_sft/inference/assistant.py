"""`Assistant`: generating answers from Python or from `lit_sft chat`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, overload

import torch

from lit_sft.console import log
from lit_sft.data.chat.replies import Reply
from lit_sft.data.records.record import BadRecord, Message, Record
from lit_sft.data.records.values import as_text
from lit_sft.data.sample import Sample
from lit_sft.errors import UserError, require
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.inference.loaded import LoadedModel, ModelSource, OptionalPath, read_messages
from lit_sft.inference.request import Request, record_seed
from lit_sft.inference.transcript import Transcript
from lit_sft.models.generation import GREEDY, Generation

Messages = Sequence[Mapping[str, Any]]  # in OpenAI's format
Prompt = str | Messages


class Assistant:
    """A model on one device: a run's, or else `model` with or without an `adapter`.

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
        if decoding.get("do_sample") is False:
            decoding = GREEDY | decoding
        settings = Generation(**asdict(self._model.settings.generation) | decoding)
        if isinstance(instruction, Mapping):  # a lone message
            instruction = [instruction]
        is_single = isinstance(instruction, str) or _is_messages(instruction)
        prompts: list[Any] = [instruction] if is_single else list(instruction)
        streams = bool(on_text or on_reasoning)
        require(
            is_single or not streams,
            "on_text and on_reasoning need a single prompt. Give only one.",
        )
        if seed is None:
            seed = int(torch.randint(2**32, ())) if settings.do_sample else 0

        def on_piece(piece: Reply) -> None:
            if on_reasoning and piece.reasoning:
                on_reasoning(piece.reasoning)
            if on_text and piece.text:
                on_text(piece.text)

        earlier = [Message("system", system)]
        for question, answer in history:
            earlier += [Message("user", question), Message.answer(answer)]
        transcripts = []
        for index, prompt in enumerate(prompts):
            name = "The prompt" if is_single else f"Prompt {index}"
            try:
                record = self._model.record(earlier + _messages(prompt, input), list(tools))
                sample = self._fit_to_context(record, settings, name)
            except BadRecord as error:
                raise UserError(f"{name} cannot be made: {error.message}.") from error
            request = Request(sample, settings, record_seed(seed, index))
            transcripts.append(
                Transcript(self._model.format, request, on_piece if streams else None)
            )

        self._run([transcript.request for transcript in transcripts], settings)
        answers = [transcript.finish().text for transcript in transcripts]
        if cut_off := [t.request for t in transcripts if t.request.finish_reason == "length"]:
            log.warning(
                f"{len(cut_off):,} answer(s) were cut off after {cut_off[0].max_tokens:,} tokens. "
                "A larger max_new_tokens allows more, up to the model's context."
            )
        return answers[0] if is_single else answers

    def _fit_to_context(self, record: Record, settings: Generation, name: str) -> Sample:
        model = self._model
        max_prompt = model.context - min(settings.token_limit, model.context // 4)
        fitted = model.encoder.prompt(record, max_prompt, model.settings.thinks)
        if fitted is None:
            raise UserError(
                f"{name} is over {max_prompt} tokens even with its text cut. Shorten it."
            )
        truncated, sample = fitted
        model.encoder.check_ids([sample.ids], name)
        if truncated is not record:
            log.warning(
                f"{name} was cut to {max_prompt} tokens: old turns first, then the question."
            )
        return sample

    def _run(self, requests: list[Request], settings: Generation) -> None:
        with self._lock:
            # Keep the engine only after a success: an error or Ctrl-C may interrupt a pass.
            engine, self._engine = self._engine, None
            if engine is None or not isinstance(engine, engine_class(self._model.lm, settings)):
                engine = self._model.new_engine(settings)
            engine.run(requests)
            self._engine = engine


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
