"""Starts and stops the automatic caches of one resource."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from cachetools import TTLCache

from kcache.discovery.discovery import Discovery
from kcache.engine.automatic.budget import CacheBudget
from kcache.engine.automatic.demand import Demand
from kcache.engine.options import Options
from kcache.engine.reads import Reason
from kcache.errors import ApiError, Error, ResponseTooLargeError
from kcache.informers.failures import TooCostlyError, UnwatchableError, explain, is_refusal
from kcache.informers.listwatch import QUEUE_TIMEOUT, ListWatch
from kcache.informers.pool import InformerPool
from kcache.informers.shared import Interest, SharedInformer
from kcache.objects.documents import dig
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.objects.resources import is_built_in
from kcache.transport.timeouts import Timeouts
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import Tasks, cancel, wait

# How long, from its start, reads may wait for a cache's first list before they go to the server.
BURST_WAIT = 2.0
_BURST_WAIT_STEPS = 40
# How long the server's answers are believed, before it is asked again.
_REFUSAL_TTL = 600.0
_PAUSE_AFTER_FAILURE = 10.0
_MOST_REMEMBERED = 20_000

_log = get_logger("kcache.engine.automatic")


@dataclass(slots=True, eq=False)
class AutomaticCache:
    """One scope, from the decision to cache it until it is given up."""

    budget: CacheBudget
    last_used: float
    starting: asyncio.Task[None] | None = None
    burst_wait: asyncio.Task[None] | None = None
    """Ends when reads should no longer wait for it."""
    is_wide: bool = False
    """Whether it is for more than the query that started it."""
    informer: SharedInformer | None = None
    """None while the resource is being checked."""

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
        demand: Demand,
        options: Options,
        pool: InformerPool,
        transport: Transport,
        discovery: Discovery,
        tasks: Tasks,
        has_room: Callable[[], bool],
    ) -> None:
        self.demand = demand
        self.caches: dict[Query, AutomaticCache] = {}
        self.reads_in_flight = 0
        self._target = target
        self._options = options
        self._pool = pool
        self._transport = transport
        self._discovery = discovery
        self._tasks = tasks
        self._has_room = has_room
        self._is_checked = False
        self._never: Reason | None = None
        """Why no scope of the resource is ever to be cached."""
        self._refused: TTLCache[str | None, bool] = TTLCache(_MOST_REMEMBERED, _REFUSAL_TTL)
        """The namespaces in which the user may not list and watch."""
        self._declined: TTLCache[Query, Reason] = TTLCache(_MOST_REMEMBERED, _REFUSAL_TTL)
        """The scopes that were too large or forbidden, where a narrower one may still work."""
        self._paused: TTLCache[Query, Reason] = TTLCache(_MOST_REMEMBERED, _PAUSE_AFTER_FAILURE)
        """The scopes that had no room or a transient failure, and are tried again soon."""
        self._has_warned = False

    def obstacle(self, scope: Query) -> Reason | None:
        """Why a scope gets no cache now, however much it has earned."""
        refused: Reason | None = "refused" if scope.namespace in self._refused else None
        return self._never or refused or self._declined.get(scope) or self._paused.get(scope)

    def consider(self, query: Query, *, is_watch: bool = False) -> None:
        """Start a cache around a query, if one has been earned and the limits allow."""
        if self._never or query.namespace in self._refused:
            return

        def is_possible(scope: Query) -> bool:
            is_covered = any(wider in self.caches for wider in (Query(scope.namespace), Query()))
            return not (scope in self.caches or is_covered or self.obstacle(scope))

        if (scope := self.demand.best_scope(query, is_possible, is_watch=is_watch)) is None:
            return
        # Half of the watches stay free for wider scopes, and for other resources.
        is_crowding = scope.is_filtered and 2 * len(self.caches) >= self.demand.settings.max_watches
        if is_crowding or not self._has_room():
            self._paused[scope] = "too_large"
            return
        cache = self.caches[scope] = AutomaticCache(CacheBudget(self.demand, scope), clock.now())
        name = f"start caching {self._target.plural}"
        cache.starting = self._tasks.spawn(self._start(cache), name)
        cache.burst_wait = self._tasks.spawn(self._await_briefly(cache.starting), name)
        cache.is_wide = scope != query

    async def wait_for_list(self, query: Query, timeout: float, *, is_watch: bool) -> None:
        """If a wider cache has just been started, wait briefly for it. A watch waits for any."""
        left = clock.countdown(timeout)
        for scope in (Query(), Query(query.namespace), query):
            cache = self.caches.get(scope)
            if cache is None or not (cache.is_wide or is_watch):
                continue
            if cache.burst_wait is not None and not cache.burst_wait.done():
                await wait(cache.burst_wait, left())
                self.consider(query)  # If that scope was declined, a narrower one may do.

    async def stop(self, cache: AutomaticCache, cause: Error | None = None) -> None:
        scope = cache.budget.scope
        if self.caches.get(scope) is not cache:
            return
        del self.caches[scope]
        cache.budget.close()
        if cause is not None:
            self._remember(cache, cause)
        if cache.informer is not None:
            await self._pool.release(cache, cache.informer)
        await cancel(cache.starting)

    async def _await_briefly(self, starting: asyncio.Task[None]) -> None:
        """Wait up to BURST_WAIT for a cache to start, not counting time that the loop is blocked.

        A burst that makes a client for each call blocks the loop for seconds. One long timeout
        would expire meanwhile, before the cache could start, but of many short ones only one does.
        """
        for _ in range(_BURST_WAIT_STEPS):
            await wait(starting, BURST_WAIT / _BURST_WAIT_STEPS)

    async def _start(self, cache: AutomaticCache) -> None:
        budget = cache.budget
        try:
            resource = await self._discovery.find(*self._target[:3])
            if self._options.excludes(resource):
                self._never = "excluded"
                await self.stop(cache)
                return
            listwatch = ListWatch(self._transport, resource, budget.scope)
            listwatch.check_watchable()
            if not self._is_checked:
                await _check_stored_in_etcd(listwatch)
                self._is_checked = True
            interest = Interest(budget=budget)
            informer = cache.informer = self._pool.acquire(cache, interest, resource, budget.scope)
            informer.cache.freshness.read_at = clock.now()
            await informer.wait_watching(math.inf)  # So that a missing right shows at once.
        except Exception as cause:
            await self.stop(cache, explain(cause, self._target.plural, self._transport.backend))

    def _remember(self, cache: AutomaticCache, cause: Error) -> None:
        scope, informer = cache.budget.scope, cache.informer
        was_list = informer is not None and not informer.cache.synced
        if isinstance(cause, TooCostlyError):
            return  # The scope's account has the price now.
        if not is_permanent(cause):
            self._paused[scope] = "not_cached"
        elif isinstance(cause, ResponseTooLargeError):
            self._declined[scope] = "too_large"
        elif was_list and not scope.is_filtered and isinstance(cause, ApiError):
            self._declined[scope] = "refused"  # A role may still allow single names.
        else:
            self._refused[scope.namespace] = True
            if isinstance(cause, UnwatchableError):
                self._never = "refused"
            log = _log.debug if self._has_warned else _log.warning
            log("not caching, so these reads stay live", error=str(cause))
            self._has_warned = True


def is_permanent(error: Error | None) -> bool:
    """Whether to give up on a cache. A 401 is transient, and would fail live reads as well."""
    if isinstance(error, ApiError):
        return error.status != 401 and is_refusal(error)
    return isinstance(error, UnwatchableError | ResponseTooLargeError | TooCostlyError)


async def _check_stored_in_etcd(listwatch: ListWatch) -> None:
    """Raise UnwatchableError for an aggregated API, whose lists need not agree with its gets."""
    resource, transport = listwatch.resource, listwatch.transport
    if is_built_in(resource.group):
        return
    path = f"/apis/apiregistration.k8s.io/v1/apiservices/{resource.version}.{resource.group}"
    response = await transport.get(path, timeouts=Timeouts(QUEUE_TIMEOUT), retries=2)
    if response.ok:
        is_crd = not dig(msgspec.json.decode(response.body or b""), "spec", "service")
    else:  # Few users may read APIServices, but the shape of a list tells as well.
        probe = ListWatch(transport, resource, listwatch.one_name())
        is_crd = (await probe.list(timeout=QUEUE_TIMEOUT)).is_of_custom_resource
    if not is_crd:
        raise UnwatchableError(f"cannot cache {resource} unasked: an extension server serves them")
