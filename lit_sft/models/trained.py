"""What a run has learned: a LoRA adapter, or the weights of a full run."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from lit_sft import checksums, lazy
from lit_sft.errors import UserError, first_of, list_some, require

# Says which parameters train. For an adapter it is peft's config, and for a full run it has the
# keys `finetuning` and `freeze`. Both kinds name the base model, and may have `VOCABULARY_KEYS`.
TuningConfig = dict[str, Any]

LORA_KEYS = (
    "r",
    "lora_alpha",
    "target_modules",
    "exclude_modules",
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "target_parameters",
)
_BESIDE_LORA_KEYS = ("modules_to_save", "ensure_weight_tying", "trainable_token_indices")
VOCABULARY_KEYS = ("new_tokens", "vocab_size")
# Whether QLoRA quantises an MoE's experts under this adapter. An adapter without the key comes from
# another tool or an earlier release. It was trained on unquantised experts, and must keep them.
QUANTIZES_EXPERTS = "quantizes_experts"
OWN_KEYS = (*VOCABULARY_KEYS, QUANTIZES_EXPERTS)  # which peft does not know
_STRUCTURE = (*LORA_KEYS, *_BESIDE_LORA_KEYS, *OWN_KEYS, "finetuning", "freeze")
BASE_MODEL = "base"  # the name of a `Reference` that has no tuned weights
MERGE_WITH_PEFT = (
    "Merge the adapter with peft, and give the result as the model:\n"
    "  merged = peft.PeftModel.from_pretrained(model, ADAPTER).merge_and_unload()\n"
    '  merged.save_pretrained("merged")\n'
    '  tokenizer.save_pretrained("merged")'
)


def structure(config: TuningConfig) -> TuningConfig:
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
    prefix: str = ""  # what a saved tensor's name has before its name in the model


LORA = Finetuning("lora", "adapter", fits_in_memory=True, prefix="base_model.model.")
FULL = Finetuning("full", "model", fits_in_memory=False)


def finetuning_of(config: TuningConfig) -> Finetuning:
    return FULL if config.get("finetuning") == FULL.name else LORA


@dataclass(frozen=True)
class Provenance:
    """Where tuned weights came from."""

    base: str  # the fingerprint of the base model's weights
    step: int | None = None
    train_tokens: str | None = None  # the digest of the training data
    thinks: bool = False  # whether its prompts switch thinking on
    objective: str = "SFT"  # the name of its class
    reference: str | None = None  # the name of its `Reference`, if the objective has one

    @classmethod
    def read(cls, stored: dict[str, Any] | None, path: Path) -> "Provenance | None":
        """From the metadata of the weights in `path`."""
        if not stored:
            return None
        require(
            stored.keys() <= {each.name for each in fields(cls)},
            f"{path} was written by a later release of lit_sft. Upgrade lit_sft to open it.",
        )
        return cls(**stored)


@dataclass
class TunedWeights:
    """The values of the trainable parameters, unsharded and in fp32.

    An adapter's tensors are in memory, under the names that peft saves. A full run's tensors are
    read lazily, and have the base model's names.
    """

    config: TuningConfig
    tensors: lazy.Tensors
    path: str | None = None  # the folder, checkpoint or hub name that holds them, if any does
    provenance: Provenance | None = None  # unknown for an adapter that another program wrote
    left_out: tuple[str, ...] = ()  # trained tensors that were dropped with a vision encoder
    is_initial: bool = False  # whether these are a new run's first values, which are untrained
    # What these weights were trained against. A folder of weights has only its name.
    reference: "Reference | None" = None

    @property
    def label(self) -> str:
        """What a message calls these weights."""
        return self.path or "the state dict"

    @property
    def finetuning(self) -> Finetuning:
        return finetuning_of(self.config)

    @property
    def thinks(self) -> bool:
        return bool(self.provenance and self.provenance.thinks)

    def digest(self) -> str:
        """Equal for tuned weights that compute the same function, wherever they are stored."""
        return checksums.digest([self.config_digest(), self.tensors_digest()])

    def config_digest(self) -> str:
        """Ignores the defaults that peft adds, and its order of targets, when it saves again."""
        kept = {key: value for key, value in structure(self.config).items() if value is not False}
        for key in ("target_modules", "target_parameters"):
            if isinstance(kept.get(key), list):
                kept[key] = sorted(kept[key], key=str)
        return checksums.digest(kept)

    def tensors_digest(self) -> str:
        if not self.finetuning.fits_in_memory:  # the file has checksums, so no tensor is read
            return checksums.digest(lazy.checksums_of(self.tensors))
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(lazy.as_bytes(tensor))
        return digest.hexdigest()

    def check_fit(self, shapes: dict[str, torch.Size]) -> None:
        """Raise unless the tensors are finite, and have exactly these names and shapes."""
        problems = [f"it lacks {key}" for key in shapes if key not in self.tensors]
        for key, tensor in lazy.layout_of(self.tensors).items():
            if key not in shapes:
                problems.append(f"the model has no place for {key}")
            elif tensor.shape != shapes[key]:
                problems.append(f"{key} is {list(tensor.shape)}, not {list(shapes[key])}")
            elif not tensor.is_meta and not tensor.isfinite().all():
                problems.append(f"{key} is not finite")
        if problems:
            raise self.mismatch_error(first_of(problems))

    def check_complete(self) -> None:
        """Refuse to save these weights again if trained tensors were `left_out` on reading."""
        require(
            not self.left_out,
            f"The adapter {self.label} has also trained a vision or audio encoder, which "
            f"would be lost: {list_some(self.left_out, 1)}. {MERGE_WITH_PEFT}",
        )

    def mismatch_error(self, reason: str) -> UserError:
        problem = (
            f"{self.label} does not fit this model: {reason}. It was made for "
            f"{self.config.get('base_model_name_or_path')}; check --model.name_or_path."
        )
        if self.finetuning == LORA:
            problem = f"The adapter {problem}\nIs it the right model? {MERGE_WITH_PEFT}"
        return UserError(problem)


@dataclass
class Reference:
    """The model that a run has started from, with which an objective such as DPO compares it."""

    name: str  # BASE_MODEL, or the digest of its tuned weights
    weights: TunedWeights | None = None  # None for the base model, or if they have not been read
    logprobs: dict[int, float] = field(default_factory=dict)  # by the hash of the sequence

    @classmethod
    def of(cls, weights: TunedWeights | None) -> "Reference":
        if weights is None:
            return cls(BASE_MODEL)
        return cls(weights.digest(), replace(weights, reference=None))
