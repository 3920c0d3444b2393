"""Agarwal et al., On-Policy Distillation of Language Models (2024)."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import get_args

import torch
from torch import Tensor

from lit_sft.data.records.record import RecordKind
from lit_sft.errors import at_least, one_of, require
from lit_sft.metrics.names import DIVERGENCE
from lit_sft.models.nn.answers import Answers
from lit_sft.models.quantization import Quantization
from lit_sft.objectives.base import Objective, ScoreTensors


@dataclass
class Distill(Objective):
    """Distillation: at each answer token, the model learns a teacher's entire distribution.

    Args:
        teacher: A model, an adapter, a run or a checkpoint. It must have the student's tokenizer.
        beta: 0 is KL(teacher ‖ student), and 1 is KL(student ‖ teacher). Between them lies the
            Jensen-Shannon divergence, in whose average the teacher has this weight.
        on_policy: The share of the records whose answers the student writes itself. With 1, the
            records need no answers.
        temperature: Divides both models' logits. The student also writes at this temperature.
        teacher_quantization: nf4 keeps the teacher's layers in four bits.
    """

    scores = MappingProxyType({DIVERGENCE: False})
    goal = DIVERGENCE
    monitor = f"val/{DIVERGENCE}"

    teacher: str | None = None
    beta: float = 0.0
    on_policy: float = 0.0
    temperature: float = 1.0
    teacher_quantization: Quantization | None = None

    def __post_init__(self) -> None:
        key = "model.objective"
        require(self.teacher, f"Distill needs a teacher. Set {key}.teacher to a model or a run.")
        self.teacher = os.fspath(self.teacher or "")
        for name, value in (("beta", self.beta), ("on_policy", self.on_policy)):
            require(0 <= value <= 1, f"{key}.{name} is {value}. Set it from 0 to 1.")
        at_least(1e-3, key, temperature=self.temperature)
        kinds = (None, *get_args(Quantization))
        one_of(kinds, key, teacher_quantization=self.teacher_quantization)

    @property
    def learns_from(self) -> RecordKind:
        return "prompts" if self.on_policy == 1 else "answers"

    def compute_loss(self, answers: Answers) -> tuple[Tensor, ScoreTensors]:
        taught = [example.teacher for example in answers.examples if example.teacher]
        if taught:
            hidden = torch.cat([each.hidden for each in taught])
            losses = answers.token_losses(partial(self._of_chunk, taught[0].head), hidden)
        else:  # a filler, which has no rows but must still call the head
            losses = answers.cross_entropy()
        return losses, {DIVERGENCE: losses}

    def _of_chunk(
        self, teacher_head: Callable[[Tensor], Tensor], logits: Tensor, teacher_hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        teacher = teacher_head(teacher_hidden)
        # The two may pad their vocabulary to different sizes. The extra columns are no tokens.
        shared = min(logits.size(1), teacher.size(1))
        teacher = self._logprobs(teacher[:, :shared])
        losses, gradient = divergence(self._logprobs(logits[:, :shared]), teacher, self.beta)
        del teacher
        if self.temperature != 1:
            gradient.div_(self.temperature)
        gradient = gradient.to(logits.dtype)
        if padding := logits.size(1) - shared:
            gradient = torch.nn.functional.pad(gradient, (0, padding))
        return losses, gradient

    def _logprobs(self, logits: Tensor) -> Tensor:
        tempered = logits if self.temperature == 1 else logits.float() / self.temperature
        return tempered.log_softmax(-1, dtype=torch.float32)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Each row's divergence, and its gradient with respect to the student's logits.

    The arguments are log-probabilities. They are overwritten, as they are a step's largest tensors.
    """
    if beta == 0:
        log_ratio = teacher - student
        probabilities = teacher.exp_()
        return log_ratio.mul_(probabilities).sum(-1), student.exp_().sub_(probabilities)
    if beta == 1:
        return _kl_and_gradient(student, teacher)
    average = (student + math.log1p(-beta)).logaddexp(teacher + math.log(beta))
    of_teacher = (teacher - average).mul_(teacher.exp_()).sum(-1)
    # The average depends on the student too, but its effects on the two terms cancel.
    of_student, gradient = _kl_and_gradient(student, average)
    return beta * of_teacher + (1 - beta) * of_student, gradient.mul_(1 - beta)


def _kl_and_gradient(student: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """KL(student ‖ other), for an `other` that is held fixed."""
    log_ratio = other.neg_().add_(student)
    probabilities = student.exp_()
    terms = log_ratio.mul_(probabilities)
    kl = terms.sum(-1)
    return kl, terms.addcmul_(probabilities, kl[:, None], value=-1)
