"""What decides a run's answers beside its weights. It goes along with an adapter or an export."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

from lit_sft import files
from lit_sft.data.sources import common_instruction, parse_sources, paths
from lit_sft.data.tokenize.encoder import THINKING_CHOICES, Thinking
from lit_sft.errors import UserError, first_line, one_of, require
from lit_sft.models.chat_format import without_file
from lit_sft.models.generation import Generation
from lit_sft.models.nn.quantization import Quantization
from lit_sft.models.pretrained.source import folder
from lit_sft.parsing import read_json

FILE = "lit_sft.json"
_VERSION = 1


@dataclass
class RunSettings:
    """The defaults are for a model that no run has made."""

    instruction: str | None = None  # goes before each question
    chat_template: str | None = None  # as in `data.chat_template`, but no file's name
    thinks: bool = False  # whether prompts switch thinking on
    generation: Generation = field(default_factory=Generation)
    quantization: Quantization | None = None
    precision: str | None = None  # to serve an export in, if that is not a GPU's default

    def __post_init__(self) -> None:
        one_of((None, *get_args(Quantization)), "model", quantization=self.quantization)
        one_of((True, False), "data", thinking=self.thinks)
        for key in ("instruction", "chat_template"):
            require(isinstance(getattr(self, key), str | None), f"data.{key} is no text.")

    def for_whole_model(self) -> "RunSettings":
        """Such a folder has the template in its tokenizer, and any rounding in its weights."""
        return RunSettings(self.instruction, None, self.thinks, self.generation)

    def write(self, target: Path) -> None:
        files.write_json(target / FILE, {"version": _VERSION} | asdict(self))

    @classmethod
    def read(cls, name_or_path: str, config: str) -> "RunSettings | None":
        """From the folder or hub repository that has the file `config`. None if it has none."""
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
        """From the `data` section. Version 1 had no keys for the template and for thinking."""
        thinking = data.get("thinking", "auto")
        one_of(THINKING_CHOICES, "data", thinking=thinking)
        sources = parse_sources(data["train"], "train", {"instruction": data["instruction"]})
        instruction = common_instruction(sources)
        return cls(paths(data["train"]), instruction, data.get("chat_template"), thinking)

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
        """`thinks` is what training has chosen, where that was left to the data."""
        template = self.chat_template
        return RunSettings(
            self.instruction,
            without_file(template) if template and isinstance(template, str) else template,
            thinks if self.thinking == "auto" else self.thinking,
            generation,
            quantization,
        )
