"""What a program registers with prometheus-client."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, cast

from prometheus_client import registry
from prometheus_client.metrics_core import Metric

from kcache import Statistics
from kcache.metrics.clients import Client, ClientMetrics
from kcache.metrics.components import collectors
from kcache.metrics.names import HELP, family_of
from kcache.metrics.scrape import Scrape
from kcache.util.checks import check_count


class _Reporter(Protocol):
    """Anything with statistics. Their type says what it is."""

    def statistics(self) -> Any: ...


Source = _Reporter | Mapping[str, Client]


class Collector(registry.Collector):
    """Register one with prometheus-client. It reads its sources at each scrape, from any thread.

    Use one for a registry. Sources with equal labels are added up; to tell the clients of one
    server apart, pass a dict of them, whose keys become `cluster`. No label holds a namespace, a
    selector or an object's name, except that `quota` describes a quota's settings. The labels are:

    - For clients, `host`, and in a fleet `cluster`. Requests add `code` and `method`, their
      durations `verb`, retries and live reads `reason`, informers and writes `resource`, and quotas
      `quota`.
    - For queues, `name` and `controller`. For reconciles, `controller`, and on their total
      `result`. For elections, `name`.
    - For drains, `result` on their total, `outcome` on evictions, and `reason` on blocked pods.

    Histogram buckets run from 1 ms to 30 minutes. What an informer does between its last scrape and
    its closing is not counted.

    Args:
        sources: Clients, fleets, dicts of clients by name, controllers, queues, elections and
            drainers. The module `kcache` stands for the clients that `install` or `KCACHE` serves.
        max_resources: How many values the label `resource` may take, besides `(other)`.
    """

    def __init__(self, *sources: Source, max_resources: int = 100) -> None:
        check_count("max_resources", max_resources, least=0)
        self._clients = ClientMetrics(max_resources)
        self._sources: tuple[Source, ...] = ()
        self._lock = threading.Lock()
        for source in sources:
            self.add(source)

    def add(self, source: Source) -> None:
        if isinstance(source, Mapping):
            known = all(isinstance(_statistics(api), Statistics) for api in source.values())
        else:
            now = _statistics(source)
            known = isinstance(now, Statistics) or type(now) in collectors()
        if not known:
            raise TypeError(
                "metrics come from a kcache client, a Fleet, a dict of clients, a Controller, a"
                f" WorkQueue, a LeaderElection or a Drainer, not from this {type(source).__name__}"
            )
        self.remove(source)
        self._sources = (*self._sources, source)

    def remove(self, source: Source) -> None:
        self._sources = tuple(other for other in self._sources if other is not source)

    def describe(self) -> Iterator[Metric]:
        """Lets a registry refuse a second collector, whose names would clash with these."""
        return map(family_of, HELP)

    def collect(self) -> Iterator[Metric]:
        scrape = Scrape()
        with self._lock:
            for source in self._sources:
                if isinstance(source, Mapping):
                    self._clients.collect_clusters(scrape, source)
                elif isinstance(now := source.statistics(), Statistics):
                    self._clients.collect(scrape, cast(Client, source), now, "")
                else:
                    collectors()[type(now)](scrape, now)
        return scrape.families()


def _statistics(source: object) -> object:
    method = getattr(source, "statistics", None)
    return method() if callable(method) else None
