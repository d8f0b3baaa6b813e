"""The engine: takes each call of the program's to a cache or to the server."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterable
from types import MappingProxyType
from typing import Any

import msgspec

from kcache.discovery.discovery import Discovery
from kcache.discovery.disk import CacheFile
from kcache.engine.automatic.caches import AutomaticCaches
from kcache.engine.automatic.ledger import ledger_for
from kcache.engine.dispatcher import ReadDispatcher
from kcache.engine.explicit import ExplicitCaches
from kcache.engine.finder import CacheFinder
from kcache.engine.heartbeat import Heartbeat
from kcache.engine.live import LiveRequests
from kcache.engine.options import Options, bypassing
from kcache.engine.other_writers import OtherWriters
from kcache.engine.reads import Read
from kcache.engine.selectable import SelectableFields
from kcache.engine.statistics import Statistics
from kcache.errors import ApiError, Error, RequestTimeoutError, UsageError
from kcache.informers.handle import InformerHandle, Wanted
from kcache.informers.informer import Informer
from kcache.informers.pool import InformerPool
from kcache.informers.scopes import Transform, parse_scopes
from kcache.informers.typed import informer_for
from kcache.objects.codec import ModelCodec
from kcache.objects.packing import Packed
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.objects.resources import DEFINING_GROUPS, Resource
from kcache.processes.board import Board, CacheStatus
from kcache.processes.tree import tree_proxy
from kcache.transport.backend import Backend, Sender
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts
from kcache.transport.traffic import REQUEST_WEIGHT, Tally
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.checks import check_function
from kcache.util.stderr import complain
from kcache.util.tasks import Tasks, clean_up


class Engine:
    """Takes a `Request` and gives a `Response`, for one server and one user.

    It is plain asyncio on the loop of `tasks`, and has no locks. `backend` sends its own lists and
    watches, and `codec` makes the models of its listers. Engines that are given the same
    `others` also never answer with anything older than one of them has shown. With a `board`, it
    shows there what it does, and heeds `kcache pause`.
    """

    def __init__(
        self,
        backend: Backend,
        codec: ModelCodec | None,
        tasks: Tasks,
        options: Options,
        *,
        others: OtherWriters | None = None,
        board: Board | None = None,
    ) -> None:
        self.tasks = tasks
        self._options = options
        self._board = board
        self.ledger = ledger = ledger_for(backend.host)
        self.transport = transport = Transport(
            backend,
            tasks,
            retries=options.retries,
            throttle=options.throttle,
            write_budgets=options.write_budgets,
            resolve=lambda name: self.discovery.resolve(name),
            informer=self.informer,
            tally=Tally(board.add if board else None),
            on_overhead=ledger.spend_on_overhead,
        )
        self.discovery: Discovery = Discovery(
            transport, tasks, cache_folder=options.discovery_cache
        )
        self._others = others = others or OtherWriters()
        observations = others.observations
        self._live = LiveRequests(transport, others, tasks)
        self._pool = pool = InformerPool(
            transport, self.discovery, codec, observations, tasks, options.staleness
        )
        self._heartbeat = Heartbeat(observations, lambda: not self.idle, self._on_tick)
        self._handles: dict[InformerHandle, None] = {}
        self._has_told_of_refusal = False
        self._automatic = None
        # Behind the proxy of `kcache run`, a second cache would miss the writes of the others.
        is_proxied = (proxy := tree_proxy()) is not None and proxy.url == backend.host
        named = [] if is_proxied else options.explicit
        if (auto := options.auto) is not None and others.problem is None and not is_proxied:
            self._automatic = AutomaticCaches(
                auto, options, ledger, pool, transport, self.discovery, tasks
            )
        selectable = SelectableFields(transport, self.discovery)
        explicit = ExplicitCaches(
            self._open(Wanted(entry.resource, entry.scopes), selectable.prepare) for entry in named
        )
        finder = CacheFinder(pool, observations, explicit, self._automatic, selectable, options)
        self._dispatcher = ReadDispatcher(
            finder, self._live, self._automatic, ledger, transport, tasks, is_shadow=options.shadow
        )
        if named:
            self._heartbeat.beat()
        if options.cache and others.problem is not None:
            lost = "automatic caching is off" if auto else "caches may miss other processes' writes"
            _say_once(f"{lost}: {others.problem}")

    async def handle(self, request: Request, sender: Sender) -> Response:
        """Answer one call of the program's. If it goes to the server, `sender` takes it there.

        The caller must have set `request.uncached` unless the request is the engine's user's.
        """
        target = request.target
        self.ledger.stock += REQUEST_WEIGHT
        request.user, request.streaming = self.transport.backend.user, request.is_stream
        if (default := self._options.request_timeout) and not any(request.timeouts):
            request.timeouts = Timeouts(None if request.streaming else default)
        if self._board is not None and self._board.is_paused:
            request.uncached = request.uncached or "paused"
        if target is None:
            if self._options.shadow or (answer := await self.discovery.answer(request)) is None:
                return await self.transport.send(request, sender)
            self.transport.tally.save(None, 1, len(answer.body or b""))
            return answer
        if request.method == "GET" and _is_about_objects(request, target):
            self._look_for_lag()
            return await self._dispatcher.answer(request, target, sender)
        try:
            return await self._live.write(request, target, sender)
        finally:
            if target.group in DEFINING_GROUPS and request.may_store:
                self.discovery.invalidate()

    async def handle_or_send(self, request: Request, sender: Sender) -> Response:
        """As `handle`, but a named cache that cannot be had fails no read."""
        try:
            return await self.handle(request, sender)
        except Error as error:
            if not request.is_read or isinstance(error, RequestTimeoutError | UsageError):
                raise
            if (
                isinstance(error, ApiError)
                and error.status == 403
                and not self._has_told_of_refusal
            ):
                self._has_told_of_refusal = True
                complain(f"{error}; these reads stay live, where 'auto' needs fewer rights")
        request.uncached = "refused"
        return await self.handle(request, sender)

    async def select(self, resource: Resource, query: Query) -> list[Packed] | None:
        """What a list would give the engine's user, if a cache may answer it.

        It is for the holder of an informer, and spares a hit the detour through HTTP.
        """
        self.tasks.check_usable()
        if bypassing.get():
            return None
        self._look_for_lag()
        target = Target(resource.group, resource.version, resource.plural, query.namespace)
        return await self._dispatcher.select(Read(target, query, user=self.transport.backend.user))

    def informer(
        self,
        resource: str | type,
        *,
        raw: bool = False,
        namespace: str | Iterable[str] | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
        metadata_only: bool = False,
        transform: Transform | None = None,
        client: object = None,
    ) -> Informer[Any]:
        """Takes the arguments of `ApiClient.informer`. The result keeps `client` alive."""
        if transform is not None:
            check_function("transform", transform)
        scopes = parse_scopes(namespace, label_selector, field_selector)
        wanted = Wanted(resource, scopes, metadata_only, transform)
        return informer_for(wanted, self._open, raw=raw, client=client)

    async def wait_synced(self, timeout: float | None = None) -> None:
        self.tasks.check_usable()
        left = self._countdown(timeout)
        for handle in list(self._handles):
            if not handle.closed:
                await handle.wait_synced(left())

    async def wait_caught_up(self, timeout: float | None = None) -> None:
        left = self._countdown(timeout)
        await self.wait_synced(left())
        for informer in list(self._pool.informers):
            try:
                await informer.wait_caught_up(left())
            except Error:
                # Reads do without an automatic cache that is refused.
                if not (informer.closed or (informer.is_automatic and informer.attempts.refused)):
                    raise
        for subscriber in [each for handle in self._handles for each in handle.dependents]:
            await subscriber.wait_handled(left())

    async def catch_up(self, timeout: float | None = None) -> None:
        self.tasks.check_usable()
        left = self._countdown(timeout)
        for informer in list(self._pool.informers):
            try:
                if not informer.attempts.refused:
                    await informer.wait_caught_up(left())
            except Error:
                if not informer.closed:
                    raise

    @property
    def idle(self) -> bool:
        """Whether it has no cache, and is starting none."""
        return not self._handles and (self._automatic is None or self._automatic.idle)

    @property
    def may_answer(self) -> bool:
        """Whether the program may get anything but the server's own answers now."""
        is_paused = self._board is not None and self._board.is_paused
        return bool(self._options.cache) and not (self._options.shadow or is_paused)

    def file_for(self, document: str) -> CacheFile:
        """Where one of the server's documents is kept from one run to the next."""
        return CacheFile(self._options.discovery_cache, self.transport.backend.endpoint, document)

    def follow_user(self) -> None:
        """Have the caches list again now, since the backend has turned to another user."""
        for informer in self._pool.informers:
            informer.relist_if_needed()

    def caches(self, target: Target) -> bool:
        """Whether it has a cache of a request's resource, or a named one that may prove to be."""
        if any(not (handle.informers or handle.attempts.failures) for handle in self._handles):
            return True
        resources = (informer.listwatch.resource for informer in self._pool.informers)
        return any((each.group, each.plural) == (target.group, target.plural) for each in resources)

    def statistics(self) -> Statistics:
        """Unlike all else, this may be called from any thread."""
        sent, tally = self.transport.statistics(), self.transport.tally
        running = [informer.statistics() for informer in list(self._pool.informers)]
        waiting = [
            each for handle in list(self._handles) for each in handle.unresolved_statistics()
        ]
        return Statistics(
            hits=sum(tally.by_reason("hits").values()),
            live_reads=MappingProxyType(tally.by_reason("live_reads")),
            watch_hits=sum(tally.by_reason("watch_hits").values()),
            live_watches=MappingProxyType(tally.by_reason("live_watches")),
            informers=(*running, *waiting),
            requests=sent.requests,
            retries=sent.retries,
            throttle=sent.throttle,
            writes=sent.writes,
            traffic=tally.traffic(),
        )

    async def close(self) -> None:
        """End every watch, task and connection, even if cancelled meanwhile. Safe to call again."""
        automatic = [self._automatic.close] if self._automatic else []
        handles = [handle.close for handle in self._handles]
        self.tasks.closed = True  # So that nothing new starts while the rest is closed.
        self._heartbeat.stop()
        if self._board is not None:
            self._board.show(self, [])
        await clean_up(*handles, *automatic, self.tasks.close, self.transport.close)

    def _on_tick(self) -> None:
        if self._board is not None:
            if self._board.is_paused and self._automatic is not None and not self._automatic.idle:
                self.tasks.spawn(self._automatic.close(), "stop automatic caches")
            statistics = [informer.statistics() for informer in self._pool.informers]
            self._board.show(
                self, msgspec.convert(statistics, list[CacheStatus], from_attributes=True)
            )

    def _look_for_lag(self) -> None:
        if self._options.cache and not self.tasks.closed:
            self._heartbeat.beat()
            self._others.look(self.transport.backend)

    def _open(
        self, wanted: Wanted, prepare: Callable[[Resource], Awaitable[None]] | None = None
    ) -> InformerHandle:
        handle = InformerHandle(
            wanted,
            self._pool,
            self.discovery,
            self.transport,
            self.tasks,
            sync_timeout=self._options.sync_timeout,
            on_close=self._handles.pop,
            prepare=prepare,
        )
        self._handles[handle] = None
        return handle

    def _countdown(self, timeout: float | None) -> Callable[[], float]:
        return clock.countdown(self._options.sync_timeout if timeout is None else timeout)


_say_once = functools.cache(complain)


def _is_about_objects(request: Request, target: Target) -> bool:
    """Whether a GET is a get, list or watch, and not a followed log, a proxy or the like."""
    if target.plural == "watch":  # The deprecated path of watches.
        return False
    if target.name is None:
        return True
    return not (request.streaming or (target.subresource is not None and request.is_relayed))
