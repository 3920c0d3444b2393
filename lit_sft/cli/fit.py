"""`lit_sft fit`."""

import json

from lit_sft.cli.parser import CLI
from lit_sft.cli.report import number, print_paths
from lit_sft.console import out, print_table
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
    rows = [(name, number(name, value)) for name, value in results.items()]
    print_table("Training has finished", ["", "value"], rows)
    print_paths(
        {
            "Adapter": run.adapter_dir,
            "Loss plot": run.path / PLOT,
            "Curves": f"tensorboard --logdir {run.path}",
            "Next": f"lit_sft test --run {run.path}",
        }
    )
