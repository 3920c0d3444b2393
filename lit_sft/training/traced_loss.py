"""The loss whose memory is traced before a job's first step.

The trace runs on a replica of the model, and on a pack that has no real records. So a user's loss
runs on a copy of their module, and a loss that reads a step's examples gets stand-ins for those.
"""

import copy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lit_sft.data.batches.packing import FILLER
from lit_sft.data.sample import Example, TeacherOutput
from lit_sft.memory.budget import TeacherMemory
from lit_sft.memory.replica import Convert, Loss, MakeLoss
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.answers import Answers
from lit_sft.objectives import Objective


def reads_examples(objective: Objective) -> bool:
    """Whether the objective's loss needs `Answers.examples`, which a traced pack lacks."""
    return bool(objective.learns_from != "answers" or objective.on_policy or objective.teacher)


def stand_in_loss(objective: Objective, teacher: TeacherMemory | None) -> MakeLoss | None:
    """The loss to trace for an objective that reads what a step leaves on its examples. Any other
    objective takes the memory of plain cross-entropy."""
    if not (teacher or objective.on_policy):
        return None

    def example(targets: Tensor, dtype: torch.dtype) -> Example:
        if teacher is None:
            return Example([FILLER])
        hidden = targets.new_zeros(len(targets), teacher.shape.hidden, dtype=dtype)
        output = TeacherOutput(hidden, lambda rows: rows.new_zeros(len(rows), teacher.vocabulary))
        return Example([FILLER], teacher=output)

    def loss(lm: CausalLM, answers: Answers) -> Tensor:
        by_sequence = answers.targets.split(answers.lengths)
        answers.examples = [example(targets, lm.dtype) for targets in by_sequence]
        return objective.compute_loss(answers)[0]

    return lambda lm, *_: partial(loss, lm)


def loss_of_copy(
    module: Any, shared: list[Any], lm: CausalLM, device: torch.device, convert: Convert
) -> Loss:
    """`compute_loss` of a copy of the module, so that tracing leaves the user's own unchanged.

    The copy has `lm` as its model, `convert`ed parameters and buffers, and the same `shared`
    objects, which are large or cannot be copied. It logs nothing.
    """
    replaced: dict[int, Any] = {id(each): each for each in shared}
    replaced[id(module._criterion)] = None  # so the copy's scores go nowhere
    if module.lm is not None:
        replaced[id(module.lm)] = lm
    others = (child for child in module.children() if not isinstance(child, CausalLM))
    for tensor in chain(
        module.parameters(recurse=False),
        module.buffers(recurse=False),
        *(chain(child.parameters(), child.buffers()) for child in others),
    ):
        converted = convert(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        replaced[id(tensor)] = nn.Parameter(converted, False) if is_parameter else converted
    copied: Any = copy.deepcopy(module, replaced)
    copied.lm, copied._trainer, copied._device = lm, module._trainer, device
    copied.log = copied.log_dict = lambda *_, **__: None
    return copied.compute_loss
