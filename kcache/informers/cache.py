"""One store, kept current by one reflector, and shared by all who want that resource and scope."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec

from kcache.errors import ApiError, Error, SyncTimeoutError, UsageError
from kcache.informers.backlog import Change
from kcache.informers.fences import Fences
from kcache.informers.intake import Filling, Intake, Transform, changes, difference
from kcache.informers.reflector import Reflector
from kcache.informers.router import Router, Subscriber
from kcache.informers.source import Page, Source
from kcache.informers.statistics import InformerStatistics
from kcache.informers.store import Indexer, Store
from kcache.informers.waiting import Attempts, Pacer
from kcache.objects.compression import Compressor
from kcache.objects.models import unpack
from kcache.objects.packing import Packed
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.objects.versions import ordinal
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, cancel

IndexFunction = Callable[[Any], str | Iterable[str] | None]


class Cache:
    def __init__(
        self,
        source: Source,
        compressor: Compressor,
        *,
        transform: Transform | None,
        max_staleness: float,
        is_gone: Callable[[Resource], Awaitable[bool]],
    ) -> None:
        self.source = source
        self.intake = Intake(source, compressor, transform, self.callback_failed)
        self.store = Store({})
        self.fences = Fences(source.scope, self.intake.packer.fields, self.store)
        self.signal = Signal()
        """Notified on every change of content, position or health."""
        self.attempts = Attempts(self.signal)
        self.version = ""
        self.synced = False
        self.closed = False
        self.holders = 0
        self.automatic_holders = 0
        self.list_seconds = 0.0
        self.list_started = 0
        """The tick at which the list behind the store began."""
        self._max_staleness = max_staleness
        self._is_gone = is_gone
        self._contact = self._fresh_since = self._list_began = -math.inf
        self._router = Router()
        self._latecomers: set[Subscriber] | None = None
        """While a list's changes are published: subscribers who were given its content."""
        self._index_functions: dict[str, tuple[IndexFunction, bool]] = {}
        self._indexers: dict[str, Indexer] = {}
        self._lists = self._events = self._callback_errors = 0
        self._log = get_logger(__name__, watching=str(source))
        self._reflector = Reflector(source, self, self.attempts)
        self._task: asyncio.Task[None] | None = None

    # For holders.

    def keep_running(self) -> None:
        """Start the reflector; again, if a program that cancels every task has ended it."""
        if (self._task is None or self._task.done()) and not self.closed:
            self._task = self.source.transport.tasks.spawn(
                self._reflector.run(), f"watch {self.source}"
            )

    def stop(self) -> None:
        self.closed = True
        self.signal.notify()
        if self._task is not None:
            self._task.cancel()

    async def wait_stopped(self) -> None:
        await cancel(self._task)

    @property
    def automatic(self) -> bool:
        return self.holders == self.automatic_holders

    @property
    def fresh(self) -> bool:
        return (
            time.monotonic() - self._contact < self._max_staleness
            and not (self.attempts.refused or self.closed)
            and self._reflector.host == self.source.transport.host
        )

    async def wait_synced(self, timeout: float) -> None:
        await self._wait(lambda: self.synced, timeout, "sync")

    async def relist(self, timeout: float, after: int) -> None:
        """Wait for a list that began after the tick `after`."""
        if self.list_started < after:
            self.request_relist()
        await self._wait(
            lambda: self.list_started > after and not self.publishing, timeout, "relist"
        )

    async def wait_published(self, timeout: float) -> None:
        await self._wait(lambda: not self.publishing, timeout, "sync")

    def request_relist(self) -> None:
        self._reflector.relist()

    def view(self, packed: Packed, raw: bool) -> Any:
        """The caller's own copy of an object."""
        model = self.intake.model
        if raw or model is None:
            return packed.document()
        return unpack(model, packed, as_sent=self.intake.is_whole)

    def check_fields(self, query: Query) -> Query:
        """What is left of a query to be checked locally, or SelectorError if that cannot be."""
        local = query.within(self.source.scope)
        local.fields.check_keys(self.intake.packer.fields, f"cached {self.source.resource}")
        return local

    def add_index(self, name: str, function: IndexFunction, raw: bool) -> None:
        if self._index_functions.setdefault(name, (function, raw)) != (function, raw):
            raise UsageError(f"{self.source} already has another index named {name!r}")

        def indexer(packed: Packed) -> tuple[str, ...]:
            try:
                return _index_values(function(self.view(packed, raw)))
            except Exception:
                self.callback_failed(f"index {name!r} failed, so it omits the object", packed.key)
                return ()

        self._indexers.setdefault(name, indexer)
        self.store.add_indexes(self._indexers)

    @property
    def index_names(self) -> list[str]:
        return list(self._indexers)

    def subscribe(self, subscriber: Subscriber, query: Query) -> None:
        local = self.check_fields(query)
        self._router.add(subscriber, local)
        if self._latecomers is not None:
            self._latecomers.add(subscriber)
        for packed in self.store.select(local):
            subscriber._push(Change("ADDED", packed, initial=True))
        if self.attempts.error is not None:
            subscriber._push_error(self.attempts.error)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._router.remove(subscriber)

    def current(self, subscriber: Subscriber) -> list[Packed]:
        """The objects that a subscriber has been sent, and not been told are gone."""
        query = self._router.queries.get(subscriber)
        return [] if query is None or self.publishing else self.store.select(query)

    @property
    def publishing(self) -> bool:
        return self._latecomers is not None

    @property
    def subscribers(self) -> list[Subscriber]:
        return list(self._router.queries)

    def callback_failed(self, what: str, key: str) -> None:
        """Call while handling the exception."""
        self._callback_errors += 1
        self._log.exception(what, object=key)

    def statistics(self) -> InformerStatistics:
        source, error = self.source, self.attempts.error
        return InformerStatistics(
            resource=str(source.resource),
            scope=source.scope.describe(namespaced=source.resource.namespaced),
            synced=self.synced,
            fresh=self.fresh,
            automatic=self.automatic,
            seconds_since_contact=time.monotonic() - self._contact if self.synced else None,
            last_error=None if error is None else str(error),
            objects=len(self.store.objects),
            handler_backlog=sum(subscriber.backlog for subscriber in self.subscribers),
            lists=self._lists,
            watches=self._reflector.watches,
            events=self._events,
            errors=self.attempts.count,
            callback_errors=self._callback_errors,
        )

    async def _wait(self, condition: Callable[[], bool], timeout: float, goal: str) -> None:
        self.keep_running()
        await self.attempts.wait_for(lambda: condition() or self.closed, timeout)
        if self.closed:
            raise UsageError(f"the informer for {self.source} was closed before it could {goal}")
        if not condition():
            cause = self.attempts.error or "the server has not finished answering"
            raise SyncTimeoutError(f"{self.source} did not {goal} in time: {cause}")

    # For the reflector.

    @property
    def freshness_left(self) -> float:
        age = time.monotonic() - self._contact if self.synced else 0
        return 0 if self.synced and self.attempts.refused else self._max_staleness - age

    @property
    def needs_sample_list(self) -> bool:
        return self.intake.is_whole and self.intake.list_kind is None

    def learn_shape(self, page: Page) -> None:
        self.intake.learn_shape(page)

    def start_list(self) -> Filling:
        self._list_began = time.monotonic()
        return Filling(self.intake, self.store, Store(self._indexers))

    async def finish_list(self, filling: Filling, version: str) -> None:
        self._lists += 1
        self.list_seconds = time.monotonic() - self._list_began
        self._note_contact()
        self._log.debug("listed", objects=len(filling.store.objects), version=version)
        await self._swap(filling, version)

    def apply(self, change: str, item: msgspec.Raw) -> str:
        packed = self.intake.pack(item, from_page=False)
        found: Iterable[Change]
        if change == "DELETED":
            old = self.store.pop(packed.key)
            found = () if old is None else (Change("DELETED", packed, old),)
        else:
            found = changes(self.store.put(packed), packed)
        self._events += 1
        self._advance(packed.version)
        self.fences.changed(packed.key)
        for each in found:
            self._publish(each)
        return packed.version

    def heard(self, version: str) -> None:
        self._advance(version)
        self.fences.expire(self._fresh_since)

    async def report(self, error: Error) -> None:
        # Automatic caching says once, in its own words, that it has given up.
        quiet = self.automatic and self.attempts.refused
        (self._log.debug if quiet else self._log.warning)("informer failed", error=str(error))
        for subscriber in self.subscribers:
            subscriber._push_error(error)
        missing = isinstance(error, ApiError) and error.status == 404
        # Handlers act on deletes, so a proxy's 404 or a retired version must not pass for them.
        if missing and self.store.objects and await self._is_gone(self.source.resource):
            await self._swap(self.start_list(), self.version)

    def _advance(self, version: str) -> None:
        self.version = version
        self.fences.position = max(self.fences.position, ordinal(version) or 0)
        self._note_contact()

    def _note_contact(self) -> None:
        now = time.monotonic()
        if now - self._contact >= self._max_staleness:
            self._fresh_since = now
        self._contact = now
        self.attempts.succeeded()
        self.signal.notify()

    async def _swap(self, filling: Filling, version: str) -> None:
        old, new, initial = self.store, filling.store, not self.synced
        new.add_indexes(self._indexers)
        self.store, self.version, self.synced = new, version, True
        self.list_started = filling.started
        changed = (each.packed.key for each in difference(old, new, initial=initial) if each)
        self.fences.listed(new, ordinal(version) or 0, filling.started, changed)
        self.signal.notify()
        if not self._router.queries:
            return
        unpublished, pacer = difference(old, new, initial=initial), Pacer()
        self._latecomers = set()
        try:
            for change in unpublished:
                if change is not None:
                    self._publish(change)
                if pacer.due:
                    await pacer.pause()
        finally:
            for change in filter(None, unpublished):  # Left over only if cancelled.
                self._publish(change)
            self._latecomers = None
            self.signal.notify()

    def _publish(self, change: Change) -> None:
        for subscriber, as_seen in self._router.route(change):
            if not self._latecomers or subscriber not in self._latecomers:
                subscriber._push(as_seen)


def _index_values(result: str | Iterable[str] | None) -> tuple[str, ...]:
    values = {result} if isinstance(result, str) else set(result or ()) - {None}
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"an index function must give strings, not {type(value).__name__}")
    return tuple(values)
