"""The program: it runs a command, and reports its error. This file imports nothing slow."""

import argparse
import gc
import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from lit_sft.cli.commands import COMMANDS, overview, usual_help
from lit_sft.cli.error_messages import explain, install_error_hooks
from lit_sft.cli.logging_setup import set_up_logging
from lit_sft.console import local_rank, log
from lit_sft.errors import Interrupted, UserError, require, suggest

# These commands take `fit`'s options, and their functions take the parsed `CLI`.
_TRAINER_COMMANDS = ("fit", "tune", "validate", "test", "predict", "check", "plan")
# These parse their own arguments, since jsonargparse cannot infer optional positional ones.
_SELF_PARSING = ("compare", "runs")
# Any other option that is given twice keeps its last value.
_REPEATABLE = {"serve": ("adapter", "allow_hosts", "allow_origins"), "chat": ("adapter",)}
_PARENT_VARIABLE = "LIT_SFT_PARENT"


def _import_from_cli(name: str) -> Any:
    """Import with garbage collection off, which saves a third of the time that torch takes."""
    gc.disable()
    try:
        return resolve_name(f"lit_sft.cli.{name}")
    finally:
        gc.freeze()  # modules are never freed, so later collections can skip them too
        gc.enable()


def _gather_repeated(arguments: list[str], options: Sequence[str]) -> list[str]:
    """Replace each of these options that is repeated with one list of its values."""
    for option in options:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(f"--{option}", action="append", default=[], dest="values")
        found, others = parser.parse_known_args(arguments)
        if len(found.values) > 1:
            arguments = [*others, f"--{option}={json.dumps(found.values, ensure_ascii=False)}"]
    return arguments


def dispatch(arguments: list[str]) -> None:
    # DeepSpeed's launcher puts its own option before the command.
    arguments = [word for word in arguments if not word.startswith("--local_rank=")]
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "--help_all", "--version"):
        print(version("lit_sft") if command == "--version" else overview())
        return
    require(
        command in COMMANDS,
        f"{command} is not a command.{suggest(command, COMMANDS)} See `lit_sft --help`.",
    )
    if "--help" in rest or "-h" in rest:
        print(usual_help(command))
        return
    rest = ["--help" if word == "--help_all" else word for word in rest]
    function = _import_from_cli(COMMANDS[command].function)
    if command in _TRAINER_COMMANDS:
        function(_import_from_cli("parser:CLI")(command, rest, COMMANDS[command].summary))
    elif command in _SELF_PARSING:
        function(rest)
    else:
        from jsonargparse import auto_cli

        from lit_sft.cli.base_parser import PARSER_MODE, FunctionParser

        auto_cli(
            function,
            _gather_repeated(rest, _REPEATABLE.get(command, ())),
            parser_class=FunctionParser,
            prog=f"lit_sft {command}",
            parser_mode=PARSER_MODE,
        )


def _exit_with_parent() -> None:
    """If the first process is killed, its workers would wait forever and keep their GPUs."""
    parent = int(os.environ.setdefault(_PARENT_VARIABLE, str(os.getpid())))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if parent != os.getpid() and local_rank():
        threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    set_up_logging()
    install_error_hooks()
    _exit_with_parent()
    try:
        dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        if (message := explain(error, sys.argv[1:])) is None or os.environ.get("LIT_SFT_DEBUG"):
            raise
        interrupted = isinstance(error, Interrupted)
        if local_rank():
            if interrupted:
                os._exit(0)
            # Most errors occur in every process. Wait, so that the first process can report the
            # error and end this one.
            time.sleep(10)
        sys.stdout.flush()
        log.disabled = False  # a user's `logging.config.dictConfig` disables existing loggers
        log.error(message if interrupted else f"Error: {message}")
        # sys.exit would run clean-up code that can wait for processes which have already died.
        os._exit(error.exit_code if isinstance(error, UserError) else 1)


if __name__ == "__main__":
    main()
