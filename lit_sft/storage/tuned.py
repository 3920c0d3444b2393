"""A run's model, for the commands that use it without a Trainer."""

from dataclasses import dataclass
from typing import Any, get_args

from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.encoder import THINKING_CHOICES
from lit_sft.data.sources import parse_sources, paths
from lit_sft.errors import UserError, first_line, one_of
from lit_sft.models import wrapped_adapters
from lit_sft.models.base import Base
from lit_sft.models.chat_format import load_chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.quantization import Quantization
from lit_sft.models.source import at_revision, load_config
from lit_sft.models.trained import Trained
from lit_sft.models.vocabulary import new_tokens_of
from lit_sft.ops.kernels import KernelChoice
from lit_sft.storage.run import Run


@dataclass
class Tuned:
    run: Run
    trained: Trained
    base: Base
    quantization: Quantization | None
    kernels: KernelChoice
    generation: Generation
    instruction: str | None
    train_sources: list[str]
    chat_template: str | None
    thinks: bool  # whether prompts switch thinking on

    def chat_format(self) -> ChatFormat:
        return load_chat_format(
            self.base.source, self.chat_template, new_tokens_of(self.trained.config)
        )

    @classmethod
    def open(cls, path: str | None, ckpt_path: str | None) -> "Tuned":
        """With no `path`, the run is the one that holds the checkpoint, or else the latest."""
        holder = Run.holding(ckpt_path) if ckpt_path not in (None, "last", "best") else None
        run = holder if holder and not path else Run.find(path)
        log.info(f"Using the run {run.path}")
        config = run.config()
        model, data = config["model"], config["data"]
        source = at_revision(model["name_or_path"], model.get("revision"))
        trained = run.trained(ckpt_path, source)
        thinking = data.get("thinking", "auto")
        try:
            tuned = cls(
                run,
                trained,
                Base(source),
                model["quantization"],
                model.get("kernels", "auto"),  # version 1 has no such key
                Generation(**model["generation"]),
                _instruction(data),
                paths(data["train"]),
                data.get("chat_template"),
                trained.thinks if thinking == "auto" else thinking,
            )
            one_of(THINKING_CHOICES, "data", thinking=thinking)
            one_of((None, *get_args(Quantization)), "model", quantization=tuned.quantization)
            one_of(get_args(KernelChoice), "model", kernels=tuned.kernels)
        except KeyError as error:
            raise UserError(f"{run.config_file} lacks the key {error}. Put it back.") from error
        except (TypeError, UserError) as error:
            raise UserError(f"Correct {run.config_file}: {first_line(error)}") from error
        load_config(tuned.base.source)  # says more of a wrong folder than its missing weights do
        tuned.base.require_that_of(trained)
        tuned.trained = wrapped_adapters.fitted(trained, source)
        return tuned


def _instruction(data: dict[str, Any]) -> str | None:
    """The one that all training records got. If the sources differ, a prompt must bring its own."""
    sources = parse_sources(data["train"], "train", {"instruction": data["instruction"]})
    instructions = {source.instruction for source in sources}
    return instructions.pop() if len(instructions) == 1 else None
