"""Starting on many records: tokenising them, and verifying what is stored."""

import cProfile
import json
import os
import time
from pathlib import Path

from lit_sft.console import print_table
from lit_sft.data.batches.balance import DataShard, PackLimit
from lit_sft.data.tokenize import cache
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.storage import checkpoint
from lit_sft.training.callbacks.run_folder import run_of
from scripts.benchmark.workloads import Workload, apart, peak_memory, reference, workload

_CHECKS = {
    "token cache": cache._notes_if_whole,
    "base model": Base.fingerprint.func,
    "checkpoint": checkpoint._verify,
}


def _tokenise(work: Workload, file: str) -> tuple[float, int]:
    os.environ["LIT_SFT_CACHE"] = str(work.folder / "cache")
    data = work.cli("fit", "--data.train", file).datamodule
    start = time.perf_counter()
    data.read_splits("fit")
    data.step_maker(packed=True).step(0, PackLimit(records=8), DataShard())
    return time.perf_counter() - start, peak_memory()


def _many_records(folder: Path, size: int) -> Path:
    """One JSON array of CSL records over and over."""
    records = json.loads((reference() / "csl/train.json").read_bytes())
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
            runs = [apart(_tokenise, work, str(path)) for _ in range(2)]
            figures = [f"{seconds:.1f} s, {peak / 1e9:.2f} GB" for seconds, peak in runs]
            rows.append([f"{size:,}", f"{path.stat().st_size / 1e6:,.0f} MB", *figures])
    print_table("tokenising", ["records", "file", "first run", "from the cache"], rows)


def _seconds_in_checks(work: Workload, file: str, resumed: str | None) -> tuple[list[float], str]:
    """Of a real `fit`, by the profiler. Also gives the checkpoint that it ends with."""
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

    The model is thin, but has as many tensors as the 13B, and an adapter as large as its.
    """
    with workload("deep") as work:
        file = str(_many_records(work.folder, size))
        apart(_tokenise, work, file)
        start, last = apart(_seconds_in_checks, work, file, None)
        resume, _ = apart(_seconds_in_checks, work, file, last)
    rows = [
        [name, *(f"{value:.2f}" for value in (*seconds, sum(seconds)))]
        for name, seconds in (("start", start), ("resume", resume))
    ]
    print_table(f"checks, {size:,} records", ["", *_CHECKS, "in all"], rows)
