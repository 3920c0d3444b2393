"""The program: runs a command, and turns errors into messages. It imports nothing slow."""

import argparse
import gc
import json
import logging
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Sequence
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from lit_sft.cli.commands import COMMANDS, overview, usual_help
from lit_sft.console import local_rank, log, set_up_logging
from lit_sft.data.records.columns import WrongColumns
from lit_sft.errors import Interrupted, UserError, is_out_of_memory, require, suggest
from lit_sft.files import DISK_FULL, CannotWrite

# These commands take `fit`'s options, and their functions take the parsed `CLI`.
_TRAINER_COMMANDS = ("fit", "tune", "validate", "test", "predict", "check", "plan")
# These parse their own arguments, since jsonargparse cannot infer optional positional ones.
_SELF_PARSING = ("compare", "runs")
# Any other option that is given twice keeps its last value.
_REPEATABLE = {"serve": ("adapter", "allow_hosts", "allow_origins"), "chat": ("adapter",)}
_PARENT_VARIABLE = "LIT_SFT_PARENT"
_LOST_PROCESS = (
    "Another process of this job has died or is not responding. Look for its error message. If "
    "there is none, check whether the system has killed it for lack of memory."
)
_LOST_CONNECTION = re.compile(
    "Connection (closed|reset)|Broken pipe|Failed to recv|timed out|wait timeout|process exited",
    re.IGNORECASE,
)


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

        from lit_sft.cli.mistakes import FunctionParser
        from lit_sft.parsing import PARSER_MODE

        auto_cli(
            function,
            _gather_repeated(rest, _REPEATABLE.get(command, ())),
            parser_class=FunctionParser,
            prog=f"lit_sft {command}",
            parser_mode=PARSER_MODE,
        )


def _how_to_continue(arguments: list[str]) -> str:
    command = next((word for word in arguments if word in COMMANDS), None)
    if command in ("fit", "tune"):
        return "Then resume with --ckpt_path last, or start again if it has saved no checkpoint."
    if command in ("validate", "test", "predict"):
        return "Then run the same command again, which continues where this one stopped."
    return "Then run the same command again."


def _is_lost_process(error: BaseException) -> bool:
    """Whether torch.distributed has lost its connection to another process of this job."""
    # torch.distributed is slow to import. If it is not loaded, it cannot have raised the error.
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(error, RuntimeError):
        return False
    if distributed.is_initialized():
        processes = distributed.get_world_size()
    else:  # the process group has not been formed yet
        processes = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    text = str(error)
    # NCCL and the store raise a DistError. Gloo raises a RuntimeError that names its source file.
    is_distributed = isinstance(error, distributed.DistError) or "gloo/transport/" in text
    return processes > 1 and is_distributed and bool(_LOST_CONNECTION.search(text))


def explain(error: BaseException, arguments: list[str]) -> str | None:
    """Return the message to show for an error, or None if the error is a bug."""
    text, how_to_continue = str(error), _how_to_continue(arguments)
    if isinstance(error, CannotWrite) and error.disk_is_full:
        return f"{text} {how_to_continue}"
    if isinstance(error, WrongColumns) and error.options:  # appended options override earlier ones
        command = shlex.join(["lit_sft", *map(str, arguments), *error.options])
        return f"{text} The entire command:\n  {command}"
    if isinstance(error, UserError):
        return text
    # Compare the class by name, because Lightning is slow to import. Its check of
    # val_check_interval raises a plain ValueError.
    if type(error).__name__ == "MisconfigurationException" or "`val_check_interval` (" in text:
        return f"{text} Check the trainer.* options."
    if is_out_of_memory(error):
        return (
            "Out of memory. Try, in this order: a small number as --data.micro_batch_size (the "
            "result stays the same), --model.recompute full, a smaller --data.max_length, "
            "--config zero3, or with LoRA --config qlora. `lit_sft plan` shows what fits."
        )
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"The disk is full. Free some space. {how_to_continue}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    if isinstance(error, RuntimeError) and (taken := re.search(r"port: (\d+).*EADDRINUSE", text)):
        return (
            f"This job's processes connect on port {taken[1]}, but another program is using it. "
            "Choose another with MASTER_PORT, or with the launcher's option for the port."
        )
    if _is_lost_process(error):
        return f"{_LOST_PROCESS} {how_to_continue}\ntorch.distributed reported: {text.strip()}"
    return None


def _exit_with_parent() -> None:
    """If the first process is killed, its workers would wait forever and keep their GPUs."""
    parent = int(os.environ.setdefault(_PARENT_VARIABLE, str(os.getpid())))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if parent != os.getpid() and local_rank():
        threading.Thread(target=watch, daemon=True).start()


def _add_advice(record: logging.LogRecord) -> bool:
    """Lightning may notice a dead worker before we do. It then logs one line and kills the job."""
    record.msg = f"{record.msg}\nError: {_LOST_PROCESS} {_how_to_continue(sys.argv[1:])}"
    return True


def _report_thread_error(report: threading.ExceptHookArgs) -> None:
    """Hide a full disk in TensorBoard's writer thread. The next logged value raises it again."""
    if not (isinstance(report.exc_value, OSError) and report.exc_value.errno in DISK_FULL):
        threading.__excepthook__(report)


def main() -> None:
    set_up_logging()
    threading.excepthook = _report_thread_error
    logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script").addFilter(
        _add_advice
    )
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
