"""One list-and-watch with its cache, shared by all who want that resource and scope."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from kcache.consistency import Freshness, MaxStaleness, ObservationLog
from kcache.discovery.discovery import Discovery
from kcache.errors import ApiError, Error, SyncTimeoutError, UnknownResourceError, UsageError
from kcache.informers.backfill import Backfill
from kcache.informers.cache import Cache
from kcache.informers.catch_up import CatchUp
from kcache.informers.checkpoints import Checkpoints
from kcache.informers.converter import Converter
from kcache.informers.failures import Attempts, CallbackErrors
from kcache.informers.indexes import IndexFunction, IndexFunctions
from kcache.informers.list_fetcher import ListFetcher
from kcache.informers.listwatch import ListWatch, SpendingLimit
from kcache.informers.publisher import Publisher
from kcache.informers.reflector import Reflector
from kcache.informers.statistics import InformerStatistics
from kcache.informers.writer import CacheWriter
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, Tasks, time_limit


class Interest(NamedTuple):
    """What one holder wants of an informer."""

    name: str | type | None = None
    """As the program named the resource. None if the holder is automatic caching."""
    budget: SpendingLimit | None = None


class SharedInformer:
    """Wires a cache to its reflector, checkpoints and subscribers, and runs their tasks.

    It is reference-counted. A holder is an `InformerHandle` of the program's, or automatic caching.
    """

    def __init__(
        self,
        listwatch: ListWatch,
        converter: Converter,
        errors: CallbackErrors,
        log: ObservationLog,
        discovery: Discovery,
        tasks: Tasks,
        *,
        max_staleness: MaxStaleness,
        cannot_stream: set[str],
    ) -> None:
        backend, changed = listwatch.transport.backend, Signal()
        freshness = Freshness(max_staleness, lambda: backend.user)
        self.listwatch = listwatch
        self.cache = cache = Cache(listwatch.scope, converter, freshness, log, changed)
        self.publisher = Publisher()
        self.indexes = IndexFunctions(converter.view, errors)
        self.callback_errors = errors
        self.attempts = Attempts(changed, listwatch.transport)
        self.holders: dict[object, Interest] = {}
        self.closed = False
        self._writer = writer = CacheWriter(cache, log, self.publisher, self.indexes)
        self._checkpoints = Checkpoints(listwatch, cache, log, self._request_relist)
        self.catch_up = CatchUp(
            listwatch, cache, log, tasks, self._request_relist, lambda: writer.list_seconds
        )
        self.backfill = Backfill(listwatch, cache, tasks)
        self._reflector = Reflector(
            listwatch,
            ListFetcher(listwatch, writer, cannot_stream),
            cache,
            writer,
            self._checkpoints,
            self.attempts,
            self._failed,
        )
        self._started = clock.now()
        self._log = log
        self._discovery = discovery
        self._tasks = tasks
        self._reflecting: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        log.attach(cache)

    def __str__(self) -> str:
        return str(self.listwatch)

    @property
    def is_automatic(self) -> bool:
        return all(interest.name is None for interest in list(self.holders.values()))

    @property
    def fresh(self) -> bool:
        return self.cache.freshness.seconds_left(clock.now()) > 0

    @property
    def served_watches(self) -> int:
        return self.cache.change_log.followers

    def add_holder(self, holder: object, interest: Interest) -> None:
        self.holders[holder] = interest
        self._choose_budget()
        self.keep_running()

    def remove_holder(self, holder: object) -> None:
        """When the last one goes, the informer stops."""
        del self.holders[holder]
        self._choose_budget()
        self.indexes.remove(holder)
        self.cache.store.set_user_indexes(self.indexes.indexers)
        if not self.holders:
            self.closed = True
            self._revoke()
            self._log.detach(self.cache)
            for task in filter(None, self.tasks):
                task.cancel()

    @property
    def tasks(self) -> tuple[asyncio.Task[None] | None, ...]:
        return self._reflecting, self._checking, self.catch_up.task, self.backfill.task

    def keep_running(self) -> None:
        """Start the tasks; again, if a program that cancels every task has ended them."""
        if (self._reflecting is None or self._reflecting.done()) and not self.closed:
            self._reflecting = self._tasks.spawn(self._reflector.run(), f"watch {self}")
        if (self._checking is None or self._checking.done()) and not self.closed:
            self._checking = self._tasks.spawn(self._checkpoints.run(), f"checkpoints of {self}")

    async def prepare_read(self, began: float) -> None:
        """Before a drop-in read that began at this time: apply what has reached the socket."""
        self.cache.freshness.read_at = began
        self._reflector.shorten_watch()
        await self._reflector.drain(began)

    def relist_if_needed(self) -> None:
        """Follow the program to another server or user now, and not when the watch next ends."""
        if self.cache.synced and self.attempts.error is None and self._writer.must_list:
            self._reflector.stop_watch()  # A list that is under way may be the right one already.

    def add_index(self, holder: object, name: str, function: IndexFunction, raw: bool) -> None:
        self.indexes.add(holder, name, function, raw)
        self.cache.store.set_user_indexes(self.indexes.indexers)

    async def wait_synced(self, timeout: float) -> None:
        await self._wait(lambda: self.cache.synced, timeout, "sync")

    async def wait_watching(self, timeout: float) -> None:
        await self._wait(lambda: self._reflector.is_watching, timeout, "watch")

    async def wait_published(self, timeout: float) -> None:
        await self._wait(lambda: not self.publisher.is_publishing, timeout, "sync")

    async def relist(self, timeout: float) -> None:
        """Wait for a list that begins after now, and until subscribers have been sent it."""
        number, writer = self._reflector.relist(), self._writer
        await self._wait(
            lambda: writer.list_number >= number and not self.publisher.is_publishing,
            timeout,
            "relist",
        )

    async def wait_caught_up(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with time_limit(timeout):
                await self.wait_synced(math.inf)
                await self.catch_up.reach_server()
                await self.wait_published(math.inf)
                return
        cause = self.attempts.error or "its watch is behind"
        raise SyncTimeoutError(f"{self} did not catch up in time: {cause}")

    def statistics(self) -> InformerStatistics:
        cache, resource, now = self.cache, self.listwatch.resource, clock.now()
        error = self.attempts.error or (None if self.fresh else self._checkpoints.error)
        return InformerStatistics(
            resource=str(resource),
            scope=cache.scope.describe(namespaced=resource.namespaced),
            synced=cache.synced,
            fresh=self.fresh,
            watching=self._reflector.is_watching,
            automatic=self.is_automatic,
            seconds_since_contact=now - self._reflector.last_contact if cache.synced else None,
            staleness=now - cache.freshness.current_as_of if cache.synced else None,
            last_error=None if error is None else str(error),
            age=now - self._started,
            balance=None if (budget := self.listwatch.budget) is None else budget.balance,
            objects=len(cache.store.objects),
            bytes=cache.size,
            served_watches=self.served_watches,
            handler_backlog=self.publisher.backlog,
            lists=self._writer.lists,
            watches=self._reflector.watches,
            events=self._writer.events,
            errors=self.attempts.failures,
            callback_errors=self.callback_errors.count,
        )

    def _choose_budget(self) -> None:
        """A budget applies only while the program itself does not hold the informer."""
        budgets = [interest.budget for interest in self.holders.values()]
        assert self.listwatch.payer is not None
        self.listwatch.payer.budget = budget = budgets[0] if len(budgets) == 1 else None
        if budget is not None and self.cache.synced:
            budget.listed()

    def _request_relist(self) -> None:
        self._reflector.relist()

    def _revoke(self) -> None:
        self.cache.freshness.is_revoked = True
        self.cache.change_log.detach_all()
        self.cache.changed.notify()

    async def _wait(self, condition: Callable[[], bool], timeout: float, goal: str) -> None:
        self.keep_running()
        await self.attempts.wait_for(lambda: condition() or self.closed, timeout)
        if self.closed:
            raise UsageError(f"the informer for {self} was closed before it could {goal}")
        if not condition():
            cause = self.attempts.error or "the server has not finished answering"
            raise SyncTimeoutError(f"{self} did not {goal} in time: {cause}")

    async def _failed(self, error: Error) -> None:
        if self.attempts.refused:
            self._revoke()
        log = get_logger("kcache.informers", watching=str(self))
        # Automatic caching logs its own warning when it gives up, once for each resource.
        is_quiet = self.is_automatic and self.attempts.refused
        (log.debug if is_quiet else log.warning)("informer failed", error=str(error))
        self.publisher.publish_error(error)
        if isinstance(error, ApiError) and error.status == 404:
            with contextlib.suppress(Exception):  # The next 404 brings another try.
                await self._rediscover()

    async def _rediscover(self) -> None:
        """A 404 may mean that the resource is gone, or only this version of it, or neither."""
        self._discovery.invalidate()
        try:
            await self._discovery.resolve(str(self.listwatch.resource))
        except UnknownResourceError:
            await self._writer.empty()  # Only now, since handlers act on deletes.
            return
        names = {interest.name for interest in self.holders.values() if interest.name}
        meant = {await self._discovery.resolve(name) for name in names}
        if len(meant) == 1 and (resource := meant.pop()) != self.listwatch.resource:
            self.listwatch.resource = resource
            self.cache.converter.set_resource(resource)
