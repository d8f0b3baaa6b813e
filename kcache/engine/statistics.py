"""A snapshot of what a client has done, and of its health."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from kcache.informers.statistics import InformerStatistics
from kcache.transport.statistics import TransportStatistics
from kcache.transport.traffic import Traffic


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
