"""The log of what the program has been shown and has written."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Literal

from cachetools import LRUCache

from kcache.consistency.departures import Departures, cached_matching
from kcache.consistency.expectations import (
    CacheContent,
    Changed,
    Doubt,
    Expectation,
    Listed,
    Observation,
)
from kcache.objects.packing import Packed, split_key
from kcache.objects.queries import Query
from kcache.objects.resources import stored_as

# Entries are dropped once every cache has passed them, normally within a minute. Beyond these
# bounds the oldest go early, and a cache that has not passed them must be compared with the server.
MOST_ENTRIES = 20_000
MOST_LISTED_OBJECTS = 200_000
_MOST_FOR_ONE_KEY = 8

_MOST_PAGED_LISTS = 256
_MOST_CLEARED_QUERIES = 20_000

_ANYTHING = Query()

Suspicion = Literal["child", "gap"]
"""Why anything may have changed: a child process has ended, or kcache was not paying attention."""


class Observations:
    """One log for each resource of a server. Engines that share this read each other's writes."""

    def __init__(self) -> None:
        self._logs: dict[tuple[str, str], ObservationLog] = {}

    def of(self, group: str, plural: str) -> ObservationLog:
        """All versions of a resource share a log, since they are the same stored objects."""
        key = stored_as(group, plural)
        return self._logs.get(key) or self._logs.setdefault(key, ObservationLog())

    def suspect(self, cause: Suspicion, now: float) -> None:
        for log in self._logs.values():
            log.suspect(cause, now)


class ObservationLog:
    """The recent observations of one resource, in order.

    With no cache it keeps nothing: a cache that starts later lists a later state.
    """

    def __init__(self) -> None:
        self.sequence = 0
        """The number of the latest entry. If it is unchanged, the program has learned nothing."""
        self.newest_version = 0
        """The highest resourceVersion seen, against which `detect_restore` compares."""
        self.restored_at = -math.inf
        """When versions were last found to have gone backwards, as after an etcd restore."""
        self.dropped: Doubt | None = None
        """Stands in for the entries that were dropped early."""
        self.suspected_at = -math.inf
        self.suspicion: Suspicion = "gap"
        self.unfinished_writes: dict[Hashable, tuple[str | None, str | None]] = {}
        """The namespace and name of each write that a sibling has sent, with no outcome yet.

        The sibling may have been killed since. A name of None stands for any.
        """
        self._cleared: LRUCache[Query, int] = LRUCache(_MOST_CLEARED_QUERIES)
        """The queries that the server has answered since `suspected_at`, and at which sequence."""
        self._caches: dict[CacheContent, float] = {}
        """With the time as of which each is known to be current."""
        self._namespaces: dict[str | None, list[CacheContent]] = {}
        """The caches that are scoped to each namespace; under None, to all of them."""
        self._filtered: set[CacheContent] = set()
        """The caches that an object can enter by changing. Only these need `_departures`."""
        self._departures = Departures()
        self._entries: deque[Observation] = deque()
        self._by_namespace: dict[str | None, deque[Observation]] = {}
        self._by_key: dict[str, list[Expectation]] = {}
        self._lists: dict[Listed, None] = {}
        self._listed_objects = self._newest_list = 0
        self._unversioned: deque[Observation] = deque()
        """Entries whose reply had no version. The next consistent list gives them its own."""
        self._page_ends: LRUCache[tuple[Query, str], str] = LRUCache(_MOST_PAGED_LISTS)

    @property
    def has_caches(self) -> bool:
        return bool(self._caches)

    def attach(self, cache: CacheContent) -> None:
        self._caches[cache] = -math.inf
        self._namespaces.setdefault(cache.scope.namespace, []).append(cache)
        if cache.scope.selects_by_state:
            self._filtered.add(cache)

    def detach(self, cache: CacheContent) -> None:
        del self._caches[cache]
        namespace = cache.scope.namespace
        self._namespaces[namespace].remove(cache)
        if not self._namespaces[namespace]:
            del self._namespaces[namespace]
        self._filtered.discard(cache)
        if not self._filtered:
            self._departures = Departures()
        # Reads share a reply only while the sequence stays the same, and a log without caches no
        # longer counts writes. So a read that is in flight now must not be joined later.
        self.sequence += 1
        if not self._caches:
            self.newest_version = 0
            self._drop_before(math.inf)

    def note_current(self, cache: CacheContent, as_of: float) -> None:
        """Note how far a cache has come, and drop the entries that all caches have passed."""
        if cache in self._caches:
            self._caches[cache] = as_of
            if self._entries and self._entries[0].learned < as_of:
                self._drop_before(min(self._caches.values()))

    def suspect(self, cause: Suspicion, now: float) -> None:
        """Any object may have changed before now.

        Unlike a `Doubt`, which costs a list of the whole scope, this is cleared query by query, by
        the live read that the program makes in any case.
        """
        self.suspicion, self.suspected_at = cause, now
        self.sequence += 1  # So that no read joins one that is in flight.
        if self._cleared:
            self._cleared = LRUCache(_MOST_CLEARED_QUERIES)

    def is_cleared(self, query: Query, up_to: float) -> bool:
        """Whether the entries up to `up_to` show what the query gave after `suspected_at`."""
        covering = (query, Query(query.namespace), _ANYTHING)
        return any(self._cleared.get(each, math.inf) <= up_to for each in covering)

    def has_unfinished_write(self, query: Query) -> bool:
        name = query.required("metadata.name")
        return any(
            query.overlaps(namespace) and (name is None or written in (None, name))
            for namespace, written in self.unfinished_writes.values()
        )

    def is_shared(self, namespace: str | None) -> bool:
        """Whether more than one cache may hold objects of a namespace, or of any for None."""
        if namespace is None:
            return len(self._caches) > 1
        return len(self._namespaces.get(None, ())) + len(self._namespaces.get(namespace, ())) > 1

    def cached_copies(self, key: str) -> dict[CacheContent, Packed]:
        """What each cache holds under a key now."""
        caches = self._overlapping(split_key(key)[0])
        return {cache: held for cache in caches if (held := cache.get(key)) is not None}

    def link_page(self, page: Listed, token: str, next_token: str | None) -> None:
        """Tell a page where the one before it ended: what lay between the two was absent too."""
        page.after = self._page_ends.get((page.query, token)) if token else ""
        if next_token and (end := page.last_key or page.after) is not None:
            self._page_ends[page.query, next_token] = end

    def reached(self, version: int) -> None:
        self.newest_version = max(self.newest_version, version)

    def detect_restore(self, version: int | None, newest_before: int, sent: float) -> None:
        """A new object or a consistent list cannot have a lower version than was seen before it.

        If it has, etcd was restored. Watches then stay silent, and every cache must list again.
        """
        if version is not None and version < newest_before:
            self.restored_at, self.newest_version = max(self.restored_at, sent), version

    def add_reply(self, entry: Observation) -> None:
        """As `add`, for a live reply that the program itself gets."""
        if isinstance(entry, Listed):
            self.add_departures(entry)
        if self._filtered:
            self._departures.remember(entry)
        self.add(entry)

    def add_departures(self, listed: Listed) -> None:
        """Add the objects that have left a list which the program may see."""
        if not self._filtered:
            return
        caches = self._overlapping(listed.namespace)
        if any(listed.query.can_lose_to(cache.scope) for cache in caches):
            for departed in self._departures.find(listed, cached_matching(listed, caches)):
                self.add(departed)

    def add(self, entry: Observation) -> None:
        if not self._caches:
            return
        entry.sequence = self.sequence + 1
        self._entries.append(entry)
        self._by_namespace.setdefault(entry.namespace, deque()).append(entry)
        if entry.version is None:
            self._unversioned.append(entry)
        else:
            self.reached(entry.version)
        if isinstance(entry, Listed):
            self._add_list(entry)
        elif isinstance(entry, Expectation) and not isinstance(entry, Changed):
            self._add_expectation(entry)
        if entry.sent > self.suspected_at > -math.inf:
            self._note_cleared(entry)
        self.sequence = entry.sequence
        while len(self._entries) > MOST_ENTRIES or self._listed_objects > MOST_LISTED_OBJECTS:
            self._drop_early()

    def since(self, sequence: int, namespace: str | None) -> list[Observation]:
        """The later entries that concern a namespace, or any for None."""

        def later(entries: deque[Observation] | None) -> Iterator[Observation]:
            return itertools.takewhile(lambda e: e.sequence > sequence, reversed(entries or ()))

        if namespace is None:
            found = [*later(self._entries)]
        else:
            spaces = self._by_namespace
            found = [*later(spaces.get(namespace)), *later(spaces.get(None))]
        return sorted(found, key=attrgetter("sequence"))

    def to_recheck(self, key: str, position: int) -> list[Expectation]:
        """What an event for this key, which brought a cache to `position`, may have undone.

        A cache may seem to reflect a delete merely because its watch has not yet brought the
        object's creation. When that event comes, the expectation is unmet again.
        """
        if key not in self._by_key and (not self._lists or 0 < self._newest_list <= position):
            return []
        namespace = split_key(key)[0]
        found = [each for each in self._by_key.get(key, ()) if each.met_at_version > position]
        for listed in self._lists:
            concerned = listed.namespace in (None, namespace) and listed.met_at_version > position
            if concerned and (said := listed.about(key)) is not None:
                found.append(said)
        return sorted(found, key=attrgetter("sequence"))

    def _note_cleared(self, entry: Observation) -> None:
        if isinstance(entry, Listed) and entry.is_complete:
            self._cleared.setdefault(entry.query, entry.sequence)
        elif isinstance(entry, Expectation) and entry.is_conclusive(_ANYTHING):
            self._cleared.setdefault(_ANYTHING.of_key(entry.key), entry.sequence)

    def _overlapping(self, namespace: str | None) -> list[CacheContent]:
        if namespace is None:
            return list(self._caches)
        return [*self._namespaces.get(None, ()), *self._namespaces.get(namespace, ())]

    def _add_expectation(self, entry: Expectation) -> None:
        entry.blocks_from = entry.sequence
        entries = self._by_key.setdefault(entry.key, [])
        entries.append(entry)
        # Earlier entries with a version are replaced only when there are too many, because their
        # reads would then have to wait for a write that was made after they began.
        self._replace(entries, entry, [each for each in entries[:-1] if each.version is None])
        if len(entries) > _MOST_FOR_ONE_KEY:
            self._replace(entries, entries[-_MOST_FOR_ONE_KEY], entries[:-_MOST_FOR_ONE_KEY])

    @staticmethod
    def _replace(entries: list[Expectation], new: Expectation, older: list[Expectation]) -> None:
        for each in older:
            if new.is_conclusive(_ANYTHING) and new.is_later_than(each):
                new.blocks_from = min(new.blocks_from, each.blocks_from)
                entries.remove(each)

    def _add_list(self, listed: Listed) -> None:
        self._lists[listed] = None
        self._listed_objects += listed.size
        if listed.version is None:
            return
        self._newest_list = max(self._newest_list, listed.version)
        # A consistent list's version is no lower than that of any change learned before it.
        while self._unversioned and self._unversioned[0].learned < listed.sent:
            self._unversioned.popleft().met_at_version = listed.version
        if self.dropped is not None and self.dropped.learned < listed.sent:
            self.dropped.met_at_version = min(self.dropped.met_at_version, listed.version)

    def _drop_before(self, time: float) -> None:
        while self._entries and self._entries[0].learned < time:
            self._drop_oldest()

    def _drop_early(self) -> None:
        entry = self._drop_oldest()
        earlier = self.dropped or entry
        self.dropped = Doubt(
            namespace=None,
            learned=max(entry.learned, earlier.learned),
            met_at_version=max(entry.met_at_version, earlier.met_at_version),
        )

    def _drop_oldest(self) -> Observation:
        entry = self._entries.popleft()
        self._by_namespace[entry.namespace].popleft()
        if not self._by_namespace[entry.namespace]:
            del self._by_namespace[entry.namespace]
        if self._unversioned and self._unversioned[0] is entry:
            self._unversioned.popleft()
        if isinstance(entry, Listed):
            del self._lists[entry]
            self._listed_objects -= entry.size
        elif isinstance(entry, Expectation) and entry in self._by_key.get(entry.key, ()):
            self._by_key[entry.key].remove(entry)
            if not self._by_key[entry.key]:
                del self._by_key[entry.key]
        return entry
