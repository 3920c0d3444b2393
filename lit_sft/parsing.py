"""Reading settings: YAML and JSON files, and the names of a user's classes and functions.

Every error names the file. A repeated key is an error.
"""

import json
import os
import pkgutil
import sys
from collections import Counter
from dataclasses import asdict, is_dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import yaml
from yaml.composer import ComposerError

from lit_sft.errors import UserError, first_line, require

MAX_DEPTH = 64
_Entry = tuple[yaml.ScalarNode, Any]  # a key, and the node of its value
T = TypeVar("T")


class RepeatedKey(yaml.YAMLError):
    pass


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last value."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Limit the nesting, because Python's stack would overflow at a few hundred levels."""
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                problem = f"it is nested more than {MAX_DEPTH} levels deep"
                raise ComposerError(problem=problem, problem_mark=self.peek_event().start_mark)
            return super().compose_node(parent, index)
        finally:
            self._depth -= 1

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        entries = _entries(node)
        for position, (key, value) in enumerate(entries):
            above = entries[:position]
            earlier = _find(key.value, above)
            if not earlier and isinstance(value, yaml.MappingNode):
                # A section `model:` would also replace a `model.learning_rate:` above it.
                earlier = next((k for k, _ in above if k.value.startswith(f"{key.value}.")), None)
            if earlier:
                first, second = earlier.start_mark.line + 1, key.start_mark.line + 1
                raise RepeatedKey(f"{key.value} appears twice, in lines {first} and {second}")
        return node


def _entries(node: yaml.MappingNode) -> list[_Entry]:
    """The mapping's entries, except for merge keys (`<<`), which may repeat."""
    return [(k, v) for k, v in node.value if isinstance(k, yaml.ScalarNode) and k.value != "<<"]


def _find(name: str, entries: list[_Entry]) -> yaml.ScalarNode | None:
    """Find the key for a name such as `model.learning_rate`, written with dots or nested."""
    for key, value in entries:
        if key.value == name:
            return key
        section = f"{key.value}."
        is_its_section = isinstance(value, yaml.MappingNode) and name.startswith(section)
        if is_its_section and (found := _find(name.removeprefix(section), _entries(value))):
            return found
    return None


def load_yaml(content: str | bytes) -> Any:
    return yaml.load(content, _Loader)


def read_yaml(path: Path) -> Any:
    try:
        return load_yaml(path.read_bytes())
    except RepeatedKey as error:
        raise UserError(f"{path}: {error}. Merge the two, or remove one.") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise UserError(f"{path}, line {line}: {error.problem}. Correct its YAML.") from error
    except ValueError as error:  # such as a date that does not exist
        raise UserError(f"{path}: {error}. Put that value in quotes.") from error


def read_json(path: Path, fix: str = "Download or copy it again") -> dict[str, Any]:
    """Read a file that holds one JSON object. `fix` is the advice if the file is damaged."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            require(count == 1, f"{path}: {key} appears twice. Merge the two, or remove one.")
        return dict(pairs)

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is truncated or not JSON ({first_line(error)}). {fix}.") from error
    require(isinstance(content, dict), f"{path} does not hold a JSON object. {fix}.")
    return content


def search_working_folder() -> None:
    """Let imports find a user's modules in the working folder, as `python -m lit_sft` does."""
    if "" not in sys.path:
        sys.path.append("")


def import_name(path: str, what: str, fix: str) -> Any:
    """Import a user's MODULE.NAME. In an error, `what` names its role and `fix` is the advice."""
    search_working_folder()
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"The {what} {path} cannot be imported: {first_line(error)}.\n{fix}"
        ) from error


def import_class(class_path: str, base: type[T], what: str, fix: str) -> type[T]:
    found = import_name(class_path, f"{what} class", fix)
    if not (isinstance(found, type) and issubclass(found, base)):
        package = base.__module__.partition(".")[0]
        raise UserError(
            f"{class_path} is not a subclass of {package}.{base.__name__}. Name one that is."
        )
    return found


def plain(value: Any) -> Any:
    """Convert a value to the types that YAML and JSON can hold, or raise TypeError."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return plain(asdict(value))
    raise TypeError(type(value).__name__)
