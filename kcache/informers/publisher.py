"""Hands a cache's changes to its subscribers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

from kcache.errors import Error
from kcache.informers.changes import Change
from kcache.informers.router import Router
from kcache.objects.packing import Packed
from kcache.objects.queries import Query
from kcache.util.tasks import Pacer


class Receiver(Protocol):
    """A subscriber, as a publisher sees it. None of these may wait."""

    @property
    def backlog(self) -> int: ...
    def push(self, change: Change) -> None: ...
    def push_error(self, error: Error) -> None: ...


class Publisher:
    """Tells each subscriber of the changes that pass its filter, and of failures."""

    def __init__(self) -> None:
        self._router: Router[Receiver] = Router()
        self._latecomers: set[Receiver] | None = None
        """While a list's changes are published: subscribers who began with its content."""

    @property
    def is_publishing(self) -> bool:
        """Whether subscribers have yet to be sent some of what a list has changed."""
        return self._latecomers is not None

    @property
    def backlog(self) -> int:
        return sum(receiver.backlog for receiver in list(self._router.queries))

    def subscribe(self, receiver: Receiver, query: Query, current: Iterable[Packed]) -> None:
        self._router.add(receiver, query)
        if self._latecomers is not None:
            self._latecomers.add(receiver)
        for packed in current:
            receiver.push(Change("ADDED", packed, initial=True))

    def unsubscribe(self, receiver: Receiver) -> None:
        self._router.remove(receiver)

    def publish(self, change: Change) -> None:
        if self._router.queries:
            for receiver, seen in self._router.route(change):
                if not self._latecomers or receiver not in self._latecomers:
                    receiver.push(seen)

    def publish_error(self, error: Error) -> None:
        for receiver in list(self._router.queries):
            receiver.push_error(error)

    async def publish_list(self, difference: Iterator[Change | None]) -> None:
        """In slices, since a list may have changed 150,000 objects."""
        if not self._router.queries:
            return
        pacer, self._latecomers = Pacer(), set()
        try:
            for change in difference:
                if change is not None:
                    self.publish(change)
                if pacer.due:
                    await pacer.pause()
        finally:
            for change in filter(None, difference):  # Left over only if cancelled.
                self.publish(change)
            self._latecomers = None
