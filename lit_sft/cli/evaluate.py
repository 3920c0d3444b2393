"""`lit_sft validate`, `test` and `predict`."""

import signal
from collections.abc import Iterable

from lit_sft.cli.parser import CLI
from lit_sft.console import out, print_table, printable
from lit_sft.metrics.scoring import ALSO_IN_TRAIN, CUT_OFF
from lit_sft.storage.results import PREDICTIONS, PREFIX, RESULTS, scored_files
from lit_sft.training.callbacks.results import ResultsWriter


def evaluate(cli: CLI) -> None:
    trainer, model, ckpt_path = cli.trainer, cli.model, cli.checkpoint_file()
    if not (ckpt_path or cli.config.base or model.adapter):
        assert cli.runs.source is not None
        model.start_from(cli.runs.source.read_weights(base=model.base.source))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # predictions are saved as they come
    if cli.command == "predict":
        trainer.predict(model, cli.datamodule, ckpt_path=ckpt_path, return_predictions=False)
    else:
        getattr(trainer, cli.command)(model, cli.datamodule, ckpt_path=ckpt_path, verbose=False)
    if trainer.is_global_zero:
        _report(trainer.callback(ResultsWriter), model.evaluation_result.scores)


def _report(writer: ResultsWriter, score_names: Iterable[str]) -> None:
    columns = {"all": writer.results}
    sources = writer.results.get("by_source", {})
    if len(sources) > 1:
        columns |= sources
    rows = [
        [name, *(format_result(name, column.get(PREFIX + name, "")) for column in columns.values())]
        for name in [*score_names, "samples", CUT_OFF, ALSO_IN_TRAIN, "samples_per_second"]
        if PREFIX + name in writer.results
    ]
    folder = writer.folder.path
    print_table(folder.name, ["", *columns], rows)
    data = scored_files(writer.results["provenance"])
    print_paths({"Data": data, "Predictions": folder / PREDICTIONS, "Scores": folder / RESULTS})


def format_result(name: str, value: object) -> str:
    if value is None:
        return "unknown"
    if not isinstance(value, float):
        return str(value)
    if name.endswith(CUT_OFF):  # a count, which Lightning logs as a float
        return f"{value:.0f}"
    if "loss" in name or name.endswith(("-reward", "-margin")):
        return f"{value:,.4f}"
    if "per_second" in name and value < 1:
        return f"{value:.3f}"
    return f"{value:,.2f}"


def print_paths(paths: dict[str, object]) -> None:
    for name, path in paths.items():
        # On one line, so that it can be copied
        out.print(printable(f"{name + ':':13}{path}"), soft_wrap=True)
