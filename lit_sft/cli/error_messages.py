"""Turning an error into a message that names its cause and its fix. This imports nothing slow."""

import logging
import os
import re
import shlex
import sys
import threading

from lit_sft.cli.commands import COMMANDS
from lit_sft.data.records.columns import WrongColumns
from lit_sft.errors import UserError, is_out_of_memory
from lit_sft.files import CannotWrite, is_disk_full

_LOST_PROCESS = (
    "Another process of this job has died or is not responding. Look for its error message. If "
    "there is none, check whether the system has killed it for lack of memory."
)
_LOST_CONNECTION = re.compile(
    "Connection (closed|reset)|Broken pipe|Failed to recv|timed out|wait timeout|process exited",
    re.IGNORECASE,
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
    if is_disk_full(error):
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


def install_error_hooks() -> None:
    """Handle the two errors that are reported without reaching the main thread as an exception."""
    threading.excepthook = _report_thread_error
    launcher_log = logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script")
    launcher_log.addFilter(_add_advice)


def _add_advice(record: logging.LogRecord) -> bool:
    """Lightning may notice a dead worker before we do. It then logs one line and kills the job."""
    record.msg = f"{record.msg}\nError: {_LOST_PROCESS} {_how_to_continue(sys.argv[1:])}"
    return True


def _report_thread_error(report: threading.ExceptHookArgs) -> None:
    """Hide a full disk in TensorBoard's writer thread. The next logged value raises it again."""
    if not is_disk_full(report.exc_value):
        threading.__excepthook__(report)
