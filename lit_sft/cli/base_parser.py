"""What the parsers of all commands share: how a value is read, and how a mistake is reported."""

import argparse
import difflib
import re
from collections.abc import Collection
from typing import Any, NoReturn

import jsonargparse
import yaml

from lit_sft.errors import UserError, suggest
from lit_sft.parsing import MAX_DEPTH, load_yaml

PARSER_MODE = "lit_sft"  # the name under which jsonargparse finds `_load_option`
_NULL_SPELLINGS = ("null", "Null", "NULL", "~")
# What other trainers call some of fit's options
_OTHER_NAMES = {
    "lr": "model.learning_rate",
    "epochs": "trainer.max_epochs",
    "num_train_epochs": "trainer.max_epochs",
    "batch_size": "data.global_batch_size",
    "model_name_or_path": "model.name_or_path",
    "output_dir": "run",
    "report_to": "trainer.logger",
}


def _load_option(text: str) -> Any:
    """Read an option's value as YAML, but keep text that YAML would take for a comment."""
    if text.count("[") + text.count("{") > MAX_DEPTH:
        load_yaml(text)  # refuses deep nesting, on which the next loader would overflow the stack
    value = jsonargparse.get_loader("yaml")(text)
    if value is None and text.strip() not in _NULL_SPELLINGS:  # such as "### Task", "---" or "&c"
        return text
    if isinstance(value, dict | list):
        load_yaml(text)  # refuses a repeated key
    return value


jsonargparse.set_loader(PARSER_MODE, _load_option, (yaml.YAMLError,))


class SuggestingParser(argparse.ArgumentParser):
    """Answers a mistyped option with the right one, and not with a page of usage."""

    def error(self, message: str, *_: Any) -> NoReturn:
        unknown = re.search(
            r"(?:[Uu]nrecognized arguments: -+|[Kk]ey '|[Oo]ption ')([\w.-]+)", message
        )
        hint = ""
        if unknown:
            group = re.search(r"Group '([\w.]+)'", message)
            key = f"{group[1]}.{unknown[1]}" if group else unknown[1]
            known = [action.dest for action in self._actions if action.dest != key]
            hint = _suggest_key(key, known)
        raise UserError(f"{message.rstrip('.')}.{hint}\nSee `{self.prog} --help`.")


class FunctionParser(SuggestingParser, jsonargparse.ArgumentParser):
    """For the commands whose options are a function's parameters."""


def _suggest_key(key: str, known: Collection[str]) -> str:
    """A key may be misspelled, be in the wrong section, or lack its section."""
    key = key.replace("-", "_")
    name = key.rpartition(".")[2]
    if key not in known and _OTHER_NAMES.get(name) in known:
        key = _OTHER_NAMES[name]
    names = {each.rpartition(".")[2] for each in known}
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    same_name = [each for each in known if each.rpartition(".")[2] in close]
    if key not in known and same_name:
        return f" Did you mean {difflib.get_close_matches(key, same_name, n=1, cutoff=0)[0]}?"
    return suggest(key, known)
