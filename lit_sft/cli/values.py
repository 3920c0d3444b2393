"""How the parser reads an option's value: as YAML, but text that looks like a comment is text."""

from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

from lit_sft.parsing import load_yaml

PARSER_MODE = "lit_sft"
_NULL = ("null", "Null", "NULL", "~")


def _load(text: str) -> Any:
    value = get_loader("yaml")(text)
    if value is None and text.strip() not in _NULL:  # such as "### Task", "---" or "&c"
        return text
    if isinstance(value, dict | list):
        load_yaml(text)  # refuses a repeated key
    return value


set_loader(PARSER_MODE, _load, (yaml.YAMLError,))
