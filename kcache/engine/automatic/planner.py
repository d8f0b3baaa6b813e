"""Chooses, checks and starts the automatic caches of one resource."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import TTLCache

from kcache.discovery.discovery import Discovery
from kcache.engine.automatic.checks import check_stored_in_etcd, count_objects
from kcache.engine.automatic.demand import Candidate, Demand
from kcache.engine.options import Auto
from kcache.engine.reads import Reason
from kcache.errors import ApiError, Error, ResponseTooLargeError
from kcache.informers.failures import UnwatchableError, explain, is_refusal
from kcache.informers.listwatch import ListWatch
from kcache.informers.pool import InformerPool
from kcache.informers.shared import Interest, SharedInformer
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import Tasks, cancel, wait

# How long, from its start, reads wait for a wide cache's first list before they go to the server.
BURST_WAIT = 2.0
_BURST_WAIT_STEPS = 40
MOST_NARROW_CACHES = 16
# How long the server's answers are believed, before it is asked again.
_REFUSAL_TTL = 600.0
_SIZE_TTL = 60.0
_PAUSE_AFTER_FAILURE = 10.0
_MOST_REMEMBERED = 20_000

_log = get_logger("kcache.engine.automatic")


@dataclass(slots=True, eq=False)
class AutomaticCache:
    """One scope, from the decision to cache it until it is given up."""

    candidate: Candidate
    last_used: float
    starting: asyncio.Task[None] | None = None
    burst_wait: asyncio.Task[None] | None = None
    """For a wide cache: ends when reads should no longer wait for it."""
    informer: SharedInformer | None = None
    """None while the scope is being checked."""

    @property
    def error(self) -> Error | None:
        return None if self.informer is None else self.informer.attempts.error

    @property
    def fresh(self) -> bool:
        return self.informer is not None and self.informer.fresh

    @property
    def serves_watches(self) -> bool:
        return self.informer is not None and self.informer.served_watches > 0

    @property
    def size(self) -> int:
        """0 if the program holds the same informer, since stopping it would free nothing."""
        informer = self.informer
        return informer.cache.size if informer is not None and informer.is_automatic else 0


class Planner:
    """Starts the caches that one resource's demand calls for, and remembers which ones failed.

    Each scope is checked and started by a task of its own, so a slow one holds up no other.
    """

    def __init__(
        self,
        target: Target,
        settings: Auto,
        pool: InformerPool,
        transport: Transport,
        discovery: Discovery,
        tasks: Tasks,
        has_room: Callable[[], bool],
    ) -> None:
        self.demand = Demand(settings)
        self.caches: dict[Query, AutomaticCache] = {}
        self.reads_in_flight = 0
        self._target = target
        self._settings = settings
        self._pool = pool
        self._transport = transport
        self._discovery = discovery
        self._tasks = tasks
        self._has_room = has_room
        self._is_cacheable: bool | None = None
        """None until checked. False for good for an aggregated API, or one with unusable lists."""
        self._refused: TTLCache[str | None, bool] = TTLCache(_MOST_REMEMBERED, _REFUSAL_TTL)
        """The namespaces in which the user may not list and watch."""
        self._declined: TTLCache[Query, Reason] = TTLCache(_MOST_REMEMBERED, _REFUSAL_TTL)
        """The scopes that were too large or forbidden, where a narrower one may still work."""
        self._paused: TTLCache[Query, Reason] = TTLCache(_MOST_REMEMBERED, _PAUSE_AFTER_FAILURE)
        """The scopes that had no room or a transient failure, and are tried again soon."""
        self._sizes: TTLCache[Query, float] = TTLCache(_MOST_REMEMBERED, _SIZE_TTL)
        self._has_warned = False

    def why_not_cached(self, query: Query) -> Reason:
        if self._is_refused(query):
            return "refused"
        return self._declined.get(query) or self._paused.get(query) or "not_cached"

    def consider(self, query: Query) -> None:
        """Start the widest cache that the demand calls for and the bounds allow, if any."""
        if self._is_refused(query):
            return
        narrow = [scope for scope, each in self.caches.items() if not each.candidate.is_wide]
        for candidate in self.demand.candidates(query, narrow):
            scope = candidate.scope
            if scope in self.caches:
                return
            if self._is_refused(scope) or scope in self._declined or scope in self._paused:
                continue
            if self._fits(candidate, len(narrow)) and self._has_room():
                cache = self.caches[scope] = AutomaticCache(candidate, clock.now())
                name = f"start caching {self._target.plural}"
                cache.starting = self._tasks.spawn(self._start(cache), name)
                if candidate.is_wide:
                    cache.burst_wait = self._tasks.spawn(self._await_briefly(cache.starting), name)
                return
            if not candidate.is_wide:
                self._paused[query] = "too_large"

    async def wait_for_list(self, query: Query, timeout: float) -> None:
        """If a wide cache for this query has just been started, wait briefly for it."""
        left = clock.countdown(timeout)
        for scope in (Query(), Query(query.namespace)):
            cache = self.caches.get(scope)
            if cache is not None and cache.burst_wait is not None and not cache.burst_wait.done():
                await wait(cache.burst_wait, left())
                self.consider(query)  # If that scope was declined, a narrower one may do.

    async def stop(self, cache: AutomaticCache, cause: Error | None = None) -> None:
        scope = cache.candidate.scope
        if self.caches.get(scope) is not cache:
            return
        del self.caches[scope]
        if cause is not None:
            self._remember(cache, cause)
        if cache.informer is not None:
            await self._pool.release(cache, cache.informer)
        await cancel(cache.starting)

    def _is_refused(self, query: Query) -> bool:
        return self._is_cacheable is False or query.namespace in self._refused

    def _fits(self, candidate: Candidate, narrow_caches: int) -> bool:
        if candidate.is_wide:
            return self._sizes.get(candidate.scope, 0) <= candidate.max_objects
        is_small = candidate.max_objects <= self._settings.max_objects
        return is_small and narrow_caches < MOST_NARROW_CACHES

    async def _await_briefly(self, starting: asyncio.Task[None]) -> None:
        """Wait up to BURST_WAIT for a cache to start, not counting time that the loop is blocked.

        A burst that makes a client for each call blocks the loop for seconds. One long timeout
        would expire meanwhile, before the cache could start, but of many short ones only one does.
        """
        for _ in range(_BURST_WAIT_STEPS):
            await wait(starting, BURST_WAIT / _BURST_WAIT_STEPS)

    async def _start(self, cache: AutomaticCache) -> None:
        candidate = cache.candidate
        try:
            resource = await self._discovery.find(*self._target[:3])
            listwatch = ListWatch(self._transport, resource, candidate.scope)
            listwatch.check_watchable()
            if not self._is_cacheable:
                await check_stored_in_etcd(listwatch)
                self._is_cacheable = True
            if candidate.is_wide and candidate.scope not in self._sizes:
                self._sizes[candidate.scope] = await count_objects(listwatch)
            if candidate.is_wide and not self._fits(candidate, 0):
                await self.stop(cache)
                return
            interest = Interest(max_list_bytes=candidate.max_list_bytes)
            cache.informer = self._pool.acquire(cache, interest, resource, candidate.scope)
            await cache.informer.wait_synced(math.inf)
        except Exception as cause:
            await self.stop(cache, explain(cause, self._target.plural, self._transport.backend))

    def _remember(self, cache: AutomaticCache, cause: Error) -> None:
        scope = cache.candidate.scope
        if not is_permanent(cause):
            self._paused[scope] = "not_cached"
            return
        if isinstance(cause, ResponseTooLargeError):
            self._declined[scope] = "too_large"
            return
        if cache.candidate.is_wide and cache.informer is None and isinstance(cause, ApiError):
            self._declined[scope] = "refused"  # A role may still allow single names.
            return
        if isinstance(cause, UnwatchableError):
            self._is_cacheable = False
        self._refused[scope.namespace] = True
        log = _log.debug if self._has_warned else _log.warning
        log("not caching, so these reads stay live", error=str(cause))
        self._has_warned = True


def is_permanent(error: Error | None) -> bool:
    """Whether to give up on a cache. A 401 is transient, and would fail live reads as well."""
    if isinstance(error, ApiError):
        return error.status != 401 and is_refusal(error)
    return isinstance(error, UnwatchableError | ResponseTooLargeError)
