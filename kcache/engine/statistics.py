"""A snapshot of what a client has done, and of its health."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kcache.informers.statistics import InformerStatistics
from kcache.transport.statistics import TransportStatistics


@dataclass(frozen=True, slots=True, kw_only=True)
class Statistics(TransportStatistics):
    hits: int
    """Drop-in gets and lists that a cache answered."""
    live_reads: Mapping[str, int]
    """Those that went to the server, by reason."""
    informers: tuple[InformerStatistics, ...]

    @property
    def ready(self) -> bool:
        """For a readiness probe: every cache that the program asked for is synced and fresh."""
        return all(informer.fresh or informer.automatic for informer in self.informers)
