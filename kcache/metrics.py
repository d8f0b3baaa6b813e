"""A Prometheus collector over the `statistics()` of clients, controllers, drainers and more."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, cast
from urllib.parse import urlsplit

try:
    from prometheus_client import registry
    from prometheus_client.metrics_core import Metric
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "kcache.metrics needs prometheus-client, which the extra `metrics` installs",
        name=error.name,
    ) from error

import kcache
from kcache import InformerStatistics, Statistics
from kcache.util.checks import check_count
from kcache.util.durations import Durations

if TYPE_CHECKING:
    # At run time these load on first use, since they need kubernetes-asyncio and clients need not.
    import kcache.controller
    import kcache.drain

__all__ = ["Collector"]


class _Reporter(Protocol):
    """Anything with statistics. Their type says what it is."""

    def statistics(self) -> Any: ...


class _Client(Protocol):
    """The kcache client of any client library."""

    @property
    def configuration(self) -> Any: ...
    def statistics(self) -> Statistics: ...


Source = _Reporter | Mapping[str, _Client]

_OTHER = "(other)"
_INFORMER_TOTALS = ("lists", "watches", "events", "errors", "callback_errors")
_HELP = {
    "rest_client_requests_total": "HTTP requests, retries included.",
    "rest_client_request_duration_seconds": "How long requests took, streams excepted.",
    "rest_client_rate_limiter_duration_seconds": "How long they first waited in the client.",
    "rest_client_request_retries_total": "Requests that were sent again.",
    "kcache_retries_exhausted_total": "Requests that failed with no retries left.",
    "kcache_cache_hits_total": "Gets and lists that a cache answered.",
    "kcache_live_reads_total": "Gets and lists that went to the server.",
    "kcache_watch_hits_total": "The program's watches that a cache served.",
    "kcache_live_watches_total": "The program's watches that went to the server.",
    "kcache_ready": "Whether every cache that the program asked for is synced and fresh.",
    "kcache_cluster_healthy": "Whether a cluster of a fleet passes its health checks.",
    "kcache_informers": "Lists-and-watches that are open.",
    "kcache_informers_stale": "Those that have not synced, or are not fresh.",
    "kcache_informer_objects": "Objects in caches.",
    "kcache_informer_bytes": "Roughly the memory that caches take.",
    "kcache_informer_staleness_seconds": "How old the data of the stalest cache may be.",
    "kcache_informer_handler_backlog": "Changes that wait for handlers.",
    "kcache_informer_seconds_since_contact": "The longest that a cache has gone without word.",
    "kcache_informer_lists_total": "Whole lists received.",
    "kcache_informer_watches_total": "Watches started.",
    "kcache_informer_events_total": "Watch events received.",
    "kcache_informer_errors_total": "Lists and watches that failed.",
    "kcache_informer_callback_errors_total": "Exceptions from handlers, indexes and transforms.",
    "kcache_throttle_limit": "How many requests may be in flight.",
    "kcache_throttle_rate": "How many requests may start each second, while that is limited.",
    "kcache_throttle_in_flight": "Requests in flight.",
    "kcache_throttle_queued": "Requests that wait in the throttle.",
    "kcache_throttle_refusals_total": "Replies that said the server is overloaded.",
    "kcache_throttle_wait_seconds_total": "Time that requests waited in the throttle.",
    "kcache_writes_total": "Writes that the server accepted.",
    "kcache_write_bytes_total": "The size of those writes' bodies.",
    "kcache_written_object_bytes_total": "The size of the objects that they stored.",
    "kcache_write_budget_queued": "Writes that wait for a budget.",
    "kcache_write_budget_rejected_total": "Writes that found a budget's queue full.",
    "kcache_write_budget_wait_seconds_total": "Time that writes waited for budgets.",
    "kcache_load_quota_changes_per_second": "The load that a quota sees, whoever causes it.",
    "kcache_load_quota_changes_per_create": "How many changes each created object leads to.",
    "kcache_load_quota_active": "Unfinished objects that a quota counts.",
    "kcache_load_quota_waiting": "Creates that wait for a quota.",
    "kcache_load_quota_failing": "1 while a quota holds creates because it cannot see the load.",
    "workqueue_depth": "Keys that are due and wait for a worker.",
    "workqueue_adds_total": "Times that a key became due.",
    "workqueue_retries_total": "Times that a key was put into backoff.",
    "workqueue_queue_duration_seconds": "How long keys waited for a worker.",
    "workqueue_work_duration_seconds": "How long the work on keys took.",
    "workqueue_unfinished_work_seconds": "Time spent so far on the keys that are running.",
    "workqueue_longest_running_processor_seconds": "The longest of those times.",
    "controller_runtime_reconcile_total": "Finished reconciles.",
    "controller_runtime_reconcile_errors_total": "Reconciles that raised or timed out.",
    "controller_runtime_reconcile_timeouts_total": "Reconciles that timed out.",
    "controller_runtime_reconcile_time_seconds": "How long reconciles took.",
    "controller_runtime_max_concurrent_reconciles": "How many reconciles may run at once.",
    "controller_runtime_active_workers": "Reconciles that are running.",
    "leader_election_master_status": "1 on the leader, 0 on a standby.",
    "kcache_leader_election_terms_total": "Times that this replica began to lead.",
    "kcache_drains_running": "Drains that are under way.",
    "kcache_drains_total": "Drains that have ended.",
    "kcache_drain_duration_seconds": "How long those took.",
    "kcache_drain_evictions_total": "Evictions and deletes of pods that drains sent.",
    "kcache_drain_blocked_pods": "Pods that running drains are waiting for.",
}
_HISTOGRAMS = {
    "rest_client_request_duration_seconds",
    "rest_client_rate_limiter_duration_seconds",
    "workqueue_queue_duration_seconds",
    "workqueue_work_duration_seconds",
    "controller_runtime_reconcile_time_seconds",
    "kcache_drain_duration_seconds",
}
# Where series that have equal labels are not to be added up.
_MERGES = {
    "kcache_ready": min,
    "kcache_cluster_healthy": min,
    "kcache_informer_seconds_since_contact": max,
    "kcache_informer_staleness_seconds": max,
    "kcache_load_quota_changes_per_second": max,
    "kcache_load_quota_changes_per_create": max,
    "kcache_load_quota_active": max,
    "kcache_load_quota_failing": max,
    "workqueue_longest_running_processor_seconds": max,
    "leader_election_master_status": max,
}


class Collector(registry.Collector):
    """Register one with prometheus-client. It reads its sources at each scrape, from any thread.

    Args:
        sources: Clients, fleets, dicts of clients by name, controllers, queues, elections and
            drainers.
        max_resources: How many values the label `resource` may take, besides `(other)`.
    """

    def __init__(self, *sources: Source, max_resources: int = 100) -> None:
        check_count("max_resources", max_resources, least=0)
        self._max_resources = max_resources
        self._sources: tuple[Source, ...] = ()
        self._resources: set[str] = set()
        self._histories = weakref.WeakKeyDictionary[_Client, _History]()
        self._lock = threading.Lock()
        for source in sources:
            self.add(source)

    def add(self, source: Source) -> None:
        if isinstance(source, Mapping):
            known = all(isinstance(_statistics(api), Statistics) for api in source.values())
        else:
            now = _statistics(source)
            known = isinstance(now, Statistics) or type(now) in _collectors()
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
        return map(_family, _HELP)

    def collect(self) -> Iterator[Metric]:
        scrape = _Scrape()
        with self._lock:
            for source in self._sources:
                if isinstance(source, Mapping):
                    self._collect_clusters(scrape, source)
                elif isinstance(now := source.statistics(), Statistics):
                    self._collect_client(scrape, cast(_Client, source), now, "")
                else:
                    _collectors()[type(now)](scrape, now)
        return scrape.families()

    def _collect_clusters(self, scrape: _Scrape, clusters: Mapping[str, _Client]) -> None:
        unhealthy = getattr(clusters, "unhealthy", None)
        for name in list(clusters):
            if (api := clusters.get(name)) is not None:  # It may have left just now.
                self._collect_client(scrape, api, api.statistics(), name)
                if unhealthy is not None:
                    scrape.put("kcache_cluster_healthy", {"cluster": name}, name not in unhealthy)

    def _collect_client(self, scrape: _Scrape, api: _Client, now: Statistics, cluster: str) -> None:
        host = urlsplit(api.configuration.host or "").netloc.rpartition("@")[2]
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


class _Scrape:
    """Merges samples that have equal labels, since Prometheus rejects a scrape with duplicates."""

    def __init__(self) -> None:
        self._samples: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}

    def put(self, name: str, labels: dict[str, str], value: float | None, suffix: str = "") -> None:
        if value is None:
            return
        samples = self._samples.setdefault(name, {})
        key = name + suffix, tuple((label, text) for label, text in labels.items() if text)
        merge: Any = _MERGES.get(name, sum)
        samples[key] = merge((samples[key], value)) if key in samples else value

    def put_durations(self, name: str, labels: dict[str, str], durations: Durations) -> None:
        for bound, count in durations.at_most.items():
            self.put(name, labels | {"le": floatToGoString(bound)}, count, "_bucket")  # type: ignore[no-untyped-call]
        self.put(name, labels, durations.count, "_count")
        self.put(name, labels, durations.seconds, "_sum")

    def families(self) -> Iterator[Metric]:
        for name, samples in self._samples.items():
            family = _family(name)
            for (sample, labels), value in samples.items():
                family.add_sample(sample, dict(labels), float(value))
            yield family


def _family(name: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "histogram" if name in _HISTOGRAMS else "gauge"
    return Metric(name.removesuffix("_total"), _HELP[name], kind)


def _statistics(source: object) -> object:
    method = getattr(source, "statistics", None)
    return method() if callable(method) else None


def _collectors() -> dict[type, Callable[[_Scrape, Any], None]]:
    """For the sources other than clients, by the type of their statistics."""
    return {
        kcache.controller.ControllerStatistics: _collect_controller,
        kcache.controller.QueueStatistics: _collect_queue,
        kcache.controller.ElectionStatistics: _collect_election,
        kcache.drain.DrainStatistics: _collect_drainer,
    }


def _collect_requests(scrape: _Scrape, now: Statistics, labels: dict[str, str]) -> None:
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


def _collect_queue(
    scrape: _Scrape, queue: kcache.controller.QueueStatistics, *, controller: str = ""
) -> None:
    labels = {"name": queue.name, "controller": controller}
    scrape.put("workqueue_depth", labels, queue.depth)
    scrape.put("workqueue_adds_total", labels, queue.adds)
    scrape.put("workqueue_retries_total", labels, queue.retries)
    scrape.put("workqueue_unfinished_work_seconds", labels, queue.unfinished_seconds)
    scrape.put("workqueue_longest_running_processor_seconds", labels, queue.longest_running_seconds)
    scrape.put_durations("workqueue_queue_duration_seconds", labels, queue.waited)
    scrape.put_durations("workqueue_work_duration_seconds", labels, queue.worked)


def _collect_election(scrape: _Scrape, now: kcache.controller.ElectionStatistics) -> None:
    scrape.put("leader_election_master_status", {"name": now.name}, now.is_leader)
    scrape.put("kcache_leader_election_terms_total", {"name": now.name}, now.terms)


def _collect_drainer(scrape: _Scrape, now: kcache.drain.DrainStatistics) -> None:
    scrape.put("kcache_drains_running", {}, now.running)
    scrape.put_durations("kcache_drain_duration_seconds", {}, now.durations)
    for result, count in now.results.items():
        scrape.put("kcache_drains_total", {"result": result}, count)
    for outcome, count in now.evictions.items():
        scrape.put("kcache_drain_evictions_total", {"outcome": outcome}, count)
    for pods in now.blocked.values():
        for reason in pods.values():
            scrape.put("kcache_drain_blocked_pods", {"reason": reason.code}, 1)


def _collect_controller(scrape: _Scrape, now: kcache.controller.ControllerStatistics) -> None:
    labels = {"controller": now.name}
    _collect_queue(scrape, now.queue, controller=now.name)
    for result, count in now.results.items():
        scrape.put("controller_runtime_reconcile_total", labels | {"result": result}, count)
    scrape.put("controller_runtime_reconcile_errors_total", labels, now.results["error"])
    scrape.put("controller_runtime_reconcile_timeouts_total", labels, now.timeouts)
    scrape.put("controller_runtime_max_concurrent_reconciles", labels, now.workers)
    scrape.put("controller_runtime_active_workers", labels, now.queue.running)
    scrape.put_durations("controller_runtime_reconcile_time_seconds", labels, now.queue.worked)
