"""The settings for generating text."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lit_sft.errors import at_least, require
from lit_sft.models.json_schema import MAX_SCHEMA_CHARACTERS, Schema, check_schema
from lit_sft.parsing import read_json

# Switches sampling off. `Generation` then refuses any sampling setting that is not neutral.
GREEDY = {"do_sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
UNCONSTRAINED = {"json_schema": None, "choices": None}
TOKENS_WITHOUT_DATA = 512  # the value of `max_new_tokens: auto` when there are no reference answers


@dataclass
class Generation:
    """How to decode. The model's own generation_config.json gives only its stop tokens.

    Args:
        max_new_tokens: The most tokens in an answer. auto leaves room for twice the longest
            answer in the data.
        do_sample: Sample each token, instead of taking the likeliest one.
        temperature: Divides the logits before sampling.
        top_k: Sample from this many of the likeliest tokens. 0 means all tokens.
        top_p: Sample from the likeliest tokens that together have this much probability.
        num_beams: More than 1 is beam search.
        length_penalty: In beam search, a larger value favours longer answers.
        repetition_penalty: A value above 1 makes repeated tokens less likely.
        no_repeat_ngram_size: No n-gram of this many tokens is repeated. 0 turns this off.
        json_schema: Each answer is JSON that fits this schema. Give the schema, or its file.
        choices: Each answer is one of these texts.
    """

    max_new_tokens: int | Literal["auto"] = "auto"
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    # Given `Any` in these types, the command line's parser would read each text as YAML again.
    json_schema: dict | str | None = None
    choices: list | None = None

    def __post_init__(self) -> None:
        key = "model.generation"
        at_least(1, key, max_new_tokens=self.token_limit, num_beams=self.num_beams)
        at_least(0, key, top_k=self.top_k, no_repeat_ngram_size=self.no_repeat_ngram_size)
        at_least(
            1e-3, key, temperature=self.temperature, repetition_penalty=self.repetition_penalty
        )
        require(0 < self.top_p <= 1, f"{key}.top_p is {self.top_p}. Set it in (0, 1].")
        require(
            self.do_sample or (self.temperature, self.top_k, self.top_p) == (1, 0, 1),
            f"temperature, top_k and top_p need sampling. Add --{key}.do_sample true.",
        )
        if self.json_schema is not None:
            self.json_schema = inline_schema_file(self.json_schema)
            check_schema(self.json_schema, f"{key}.json_schema")
        if self.choices is not None:
            _check_choices(self.choices, f"{key}.choices")
            self.choices = list(dict.fromkeys(self.choices))
        given = [name for name in UNCONSTRAINED if getattr(self, name) is not None]
        require(len(given) < 2, f"{key} has json_schema and choices. Set one of them to null.")
        for name in given:
            require(self.num_beams == 1, f"Beams cannot enforce {name}. Set {key}.num_beams to 1.")

    def changed(self, **changes: Any) -> "Generation":
        """A copy, without the settings that the changes would contradict."""
        if changes.get("do_sample") is False:
            changes = GREEDY | changes
        if any(changes.get(name) is not None for name in UNCONSTRAINED):
            changes = UNCONSTRAINED | changes
        return replace(self, **changes)

    def for_transformers(self) -> dict[str, Any]:
        """The settings that transformers' `GenerationConfig` has too."""
        return {key: value for key, value in asdict(self).items() if key not in UNCONSTRAINED}

    @property
    def schema(self) -> Schema | None:
        """`json_schema`, which is never a file name once the settings are constructed."""
        return self.json_schema if isinstance(self.json_schema, dict) else None

    @property
    def token_limit(self) -> int:
        """`max_new_tokens` as a number. A job with data resolves auto before reading this."""
        return TOKENS_WITHOUT_DATA if self.max_new_tokens == "auto" else self.max_new_tokens


def inline_schema_file(json_schema: Any) -> Any:
    """If this value of `json_schema` names a file, replace it with the file's schema."""
    if not isinstance(json_schema, str | os.PathLike):
        return json_schema
    path = Path(json_schema).expanduser()
    require(
        os.path.isfile(path),  # noqa: PTH113  (Path.is_file raises if the text is too long)
        f"model.generation.json_schema: there is no file {str(json_schema)[:80]}. Give a JSON "
        "file, or the schema itself.",
    )
    return read_json(path, "Correct it")


def _check_choices(choices: Any, key: str) -> None:
    require(isinstance(choices, list | tuple) and choices, f"{key} must be a list, such as [a, b].")
    for choice in choices:
        require(
            isinstance(choice, str),
            f"{key} has {choice!r}, which is not text. YAML reads yes, no and digits as booleans "
            """and numbers, so put each choice in quotes, as in '["yes", "no"]'.""",
        )
        require(
            choice and choice == choice.strip(),
            f"{key} has {choice!r}. A choice must not be empty, or start or end with white space.",
        )
    size = sum(map(len, choices))
    require(
        size <= MAX_SCHEMA_CHARACTERS,
        f"{key} has {size:,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}. Give fewer.",
    )
