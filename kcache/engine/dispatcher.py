"""Answers each get, list and watch from a cache where that is exact, and else from the server."""

from __future__ import annotations

import math

from kcache.engine.answers import HEADERS, get_answer, not_found
from kcache.engine.automatic.caches import AutomaticCaches
from kcache.engine.automatic.demand import Answer
from kcache.engine.automatic.ledger import Ledger
from kcache.engine.finder import CacheFinder
from kcache.engine.live import LiveRequests
from kcache.engine.pages import Pages
from kcache.engine.reads import Read, Reason, parse_read
from kcache.engine.shadow import state_in, time_difference
from kcache.engine.watches import ServedWatch
from kcache.informers.cache import Cache
from kcache.informers.shared import SharedInformer
from kcache.objects.packing import Packed
from kcache.objects.paths import Target
from kcache.transport.backend import Sender
from kcache.transport.loopback import serve
from kcache.transport.messages import Request, Response
from kcache.transport.traffic import wire_size
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.tasks import Tasks

# For these reasons all reads of a cache go live at once, so identical ones share a request.
_SHARED = ("stale", "syncing", "child", "gap")


class ReadDispatcher:
    """Sends each read to a cache or the server, and counts it as a hit or by why it went live."""

    def __init__(
        self,
        finder: CacheFinder,
        live: LiveRequests,
        automatic: AutomaticCaches | None,
        ledger: Ledger,
        transport: Transport,
        tasks: Tasks,
        *,
        is_shadow: bool,
    ) -> None:
        self._finder = finder
        self._live = live
        self._automatic = automatic
        self._tally = transport.tally
        self._is_shadow = is_shadow
        self._ledger = ledger
        self._transport = transport
        self._tasks = tasks
        self._pages = Pages(tasks)

    async def answer(self, request: Request, target: Target, sender: Sender) -> Response:
        read, began = parse_read(request, target), clock.now()
        # Only this engine can go on with a list that it began, even inside `kcache.live()`.
        if read.token and Pages.is_own(read.token) and read.obstacle != "version":
            return self._count_hit(
                request, read, self._finder.covering(read), self._pages.next(read)
            )
        obstacle = request.uncached or read.obstacle
        found = obstacle or await self._finder.find(read, request.timeouts.until_reply)
        if read.user != self._transport.backend.user:  # It changed while the read waited.
            found = "credentials"
        if isinstance(found, str):
            return await self._from_server(request, read, found, sender, began)
        if self._is_shadow:
            return await self._in_shadow(request, read, found, sender)
        if read.is_watch:
            return self._serve_watch(request, read, found)
        response = self._from_cache(read, found.cache)
        if request.may_hold is None or request.may_hold(len(response.body or b"")):
            return self._count_hit(request, read, found, response)
        del response  # Or it would be held while the server answers.
        request.uncached = "bypassed"
        return await self._from_server(request, read, request.uncached, sender, began)

    async def select(self, read: Read) -> list[Packed] | None:
        """The objects of a list, if a cache may give them."""
        found = await self._finder.find(read, math.inf)
        if isinstance(found, str) or read.user != self._transport.backend.user:
            return None
        self._tally.add("hits", read.target)
        return found.cache.select(read.query)

    def _from_cache(self, read: Read, cache: Cache) -> Response:
        if read.key is None:
            return self._pages.first(cache, read)
        if (packed := cache.get(read.key)) is None:
            return not_found(cache.converter.resource, read.target.name or "")
        return get_answer(packed, metadata_only=read.metadata_only)

    def _count_hit(
        self, request: Request, read: Read, informer: SharedInformer | None, response: Response
    ) -> Response:
        self._tally.add("shadow_hits" if self._is_shadow else "hits", read.target)
        size = wire_size(response.body, accepts_gzip=request.accepts_gzip)
        self._note_saving(read, informer, 1, Answer(1, len(response.body or b""), size))
        return response

    def _note_saving(
        self, read: Read, informer: SharedInformer | None, requests: int, answer: Answer
    ) -> None:
        self._tally.save(read.target, requests, answer.wire_bytes)
        self._ledger.stock += answer.wire_bytes
        if informer is not None:
            AutomaticCaches.note_saving(informer, read, requests, answer)

    def _serve_watch(self, request: Request, read: Read, informer: SharedInformer) -> Response:
        def note_events(size: int) -> None:
            self._note_saving(read, informer, 0, Answer(0, size, size))

        async def resume(version: int, seconds: int) -> Response | None:
            self._transport.charge_overhead(read.target, 1, 0)
            return await self._live.resume_watch(request, read, version, seconds)

        async def may_serve(rest: Read) -> bool:
            if not informer.closed:
                await informer.prepare_read(clock.now())
            is_users = read.user == self._transport.backend.user
            return is_users and self._finder.choose(rest, 0) == (informer, None)

        cache = informer.cache
        self._tally.add("watch_hits", read.target)
        watch = ServedWatch(cache, read, resume, may_serve, note_events)
        self._note_saving(read, informer, 1, Answer(1, watch.waiting_bytes))
        if request.wants_socket:
            return Response(200, HEADERS, connection=serve(HEADERS, watch, self._tasks))
        return Response(200, HEADERS, stream=watch)

    async def _in_shadow(
        self, request: Request, read: Read, informer: SharedInformer, sender: Sender
    ) -> Response:
        """Count a hit, and give the server's answer. It is not recorded, as a hit would not be."""
        if read.is_watch:
            self._count_hit(request, read, informer, Response(200, HEADERS))
            response = await self._transport.send(request, sender)
            response.on_chunk = lambda chunk: self._note_saving(
                read, informer, 0, Answer(0, len(chunk), len(chunk))
            )
            return response
        cached = self._count_hit(request, read, informer, self._from_cache(read, informer.cache))
        request.buffered = True
        response = await self._transport.send(request, sender)
        if (live := state_in(read, response)) not in (None, state_in(read, cached)):
            self._tally.add("differed", read.target)
            timing = time_difference(read, informer.cache, live or {}, self._tally)
            self._tasks.spawn(timing, "time a difference")
        return response

    async def _from_server(
        self, request: Request, read: Read, reason: Reason, sender: Sender, began: float
    ) -> Response:
        self._tally.add("live_watches" if read.is_watch else "live_reads", read.target, 1, reason)
        # Only reads with equal timeouts share a request, so a negligible wait is not taken off.
        if (total := request.timeouts.total) is not None and (waited := clock.now() - began) > 0.01:
            request.timeouts = request.timeouts.with_total_left(total - waited)
        is_shared = reason in _SHARED and not self._is_shadow
        sending = (self._live.shared_read if is_shared else self._live.read)(request, read, sender)
        if self._automatic is not None and reason in ("not_cached", "too_large", "syncing"):
            sending = self._automatic.note_reply(request, read, sending)
        response = await sending
        size = wire_size(response.body, accepts_gzip=request.accepts_gzip)
        self._ledger.stock += size
        is_uncached_page = reason == "paging" and self._finder.covering(read) is None
        if self._automatic is not None and is_uncached_page and response.ok:
            self._automatic.note_page(read, size)
        return response
