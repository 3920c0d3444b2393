"""`lit_sft prepare`: the reference experiment's data, from its three corpora."""

import hashlib
import heapq
import io
import json
import random
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from lit_sft import console, files, hub
from lit_sft.console import log, print_table
from lit_sft.data.formats.files import read_rows
from lit_sft.data.formats.jsonstream import BadRow, read_json
from lit_sft.errors import UserError, require, suggest

INSTRUCTION = "为以下内容生成一个概括性的标题：\n"
Drawn = tuple[int, dict[str, str]]  # the hash of a record's text, and the record


@dataclass(frozen=True)
class Corpus:
    repository: str
    files: tuple[str, ...]
    text: str
    headline: str
    licence: str


CORPORA = {
    "csl": Corpus("neuclir/csl", ("data/csl.jsonl.gz",), "abstract", "title", "see ydli-ai/CSL"),
    "lcsts": Corpus("hugcyp/LCSTS", ("train.jsonl",), "text", "summary", "for research only"),
    "xlsum": Corpus(
        "csebuetnlp/xlsum",
        ("data/chinese_simplified_XLSum_v2.0.tar.bz2", "data/english_XLSum_v2.0.tar.bz2"),
        "text",
        "title",
        "CC BY-NC-SA 4.0, so not for commercial use",
    ),
}


def prepare(
    out: str = "data",
    corpora: str = "csl,lcsts,xlsum",
    csl: str | None = None,
    lcsts: str | None = None,
    xlsum: str | None = None,
    train_size: int = 80_000,
    test_size: int = 1_000,
    seed: int = 42,
) -> None:
    """Draw headlines from CSL, LCSTS and XL-Sum in equal shares, without duplicates.

    Args:
        out: The folder for train.json and test.json.
        corpora: The corpora to draw from, separated by commas.
        csl: A local copy, to skip the download: its file, its folder, or CSL's own TSV.
        lcsts: A local copy: its file or its folder.
        xlsum: A local copy: one language's archive or JSON Lines, or a folder of the archives.
        train_size: Records to train on.
        test_size: Records to test on.
        seed: The same seed and corpora give the same files.
    """
    local, names = {"csl": csl, "lcsts": lcsts, "xlsum": xlsum}, corpora.lower().split(",")
    for name in names:
        require(
            name in CORPORA,
            f"--corpora has {name!r}.{suggest(name, CORPORA)} Choose from {', '.join(CORPORA)}.",
        )
    require(min(train_size, test_size) > 0, "--train_size and --test_size must be 1 or more.")
    targets = [Path(out, name).expanduser() for name in ("train.json", "test.json")]
    _check_absent(targets)
    # Find the local files first, so that a wrong path is reported before any download.
    found = {n: _find(CORPORA[n], local[n]) for n in sorted(names, key=lambda n: not local[n])}
    total = train_size + test_size
    shares = [
        _interleave([_draw(name, path, total, seed) for path in found[name]])
        for name in sorted(found)
    ]
    distinct: dict[int, dict[str, str]] = {}  # two corpora may hold the same text
    for key, record in _interleave(shares):
        distinct.setdefault(key, record)
    drawn = list(distinct.values())[:total]
    require(
        len(drawn) == total,
        f"The corpora hold {len(drawn):,} different texts, and {total:,} are wanted. Lower "
        "--train_size and --test_size.",
    )
    splits = [drawn[test_size:], drawn[:test_size]]
    _check_absent(targets)  # again, since the downloads take a while
    for target, records in zip(targets, splits, strict=True):
        random.Random(seed).shuffle(records)
        lines = ",\n".join(json.dumps(record, ensure_ascii=False) for record in records)
        files.write(target, f"[\n{lines}\n]\n".encode(errors="replace"))
    rows = [
        [n, *(f"{sum(r['source'] == n for r in split):,}" for split in splits), CORPORA[n].licence]
        for n in sorted(found)
    ]
    print_table("Records drawn", ["corpus", "train", "test", "licence"], rows)
    console.out.print(f"Wrote {targets[0]} and {targets[1]}.", soft_wrap=True)


def _check_absent(targets: list[Path]) -> None:
    for target in targets:
        require(not target.exists(), f"{target} exists. Remove it, or choose another --out.")


def _find(corpus: Corpus, local: str | None) -> list[Path]:
    if local is None:
        with hub.connection(corpus.repository, "dataset"):
            download = partial(hf_hub_download, corpus.repository, repo_type="dataset")
            return [Path(download(file)) for file in corpus.files]
    path, names = Path(local).expanduser(), [Path(file).name for file in corpus.files]
    if path.is_file():
        return [path]
    matches = [sorted(path.rglob(name)) for name in names]
    found = [paths[0] for paths in matches if paths]
    require(found, f"{local} is not a file or a folder with {' or '.join(names)}. Check the path.")
    return found


def _rows(path: Path, corpus: Corpus) -> Iterator[Any]:
    try:
        if ".tar" in path.suffixes:
            with tarfile.open(path) as archive:
                member = next((m for m in archive if m.name.endswith("_train.jsonl")), None)
                file = archive.extractfile(member) if member else None
                if file is None:
                    raise UserError(f"{path} has no <language>_train.jsonl. Give XL-Sum's archive.")
                yield from (row for _, row in read_json(io.TextIOWrapper(file, "utf-8")))
        elif path.suffix == ".tsv":  # CSL's own format, with no header and no quoting
            with path.open(encoding="utf-8-sig") as lines:
                for cells in (line.split("\t") for line in lines if line.strip()):
                    usable = len(cells) == 3 and cells[0] == "to title"
                    yield {corpus.text: cells[1], corpus.headline: cells[2]} if usable else None
        else:
            yield from (row for _, row in read_rows(path, lambda names: corpus.text in names))
    except (tarfile.TarError, OSError, EOFError, UnicodeError) as error:
        raise UserError(f"Could not read {path}: {error}. Check that it is intact.") from error


def _draw(name: str, path: Path, count: int, seed: int) -> list[Drawn]:
    """Sample in one pass: keep the `count` distinct texts whose seeded hashes are highest."""
    corpus, read, unusable = CORPORA[name], 0, 0
    heap: list[int] = []
    kept: dict[int, dict[str, str]] = {}
    for row in _rows(path, corpus):
        read += 1
        if isinstance(row, BadRow) and row.fatal:
            raise UserError(f"{path}, record {read}: {row.message}.")
        fields = row if isinstance(row, dict) else {}
        values = [fields.get(corpus.text), fields.get(corpus.headline)]
        texts = [value.strip() for value in values if isinstance(value, str) and value.strip()]
        if len(texts) < 2:
            unusable += 1
            continue
        plain = f"{seed} {''.join(texts[0].split())}".encode(errors="replace")
        key = int.from_bytes(hashlib.blake2b(plain, digest_size=16).digest())
        if key not in kept:
            kept[key] = {
                "instruction": INSTRUCTION,
                "input": texts[0],
                "output": texts[1],
                "source": name,
            }
            heapq.heappush(heap, key)
            if len(heap) > count:
                del kept[heapq.heappop(heap)]
    require(
        kept, f"{path} has no record with {corpus.text!r} and {corpus.headline!r}. Is it {name}?"
    )
    log.info(f"{path.name}: {read:,} records, of which {unusable:,} lack a text or a headline")
    return [(key, kept[key]) for key in sorted(kept, reverse=True)]


def _interleave(lists: Iterable[Iterable[Drawn]]) -> Iterator[Drawn]:
    """Take one item from each list in turn, so that shares are equal until a list runs out."""
    return filter(None, chain.from_iterable(zip_longest(*lists)))
