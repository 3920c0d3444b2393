"""Writing what has been learned for other tools: an adapter's folder, or a whole model's."""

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
from lit_sft.models.trained import TunedWeights
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage import full_run
from lit_sft.storage.run.settings import FILE, RunSettings


def write_adapter(
    adapter: TunedWeights,
    lm: CausalLM,
    form: ChatFormat,
    settings: RunSettings | None,
    train_sources: list[str],
    folder: Path,
) -> None:
    """A module that has never had data knows no `settings`."""
    if new_tokens_of(adapter.config):
        with files.each_atomic(folder) as scratch:
            companions.tokenizer(lm, form, settings or RunSettings(thinks=adapter.thinks), scratch)
    adapter_files.write_adapter(adapter, folder, lm)
    model_card.write_for_adapter(adapter, lm.loader.name_or_path, settings, train_sources, folder)
    if settings:
        settings.write(folder)
    else:
        (folder / FILE).unlink(missing_ok=True)  # it would be another adapter's


def write_model(
    trained: TunedWeights, lm: CausalLM, form: ChatFormat, settings: RunSettings, folder: Path
) -> None:
    """In fp32, so that it holds the master weights exactly."""
    source = lm.loader.name_or_path
    is_base = folder.resolve() == small_files(source).resolve()
    require(
        not is_base and not any(folder.glob("*.index.json")),
        f"{folder} holds the base model, or the shards of another. Choose an empty folder.",
    )
    with files.each_atomic(folder) as scratch:
        companions.config(companions.read_json(source, "config.json"), lm, "float32", scratch)
        companions.tokenizer(lm, form, settings, scratch)
        companions.generation_config(source, form, settings.generation, scratch)
        settings.for_standalone_model().write(scratch)
        companions.licences_and_processors(source, scratch)
    full_run.write_weights(folder, _with_frozen(trained.tensors, lm), trained)


def help_to_write_model(trained: TunedWeights, lm: CausalLM) -> None:
    """The other processes gather the trained tensors, in the order in which the first asks."""
    for name in lm.loader.shapes:
        trained.tensors.get(name)


def _with_frozen(trained: Tensors, lm: CausalLM) -> Tensors:
    """And with those of the base's tensors that the language model does not use."""
    loader, stored = lm.loader, lm.loader.stored
    layout = loader.layout()
    others = {name: stored.files.layout[name] for name in stored.others}

    def read(name: str) -> torch.Tensor:
        if name in others:
            return stored.files.read(name)
        return trained[name] if name in trained else loader.read(name).to(layout[name].dtype)

    return LazyTensors(layout | others, read)
