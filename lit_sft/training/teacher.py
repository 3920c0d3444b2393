"""A teacher: finding it, checking that it suits the student, and running it before a step's passes.

Each device holds the entire teacher, frozen. It leaves only the input of its head on a step's
examples. The loss then computes both models' logits from those, a few rows at a time.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from lit_sft import checksums, files
from lit_sft.console import log
from lit_sft.data import cache_folder
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.template import PLAIN_TEMPLATE
from lit_sft.data.records.record import Message, Record
from lit_sft.data.sample import Example, TeacherOutput
from lit_sft.errors import UserError, require
from lit_sft.inference import loaded
from lit_sft.inference.model_source import ModelSource
from lit_sft.memory.budget import TeacherMemory
from lit_sft.memory.estimate import ModelShape
from lit_sft.memory.tracing import Tracer
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.precision import dtype_for_model
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import context_length, load_config
from lit_sft.models.pretrained.vocabulary import Vocabulary, new_tokens_of
from lit_sft.objectives import Objective
from lit_sft.ops import cpu_matmul
from lit_sft.ops.kernels import KernelChoice
from lit_sft.training.job_data import JobData

_PROBE = Record((Message("system", "Be brief."), Message("user", "Why?"), Message.answer("So.")))


@dataclass(frozen=True)
class TeacherSource:
    """A teacher whose base weights are not loaded yet."""

    name: str  # as the user has given it
    origin: ModelSource

    @classmethod
    def of(cls, objective: Objective, kernels: KernelChoice) -> Self:
        assert objective.teacher is not None
        try:
            origin = ModelSource.at(objective.teacher)
        except UserError as error:
            raise UserError(f"model.objective.teacher cannot be used. {error}") from error
        quantization = objective.teacher_quantization or origin.settings.quantization
        settings = replace(origin.settings, quantization=quantization)
        return cls(objective.teacher, replace(origin, settings=settings, kernels=kernels))

    @cached_property
    def context(self) -> int:
        return context_length(load_config(self.origin.source))

    @cached_property
    def vocabulary(self) -> int:
        """The rows of its embedding, including any that no token has."""
        return Vocabulary.of(self.origin.source, (), self.origin.trained).size

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the teacher's weights, wherever they are stored."""
        trained = self.origin.trained
        return checksums.digest(
            [Base(self.origin.source).fingerprint, trained and trained.digest()]
        )[:16]

    def dtype(self, of_student: torch.dtype, device: torch.device) -> torch.dtype:
        """The student's dtype, unless that is fp16 and the teacher's family overflows in it."""
        if of_student == torch.float16 and device.type == "cuda":
            return dtype_for_model(self.origin.source, None, device.type)
        return of_student

    def memory_on(self, device: torch.device, of_student: torch.dtype) -> TeacherMemory:
        """What the teacher adds to that device's memory. No weights are read."""
        build = partial(
            loaded.build_frozen, self.origin, self.dtype(of_student, device), preview=True
        )
        lm = build()
        return TeacherMemory(ModelShape.of(lm), Tracer(build, device), self.vocabulary)

    def check_files(self) -> None:
        """Check the teacher's weight files, and download them if need be."""
        loaded.build_frozen(self.origin, torch.float32).loader.check_files()

    # The teacher reads the student's token ids. If those meant something else to it, the student
    # would learn nonsense without any error.

    def check(self, data: JobData, student: str) -> None:
        trained, settings = self.origin.trained, self.origin.settings
        new_tokens = new_tokens_of(trained.config) if trained else ()
        own = load_chat_format(self.origin.source, settings.chat_template, new_tokens)
        self._check_tokens(own, data.format, student)
        self._check_length(data)
        if data.only_text("train"):
            return
        if data.settings.training_data.chat_template is None:  # otherwise the user has chosen
            self._check_template(own, data.format, student)
        if settings.instruction:
            self._check_instruction(settings.instruction, data)

    def _check_tokens(self, own: ChatFormat, other: ChatFormat, student: str) -> None:
        ours, theirs = own.tokenizer.get_vocab(), other.tokenizer.get_vocab()
        if ours == theirs:
            return
        token, _ = min(ours.items() ^ theirs.items(), key=lambda item: item[::-1])
        ids = [f"the id {each[token]}" if token in each else "no id" for each in (ours, theirs)]
        raise UserError(
            f"The teacher {self.name} has another tokenizer than {student}, so their probabilities "
            f"cannot be compared: {token!r} has {ids[0]} there, and {ids[1]} here. Train on the "
            "teacher's answers instead:\n"
            f"  lit_sft predict {self._options_to_predict()} --data.predict PROMPTS\n"
            f"  lit_sft fit --model.name_or_path {shlex.quote(student)} --data.train PREDICTIONS "
            """--data.columns '{"output": "predict"}'\n"""
            "PREDICTIONS is the file that the first command names when it ends."
        )

    def _options_to_predict(self) -> str:
        if ModelSource.is_checkpoint(self.name):
            return shlex.join(["--ckpt_path", self.name])
        if ModelSource.is_run(self.name):
            return shlex.join(["--run", self.name])
        weights = ["--model.adapter", self.name] if self.origin.trained else ["--base"]
        return shlex.join(["--model.name_or_path", self.origin.source, *weights])

    def _check_length(self, data: JobData) -> None:
        longest = max(
            max(split.column("longest").max(), split.column("prompt_length").max() + 1)
            for split in data.splits.values()
        )
        require(
            longest <= self.context,
            f"The teacher takes {self.context:,} tokens, and the longest record has {longest:,}. "
            f"Pass --data.max_length {self.context * 3 // 4}, which cuts the longer ones.",
        )

    def _check_template(self, own: ChatFormat, other: ChatFormat, student: str) -> None:
        """A base model has no template of its own, and reads any."""
        is_base = own.template.source == PLAIN_TEMPLATE and not self.origin.trained
        if is_base or list(own.answers(_PROBE)) == list(other.answers(_PROBE)):
            return
        with cache_folder.writing() as folder:
            path = folder / f"template-{checksums.digest(own.template.source)[:8]}.jinja"
            files.write(path, own.template.source)
        raise UserError(
            f"The teacher {self.name} has another chat template than {student}. It would get "
            "prompts that it was never trained on, and might teach another way to end an answer. "
            f"To train the student with the teacher's template, pass --data.chat_template {path}"
        )

    def _check_instruction(self, instruction: str, data: JobData) -> None:
        """The records may contain the text themselves, or the user may have chosen another."""
        if any(source.instruction is not None for source in data.settings.sources.named("train")):
            return
        train = data.splits["train"]
        messages = (each for row in range(len(train)) for each in train.record(row).messages)
        require(
            any(instruction.strip() in message.content for message in messages),
            f"The teacher {self.name} was trained with an instruction that no training record has, "
            "so it would not know its task. Pass --data.instruction "
            f"{shlex.quote(instruction)}. To distil without it, pass --data.instruction ''.",
        )


class Teacher:
    """A teacher that is loaded on one device."""

    def __init__(
        self, source: TeacherSource, device: torch.device, of_student: torch.dtype
    ) -> None:
        self._device = device
        self._lm = lm = loaded.load(source.origin, device, source.dtype(of_student, device))
        self._width = lm.head.weight.size(1)
        four_bit = ", in four bits" if lm.four_bit else ""
        # The fingerprint is taken now, since the files may change before the first checkpoint.
        weights = f"{lm.frozen_size:,} parameters{four_bit}, fingerprint {source.fingerprint}"
        log.info(f"The teacher is {source.name}: {weights}")

    @torch.no_grad()
    def annotate(self, examples: Sequence[Example], group: dist.ProcessGroup | None = None) -> None:
        """Set each example's `teacher`. The ranks of `group` must all pass the same examples. They
        then share the work, which makes this a collective."""
        counts = [example.sequences[0].answer_tokens for example in examples]
        if not counts:
            return
        hidden = torch.zeros(sum(counts), self._width, dtype=self._lm.dtype, device=self._device)
        rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        first, end = (len(examples) * n // ranks for n in (rank, rank + 1))
        # A model that cannot be packed takes one sequence at a time, without padding.
        size = 1 if self._lm.why_unpacked else max(1, end - first)
        for start in range(first, end, size):
            rows = slice(sum(counts[:start]), sum(counts[: start + size]))
            hidden[rows] = self._head_inputs(examples[start : start + size])
        if group:
            dist.all_reduce(hidden, group=group)
        for example, own in zip(examples, hidden.split(counts), strict=True):
            example.teacher = TeacherOutput(own, self._lm.logits_of)

    def _head_inputs(self, examples: Sequence[Example]) -> Tensor:
        pack = self._lm.pack([example.sequences[0] for example in examples])
        with cpu_matmul.at_full_speed(self._device, self._lm.dtype):
            return self._lm.head_inputs(pack.to(self._device))
