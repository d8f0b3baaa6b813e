"""Which observations one cache has yet to reflect."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from kcache.consistency.expectations import (
    CacheContent,
    Doubt,
    Expectation,
    Listed,
    Observation,
    Verdict,
)
from kcache.consistency.freshness import Freshness
from kcache.consistency.observations import MOST_ENTRIES, ObservationLog
from kcache.objects.packing import key_of
from kcache.objects.queries import Query


class _Unmet(NamedTuple):
    """An expectation that the cache did not meet when it was last looked at."""

    expectation: Expectation
    blocks_from: int
    """Reads that began at this sequence or later wait for it. With 0, all reads do."""


class ReadBarrier:
    """Blocks the reads of one cache that would show something older than the client knows.

    A read notes the log's sequence as it begins and passes it as `up_to`, so that later entries do
    not block it. A program that never stops writing would otherwise never get to read.
    """

    def __init__(self, cache: CacheContent, freshness: Freshness, log: ObservationLog) -> None:
        self._cache = cache
        self._freshness = freshness
        self._log = log
        self._sequence = log.sequence
        self._unmet: dict[str | None, dict[str, list[_Unmet]]] = {}
        """By namespace and key."""
        self._doubts: dict[str | None, Doubt] = {}
        """The latest for each namespace."""
        self._compared_at = -math.inf
        """When a list of the whole scope was last asked for, which answers all earlier doubts."""

    @property
    def needs_relist(self) -> bool:
        """Whether etcd was restored after the cache had listed."""
        return self._freshness.listed_at < self._log.restored_at

    def is_open(self, query: Query, up_to: float = math.inf) -> bool:
        """Whether the cache reflects all entries that could affect the query's answer."""
        self.update()
        if self.needs_relist:
            return False
        if not (self._unmet or self._doubts or self._log.dropped):
            return True
        return not (self.doubts(query.namespace) or any(self.blocking(query, up_to)))

    def doubts(self, namespace: str | None) -> list[Doubt]:
        """The unresolved doubts about a namespace; with None, about any namespace."""
        self._doubts = {
            at: doubt for at, doubt in self._doubts.items() if self._is_unresolved(doubt)
        }
        found = [doubt for at, doubt in self._doubts.items() if Query(at).overlaps(namespace)]
        dropped = self._log.dropped
        return [*found, dropped] if dropped is not None and self._is_unresolved(dropped) else found

    def blocking(self, query: Query, up_to: float = math.inf) -> Iterator[tuple[str, Verdict]]:
        """The keys that could be in the query's answer and have an unmet expectation."""
        name = query.required("metadata.name")
        for namespace in list(self._unmet) if query.namespace is None else [query.namespace]:
            keys = (
                list(self._unmet.get(namespace, ())) if name is None else [key_of(name, namespace)]
            )
            for key in keys:
                if verdict := self._recheck(namespace, key, up_to):
                    yield key, verdict

    def awaits_event(self, sequence: int) -> bool:
        """Whether the entries up to `sequence` prove that the watch still owes an event."""
        self.update()
        return any(verdict is Verdict.BEHIND for _, verdict in self.blocking(Query(), sequence))

    def update(self) -> None:
        """Take in the entries that the log has gained."""
        if self._sequence == self._log.sequence:
            return
        for entry in self._log.since(self._sequence, self._cache.scope.namespace):
            if isinstance(entry, Listed):
                self._add_list(entry)
            elif isinstance(entry, Expectation):
                self._add(entry, entry.sequence)
            elif isinstance(entry, Doubt):
                self._doubts[entry.namespace] = entry
        self._sequence = self._log.sequence
        if sum(map(len, self._unmet.values())) > MOST_ENTRIES:
            self.prune()

    def changed(self, key: str) -> None:
        """Call after an event for this key: it may have undone an expectation that was met."""
        for expectation in self._log.to_recheck(key, self._cache.position):
            unmet = self._unmet.get(expectation.namespace, {}).get(key, ())
            is_unmet = any(each.expectation.sequence == expectation.sequence for each in unmet)
            has_replaced_others = expectation.blocks_from < expectation.sequence
            if has_replaced_others or (expectation.sequence <= self._sequence and not is_unmet):
                # Reads that began before this expectation may depend on older ones that it has
                # replaced. The barrier no longer knows which reads, so it blocks every read.
                self._add(expectation, blocks_from=0)

    def relisted(self) -> None:
        """Call after a relist. The list may predate some entries, so all are checked again."""
        self._unmet, self._sequence, self._compared_at = {}, 0, -math.inf

    def prune(self) -> None:
        """Forget what has been met or passed since. Call when the freshness has advanced."""
        self._log.note_current(self._cache, self._freshness.current_as_of)
        for _ in self.blocking(Query()):
            pass

    def _add(self, new: Expectation, blocks_from: int) -> None:
        earlier = self._unmet.get(new.namespace, {}).get(new.key, [])
        if any(
            e.expectation.sequence == new.sequence and e.blocks_from <= blocks_from for e in earlier
        ):
            return  # A recheck, of an expectation that blocks these reads already.
        if earlier and new.is_conclusive(self._cache.scope):
            # It says exactly what the cache should hold, so it replaces the earlier expectations
            # that no event is sure to meet, and blocks their reads. Those that are only BEHIND
            # stay, since their events come first and release their reads sooner.
            answered = [
                each
                for each in earlier
                if new.is_later_than(each.expectation)
                and self._check(each.expectation) > Verdict.BEHIND
            ]
            blocks_from = min([blocks_from, *(each.blocks_from for each in answered)])
            earlier = [each for each in earlier if each not in answered]
        unmet = [_Unmet(new, blocks_from)] if self._check(new) else []
        self._set_unmet(new.namespace, new.key, earlier + unmet)

    def _add_list(self, listed: Listed) -> None:
        scope = self._cache.scope
        if self._is_cache_past(listed):
            return
        # Reads that wait for a doubt's answer must also wait for what that answer shows.
        blocks_from = 0 if self.doubts(listed.namespace) else listed.sequence
        if listed.is_complete and listed.query.covers(scope):
            self._compared_at = max(self._compared_at, listed.sent)
        elif listed.is_complete and listed.query.covers(scope._replace(namespace=listed.namespace)):
            doubt = self._doubts.get(listed.namespace)
            if doubt is not None and listed.is_later_than(doubt):
                del self._doubts[listed.namespace]
        keys = {held.key for held in self._cache.select(listed.query, keys=listed.keys)}
        namespace = listed.namespace or scope.namespace
        for by_namespace in (listed.by_namespace, self._unmet):
            for each in by_namespace if namespace is None else [namespace]:
                keys.update(by_namespace.get(each, ()))
        for key in keys:
            if (expectation := listed.about(key)) is not None:
                self._add(expectation, blocks_from)

    def _recheck(self, namespace: str | None, key: str, up_to: float) -> Verdict:
        """Drop a key's met expectations, and give the worst verdict of those that block."""
        kept, worst = [], Verdict.MET
        for each in self._unmet.get(namespace, {}).get(key, ()):
            if verdict := self._check(each.expectation):
                kept.append(each)
                worst = max(worst, verdict) if each.blocks_from <= up_to else worst
        self._set_unmet(namespace, key, kept)
        return worst

    def _set_unmet(self, namespace: str | None, key: str, unmet: list[_Unmet]) -> None:
        if unmet:
            self._unmet.setdefault(namespace, {})[key] = unmet
        elif (keys := self._unmet.get(namespace)) and keys.pop(key, None) and not keys:
            del self._unmet[namespace]

    def _check(self, expectation: Expectation) -> Verdict:
        return Verdict.MET if self._is_cache_past(expectation) else expectation.check(self._cache)

    def _is_unresolved(self, doubt: Doubt) -> bool:
        return self._compared_at <= doubt.learned and not self._is_cache_past(doubt)

    def _is_cache_past(self, entry: Observation) -> bool:
        """Whether the cache's version or freshness alone proves that it reflects the entry."""
        return (
            entry.met_at_version <= self._cache.position
            or entry.learned < self._freshness.current_as_of
        )
