"""The checks of a job before its first step. Most come before its weights are downloaded."""

import shutil

import numpy as np
from lightning.pytorch import LightningModule
from torchmetrics import MetricCollection

from lit_sft.console import log, warn_once
from lit_sft.data.records.columns import as_option
from lit_sft.device_memory import total_memory
from lit_sft.errors import UserError, require
from lit_sft.memory.budget import USABLE
from lit_sft.memory.estimate import estimate
from lit_sft.metrics.collection import is_built_in
from lit_sft.metrics.scoring import Scorer
from lit_sft.models import build
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.trained import TunedWeights
from lit_sft.parallel import collectives
from lit_sft.parallel.base import Parallelism
from lit_sft.storage.run.folder import Run
from lit_sft.training.job import Job

_TRIAL_RECORDS = 8
_FP32 = 4  # bytes


def check_tokenizer(job: Job) -> None:
    """Token ids from another model's tokenizer would train without any error."""
    data, source = job.data.settings, job.spec.source
    if data.model == source:
        return
    own = load_chat_format(source, data.training_data.chat_template, data.new_tokens)
    require(
        own.fingerprint() == data.format.fingerprint(),
        f"The data is tokenised for {data.model}, but the model is {source}, whose tokenizer or "
        "chat template differs. Give SFTDataModule and SFTModule the same name and revision.",
    )


def check_objective(job: Job) -> None:
    """Refuse a teacher or a reward that does not suit the model or the data."""
    if job.teacher:
        job.teacher.check(job.data, job.spec.source)
    if (reward := job.rewards) is None:
        return
    reward.load()
    for split in {"train", job.evaluated_split} & job.data.splits.keys():
        samples = job.data.splits[split]
        lacking = np.flatnonzero(samples.column("answer_tokens") == 0)
        if reward.needs_references and len(lacking):
            raise UserError(
                f"The reward compares each answer with its record's own, but {len(lacking):,} "
                f"record(s) of data.{split} have none. The first is "
                f"{samples.record(int(lacking[0])).location}. Add the field `output`, or map a "
                f"column to it with {as_option({'output': 'COLUMN'})}."
            )


def check_model(job: Job, weights: TunedWeights | None, parallelism: Parallelism) -> None:
    """Check the settings on a model without weights, and only then download those."""
    trains = job.changes_weights
    lm = build.build_model(job.spec, weights, job.dtype, trains=trains, preview=not weights)
    parallelism.check(lm, job.training)
    # Beams run on transformers' cache, which fails on a stage that has no attention layer.
    has_beams = job.settings.generation.num_beams > 1
    require(
        not (has_beams and lm.is_recurrent and parallelism.dims.pipeline > 1),
        "Beam search does not work in a pipeline of recurrent layers. Pass "
        "--model.generation.num_beams 1, or use --config fsdp.",
    )
    needed = estimate(job.shape_of(lm), parallelism.dims).memory  # without any activations
    if job.teacher:
        needed += job.teacher.memory_on(parallelism.device, job.dtype).shape.weight_bytes
    available = total_memory(parallelism.device, parallelism.processes_per_node)
    if needed > USABLE * available:
        warn_of_memory(needed, available)
    lm.loader.check_files()  # which downloads them
    if job.teacher:
        job.teacher.check_files()
    if weights:
        job.base.check_matches(weights)


def check_checkpoint(job: Job) -> None:
    """Refuse to resume the checkpoint of another job."""
    if job.checkpoint:
        job.base.check_matches(job.checkpoint.weights)
        job.checkpoint.check_resumable(job.identity())


def check_same_data(job: Job, parallelism: Parallelism) -> None:
    """Each process reads the data for itself, and takes its share by index. It is a collective."""
    own = {split: samples.notes.digest for split, samples in job.data.splits.items()}
    by_rank = collectives.all_gather(parallelism.strategy, own)
    differing = sorted(split for split in own if any(o.get(split) != own[split] for o in by_rank))
    require(
        not differing,
        f"The processes have different records in data.{', data.'.join(differing)}. Each one runs "
        "your program, so give any shuffling or sampling a seed. On several machines, check that "
        "the files are the same.",
    )


def check_disk_space(job: Job, lm: CausalLM, run: Run, checkpoints: int) -> None:
    """Refuse a full run whose disk cannot hold one save.

    `checkpoints` is the most that the run keeps at once. A disk that cannot hold them all loses
    only the steps since a save, so that gets a warning.
    """
    moments = 2 if job.settings.optimizer == "adamw" else 0
    checkpoint = lm.trainable_size * _FP32 * (1 + moments)
    model = (lm.trainable_size + lm.frozen_size) * _FP32
    # The next model is written beside the old one, but not while the next checkpoint is.
    next_model = max(0, model - checkpoint) if checkpoints else model
    needed = checkpoints * checkpoint + model + next_model
    # A resumed run replaces what it has. Some of that may be one file under several names.
    saved = (*run.checkpoints.glob("*.ckpt"), *run.model_dir.glob("*.safetensors"))
    sizes = {stat.st_ino: stat.st_size for stat in (path.stat() for path in saved)}
    room = shutil.disk_usage(run.path).free + sum(sizes.values())
    one_save = model + (checkpoint if checkpoints else 0)
    require(
        one_save <= room,
        f"The disk of {run.path} has room for {room / 1e9:.3g} GB, but one save of this run takes "
        f"{one_save / 1e9:.3g} GB, so all of its training would be lost. Free some space, or "
        "choose another --run.",
    )
    if needed > room:
        log.warning(
            f"The disk of {run.path} has room for {room / 1e9:.3g} GB, but this run will keep up "
            f"to {needed / 1e9:.3g} GB: {checkpoints} checkpoint(s) of {checkpoint / 1e9:.3g} "
            "GB, and model/. Free some space, lower checkpoint.save_top_k, or choose another --run."
        )


def check_no_other_trainable(module: LightningModule) -> None:
    named = module.named_parameters()
    others = [name for name, p in named if p.requires_grad and not name.startswith("lm.")]
    require(
        not others,
        f"{type(module).__name__} has trainable parameters outside the language model, which "
        f"would not be trained: {', '.join(others[:3])}. Freeze them with requires_grad_(False).",
    )


def try_metrics(metrics: MetricCollection, job: Job) -> Scorer | None:
    """Score a few references against themselves, if the user has added a metric of their own.

    A metric that cannot score text would otherwise fail only after an epoch.
    """
    if all(map(is_built_in, metrics.values())):
        return None
    references = [
        samples.reference(index)
        for name, samples in job.data.splits.items()
        if name != "train"
        for index in range(min(len(samples), _TRIAL_RECORDS))
    ]
    pairs = {index: (text, text) for index, text in enumerate(references) if text}
    return Scorer(metrics, pairs, job.objective.evaluation_scores) if pairs else None


def warn_of_memory(needed: float, available: float) -> None:
    warn_once(
        f"This job is unlikely to fit: it needs at least {needed / 1e9:.1f} GB on a device that "
        f"has {available / 1e9:.1f} GB. `lit_sft plan` shows what does fit."
    )
