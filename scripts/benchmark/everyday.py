"""The experiments behind `tune`, and behind the advice on forgetting."""

import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

from lit_sft.__main__ import dispatch
from lit_sft.cli.tune import RESULTS as TUNE_RESULTS
from lit_sft.console import out
from lit_sft.parsing import read_json
from lit_sft.storage.results import PREDICTIONS
from scripts.benchmark.defaults import TASKS, fit_and_test, write_splits

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written. None of these prompts is among those that forgetting is measured on.
_QUESTIONS = (
    "Explain {} in simple words.",
    "Tell me something interesting about {}.",
    "Why should anyone care about {}?",
)
_TOPICS = ("volcanoes", "jazz", "vaccines", "chess", "recycling", "the Roman Empire", "bicycles")
_TOPICS += ("compilers", "coffee", "taxes")


def tuning(task: str, records: int, model: str = _MODEL, folder: str = "logs/tuning") -> None:
    """Time `tune` and one `fit`, and compare tune's result with a full run at each of its rates.

    Args:
        task: One of tickets, csl and bookings.
        records: How many of its training records to use.
        model: A model's folder or hub name.
        folder: For the data and the runs. A full run that is finished there is not repeated.
    """
    root = Path(folder) / f"{task}-{records}-{Path(model).name}"
    train, test = TASKS[task]()
    arguments = [f"--model.name_or_path={model}", *write_splits(root, train[:records], test)]
    seconds = {}
    for command in ("fit", "tune"):  # each in a new process, as a user starts it
        start = time.perf_counter()
        words = [sys.executable, "-m", "lit_sft", command, *arguments, f"--run={root / command}"]
        subprocess.run(words, check=True)
        seconds[command] = time.perf_counter() - start
    fit, tune = seconds.values()
    out.print(f"fit took {fit:.0f} s, and tune {tune:.0f} s: {tune / fit:.2f} times as long")

    dispatch(["test", f"--run={root / 'tune'}", "--model.metrics=exact-match"])
    rates = [trial["learning_rate"] for trial in read_json(root / "tune" / TUNE_RESULTS)["trials"]]
    runs = [fit_and_test(root, arguments, f"--model.learning_rate {rate:g}") for rate in rates]
    dispatch(["compare", str(root / "tune"), *runs])


def forgetting(
    task: str, records: int, model: str = _MODEL, folder: str = "logs/forgetting"
) -> None:
    """Train with and without the base model's own answers to 30 general questions mixed in.

    Args:
        task: One of tickets, csl and bookings.
        records: How many of its training records to use.
        model: A model's folder or hub name.
        folder: For the data and the runs. A run that is finished there is not repeated.
    """
    root, name = (
        Path(folder) / f"{task}-{records}-{Path(model).name}",
        f"--model.name_or_path={model}",
    )
    train, test = TASKS[task]()
    _, for_test = write_splits(root, train[:records], test)
    prompts = [{"prompt": form.format(topic)} for form, topic in product(_QUESTIONS, _TOPICS)]
    own = [f"--data.predict={json.dumps(prompts)}", "--model.generation.max_new_tokens=256"]
    dispatch(["predict", "--base", name, *own, f"--run={root / 'base'}"])
    general = {
        "path": str(root / "base/predict-base" / PREDICTIONS),
        "columns": {"output": "predict"},
    }
    sources = {"alone": [str(root / "train.jsonl")], "mixed": [str(root / "train.jsonl"), general]}
    runs = [
        fit_and_test(
            root / kind,
            [name, f"--data.train={json.dumps(train_sources)}", for_test],
            "",
            ["--data.forgetting=true"],
        )
        for kind, train_sources in sources.items()
    ]
    dispatch(["compare", *runs])
