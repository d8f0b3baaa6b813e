"""Delivers an informer's changes, to handlers or through an iterator, each at its own pace."""

from __future__ import annotations

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from kcache.errors import Error, SelectorError, SyncTimeoutError
from kcache.informers.backlog import Backlog, Change, ChangeType
from kcache.informers.cache import Cache
from kcache.informers.holding import Holding
from kcache.informers.waiting import Pacer
from kcache.objects.queries import Query
from kcache.util.checks import check_seconds
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, cancel

T = TypeVar("T")

ErrorHandler = Callable[[Error], object]

_log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Event(Generic[T]):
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

    def __init__(
        self,
        holding: Holding,
        query: Query,
        handlers: Mapping[ChangeType, Callable[..., object] | None] | None,
        *,
        on_error: ErrorHandler | None,
        raw: bool,
        old_on_update: bool,
        resync: float | None,
    ) -> None:
        """With no `handlers`, changes wait for an Events to take them."""
        if resync is not None:
            check_seconds("resync", resync)
        for cache in holding.caches:
            cache.check_fields(query)
        self._holding = holding
        self._query = query
        self._handlers = handlers
        self._on_error = on_error
        self._raw = raw
        self._old_on_update = old_on_update
        self._tasks = holding.registry.transport.tasks
        self._caches: list[Cache] = []
        self._backlog = Backlog()
        self._error: Error | None = None
        """The latest one that `on_error` has not been given."""
        self._fatal: Error | None = None
        self._busy = self._closed = False
        self._signal = Signal()
        self._task: asyncio.Task[None] | None = None
        self._timer = resync and self._tasks.loop.call_later(resync, self._resync, resync)
        holding.dependents[self] = None
        if holding.caches:
            self._attach(holding.caches)
        elif holding.attempts.error is not None:
            self._push_error(holding.attempts.error)

    @property
    def backlog(self) -> int:
        """How many changes wait for the handlers, counting the one being handled."""
        return len(self._backlog) + self._busy

    async def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until the informer has synced and the handlers have finished all they were sent."""
        timeout = self._holding.registry.sync_timeout if timeout is None else timeout
        deadline = self._tasks.loop.time() + timeout
        await self._holding.wait_synced(timeout)
        for cache in self._caches:
            await cache.wait_published(deadline - self._tasks.loop.time())
        await self._signal.until(lambda: not self.backlog, deadline - self._tasks.loop.time())
        if self._fatal is not None:
            raise self._fatal.copy()
        if self.backlog:
            raise SyncTimeoutError(
                f"handlers of {self._holding} did not finish in time: {self.backlog} changes to go"
            )

    def cancel(self) -> None:
        """Deliver nothing more. A handler that is running finishes."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        for cache in self._caches:
            cache.unsubscribe(self)
        self._backlog.clear()
        self._error = None
        if self._task is None:
            self._holding.dependents.pop(self, None)
        self._signal.notify()

    async def close(self) -> None:
        """As `cancel`, but also cancel a handler that is running, and wait for its end."""
        self.cancel()
        await cancel(self._task)

    async def _wait_handled(self, timeout: float) -> None:
        # An iterator's consumer, or a handler, may be the very task that waits.
        if self._handlers and not self._closed and self._task is not asyncio.current_task():
            await self.wait_idle(timeout)

    def _attach(self, caches: list[Cache]) -> None:
        if self._closed:
            return
        self._caches = caches
        try:
            for cache in caches:
                cache.subscribe(self, self._query)
        except SelectorError as error:
            _log.error("subscription cannot start", error=str(error))
            self._fatal = error
            self._push_error(error)

    def _push(self, change: Change) -> None:
        self._backlog.push(change)
        if self._handlers is None:
            self._signal.notify()
        elif self._task is None:
            self._start()

    def _push_error(self, error: Error) -> None:
        self._signal.notify()
        if self._on_error is not None and not self._closed:
            self._error = error.copy()
            if self._task is None:
                self._start()

    def _start(self) -> None:
        # Only while there is work, so that thousands of idle waiters cost no tasks.
        if not self._tasks.closed:
            self._task = self._tasks.spawn(self._deliver(), f"handlers of {self._holding.name}")
            self._task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._task, self._busy = None, False
        if self._closed:
            self._holding.dependents.pop(self, None)
        elif not task.cancelled() and (self._error or (self._handlers and self._backlog)):
            self._start()
        self._signal.notify()

    async def _deliver(self) -> None:
        pacer = Pacer()
        while True:
            if self._error is not None and self._on_error is not None:
                error, self._error = self._error, None
                await self._call(self._on_error, "", lambda: (error,))  # noqa: B023
            elif self._handlers and self._backlog:
                change = self._backlog.pop()
                if handler := self._handlers[change.type]:
                    await self._call(handler, change.packed.key, lambda: self._arguments(change))  # noqa: B023
            else:
                return
            if pacer.due:
                await pacer.pause()

    async def _call(
        self, handler: Callable[..., object], key: str, arguments: Callable[[], tuple[Any, ...]]
    ) -> None:
        self._busy = True
        try:
            result = handler(*arguments())
            if result is not None and inspect.isawaitable(result):
                await result
        except (Exception, asyncio.CancelledError):
            # A handler can raise CancelledError by awaiting something else that was cancelled.
            if self._task is not None and self._task.cancelling():
                raise
            if self._caches:
                self._caches[0].callback_failed("handler failed", key)
            else:
                _log.exception("handler failed", watching=str(self._holding))
        finally:
            self._busy = False

    def _arguments(self, change: Change) -> tuple[Any, ...]:
        view = self._caches[0].view
        if self._old_on_update and change.type == "MODIFIED" and change.old is not None:
            return view(change.old, self._raw), view(change.packed, self._raw)
        return (view(change.packed, self._raw),)

    def _resync(self, period: float) -> None:
        self._timer = self._tasks.loop.call_later(period, self._resync, period)
        for cache in self._caches:
            for packed in cache.current(self):
                if packed.key not in self._backlog:
                    self._push(Change("MODIFIED", packed, packed, resync=True))


class Events(Generic[T]):
    """An informer's changes, as an async iterator. It ends when it or the informer is closed."""

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._pacer = Pacer()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event[T]:
        feed = self._subscription
        feed._signal.notify()  # For `wait_idle`.
        if self._pacer.due:
            await self._pacer.pause()
        while not feed._backlog:
            if feed._closed:
                raise StopAsyncIteration
            if feed._fatal is not None:
                raise feed._fatal.copy()
            try:
                await feed._holding.wait_synced()
            except Error:
                if not feed._closed:
                    raise
            await feed._signal.until(lambda: feed._backlog or feed._closed or feed._fatal, math.inf)
        change = feed._backlog.pop()
        *old, new = feed._arguments(change)
        name, namespace = change.packed.name, change.packed.namespace or None
        previous = old[0] if old else None
        return Event(change.type, new, name, namespace, previous, change.initial, change.resync)

    async def aclose(self) -> None:
        await self._subscription.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        # Leaving `async for` with `break` closes nothing. This can run in any thread, at any time.
        feed = self._subscription
        if not feed._closed and not feed._tasks.loop.is_closed():
            feed._tasks.loop.call_soon_threadsafe(feed.cancel)
