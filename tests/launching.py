"""Running the real program in processes of its own.

There are four ways, from the cheapest to the most real:

- `refuses` calls the program here, for what is refused before anything runs.
- Calling a Launcher sends the command, and `call` a function, to a group of processes that runs
  one after another.
- `launch`, `fails` and `background` fork new processes, for what ends or changes a process. So does
  a call with `fresh`, `before` or `env`. They fork from a server that has done the slow imports.
- `shell` and `start` are what a user's shell does.

Each rank is a process, with the environment that torchrun would give it.
"""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import weakref
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import patch

import psutil
import pytest
from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only
from lightning.pytorch.strategies.launchers import subprocess_script
from safetensors.torch import load_file

from lit_sft.__main__ import dispatch, main
from lit_sft.cli.doctor.processes import reserved_port, torchrun_environment
from lit_sft.cli.error_messages import explain
from lit_sft.cli.logging_setup import set_up_logging
from lit_sft.console import warn_once
from lit_sft.models.pretrained.source import small_files
from tests import memo

LIMIT = 240  # seconds
GC_THRESHOLD = 50_000  # Python's 700 allocations between collections cost a twentieth of the time
_LARGEST_GROUP = 4
# Each job leaves its process groups behind, and each of those has three threads, one of which polls
# even while no job runs. Hundreds of them would take a third of a core.
_MOST_THREADS = 50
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
    memo.disable()


def _enter(folder, output):
    os.chdir(folder)
    for stream, suffix in ((1, ".out"), (2, ".err")):
        with Path(output + suffix).open("ab") as file:
            os.dup2(file.fileno(), stream)


def _rank(environment, arguments, folder, output, before):
    os.environ.update(environment)
    _enter(folder, output)
    if before:
        before()
    _run_program(arguments)


def _run_program(arguments):
    # Lightning starts a job's other processes from these two.
    sys.argv = ["lit_sft", *arguments]
    sys.modules["__main__"].__spec__ = find_spec("lit_sft.__main__")
    main()


def fork_the_worker():
    """For `before`, in a job that starts its second process itself.

    Lightning would start a new interpreter, which imports for many seconds. This forks the child
    ahead of time, and hands it the command and the environment that Lightning asks for.
    """
    ours, theirs = multiprocessing.Pipe()
    if not (pid := os.fork()):
        ours.close()
        command, environment = theirs.recv()
        os.environ.update(environment)
        rank_zero_only.rank = _get_rank()  # which Lightning reads from the environment at import
        assert command[1:3] == ["-m", "lit_sft.__main__"], command
        _run_program(command[3:])
        os._exit(0)

    class Worker(subprocess.Popen):
        def _execute_child(self, *_):
            self.pid, self._child_created = pid, True

    def start(command, env, cwd):
        ours.send((command, env))
        return Worker(command)

    patch.object(subprocess_script, "subprocess", SimpleNamespace(Popen=start)).start()


def _serve(environment, pipes):
    """One rank of a Group. An error ends it, with its traceback in that command's output."""
    os.environ.update(environment)
    pipe = pipes[int(os.environ.get("RANK", 0))]
    set_up_logging()
    while True:
        work, folder, output = pipe.recv()
        _enter(folder, output)
        warn_once.cache_clear()
        small_files.cache_clear()  # it knows a folder by its relative path
        with patch.dict(os.environ):
            work()
        sys.stdout.flush()
        pipe.send("done")


def _port_for(owner):
    """Reserved for as long as its owner lives: a Group may first listen on it minutes later."""
    reservation = ExitStack()
    weakref.finalize(owner, reservation.close)
    return reservation.enter_context(reserved_port())


def _as_torchrun_would(ranks, port):
    """The variables of each rank. A single process is on its own."""
    return [torchrun_environment(rank, ranks, port) if ranks > 1 else {} for rank in range(ranks)]


def _shared_environment(port):
    own = {name: os.environ[name] for name in ("LIT_SFT_CACHE", memo.FOLDER)} | {"COLUMNS": "120"}
    # The dependencies themselves may be on the path, as on a machine that cannot install them.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return LOOPBACK | own | {"PYTHONPATH": path, "MASTER_PORT": port}


def _start(target, arguments, environments, port, daemon=False):
    shared = _shared_environment(port)
    processes = [
        _forks.Process(target=target, args=(shared | own, *arguments), daemon=daemon)
        for own in environments
    ]
    for process in processes:
        process.start()
    return processes


def _end(processes):
    for process in processes:
        process.kill()
        process.join()


class Group:
    """Processes that stay for the next command. That saves a third of a tiny job's time, and more
    than half under DeepSpeed."""

    living: ClassVar[dict] = {}  # by their number

    def __init__(self, ranks):
        self.pipes, theirs = zip(*(_forks.Pipe() for _ in range(ranks)), strict=True)
        port = _port_for(self)
        environments = _as_torchrun_would(ranks, port)
        self.processes = _start(_serve, [theirs], environments, port, daemon=True)

    @classmethod
    def run(cls, ranks, *command):
        """Whether all ranks finished it. If not, the next command gets a new group."""
        group = cls.living.pop(ranks, None) or cls(ranks)
        for pipe in group.pipes:
            pipe.send(command)
        ends = [process.sentinel for process in group.processes]
        with suppress(EOFError):  # a dying rank's pipe can close before its end is reported
            if all(wait([pipe, *ends], LIMIT) == [pipe] and pipe.recv() for pipe in group.pipes):
                cls.living[ranks] = group
                if psutil.Process(group.processes[0].pid).num_threads() > _MOST_THREADS:
                    cls.end(ranks)
                return True
        _end(group.processes)
        return False

    @classmethod
    def end(cls, *sizes):
        for ranks in sizes:
            if group := cls.living.pop(ranks, None):
                _end(group.processes)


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


@dataclass
class Server:
    url: str
    process: multiprocessing.Process
    log: Path


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It took too long."
        time.sleep(0.01)


class Launcher:
    def __init__(self, folder):
        self.folder, self.count = folder, 0

    @cached_property
    def port(self):
        """Where the ranks of its launches meet, one job after another."""
        return _port_for(self)

    def __call__(self, *arguments, ranks=1, fresh=False, **options):
        """A command that must succeed."""
        if fresh or options or ranks > _LARGEST_GROUP:
            result = self.launch(*arguments, ranks=ranks, **options)
            assert not any(result.codes), result.text
            return result
        return self.call(dispatch, list(map(str, arguments)), ranks=ranks)

    def call(self, function, *arguments, ranks=1):
        """A function that must succeed in each of the processes, and leave it as it was."""
        output = self._next_output()
        finished = Group.run(ranks, partial(function, *arguments), self.folder, output)
        result = Result.read([0] * ranks, output)
        assert finished, result.text
        return result

    def launch(self, *arguments, ranks=1, before=None, env=None):
        """`before` is called in each process before the program starts."""
        environments = [(env or {}) | own for own in _as_torchrun_would(ranks, self.port)]
        return self.launch_in(environments, *arguments, before=before)

    def launch_in(self, environments, *arguments, before=None):
        """One process for each set of variables."""
        output = self._next_output()
        words = list(map(str, arguments))
        processes = _start(_rank, (words, self.folder, output, before), environments, self.port)
        deadline = time.monotonic() + LIMIT
        first, *others = processes
        first.join(LIMIT)
        if (first.exitcode or 0) > 0:  # it has reported an error, so a launcher would end the job
            _end(others)
        for process in others:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        _end(processes)
        result = Result.read(codes, output)
        assert None not in codes, f"It hung:\n{result.text}"
        return result

    @contextmanager
    def background(self, *arguments, env=None, before=None):
        """A forked process that runs on while the test does. Gives it, and the file of its log."""
        output = self._next_output()
        log = Path(f"{output}.err")
        log.touch()
        words = list(map(str, arguments))
        (process,) = _start(_rank, (words, self.folder, output, before), [env or {}], self.port)
        try:
            yield process, log
        finally:
            _end([process])

    @contextmanager
    def serving(self, *arguments, env=None):
        """`lit_sft serve`, on a free port."""
        with self.background("serve", "--port=0", *arguments, env=env) as (process, log):
            until(lambda: "Serving" in log.read_text() or not process.is_alive())
            assert process.is_alive(), log.read_text()
            yield Server(re.search(r"http://\S+(?=/v1)", log.read_text())[0], process, log)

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
        if (message := explain(caught.value, arguments)) is None:
            raise caught.value
        return message

    def start(self, *command, env=None, **options):
        """A command of this environment, as a user's shell would start it."""
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | _shared_environment(self.port) | {"PATH": path} | (env or {}),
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

    def lines(self, folder):
        lines = (self.folder / folder / "generated_predictions.jsonl").read_bytes().splitlines()
        return list(map(json.loads, lines))

    def predictions(self, folder):
        """Without their scores, in which the loss has rounding of its own, and without `cut_off`,
        which the stored runs lack."""
        added = ("scores", "cut_off")
        return [{k: v for k, v in line.items() if k not in added} for line in self.lines(folder)]

    def assert_same_lines(self, folder, wanted):
        """The same but for a loss's last decimal."""
        for ours, theirs in zip(self.lines(folder), wanted, strict=True):
            loss = pytest.approx(theirs["scores"]["loss"], abs=1.1e-4)
            assert ours == theirs | {"scores": theirs["scores"] | {"loss": loss}}
