"""Tokenising many records."""

import json
import os
import time

from lit_sft.console import print_table
from lit_sft.data.dealing import DataShard, PackLimit
from scripts.benchmark.workloads import Workload, apart, peak_memory, reference, workload


def _tokenise(work: Workload, file: str) -> tuple[float, int]:
    os.environ["LIT_SFT_CACHE"] = str(work.folder / "cache")
    data = work.cli("fit", "--data.train", file).datamodule
    start = time.perf_counter()
    data.read_splits("fit")
    data.step_maker("prefix", packed=True).step(0, PackLimit(records=8), DataShard())
    return time.perf_counter() - start, peak_memory()


def scale(sizes: str = "80000,800000") -> None:
    """Seconds and peak GB up to the first step, on one JSON array of CSL records over and over."""
    records, rows = json.loads((reference() / "csl/train.json").read_bytes()), []
    with workload("small") as work:
        for size in map(int, sizes.split(",")):
            path = work.folder / f"{size}.json"
            with path.open("w", encoding="utf-8") as file:
                for n in range(size):
                    record = json.dumps(records[n % len(records)], ensure_ascii=False)
                    file.write(f"{',' if n else '['}{record}\n")
                file.write("]")
            runs = [apart(_tokenise, work, str(path)) for _ in range(2)]
            figures = [f"{seconds:.1f} s, {peak / 1e9:.2f} GB" for seconds, peak in runs]
            rows.append([f"{size:,}", f"{path.stat().st_size / 1e6:,.0f} MB", *figures])
    print_table("tokenising", ["records", "file", "first run", "from the cache"], rows)
