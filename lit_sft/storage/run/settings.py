"""The settings that decide a tuned model's answers. They are saved with an adapter or export."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

from lit_sft import files
from lit_sft.data.sources import common_instruction, parse_sources, paths
from lit_sft.data.tokenize.encoder import THINKING_CHOICES, Thinking
from lit_sft.errors import UserError, first_line, one_of, require
from lit_sft.models.chat_format import inline_template_file
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.source import folder
from lit_sft.models.quantization import Quantization
from lit_sft.parsing import read_json

FILE = "lit_sft.json"
_VERSION = 1


@dataclass
class RunSettings:
    """The defaults are for a model that lit_sft has not tuned."""

    instruction: str | None = None  # goes before the last question of a dialogue
    chat_template: str | None = None  # as in `data.chat_template`, but never a file name
    thinks: bool = False  # whether prompts switch thinking on
    generation: Generation = field(default_factory=Generation)
    quantization: Quantization | None = None
    precision: str | None = None  # for serving an export, if the GPU's default would not do

    def __post_init__(self) -> None:
        one_of((None, *get_args(Quantization)), "model", quantization=self.quantization)
        one_of((True, False), "data", thinking=self.thinks)
        for key in ("instruction", "chat_template"):
            require(isinstance(getattr(self, key), str | None), f"data.{key} must be text.")

    def for_standalone_model(self) -> "RunSettings":
        """Such a model has the template in its tokenizer, and any quantization in its weights."""
        return RunSettings(self.instruction, None, self.thinks, self.generation)

    def write(self, target: Path) -> None:
        files.write_json(target / FILE, {"version": _VERSION} | asdict(self))

    @classmethod
    def read(cls, name_or_path: str, config: str) -> "RunSettings | None":
        """Read FILE from a folder or hub repository, or return None if it has no such file.

        `config` is the file that marks the folder as a model or an adapter, such as config.json.
        """
        path = folder(name_or_path, FILE, config=config) / FILE
        if not path.exists():
            return None
        values = read_json(path)
        require(
            values.pop("version", _VERSION) == _VERSION,
            f"{path} is from a later release. Upgrade lit_sft.",
        )
        try:
            generation = Generation(**values.pop("generation", {}))
            return cls(generation=generation, **values)
        except (TypeError, UserError) as error:
            raise UserError(f"Correct {path}: {first_line(error)}") from error


@dataclass
class TrainingData:
    """Where a run's records came from, and how their prompts were written."""

    sources: list[str]
    instruction: str | None = None
    chat_template: str | None = None  # as in `data.chat_template`
    thinking: Thinking = "auto"

    @classmethod
    def of_config(cls, data: dict[str, Any]) -> "TrainingData":
        """From the `data` section of a run's config."""
        one_of(THINKING_CHOICES, "data", thinking=data["thinking"])
        sources = parse_sources(data["train"], "train", {"instruction": data["instruction"]})
        instruction = common_instruction(sources)
        return cls(paths(data["train"]), instruction, data["chat_template"], data["thinking"])

    @classmethod
    def of_checkpoint(cls, content: dict[str, Any]) -> "TrainingData | None":
        """None if the checkpoint does not have the datamodule's settings."""
        try:
            return cls.of_config(content["datamodule_hyper_parameters"])
        except (KeyError, UserError):  # a subclass may have saved other arguments
            return None

    def run_settings(
        self, thinks: bool, generation: Generation, quantization: Quantization | None
    ) -> RunSettings:
        """`thinks` is the value that training chose. It is used if `thinking` is auto."""
        template = self.chat_template
        return RunSettings(
            self.instruction,
            inline_template_file(template) if template and isinstance(template, str) else template,
            thinks if self.thinking == "auto" else self.thinking,
            generation,
            quantization,
        )
