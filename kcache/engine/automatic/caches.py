"""The automatic caches of one client, and the bounds that they share."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator

from kcache.discovery.discovery import Discovery
from kcache.engine.automatic.planner import AutomaticCache, Planner, is_permanent
from kcache.engine.options import Auto
from kcache.engine.reads import Read, Reason
from kcache.errors import ResponseTooLargeError
from kcache.informers.pool import InformerPool
from kcache.informers.shared import SharedInformer
from kcache.objects.paths import Target
from kcache.objects.wire import UNREADABLE, decode_page
from kcache.transport.messages import Response
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.tasks import Tasks

# Secrets should not sit in memory unasked, and a Lease is read to learn who holds it now.
_EXCLUDED = frozenset([("", "secrets"), ("coordination.k8s.io", "leases")])
# How often the caches are checked against their bounds.
_REVIEW_INTERVAL = 1.0


class AutomaticCaches:
    """Passes reads to each resource's `Planner`, and stops idle, refused or oversized caches."""

    def __init__(
        self,
        settings: Auto,
        pool: InformerPool,
        transport: Transport,
        discovery: Discovery,
        tasks: Tasks,
        *,
        trust_misses: bool,
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._transport = transport
        self._discovery = discovery
        self._tasks = tasks
        self._cacheable_statuses = (200, 404) if trust_misses else (200,)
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
        return self._planner(read.target).why_not_cached(read.query)

    def note_use(self, informer: SharedInformer) -> None:
        # Reads count as use only after the sync, so that a cache that never syncs is stopped.
        if informer.cache.synced:
            for holder in informer.holders:
                if isinstance(holder, AutomaticCache):
                    holder.last_used = clock.now()
                    self._keep_reviewing()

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
            await self._planner(read.target).wait_for_list(read.query, timeout)

    async def note_reply(self, read: Read, sending: Awaitable[Response]) -> Response:
        """Wait for the reply to a read that `note_read` has counted, and learn from it."""
        planner = self._planner(read.target)
        planner.reads_in_flight += 1
        try:
            response = await sending
        finally:
            planner.reads_in_flight -= 1
        if response.status not in self._cacheable_statuses:
            planner.demand.note_failure(read.query)
        elif not self._tasks.closed:
            planner.demand.note_success(read.query, _size_of(read, response))
            self._consider(planner, read)
        return response

    async def close(self) -> None:
        for planner, cache in list(self._all()):
            await planner.stop(cache)

    def _planner(self, target: Target) -> Planner:
        if (planner := self._planners.get(target[:3])) is None:
            planner = self._planners[target[:3]] = Planner(
                target,
                self._settings,
                self._pool,
                self._transport,
                self._discovery,
                self._tasks,
                self._has_room,
            )
        return planner

    def _consider(self, planner: Planner, read: Read) -> None:
        planner.consider(read.query)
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
                elif not self._is_needed(planner, cache):
                    await planner.stop(cache)
            while sum(cache.size for _, cache in self._all()) > self._settings.max_bytes:
                planner, cache = max(self._all(), key=lambda each: each[1].size)
                await planner.stop(cache, ResponseTooLargeError("the cache has grown too large"))

    def _is_needed(self, planner: Planner, cache: AutomaticCache) -> bool:
        if cache.serves_watches:
            cache.last_used = clock.now()
            return True
        scope = cache.candidate.scope
        is_replaced = any(
            other is not cache and other.fresh and wider.covers(scope)
            for wider, other in planner.caches.items()
        )
        return not is_replaced and clock.now() - cache.last_used < self._settings.idle_timeout


def _size_of(read: Read, response: Response) -> tuple[int, int] | None:
    """How many objects a read is about, and how many bytes its reply had."""
    body = response.body
    if read.is_watch or body is None:
        return None
    if read.key is None:
        with contextlib.suppress(*UNREADABLE):
            page = decode_page(body)
            # Only the bytes that were read: `limit=1` on a huge list is no reason to fetch it all.
            return page.total or len(page.items or ()), len(body)
    return 1, len(body)
