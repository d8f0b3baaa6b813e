"""Starts a watch for what the program keeps reading, and stops it when the program stops."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from cachetools import TTLCache

from kcache.client.options import Auto
from kcache.client.reads import Read, Reason
from kcache.errors import ApiError, Error
from kcache.informers.cache import Cache
from kcache.informers.registry import Registry
from kcache.informers.source import Source, decode_page, explain, is_refusal
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.transport.messages import Reply
from kcache.util.log import get_logger

# Secrets should not sit in memory unasked, a Lease is read to learn who holds it now, and
# Events change far more often than anyone reads them.
_NEVER = frozenset(
    [
        ("", "secrets"),
        ("coordination.k8s.io", "leases"),
        ("", "events"),
        ("events.k8s.io", "events"),
    ]
)
# With more repeated reads than this in a namespace, or namespaces with some, one watch is better.
_WIDEN_ABOVE = 4
# A wide watch may hold this many objects, plus this many for each that the program reads.
_FREE_OBJECTS = 500
_OBJECTS_PER_WANTED = 50
_MOST_WATCHES_PER_RESOURCE = 16
_MOST_READS_TRACKED = 20_000
_REFUSAL_LIFE = 600.0
_SIZE_LIFE = 60.0
_PAUSE_AFTER_FAILURE = 10.0
_GLANCE_TIMEOUT = 30.0

_log = get_logger(__name__)


@dataclass(slots=True)
class _Demand:
    reads: int = 0
    objects: int = 0


@dataclass(slots=True)
class _Watch:
    cache: Cache
    used: float = field(default_factory=time.monotonic)
    replaced: bool = False


class Automatic:
    def __init__(self, registry: Registry, settings: Auto) -> None:
        self._registry = registry
        self._settings = settings
        self._resources: dict[tuple[str, ...], _Planner] = {}

    @staticmethod
    def allows(target: Target) -> bool:
        return (target.group, target.plural) not in _NEVER

    def why_not_cached(self, read: Read) -> Reason:
        if not self.allows(read.target):
            return "excluded"
        planner = self._resources.get(read.target[:3])
        return (planner and read.query and planner.declined(read.query)) or "not_cached"

    def note_use(self, target: Target, cache: Cache) -> None:
        planner = self._resources.get(target[:3])
        if planner is not None and (watch := planner.watches.get(cache.source.scope)):
            watch.used = time.monotonic()

    def note_live_read(self, read: Read, reply: Reply) -> None:
        """Count a read that no cache covered."""
        if reply.status != 200 or reply.body is None or read.query is None:
            return
        objects = 1
        if read.target.name is None:
            try:
                page = decode_page(reply.body)
            except msgspec.DecodeError:
                return
            if page.metadata.token:
                return  # A cache could not answer it either.
            objects = len(page.items or ())
        identity = read.target[:3]
        if identity not in self._resources:
            self._resources[identity] = _Planner(self._registry, self._settings, read.target)
        self._resources[identity].count(read.query, objects)


class _Planner:
    """Chooses the watches for one resource."""

    def __init__(self, registry: Registry, settings: Auto, target: Target) -> None:
        self._registry = registry
        self._settings = settings
        self._target = target
        self.watches: dict[Query, _Watch] = {}
        self._demand: TTLCache[Query, _Demand] = TTLCache(
            _MOST_READS_TRACKED, settings.idle_timeout
        )
        self._refused: TTLCache[str | None, Reason] = TTLCache(1024, _REFUSAL_LIFE)
        self._too_large: TTLCache[Query, Reason] = TTLCache(
            _MOST_READS_TRACKED, _PAUSE_AFTER_FAILURE
        )
        self._sizes: TTLCache[str | None, float] = TTLCache(1024, _SIZE_LIFE)
        self._planning: asyncio.Task[None] | None = None
        self._has_complained = False

    def declined(self, query: Query) -> Reason | None:
        return self._refused.get(query.namespace) or self._too_large.get(query)

    def count(self, query: Query, objects: int) -> None:
        demand = self._demand[query] = self._demand.get(query) or _Demand()
        demand.reads += 1
        demand.objects = objects
        idle = self._planning is None or self._planning.done()
        if idle and demand.reads >= self._settings.after_reads and not self.declined(query):
            name = f"plan a watch of {self._target.plural}"
            self._planning = self._registry.transport.tasks.spawn(self._plan(query), name)

    async def _plan(self, query: Query) -> None:
        try:
            resource = await self._registry.discovery._find(*self._target[:3])
            Registry.check_watchable(Source(self._registry.transport, resource, query))
            scope = await self._choose(resource, query)
        except Exception as cause:
            error = explain(cause, self._target.plural)
            if _is_lasting(error):
                self._refuse(query.namespace, error)
            else:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)  # No other plan starts meanwhile.
            return
        if scope is None:
            self._too_large[query] = "too_large"
        elif scope not in self.watches:
            watch = _Watch(self._registry.acquire(resource, scope, automatic=True))
            self.watches[scope] = watch
            self._registry.transport.tasks.spawn(self._hold(watch), f"keep {watch.cache.source}")

    async def _choose(self, resource: Resource, query: Query) -> Query | None:
        for scope, wanted in self._wider_scopes(query):
            limit = min(_FREE_OBJECTS + wanted * _OBJECTS_PER_WANTED, self._settings.max_objects)
            if scope.namespace not in self._refused and await self._size(resource, scope) <= limit:
                return scope
        size = self._demand.get(query, _Demand()).objects
        room = len(self.watches) < _MOST_WATCHES_PER_RESOURCE and size <= self._settings.max_objects
        return query if room else None

    def _wider_scopes(self, query: Query) -> Iterator[tuple[Query, int]]:
        """Unfiltered scopes that would serve many repeated reads, with the objects those want."""
        repeated = {each: d.objects for each, d in list(self._demand.items()) if d.reads > 1}
        for scope, watch in self.watches.items():
            repeated.setdefault(scope, len(watch.cache.store.objects))
        beside = [size for each, size in repeated.items() if each.namespace == query.namespace]
        crowded = len(beside) > _WIDEN_ABOVE
        namespaces = {each.namespace for each in repeated}
        if len(namespaces) > _WIDEN_ABOVE or (crowded and query.namespace is None):
            yield Query(), sum(repeated.values())
        if crowded and query.namespace is not None:
            yield Query(query.namespace), sum(beside)

    async def _size(self, resource: Resource, scope: Query) -> float:
        size = self._sizes.get(scope.namespace)
        if size is None:
            source = Source(self._registry.transport, resource, scope)
            try:
                page = await source.glance(timeout=_GLANCE_TIMEOUT)
            except ApiError as error:
                if not _is_lasting(error):
                    raise
                size = math.inf
            else:
                rest = page.metadata.remaining or (math.inf if page.metadata.token else 0)
                size = len(page.items or ()) + rest
            self._sizes[scope.namespace] = size
        return size

    async def _hold(self, watch: _Watch) -> None:
        cache, scope = watch.cache, watch.cache.source.scope

        def is_over() -> bool:
            return watch.replaced or _is_lasting(cache.attempts.error)

        def time_left() -> float:
            return watch.used + self._settings.idle_timeout - time.monotonic()

        try:
            if await cache.signal.until(lambda: cache.synced or is_over(), time_left()):
                self._retire_narrower(watch)
            while not is_over() and time_left() > 0:
                await cache.signal.until(is_over, time_left())
            if cache.attempts.error is not None and _is_lasting(cache.attempts.error):
                self._refuse(scope.namespace, cache.attempts.error)
        finally:
            del self.watches[scope]
            await self._registry.release(cache, automatic=True)

    def _retire_narrower(self, wide: _Watch) -> None:
        scope = wide.cache.source.scope
        for other_scope, other in self.watches.items():
            if wide.cache.synced and other is not wide and scope.covers(other_scope):
                other.replaced = True
                other.cache.signal.notify()

    def _refuse(self, namespace: str | None, error: Error) -> None:
        self._refused[namespace] = "refused"
        log = _log.debug if self._has_complained else _log.warning
        log("not caching, so these reads stay live", error=str(error))
        self._has_complained = True


def _is_lasting(error: Error | None) -> bool:
    """Whether to give up on a watch. Trouble with credentials passes, and hits live reads too."""
    return isinstance(error, ApiError) and error.status != 401 and is_refusal(error)
