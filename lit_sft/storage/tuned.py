"""A run's model, for the commands that use it without a Trainer."""

from dataclasses import dataclass
from typing import get_args

from lit_sft.console import log
from lit_sft.data.sources import as_list
from lit_sft.errors import UserError, first_line, one_of
from lit_sft.models.base import Base
from lit_sft.models.generation import Generation
from lit_sft.models.lora import Adapter
from lit_sft.models.quantization import Quantization
from lit_sft.models.source import at_revision, load_config
from lit_sft.ops.kernels import KernelChoice
from lit_sft.storage.run import Run


@dataclass
class Tuned:
    run: Run
    adapter: Adapter
    base: Base
    quantization: Quantization | None
    kernels: KernelChoice
    generation: Generation
    instruction: str | None
    train_sources: list[str]

    @classmethod
    def open(cls, path: str | None, ckpt_path: str | None) -> "Tuned":
        """With no `path`, the run is the one that holds the checkpoint, or else the latest."""
        holder = Run.holding(ckpt_path) if ckpt_path not in (None, "last", "best") else None
        run = holder if holder and not path else Run.find(path)
        log.info(f"Using the run {run.path}")
        config, adapter = run.config(), run.adapter(ckpt_path)
        model, data = config["model"], config["data"]
        try:
            tuned = cls(
                run,
                adapter,
                Base(at_revision(model["name_or_path"], model.get("revision"))),
                model["quantization"],
                model.get("kernels", "auto"),  # version 1 has no such key
                Generation(**model["generation"]),
                data["instruction"],
                as_list(data["train"]),
            )
            one_of((None, *get_args(Quantization)), "model", quantization=tuned.quantization)
            one_of(get_args(KernelChoice), "model", kernels=tuned.kernels)
        except KeyError as error:
            raise UserError(f"{run.config_file} lacks the key {error}. Put it back.") from error
        except (TypeError, UserError) as error:
            raise UserError(f"Correct {run.config_file}: {first_line(error)}") from error
        load_config(tuned.base.source)  # says more of a wrong folder than its missing weights do
        tuned.base.require_that_of(adapter)
        return tuned
