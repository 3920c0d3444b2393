"""Running the real program in processes of its own.

Importing its libraries takes ten seconds, so most launches fork from a server that has done that
once. Each rank is still a process, with the environment that torchrun would give it.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from lit_sft.cli.doctor.processes import free_port, torchrun_environment

LIMIT = 240  # seconds
ROOT = Path(__file__).parents[1]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.preload"])


def call_apart(function, *arguments):
    """In a process of its own, for what changes a process for good. Its errors are raised here."""
    with _forks.Pool(1) as pool:
        return pool.apply_async(function, arguments).get(LIMIT)


def _rank(arguments, folder, environment, output, before):
    os.chdir(folder)
    os.environ.update(environment)
    for stream, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.argv = ["lit_sft", *arguments]
    if before:
        before()
    from lit_sft.__main__ import main

    main()


@dataclass
class Result:
    codes: list
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Launcher:
    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def launch(self, *arguments, ranks=1, before=None, env=None):
        """`before` is called in each process before the program starts."""
        self.count += 1
        output = str(self.folder / f"launch-{self.count}")
        shared = {**LOOPBACK, "LIT_SFT_CACHE": os.environ["LIT_SFT_CACHE"], "COLUMNS": "120"}
        shared |= env or {}
        processes, port = [], free_port()
        for rank in range(ranks):
            own = torchrun_environment(rank, ranks, port) if ranks > 1 else {}
            work = (list(map(str, arguments)), self.folder, shared | own, output, before)
            processes.append(_forks.Process(target=_rank, args=work))
            processes[-1].start()
        deadline = time.monotonic() + LIMIT
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        result = Result(codes, *(Path(output + s).read_text() for s in (".out", ".err")))
        assert None not in codes, f"It hung:\n{result.text}"
        return result

    def __call__(self, *arguments, **options):
        result = self.launch(*arguments, **options)
        assert not any(result.codes), result.text
        return result

    def fails(self, *arguments, **options):
        """The message of a launch that must end in one, with no traceback."""
        result = self.launch(*arguments, **options)
        assert result.codes[0] > 0, result.text
        assert "Traceback" not in result.text, result.text
        return result.err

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
