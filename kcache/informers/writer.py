"""Applies lists and events to a cache, and passes each change on."""

from __future__ import annotations

import math

from kcache.consistency import ObservationLog
from kcache.consistency.replies import record_cached_event, record_cached_list
from kcache.informers.cache import Cache
from kcache.informers.changes import Change, changes, difference
from kcache.informers.indexes import IndexFunctions
from kcache.informers.pending_list import PendingList
from kcache.informers.publisher import Publisher
from kcache.objects.versions import ordinal
from kcache.objects.wire import Page, WatchEvent
from kcache.util import clock


class CacheWriter:
    """The only code that changes a cache's content."""

    def __init__(
        self, cache: Cache, log: ObservationLog, publisher: Publisher, indexes: IndexFunctions
    ) -> None:
        self.lists_begun = self.lists = self.events = 0
        self.list_number = 0
        """Which of the lists begun the content comes from."""
        self.list_seconds = 0.0
        self.last_event = -math.inf
        self._cache = cache
        self._log = log
        self._publisher = publisher
        self._indexes = indexes

    @property
    def must_list(self) -> bool:
        """Whether the content is of another server or user, or from before an etcd restore."""
        return self._cache.barrier.needs_relist or not self._cache.freshness.has_same_user

    @property
    def needs_sample_list(self) -> bool:
        """A streaming list does not show what the server calls a list of these objects."""
        converter = self._cache.converter
        return converter.is_whole and converter.list_kind is None

    def learn_shape(self, page: Page) -> None:
        self._cache.converter.learn_shape(page)

    def begin_list(self, max_bytes: float = math.inf) -> PendingList:
        cache = self._cache
        self.lists_begun += 1
        pending = PendingList(
            cache.converter,
            cache.store,
            number=self.lists_begun,
            user=cache.freshness.user(),
            newest_version=self._log.newest_version,
            max_bytes=max_bytes,
        )
        pending.store.set_user_indexes(self._indexes.indexers)
        return pending

    async def finish_list(self, pending: PendingList, version: str) -> None:
        cache, now = self._cache, clock.now()
        self.lists += 1
        self.list_number, self.list_seconds = pending.number, now - pending.sent
        cache.version, cache.position = version, ordinal(version) or 0
        cache.freshness.listed(pending.sent, pending.user)
        self._log.detect_restore(ordinal(version), pending.newest_version, pending.sent)
        self._log.note_current(cache, pending.sent)
        record_cached_list(self._log, cache, pending.store.objects.values(), pending.sent, now)
        await self._swap(pending)

    async def empty(self) -> None:
        """The resource itself is gone, and with it every object."""
        if self._cache.store.objects:
            await self._swap(self.begin_list())

    def apply(self, event: WatchEvent) -> None:
        cache, store = self._cache, self._cache.store
        packed, is_deleted = cache.converter.pack(event.object), event.type == "DELETED"
        found: tuple[Change, ...]
        if is_deleted:
            old = store.pop(packed.key)
            found = () if old is None else (Change("DELETED", packed, old),)
        else:
            found = changes(store.put(packed), packed)
            if event.is_repaired:
                store.inexact.add(packed.key)
        self.events += 1
        self.last_event = now = clock.now()
        self._move_to(packed.version)
        cache.barrier.changed(packed.key)
        record_cached_event(self._log, cache.scope, packed, now, is_deleted=is_deleted)
        # Served watches pass on the server's own events, so anything else is a gap to them.
        if event.is_repaired or len(found) != 1 or found[0].type != event.type:
            cache.change_log.restart(cache.position)
        elif cache.converter.is_whole:
            cache.change_log.append(found[0], cache.position)
        for change in found:
            self._publisher.publish(change)

    def bookmark(self, version: str) -> None:
        # The server's watch cache can be behind the version that a list reported.
        if version and (ordinal(version) or math.inf) >= self._cache.position:
            self._move_to(version)
            self._cache.change_log.advance(self._cache.position)

    def _move_to(self, version: str) -> None:
        cache = self._cache
        cache.version, cache.position = version, max(cache.position, ordinal(version) or 0)
        self._log.reached(cache.position)
        if cache.freshness.reached(cache.position):
            cache.barrier.prune()
        cache.changed.notify()

    async def _swap(self, pending: PendingList) -> None:
        cache = self._cache
        old, initial = cache.store, not cache.synced
        pending.store.set_user_indexes(self._indexes.indexers)
        cache.store, cache.synced = pending.store, True
        cache.barrier.relisted()
        cache.change_log.restart(cache.position)
        cache.changed.notify()
        try:
            await self._publisher.publish_list(difference(old, cache.store, initial=initial))
        finally:
            cache.changed.notify()
