"""Running `lit_sft` jobs on several ranks, with little start-up time.

Importing the libraries takes longer than a tiny job does, so the ranks fork from a server that has
imported them once. Each rank is a separate process, with the environment that torchrun would set.
"""

import logging
import multiprocessing
import os
import runpy
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from lit_sft import console

_TIME_LIMIT = 240  # seconds
_GRACE = 15  # seconds that the first rank gets to report the error after any rank has failed
# DeepSpeed is not preloaded, because it chooses its device when it is imported.
_PRELOADED = ["lit_sft.cli.parser", "matplotlib.figure", "nltk.translate.bleu_score"]


def run(arguments: list[str], ranks: int, log: Path) -> str | None:
    """Return the first error or kernel fallback of any rank, or None. All output goes to `log`."""
    with reserved_port() as port:
        return _run_all(_rank, [(arguments, rank, ranks, port, log) for rank in range(ranks)], log)


def call(function: Callable[[int], None], ranks: int, log: Path) -> str | None:
    """Like `run`, for a function that takes the rank."""
    return _run_all(_logged, [(partial(function, rank), log) for rank in range(ranks)], log)


def _run_all(target: Callable[..., None], by_rank: list[Any], log: Path) -> str | None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    codes = _exit_codes([context.Process(target=target, args=own) for own in by_rank])
    problems = log.with_suffix(".problems")
    if problems.exists():
        return problems.read_text("utf-8", "replace").partition("\n")[0]
    if any(codes):
        return f"The job's processes ended with the exit codes {codes}."
    return f"The job did not end in {_TIME_LIMIT} seconds." if None in codes else None


def _exit_codes(processes: Sequence[BaseProcess]) -> list[int | None]:
    """Run the processes, and return their exit codes. None means that one had to be killed."""
    deadline = time.monotonic() + _TIME_LIMIT
    try:
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.is_alive()]:
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + _GRACE)
            if not wait(running, max(0, deadline - time.monotonic())):
                break
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


@contextmanager
def reserved_port() -> Iterator[str]:
    """Hold a port for the ranks, so that nothing else takes it before the first rank listens."""
    with socket.socket() as holder:
        # The first rank can bind the port too, as both set this option and this one never listens.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


def torchrun_environment(rank: int, ranks: int, port: str) -> dict[str, str]:
    """The variables that torchrun sets for one process of a job on a single machine."""
    return {
        "TORCHELASTIC_RUN_ID": "lit_sft",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "GROUP_RANK": "0",
    }


def _rank(arguments: list[str], rank: int, ranks: int, port: str, log: Path) -> None:
    os.environ.update(torchrun_environment(rank, ranks, port))
    os.chdir(log.parent)  # keeps the trial from becoming the user's latest run
    os.environ["LIT_SFT_CACHE"] = str(log.parent / "cache")
    # The ranks were not started by the first rank, so they must not watch it as their parent.
    os.environ["LIT_SFT_PARENT"] = str(os.getpid())
    sys.argv = ["lit_sft", *arguments]
    _logged(partial(runpy.run_module, "lit_sft", run_name="__main__"), log)


def _logged(work: Callable[[], object], log: Path) -> None:
    """Do one rank's work, with its output in `log`, and its errors in a file beside that."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    torch.set_num_threads(1)  # the ranks share the cores

    def report(problem: str) -> None:
        with log.with_suffix(".problems").open("ab") as file:
            file.write(f"{problem}\n".encode(errors="replace"))

    def watch_log(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR or getattr(record, "kernel_fallback", False):
            report(record.getMessage())
        return True

    console.log.addFilter(watch_log)
    try:
        work()
    except Exception as error:  # a bug is raised and not logged, so `watch_log` misses it
        report(f"{type(error).__name__}: {error}")
        raise
