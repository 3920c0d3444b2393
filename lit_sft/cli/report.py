"""The closing lines of `fit` and of the commands that evaluate."""

from lit_sft.console import out


def number(name: str, value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if "loss" in name:
        return f"{value:,.4f}"
    if "per_second" in name and value < 1:
        return f"{value:.3f}"
    return f"{value:,.2f}"


def print_paths(paths: dict[str, object]) -> None:
    for name, path in paths.items():
        out.print(f"{name + ':':13}{path}", soft_wrap=True)  # unbroken, so that it can be copied
