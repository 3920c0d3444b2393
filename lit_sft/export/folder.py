"""Writing a folder for other tools: a run's adapter/ or model/, or the target of `export`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from lit_sft import files
from lit_sft.data.chat.format import ChatFormat
from lit_sft.errors import require
from lit_sft.export import companions, model_card
from lit_sft.lazy import LazyTensors, Tensors
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.source import small_files
from lit_sft.models.pretrained.vocabulary import new_tokens_of
from lit_sft.models.trained import FULL, TunedWeights
from lit_sft.storage import full_run, locks
from lit_sft.storage.adapter import write_adapter
from lit_sft.storage.run.settings import FILE, RunSettings

_UNFINISHED = ".unfinished"
_IGNORED = (_UNFINISHED, "lost+found")  # a newly formatted disk has lost+found
_LAST = ("config.json", "Modelfile")


def write_folder(
    weights: TunedWeights,
    lm: CausalLM,
    chat_format: ChatFormat,
    settings: RunSettings | None,
    train_sources: list[str],
    folder: Path,
) -> None:
    """Save a LoRA adapter for peft to load, or a full run's model for transformers to load.

    Only the first process calls this. `lm` need not be loaded. `settings` is None if the weights
    have never been used with data.
    """
    known = settings or RunSettings(thinks=weights.thinks)
    if weights.finetuning == FULL:
        _write_model(weights, lm, chat_format, known, folder)
        return
    if new_tokens_of(weights.config):
        with files.each_atomic(folder) as scratch:
            companions.write_tokenizer(lm, chat_format, known, scratch)
    write_adapter(weights, folder, lm)
    model_card.write_for_adapter(weights, lm.loader.name_or_path, settings, train_sources, folder)
    if settings:
        settings.write(folder)
    else:
        (folder / FILE).unlink(missing_ok=True)  # it would belong to a previous adapter


def _write_model(
    weights: TunedWeights, lm: CausalLM, chat_format: ChatFormat, settings: RunSettings, out: Path
) -> None:
    """In fp32, so that the file holds the master weights exactly."""
    source = lm.loader.name_or_path
    is_base = out.resolve() == small_files(source).resolve()
    require(
        not is_base and not any(out.glob("*.index.json")),
        f"{out} holds the base model, or another model's shards. Choose an empty folder.",
    )
    with files.each_atomic(out) as scratch:
        companions.write_config(companions.read_json(source, "config.json"), lm, "float32", scratch)
        companions.write_tokenizer(lm, chat_format, settings, scratch)
        companions.write_generation_config(source, chat_format, settings.generation, scratch)
        settings.for_standalone_model().write(scratch)
        companions.copy_licences_and_processors(source, scratch)
    full_run.write_weights(out, _with_frozen(weights.tensors, lm), weights)


def _with_frozen(trained: Tensors, lm: CausalLM) -> Tensors:
    """The trained tensors, plus all others of the base, such as a vision encoder's."""
    loader, stored = lm.loader, lm.loader.stored
    layout = loader.layout()
    others = {name: stored.files.layout[name] for name in stored.others}

    def read(name: str) -> torch.Tensor:
        if name in others:
            return stored.files.read(name).to(others[name].dtype)
        return trained[name] if name in trained else loader.read(name).to(layout[name].dtype)

    return LazyTensors(layout | others, read)


def require_empty(target: Path) -> None:
    is_empty = target.is_dir() and all(path.name in _IGNORED for path in target.iterdir())
    require(
        is_empty or not target.exists(),
        f"{target} exists and is not empty. Remove it, or choose another --out.",
    )


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, then move its files to `target`. A failure leaves nothing.

    A target that exists may be a mount point, which cannot be replaced. The hidden folder is then
    inside it, on the same disk.
    """
    exists = target.exists()
    hidden = target / _UNFINISHED if exists else target.with_name(f".{target.name}{_UNFINISHED}")
    scratch = hidden / "model"
    with locks.writing(target, hidden / "export.lock", "export", "choose another --out"):
        try:
            shutil.rmtree(scratch, ignore_errors=True)  # left by an export that was killed
            scratch.mkdir()
            yield scratch
            require_empty(target)
            if exists:
                _move_files(scratch, target)
            else:
                scratch.replace(target)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    """Move config.json or the Modelfile last, so that an unfinished folder cannot be loaded."""
    for path in sorted(source.iterdir(), key=lambda path: path.name in _LAST):
        path.replace(target / path.name)
