"""The automatic caches of one client, and the limits that they share."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from kcache.discovery.discovery import Discovery
from kcache.engine.automatic.demand import Answer, Demand
from kcache.engine.automatic.ledger import Ledger
from kcache.engine.automatic.planner import AutomaticCache, Planner, is_permanent
from kcache.engine.options import Auto, Options
from kcache.engine.reads import Read, Reason
from kcache.errors import ResponseTooLargeError
from kcache.informers.pool import InformerPool
from kcache.informers.shared import SharedInformer
from kcache.objects.paths import Target
from kcache.objects.wire import UNREADABLE, decode_page
from kcache.transport.messages import Request, Response
from kcache.transport.traffic import compressed_share, weight, wire_size
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.tasks import Tasks

# Secrets should not sit in memory unasked, and a Lease is read to learn who holds it now.
_EXCLUDED = frozenset([("", "secrets"), ("coordination.k8s.io", "leases")])
# How often the caches are checked against their limits.
_REVIEW_INTERVAL = 1.0
_SAMPLE_BYTES = 64 * 1024


class AutomaticCaches:
    """Passes reads to each resource's `Planner`, and stops the caches that should not go on."""

    def __init__(
        self,
        settings: Auto,
        options: Options,
        ledger: Ledger,
        pool: InformerPool,
        transport: Transport,
        discovery: Discovery,
        tasks: Tasks,
    ) -> None:
        self._settings = settings
        self._options = options
        self._ledger = ledger
        self._pool = pool
        self._transport = transport
        self._discovery = discovery
        self._tasks = tasks
        self._cacheable_statuses = (200, 404) if options.trust_misses else (200,)
        self._planners: dict[tuple[str, ...], Planner] = {}
        self._reviewing: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return not any(planner.caches for planner in list(self._planners.values()))

    @staticmethod
    def allows(target: Target) -> bool:
        return (target.group, target.plural) not in _EXCLUDED

    def why_not_cached(self, read: Read) -> Reason:
        if not self.allows(read.target):
            return "excluded"
        return self._planner(read.target).obstacle(read.query) or "not_cached"

    def note_use(self, informer: SharedInformer) -> None:
        # Reads count as use only after the sync, so that a cache that never syncs is stopped.
        if informer.cache.synced and (cache := _automatic_holder(informer)) is not None:
            cache.last_used = clock.now()
            self._keep_reviewing()

    @staticmethod
    def note_saving(informer: SharedInformer, read: Read, requests: int, answer: Answer) -> None:
        if informer.is_automatic and (cache := _automatic_holder(informer)) is not None:
            cache.budget.earn(read.query, requests, answer, is_next_page=bool(read.token))

    def note_read(self, read: Read) -> None:
        """Count a read that no cache covers, before it is sent."""
        if self.allows(read.target):
            planner = self._planner(read.target)
            is_concurrent = planner.reads_in_flight > 0
            planner.demand.note_read(
                read.query, is_watch=read.is_watch, is_concurrent=is_concurrent
            )
            self._consider(planner, read)

    async def wait_for_list(self, read: Read, timeout: float) -> None:
        if self.allows(read.target):
            await self._planner(read.target).wait_for_list(
                read.query, timeout, is_watch=read.is_watch
            )

    async def note_reply(
        self, request: Request, read: Read, sending: Awaitable[Response]
    ) -> Response:
        """Wait for the reply to a read that `note_read` has counted, and learn from it."""
        if not self.allows(read.target):
            return await sending
        planner = self._planner(read.target)
        planner.reads_in_flight += 1
        try:
            response = await sending
        finally:
            planner.reads_in_flight -= 1
        if response.status not in self._cacheable_statuses:
            planner.demand.note_failure(read.query)
        elif not self._tasks.closed:
            planner.demand.note_reply(read.query, _answer_in(request, read, response))
            if response.on_chunk is not None:
                response.on_chunk = self._counting(planner.demand, read, response.on_chunk)
            elif response.stream is not None and not read.is_watch:
                response.on_chunk = self._measuring(planner.demand, request, read)
            self._consider(planner, read)
        return response

    def note_page(self, read: Read, size: int) -> None:
        """A later page of a live list, which a cache would have answered too."""
        if self.allows(read.target):
            self._planner(read.target).demand.note_more(read.query, weight(1, size))

    async def close(self) -> None:
        for planner, cache in list(self._all()):
            await planner.stop(cache)

    def _planner(self, target: Target) -> Planner:
        if (planner := self._planners.get(target[:3])) is None:
            staleness = self._options.staleness.for_reads
            planner = self._planners[target[:3]] = Planner(
                target,
                Demand(self._settings, staleness, self._ledger, lambda: clock.now()),
                self._options,
                self._pool,
                self._transport,
                self._discovery,
                self._tasks,
                self._has_room,
            )
        return planner

    def _counting(
        self, demand: Demand, read: Read, record: Callable[[bytes], None]
    ) -> Callable[[bytes], None]:
        """Has the events of a live watch earn credit too."""
        lines = size = 0

        def count(chunk: bytes) -> None:
            nonlocal lines, size
            record(chunk)
            lines, size = lines + chunk.count(b"\n"), size + len(chunk)
            self._ledger.stock += len(chunk)
            demand.note_more(read.query, len(chunk), Answer(lines, size, size))

        return count

    def _measuring(self, demand: Demand, request: Request, read: Read) -> Callable[[bytes], None]:
        """Has a reply that was too large to hold earn credit as it passes."""
        size = wire_bytes = 0

        def count(chunk: bytes) -> None:
            nonlocal size, wire_bytes
            share = compressed_share(chunk[:_SAMPLE_BYTES]) if request.accepts_gzip else 1
            more = int(len(chunk) * share)
            size, wire_bytes = size + len(chunk), wire_bytes + more
            self._ledger.stock += more
            demand.note_more(read.query, more, Answer(1, size, wire_bytes))

        return count

    def _consider(self, planner: Planner, read: Read) -> None:
        planner.consider(read.query, is_watch=read.is_watch)
        if planner.caches:
            self._keep_reviewing()

    def _keep_reviewing(self) -> None:
        """Start the task; again, if a program that cancels every task has ended it."""
        if (self._reviewing is None or self._reviewing.done()) and not self._tasks.closed:
            self._reviewing = self._tasks.spawn(self._review(), "review automatic caches")

    def _all(self) -> Iterator[tuple[Planner, AutomaticCache]]:
        for planner in self._planners.values():
            for cache in planner.caches.values():
                yield planner, cache

    def _has_room(self) -> bool:
        sizes = [cache.size for _, cache in self._all()]
        return len(sizes) < self._settings.max_watches and sum(sizes) < self._settings.max_bytes

    async def _review(self) -> None:
        while not self.idle:
            await asyncio.sleep(min(_REVIEW_INTERVAL, self._settings.idle_timeout / 2))
            for planner, cache in list(self._all()):
                if is_permanent(cache.error):
                    await planner.stop(cache, cache.error)
                elif cache.size > cache.budget.max_list_bytes:
                    await planner.stop(cache, _grown_too_large())
                elif cache.budget.is_exhausted or not self._is_needed(planner, cache):
                    await planner.stop(cache)
                else:
                    planner.consider(cache.budget.scope)  # A wider one may pay better by now.
            while sum(cache.size for _, cache in self._all()) > self._settings.max_bytes:
                planner, cache = max(self._all(), key=lambda each: each[1].size)
                await planner.stop(cache, _grown_too_large())

    def _is_needed(self, planner: Planner, cache: AutomaticCache) -> bool:
        if cache.serves_watches:
            cache.last_used = clock.now()
            return True
        scope = cache.budget.scope
        is_replaced = any(
            other is not cache and other.fresh and wider.covers(scope)
            for wider, other in planner.caches.items()
        )
        return not is_replaced and clock.now() - cache.last_used < self._settings.idle_timeout


def _automatic_holder(informer: SharedInformer) -> AutomaticCache | None:
    return next((each for each in informer.holders if isinstance(each, AutomaticCache)), None)


def _grown_too_large() -> ResponseTooLargeError:
    return ResponseTooLargeError("the cache has grown too large")


def _answer_in(request: Request, read: Read, response: Response) -> Answer | None:
    body = response.body
    if read.is_watch or body is None:
        return None
    size = wire_size(body, accepts_gzip=request.accepts_gzip)
    is_whole = not read.metadata_only  # Only whole objects show what a cache's list would cost.
    if read.key is None:
        with contextlib.suppress(*UNREADABLE):
            page = decode_page(body)
            return Answer(len(page.items or ()), len(body), size, page.total if is_whole else None)
    return Answer(1, len(body), size, 1 if is_whole and read.key is not None else None)
