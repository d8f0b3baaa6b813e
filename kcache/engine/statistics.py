"""A snapshot of what a client has done, and of its health."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from kcache.engine.reads import Read, Reason
from kcache.informers.statistics import InformerStatistics
from kcache.transport.statistics import TransportStatistics
from kcache.transport.traffic import Traffic, resource_name


@dataclass(frozen=True, slots=True, kw_only=True)
class Statistics(TransportStatistics):
    """What `statistics()` gives. Totals only rise."""

    hits: int
    """Drop-in gets and lists that a cache answered."""
    live_reads: Mapping[str, int]
    """Those that went to the server, by reason."""
    watch_hits: int = 0
    """The program's watches that a cache served."""
    live_watches: Mapping[str, int] = field(default_factory=dict)
    """Those that went to the server, by reason."""
    informers: tuple[InformerStatistics, ...]
    """The health of each of kcache's own watches."""
    traffic: Mapping[str, Traffic] = field(default_factory=dict)
    """The requests and bytes that kcache has saved and spent, by resource."""

    @property
    def ready(self) -> bool:
        """For a readiness probe: every cache that the program asked for is synced and fresh."""
        return all(informer.fresh or informer.automatic for informer in self.informers)


class ReadCounters:
    """Where the program's gets, lists and watches were answered."""

    def __init__(self) -> None:
        self.hits = self.watch_hits = 0
        self._live: Counter[tuple[str, str, bool]] = Counter()

    def note_live(self, read: Read, reason: Reason) -> None:
        self._live[resource_name(read.target), reason, read.is_watch] += 1

    # These may be called from any thread, so each begins with a copy, which is atomic.

    def by_reason(self, *, of_watches: bool) -> Mapping[str, int]:
        totals: Counter[str] = Counter()
        for (_, reason, is_watch), count in dict(self._live).items():
            if is_watch is of_watches:
                totals[reason] += count
        return MappingProxyType(dict(totals))

    def by_resource_and_reason(self) -> Mapping[tuple[str, str], int]:
        totals: Counter[tuple[str, str]] = Counter()
        for (resource, reason, _), count in dict(self._live).items():
            totals[resource, reason] += count
        return totals
