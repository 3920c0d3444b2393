"""Running the real program in processes of its own.

There are four ways, from the cheapest to the most real:

- `refuses` calls the program here, for what is refused before anything runs.
- Calling a Launcher sends the command to a group of processes that runs one after another.
- `launch`, `fails` and `call` fork new processes, for what ends or changes a process. They fork
  from a server that has imported the libraries, which takes ten seconds.
- `shell` and `start` are what a user's shell does.

Each rank is a process, with the environment that torchrun would give it.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from lit_sft.__main__ import dispatch, explain, main
from lit_sft.cli.doctor.processes import free_port, torchrun_environment
from lit_sft.console import set_up_logging, warn_once
from lit_sft.models.source import small_files

LIMIT = 240  # seconds
_LARGEST_GROUP = 4
ROOT = Path(__file__).parents[1]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.preload"])


def call_apart(function, *arguments):
    """In a process of its own, for what changes a process for good. Its errors are raised here."""
    with _forks.Pool(1) as pool:
        return pool.apply_async(function, arguments).get(LIMIT)


def replace(owner, name, value):
    """For the rest of this process. Unlike an assignment, it fails once that name has moved."""
    patch.object(owner, name, value).start()


def _enter(folder, output):
    os.chdir(folder)
    for stream, suffix in ((1, ".out"), (2, ".err")):
        with Path(output + suffix).open("ab") as file:
            os.dup2(file.fileno(), stream)


def _rank(environment, work, folder, output, before):
    os.environ.update(environment)
    _enter(folder, output)
    if before:
        before()
    work()


def _program(arguments):
    sys.argv = ["lit_sft", *arguments]
    main()


def _serve(environment, pipes):
    """One rank of a Group. An error ends it, with its traceback in that command's output."""
    os.environ.update(environment)
    pipe = pipes[int(os.environ.get("RANK", 0))]
    set_up_logging()
    while True:
        arguments, folder, output = pipe.recv()
        _enter(folder, output)
        warn_once.cache_clear()
        small_files.cache_clear()  # it knows a folder by its relative path
        with patch.dict(os.environ):
            dispatch(arguments)
        sys.stdout.flush()
        pipe.send("done")


def _start(target, arguments, ranks, env=None, daemon=False):
    shared = {**LOOPBACK, "LIT_SFT_CACHE": os.environ["LIT_SFT_CACHE"], "COLUMNS": "120"}
    processes, port = [], free_port()
    for rank in range(ranks):
        own = torchrun_environment(rank, ranks, port) if ranks > 1 else {}
        environment = shared | (env or {}) | own
        processes.append(
            _forks.Process(target=target, args=(environment, *arguments), daemon=daemon)
        )
        processes[-1].start()
    return processes


class Group:
    """Processes that stay for the next command. That saves a third of a tiny job's time, and more
    than half under DeepSpeed."""

    living: ClassVar[dict] = {}  # by their number

    def __init__(self, ranks):
        self.pipes, theirs = zip(*(_forks.Pipe() for _ in range(ranks)), strict=True)
        self.processes = _start(_serve, [theirs], ranks, daemon=True)

    @classmethod
    def run(cls, ranks, *command):
        """Whether all ranks finished it. If not, the next command gets a new group."""
        group = cls.living.pop(ranks, None) or cls(ranks)
        for pipe in group.pipes:
            pipe.send(command)
        ends = [process.sentinel for process in group.processes]
        if all(wait([pipe, *ends], LIMIT) == [pipe] and pipe.recv() for pipe in group.pipes):
            cls.living[ranks] = group
            return True
        for process in group.processes:
            process.kill()
        return False


@dataclass
class Result:
    codes: list
    out: str
    err: str

    @classmethod
    def read(cls, codes, output):
        return cls(codes, *(Path(output + suffix).read_text() for suffix in (".out", ".err")))

    @property
    def text(self):
        return self.out + self.err


class Launcher:
    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def __call__(self, *arguments, ranks=1, **options):
        """A command that must succeed."""
        words = list(map(str, arguments))
        may_change_a_process = options or any("--trainer.callbacks" in word for word in words)
        if may_change_a_process or ranks > _LARGEST_GROUP:
            return self.call(_program, words, ranks=ranks, **options)
        output = self._next_output()
        finished = Group.run(ranks, words, self.folder, output)
        result = Result.read([0] * ranks, output)
        assert finished, result.text
        return result

    def launch(self, *arguments, **options):
        return self._fork(partial(_program, list(map(str, arguments))), **options)

    def call(self, function, *arguments, **options):
        """A function that must succeed in each of the processes."""
        result = self._fork(partial(function, *arguments), **options)
        assert not any(result.codes), result.text
        return result

    def _fork(self, work, ranks=1, before=None, env=None):
        """`before` is called in each process before the work starts."""
        output = self._next_output()
        processes = _start(_rank, (work, self.folder, output, before), ranks, env)
        deadline = time.monotonic() + LIMIT
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        result = Result.read(codes, output)
        assert None not in codes, f"It hung:\n{result.text}"
        return result

    def _next_output(self):
        self.count += 1
        return str(self.folder / f"launch-{self.count}")

    def fails(self, *arguments, **options):
        """The message of a launch that must end in one, with no traceback."""
        result = self.launch(*arguments, **options)
        assert result.codes[0] > 0, result.text
        assert "Traceback" not in result.text, result.text
        return result.err

    def refuses(self, *arguments):
        """`fails` without a process, for what is refused before anything runs."""
        with chdir(self.folder), patch.dict(os.environ), pytest.raises(Exception) as caught:
            dispatch(list(map(str, arguments)))
        if (message := explain(caught.value)) is None:
            raise caught.value
        return message

    def start(self, *command, env=None, **options):
        """A command of this environment, as a user's shell would start it."""
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        own = {"PATH": path, "PYTHONPATH": str(ROOT), "MASTER_PORT": free_port()}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | LOOPBACK | own | (env or {}),
            text=True,
            start_new_session=True,
            **pipes | options,
        )

    @staticmethod
    def finish(process, stdin="", limit=LIMIT):
        try:
            out, err = process.communicate(stdin, limit)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return Result([process.returncode], out, err)

    def shell(self, *command, stdin="", **options):
        result = self.finish(self.start(*command, **options), stdin)
        assert result.codes == [0], result.text
        return result

    def adapter(self, run):
        return load_file(self.folder / run / "adapter/adapter_model.safetensors")

    def json(self, path):
        return json.loads((self.folder / path).read_bytes())

    def predictions(self, folder):
        lines = (self.folder / folder / "generated_predictions.jsonl").read_bytes().splitlines()
        return list(map(json.loads, lines))
