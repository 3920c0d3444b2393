"""Loading a run's model to answer with, from Python or `lit_sft chat`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from transformers.generation import BaseStreamer

from lit_sft import cards
from lit_sft.console import log
from lit_sft.data.packing import pack
from lit_sft.data.records import Record
from lit_sft.data.templates import ChatFormat, chat_format
from lit_sft.errors import UserError
from lit_sft.inference.decoding import generate
from lit_sft.models.building import build_model, choose_kernels, load_model
from lit_sft.models.generation import Generation, stop_tokens
from lit_sft.models.lora import Lora
from lit_sft.models.precision import default_device, dtype_of
from lit_sft.models.source import context_length, load_tokenizer, vocabulary_size
from lit_sft.storage.tuned import Tuned


class Assistant:
    """A run's base model with its adapter, on one device.

    Args:
        run: The run's folder. By default the latest.
        ckpt_path: `best`, `last` or a file, in place of the run's adapter.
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
        name, adapter = tuned.base.source, tuned.adapter
        self._format = chat_format(load_tokenizer(name))
        self._stop = stop_tokens(name, self._format.eos_id)
        self._decoding = asdict(tuned.generation)
        self._instruction = tuned.instruction
        self._lm = build_model(
            name, Lora(dropout=0), adapter, dtype, tuned.quantization, tuned.kernels
        )
        choose_kernels(self._lm, self._device)
        load_model(self._lm, self._device, adapter.tensors)
        self._lm.eval()

    def generate(
        self,
        instruction: str,
        input: str = "",
        *,
        history: Sequence[tuple[str, str]] = (),
        system: str = "",
        on_text: Callable[[str], object] | None = None,
        **decoding: Any,
    ) -> str:
        """The answer to a record with these fields. The run's `data.instruction` goes before it.

        Args:
            instruction: The question, or what to do with `input`.
            input: The article. It is cut if the model cannot take it all.
            history: Earlier questions and their answers.
            system: The system text.
            on_text: Called with each new piece of the answer.
            decoding: Any of `model.generation`'s keys, in place of the run's.
        """
        settings = Generation(**self._decoding | decoding)
        if self._instruction is not None:
            instruction, input = self._instruction, Record(instruction, input).question
        record = Record(instruction, input, None, system, tuple(history))
        context = context_length(self._lm.config)
        room = context - min(settings.max_new_tokens, context // 4)
        sample = self._format.fit(record, room, with_answer=False)
        if sample is None:
            raise UserError(f"The prompt is over {room} tokens even with its text cut. Shorten it.")
        self._format.check_ids(sample, vocabulary_size(self._lm.config), "The prompt")
        if sample.truncated:
            log.warning(f"The prompt was cut to {room} tokens: old turns first, then the text.")
        stream = _Stream(self._format, self._stop, on_text) if on_text else None
        live = stream if settings.num_beams == 1 else None  # the best beam is known only at the end
        prompt = pack([sample]).to(self._device)
        (tokens,), _ = generate(self._lm, prompt, settings, self._stop, streamer=live)
        answer = self._format.decode(tokens)
        if stream:
            stream.send(answer)
        return answer


class _Stream(BaseStreamer):
    """A streamer for transformers. It holds back a character of which only a part has come."""

    def __init__(self, form: ChatFormat, stop: list[int], on_text: Callable[[str], object]) -> None:
        self.form, self.stop, self.on_text = form, stop, on_text
        self.tokens: list[int] = []
        self.sent = 0

    def put(self, ids: Tensor) -> None:
        if ids.dim() == 1 and int(ids) not in self.stop:  # the prompt comes first, as a matrix
            self.tokens.append(int(ids))
            self.send(self.form.decode(self.tokens).rstrip("\ufffd"))

    def send(self, text: str) -> None:
        if len(text) > self.sent:
            self.on_text(text[self.sent :])
            self.sent = len(text)

    def end(self) -> None:
        """The caller sends the rest."""
