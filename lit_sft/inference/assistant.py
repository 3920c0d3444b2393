"""Loading a run's model to answer with, from Python or `lit_sft chat`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from transformers.generation import BaseStreamer

from lit_sft import cards
from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.replies import Reply
from lit_sft.data.encoder import Encoder
from lit_sft.data.layouts import with_instruction
from lit_sft.data.packing import pack
from lit_sft.data.records import BadRecord, Message, Record
from lit_sft.data.sample import Sample
from lit_sft.errors import UserError
from lit_sft.inference.decoding import generate, has_stopped
from lit_sft.models.building import build_tuned, choose_kernels, load_model
from lit_sft.models.generation import Generation, stop_tokens
from lit_sft.models.precision import default_device, dtype_of
from lit_sft.models.source import context_length, vocabulary_size
from lit_sft.storage.tuned import Tuned


class Assistant:
    """A run's tuned model, on one device.

    Args:
        run: The run's folder. By default the latest.
        ckpt_path: `best`, `last` or a file, in place of what the run has last saved.
        device: By default a GPU, if there is one.
        precision: 32-true, bf16-mixed or 16-mixed. By default as for training on that device.
    """

    def __init__(
        self,
        run: str | PathLike[str] | None = None,
        *,
        ckpt_path: str | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> None:
        self._device = torch.device(device or default_device())
        if device is None:
            cards.warn_of_unused_cards()
        if self._device.type == "cuda":
            cards.check_driver()
            cards.check_cards([self._device])
        dtype = dtype_of(precision, self._device.type)
        tuned = Tuned.open(None if run is None else str(run), ckpt_path)
        name, trained = tuned.base.source, tuned.trained
        self._format = tuned.chat_format()
        self._thinks = tuned.thinks
        self._stop = stop_tokens(name, self._format.eos_id)
        self._decoding = asdict(tuned.generation)
        self._instruction = tuned.instruction
        self._lm = build_tuned(name, trained, dtype, tuned.quantization, tuned.kernels)
        choose_kernels(self._lm, self._device)
        load_model(self._lm, self._device, trained.tensors)
        self._lm.eval()

    def generate(
        self,
        instruction: str,
        input: str = "",
        *,
        history: Sequence[tuple[str, str]] = (),
        system: str = "",
        on_text: Callable[[str], object] | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        **decoding: Any,
    ) -> str:
        """The answer to a record with these fields. The run's `data.instruction` goes before it.

        Args:
            instruction: The question, or what to do with `input`.
            input: The article. It is cut if the model cannot take it all.
            history: Earlier questions and their answers.
            system: The system text.
            on_text: Called with each new piece of the answer.
            on_reasoning: The same for its reasoning, which is no part of what is returned.
            decoding: Any of `model.generation`'s keys, in place of the run's.
        """
        settings = Generation(**self._decoding | decoding)
        messages = [Message("system", system)] if system else []
        for question, answer in history:
            messages += [Message("user", question), Message.answer(answer)]
        messages.append(Message.question(instruction, input))
        if self._instruction is not None:
            messages = with_instruction(messages, self._instruction)
        sample = self._prompt(Record((*messages, Message("assistant", ""))), settings)

        stream = _Stream(self._format, sample.ids, self._stop, on_text, on_reasoning)
        # The best beam is known only at the end.
        is_live = (on_text or on_reasoning) and settings.num_beams == 1
        prompt = pack([sample]).to(self._device)
        streamer = stream if is_live else None
        (tokens,), _ = generate(self._lm, prompt, settings, self._stop, streamer=streamer)
        finished = has_stopped(self._lm, settings, sample.ids, tokens)
        reply = self._format.read(tokens, sample.ids, finished)
        stream.send(reply)
        return reply.text

    def _prompt(self, record: Record, settings: Generation) -> Sample:
        context = context_length(self._lm.config)
        room = context - min(settings.max_new_tokens, context // 4)
        encoder = Encoder(self._format, room, context, vocabulary_size(self._lm.config))
        try:
            fitted = encoder.prompt(record, room, self._thinks)
        except BadRecord as fault:
            raise UserError(f"The prompt cannot be made: {fault}.") from fault
        if fitted is None:
            raise UserError(f"The prompt is over {room} tokens even with its text cut. Shorten it.")
        cut, sample = fitted
        encoder.check_ids([sample.ids], "The prompt")
        if cut is not record:
            log.warning(f"The prompt was cut to {room} tokens: old turns first, then the text.")
        return sample


@dataclass
class _Stream(BaseStreamer):
    """A streamer for transformers. It holds back a character or tag of which a part has come."""

    form: ChatFormat
    prompt: list[int]
    stop: list[int]
    on_text: Callable[[str], object] | None
    on_reasoning: Callable[[str], object] | None
    tokens: list[int] = field(default_factory=list)
    sent: Reply = field(default=Reply(""))

    def put(self, ids: Tensor) -> None:
        if ids.dim() == 1 and int(ids) not in self.stop:  # the prompt comes first, as a matrix
            self.tokens.append(int(ids))
            self.send(self.form.read_so_far(self.tokens, self.prompt))

    def send(self, reply: Reply) -> None:
        if self.on_reasoning and (piece := reply.reasoning[len(self.sent.reasoning) :]):
            self.on_reasoning(piece)
        if self.on_text and (piece := reply.text[len(self.sent.text) :]):
            self.on_text(piece)
        self.sent = Reply(
            max(self.sent.text, reply.text, key=len),
            max(self.sent.reasoning, reply.reasoning, key=len),
        )

    def end(self) -> None:
        """The caller sends the rest."""
