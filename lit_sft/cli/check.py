"""`lit_sft check`: what `fit` would make of the data. No weights are loaded."""

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.text import Text

from lit_sft.cli.parser import CLI
from lit_sft.console import out, print_table, printable
from lit_sft.data.store import Samples
from lit_sft.data.templates import IGNORE, ChatFormat, Sample
from lit_sft.training.datamodule import DEFAULT_TEST

_BINS = 10
_BAR = 40  # characters in the longest bar
_ENDS = 60  # tokens shown of each end of a long stretch


def check(cli: CLI) -> None:
    data = cli.datamodule
    data.prepare_data()
    cli.model.build(torch.float32)
    held_out = len(data.splits["train"].dataset) - len(data.splits["train"])
    if data.sources["test"] != DEFAULT_TEST or Path(DEFAULT_TEST).exists():
        data.read_splits("test")
    if data.sources["predict"]:
        data.read_splits("predict")
    # Whole files: what is held out for validation counts under `train`.
    splits = {
        name: Samples(samples.dataset, samples.notes, samples.files)
        for name, samples in data.splits.items()
        if data.sources[name]
    }
    texts = {name: _digests(samples) for name, samples in splits.items()}
    report = {name: _describe(splits[name], texts[name]) for name in splits}
    report["train"]["held_out"] = held_out
    for name in splits.keys() - {"train"}:
        report[name]["also_in_train"] = int(np.isin(texts[name][:, 0], texts["train"][:, 0]).sum())
    if cli.config.json:
        print(json.dumps(report, indent=2))
        return
    keys = dict.fromkeys(k for split in report.values() for k in split if k != "histogram")
    rows = [
        [key.replace("_", " "), *(f"{s[key]:,}" if key in s else "" for s in report.values())]
        for key in keys
    ]
    print_table("The data", ["", *report], rows)
    _show_histogram(report["train"]["histogram"])
    out.print("\nThe first training record. What is ⟦in brackets⟧ is learned.")
    out.print(_tokens(splits["train"][0], data.format))


def _digests(samples: Samples) -> np.ndarray:
    """For each record, a hash of its article, of its whole prompt, and of that with its answer."""

    def hashes() -> Iterator[int]:
        for record in map(samples.record, range(len(samples))):
            prompt = (record.system, record.history, record.question)
            article = " ".join(record.input.split()) or prompt
            for part in (article, prompt, (prompt, record.output)):
                yield int.from_bytes(hashlib.blake2b(repr(part).encode(), digest_size=8).digest())

    return np.fromiter(hashes(), np.uint64).reshape(-1, 3)


def _describe(samples: Samples, digests: np.ndarray) -> dict[str, Any]:
    lengths = samples.column("length")
    prompts, records = (len(np.unique(digests[:, column])) for column in (1, 2))
    width = math.ceil(lengths.max() / _BINS)
    return {
        "records": len(samples),
        "tokens": int(lengths.sum()),
        "answer_tokens": int(samples.column("answer_tokens").sum()),
        "median_length": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "truncated": int(samples.column("truncated").sum()),
        "too_long": samples.notes.too_long,
        "skipped": samples.notes.skipped,
        "duplicates": len(samples) - records,
        "same_prompt_other_answer": records - prompts,
        "histogram": [
            {"from": index * width + 1, "to": (index + 1) * width, "records": int(count)}
            for index, count in enumerate(np.bincount((lengths - 1) // width))
        ],
    }


def _show_histogram(bins: list[dict[str, int]]) -> None:
    out.print("\nTraining records by length in tokens")
    most = max(entry["records"] for entry in bins)
    for entry in bins:
        bar = "█" * math.ceil(_BAR * entry["records"] / most)
        out.print(f"{entry['from']:>6} to {entry['to']:<6}{entry['records']:>9,} {bar}")


def _tokens(sample: Sample, form: ChatFormat) -> Text:
    """A bar between tokens. Those that only together make a character stand together."""
    pieces, pending = [], []
    for token, label in zip(sample.ids, sample.labels, strict=True):
        pending.append(token)
        text = form.tokenizer.decode(pending, clean_up_tokenization_spaces=False)
        if not text.endswith("\ufffd") or len(pending) > 8:
            if label not in (IGNORE, token):  # Baichuan2 learns EOS where the next turn begins
                pieces.append((form.tokenizer.decode([label]), True))
            pieces.append((printable(text).replace("\n", "\\n"), label == token))
            pending = []
    if len(pieces) > 4 * _ENDS:
        pieces[_ENDS : -3 * _ENDS] = [(f" … {len(pieces) - 4 * _ENDS:,} more … ", False)]
    shown, inside = Text(), False
    for text, learned in [*pieces, ("", False)]:
        if learned == inside:
            shown.append("│", "dim")
        else:
            shown.append("⟦" if learned else "⟧", "dim")
        shown.append(text, "bold green" if learned else "")
        inside = learned
    return shown
