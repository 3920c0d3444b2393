"""`lit_sft validate`, `test` and `predict`."""

import signal
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from lit_sft.cli.parser import CLI
from lit_sft.console import print_paths, print_table, shortened
from lit_sft.metrics.classification import CLASSIFICATION
from lit_sft.metrics.names import ALSO_IN_TRAIN, CUT_OFF, DIVERGENCE, FORGETTING_KL, is_reward
from lit_sft.storage.results import BY_NAME, PREDICTIONS, PREFIX, RESULTS, scored_files
from lit_sft.training.callbacks.results import ResultsWriter

_MOST_CLASSES = 40  # to show in the terminal; the results file has all of them
_LONGEST_CLASS = 60  # characters
_WITH_FOUR_DECIMALS = ("-reward", "-margin", DIVERGENCE, FORGETTING_KL)


def evaluate(cli: CLI) -> None:
    trainer, model, ckpt_path = cli.trainer, cli.model, cli.checkpoint_file()
    if not (ckpt_path or cli.config.base or model.adapter):
        assert cli.runs.source is not None
        model.start_from(cli.runs.source.read_weights(base=model.base.source))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C loses nothing that is finished
    if cli.command == "predict":
        trainer.predict(model, cli.datamodule, ckpt_path=ckpt_path, return_predictions=False)
    else:
        getattr(trainer, cli.command)(model, cli.datamodule, ckpt_path=ckpt_path, verbose=False)
    if trainer.is_global_zero:
        _report(trainer.callback(ResultsWriter), model.evaluation_result.scores)


def _report(writer: ResultsWriter, score_names: Iterable[str]) -> None:
    results, folder = writer.results, writer.folder.path
    if CLASSIFICATION in results:
        _print_classes(results[CLASSIFICATION])
    counts = ("samples", CUT_OFF, ALSO_IN_TRAIN, "samples_per_second")
    names = [name for name in (*score_names, *counts) if PREFIX + name in results]
    # Scores are grouped by the sources' names, and by the values of the records' `source` field.
    named, by_field = results.get(BY_NAME, {}), results.get("by_source", {})
    tables = [groups for groups in (named, by_field if len(by_field) > 1 else {}) if groups]
    for groups in tables or [{}]:
        columns = [results, *groups.values()]
        rows = [[n, *(format_result(n, c.get(PREFIX + n, "")) for c in columns)] for n in names]
        print_table(folder.name, ["", "all", *groups], rows)
    data = scored_files(results["provenance"])
    print_paths({"Data": data, "Predictions": folder / PREDICTIONS, "Scores": folder / RESULTS})


def _print_classes(report: dict[str, Any]) -> None:
    classes, outside = report["classes"], report["outside"]
    short = partial(shortened, limit=_LONGEST_CLASS)
    rows = [
        [short(name), *(format_result(key, value) for key, value in scores.items())]
        for name, scores in islice(classes.items(), _MOST_CLASSES)
    ]
    title = "By class"
    if len(classes) > len(rows):
        title = f"The {len(rows)} largest of {len(classes):,} classes"
    print_table(title, ["", "precision", "recall", "F1", "records"], rows)
    if confusions := report["confusions"]:
        rows = [[short(c["reference"]), short(c["answer"]), c["records"]] for c in confusions]
        print_table("Commonest confusions", ["reference", "answer", "records"], rows)
    if outside["records"]:
        rows = [[repr(short(each["answer"])), each["records"]] for each in outside["commonest"]]
        print_table(f"Not a class: {outside['records']:,}", ["commonest answers", "records"], rows)


def format_result(name: str, value: object) -> str:
    if value is None:
        return "unknown"
    if not isinstance(value, float):
        return str(value)
    if name.endswith(CUT_OFF):  # a count, which Lightning logs as a float
        return f"{value:.0f}"
    if "loss" in name or is_reward(name) or name.endswith(_WITH_FOUR_DECIMALS):
        return f"{value:,.4f}"
    if "per_second" in name and value < 1:
        return f"{value:.3f}"
    return f"{value:,.2f}"
