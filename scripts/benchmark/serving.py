"""The server's tokens a second for one client and for many, beside llama-server; and its memory."""

import json
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count

import openai
import psutil

from lit_sft.cli.export import export
from lit_sft.console import print_table
from scripts.benchmark.workloads import DEVICE, Workload, apart, reference, spread, workload

_CLIENTS = 16
_SECONDS_TO_START = 600
_numbers = count()


@dataclass
class Server:
    client: openai.OpenAI
    process: psutil.Process
    texts: list[str]

    def ask(self, new_tokens: int, leaves: bool = False) -> int:
        """Streams the answer to a new question, and returns its number of tokens."""
        number = next(_numbers)
        question = f"{number} {self.texts[number % len(self.texts)][:60]}"
        with self.client.chat.completions.create(
            model="tuned",
            messages=[{"role": "user", "content": question}],
            max_tokens=new_tokens,
            stream=True,
            stream_options={"include_usage": True},
        ) as stream:
            if leaves:
                next(stream)
                return 0
            return list(stream)[-1].usage.completion_tokens

    def tokens_a_second(self, clients: int, new_tokens: int) -> float:
        """Each client asks twice, one question after the other."""
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            tokens = sum(pool.map(self.ask, [new_tokens] * 2 * clients))
        return tokens / (time.perf_counter() - start)

    def memory_over(self, requests: int) -> list[list[object]]:
        """Short answers. Every tenth client leaves in the middle of a long one."""
        rows, part = [], requests // 5
        for done in range(part, requests + 1, part):
            with ThreadPoolExecutor(_CLIENTS) as pool:
                list(pool.map(lambda n: self.ask(4 if n % 10 else 64, not n % 10), range(part)))
            rows.append([done, round(self.process.memory_info().rss / 1e6)])
        return rows


@contextmanager
def _started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    texts = [row["input"] for row in json.loads((reference() / "csl/test.json").read_bytes())]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(client, psutil.Process(process.pid), texts)
            deadline = time.monotonic() + _SECONDS_TO_START
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(openai.APIError):  # it is still loading
                    server.ask(4)
                    break
                time.sleep(1)
            yield server
        finally:
            process.kill()


def _prepare(work: Workload, with_gguf: bool) -> None:
    run = work.folder / "run"
    cli = work.cli("fit", f"--run={run}", "--trainer.max_steps=1", "--data.global_batch_size=1")
    cli.trainer.fit(cli.model, cli.datamodule)
    if with_gguf:
        dtype = "bf16" if DEVICE == "cuda" else "f32"
        export(out=str(work.folder / "gguf"), run=str(run), format="gguf", dtype=dtype)


def serving(
    model: str = "13b" if DEVICE == "cuda" else "thin-13b",
    new_tokens: int = 64,
    rounds: int = 3,
    requests: int = 2000,
) -> None:
    """Ours carries an adapter. llama-server, if it is on PATH, has that merged in."""
    theirs = shutil.which("llama-server")
    with workload(model) as work, ExitStack() as stack:
        apart(_prepare, work, bool(theirs))
        ours = (sys.executable, "-m", "lit_sft", "serve", "--run", work.folder / "run")
        servers = {"lit_sft": stack.enter_context(_started(*ours, "--name=tuned"))}
        if theirs:
            slots = ("--parallel", _CLIENTS, "--ctx-size", 256 * _CLIENTS)
            command = (theirs, "--model", work.folder / "gguf/model.gguf", *slots)
            servers["llama-server"] = stack.enter_context(_started(*command))

        speeds = {(name, clients): [] for name in servers for clients in (1, _CLIENTS)}
        for _ in range(rounds):
            for (name, clients), own in speeds.items():
                own.append(servers[name].tokens_a_second(clients, new_tokens))
        rows = []
        for name in servers:
            one, many = speeds[name, 1], speeds[name, _CLIENTS]
            ratio = statistics.median(many) / statistics.median(one)
            rows.append([name, spread(one, 1), spread(many, 1), f"{ratio:.1f}"])
        print_table("Tokens a second", ["", "1 client", f"{_CLIENTS} clients", "times"], rows)
        if requests:
            print_table("lit_sft", ["requests", "MB"], servers["lit_sft"].memory_over(requests))
