"""Notices that an object has left a filtered list, so that no cache lacks it where it went.

A list of pending pods says nothing of the running ones. But if it lacks a pod that the program saw
pending, a lagging cache of running pods must not lack that pod too, or it would seem to be gone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain

from kcache.consistency.expectations import CacheContent, Departed, Listed, Observation, Present
from kcache.objects.packing import Header
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal

MOST_REMEMBERED = 20_000


class Departures:
    """Remembers the objects that live replies have shown. The caches hold all others."""

    def __init__(self) -> None:
        self._shown: dict[str, Header] = {}
        """The latest state of each, the one shown longest ago first."""

    def remember(self, entry: Observation) -> None:
        if isinstance(entry, Present):
            self._remember(entry.header)
        elif isinstance(entry, Listed):
            for items in entry.by_namespace.values():
                for header in items.values():
                    self._remember(header)

    def find(self, listed: Listed, caches: Iterable[CacheContent]) -> Iterator[Departed]:
        """The objects that the program may have seen matching this list, and that it now lacks."""
        query = listed.query
        held = (cache.headers() for cache in caches if cache.scope.overlaps(query.namespace))
        for header in chain(list(self._shown.values()), *held):
            is_older = _version(header) < (listed.version or math.inf)
            if _may_match(query, header) and listed.lacks(header.key) and is_older:
                if self._shown.get(header.key) is header:
                    del self._shown[header.key]
                yield Departed(
                    key=header.key,
                    namespace=header.namespace or None,
                    learned=listed.learned,
                    version=listed.version,
                    query=query,
                    last_seen=_version(header),
                )

    def _remember(self, header: Header) -> None:
        # Replies can arrive out of order.
        self._shown[header.key] = max(header, self._shown.pop(header.key, header), key=_version)
        if len(self._shown) > MOST_REMEMBERED:
            del self._shown[next(iter(self._shown))]


def _may_match(query: Query, header: Header) -> bool:
    # A metadata-only header lacks the fields, so only its labels can rule it out.
    checkable = query if query.can_judge(header) else Query(query.namespace, query.labels)
    return checkable.matches(header)


def _version(header: Header) -> int:
    return ordinal(header.version) or 0
