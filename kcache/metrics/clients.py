"""The metrics of clients: their requests, writes and informers."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import urlsplit

from kcache import InformerStatistics, Statistics
from kcache.metrics.scrape import Scrape

_OTHER = "(other)"
_INFORMER_TOTALS = ("lists", "watches", "events", "errors", "callback_errors")


class Client(Protocol):
    """The kcache client of any client library, or the module `kcache` for the installed ones."""

    def statistics(self) -> Statistics: ...


class ClientMetrics:
    """Collects from any number of clients, and keeps the label `resource` to so many values."""

    def __init__(self, max_resources: int) -> None:
        self._max_resources = max_resources
        self._resources: set[str] = set()
        self._histories = weakref.WeakKeyDictionary[Client, _History]()

    def collect_clusters(self, scrape: Scrape, clusters: Mapping[str, Client]) -> None:
        unhealthy = getattr(clusters, "unhealthy", None)
        for name in list(clusters):
            if (api := clusters.get(name)) is not None:  # It may have left just now.
                self.collect(scrape, api, api.statistics(), name)
                if unhealthy is not None:
                    scrape.put("kcache_cluster_healthy", {"cluster": name}, name not in unhealthy)

    def collect(self, scrape: Scrape, api: Client, now: Statistics, cluster: str) -> None:
        url = api.configuration.host if hasattr(api, "configuration") else ""
        host = urlsplit(url or "").netloc.rpartition("@")[2]
        labels = {"cluster": cluster, "host": host}
        _collect_requests(scrape, now, labels)
        for resource, cost in now.writes.by_resource.items():
            written = labels | {"resource": self._bounded(resource)}
            scrape.put("kcache_writes_total", written, cost.writes)
            scrape.put("kcache_write_bytes_total", written, cost.bytes)
            scrape.put("kcache_written_object_bytes_total", written, cost.object_bytes)
        for quota in now.writes.quotas:
            named = labels | {"quota": quota.name}
            for field in "changes_per_second", "changes_per_create", "active", "waiting":
                scrape.put(f"kcache_load_quota_{field}", named, getattr(quota, field))
            scrape.put("kcache_load_quota_failing", named, quota.problem is not None)
        history = self._histories.setdefault(api, _History())
        history.advance([(self._bounded(each.resource), each) for each in now.informers])
        for (resource, total), count in history.totals.items():
            scrape.put(f"kcache_informer_{total}_total", labels | {"resource": resource}, count)
        for informer in now.informers:
            watched = labels | {"resource": self._bounded(informer.resource)}
            scrape.put("kcache_informers", watched, 1)
            scrape.put("kcache_informers_stale", watched, not informer.fresh)
            scrape.put("kcache_informer_objects", watched, informer.objects)
            scrape.put("kcache_informer_bytes", watched, informer.bytes)
            scrape.put("kcache_informer_staleness_seconds", watched, informer.staleness)
            scrape.put("kcache_informer_handler_backlog", watched, informer.handler_backlog)
            silence = informer.seconds_since_contact
            scrape.put("kcache_informer_seconds_since_contact", watched, silence)

    def _bounded(self, resource: str) -> str:
        if len(self._resources) < self._max_resources:
            self._resources.add(resource)
        return resource if resource in self._resources else _OTHER


class _History:
    """Keeps counters from falling when an informer closes, which would read as a burst."""

    def __init__(self) -> None:
        self.totals: Counter[tuple[str, str]] = Counter()
        self._last: Counter[tuple[str, str, str, str]] = Counter()

    def advance(self, informers: list[tuple[str, InformerStatistics]]) -> None:
        current: Counter[tuple[str, str, str, str]] = Counter()
        for label, informer in informers:
            for total in _INFORMER_TOTALS:
                current[label, total, informer.resource, informer.scope] += getattr(informer, total)
        for key, count in current.items():
            self.totals[key[:2]] += max(count - self._last[key], 0)
        self._last = current


def _collect_requests(scrape: Scrape, now: Statistics, labels: dict[str, str]) -> None:
    for method, by_status in now.requests.by_method.items():
        for status, count in by_status.items():
            outcome = {"code": str(status or "<error>"), "method": method}
            scrape.put("rest_client_requests_total", labels | outcome, count)
    for name, by_method in (
        ("rest_client_request_duration_seconds", now.requests.latency),
        ("rest_client_rate_limiter_duration_seconds", now.requests.held_back),
    ):
        for method, durations in by_method.items():
            scrape.put_durations(name, labels | {"verb": method}, durations)
    for reason, count in now.retries.by_reason.items():
        scrape.put("rest_client_request_retries_total", labels | {"reason": reason}, count)
    for reason, count in now.live_reads.items():
        scrape.put("kcache_live_reads_total", labels | {"reason": reason}, count)
    for reason, count in now.live_watches.items():
        scrape.put("kcache_live_watches_total", labels | {"reason": reason}, count)
    for name, value in {
        "kcache_retries_exhausted_total": now.retries.exhausted,
        "kcache_cache_hits_total": now.hits,
        "kcache_watch_hits_total": now.watch_hits,
        "kcache_ready": now.ready,
        "kcache_throttle_limit": now.throttle.limit,
        "kcache_throttle_rate": now.throttle.rate,
        "kcache_throttle_in_flight": now.throttle.in_flight,
        "kcache_throttle_queued": now.throttle.queued,
        "kcache_throttle_refusals_total": now.throttle.refusals,
        "kcache_throttle_wait_seconds_total": now.throttle.seconds_waited,
        "kcache_write_budget_queued": now.writes.queued,
        "kcache_write_budget_rejected_total": now.writes.rejected,
        "kcache_write_budget_wait_seconds_total": now.writes.seconds_waited,
    }.items():
        scrape.put(name, labels, value)
