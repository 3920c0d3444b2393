"""Setting up the command line's log, and hiding the libraries' harmless warnings."""

import io
import logging
import os
import sys
import warnings
from functools import cache

from lit_sft.console import local_rank, printable, show_log

# The top-level loggers whose warnings go through `_show_library_warning`.
_LIBRARIES = {
    "accelerate",
    "bitsandbytes",
    "datasets",
    "DeepSpeed",
    "huggingface_hub",
    "kernels",
    "lightning",
    "peft",
    "torch",
    "transformers",
}
# Deprecations concern only lit_sft's developers. PossibleUserWarning is Lightning's class for
# guesses about data loaders and logging, which are wrong when one batch is an entire step.
_NOISY_CATEGORIES = {
    "DeprecationWarning",
    "FutureWarning",
    "PendingDeprecationWarning",
    "PossibleUserWarning",
    "SyntaxWarning",  # in a library's source, such as jieba's under Python 3.12
}
# Substrings of warnings that appear in a healthy run and need no action from the user.
_NOISY_MESSAGES = (
    # torch
    "returned a view tensor",  # under FSDP; nothing changes that tensor in place
    "barrier(): using the device under current context",  # Lightning has set the device
    "TensorFloat32 tensor cores",  # fp32 is meant to be exact
    "Not enough SMs to use max_autotune_gemm",
    "Online softmax is disabled",  # in the start-up check, whose logits have few rows
    # Lightning, if a run is resumed without its time limit, or from an earlier release
    "callbacks used to create the checkpoint need to be provided",
    # DeepSpeed
    "Setting accelerator to CPU",
    "You are using ZeRO with an untested optimizer",
    "FP16 params for CPUAdam may not work on AMD CPUs",  # its parameters are fp32
    # bitsandbytes, which looks for a CPU kernel that lit_sft does not use
    "Failed to load CPU gemm_4bit_forward",
    "Skipping publisher trust check",
    "pkg_resources is deprecated",  # jieba imports it
    # The hub, at every download without a token. A wait for its rate limit is shown.
    "You are sending unauthenticated requests",
)


@cache
def _show_library_warning(origin: str, text: str) -> None:
    """Show a warning once per machine, because every process would give the same warning."""
    if local_rank() == 0 and not any(noise in text for noise in _NOISY_MESSAGES):
        print(printable(f"{origin}: {text.strip()}"), file=sys.stderr, flush=True)


def _show_python_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
    # Compare the classes by name, because Lightning is slow to import.
    if _NOISY_CATEGORIES.isdisjoint(kind.__name__ for kind in category.__mro__):
        _show_library_warning(category.__name__, str(message))


class _Logger(logging.Logger):
    """Sends the libraries' warnings through `_show_library_warning`.

    A logging filter would not work: it does not apply to a logger's children, and the libraries set
    up their own levels and handlers later, when they are imported.
    """

    def handle(self, record: logging.LogRecord) -> None:
        library = self.name.partition(".")[0]
        if library not in _LIBRARIES or record.levelno != logging.WARNING:
            super().handle(record)
        elif not self.disabled and self.filter(record):
            _show_library_warning(library, record.getMessage())


def set_up_logging() -> None:
    """Show our log, and the libraries' warnings except for the harmless ones.

    Call it before the libraries are imported.
    """
    for stream in (sys.stdout, sys.stderr):  # printing Chinese must work in every locale
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding=None if stream.isatty() else "utf-8", errors="backslashreplace"
            )
    show_log()
    if os.environ.get("LIT_SFT_DEBUG"):
        return
    warnings.showwarning = _show_python_warning  # type: ignore[assignment]
    logging.setLoggerClass(_Logger)
    if local_rank() or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The C++ log cannot be filtered by message, and has a stack trace for each lost connection.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # These loggers report routine steps. Use filters, because importing them resets their levels.
    for name in (
        "DeepSpeed",
        "lightning.fabric.utilities.distributed",
        "lightning.fabric.utilities.seed",
        "lightning.pytorch.accelerators.cuda",
        "lightning.pytorch.utilities.rank_zero",
    ):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.WARNING)
