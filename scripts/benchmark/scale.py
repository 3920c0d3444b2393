"""Timing many records: tokenising them, verifying what is stored, and comparing results."""

import cProfile
import json
import os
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
from lit_sft.data.batches.balance import DataShard, PackLimit
from lit_sft.data.tokenize import cache
from lit_sft.metrics.collection import make_metrics
from lit_sft.metrics.scoring import Scorer
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.storage import checkpoint
from lit_sft.storage.predictions import SCORES, json_line, make_line
from lit_sft.storage.results import PREDICTIONS, RESULTS, prefixed
from lit_sft.training.callbacks.run_folder import run_of
from scripts.benchmark.workloads import Workload, csl_records, in_new_process, peak_memory, workload

_CHECKS = {
    "token cache": cache._notes_if_intact,
    "base model": Base.fingerprint.func,
    "checkpoint": checkpoint._verify,
}


def _tokenise(work: Workload, file: str) -> tuple[float, int]:
    os.environ["LIT_SFT_CACHE"] = str(work.folder / "cache")
    data = work.cli("fit", "--data.train", file).datamodule
    start = time.perf_counter()
    data.read_splits().step_maker().step(0, PackLimit(records=8), DataShard())
    return time.perf_counter() - start, peak_memory()


def _many_records(folder: Path, size: int) -> Path:
    """Write one JSON array of `size` records, by repeating the CSL records."""
    records = csl_records("train")
    path = folder / f"{size}.json"
    with path.open("w", encoding="utf-8") as file:
        for n in range(size):
            record = json.dumps(records[n % len(records)], ensure_ascii=False)
            file.write(f"{',' if n else '['}{record}\n")
        file.write("]")
    return path


def scale(sizes: str = "80000,800000") -> None:
    """Seconds and peak GB up to the first step."""
    rows = []
    with workload("small") as work:
        for size in map(int, sizes.split(",")):
            path = _many_records(work.folder, size)
            runs = [in_new_process(_tokenise, work, str(path)) for _ in range(2)]
            figures = [f"{seconds:.1f} s, {peak / 1e9:.2f} GB" for seconds, peak in runs]
            rows.append([f"{size:,}", f"{path.stat().st_size / 1e6:,.0f} MB", *figures])
    print_table("tokenising", ["records", "file", "first run", "from the cache"], rows)


def _seconds_in_checks(work: Workload, file: str, resumed: str | None) -> tuple[list[float], str]:
    """Profile a real `fit`. Return the seconds in each check, and the run's last checkpoint."""
    os.environ["LIT_SFT_CACHE"] = str(work.folder / "cache")
    options = ("--model.lora.rank=1280", "--data.global_batch_size=1", "--trainer.max_steps=1")
    cli = work.cli("fit", "--data.train", file, *options)
    with cProfile.Profile() as profile:
        cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=resumed)
    spent = {entry.code: entry.totaltime for entry in profile.getstats()}
    seconds = [spent.get(check.__code__, 0.0) for check in _CHECKS.values()]
    return seconds, str(run_of(cli.trainer).last_checkpoint)


def checks(size: int = 80000) -> None:
    """Seconds that a job spends on verifying what it reads.

    The model is thin, but has as many tensors as the 13B, and an adapter of the same size.
    """
    with workload("deep") as work:
        file = str(_many_records(work.folder, size))
        in_new_process(_tokenise, work, file)
        start, last = in_new_process(_seconds_in_checks, work, file, None)
        resume, _ = in_new_process(_seconds_in_checks, work, file, last)
    rows = [
        [name, *(f"{value:.2f}" for value in (*seconds, sum(seconds)))]
        for name, seconds in (("start", start), ("resume", resume))
    ]
    print_table(f"checks, {size:,} records", ["", *_CHECKS, "in all"], rows)


def _write_results(folder: Path, size: int, kept: float) -> None:
    """Repeat the CSL records. Each prediction is the title with a share of its characters kept."""
    source = csl_records("train")
    records = [source[n % len(source)] | {"id": n} for n in range(size)]
    draw = random.Random(0).random
    pairs = [("".join(c for c in r["output"] if draw() < kept), r["output"]) for r in records]
    scoring = Scorer(make_metrics("exact-match"), dict(enumerate(pairs)))
    lines = [
        make_line(record, *pairs[index], reasoning="", is_cut_off=False)
        | {SCORES: scoring.of([index])}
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
