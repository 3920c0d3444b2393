"""SIGTERM and Ctrl-C: finish the step, save, and say how to resume."""

import shlex
import signal
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Checkpoint

from lit_sft.errors import Interrupted
from lit_sft.parallel import collectives
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

# SLURM warns of its time limit with USR1.
_FROM_OUTSIDE = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Interrupts(Checkpoint):
    """Replaces Lightning's handlers, which start a collective wherever the signal falls.

    Lightning puts the program's own handlers back at the end of each stage.
    """

    _received = 0

    def setup(self, *_: Any, **__: Any) -> None:
        self._received = 0

    def on_train_start(self, trainer: "Trainer", *_: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python allows handlers on the main thread only
        if trainer.state.fn == "fit":
            for number in (signal.SIGINT, *_FROM_OUTSIDE):
                signal.signal(number, self._receive)
        else:  # there is nothing to save
            for number in _FROM_OUTSIDE:
                signal.signal(number, signal.SIG_DFL)

    on_validation_start = on_test_start = on_predict_start = on_train_start  # type: ignore[assignment]

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._received = number

    def on_train_batch_end(self, trainer: "Trainer", module: SFTModule, *_: Any) -> None:
        if trainer.state.fn != "fit":
            return
        number = collectives.all_max(trainer.strategy, self._received)
        if not number:
            return
        trainer.run_checkpoint.save(trainer, module)
        command = f"lit_sft fit --run {shlex.quote(str(run_of(trainer).path))} --ckpt_path last"
        if trainer.num_nodes > 1:
            command += f" --trainer.num_nodes {trainer.num_nodes}"
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name}, and saved step {trainer.global_step}. "
            f"To resume:\n  {command}",
            number,
        )

    on_validation_batch_end = on_train_batch_end  # type: ignore[assignment]
