"""Every metric's name, help text and type."""

from __future__ import annotations

from prometheus_client.metrics_core import Metric

HELP = {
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
MERGES = {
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


def family_of(name: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "histogram" if name in _HISTOGRAMS else "gauge"
    return Metric(name.removesuffix("_total"), HELP[name], kind)
