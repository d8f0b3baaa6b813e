"""Queues an informer's changes for one set of handlers or one iterator, and delivers them."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kcache.errors import Error, SelectorError, SyncTimeoutError
from kcache.informers.backlog import Backlog
from kcache.informers.changes import Change, ChangeType
from kcache.informers.handle import InformerHandle
from kcache.informers.shared import SharedInformer
from kcache.objects.queries import Query
from kcache.util.checks import check_seconds
from kcache.util.log import get_logger
from kcache.util.tasks import Pacer, Signal, cancel

ErrorHandler = Callable[[Error], object]
Handlers = Mapping[ChangeType, Callable[..., object] | None]

_log = get_logger("kcache.informers")


class Delivery(NamedTuple):
    """What a subscriber wants to be given, and how."""

    query: Query
    handlers: Handlers | None
    """With None, changes wait for `Subscriber.next_change`."""
    on_error: ErrorHandler | None
    raw: bool
    old_on_update: bool
    resync: float | None
    informer: object
    """Kept alive for handlers, which go on although the program holds nothing."""


class Subscriber:
    """Goes at its own pace, so that a slow or failing one holds up no other."""

    def __init__(self, handle: InformerHandle, delivery: Delivery) -> None:
        handle.keep_running()
        if delivery.resync is not None:
            check_seconds("resync", delivery.resync)
        for informer in handle.informers:
            informer.cache.check_fields(delivery.query)
        self.tasks = tasks = handle.tasks
        self.closed = False
        self.on_cancel: Callable[[], object] | None = None
        self._handle = handle
        self._delivery = delivery
        self._informers: list[SharedInformer] = []
        self._backlog = Backlog()
        self._error: Error | None = None
        """The latest one that `on_error` has not been given."""
        self._fatal: Error | None = None
        self._busy = False
        self._signal = Signal()
        self._pacer = Pacer()
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.Task[None] | None = None
        if delivery.resync is not None:
            self._timer = tasks.spawn(self._resync(delivery.resync), f"resync {handle.name}")
        handle.dependents[self] = None
        if handle.informers:
            self.attach(handle.informers)
        elif handle.attempts.error is not None:
            self.push_error(handle.attempts.error)

    @property
    def backlog(self) -> int:
        return len(self._backlog) + self._busy

    def attach(self, informers: list[SharedInformer]) -> None:
        if self.closed:
            return
        self._informers = informers
        try:
            for informer in informers:
                query = informer.cache.check_fields(self._delivery.query)
                informer.publisher.subscribe(self, query, informer.cache.select(query))
                if informer.attempts.error is not None:
                    self.push_error(informer.attempts.error)
        except SelectorError as error:
            _log.error("subscription cannot start", error=str(error))
            self._fatal = error
            self.push_error(error)

    def push(self, change: Change) -> None:
        self._backlog.push(change)
        if self._delivery.handlers is None:
            self._signal.notify()
        elif self._task is None:
            self._start()

    def push_error(self, error: Error) -> None:
        self._signal.notify()
        if self._delivery.on_error is not None and not self.closed:
            self._error = error.copy()
            if self._task is None:
                self._start()

    async def next_change(self) -> Change | None:
        """For an iterator. None once this is closed."""
        self._signal.notify()  # For `wait_idle`.
        if self._pacer.due:
            await self._pacer.pause()
        while not self._backlog:
            if self.closed:
                return None
            if self._fatal is not None:
                raise self._fatal.copy()
            try:
                await self._handle.wait_synced()
            except Error:
                if not self.closed:
                    raise
            await self._signal.until(lambda: self._backlog or self.closed or self._fatal)
        return self._backlog.pop()

    def arguments(self, change: Change) -> tuple[Any, ...]:
        """The object of a change, after its previous state if that was asked for."""
        view, raw = self._informers[0].cache.converter.view, self._delivery.raw
        if self._delivery.old_on_update and change.type == "MODIFIED" and change.old is not None:
            return view(change.old, raw), view(change.packed, raw)
        return (view(change.packed, raw),)

    async def wait_idle(self, timeout: float | None) -> None:
        left = self._handle.countdown(timeout)
        await self._handle.wait_synced(left())
        for informer in self._informers:
            await informer.wait_published(left())
        await self._signal.until(lambda: not self.backlog, left())
        if self._fatal is not None:
            raise self._fatal.copy()
        if self.backlog:
            raise SyncTimeoutError(
                f"handlers of {self._handle} did not finish in time: {self.backlog} changes to go"
            )

    async def wait_handled(self, timeout: float) -> None:
        # An iterator's consumer, or a handler, may be the very task that waits.
        is_own_task = self._task is not None and self._task is asyncio.current_task()
        if self._delivery.handlers and not self.closed and not is_own_task:
            await self.wait_idle(timeout)

    def cancel(self) -> None:
        if not self.closed and self.on_cancel is not None:
            self.on_cancel()
        self.closed = True
        if self._timer is not None:
            self._timer.cancel()
        for informer in self._informers:
            informer.publisher.unsubscribe(self)
        self._backlog.clear()
        self._error = None
        if self._task is None:
            self._handle.dependents.pop(self, None)
        self._signal.notify()

    async def close(self) -> None:
        self.cancel()
        await cancel(self._task, self._timer)

    def _start(self) -> None:
        # Only while there is work, so that thousands of idle subscribers cost no tasks.
        if not self.tasks.closed:
            self._task = self.tasks.spawn(self._deliver(), f"handlers of {self._handle.name}")
            self._task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._task, self._busy = None, False
        if self.closed:
            self._handle.dependents.pop(self, None)
        elif not task.cancelled() and (self._error or (self._delivery.handlers and self._backlog)):
            self._start()
        self._signal.notify()

    async def _deliver(self) -> None:
        handlers, on_error = self._delivery.handlers, self._delivery.on_error
        pacer = Pacer()
        while True:
            if self._error is not None and on_error is not None:
                error, self._error = self._error, None
                await self._call(on_error, error)
            elif handlers and self._backlog:
                change = self._backlog.pop()
                if handler := handlers[change.type]:
                    await self._call(handler, change)
            else:
                return
            if pacer.due:
                await pacer.pause()

    async def _call(self, handler: Callable[..., object], about: Change | Error) -> None:
        self._busy = True
        try:
            arguments = self.arguments(about) if isinstance(about, Change) else (about,)
            result = handler(*arguments)
            if result is not None and inspect.isawaitable(result):
                await result
        except (Exception, asyncio.CancelledError):
            # A handler can raise CancelledError by awaiting something else that was cancelled.
            if self._task is not None and self._task.cancelling():
                raise
            if self._informers:
                key = about.packed.key if isinstance(about, Change) else ""
                self._informers[0].callback_errors.note("handler failed", key)
            else:
                _log.exception("handler failed", watching=str(self._handle))
        finally:
            self._busy = False

    async def _resync(self, period: float) -> None:
        while True:
            await asyncio.sleep(period)
            for informer in self._informers:
                # Until a list is published, the store has objects that this has not been sent.
                if self._fatal is None and not informer.publisher.is_publishing:
                    for packed in informer.cache.select(self._delivery.query):
                        if packed.key not in self._backlog:
                            self.push(Change("MODIFIED", packed, packed, resync=True))
