"""What a module and its data ask of memory, in the terms of `lit_sft.memory`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from lit_sft.data.batches.loaders import StepMaker
from lit_sft.memory.budget import Workload
from lit_sft.memory.replica import Convert, Loss
from lit_sft.memory.tracing import Tracer
from lit_sft.models.causal_lm import CausalLM
from lit_sft.training.datamodule import SFTDataModule

# A loss may read these, but has no reason to change them. They are large, or cannot be copied.
_SHARED = ("_trainer", "parallelism", "start", "base", "recovery", "evaluation", "relay")


def workload(module: Any, data: SFTDataModule, steps: StepMaker | None) -> Workload:
    """A sample of the training `steps`, if there are any, shows how long the records are."""
    prompts = (split.column("prompt_length").max() for split in data.splits.values())
    max_length = int(max(data.max_length, *prompts, 0))  # a prompt has a limit of its own
    settings = max_length, data.micro_batch_size, module.recompute, module.generation
    if steps is None:
        return Workload([], 0, *settings)
    surveyed = Workload(steps.survey(), steps.longest, *settings)
    return replace(surveyed, answer_share=steps.answer_share(surveyed.prefix))


def tracer(
    module: Any,
    build: Callable[[], CausalLM],
    device: torch.device,
    kernel_versions: dict[str, str] | None = None,
) -> Tracer:
    """One that traces the module's own loss."""
    make_loss = partial(_copied_loss, module) if module.overrides_loss else None
    return Tracer(build, device, make_loss, kernel_versions)


def _copied_loss(module: Any, lm: CausalLM, device: torch.device, convert: Convert) -> Loss:
    """`compute_loss` of a copy of the module, so that a call leaves no mark on the user's own.

    The copy has `lm` as its model and `convert`ed parameters and buffers, and it logs nothing.
    """
    state = vars(module)
    replaced: dict[int, Any] = {id(state[name]): state[name] for name in _SHARED if name in state}
    if hasattr(module, "lm"):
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
