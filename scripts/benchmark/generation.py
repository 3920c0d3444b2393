"""Generation speed against transformers' `generate`."""

import json
import time
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import takewhile
from typing import Literal

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from lit_sft.console import print_table
from lit_sft.models.pretrained.source import stop_tokens
from scripts.benchmark.workloads import (
    DEVICE,
    Workload,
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
