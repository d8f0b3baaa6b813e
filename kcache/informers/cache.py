"""What readers see of an informer."""

from __future__ import annotations

from kcache.consistency import Freshness, Lag, ObservationLog, ReadBarrier, why_not
from kcache.informers.change_log import ChangeLog
from kcache.informers.converter import Converter
from kcache.informers.store import Store
from kcache.objects.key_ranges import ALL_KEYS, KeyRange
from kcache.objects.packing import Packed
from kcache.objects.queries import Query
from kcache.util import clock
from kcache.util.tasks import Signal


class Cache:
    """The objects of one resource and scope as last heard, and how far they can be trusted.

    Only its `CacheWriter` changes it.
    """

    def __init__(
        self,
        scope: Query,
        converter: Converter,
        freshness: Freshness,
        log: ObservationLog,
        changed: Signal,
    ) -> None:
        self.scope = scope
        self.converter = converter
        self.freshness = freshness
        self.barrier = ReadBarrier(self, freshness, log)
        self.changed = changed
        """Notified on every change of content, position or health."""
        self.store = Store()
        self.change_log = ChangeLog()
        self.synced = False
        self.version = ""
        """The resourceVersion that the watch has reached."""
        self.position = 0
        """The same as a number; 0 if versions have no order."""
        self._log = log

    @property
    def size(self) -> int:
        return self.store.size + self.change_log.size

    def get(self, key: str) -> Packed | None:
        return self.store.objects.get(key)

    def select(
        self, query: Query, limit: int | None = None, keys: KeyRange = ALL_KEYS
    ) -> list[Packed]:
        return self.store.select(query.within(self.scope), limit, keys)

    def can_judge(self, query: Query) -> bool:
        return self.store.can_judge(query.within(self.scope))

    def check_fields(self, query: Query) -> Query:
        """What is left of a query to be checked here, or SelectorError if that cannot be."""
        local, converter = query.within(self.scope), self.converter
        local.fields.check_keys(converter.packer.fields, f"cached {converter.resource}")
        return local

    def why_not(self, query: Query, up_to: int) -> Lag | None:
        return why_not(query, self.freshness, self.barrier, self._log, now=clock.now(), up_to=up_to)
