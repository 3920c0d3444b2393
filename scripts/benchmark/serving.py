"""The server's speed against llama-server, and its memory."""

import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import openai
import psutil

from lit_sft.cli.export import export
from lit_sft.console import print_table
from lit_sft.models.pretrained.source import load_tokenizer
from scripts.benchmark.workloads import (
    DEVICE,
    SMOLLM,
    Workload,
    csl_records,
    in_new_process,
    peak_resident_memory,
    reset_peak_resident_memory,
    spread,
    workload,
)

_SERVE = (sys.executable, "-m", "lit_sft", "serve")
_CLIENTS = 16
_ADAPTERS = ("one", "two", "three", "four")
_SECONDS_TO_START = 600
# It asks for more than any answer has room for, so that answers are as long as those without it.
_HEADLINE = {"title": {"type": "string", "maxLength": 30}, "year": {"type": "integer"}}
_SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {"properties": _HEADLINE, "required": [*_HEADLINE], "type": "object"},
}
_numbers = count()


@dataclass
class Server:
    client: openai.OpenAI
    process: psutil.Process
    texts: list[str]
    models: Sequence[str]  # requests name these in turn
    options: dict[str, Any] = field(default_factory=dict)  # of each request

    def stream(self, new_tokens: int) -> openai.Stream:
        """The answer to a new question."""
        number = next(_numbers)
        question = f"{number} {self.texts[number % len(self.texts)][:60]}"
        return self.client.chat.completions.create(
            model=self.models[number % len(self.models)],
            messages=[{"role": "user", "content": question}],
            max_tokens=new_tokens,
            stream=True,
            stream_options={"include_usage": True},
            **self.options,
        )

    def ask(self, new_tokens: int, leaves: bool = False) -> int:
        """Returns the answer's number of tokens."""
        with self.stream(new_tokens) as stream:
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

    def ask_briefly(self, requests: int) -> None:
        """Short answers. Every tenth client leaves in the middle of a long one."""
        with ThreadPoolExecutor(_CLIENTS) as pool:
            list(pool.map(lambda n: self.ask(4 if n % 10 else 64, not n % 10), range(requests)))


@contextmanager
def _started(*command: object, models: Sequence[str] = ("tuned",)) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    texts = [row["input"] for row in csl_records("test")]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(client, psutil.Process(process.pid), texts, models)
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


def _without_byte_tokens(work: Workload) -> dict[str, Any]:
    """Random weights write bytes that are no UTF-8, and llama-server then fails the request."""
    names = [f"<0x{byte:02X}>" for byte in range(128, 256)]
    ids = load_tokenizer(work.model).convert_tokens_to_ids(names)
    return {"logit_bias": dict.fromkeys(map(str, ids), -100)}


def _speeds(servers: dict[str, Server], new_tokens: int, rounds: int) -> list[list[str]]:
    """The servers take turns, so that a slow spell of the machine affects them alike."""
    speeds = {(name, clients): [] for clients in (1, _CLIENTS) for name in servers}
    for _ in range(rounds):
        for (name, clients), own in speeds.items():
            own.append(servers[name].tokens_a_second(clients, new_tokens))
    rows = {name: [name] for name in servers}
    for (name, clients), own in speeds.items():
        share = statistics.median(own) / statistics.median(speeds["lit_sft", clients])
        rows[name] += [spread(own, 1), f"{share:.2f}"]
    return list(rows.values())


def serving(
    model: str = "13b" if DEVICE == "cuda" else "thin-13b",
    targets: str = "all",
    new_tokens: int = 64,
    rounds: int = 3,
    adapters: bool = DEVICE == "cpu",
) -> None:
    """Tokens per second of a LoRA run. With `adapters`, a second copy of the model is loaded."""
    theirs = shutil.which("llama-server")
    with workload(model, targets=targets) as work, ExitStack() as stack:
        in_new_process(_prepare, work, bool(theirs))
        run = work.folder / "run"
        ours = stack.enter_context(_started(*_SERVE, "--run", run, "--name=tuned"))
        form = {"type": "json_schema", "json_schema": {"name": "headlines", "schema": _SCHEMA}}
        with_schema = replace(ours, options={"response_format": form})
        with_schema.ask(4)  # the first schema also reads the vocabulary
        servers = {"lit_sft": ours, "with a schema": with_schema}
        if adapters:
            named = (f"--adapter={name}={run}" for name in _ADAPTERS)
            several = stack.enter_context(_started(*_SERVE, *named, models=_ADAPTERS))
            servers[f"{len(_ADAPTERS)} adapters"] = several
        if theirs:
            slots = ("--parallel", _CLIENTS, "--ctx-size", 256 * _CLIENTS)
            command = (theirs, "--model", work.folder / "gguf/model.gguf", *slots)
            started = stack.enter_context(_started(*command))
            servers["llama-server"] = replace(started, options=_without_byte_tokens(work))
        columns = ["", "1 client", "of lit_sft's", f"{_CLIENTS} clients", "of lit_sft's"]
        print_table("Tokens a second", columns, _speeds(servers, new_tokens, rounds))


def server_memory(short: int = 31, long_tokens: int = 1500, requests: int = 1000) -> None:
    """The memory of SmolLM2's server on a CPU, when a long prompt joins many short requests."""
    with _started(*_SERVE, "--model", SMOLLM, "--name=tuned") as server:
        pid, rows = server.process.pid, []
        server.texts = ["Tell me a long story."]

        def record(stage: str) -> None:
            now, peak = server.process.memory_info().rss, peak_resident_memory(pid)
            rows.append([stage, round(now / 1e6), round(peak / 1e6)])
            reset_peak_resident_memory(pid)

        record("started")
        for has_long_prompt in (False, True):
            streams = [server.stream(48) for _ in range(short)]
            if has_long_prompt:
                prompt = list(range(1000, 1000 + long_tokens))
                server.client.completions.create(model="tuned", prompt=prompt, max_tokens=8)
            for stream in streams:
                list(stream)
            record(f"{short} short" + has_long_prompt * f", and one of {long_tokens:,} tokens")
        for _ in range(2):
            server.ask_briefly(requests // 2)
            record(f"{requests // 2:,} more")
        print_table("MB", ["requests", "afterwards", "peak"], rows)
