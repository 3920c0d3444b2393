"""Messages between processes that must not wait for each other."""

import json
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

import torch.distributed as dist
from lightning.pytorch.strategies import Strategy

from lit_sft.parallel.collectives import world_size


class MessageQueue:
    """A queue that any process may post to, and that each process reads at its own pace.

    Constructing it is a collective. The messages live in torch.distributed's key-value store.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._store: dist.Store = dist.HashStore()
        if world_size(strategy) > 1:
            assert dist.group.WORLD is not None
            name = strategy.broadcast(uuid4().hex)
            self._store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
        self._seen = 0

    def __len__(self) -> int:
        """The number of messages posted so far, by all processes."""
        return self._store.add("posts", 0)

    def post(self, message: Any) -> None:
        number = self._store.add("posts", 1)
        self._store.set(str(number), json.dumps(message))

    def read(self) -> Iterator[Any]:
        """Yield the messages that have been posted since this process last read."""
        while self._store.check([str(self._seen + 1)]):
            self._seen += 1
            yield json.loads(self._store.get(str(self._seen)))

    def take(self) -> Iterator[Any]:
        """Like `read`, but delete each message. Use this only if no other process reads."""
        for message in self.read():
            self._store.delete_key(str(self._seen))
            yield message
