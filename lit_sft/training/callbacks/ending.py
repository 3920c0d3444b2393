"""Ending all ranks at once when one has run out of memory inside a collective.

The others are blocked in that collective, and under NCCL would stay there until its timeout.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.pytorch.callbacks import Callback

from lit_sft.console import printable
from lit_sft.parallel.message_queue import MessageQueue

if TYPE_CHECKING:
    from lit_sft.training.trainer import Trainer

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 1.0  # for a rank that is about to raise the same error itself


class EndAllRanks(Callback):
    """Each rank has a thread that watches for the message, since its main thread cannot."""

    _board: MessageQueue | None = None

    def setup(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        self.stop_watching()
        if trainer.world_size == 1 or trainer.strategy.can_repeat_passes:
            return
        self._board, self._stopped = MessageQueue(trainer.strategy), threading.Event()
        arguments = (self._board, self._stopped, trainer.local_rank == 0)
        threading.Thread(target=_watch, args=arguments, name="lit_sft-ending", daemon=True).start()

    def announce(self, message: str) -> None:
        """The other ranks print `message` and exit. This one is left to raise its error."""
        if (board := self._board) is not None:
            self.stop_watching()
            with suppress(dist.DistError):  # the first rank may have gone already
                board.post(message)
            # The board may live in this process, so the others need time to read it.
            time.sleep(2 * _POLL_SECONDS + _GRACE_SECONDS)

    def stop_watching(self) -> None:
        if self._board is not None:
            self._stopped.set()
            self._board = None


def _watch(board: MessageQueue, stopped: threading.Event, speaks: bool) -> None:
    with suppress(dist.DistError):  # the board has gone with the first rank
        while not stopped.wait(_POLL_SECONDS):
            message = next(board.read(), None)
            if message and not stopped.wait(_GRACE_SECONDS):
                if speaks:
                    print(printable(f"Error: {message}"), file=sys.stderr, flush=True)
                else:  # a launcher that saw this exit would kill the rank that is to speak
                    time.sleep(2 * _POLL_SECONDS)
                os._exit(1)
