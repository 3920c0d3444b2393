"""The experiments behind the rules for `auto`: defaults against other settings, on small tasks."""

import json
import random
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from lit_sft import files
from lit_sft.__main__ import dispatch
from lit_sft.storage.results import RESULTS
from scripts.benchmark.workloads import csl_records, reference_data

Rows = list[dict[str, Any]]

_TEST_RECORDS = 100
_NAMES = ("Ana", "Bilal", "Chen", "Dara", "Emre", "Femi", "Gita", "Hugo", "Ines", "Jun", "Kofi")
_AIRPORTS = {
    "Lisbon": "LIS",
    "Oslo": "OSL",
    "Vienna": "VIE",
    "Cairo": "CAI",
    "Lima": "LIM",
    "Seoul": "ICN",
    "Toronto": "YYZ",
    "Milan": "MXP",
    "Osaka": "KIX",
    "Nairobi": "NBO",
}
_MONTHS = ("January", "February", "March", "April", "May", "June", "July", "August")
_PARTIES = {"alone": 1, "with a friend": 2, "with two colleagues": 3, "as a family of four": 4}
_REQUESTS = (
    "{name} flies from {origin} to {to} on {month} {day}, {party}.",
    "Get {name} to {to} on {day} {month}. They start in {origin}, {party}.",
    "{name} is in {origin}, and must reach {to} on {month} {day}, travelling {party}.",
    "To {to} from {origin}, {party}, for {name}. The date is {day} {month}.",
    "Not {other} after all: {name} goes to {to}, {party}, leaving {origin} on {month} {day}.",
)


def tickets() -> tuple[Rows, Rows]:
    """Model-written support tickets, each answered with its category."""
    folder = reference_data() / "faults"
    train, test = ((folder / f"tickets-{split}.jsonl").read_text() for split in ("train", "test"))
    return list(map(json.loads, train.splitlines())), list(map(json.loads, test.splitlines()))


def csl() -> tuple[Rows, Rows]:
    """Titles for Chinese abstracts. These are the shortest, so that a run takes minutes on CPU."""

    def shortest(split: str, count: int) -> Rows:
        return sorted(csl_records(split), key=lambda row: len(row["input"]))[:count]

    return shortest("train", 200), shortest("test", _TEST_RECORDS)


def bookings() -> tuple[Rows, Rows]:
    """Generated travel requests, each answered with a line of airport codes and numbers."""
    draw = random.Random(0)

    def record() -> dict[str, str]:
        origin, to, other = draw.sample(list(_AIRPORTS), 3)
        name, party = draw.choice(_NAMES), draw.choice(list(_PARTIES))
        month, day = draw.randrange(len(_MONTHS)), draw.randint(1, 28)
        words = {"origin": origin, "to": to, "other": other, "month": _MONTHS[month], "day": day}
        route = f"{_AIRPORTS[origin]}-{_AIRPORTS[to]}"
        return {
            "prompt": draw.choice(_REQUESTS).format(name=name, party=party, **words),
            "completion": f"{name} {route} {month + 1:02}/{day:02} x{_PARTIES[party]}",
        }

    rows = [record() for _ in range(_TEST_RECORDS + 80_000)]
    return rows[_TEST_RECORDS:], rows[:_TEST_RECORDS]


def text() -> tuple[Rows, Rows]:
    """Raw text: paragraphs of the language reference that comes with Python."""
    paragraphs = {part for topic in topics.values() for part in topic.split("\n\n")}
    rows = [{"text": part} for part in sorted(paragraphs) if 200 < len(part) < 600]
    random.Random(0).shuffle(rows)
    return rows[_TEST_RECORDS:], rows[:_TEST_RECORDS]


TASKS = {task.__name__: task for task in (tickets, csl, bookings, text)}


def defaults(
    task: str,
    records: int,
    others: str = "",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    shared: str = "",
    folder: str = "logs/defaults",
) -> None:
    """Train and test with the defaults and with each of `others`, and compare the results.

    Args:
        task: One of tickets, csl, bookings and text.
        records: How many of its training records to use.
        others: Arguments for `fit`, with a semicolon between one run's and the next's.
        model: A model's folder or hub name.
        shared: Arguments for every `fit`.
        folder: For the data and the runs. A run that is finished there is not repeated.
    """
    root = Path(folder) / f"{task}-{records}-{Path(model).name}"
    train, test = TASKS[task]()
    arguments = [f"--model.name_or_path={model}", *write_splits(root, train[:records], test)]
    settings = ["", *filter(str.strip, others.split(";"))]
    runs = [fit_and_test(root, arguments, f"{shared} {own}") for own in settings]
    if len(runs) > 1:
        dispatch(["compare", *runs])


def objectives(
    task: str,
    sft_records: int,
    pairs: int,
    runs: str = "--config dpo",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    shared: str = "",
    folder: str = "logs/objectives",
) -> None:
    """SFT, and then each of `runs` from its adapter, on other records with a wrong answer each.

    Args:
        task: csl, where the wrong title is another abstract's, or bookings, with one wrong code.
        sft_records: How many of its training records SFT gets.
        pairs: How many of the following ones become pairs.
        runs: Arguments for `fit`, with a semicolon between one run's and the next's.
        model: A model's folder or hub name.
        shared: Arguments for every `fit`.
        folder: For the data and the runs. A run that is finished there is not repeated.
    """
    root = Path(folder) / f"{task}-{sft_records}-{pairs}-{Path(model).name}"
    train, test = TASKS[task]()
    name = f"--model.name_or_path={model}"
    as_pairs = write_splits(
        root / "pairs", with_wrong_answers(train[sft_records:][:pairs]), with_wrong_answers(test)
    )
    # Tested on the same pairs as the others, so that `compare` can set them side by side
    scored_as = ["--config=dpo", as_pairs[-1]]
    sft = fit_and_test(
        root / "sft",
        [name, *write_splits(root / "sft", train[:sft_records], test)],
        shared,
        scored_as,
    )
    arguments = [name, f"--model.adapter={sft}/adapter", *as_pairs]
    tuned = [fit_and_test(root / "pairs", arguments, f"{shared} {own}") for own in runs.split(";")]
    dispatch(["compare", sft, *tuned])


def distilled(
    task: str,
    records: int,
    teacher_records: int,
    runs: str = "",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    teacher: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    folder: str = "logs/distilled",
) -> None:
    """Tune a teacher, and compare its students with SFT on the same records.

    Args:
        task: One of tickets, csl and bookings.
        records: How many of its training records each student gets, and SFT too.
        teacher_records: How many the teacher is tuned on. They include the students'.
        runs: Arguments for `fit --config distill`, with a semicolon between two runs'.
        model: The student's folder or hub name.
        teacher: The teacher's.
        folder: For the data and the runs. A run that is finished there is not repeated.
    """
    root = Path(folder) / f"{task}-{records}-{teacher_records}"
    train, test = TASKS[task]()

    def arguments(name: str, model: str, count: int) -> list[str]:
        return [f"--model.name_or_path={model}", *write_splits(root / name, train[:count], test)]

    tuned = fit_and_test(root / "teacher", arguments("teacher", teacher, teacher_records), "")
    sft = fit_and_test(root / "sft", arguments("sft", model, records), "")
    taught = ["--config=distill", f"--model.objective.teacher={tuned}"]
    taught += arguments("students", model, records)
    students = [fit_and_test(root / "students", taught, own) for own in runs.split(";")]
    dispatch(["compare", sft, *students, tuned])


def with_wrong_answers(rows: Rows) -> Rows:
    """Each record with its own answer as `chosen`, and the next record's as `rejected`. In a line
    of codes, only one code is the next record's."""
    key = "completion" if "completion" in rows[0] else "output"
    draw, pairs = random.Random(0), []
    for row, following in zip(rows, [*rows[1:], rows[0]], strict=True):
        right, wrong = row[key], following[key]
        if key == "completion":
            differing = [
                (a, b) for a, b in zip(right.split(), wrong.split(), strict=True) if a != b
            ]
            wrong = right.replace(*draw.choice(differing))
        prompt = {name: value for name, value in row.items() if name != key}
        pairs.append(prompt | {"chosen": right, "rejected": wrong})
    return pairs


def write_splits(folder: Path, train: Rows, test: Rows) -> list[str]:
    """Returns the arguments that name the two files."""
    folder.mkdir(parents=True, exist_ok=True)
    arguments = []
    for split, rows in (("train", train), ("test", test)):
        file = folder / f"{split}.jsonl"
        files.write(file, "".join(json.dumps(row) + "\n" for row in rows))
        arguments.append(f"--data.{split}={file}")
    return arguments


def fit_and_test(
    folder: Path, arguments: list[str], settings: str, for_test: Sequence[str] = ()
) -> str:
    """Returns the run, which is named after its `settings`."""
    own = shlex.split(settings)
    run = folder / (re.sub(r"[^\w.]+", "-", " ".join(own)).strip("-") or "defaults")
    if not (run / "test" / RESULTS).exists():
        dispatch(["fit", *arguments, *own, f"--run={run}"])
        dispatch(["test", f"--run={run}", "--model.metrics=exact-match", *for_test])
    return str(run)
