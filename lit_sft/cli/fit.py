"""`lit_sft fit`."""

import json

from lit_sft.cli.parser import CLI
from lit_sft.cli.report import number, print_paths
from lit_sft.console import out, print_table
from lit_sft.training.callbacks.interrupts import how_to_resume
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.callbacks.summary import PLOT


def fit(cli: CLI) -> None:
    cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=cli.checkpoint_file())
    if not cli.trainer.is_global_zero:
        return
    run = run_of(cli.trainer)
    if not run.results_file.exists():
        out.print("No step was taken. Check trainer.max_epochs and trainer.max_steps.")
        return
    results = json.loads(run.results_file.read_bytes())
    del results["provenance"]
    stopped_by = results.pop("stopped_by", None)
    rows = [(name, number(name, value)) for name, value in results.items()]
    print_table(f"Training has {'stopped' if stopped_by else 'finished'}", ["", "value"], rows)
    print_paths(
        {
            run.trained_dir.name.title(): run.trained_dir,
            "Loss plot": run.path / PLOT,
            "Curves": f"tensorboard --logdir {run.path}",
            "Next": f"lit_sft test --run {run.path}",
        }
    )
    if stopped_by:
        out.print(f"{stopped_by} has stopped it. {how_to_resume(cli.trainer)}", soft_wrap=True)
