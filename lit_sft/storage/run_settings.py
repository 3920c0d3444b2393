"""What decides a run's answers beside its weights. It goes along with an adapter or an export."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import get_args

from lit_sft import files
from lit_sft.errors import UserError, first_line, one_of, require
from lit_sft.models.generation import Generation
from lit_sft.models.quantization import Quantization
from lit_sft.models.source import folder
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
