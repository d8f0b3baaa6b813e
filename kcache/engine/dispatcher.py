"""Answers each get, list and watch from a cache where that is exact, and else from the server."""

from __future__ import annotations

import functools

from kcache.engine.answers import HEADERS, get_answer, not_found
from kcache.engine.automatic.caches import AutomaticCaches
from kcache.engine.finder import CacheFinder
from kcache.engine.live import LiveRequests
from kcache.engine.pages import Pages
from kcache.engine.reads import Read, Reason, parse_read
from kcache.engine.statistics import ReadCounters
from kcache.engine.watches import ServedWatch
from kcache.informers.cache import Cache
from kcache.objects.packing import Packed
from kcache.objects.paths import Target
from kcache.transport.backend import Backend, Sender
from kcache.transport.loopback import serve
from kcache.transport.messages import Request, Response
from kcache.util import clock
from kcache.util.tasks import Pacer, Tasks

# A loop of cached reads never waits for the network, so it is made to let other tasks run.
_SECONDS_BETWEEN_YIELDS = 0.002


class ReadDispatcher:
    """Sends each read to a cache or the server, and counts it as a hit or by why it went live."""

    def __init__(
        self,
        finder: CacheFinder,
        live: LiveRequests,
        automatic: AutomaticCaches | None,
        counters: ReadCounters,
        backend: Backend,
        tasks: Tasks,
    ) -> None:
        self._finder = finder
        self._live = live
        self._automatic = automatic
        self._counters = counters
        self._backend = backend
        self._tasks = tasks
        self._pages = Pages(tasks)
        self._pacer = Pacer(_SECONDS_BETWEEN_YIELDS)
        self._has_hit_since_yield = False

    async def select(self, read: Read, up_to: int) -> list[Packed] | None:
        """The objects of a list, if a cache may give them at once."""
        await self._let_others_run()
        informer, obstacle = self._finder.choose(read, up_to)
        if informer is None or obstacle is not None:
            return None
        self._has_hit_since_yield = True
        self._counters.hits += 1
        return informer.cache.select(read.query)

    async def answer(self, request: Request, target: Target, sender: Sender) -> Response:
        await self._let_others_run()
        read, began = parse_read(request, target), clock.now()
        # Only this engine can go on with a list that it began, even inside `kcache.live()`.
        if read.token and Pages.is_own(read.token) and read.obstacle != "version":
            self._counters.hits += 1
            return self._pages.next(read)
        obstacle = request.uncached or read.obstacle
        found = obstacle or await self._finder.find(read, request.timeouts.until_reply)
        if read.user != self._backend.user:  # The engine turned to another while the read waited.
            found = "credentials"
        if isinstance(found, str):
            return await self._from_server(request, read, found, sender, began)
        self._has_hit_since_yield = True
        if read.is_watch:
            return self._serve_watch(request, read, found)
        self._counters.hits += 1
        if read.key is None:
            return self._pages.first(found, read)
        if (packed := found.get(read.key)) is None:
            return not_found(found.converter.resource, target.name or "")
        return get_answer(packed, metadata_only=read.metadata_only)

    async def _let_others_run(self) -> None:
        if self._has_hit_since_yield and self._pacer.due:
            self._has_hit_since_yield = False
            await self._pacer.pause()

    def _serve_watch(self, request: Request, read: Read, cache: Cache) -> Response:
        self._counters.watch_hits += 1
        watch = ServedWatch(cache, read, functools.partial(self._live.resume_watch, request, read))
        return Response(200, HEADERS, connection=serve(HEADERS, watch, self._tasks))

    async def _from_server(
        self, request: Request, read: Read, reason: Reason, sender: Sender, began: float
    ) -> Response:
        self._counters.note_live(read, reason)
        if reason in ("stale", "syncing"):
            return await self._live.shared_read(request, read, sender)
        if (total := request.timeouts.total) is not None:
            request.timeouts = request.timeouts.with_total_left(total - (clock.now() - began))
        sending = self._live.read(request, read, sender)
        if self._automatic is not None and reason in ("not_cached", "too_large"):
            return await self._automatic.note_reply(read, sending)
        return await sending
