"""Ending a job in good order: on a signal, or when one rank runs out of memory in a collective."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

import torch.distributed as dist
from lightning import pytorch as pl
from lightning.pytorch.callbacks import Callback, Checkpoint

from lit_sft.console import printable
from lit_sft.errors import Interrupted
from lit_sft.parallel import collectives
from lit_sft.parallel.message_queue import MessageQueue
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.resume_advice import how_to_resume, resume_command
from lit_sft.training.lightning_compat import parallelism_of
from lit_sft.training.module import SFTModule

# SLURM warns of its time limit with USR1.
_FROM_OUTSIDE = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 1.0  # for a rank that is about to raise the same error itself


class Interrupts(Checkpoint):
    """On SIGTERM or Ctrl-C: finish the step, save, and say how to resume.

    It replaces Lightning's handlers, which would start a collective wherever the signal falls.
    Lightning puts the program's own handlers back at the end of each stage.
    """

    def __init__(self, checkpoints: RunCheckpoint) -> None:
        self._checkpoints = checkpoints
        self._received = 0  # the signal's number

    def setup(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._received = 0
        self._signals = MessageQueue(trainer.strategy)

    def on_train_start(self, *_: Any) -> None:
        _handle([signal.SIGINT, *_FROM_OUTSIDE], self._receive)

    def on_test_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.state.fn != "fit":  # each prediction is saved as it comes
            _handle(_FROM_OUTSIDE, signal.SIG_DFL)

    on_validation_start = on_predict_start = on_test_start  # type: ignore[assignment]

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._received = number

    def on_train_batch_end(self, trainer: pl.Trainer, module: SFTModule, *_: Any) -> None:
        number = collectives.all_max(trainer.strategy, self._received)
        if not number:
            return
        self._checkpoints.save(trainer, module)
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name}, and saved step {trainer.global_step}. "
            f"{how_to_resume(trainer)}",
            number,
        )

    def stop_between_steps(self, trainer: pl.Trainer) -> None:
        """Stop the reference's pass, which saves as it goes, after a signal. It is a collective."""
        if number := collectives.all_max(trainer.strategy, self._received):
            raise Interrupted(
                f"Stopped by {signal.Signals(number).name}, and saved the reference's "
                f"log-probabilities so far. {resume_command(trainer)}",
                number,
            )

    def on_validation_batch_end(self, trainer: pl.Trainer, module: SFTModule, *_: Any) -> None:
        """Ranks that generate independently are at different batches, and can share no collective.
        So a rank that gets a signal tells the others through a queue."""
        if not module.job.trains:
            return
        evaluator = module.active_evaluator
        if evaluator and not evaluator.has_exchanged and module.learner.parallelism.generates_alone:
            if self._received:
                self._signals.post(self._received)
            if not any(self._signals.read()):
                return
            evaluator.exchange()  # where the ranks that have finished are waiting already
        self.on_train_batch_end(trainer, module)


def _handle(signals: list[int], handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():  # Python allows it only there
        for number in signals:
            signal.signal(number, handler)


class EndAllRanks(Callback):
    """Ends all ranks at once when one has run out of memory inside a collective.

    The others are blocked in that collective, and under NCCL would stay there until its timeout.
    So each rank has a thread that watches for the message.
    """

    def __init__(self) -> None:
        self._messages: MessageQueue | None = None

    def setup(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self.stop_watching()
        if trainer.world_size == 1 or parallelism_of(trainer).can_repeat_passes:
            return
        self._messages, self._stopped = MessageQueue(trainer.strategy), threading.Event()
        arguments = (self._messages, self._stopped, trainer.local_rank == 0)
        threading.Thread(target=_watch, args=arguments, name="lit_sft-ending", daemon=True).start()

    def announce(self, message: str) -> None:
        """The other ranks print `message` and exit. This rank is left to raise its error."""
        if (messages := self._messages) is not None:
            self.stop_watching()
            with suppress(dist.DistError):  # the first rank may have ended already
                messages.post(message)
            # The queue may live in this process, so the others need time to read it.
            time.sleep(2 * _POLL_SECONDS + _GRACE_SECONDS)

    def stop_watching(self) -> None:
        if self._messages is not None:
            self._stopped.set()
            self._messages = None


def _watch(messages: MessageQueue, stopped: threading.Event, prints: bool) -> None:
    with suppress(dist.DistError):  # the queue has ended with the first rank
        while not stopped.wait(_POLL_SECONDS):
            message = next(messages.read(), None)
            if message and not stopped.wait(_GRACE_SECONDS):
                if prints:
                    print(printable(f"Error: {message}"), file=sys.stderr, flush=True)
                else:  # a launcher that saw this exit would kill the rank that is to print
                    time.sleep(2 * _POLL_SECONDS)
                os._exit(1)
