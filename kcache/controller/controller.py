"""Turns changes into keys, and keys into calls of a reconcile function."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, Unpack, cast, overload

from kcache import ApiClient, InvalidObjectError, SyncTimeoutError, UsageError
from kcache.controller.documents import as_model
from kcache.controller.keys import Key, Requeue
from kcache.controller.leavers import Leavers, can_be_left, current_leavers
from kcache.controller.queue import FIRST_BACKOFF, MAX_BACKOFF, QueueGroup
from kcache.controller.reads import select_document, watched
from kcache.controller.routing import Informers, Router
from kcache.controller.statistics import ControllerStatistics
from kcache.controller.stopping import Job, current_term, run_together, stop
from kcache.controller.threads import call
from kcache.controller.watches import (
    Clusters,
    KeysFunction,
    Scope,
    UpdateFilter,
    Watch,
    cached_whole,
    healthy_clients,
    opened,
    retry_forever,
)
from kcache.controller.workers import HopelessError, Workers
from kcache.informers.scopes import ScopeOptions
from kcache.util import clock
from kcache.util.checks import check_count, check_function, check_seconds, check_text
from kcache.util.tasks import start

if TYPE_CHECKING:  # A default lets a plain `Controller` be written in an annotation.
    from typing_extensions import TypeVar as TypeVarWithDefault

    T = TypeVarWithDefault("T", default=Any)
else:
    T = TypeVar("T")
R = TypeVar("R")

Reconcile = Callable[[Key], Awaitable[Requeue | None] | Requeue | None]

# `wait_idle` is for tests, so it polls and costs a running controller nothing.
_IDLE_POLL = 0.005


class Options(ScopeOptions, total=False):
    """A controller's keyword arguments but `raw`, for the signatures that tell its type."""

    workers: int
    name: str | None
    update_filter: UpdateFilter | None
    resync: float | None
    timeout: float | None
    grace: float
    first_backoff: float
    max_backoff: float


class Controller(Generic[T]):
    """Calls `reconcile(key)` for each object of a resource, and again when it changes.

    A plain function runs in a thread. Other options are those of `ApiClient.informer`. Times are
    seconds.

    `owns` and `watch` must come before it starts. By default `owns` watches the controller's
    namespaces, and `watch` all. If a `keys` function raises, that is logged and the change is
    skipped. If a filter raises, the update passes.

    When `run` is cancelled, queued keys are dropped, and the next `run` begins with every object. A
    second cancellation, or the loss of a Lease, ends `grace` at once. `async with controller:`
    keeps the caches warm between runs.

    Args:
        api: A `kcache.ApiClient`, or a `kcache.fleet.Fleet`.
        workers: How many keys are reconciled at once; in a fleet, for each cluster.
        name: For logs and metrics. By default, the resource's.
        update_filter: Takes `(old, new)`, and says whether an update matters.
        resync: Reconcile every object this often, changed or not.
        timeout: A reconcile that takes longer is cancelled, and counts as failed.
        grace: How long reconciles may go on after `run` is cancelled.
        first_backoff: The wait after a key's first failure. It doubles up to `max_backoff`.
    """

    @overload
    def __init__(
        self,
        api: ApiClient | Clusters,
        resource: type[T],
        reconcile: Reconcile,
        *,
        raw: Literal[False] = False,
        **options: Unpack[Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Controller[dict[str, Any]],
        api: ApiClient | Clusters,
        resource: str | type,
        reconcile: Reconcile,
        *,
        raw: Literal[True],
        **options: Unpack[Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Controller[Any],
        api: ApiClient | Clusters,
        resource: str | type,
        reconcile: Reconcile,
        *,
        raw: bool = False,
        **options: Unpack[Options],
    ) -> None: ...
    def __init__(
        self,
        api: ApiClient | Clusters,
        resource: str | type,
        reconcile: Reconcile,
        *,
        workers: int = 1,
        name: str | None = None,
        update_filter: UpdateFilter | None = None,
        resync: float | None = None,
        timeout: float | None = None,
        grace: float = 5,
        first_backoff: float = FIRST_BACKOFF,
        max_backoff: float = MAX_BACKOFF,
        **scope: Unpack[Scope],
    ) -> None:
        self._primary = Watch(api, resource, scope, update_filter, resync=resync)
        if name is None:
            name = resource if isinstance(resource, str) else resource.__name__
        check_text("name", name)
        check_function("reconcile", reconcile)
        check_count("workers", workers)
        check_seconds("grace", grace, zero=True)
        for option, seconds in ("resync", resync), ("timeout", timeout):
            if seconds is not None:
                check_seconds(option, seconds)
        self._name = name
        self._function = reconcile
        self._watches = {api: [self._primary]}
        self._workers = Workers(name, self._reconcile, workers, timeout, grace)
        self._queues = QueueGroup[Key](name, first_backoff, max_backoff)
        self._router = Router(name, self._primary, self._queues)
        self._warm: contextlib.AsyncExitStack | None = None
        self._running = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._leavers: dict[str | None, Leavers] = {}
        self._finalizers: set[str] = set()

    def owns(
        self,
        resource: str | type,
        *,
        update_filter: UpdateFilter | None = None,
        **scope: Unpack[Scope],
    ) -> Self:
        """Also reconcile an object when one that names it in `ownerReferences` changes."""
        scope.setdefault("namespace", self._primary.scope.get("namespace"))
        return self._add(Watch(self._primary.source, resource, scope, update_filter, owned=True))

    def watch(
        self,
        resource: str | type,
        keys: KeysFunction,
        *,
        api: ApiClient | Clusters | None = None,
        update_filter: UpdateFilter | None = None,
        **scope: Unpack[Scope],
    ) -> Self:
        """Also reconcile what `keys(object)` gives when an object of another resource changes.

        `api` is the client or fleet to watch it in, if that is not the controller's own.
        """
        check_function("keys", keys)
        source = self._primary.source if api is None else api
        return self._add(Watch(source, resource, scope, update_filter, keys))

    def enqueue(self, key: Key, *, after: float = 0) -> None:
        """Have a key reconciled for a reason of your own. It is kept until the controller runs."""
        self._on_loop(lambda: self._router.queue_for(key).add(key, after=after))

    def get(self, key: Key) -> T | None:
        """Your own copy of a key's object from the cache, or None if it is gone.

        It may not show a write that you have just made. `read` does.
        """
        found: T | None = self._primary.shown(self._on_loop(lambda: self._cached(key)))
        return found

    async def read(self, key: Key) -> T | None:
        """As `get`, but it reflects every write that the client has made, and is a whole object."""
        resource, scope = self._router.objects_in(key.cluster).resource, self._primary.scope
        api = self._client_of(key)
        selectors = scope.get("label_selector"), scope.get("field_selector")
        found: Any = await select_document(api, resource, key.name, key.namespace, *selectors)
        if found is None and (leavers := self._leavers.get(key.cluster)):
            found = copy.deepcopy(await leavers.read(key))
        if found is not None and not scope.get("raw"):
            found = as_model(api, resource, found, self._primary.resource)
        return cast("T | None", found)

    @property
    def clients(self) -> tuple[ApiClient | Clusters, ...]:
        """The clients and fleets in which it watches."""
        return tuple(self._watches)

    @property
    def ready(self) -> bool:
        """For a readiness probe: it is running or warm, and its clients' caches are fresh.

        Fleets are not asked, since one cluster's outage is no fault of this program.
        """
        clients = [api for api in self._watches if isinstance(api, ApiClient)]
        started = self._running or self._warm is not None
        return started and all(api.statistics().ready for api in clients)

    async def wait_idle(self, timeout: float = 10) -> None:
        """For tests: wait until every change on the server has been reconciled with success.

        That includes the changes that reconciles make. Keys that wait for `Requeue(after=...)` or
        `enqueue(after=...)` do not count, nor do the unhealthy clusters of a fleet.
        """
        check_seconds("timeout", timeout)
        deadline, adds = clock.now() + timeout, None
        while clock.now() < deadline:
            if self._busy_with():
                await asyncio.sleep(_IDLE_POLL)
            elif adds == (adds := self._queues.statistics().adds):
                return  # Catching up with the server brought no new work.
            else:
                for source in self._watches:
                    for api in healthy_clients(source).values():
                        await api.wait_caught_up(max(deadline - clock.now(), _IDLE_POLL))
        why = self._busy_with() or "changes keep coming"
        raise SyncTimeoutError(f"controller {self._name} is not idle after {timeout:g} s: {why}")

    def statistics(self) -> ControllerStatistics:
        """A frozen snapshot, which may be taken from any thread."""
        return ControllerStatistics(
            name=self._name,
            workers=self._workers.capacity,
            results=self._workers.results.copy(),
            timeouts=self._workers.timeouts,
            queue=self._queues.statistics(),
        )

    async def run(self) -> None:
        """Sync, then reconcile until cancelled. It may be run again afterwards."""
        if self._running:
            raise UsageError(f"controller {self._name} is already running")
        self._running, self._loop = True, asyncio.get_running_loop()
        try:
            async with contextlib.AsyncExitStack() as stack:
                jobs: list[Job] = []
                for source, watches in self._watches.items():
                    if isinstance(source, ApiClient):
                        informers = await self._synced(stack, source, watches)
                        if term := current_term.get():
                            await term.catch_up(source)
                        jobs.append(functools.partial(self._serve, source, None, source, informers))
                    else:
                        join = functools.partial(self._serve_member, source)
                        jobs.append(functools.partial(source.run_per_cluster, join))
                await self._run_together(jobs)
        finally:
            self._running, self._loop = False, None
            self._queues.clear()

    async def __aenter__(self) -> Self:
        """Sync the caches and keep them warm, so that a standby can `run` without delay."""
        if self._warm is not None:
            raise UsageError(f"controller {self._name} has already been entered")
        async with contextlib.AsyncExitStack() as stack:
            for source, watches in self._watches.items():
                if isinstance(source, ApiClient):
                    await self._synced(stack, source, watches)
                else:
                    holding = source.run_per_cluster(functools.partial(_keep_warm, watches))
                    task = start(holding, f"{self._name} warm caches")
                    stack.push_async_callback(stop, task)
            self._warm = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        warm, self._warm = self._warm, None
        if warm is not None:
            await warm.aclose()

    def _add(self, watch: Watch) -> Self:
        if self._running or self._warm is not None:
            raise UsageError(f"add watches to controller {self._name} before it starts")
        self._watches.setdefault(watch.source, []).append(watch)
        return self

    def _busy_with(self) -> str | None:
        """What keeps it from being idle, if anything does."""
        if not self._running:
            return "it is not running"
        for source in self._watches:
            for cluster in healthy_clients(source):
                if (informers := self._router.informers_of(source, cluster)) is None:
                    return "its caches have not synced"
                if any(each.handler_backlog for i in informers.values() for each in i.statistics()):
                    return "changes wait to be handled"
        for cluster in healthy_clients(self._primary.source):
            if keys := self._queues.unfinished(cluster):
                return f"{len(keys)} keys are queued, running or failing, such as {keys[0]}"
        return None

    async def _synced(
        self, stack: contextlib.AsyncExitStack, api: ApiClient, watches: list[Watch]
    ) -> Informers:
        informers = await stack.enter_async_context(opened(api, watches))
        for informer in informers.values():
            await informer.wait_synced()
        return informers

    async def _run_together(self, jobs: list[Job]) -> None:
        """Run jobs that should never end. If one does, stop the others and raise why."""
        await run_together(jobs, self._name)
        raise UsageError(f"the client or fleet of controller {self._name} was closed")

    async def _serve_member(self, fleet: Clusters, cluster: str, api: ApiClient) -> None:
        async with opened(api, self._watches[fleet]) as informers:
            for informer in informers.values():
                await retry_forever(informer.wait_synced)
            if term := current_term.get():
                await term.catch_up(api)
            try:
                await self._serve(fleet, cluster, api, informers)
            finally:
                if self._primary not in informers and cluster not in fleet:
                    self._router.note_departure(informers)

    async def _serve(
        self,
        source: ApiClient | Clusters,
        cluster: str | None,
        api: ApiClient,
        informers: Informers,
    ) -> None:
        async with contextlib.AsyncExitStack() as stack:
            work: list[Job] = []
            if self._primary in informers:
                work.append(functools.partial(self._workers.serve, self._queues.of(cluster)))
                stack.callback(self._queues.discard, cluster)
                watched.set([(api, *each) for each in cached_whole(informers)])
                current_leavers.set(await self._follow_leavers(stack, cluster, api, informers))
            jobs = stack.enter_context(self._router.following(source, cluster, informers))
            await self._run_together(jobs + work)

    async def _follow_leavers(
        self,
        stack: contextlib.AsyncExitStack,
        cluster: str | None,
        api: ApiClient,
        informers: Informers,
    ) -> Leavers | None:
        if not can_be_left(scope := self._primary.scope):
            return None

        def enqueue(name: str, namespace: str | None) -> None:
            self.enqueue(Key(name, namespace, cluster=cluster))

        leavers = Leavers(api, scope, informers[self._primary], self._finalizers, enqueue)
        self._leavers[cluster] = leavers
        stack.callback(self._leavers.pop, cluster)
        stack.push_async_callback(leavers.close)
        await (leavers.start() if cluster is None else retry_forever(leavers.start))
        return leavers

    async def _reconcile(self, key: Key) -> object:
        if leavers := self._leavers.get(key.cluster):
            await leavers.prepare(key)
        try:
            return await call(self._function, key)
        except InvalidObjectError:
            try:
                self.get(key)
            except InvalidObjectError as own:
                raise HopelessError(own) from None
            raise

    def _cached(self, key: Key) -> Any:
        informer, primary = self._router.objects_in(key.cluster), self._primary
        if (found := informer.get(key.name, key.namespace)) is not None:
            return found
        leavers = self._leavers.get(key.cluster)
        if leavers is None or (found := copy.deepcopy(leavers.get(key))) is None:
            return None
        if transform := primary.scope.get("transform"):
            found = transform(found)
        if primary.is_typed or primary.scope.get("raw"):
            return found
        return as_model(self._client_of(key), informer.resource, found, primary.resource)

    def _client_of(self, key: Key) -> ApiClient:
        source = self._primary.source
        return source if isinstance(source, ApiClient) else source[key.cluster or ""]

    def _on_loop(self, function: Callable[[], R]) -> R:
        """A plain reconcile calls from its thread, and the caches and queues belong to the loop."""

        async def run() -> R:
            return function()

        loop, here = self._loop, None
        with contextlib.suppress(RuntimeError):
            here = asyncio.get_running_loop()
        if loop is None or loop is here:
            return function()
        return asyncio.run_coroutine_threadsafe(run(), loop).result()


async def _keep_warm(watches: list[Watch], cluster: str, api: ApiClient) -> None:
    async with opened(api, watches):
        await asyncio.Event().wait()
