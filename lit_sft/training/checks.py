"""What the module checks, and says, before it trains."""

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import MetricCollection

from lit_sft.console import log, warn_once
from lit_sft.errors import require
from lit_sft.memory.budget import Budget, BudgetPlanner, Workload
from lit_sft.memory.tracing import Tracer
from lit_sft.metrics.collection import is_built_in
from lit_sft.metrics.scoring import Scorer
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.trained import is_full
from lit_sft.models.tuning import injection
from lit_sft.parallel.base import Parallelism
from lit_sft.training.datamodule import SFTDataModule

_TRIAL_RECORDS = 8


def check_data(source: str, data: SFTDataModule) -> None:
    """Ids from another model's tokenizer would train without any error."""
    data.read_splits()
    if data.model == source:
        return
    own = load_chat_format(source, data.chat_template, data.added_tokens)
    require(
        own.fingerprint() == data.format.fingerprint(),
        f"The data is tokenised for {data.model}, but the model is {source}, whose tokenizer or "
        "chat template differs. Give SFTDataModule and SFTModule the same name and revision.",
    )


def try_metrics(metrics: MetricCollection, data: SFTDataModule) -> Scorer | None:
    """Scores a few references against themselves, if the user has added a metric of their own.

    One that cannot score text would otherwise fail only after an epoch.
    """
    if all(map(is_built_in, metrics.values())):
        return None
    references = [
        samples.reference(index)
        for name, samples in data.splits.items()
        if name != "train"
        for index in range(min(len(samples), _TRIAL_RECORDS))
    ]
    pairs = {index: (text, text) for index, text in enumerate(references) if text}
    return Scorer(metrics, pairs) if pairs else None


def check_schedule(trainer: Trainer, schedule: str, warmup_steps: float) -> None:
    is_endless = trainer.max_epochs == -1 and trainer.max_steps == -1
    needs_total = schedule != "constant" or 0 < warmup_steps < 1
    require(
        not (is_endless and needs_total),
        "The learning rate's schedule needs an end. Set trainer.max_epochs or max_steps, or "
        "--model.lr_schedule constant with a warm-up in steps.",
    )


def check_no_other_trainable(module: LightningModule) -> None:
    named = module.named_parameters()
    others = [name for name, p in named if p.requires_grad and not name.startswith("lm.")]
    require(
        not others,
        f"{type(module).__name__} has trainable parameters outside the language model, which "
        f"would not be trained: {', '.join(others[:3])}. Freeze them with requires_grad_(False).",
    )


def warn_of_memory(planner: BudgetPlanner) -> None:
    """Say that a model cannot fit before it is downloaded."""
    budget, room = planner.budget(), planner.room
    if not planner.fits(budget):
        warn_once(
            f"This job is unlikely to fit: it needs about {planner.needs(budget).memory / 1e9:.1f} "
            f"GB on a device that has {room / 1e9:.1f} GB. `lit_sft plan` shows what does fit."
        )


def warn_of_untraceable(tracer: Tracer) -> None:
    if tracer.model_problem:
        warn_once(
            f"This model's memory cannot be traced ({tracer.model_problem}). So its activations "
            "are not counted, a micro-batch is one sequence, and a run recomputes more if memory "
            "runs out."
        )
    elif tracer.loss_problem:
        warn_once(
            f"The memory of compute_loss cannot be traced ({tracer.loss_problem}). Micro-batches "
            "are sized for a loss that calls logits()."
        )


def log_model(source: str, lm: CausalLM, parallelism: Parallelism, processes: int) -> None:
    added = sum(lm.trainable_shapes[name].numel() for name in lm.added)
    own = lm.frozen_size + lm.trainable_size - added
    facts = [f"{own:,} parameters in {str(lm.dtype).removeprefix('torch.')}"]
    if lm.trainable:
        facts.append(
            f"{lm.trainable_size:,} {'to train' if is_full(lm.tuning) else 'in the adapter'}"
        )
    if tokens := lm.loader.vocabulary.tokens:
        facts.append(f"{len(tokens):,} new tokens")
    devices = f"{parallelism.label} on {processes} × {parallelism.device.type}"
    log.info(f"{source}: {', '.join(facts)}; {devices}")
    if not is_full(lm.tuning):
        log.info(injection.describe(lm))


def log_budget(budget: Budget, workload: Workload) -> None:
    log.info(f"A micro-batch has up to {budget.tokens:,} tokens.")
    if workload.recompute != "auto" or budget.recompute == "none":
        return
    message = f"Memory is short, so model.recompute is {budget.recompute}."
    if workload.micro_batch_size != "auto":
        message += " --data.micro_batch_size auto may avoid that work, with the same result."
    log.info(message)
