"""Printing `plan`'s report as tables."""

from typing import Any

from lit_sft.console import out, print_table

_SIZES = {  # each key of a row, and its column's title
    "weights": "weights",
    "teacher": "teach.",
    "gradients": "grads",
    "optimizer": "opt.",
    "activations": "act.",
    "generation": "gen.",
    "memory": "total",
    "traffic": "sent",
}
_TIMES = ("arithmetic", "waiting", "within_node", "between_nodes", "seconds")
_DISK_SPEED = 1e9  # bytes a second
_SLOW_SAVE = 10  # seconds


def show(report: dict[str, Any], basis: str) -> None:
    """`basis` says where the records' lengths are from."""
    out.print(
        f"{report['parameters']:,} parameters in {report['dtype']}, and {report['trainable']:,} "
        f"to train.\nA micro-batch has up to {report['micro_batch_tokens']:,} tokens, based on "
        f"{basis}"
    )
    _show_memory(report)
    if not report["fastest"]:
        out.print(
            "Nothing fits. Lower --data.max_length or --data.micro_batch_size, or add devices."
        )
        return
    _show_times(report)
    for each in reversed(report["fastest"]):  # the best comes last, just above the prompt
        name = _with_ways(each["name"], report["strategies"][each["name"]])
        is_best = each["name"] == report["best"]
        verdict = f"The best that fits is {name}" if is_best else f"{name} also fits"
        out.print(f"{verdict}:\n  {each['command']}", soft_wrap=True)


def _show_memory(report: dict[str, Any]) -> None:
    has_teacher = any(row["teacher"] for row in report["strategies"].values())
    sizes = {key: title for key, title in _SIZES.items() if has_teacher or key != "teacher"}
    rows = []
    for name, row in report["strategies"].items():
        cells = (_three_digits(row[key] / 1e9) for key in sizes)
        rows.append([_with_ways(name, row), *cells, row["recompute"] if row["fits"] else "no fit"])
    print_table(
        f"GB on each of {report['devices']} device(s) of {report['device_memory'] / 1e9:.3g} GB, "
        "and sent in a step",
        ["", *sizes.values(), "recompute"],
        rows,
        dense=True,
    )


def _show_times(report: dict[str, Any]) -> None:
    fastest = {each["name"]: report["strategies"][each["name"]] for each in report["fastest"]}
    rows = [
        [_with_ways(name, row), *(f"{row['time'][key]:.3g}" for key in _TIMES)]
        for name, row in fastest.items()
    ]
    header = ["", "arithmetic", "stage waits", "in a node", "between nodes", "total"]
    print_table("Estimated seconds for a step, in the fastest layouts", header, rows, dense=True)
    speeds = [
        f"--{name} {each['value']:.3g} ({each['source']})"
        for name, each in report["speeds"].items()
    ]
    out.print(f"The times assume {', '.join(speeds)}. `lit_sft doctor` measures the links.")
    if report["untimed"]:
        out.print(f"They do not include {' and '.join(report['untimed'])}.")
    if (seconds := report["checkpoint"] / _DISK_SPEED) > _SLOW_SAVE:
        steps = seconds / fastest[report["best"]]["time"]["seconds"]
        out.print(
            f"All devices wait while one process writes a checkpoint of "
            f"{report['checkpoint'] / 1e9:,.0f} GB. At {_DISK_SPEED / 1e9:g} GB a second, that "
            f"takes as long as {steps:,.0f} step(s)."
        )


def _three_digits(value: float) -> str:
    return f"{value:.{(value < 10) + (value < 100)}f}"


def _with_ways(name: str, row: dict[str, Any]) -> str:
    """Add the number of ways to the name of a single split, as in tp4."""
    is_one_split = name.rpartition("qlora+")[2] in ("tp", "pp")
    return f"{name}{row['tensor'] * row['pipeline']}" if is_one_split else name
