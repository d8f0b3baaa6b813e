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
    holds_from: int
    """Reads that began at this sequence or later wait for it."""


class ReadBarrier:
    """Holds back the reads of one cache that would show something older than the client knows.

    A read notes the log's sequence as it begins, and is held only by entries up to that. A program
    that never stops writing would otherwise never get to read.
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
        return self._freshness.listed_at < self._log.rewound_at

    def is_open(self, query: Query, began: float = math.inf) -> bool:
        self.update()
        if self.needs_relist:
            return False
        if not (self._unmet or self._doubts or self._log.dropped):
            return True
        return not (self.doubts(query.namespace) or any(self.blocking(query, began)))

    def doubts(self, namespace: str | None) -> list[Doubt]:
        """Those that concern a namespace, or any for None. Only a whole list answers them."""
        self._doubts = {at: doubt for at, doubt in self._doubts.items() if self._stands(doubt)}
        found = [doubt for at, doubt in self._doubts.items() if _overlap(at, namespace)]
        dropped = self._log.dropped
        return [*found, dropped] if dropped is not None and self._stands(dropped) else found

    def blocking(self, query: Query, began: float = math.inf) -> Iterator[tuple[str, Verdict]]:
        """The keys that could be in the query's answer and have an unmet expectation."""
        name = query.required("metadata.name")
        for namespace in list(self._unmet) if query.namespace is None else [query.namespace]:
            keys = (
                list(self._unmet.get(namespace, ())) if name is None else [key_of(name, namespace)]
            )
            for key in keys:
                if verdict := self._review(namespace, key, began):
                    yield key, verdict

    def lacks(self, sequence: int) -> bool:
        """Whether a change is outstanding that the watch must bring, by the entries up to this."""
        self.update()
        return any(verdict is Verdict.BEHIND for _, verdict in self.blocking(Query(), sequence))

    def update(self) -> None:
        """Take in the entries that the log has gained."""
        if self._sequence == self._log.sequence:
            return
        entries, self._sequence = self._log.since(self._sequence, self._cache.scope.namespace)
        for entry in entries:
            if isinstance(entry, Listed):
                self._take_list(entry)
            elif isinstance(entry, Expectation):
                self._take(entry, entry.sequence)
            elif isinstance(entry, Doubt):
                self._doubts[entry.namespace] = entry
        if sum(map(len, self._unmet.values())) > MOST_ENTRIES:
            self.prune()

    def changed(self, key: str) -> None:
        """Call when an event has changed what the cache holds under a key."""
        for expectation in self._log.contradictable(key, self._cache.position):
            unmet = self._unmet.get(expectation.namespace, {}).get(key, ())
            is_unmet = any(each.expectation.sequence == expectation.sequence for each in unmet)
            has_replaced_others = expectation.holds_from < expectation.sequence
            if has_replaced_others or (expectation.sequence <= self._sequence and not is_unmet):
                # What was met may have answered a question for which earlier reads were waiting.
                self._take(expectation, holds_from=0)

    def relisted(self) -> None:
        """Call when a list has replaced the content. It may be older than some entries."""
        self._unmet, self._sequence, self._compared_at = {}, 0, -math.inf

    def prune(self) -> None:
        """Forget what has been met or passed since. Call when the freshness has advanced."""
        self._log.note_current(self._cache, self._freshness.current_as_of)
        for _ in self.blocking(Query()):
            pass

    def _take(self, new: Expectation, holds_from: int) -> None:
        earlier = self._unmet.get(new.namespace, {}).get(new.key, [])
        if any(
            e.expectation.sequence == new.sequence and e.holds_from <= holds_from for e in earlier
        ):
            return  # An event has sent the cache back to one that it has not met yet anyway.
        if earlier and new.is_conclusive(self._cache.scope):
            # It answers the open questions from before it, and reads that wait for those now wait
            # for it. What the watch is sure to bring is kept, since that will come sooner.
            answered = [
                each
                for each in earlier
                if new.is_later_than(each.expectation)
                and self._check(each.expectation) > Verdict.BEHIND
            ]
            holds_from = min([holds_from, *(each.holds_from for each in answered)])
            earlier = [each for each in earlier if each not in answered]
        unmet = [_Unmet(new, holds_from)] if self._check(new) else []
        self._keep(new.namespace, new.key, earlier + unmet)

    def _take_list(self, listed: Listed) -> None:
        scope = self._cache.scope
        if self._is_passed(listed):
            return
        # Reads that wait for a doubt's answer must also wait for what that answer shows.
        holds_from = 0 if self.doubts(listed.namespace) else listed.sequence
        if listed.is_whole and listed.query.covers(scope):
            self._compared_at = max(self._compared_at, listed.sent)
        elif listed.is_whole and listed.query.covers(scope._replace(namespace=listed.namespace)):
            doubt = self._doubts.get(listed.namespace)
            if doubt is not None and listed.is_later_than(doubt):
                del self._doubts[listed.namespace]
        keys = {held.key for held in self._cache.select(listed.query.within(scope))}
        namespace = listed.namespace or scope.namespace
        for by_namespace in (listed.by_namespace, self._unmet):
            for each in by_namespace if namespace is None else [namespace]:
                keys.update(by_namespace.get(each, ()))
        for key in keys:
            if (expectation := listed.about(key)) is not None:
                self._take(expectation, holds_from)

    def _review(self, namespace: str | None, key: str, began: float) -> Verdict:
        """Drop a key's met expectations, and give the worst verdict of those that hold the read."""
        kept, worst = [], Verdict.MET
        for each in self._unmet.get(namespace, {}).get(key, ()):
            if verdict := self._check(each.expectation):
                kept.append(each)
                worst = max(worst, verdict) if each.holds_from <= began else worst
        self._keep(namespace, key, kept)
        return worst

    def _keep(self, namespace: str | None, key: str, unmet: list[_Unmet]) -> None:
        if unmet:
            self._unmet.setdefault(namespace, {})[key] = unmet
        elif (keys := self._unmet.get(namespace)) and keys.pop(key, None) and not keys:
            del self._unmet[namespace]

    def _check(self, expectation: Expectation) -> Verdict:
        return Verdict.MET if self._is_passed(expectation) else expectation.check(self._cache)

    def _stands(self, doubt: Doubt) -> bool:
        return self._compared_at <= doubt.learned and not self._is_passed(doubt)

    def _is_passed(self, entry: Observation) -> bool:
        return (
            entry.settled_at <= self._cache.position
            or entry.learned < self._freshness.current_as_of
        )


def _overlap(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other
