"""The part of SFTModule that holds the model: from stage to stage, with what it has learned."""

import gc
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_sft.console import warn_once
from lit_sft.device_memory import free_memory
from lit_sft.errors import UserError, one_of, require
from lit_sft.lazy import LazyTensors, Tensors, layout_of
from lit_sft.memory.estimate import ModelShape
from lit_sft.models import build
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.quantization import Quantization
from lit_sft.models.nn.recompute import Recompute
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import at_revision, is_folder
from lit_sft.models.pretrained.vocabulary import NewToken, new_tokens_of
from lit_sft.models.trained import Provenance, TunedWeights, structure
from lit_sft.models.tuning import adapter_names
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops.kernels import KernelChoice
from lit_sft.parallel import collectives
from lit_sft.parallel.base import Parallelism, TrainingSettings
from lit_sft.parallel.ddp import LightningStrategyAdapter
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage import full_run

IN_MEMORY = "memory"  # the origin of values that no file holds
_SEED_WITHOUT_TRAINER = 42


class ModelHolder(LightningModule):
    """`lm` goes through three states: absent, empty (on the meta device), and loaded.

    It is loaded for one strategy, device and precision. When a later stage needs another, the
    trained values are kept as `start`, and the model is made anew from those.
    """

    lm: CausalLM
    parallelism: Parallelism  # the strategy that `lm` is made for
    shape: ModelShape  # of the whole of `lm`, from before it was split
    _room: int  # the bytes that were free on the fullest device before `lm` was loaded

    def __init__(
        self,
        name_or_path: str,
        revision: str | None,
        adapter: str | None,
        method: Lora | Full,
        new_tokens: tuple[NewToken, ...],
        quantization: Quantization | None,
        kernels: KernelChoice,
    ) -> None:
        super().__init__()
        one_of((None, *get_args(Quantization)), "model", quantization=quantization)
        one_of(get_args(KernelChoice), "model", kernels=kernels)
        self.name_or_path = os.fspath(name_or_path)
        self.revision = revision
        self.adapter = os.fspath(adapter) if adapter else None
        self.method = method
        self._new_tokens = new_tokens
        self.quantization = quantization
        self.kernels = kernels
        self.start: TunedWeights | None = None  # what the next load gives the trainable parameters
        self.origin = self.adapter  # where their values are from; None while they are untrained
        self.provenance: Provenance | None = None  # what has made those values, if that is known

    @cached_property
    def source(self) -> str:
        """The base model's folder, or its hub name with the revision."""
        revision = adapter_files.base_revision(self.name_or_path, self.revision, self.adapter)
        if revision and is_folder(self.name_or_path):
            warn_once(f"{self.name_or_path} is a folder. Check that it holds {revision}.")
        return at_revision(self.name_or_path, revision)

    @cached_property
    def base(self) -> Base:
        return Base(self.source)

    @property
    def is_full(self) -> bool:
        return isinstance(self.method, Full)

    @property
    def added_tokens(self) -> tuple[NewToken, ...]:
        """Those of `model.new_tokens`, or those that trained values bring along."""
        self._read_adapter()
        if hasattr(self, "lm"):
            return self.lm.loader.vocabulary.tokens
        return new_tokens_of(self.start.config) if self.start else self._new_tokens

    @property
    def thinks(self) -> bool:
        """Whether the model was trained for prompts that switch thinking on."""
        self._read_adapter()
        return bool(self.provenance and self.provenance.thinks)

    def check_base(self) -> None:
        """Refuse values that were trained on other weights."""
        if self.start:
            self.base.check_matches(self.start)

    # Making the model

    @property
    def is_loaded(self) -> bool:
        return hasattr(self, "lm") and self.lm.is_loaded

    @property
    def _holds_trainable(self) -> bool:
        """A full run's model that is only evaluated has none: all its weights are frozen."""
        return self.is_loaded and bool(self.lm.trainable)

    @property
    def is_run_by_trainer(self) -> bool:
        return self._trainer is not None and self._trainer.state.status == "running"

    def build(self, dtype: torch.dtype, trains: bool = True, preview: bool = False) -> CausalLM:
        """A new empty model. Making it checks what is to train, and the values to start from.

        A `preview` needs no weights, unless there are such values to hold against them.
        """
        self._read_adapter()
        spec = build.ModelSpec(
            self.source, self.method, self._new_tokens, self.quantization, self.kernels
        )
        preview = preview and self.start is None
        lm = build.build_model(spec, self.start, dtype, trains=trains, preview=preview)
        if lm.why_unpacked:
            warn_once(f"This model trains one sequence at a time, unpacked: {lm.why_unpacked}.")
        return lm

    def _read_adapter(self) -> None:
        if self.start is None and self.adapter:
            self.start = adapter_files.read_adapter(self.adapter, self.source)
            self.provenance = self.start.provenance

    def prepare_model(
        self,
        parallelism: Parallelism,
        dtype: torch.dtype,
        recipe: TrainingSettings | None,
        processes: int,
    ) -> None:
        """Keep the loaded model if it suits, or else make an empty one for this strategy."""
        trains = recipe is not None or not self.is_run_by_trainer
        if self._suits(parallelism, dtype, trains):
            self.parallelism = parallelism
            return
        self.unload()
        self._read_adapter()
        if self.start:
            start = collectives.as_on_first_rank(
                parallelism.strategy, self.start, self.start.digest()
            )
            self.start, self.provenance = start, start.provenance
        lm = self.build(dtype, trains)
        parallelism.check(lm, recipe)

        def gather(value: Any) -> list[Any]:
            return collectives.all_gather(parallelism.strategy, value)

        build.choose_kernels(lm, parallelism.device, gather)
        self.lm, self.parallelism = lm, parallelism
        self.shape = ModelShape.of(lm)
        # All ranks must cut their packs alike, so they all go by the fullest device.
        self._room = min(gather(free_memory(parallelism.device, processes)))

    def _suits(self, parallelism: Parallelism, dtype: torch.dtype, trains: bool) -> bool:
        return (
            self.is_loaded
            and (self._holds_trainable or not trains)
            and self.parallelism.is_unsharded
            and parallelism.is_unsharded
            and self.parallelism.device == parallelism.device
            and self.lm.dtype == dtype
        )

    def load(self, seed: int, recompute: Recompute, tiles: int = 1) -> None:
        if not self.lm.is_loaded:
            self.check_base()
            # Lightning makes the GPU the default device here, but files are read on the host.
            with torch.device("cpu"):
                start = self.start
                values = start.tensors if start else build.initial_values(self.lm, seed)
                self.parallelism.parallelize(self.lm, values)
                build.load_model(self.lm, self.parallelism.device, values)
            self.lm.loader.prefer({})  # or it would hold on to them
        build.set_recompute(self.lm, recompute, tiles)

    def load_without_trainer(self) -> None:
        if not self.is_loaded:
            self.prepare_model(
                LightningStrategyAdapter(SingleDeviceStrategy(self.device)), torch.float32, None, 1
            )
            self.load(_SEED_WITHOUT_TRAINER, "none")

    def unload(self) -> None:
        """Free the model, and keep its trained values for the next one."""
        if self._holds_trainable:
            self.start = self._values_to_keep()
        self._drop_model()

    def _values_to_keep(self) -> TunedWeights | None:
        """A split full model goes by way of its file, as no process could hold its weights."""
        if self.is_full and not self.parallelism.is_unsharded and self.origin != IN_MEMORY:
            if self.start or self.origin is None:
                return self.start
            return full_run.read_weights(Path(self.origin))
        current = self.current()
        return replace(current, tensors=dict(current.tensors))

    def _drop_model(self) -> None:
        if hasattr(self, "lm"):
            self.parallelism.release()
            del self.lm
            vars(self).pop("recovery", None)  # which holds it too
            gc.collect()  # hooks tie it up in cycles, and the next model needs its memory

    # The trainable parameters, under names that no strategy changes

    def has_layers_for(self, trained: TunedWeights) -> bool:
        """Whether the loaded model takes these values as it is."""
        return self._holds_trainable and structure(trained.config) == structure(self.lm.tuning)

    def start_from(self, trained: TunedWeights) -> None:
        """Replace the trainable parameters, and the model too if it trains other ones."""
        kind = "full" if trained.is_full else "lora"
        require(
            trained.is_full == self.is_full,
            f"{trained.label} is of a run whose model.finetuning is {kind}. Set that here too.",
        )
        trained = adapter_names.convert_adapter(trained, self.source)
        if self.has_layers_for(trained):
            trained.check_fit(self.lm.trainable_shapes)
            self.parallelism.write_trainable(self.lm, trained.tensors)
        else:
            self._drop_model()
        self.start = trained
        self.origin, self.provenance = trained.label, trained.provenance

    def note_step(self, provenance: Provenance) -> None:
        """An optimizer step has changed the values."""
        self.origin, self.provenance = IN_MEMORY, provenance
        # Elsewhere a full model's `start` is taken to mean that its weights still equal it.
        if self.is_full:
            self.start = None

    def current(self) -> TunedWeights:
        """Every process must make this call. A full run's tensors are gathered as they are read."""
        if self._holds_trainable:
            tensors = self._if_finite(self.parallelism.read_trainable(self.lm))
        elif self.start:
            tensors = self.start.tensors
        else:
            raise UserError("This module has learned nothing yet. Train it, or load a checkpoint.")
        if not self.is_full:
            tensors = dict(tensors)
        left_out = self.start.left_out if self.start else ()
        origin = self.origin or IN_MEMORY
        return TunedWeights(self._any_model().tuning, tensors, origin, self.provenance, left_out)

    def _if_finite(self, tensors: Tensors) -> Tensors:
        def read(name: str) -> torch.Tensor:
            tensor = tensors[name]
            require(
                tensor.sum().isfinite(),  # which takes no memory
                f"{name} is not finite after step {self.global_step}. The run has stopped, and its "
                "checkpoints are untouched. Lower --model.learning_rate.",
            )
            return tensor

        return LazyTensors(layout_of(tensors), read)

    def _any_model(self) -> CausalLM:
        """For its config and its names."""
        return self.lm if self.is_loaded else self.build(torch.float32)
