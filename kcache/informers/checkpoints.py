"""Makes the small lists that prove a cache fresh. `consistency.freshness` says how they do."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

from kcache.consistency import Checkpoint, ObservationLog
from kcache.consistency.replies import record_own_list
from kcache.errors import Error
from kcache.informers.cache import Cache
from kcache.informers.listwatch import QUEUE_TIMEOUT, ListWatch
from kcache.informers.watch import LATENESS, Watch
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal
from kcache.util import clock
from kcache.util.tasks import Signal

# client-go's longest. It applies when `max_staleness` asks for nothing shorter.
LONGEST_WATCH = 600.0
# A watch gets this long, after a checkpoint, to bring what the server had committed before it.
DELIVERY_TIME = 8.0
# A cache this small is compared object by object. Of a larger one, only the count is.
_SMALL_OBJECTS = 50
_SMALL_BYTES = 64 * 1024


class Checkpoints:
    """Times the watches of one cache, and takes a checkpoint shortly before each ends."""

    def __init__(
        self,
        listwatch: ListWatch,
        cache: Cache,
        log: ObservationLog,
        relist: Callable[[], object],
    ) -> None:
        self.error: Error | None = None
        """Why the latest one failed."""
        self._listwatch = listwatch
        self._cache = cache
        self._log = log
        self._relist = relist
        self._signal = Signal()
        self._due: list[float] = []
        self._shortened_at = -math.inf

    def watch_seconds(self, *, is_listing: bool) -> int:
        """How long the next watch may last, if its end is to confirm the cache in time."""
        freshness, now = self._cache.freshness, clock.now()
        if self._cache.change_log.followers:
            freshness.read_at = now
        bound = freshness.bound(now)
        allowed = min(bound, LONGEST_WATCH)
        if not is_listing:
            left = freshness.current_as_of + bound - now
            # A fresh cache uses the time that it has left. A stale one watches for as long as it
            # has been stale, so it tries short watches first, and longer ones if those fail.
            stale_for = min(-left, now - self._shortened_at)
            allowed = 0 if freshness.is_revoked else min(max(left, stale_for), allowed)
        # Each watch costs two requests, so it uses nearly all the time, where that leaves a margin.
        nearly_all = (allowed - LATENESS) * random.uniform(0.9, 1)
        return max(1, int(allowed * 0.6), int(nearly_all))

    def must_shorten(self, watch: Watch) -> bool:
        """Whether to end a watch that began while nobody read, and whose proof would come late."""
        freshness, now = self._cache.freshness, clock.now()
        bound = freshness.max_staleness.for_reads
        # Not at the first read, so that a short burst of reads costs no further request.
        if watch.seconds <= max(bound, 1) or freshness.seconds_left_for_reads(now) > bound / 2:
            return False
        self._shortened_at = now
        return True

    def watch_began(self, watch: Watch, *, after_failure: bool) -> None:
        # If etcd was restored during an outage, the new watch is accepted and stays silent.
        self._due = (
            [clock.now(), _delivery_cutoff(watch)] if after_failure else [_delivery_cutoff(watch)]
        )
        self._signal.notify()

    def watch_failed(self) -> None:
        self._due = []
        self._signal.notify()

    def watch_ran_out(self, watch: Watch, last_event: float) -> bool:
        """Call when a watch reaches its timeout. Returns False if it has missed a change."""
        cache = self._cache
        checkpoint = cache.freshness.pop_quiet_checkpoint(last_event)
        if checkpoint is None:
            return True
        counts_agree = checkpoint.objects in (None, len(cache.store.objects))
        if not (counts_agree or cache.store.inexact) or cache.barrier.awaits_event(
            checkpoint.sequence
        ):
            return False
        cache.freshness.confirm(min(checkpoint.sent, _delivery_cutoff(watch)))
        cache.barrier.prune()
        return True

    async def run(self) -> None:
        while True:
            due = self._due
            wait = due[0] - clock.now() if due else math.inf
            if await self._signal.until(lambda: self._due is not due, max(wait, 0)):  # noqa: B023
                continue
            del due[0]
            try:
                await self._take()
                self.error = None
            except Exception as error:
                self.error = self._listwatch.explain(error)

    async def _take(self) -> None:
        cache, (query, limit) = self._cache, self._sample()
        sent, newest = clock.now(), self._log.newest_version
        page = await self._listwatch.metadata_of(query).list(limit=limit, timeout=QUEUE_TIMEOUT)
        answered = clock.now()
        record_own_list(self._log, cache.converter.resource, query, page, sent, answered, newest)
        if cache.barrier.needs_relist:
            self._relist()
        elif sent > cache.freshness.listed_at:
            objects = page.total if query == cache.scope else None
            version = ordinal(page.metadata.version)
            cache.freshness.add_checkpoint(
                Checkpoint(sent, answered, version, objects, self._log.sequence)
            )
            if cache.freshness.reached(cache.position):
                cache.barrier.prune()
        cache.changed.notify()

    def _sample(self) -> tuple[Query, int]:
        """As much of the scope as can be listed cheaply."""
        scope, store = self._cache.scope, self._cache.store
        if not scope.is_filtered:
            is_small = len(store.objects) < _SMALL_OBJECTS and store.size < _SMALL_BYTES
            return scope, len(store.objects) + 1 if is_small else 1
        # With selectors the server scans until it has a page, unless they name one object.
        key = next(iter(store.objects), None)
        return self._listwatch.one_name() if key is None else scope.of_key(key), 2


def _delivery_cutoff(watch: Watch) -> float:
    """The latest time at which a change is sure to be delivered before the watch ends."""
    return watch.ends - min(watch.seconds / 2, DELIVERY_TIME)
