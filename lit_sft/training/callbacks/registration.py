"""What a `fit` writes down at its start, for the commands that come after it."""

from typing import TYPE_CHECKING

from lightning.pytorch.callbacks import Callback

from lit_sft.parallel import collectives
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer


class RegisterRun(Callback):
    """Makes the run the one that commands take without `--run`, and notes what it trains on."""

    def setup(self, trainer: "Trainer", module: SFTModule, stage: str) -> None:
        if stage != "fit":
            return
        run, train = run_of(trainer), module.data.splits["train"]

        def register() -> None:
            run.make_latest()
            run.write_train_inputs(train)

        collectives.on_first_rank(trainer.strategy, register)
