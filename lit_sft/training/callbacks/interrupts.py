"""SIGTERM and Ctrl-C: finish the step, save, and say how to resume."""

import shlex
import signal
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import Checkpoint

from lit_sft.errors import Interrupted
from lit_sft.parallel import collectives
from lit_sft.parallel.message_queue import MessageQueue
from lit_sft.training.callbacks.run_folder import run_of
from lit_sft.training.module import SFTModule

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

# SLURM warns of its time limit with USR1.
_FROM_OUTSIDE = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def _handle(signals: list[int], handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():  # Python allows it only there
        for number in signals:
            signal.signal(number, handler)


class Interrupts(Checkpoint):
    """Replaces Lightning's handlers, which start a collective wherever the signal falls.

    Lightning puts the program's own handlers back at the end of each stage.
    """

    _received = 0

    def setup(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        self._received = 0
        self._board = MessageQueue(trainer.strategy)

    def on_train_start(self, *_: Any) -> None:
        _handle([signal.SIGINT, *_FROM_OUTSIDE], self._receive)

    def on_test_start(self, trainer: "Trainer", *_: Any) -> None:
        if trainer.state.fn != "fit":  # each prediction is saved as it comes
            _handle(_FROM_OUTSIDE, signal.SIG_DFL)

    on_validation_start = on_predict_start = on_test_start  # type: ignore[assignment]

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._received = number

    def on_train_batch_end(self, trainer: "Trainer", module: SFTModule, *_: Any) -> None:
        number = collectives.all_max(trainer.strategy, self._received)
        if not number:
            return
        trainer.run_checkpoint.save(trainer, module)
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name}, and saved step {trainer.global_step}. "
            f"{how_to_resume(trainer)}",
            number,
        )

    def on_validation_batch_end(self, trainer: "Trainer", module: SFTModule, *_: Any) -> None:
        """Processes that generate alone are at different batches, so a signal must call them."""
        evaluation = module.evaluation
        if trainer.state.fn != "fit":
            return
        if evaluation and not evaluation.is_gathered and module.parallelism.generates_alone:
            if self._received:
                self._board.post(self._received)
            if not any(self._board.read()):
                return
            evaluation.gather()  # where those that are through are already waiting
        self.on_train_batch_end(trainer, module)


def how_to_resume(trainer: "Trainer") -> str:
    run, from_command_line = run_of(trainer), trainer.run_folder.config is not None
    if not trainer.saves_checkpoints:
        from_python = f"Train on from SFTModule(..., adapter={str(run.adapter_dir)!r})."
        if not run.finetuning.fits_in_memory:
            from_python = f"Train on from SFTModule({str(run.model_dir)!r}, ...)."
        way = run.how_to_reuse() if from_command_line else from_python
        kept = run.weights_dir.name
        return f"Checkpoints are off, so there is only the {kept}, and no exact resume. {way}"
    if not from_command_line:
        return (
            f'To resume:\n  Trainer(run={str(run.path)!r}, ...).fit(model, data, ckpt_path="last")'
        )
    command = f"lit_sft fit --run {shlex.quote(str(run.path))} --ckpt_path last"
    if trainer.num_nodes > 1:
        command += f" --trainer.num_nodes {trainer.num_nodes}"
    return f"To resume:\n  {command}"


def how_to_go_on(trainer: "Trainer", stage: str, options: dict[str, Any]) -> str:
    """How to go on with a job that needs other `options`, by their keys in a config."""
    if not options:
        return ""
    can_resume = stage == "fit" and run_of(trainer).last_checkpoint.exists()
    if trainer.run_folder.config is None:  # it was started from Python
        settings = " and ".join(f"{k.partition('.')[2]}={v!r}" for k, v in options.items())
        then = how_to_resume(trainer) if can_resume else "Then run it again."
        return f"Set {settings}, which changes no result. {then}"
    flags = " ".join(f"--{key} {value}" for key, value in options.items())
    if can_resume:
        return f"A smaller budget changes no result. {how_to_resume(trainer)} {flags}"
    return f"Run the same command again with {flags}, which changes no result."
