"""The part of SFTModule that holds the model: from stage to stage, and in and out of files."""

import gc
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.saving import load_hparams_from_yaml
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_sft.console import warn_once
from lit_sft.data.dropout_keys import KeyScheme
from lit_sft.errors import one_of, require
from lit_sft.models import building, lora
from lit_sft.models.base import Base
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.lora import Adapter, Lora, Provenance
from lit_sft.models.quantization import Quantization
from lit_sft.models.recompute import Recompute
from lit_sft.models.source import at_revision
from lit_sft.ops.kernels import KernelChoice
from lit_sft.parallel import collectives
from lit_sft.parallel.base import Parallelism, Recipe
from lit_sft.parallel.budget import BudgetPlanner, Workload, free_memory
from lit_sft.parallel.ddp import Stock
from lit_sft.parallel.estimate import ModelShape
from lit_sft.storage import adapter as adapter_files
from lit_sft.storage.checkpoint import Checkpoint
from lit_sft.storage.run import Run, read_checkpoint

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

    def __init__(
        self,
        name_or_path: str,
        revision: str | None,
        adapter: str | None,
        lora: Lora,
        quantization: Quantization | None,
        kernels: KernelChoice,
    ) -> None:
        super().__init__()
        one_of((None, *get_args(Quantization)), "model", quantization=quantization)
        one_of(get_args(KernelChoice), "model", kernels=kernels)
        self.name_or_path = os.fspath(name_or_path)
        self.revision = revision
        self.adapter = os.fspath(adapter) if adapter else None
        self.lora = lora
        self.quantization = quantization
        self.kernels = kernels
        self.start: Adapter | None = None  # what the next load gives the trainable parameters
        self.origin = self.adapter  # where their values are from; None while they are untrained
        self.provenance: Provenance | None = None  # what has made those values, if that is known
        self.key_scheme: KeyScheme = "prefix"  # of the dropout; a resumed run keeps its own

    @cached_property
    def source(self) -> str:
        """The base model's folder, or its hub name with the revision."""
        revision = adapter_files.base_revision(self.name_or_path, self.revision, self.adapter)
        adapter_files.warn_of_other_revision(self.name_or_path, revision, self.adapter)
        return at_revision(self.name_or_path, revision)

    @cached_property
    def base(self) -> Base:
        return Base(self.source)

    @property
    def thinks(self) -> bool:
        """Whether the adapter was trained for prompts that switch thinking on."""
        self._read_adapter()
        return bool(self.provenance and self.provenance.thinks)

    def check_base(self) -> None:
        """Only an adapter that was named as such may go on other weights than its own."""
        if self.start is None:
            return
        if not self.adapter:
            self.base.require_that_of(self.start)
        elif not self.base.may_be_that_of(self.start):
            warn_once(f"{self.adapter} was trained on other weights than those of {self.source}.")

    # Making the model

    @property
    def is_loaded(self) -> bool:
        return hasattr(self, "lm") and self.lm.is_loaded

    @property
    def is_run_by_trainer(self) -> bool:
        return self._trainer is not None and self._trainer.state.status == "running"

    def build(self, dtype: torch.dtype) -> CausalLM:
        """A new empty model. Making it checks the LoRA targets and the adapter."""
        self._read_adapter()
        lm = building.build_model(
            self.source, self.lora, self.start, dtype, self.quantization, self.kernels
        )
        if lm.why_padded:
            warn_once(f"This model takes the slower, padded path: {lm.why_padded}.")
        return lm

    def _read_adapter(self) -> None:
        if self.start is None and self.adapter:
            self.start = adapter_files.read_adapter(self.adapter)
            self.provenance = self.start.provenance

    def prepare_model(
        self, parallelism: Parallelism, dtype: torch.dtype, recipe: Recipe | None, processes: int
    ) -> None:
        """Keep the loaded model if it suits, or else make an empty one for this strategy."""
        if self._suits(parallelism, dtype):
            self.parallelism = parallelism
            return
        self.unload()
        self._read_adapter()
        if self.start:
            start = collectives.as_on_first_rank(
                parallelism.strategy, self.start, self.start.digest()
            )
            self.start, self.provenance = start, start.provenance
        lm = self.build(dtype)
        parallelism.check(lm, recipe)

        def gather(value: Any) -> list[Any]:
            return collectives.all_gather(parallelism.strategy, value)

        building.choose_kernels(lm, parallelism.device, gather)
        self.lm, self.parallelism = lm, parallelism
        self.shape = ModelShape.of(lm)  # only now: plain kernels keep more activations
        # All ranks must cut their packs alike, so they all go by the fullest device.
        self._room = min(gather(free_memory(parallelism.device, processes)))

    def _suits(self, parallelism: Parallelism, dtype: torch.dtype) -> bool:
        return (
            self.is_loaded
            and self.parallelism.holds_whole_model
            and parallelism.holds_whole_model
            and self.parallelism.device == parallelism.device
            and self.lm.dtype == dtype
        )

    def planner(self, workload: Workload) -> BudgetPlanner:
        on_gpu = self.parallelism.device.type == "cuda"
        return BudgetPlanner(self.shape, self.parallelism.dims, workload, self._room, on_gpu)

    def load(self, seed: int, recompute: Recompute) -> None:
        if not self.lm.is_loaded:
            self.check_base()
            # Lightning makes the GPU the default device here, but files are read on the host.
            with torch.device("cpu"):
                start = self.start
                values = start.tensors if start else building.initial_values(self.lm, seed)
                self.parallelism.parallelize(self.lm, values)
                building.load_model(self.lm, self.parallelism.device, values)
        building.set_recompute(self.lm, recompute)

    def load_without_trainer(self) -> None:
        if not self.is_loaded:
            self.prepare_model(Stock(SingleDeviceStrategy(self.device)), torch.float32, None, 1)
            self.load(_SEED_WITHOUT_TRAINER, "none")

    def unload(self) -> None:
        """Free the model, and keep its trained values for the next one."""
        if self.is_loaded:
            self.start = self.current_adapter()
        self._drop_model()

    def _drop_model(self) -> None:
        if hasattr(self, "lm"):
            self.parallelism.release()
            del self.lm
            gc.collect()  # hooks tie it up in cycles, and the next model needs its memory

    # The trainable parameters, under names that no strategy changes

    def has_layers_for(self, adapter: Adapter) -> bool:
        """Whether the loaded model takes the adapter's values as it is."""
        if not self.is_loaded:
            return False
        return lora.structure(adapter.config) == lora.structure(self.lm.adapter_config)

    def start_from(self, adapter: Adapter) -> None:
        """Replace the trainable parameters, and the LoRA layers too if they differ."""
        if self.has_layers_for(adapter):
            adapter.check_fit(self.lm.trainable_shapes)
            self.parallelism.write_trainable(self.lm, adapter.tensors)
        else:
            self._drop_model()
        self.start = adapter
        self.origin, self.provenance = adapter.origin, adapter.provenance

    def current_adapter(self) -> Adapter:
        """Under DeepSpeed, every process must make this call."""
        return self.adapter_in(self.state_dict())

    def adapter_in(self, state_dict: Mapping[str, Any]) -> Adapter:
        tensors = {name: t for name, t in state_dict.items() if name.startswith(lora.PREFIX)}
        require(tensors, "This module has no adapter yet. Train it, or load a checkpoint.")
        require(
            all(tensor.isfinite().all() for tensor in tensors.values()),
            f"The adapter is not finite after step {self.global_step}. The run has stopped, and "
            "its checkpoints are untouched. Lower --model.learning_rate.",
        )
        lm = self.lm if self.is_loaded else self.build(torch.float32)
        return Adapter(lm.adapter_config, tensors, self.origin or IN_MEMORY, self.provenance)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's layout. Every process calls this, and the first writes."""
        adapter = self.current_adapter()
        if self.global_rank == 0:
            adapter_files.write_adapter(adapter, Path(folder))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The trainable parameters, whole and in fp32, and whatever a subclass has added."""
        with self._without_model():
            state = super().state_dict(*args, **kwargs)
        if self.is_loaded:
            state.update(self.parallelism.read_trainable(self.lm))
        elif self.start:
            state.update(self.start.tensors)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        ours = {name for name in state_dict if name.startswith(lora.PREFIX)}
        if ours or strict:
            adapter = self.adapter_in(state_dict)
            if self.is_run_by_trainer:  # `on_load_checkpoint` has set the provenance
                adapter.origin = str(self.trainer.ckpt_path)
            else:
                adapter.origin, adapter.provenance = IN_MEMORY, None
            self.start_from(adapter)
        others = {name: value for name, value in state_dict.items() if name not in ours}
        with self._without_model():
            return super().load_state_dict(others, strict, assign)

    @contextmanager
    def _without_model(self) -> Iterator[None]:
        """Hides `lm` from torch, which would walk its frozen weights."""
        lm = getattr(self, "lm", None)
        if lm is not None:
            del self.lm
        try:
            yield
        finally:
            if lm is not None:
                self.lm = lm

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        hparams_file: str | os.PathLike[str] | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Rebuild the module from a checkpoint of any version. `kwargs` replace saved settings.

        Lightning's own would load the frozen weights at once, whole and in every process. Here
        they wait for a Trainer, which knows where they go, so `map_location` has no effect.
        The file is always read with `weights_only=True`.
        """
        path = os.fspath(checkpoint_path)
        content = read_checkpoint(path)
        adapter = Checkpoint.of(content, path).adapter
        settings = content["hyper_parameters"]
        if content["version"] == 1 and (run := Run.holding(path)):
            settings = run.config()["model"]  # that version's checkpoints hold only some
        if hparams_file:
            settings = load_hparams_from_yaml(Path(hparams_file))
        settings = settings | {"adapter": None, "revision": adapter.config.get("revision")}
        parameters = inspect.signature(cls.__init__).parameters
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            settings = {name: value for name, value in settings.items() if name in parameters}

        module = cls(**settings | kwargs)
        module.start_from(adapter)
        module.on_load_checkpoint(content)
        module.load_state_dict(content["state_dict"], strict=strict is not False)
        module.start_from(adapter)  # again: a state dict does not say where it is from
        return module
