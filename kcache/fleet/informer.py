"""One resource, watched in every cluster of a fleet."""

from __future__ import annotations

import asyncio
import builtins
import dataclasses
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from kcache import ApiClient, Cached, Error, Event, Informer, Lister, UsageError
from kcache.controller.stopping import stop
from kcache.controller.watches import Scope, checked_scope, retry_forever
from kcache.fleet.answers import Answers, ClusterUnavailableError
from kcache.fleet.member import Member
from kcache.fleet.membership import Membership
from kcache.util.checks import check_function, check_seconds
from kcache.util.tasks import Signal, start

T = TypeVar("T")
R = TypeVar("R")

SYNC_TIMEOUT = 10.0
# Beyond this, changes wait in each cluster's own backlog, where they are packed and coalesced.
_READ_AHEAD = 32
_EVENT_FIELDS = [field.name for field in dataclasses.fields(Event)]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class FleetEvent(Event[T]):
    """A change, and the cluster in which it happened."""

    cluster: str


@dataclasses.dataclass(slots=True)
class _ClusterCache(Generic[T]):
    """One cluster's informer, and how far it can be trusted."""

    member: Member
    informer: Informer[T]
    outages: int
    """How many of the member's outages this has caught up with."""
    failed: bool = False


class FleetInformer(Generic[T]):
    """Reads and changes from all clusters. A read leaves out, and names, those not up to date."""

    def __init__(self, membership: Membership, resource: str | type, scope: Scope) -> None:
        self._scope = checked_scope(resource, scope)
        self._membership = membership
        self._resource = resource
        self._caches: dict[str, _ClusterCache[T]] = {}
        self._indexes: dict[str, Callable[[T], str | Iterable[str] | None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._spawn(membership.run_per_cluster(self._keep_synced))
        membership.on_close.add(self.close)

    def get(self, name: str, namespace: str | None = None) -> Answers[T | None]:
        """The object of that name in each cluster, or None where there is none."""
        return self._read(lambda lister: lister.get(name, namespace))

    def list(
        self,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
    ) -> Answers[builtins.list[T]]:
        """What each cluster's `Lister.list` gives."""
        # A bad selector is an error even while no cluster is there to be asked.
        Cached(self._resource, label_selector=label_selector, field_selector=field_selector)
        return self._read(lambda lister: lister.list(namespace, label_selector, field_selector))

    def by_index(self, name: str, value: str) -> Answers[builtins.list[T]]:
        """What each cluster's `Lister.by_index` gives."""
        return self._read(lambda lister: lister.by_index(name, value))

    def add_index(self, name: str, function: Callable[[T], str | Iterable[str] | None]) -> None:
        """As on one cluster's lister, for present and future clusters."""
        self._check_open()
        check_function(f"index {name!r}", function)
        if self._indexes.get(name, function) != function:
            raise UsageError(f"there already is another index named {name!r}")
        for cache in self._caches.values():
            cache.informer.add_index(name, function)
        self._indexes[name] = function

    def last_known(self, cluster: str) -> Lister[T] | None:
        """One cluster's cache, however old; None if it has not synced. Do not close it."""
        self._check_open()
        cache = self._caches.get(cluster)
        return cache.informer if cache and cache.informer.synced else None

    @property
    def missing(self) -> Mapping[str, Exception]:
        """The clusters that a read would leave out now, and why."""
        return self._read(lambda _: None).missing

    async def wait_synced(self, timeout: float = SYNC_TIMEOUT) -> Mapping[str, Exception]:
        """Wait until each cluster has synced or failed, but no longer than `timeout`.

        Returns `missing`. Those clusters are still tried, and show up when they can.
        """
        self._check_open()
        check_seconds("timeout", timeout, zero=True)

        def is_settled(member: Member) -> bool:
            cache = self._cache_of(member)
            if member.problem or cache is None:
                return bool(member.problem)
            return cache.failed or (cache.informer.synced and cache.outages == member.outages)

        await self._membership.changed.until(
            lambda: self._closed or all(map(is_settled, self._membership.members.values())), timeout
        )
        return self.missing

    async def events(
        self, *, old_on_update: bool = False, on_leave: Callable[[str], object] | None = None
    ) -> AsyncGenerator[FleetEvent[T], None]:
        """The current objects of each cluster, then its changes in order.

        A cluster that leaves deletes nothing, so it gives no events: `on_leave(name)` is called
        after its last one.
        """
        self._check_open()
        if on_leave is not None:
            check_function("on_leave", on_leave)
        waiting: deque[FleetEvent[T] | str] = deque()
        signal = Signal()

        async def forward(cluster: str, api: ApiClient) -> None:
            informer = api.informer(self._resource, **self._scope)
            try:
                await retry_forever(informer.wait_synced)
                async for event in informer.events(old_on_update=old_on_update):
                    fields = [getattr(event, name) for name in _EVENT_FIELDS]
                    waiting.append(FleetEvent(*fields, cluster=cluster))
                    signal.notify()
                    await signal.until(lambda: len(waiting) < _READ_AHEAD)
            finally:
                waiting.append(cluster)
                signal.notify()
                await informer.close()

        task = self._spawn(self._membership.run_per_cluster(forward))
        task.add_done_callback(lambda _: signal.notify())
        try:
            while True:
                await signal.until(lambda: waiting or task.done())
                if self._closed or self._membership.closed or not waiting:
                    return
                item = waiting.popleft()
                signal.notify()
                if not isinstance(item, str):
                    yield item
                elif on_leave is not None:
                    on_leave(item)
        finally:
            await stop(task)

    async def close(self) -> None:
        """Let go of every cluster's watch, and end the iterators from `events`."""
        self._closed = True
        self._membership.on_close.discard(self.close)
        self._membership.changed.notify()
        await stop(*self._tasks)

    async def __aenter__(self) -> Self:
        try:
            await self.wait_synced()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = start(work, "fleet informer")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _check_open(self) -> None:
        if self._closed or self._membership.closed:
            raise UsageError("this fleet informer is closed")

    def _cache_of(self, member: Member) -> _ClusterCache[T] | None:
        cache = self._caches.get(member.name)
        return cache if cache and cache.member is member else None

    def _read(self, read: Callable[[Lister[T]], R]) -> Answers[R]:
        self._check_open()
        found, missing = {}, {}
        for name, member in self._membership.members.items():
            if problem := self._problem(member):
                missing[name] = ClusterUnavailableError(f"cluster {name} {problem}")
            else:
                found[name] = read(self._caches[name].informer)
        return Answers(found, missing)

    def _problem(self, member: Member) -> str | None:
        if member.problem:
            return f"is unhealthy: {member.problem}"
        if (cache := self._cache_of(member)) is None:
            return "has not synced"
        informer = cache.informer
        if informer.synced and informer.fresh:
            return None if cache.outages == member.outages else "is catching up after an outage"
        state = "has a stale cache" if informer.synced else "has not synced"
        errors = [each.last_error for each in informer.statistics() if each.last_error]
        return f"{state}: {errors[0]}" if errors else state

    async def _keep_synced(self, cluster: str, api: ApiClient) -> None:
        if (member := self._membership.members.get(cluster)) is None:
            return  # It left before this could start.
        informer: Informer[T] = api.informer(self._resource, **self._scope)
        cache = self._caches[cluster] = _ClusterCache(member, informer, member.outages)
        changed = self._membership.changed
        try:
            for name, function in self._indexes.items():
                informer.add_index(name, function)
            try:
                await informer.wait_synced()
            except Error:
                cache.failed = True
                changed.notify()
                await retry_forever(informer.wait_synced)
            while True:
                cache.failed = False
                changed.notify()
                await changed.until(lambda: cache.outages < member.outages and not member.problem)
                await self._catch_up(cache)
        finally:
            del self._caches[cluster]
            await informer.close()

    async def _catch_up(self, cache: _ClusterCache[T]) -> None:
        """After an outage the watch may be backing off, or be a dead socket that looks quiet."""
        outages = cache.member.outages
        await retry_forever(cache.informer.relist)
        cache.outages = outages
