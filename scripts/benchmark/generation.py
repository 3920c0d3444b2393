"""Generation speed against transformers' `generate`, and serving speed against llama-server."""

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
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import count, takewhile
from typing import Literal

import openai
import psutil
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from lit_sft.cli.export import export
from lit_sft.console import print_table
from lit_sft.models.pretrained.source import stop_tokens
from scripts.benchmark.workloads import (
    DEVICE,
    Workload,
    csl_records,
    in_new_process,
    peak_memory,
    spread,
    workload,
)


@dataclass
class Result:
    speed: float  # records a second
    memory: int
    texts: list[str]
    lengths: list[int] = field(default_factory=list)  # of the answers, in tokens


def _ours(work: Workload, arguments: list[str]) -> Result:
    cli = work.cli("test", "--base", *arguments)
    cli.trainer.test(cli.model, cli.datamodule)
    folder = cli.trainer.run.path / "test-base"
    lines = (folder / "generated_predictions.jsonl").read_bytes().splitlines()
    speed = json.loads((folder / "predict_results.json").read_bytes())["predict_samples_per_second"]
    return Result(speed, peak_memory(), [json.loads(line)["predict"] for line in lines])


def _theirs(work: Workload, arguments: list[str]) -> Result:
    """transformers' `generate`, in batches of 8 in file order."""
    cli = work.cli("test", "--base", *arguments)
    data = cli.datamodule.read_splits("test")
    samples, chat_format = data.splits["test"], data.format
    sequences = (samples.sequence(index, -1) for index in range(len(samples)))
    prompts = [torch.tensor(s.ids[: s.prompt_length]) for s in sequences]
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype, device_map=DEVICE)
    stop, texts, lengths = stop_tokens(work.model, chat_format.eos_id), [], []
    start = time.perf_counter()
    for first in range(0, len(prompts), 8):
        batch = prompts[first : first + 8]
        ids, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(DEVICE)
            for rows in (batch, list(map(torch.ones_like, batch)))
        )
        max_new_tokens = cli.model.generation.max_new_tokens
        output = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            eos_token_id=stop,
        )
        for prompt, row in zip(batch, output[:, ids.size(1) :].tolist(), strict=True):
            answer = list(takewhile(lambda token: token not in stop, row))
            texts.append(chat_format.read(answer, prompt.tolist()).text)
            lengths.append(len(answer))
    return Result(len(prompts) / (time.perf_counter() - start), peak_memory(), texts, lengths)


def generation(
    workloads: str = "7b" if DEVICE == "cuda" else "smollm2",
    data: Literal["demo", "csl"] = "csl" if DEVICE == "cuda" else "demo",
    records: int = 80,
    new_tokens: int = 128,
    rounds: int = 1 if DEVICE == "cuda" else 3,
) -> None:
    """Records per second, greedy. lit_sft also computes the loss and runs an adapter."""
    arguments = [f"--data.max_samples={records}", f"--model.generation.max_new_tokens={new_tokens}"]
    if data == "demo":
        arguments.append(f"--data.test={files('lit_sft') / 'demo/train.jsonl'}")
    for name in workloads.split(","):
        with workload(name) as work:
            runs = [
                [in_new_process(f, work, arguments) for f in (_ours, _theirs)]
                for _ in range(rounds)
            ]
        rows = [
            [tool, spread([r.speed for r in results], 2), f"{results[0].memory / 1e9:.2f}"]
            for tool, *results in zip(("lit_sft", "transformers"), *runs, strict=True)
        ]
        print_table(name, ["", "records a second", "peak GB"], rows)
        ours, theirs = runs[0]
        same = sum(a == b for a, b in zip(ours.texts, theirs.texts, strict=True))
        print(f"The same text for {same} of {len(ours.texts)} records.")
        print(f"Tokens in an answer: {spread(theirs.lengths)}.")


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
    texts = [row["input"] for row in csl_records("test")]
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
    """Tokens per second. lit_sft runs an adapter, which is merged in for llama-server."""
    theirs = shutil.which("llama-server")
    with workload(model) as work, ExitStack() as stack:
        in_new_process(_prepare, work, bool(theirs))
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
