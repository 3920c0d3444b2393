"""`lit_sft check`: a report on the data as `fit` would read it. No weights are loaded."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from rich.text import Text

from lit_sft import files
from lit_sft.cli.parser import CLI
from lit_sft.console import out, print_table, printable
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.records.record import PREFERENCE_KINDS, RecordKind
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.data.tokenize import overlap
from lit_sft.data.tokenize.cache import Samples
from lit_sft.errors import require
from lit_sft.models.build import build_model
from lit_sft.training import preflight
from lit_sft.training.job_data import JobData

_BINS = 10
_SEQUENCES_SHOWN = 3
_BAR_WIDTH = 40  # characters in the longest bar
_FIRST_TOKENS, _LAST_TOKENS = 60, 180  # only these are shown of a long sequence


def check(cli: CLI) -> None:
    datamodule, weights = cli.datamodule, cli.model.tuned_weights
    job, chosen = cli.describe_fit()
    data = job.data
    build_model(job.spec, weights, preview=not weights)  # this checks the model's settings
    preflight.check_objective(job)
    read = dict(data.splits)
    kind, new_tokens = job.objective.learns_from, data.settings.new_tokens
    compares = kind in PREFERENCE_KINDS
    if datamodule.split_sources.with_files("test"):
        read |= datamodule.read_splits("test", new_tokens, data.thinks, kind=kind).splits
    if datamodule.sources["predict"]:
        read |= datamodule.read_splits("predict", new_tokens, data.thinks, kind=kind).splits
    # The report describes entire files, so the held-out records count under `train`.
    splits = {name: samples.with_held_out() for name, samples in read.items()}
    held_out = len(splits["train"]) - len(read["train"])
    if held_out:
        del splits["val"]
    report = {name: _describe(samples) for name, samples in splits.items()}
    report["train"]["held_out"] = held_out
    if compares:
        for name in splits.keys() - {"predict"}:
            report[name] |= _count_answers(splits[name], has_prompt=name != "train")
    trained_on = overlap.hashes_of(data.splits["train"])  # without the held-out records
    for name in splits.keys() - {"train"}:
        report[name]["also_in_train"] = int(overlap.find(splits[name], trained_on).sum())
    sources = _sources(data)
    if cli.config.dump:
        _dump(read, files.output_file("--dump", cli.config.dump), compares)
    if cli.config.json:
        report["train"]["sources"] = sources
        print(json.dumps(report | {"auto": chosen}, indent=2))
        return
    keys = dict.fromkeys(k for split in report.values() for k in split if k != "histogram")
    rows = [
        [key.replace("_", " "), *(f"{s[key]:,}" if key in s else "" for s in report.values())]
        for key in keys
    ]
    print_table("The data", ["", *report], rows)
    if len(sources) > 1:
        _show_sources(sources)
    _show_histogram(report["train"]["histogram"])
    _show_first_record(splits["train"], data.format, kind)


def _count_answers(samples: Samples, has_prompt: bool) -> dict[str, int]:
    """`has_prompt` says that each record also has a sequence of its prompt alone."""
    answers = int((samples.column("sequences") - has_prompt).sum())
    chosen = int((~samples.column("is_rejected")).sum())
    return {"chosen_answers": chosen, "rejected_answers": answers - chosen}


def _show_first_record(train: Samples, chat_format: ChatFormat, kind: RecordKind) -> None:
    compares, sequences = kind in PREFERENCE_KINDS, train.sequences(0)
    note = f"The tokens ⟦in brackets⟧ are {'compared' if compares else 'learned'}."
    if kind == "prompts":
        note, sequences = "The model writes its answers.", [Sample.of_prompt(sequences[-1].prompt)]
    out.print(f"\nThe first training record. {note}")
    for number, sequence in enumerate(sequences[:_SEQUENCES_SHOWN]):
        if compares:
            out.print("Rejected:" if number or train.column("is_rejected")[0] else "Chosen:")
        out.print(_tokens(sequence, chat_format))
    if len(sequences) > _SEQUENCES_SHOWN:
        out.print(f"… and {len(sequences) - _SEQUENCES_SHOWN:,} more. --dump FILE writes all.")


def _sources(data: JobData) -> list[dict[str, Any]]:
    """For each source, its number of training records and its share of an epoch."""
    train, sources = data.splits["train"], data.settings.sources.named("train")
    records = np.bincount(train.column("source"), minlength=len(sources)).tolist()
    counts = [share.count for share in data.shares] if data.shares else records
    return [
        {"path": source.path, "records": own, "in_an_epoch": count, "share": count / sum(counts)}
        for source, own, count in zip(sources, records, counts, strict=True)
    ]


def _show_sources(sources: list[dict[str, Any]]) -> None:
    rows = [
        [s["path"], f"{s['records']:,}", f"{s['in_an_epoch']:,}", f"{s['share']:.1%}"]
        for s in sources
    ]
    print_table("The training sources", ["", "records", "in an epoch", "share"], rows)


def _dump(splits: dict[str, Samples], path: Path, compares: bool) -> None:
    inputs = {Path(file).resolve() for samples in splits.values() for file in samples.files}
    require(path not in inputs, f"--dump would overwrite the data, {path}. Name another.")
    train = splits["train"]
    everything, trained = train.with_held_out(), set(train.rows.tolist())
    is_rejected = everything.column("is_rejected")
    with files.atomic(path) as scratch, scratch.open("w") as file:
        for row, index in enumerate(everything.column("index").tolist()):
            for number, sequence in enumerate(everything.sequences(row)):
                line = {"record": index, "ids": sequence.ids, "labels": sequence.labels}
                if compares:
                    line["rejected"] = bool(number or is_rejected[row])
                if row not in trained:
                    line["held_out"] = True
                print(json.dumps(line), file=file)


def _digests(samples: Samples) -> np.ndarray:
    """For each record, a hash of its entire prompt, and a hash of the prompt with its answer."""

    def hashes() -> Iterator[int]:
        for row in range(len(samples)):
            record = samples.record(row)
            if record.is_text:
                yield from [_hash(samples.sequence(row, 0).ids)] * 2
                continue
            turns = [(m.role, m.content, m.reasoning, m.calls) for m in record.messages]
            prompt = (record.tools, turns[:-1])
            yield from map(_hash, (prompt, (prompt, turns[-1], record.rejected)))

    return np.fromiter(hashes(), np.uint64).reshape(-1, 2)


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())


def _describe(samples: Samples) -> dict[str, Any]:
    lengths = samples.column("longest")
    prompts, records = (len(np.unique(column)) for column in _digests(samples).T)
    width = math.ceil(lengths.max() / _BINS)
    return {
        "records": len(samples),
        "sequences": int(samples.column("sequences").sum()),
        "tokens": int(samples.column("tokens").sum()),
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
        bar = "█" * math.ceil(_BAR_WIDTH * entry["records"] / most)
        out.print(f"{entry['from']:>6} to {entry['to']:<6}{entry['records']:>9,} {bar}")


def _tokens(sample: Sample, chat_format: ChatFormat) -> Text:
    """Put a bar between tokens, except between tokens that together make one character."""
    pieces, pending = [], []
    for token, label in zip(sample.ids, sample.labels, strict=True):
        pending.append(token)
        text = chat_format.tokenizer.decode(pending, clean_up_tokenization_spaces=False)
        if not text.endswith("\ufffd") or len(pending) > 8:
            if label not in (IGNORE, token):  # Baichuan2 learns EOS where the next turn begins
                pieces.append((chat_format.tokenizer.decode([label]), True))
            pieces.append((printable(text).replace("\n", "\\n"), label == token))
            pending = []
    if (hidden := len(pieces) - _FIRST_TOKENS - _LAST_TOKENS) > 0:
        pieces[_FIRST_TOKENS:-_LAST_TOKENS] = [(f" … {hidden:,} more … ", False)]
    shown, inside = Text(), False
    for text, learned in [*pieces, ("", False)]:
        if learned == inside:
            shown.append("│", "dim")
        else:
            shown.append("⟦" if learned else "⟧", "dim")
        shown.append(text, "bold green" if learned else "")
        inside = learned
    return shown
