"""Notices that an object has left a filtered list, so that no cache lacks it where it went.

A list of pending pods says nothing of the running ones. But if it lacks a pod that the program saw
pending, a lagging cache of running pods must not lack that pod too, or it would seem to be gone.
"""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from cachetools import FIFOCache

from kcache.consistency.expectations import CacheContent, Departed, Listed, Observation, Present
from kcache.objects.indexed import IndexedObjects
from kcache.objects.packing import Header
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal

MOST_REMEMBERED = 20_000


class Departures:
    """Remembers the objects that live replies have shown. The caches hold all others."""

    def __init__(self) -> None:
        self._shown: OrderedDict[str, Header] = OrderedDict()
        """The latest state of each, oldest first."""
        self._by_layout: dict[Hashable, IndexedObjects[Header]] = defaultdict(IndexedObjects)
        """The same for queries. Replies with metadata alone have fewer fields than others."""
        self._reported: FIFOCache[str, int] = FIFOCache(MOST_REMEMBERED)
        """The versions that have departed, which a lagging cache would offer again at each list."""

    def remember(self, entry: Observation) -> None:
        if isinstance(entry, Present):
            self._remember(entry.header)
        elif isinstance(entry, Listed):
            for items in entry.by_namespace.values():
                for header in items.values():
                    self._remember(header)

    def find(self, listed: Listed, cached: Iterable[Header]) -> Iterator[Departed]:
        """The objects that the program may have seen matching this list, and that it now lacks."""
        for header in [*self._shown_matching(listed), *cached]:
            key, seen = header.key, _version(header)
            if not listed.lacks(key) or seen >= (listed.version or math.inf):
                continue
            if self._shown.get(key) is header:
                self._forget(key)  # Or every later list would have to pass over it.
            if seen > self._reported.get(key, -1):
                self._reported[key] = seen
                yield Departed(
                    key=key,
                    namespace=header.namespace or None,
                    learned=listed.learned,
                    version=listed.version,
                    last_seen=seen,
                )

    def _shown_matching(self, listed: Listed) -> Iterator[Header]:
        query = listed.query
        # A header can lack a field that the server has selected on, so its labels must do.
        by_labels = Query(query.namespace, query.labels)
        for shown in self._by_layout.values():
            yield from shown.select(
                query if shown.can_judge(query) else by_labels, keys=listed.keys
            )

    def _remember(self, header: Header) -> None:
        if _version(header) < _version(self._shown.get(header.key, header)):
            return  # Replies can arrive out of order.
        self._forget(header.key)
        self._shown[header.key] = header
        self._by_layout[header.layout.paths].put(header)
        if len(self._shown) > MOST_REMEMBERED:
            self._forget(next(iter(self._shown)))

    def _forget(self, key: str) -> None:
        if (header := self._shown.pop(key, None)) is not None:
            self._by_layout[header.layout.paths].pop(key)


def cached_matching(listed: Listed, caches: Iterable[CacheContent]) -> Iterator[Header]:
    """What the caches hold that the list should have too, unless it has changed since."""
    for cache in caches:
        if cache.can_judge(listed.query):
            yield from cache.select(listed.query, keys=listed.keys)


def _version(header: Header) -> int:
    return ordinal(header.version) or 0
