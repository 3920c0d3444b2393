"""Bringing each prediction to the first process as soon as it is finished, with no waiting."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch.strategies import Strategy

from lit_sft.parallel.collectives import world_size
from lit_sft.parallel.message_queue import MessageQueue

Values = dict[str, Any]  # a prediction's
_PAUSE_SECONDS = 0.02
_MOST_SILENT_SECONDS = 120


class Relay:
    """For one epoch. All processes make it together, and the first one's `save` is called."""

    def __init__(self, strategy: Strategy, save: Callable[[list[Values]], None]) -> None:
        self._strategy, self._save = strategy, save
        self._predictions = MessageQueue(strategy)
        self._done = MessageQueue(strategy)  # a post from each process that has no more to do

    def send(self, predictions: Sequence[Values]) -> None:
        """The first process posts its own too, so that the others see it at work."""
        for prediction in predictions:
            self._predictions.post(prediction)
        if self._strategy.is_global_zero and (finished := list(self._predictions.take())):
            self._save(finished)

    def wait_for_the_others(self) -> None:
        """A collective would time out if another is far behind, and would save nothing meanwhile.

        But only a collective notices a dead process, so this gives up once nothing more comes.
        """
        self._done.post(None)
        posts, heard = len(self._predictions), time.monotonic()
        while len(self._done) < world_size(self._strategy):
            time.sleep(_PAUSE_SECONDS)
            self.send([])  # on the first process, this saves what the others have posted
            if len(self._predictions) > posts:
                posts, heard = len(self._predictions), time.monotonic()
            elif time.monotonic() - heard > _MOST_SILENT_SECONDS:
                return
