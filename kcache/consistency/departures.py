"""Notices that an object has left a filtered list, so that no cache lacks it where it went.

A list of pending pods says nothing of the running ones. But if it lacks a pod that the program saw
pending, a lagging cache of running pods must not lack that pod too, or it would seem to be gone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from cachetools import FIFOCache

from kcache.consistency.expectations import CacheContent, Departed, Listed, Observation, Present
from kcache.objects.packing import Header
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal

MOST_REMEMBERED = 20_000


class Departures:
    """Remembers the objects that live replies have shown. The caches hold all others."""

    def __init__(self) -> None:
        self._shown: FIFOCache[str, Header] = FIFOCache(MOST_REMEMBERED)
        """The latest state of each."""
        self._reported: FIFOCache[str, int] = FIFOCache(MOST_REMEMBERED)
        """The versions that have departed, which a lagging cache would offer again at each list."""

    def remember(self, entry: Observation) -> None:
        if isinstance(entry, Present):
            self._remember(entry.header)
        elif isinstance(entry, Listed):
            for items in entry.by_namespace.values():
                for header in items.values():
                    self._remember(header)

    def find(self, listed: Listed, caches: Iterable[CacheContent]) -> Iterator[Departed]:
        """The objects that the program may have seen matching this list, and that it now lacks."""
        for header in self._seen_matching(listed.query, caches):
            key, seen = header.key, _version(header)
            is_news = self._reported.get(key, -1) < seen < (listed.version or math.inf)
            if is_news and listed.lacks(key):
                self._reported[key] = seen
                yield Departed(
                    key=key,
                    namespace=header.namespace or None,
                    learned=listed.learned,
                    version=listed.version,
                    last_seen=seen,
                )

    def _seen_matching(self, query: Query, caches: Iterable[CacheContent]) -> Iterator[Header]:
        # A header can lack a field that the server has selected on, so its labels must do.
        by_labels = Query(query.namespace, query.labels)
        for header in self._shown.values():
            if (query if query.can_judge(header) else by_labels).matches(header):
                yield header
        for cache in caches:
            if cache.scope.overlaps(query.namespace):
                rest = query.within(cache.scope)
                yield from (h for h in cache.headers() if rest.can_judge(h) and rest.matches(h))

    def _remember(self, header: Header) -> None:
        # Replies can arrive out of order.
        self._shown[header.key] = max(header, self._shown.get(header.key, header), key=_version)


def _version(header: Header) -> int:
    return ordinal(header.version) or 0
