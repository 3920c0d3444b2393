"""What a user might write: subclasses, a metric and callbacks, here for configs to name."""

import json
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import Callback
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torchmetrics import MeanMetric

from lit_sft import SFTDataModule, SFTModule
from lit_sft.parallel import DDP

GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


def letters(prediction, record):
    """A reward that differs between most answers."""
    return sum(map(str.isalpha, prediction)) / len(record["input"])


def fails_at_noon(prediction, record):
    return 1 / ("noon" not in record["input"])


class Smoothed(SFTModule):
    """Its loss uses both the logits and the chunked cross-entropy."""

    def __init__(self, *args, smoothing: float = 0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.smoothing = smoothing

    def compute_loss(self, answers):
        uniform = -F.log_softmax(answers.logits(), -1).mean(-1)
        return (1 - self.smoothing) * answers.cross_entropy() + self.smoothing * uniform


class WithMomentum(SFTModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.lm.trainable.values(), 0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


class WithNAdam(SFTModule):
    """Its optimizer keeps one number for an entire parameter, which ZeRO cannot split."""

    def configure_optimizers(self):
        return torch.optim.NAdam(self.lm.trainable.values(), 0.002)


class WithAdafactor(SFTModule):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.lm.trainable.values())


class Generated(SFTDataModule):
    """Its file exists only after `prepare_data`, as a download's would."""

    def __init__(self, *args, count: int = 4, **kwargs):
        super().__init__(*args, **kwargs)
        self.count = count

    def prepare_data(self):
        rows = [{"instruction": f"rain {n}", "output": "noon"} for n in range(self.count)]
        Path(self.sources["train"]).write_text(json.dumps(rows))


class Length(MeanMetric):
    def update(self, predictions, references):
        super().update(torch.tensor([float(len(text)) for text in references]))


class Written(MeanMetric):
    def update(self, predictions, references):
        super().update(torch.tensor([float(len(text)) for text in predictions]))


class Undefined(Length):
    def compute(self):
        return float("nan")


class PeakAt(Callback):
    """Logs `val/em`, which is best at one step."""

    def __init__(self, step: int):
        self.step = step

    def on_validation_epoch_end(self, trainer, module):
        module.log("val/em", -abs(trainer.global_step - self.step))


class Hooks(Callback):
    """Counts the calls of some hooks, and the packs, in each process."""

    def __init__(self):
        self.calls = Counter()
        for hook in (*GRADIENT_HOOKS, "on_save_checkpoint", "on_load_checkpoint"):
            setattr(self, hook, lambda *_, hook=hook: self.calls.update([hook]))

    def on_train_batch_start(self, trainer, module, step, index):
        self.calls["packs"] += len(step.packs)

    def on_fit_end(self, trainer, module):
        Path(f"hooks-{trainer.global_rank}.json").write_text(json.dumps(self.calls))


class Hungry(SFTModule):
    """Its loss has no memory for more than one sequence."""

    def compute_loss(self, answers):
        if len(answers.lengths) > 1:
            raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")
        return answers.cross_entropy()


class Communicates(SFTModule):
    """Its loss has a collective, which the ranks must call equally often."""

    def compute_loss(self, answers):
        torch.distributed.all_reduce(torch.ones(()))
        return answers.cross_entropy()


class WithHook(DDP):
    def __init__(self):
        super().__init__()
        self._ddp_comm_hook = allreduce_hook

    def _register_ddp_hooks(self):
        """Lightning registers a hook on GPUs only."""
        self.model.register_comm_hook(None, self._ddp_comm_hook)
