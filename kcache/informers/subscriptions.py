"""What a program gets when it subscribes to an informer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from kcache.informers.changes import ChangeType
from kcache.informers.subscriber import ErrorHandler, Subscriber

__all__ = ["ErrorHandler", "Event", "Events", "Subscription"]

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Event(Generic[T]):
    """One change to one object."""

    type: ChangeType
    # Not in the repr, which is how a Secret would find its way into a log.
    object: T = field(repr=False)
    name: str
    namespace: str | None
    old: T | None = field(default=None, repr=False)
    """The previous state, on MODIFIED, if `old_on_update` was asked for."""
    initial: bool = False
    """An ADDED for an object that was there when the subscription or the informer began."""
    resync: bool = False
    """A MODIFIED from the local resync: nothing changed."""


class Subscription:
    """A set of handlers on an informer. They run one at a time, in the order of the changes."""

    def __init__(self, subscriber: Subscriber) -> None:
        self._subscriber = subscriber

    @property
    def backlog(self) -> int:
        """How many changes wait for the handlers, counting the one being handled."""
        return self._subscriber.backlog

    async def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until the informer has synced and the handlers have finished all they were sent."""
        await self._subscriber.wait_idle(timeout)

    def cancel(self) -> None:
        """Deliver nothing more. A handler that is running finishes."""
        self._subscriber.cancel()

    async def close(self) -> None:
        """As `cancel`, but also cancel a handler that is running, and wait for its end."""
        await self._subscriber.close()


class Events(Generic[T]):
    """An informer's changes, as an async iterator. It ends when it or the informer is closed."""

    def __init__(self, subscriber: Subscriber, informer: object) -> None:
        self._informer = informer  # Only kept alive, and with it its client.
        self._subscriber = subscriber

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event[T]:
        if (change := await self._subscriber.next_change()) is None:
            raise StopAsyncIteration
        *old, new = self._subscriber.arguments(change)
        name, namespace = change.packed.name, change.packed.namespace or None
        previous = old[0] if old else None
        return Event(change.type, new, name, namespace, previous, change.initial, change.resync)

    async def aclose(self) -> None:
        """End the iteration."""
        await self._subscriber.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        # Leaving `async for` with `break` closes nothing. This can run in any thread, at any time.
        if not self._subscriber.closed:
            self._subscriber.tasks.call_soon(self._subscriber.cancel)
