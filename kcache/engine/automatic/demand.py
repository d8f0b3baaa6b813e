"""Counts the live reads of one resource, and tells which caches would serve them. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import TTLCache

from kcache.engine.options import Auto
from kcache.objects.queries import Query
from kcache.util import clock

# With more repeated reads than this in a namespace, or namespaces with some, one watch is better.
_WIDEN_ABOVE = 4
# Different reads are a weaker sign than repeats, so it takes this many times `after_reads`.
_DIFFERENT_READS = 6
# A program that renews a watch less often than this gains nothing from a cache in its place.
_WATCH_RENEWAL = 60.0
# A cache may take the base amount, plus this many times what the program reads of it.
_BASE_OBJECTS = 500
_BASE_BYTES = 16 * 1024 * 1024
_OVERFETCH_FACTOR = 50
_MOST_QUERIES = 20_000
_MOST_NAMESPACES = 4096
# The key of the tally of all reads. None is taken: it stands for reads that name no namespace.
_ALL_READS = "*"


class Candidate(NamedTuple):
    """A scope that is worth a cache, if it proves to be no larger than this."""

    scope: Query
    is_wide: bool
    """Whether it is a whole namespace or cluster, whose size is not known yet.

    Otherwise it is narrow: exactly the query of one repeated read.
    """
    max_objects: int
    max_list_bytes: int


@dataclass(slots=True)
class _Usage:
    """What is known of one query."""

    last_read: float
    successes: int = 0
    weight: int = 1
    """How many different reads it counts as."""
    objects: int = 1
    bytes: int = 0


class _Share(NamedTuple):
    """What one query has added to a tally, kept so that it can be subtracted again."""

    weight: int
    is_repeated: bool
    objects: int
    bytes: int


@dataclass(slots=True)
class _Tally:
    """Sums over the queries of a namespace, or of all, so that no read has to add them up."""

    weight: int = 0
    repeated: int = 0
    objects: int = 0
    bytes: int = 0
    namespaces: set[str | None] = field(default_factory=set)
    shares: dict[Query, _Share] = field(default_factory=dict)

    def update(self, query: Query, usage: _Usage | None) -> None:
        if (old := self.shares.pop(query, None)) is not None:
            self._add(old, sign=-1)
        if usage is not None and len(self.shares) < _MOST_QUERIES:
            share = _Share(usage.weight, usage.successes > 1, usage.objects, usage.bytes)
            self.shares[query] = share
            self._add(share, sign=1)
            self.namespaces.add(query.namespace)

    def _add(self, share: _Share, *, sign: int) -> None:
        self.weight += sign * share.weight
        self.repeated += sign * share.is_repeated
        self.objects += sign * share.objects
        self.bytes += sign * share.bytes


class Demand:
    """The recent reads of one resource that no cache covered."""

    def __init__(self, settings: Auto) -> None:
        self._settings = settings
        life = settings.idle_timeout
        self._usage: TTLCache[Query, _Usage] = TTLCache(_MOST_QUERIES, life)
        self._tallies: TTLCache[str | None, _Tally] = TTLCache(_MOST_NAMESPACES, life)
        """By namespace. Each starts afresh after its time, so that old reads drop out."""

    def note_read(self, query: Query, *, is_watch: bool, is_concurrent: bool) -> None:
        now = clock.now()
        usage = self._usage[query] = self._usage.get(query) or _Usage(now)
        if is_watch and now - usage.last_read > _WATCH_RENEWAL:
            usage.successes = 0
        # Watches and concurrent reads suggest a long-running program, which a cache will repay.
        weight = (2 if is_watch else 1) * (2 if is_concurrent else 1)
        usage.weight = max(usage.weight, weight)
        usage.last_read = now
        self._count(query, usage)

    def note_success(self, query: Query, size: tuple[int, int] | None) -> None:
        """`size` is that of the answer in objects and bytes, which a watch does not show."""
        if (usage := self._usage.get(query)) is not None:
            usage.successes += 1
            usage.objects, usage.bytes = size or (usage.objects, usage.bytes)
            self._count(query, usage)

    def note_failure(self, query: Query) -> None:
        """Forget a query that has never succeeded: errors come from the server, cache or not."""
        if (usage := self._usage.get(query)) is not None and not usage.successes:
            del self._usage[query]
            self._count(query, None)

    def candidates(self, query: Query, narrow_caches: list[Query]) -> Iterator[Candidate]:
        """The scopes that would serve this read and are worth a cache by now, the widest first."""
        if (usage := self._usage.get(query)) is None:
            return
        is_repeated = usage.successes >= self._settings.after_reads
        enough = self._settings.after_reads * _DIFFERENT_READS

        def is_worth_widening(tally: _Tally, cached: int) -> bool:
            repeated = max(tally.repeated, cached + 1)
            return tally.weight >= enough or (is_repeated and repeated > _WIDEN_ABOVE)

        everywhere, here = self._tally(_ALL_READS), self._tally(query.namespace)
        if len(everywhere.namespaces) > _WIDEN_ABOVE and is_worth_widening(
            everywhere, len(narrow_caches)
        ):
            yield self._wide(Query(), everywhere)
        if is_worth_widening(
            here, sum(each.namespace == query.namespace for each in narrow_caches)
        ):
            yield self._wide(Query(query.namespace), here)
        if is_repeated:
            yield Candidate(
                query, False, usage.objects, _BASE_BYTES + usage.bytes * _OVERFETCH_FACTOR
            )

    def _wide(self, scope: Query, tally: _Tally) -> Candidate:
        objects = min(_BASE_OBJECTS + tally.objects * _OVERFETCH_FACTOR, self._settings.max_objects)
        return Candidate(scope, True, objects, _BASE_BYTES + tally.bytes * _OVERFETCH_FACTOR)

    def _count(self, query: Query, usage: _Usage | None) -> None:
        self._tally(_ALL_READS).update(query, usage)
        self._tally(query.namespace).update(query, usage)

    def _tally(self, namespace: str | None) -> _Tally:
        if (tally := self._tallies.get(namespace)) is None:
            tally = self._tallies[namespace] = _Tally()
        return tally
