"""What a run has learned: a LoRA adapter, or the weights of a full run."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch

from lit_sft import checksums, lazy
from lit_sft.errors import UserError, first_of, require

# Which parameters train. For an adapter it is PEFT's config, plus `new_tokens` and `vocab_size`.
# For a full run it has those two, `finetuning` and `freeze`. Both name the base model.
Tuning = dict[str, Any]

LORA_KEYS = (
    *("r", "lora_alpha", "target_modules", "exclude_modules", "use_rslora", "use_dora"),
    *("rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    "target_parameters",
)
MERGE_WITH_PEFT = (
    "Merge the adapter with peft, and give the result as the model:\n"
    "  merged = peft.PeftModel.from_pretrained(model, ADAPTER).merge_and_unload()\n"
    '  merged.save_pretrained("merged")\n'
    '  tokenizer.save_pretrained("merged")'
)
VOCABULARY_KEYS = ("new_tokens", "vocab_size")
_STRUCTURE = (
    *LORA_KEYS,
    *("modules_to_save", "ensure_weight_tying", "trainable_token_indices"),
    *VOCABULARY_KEYS,
    *("finetuning", "freeze"),
)


def structure(config: Tuning) -> Tuning:
    """The part of a config that decides what the model computes."""
    return {key: config[key] for key in _STRUCTURE if config.get(key) not in (None, {})}


@dataclass(frozen=True)
class Finetuning:
    """What differs between a LoRA run and a full run, once the model is built."""

    name: str  # the value of model.finetuning
    product: str  # what a run saves, which is also the name of that folder in the run
    # Whether one process can hold a copy of all that trains. If not, those weights are read,
    # gathered and written a tensor at a time, and a step is saved only once.
    fits_in_memory: bool


LORA = Finetuning("lora", "adapter", fits_in_memory=True)
FULL = Finetuning("full", "model", fits_in_memory=False)


def finetuning_of(config: Tuning) -> Finetuning:
    return FULL if config.get("finetuning") == FULL.name else LORA


def is_full(config: Tuning) -> bool:
    return config.get("finetuning") == "full"


@dataclass(frozen=True)
class Provenance:
    """What trained values came from."""

    base: str  # the fingerprint of the base model's weights
    step: int | None = None
    train_tokens: str | None = None  # the digest of the training data
    thinks: bool = False  # whether its prompts switch thinking on


@dataclass
class TunedWeights:
    """The values of the trainable parameters, whole and in fp32.

    An adapter's are in memory, under the names that peft saves. A full run's are lazy, under the
    base model's names.
    """

    config: Tuning
    tensors: lazy.Tensors
    path: str | None = None  # the folder, checkpoint or hub name that holds them, if any does
    provenance: Provenance | None = None  # unknown for an adapter that another program wrote
    left_out: tuple[str, ...] = ()  # what it has learned outside the language model, by name

    @property
    def label(self) -> str:
        """What a message calls these weights."""
        return self.path or "the state dict"

    @property
    def finetuning(self) -> Finetuning:
        return finetuning_of(self.config)

    @property
    def is_full(self) -> bool:
        return is_full(self.config)

    @property
    def thinks(self) -> bool:
        return bool(self.provenance and self.provenance.thinks)

    def digest(self) -> str:
        """The same for all that compute the same, wherever they are stored."""
        return checksums.digest([self.config_digest(), self.tensors_digest()])

    def config_digest(self) -> str:
        """peft adds its defaults and shuffles the targets when it saves a config again."""
        kept = {key: value for key, value in structure(self.config).items() if value is not False}
        for key in ("target_modules", "target_parameters"):
            if isinstance(kept.get(key), list):
                kept[key] = sorted(kept[key], key=str)
        return checksums.digest(kept)

    def tensors_digest(self) -> str:
        if self.is_full:  # its file holds these, so that nothing need be read
            return checksums.digest(lazy.checksums_of(self.tensors))
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(lazy.as_bytes(tensor))
        return digest.hexdigest()

    def check_fit(self, shapes: dict[str, torch.Size]) -> None:
        problems = [f"it lacks {key}" for key in shapes if key not in self.tensors]
        for key, tensor in lazy.layout_of(self.tensors).items():
            if key not in shapes:
                problems.append(f"the model has no place for {key}")
            elif tensor.shape != shapes[key]:
                problems.append(f"{key} is {list(tensor.shape)}, not {list(shapes[key])}")
            elif not tensor.is_meta and not tensor.isfinite().all():
                problems.append(f"{key} is not finite")
        if problems:
            raise self.misfit(first_of(problems))

    def check_complete(self) -> None:
        """For whatever writes these values again. Text alone never needs what is `left_out`."""
        require(
            not self.left_out,
            f"The adapter {self.label} has also trained an encoder for images or sound, which "
            f"would be lost: {', '.join(self.left_out[:1])}. {MERGE_WITH_PEFT}",
        )

    def misfit(self, reason: str) -> UserError:
        message = (
            f"{self.label} does not fit this model: {reason}. It was made for "
            f"{self.config.get('base_model_name_or_path')}; check --model.name_or_path."
        )
        if self.is_full:
            return UserError(message)
        return UserError(f"The adapter {message}\nIs it the right model? {MERGE_WITH_PEFT}")
