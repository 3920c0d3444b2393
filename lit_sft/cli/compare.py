"""`lit_sft compare`: its options, and the tables that it prints."""

from argparse import Namespace
from collections.abc import Sequence

from lit_sft import files
from lit_sft.cli.base_parser import SuggestingParser
from lit_sft.comparison import table
from lit_sft.comparison.table import Column
from lit_sft.console import kept_warnings, log, out, print_table, printable_json
from lit_sft.errors import require

_COLUMN_WIDTH = 16  # results that do not fit at this width continue in another table


def _parse(arguments: list[str]) -> Namespace:
    parser = SuggestingParser(
        "lit_sft compare",
        description="Put results side by side: the settings that differ, the scores, and which "
        "differences are only noise.",
    )
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="A run, a folder of runs, or results such as RUN/test. Each is compared with the "
        "first. One run alone is compared with its `test --base`.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of tables.")
    parser.add_argument(
        "--html",
        metavar="FILE",
        help="Also write a page with the table, the loss curves and the predictions.",
    )
    return parser.parse_intermixed_args(arguments)


def compare(arguments: list[str]) -> None:
    given = _parse(arguments)
    html = files.output_file("--html", given.html) if given.html else None
    if html and html.exists():  # `--html *.jsonl` would overwrite the first such file
        is_page = html.suffix.lower() in (".html", ".htm")
        require(is_page, f"--html would overwrite {html}. Name a file that ends in .html.")
    with kept_warnings() as warnings:
        columns = table.read_columns(given.paths)
    if given.json:
        content = {"results": [column.as_json() for column in columns], "warnings": warnings}
        print(printable_json(content))
    else:
        _print_scores(columns)
        _print_differences(columns)
    if html:
        from lit_sft.comparison import page  # imported late, as it needs matplotlib

        files.write(html, page.render(columns, warnings))
        log.info(f"Open in a browser: {html.as_uri()}")


def _print_scores(columns: Sequence[Column]) -> None:
    at_once = max(2, out.width // _COLUMN_WIDTH - 1)
    for start in range(0, len(columns), at_once):
        part = columns[start : start + at_once]
        rows = table.setting_rows(part)
        for name in table.score_names(columns):
            rows.append([name, *(table.score_text(name, c.result.scores.get(name)) for c in part)])
        print_table("", ["", *(column.result.name for column in part)], rows, dense=True)
        out.print()


def _print_differences(columns: Sequence[Column]) -> None:
    first = table.baseline(columns).result.name
    for column in columns:
        rows = [
            [
                name,
                table.score_text(name, difference.value, "+"),
                table.interval_text(name, difference),
                difference.verdict or "",
            ]
            for name in table.score_names(columns)
            if (difference := column.differences.get(name))
        ]
        if rows:
            header = ["", "difference", "95% interval", ""]
            print_table(f"{column.result.name} against {first}", header, rows, dense=True)
            out.print()
