"""`lit_sft compare` and its page, on many records."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from lit_sft import files
from lit_sft.console import print_table
from lit_sft.metrics.collection import make_metrics
from lit_sft.metrics.scoring import Scoring
from lit_sft.storage.results import PREDICTIONS, RESULTS, SCORES, json_line, make_line, prefixed
from scripts.benchmark.workloads import reference


def _write_results(folder: Path, size: int, kept: float) -> None:
    """CSL records over and over. A prediction is the title, with a share of its characters kept."""
    source = json.loads((reference() / "csl/train.json").read_bytes())
    records = [source[n % len(source)] | {"id": n} for n in range(size)]
    draw = random.Random(0).random
    pairs = [("".join(c for c in r["output"] if draw() < kept), r["output"]) for r in records]
    scoring = Scoring(make_metrics("exact-match"), dict(enumerate(pairs)))
    lines = [
        make_line(record, *pairs[index], reasoning="") | {SCORES: scoring.of([index])}
        for index, record in enumerate(records)
    ]
    files.write(folder / PREDICTIONS, b"".join(map(json_line, lines)))
    files.write_json(folder / RESULTS, prefixed(scoring.total) | {"scores_field": SCORES})


def _seconds(action: Callable[[], object]) -> str:
    start = time.perf_counter()
    action()
    return f"{time.perf_counter() - start:.2f}"


def comparing(size: int = 10000) -> None:
    """Seconds for the command on two results, and for its page in Chromium."""
    from playwright.sync_api import sync_playwright

    with TemporaryDirectory() as scratch, sync_playwright() as playwright:
        before, after, html = (Path(scratch, name) for name in ("before", "after", "page.html"))
        _write_results(before, size, kept=0.7)
        _write_results(after, size, kept=0.9)
        command = [sys.executable, "-m", "lit_sft", "compare", before, after, "--html", html]
        rows = [["command", _seconds(lambda: subprocess.run(command, check=True))]]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        rows += [
            ["open", _seconds(lambda: page.goto(html.as_uri()))],
            ["sort", _seconds(lambda: page.select_option("#order", "change"))],
            ["search", _seconds(lambda: page.fill("#search", "模型"))],
        ]
        print_table(f"{size:,} records, {html.stat().st_size / 1e6:.0f} MB", ["", "seconds"], rows)
