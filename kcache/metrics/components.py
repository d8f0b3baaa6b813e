"""The metrics of controllers, queues, elections and drainers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import kcache
from kcache.metrics.scrape import Scrape

if TYPE_CHECKING:
    # At run time these load on first use, since they need kubernetes-asyncio and clients need not.
    import kcache.controller
    import kcache.drain


def collectors() -> dict[type, Callable[[Scrape, Any], None]]:
    """For the sources other than clients, by the type of their statistics."""
    return {
        kcache.controller.ControllerStatistics: _collect_controller,
        kcache.controller.QueueStatistics: _collect_queue,
        kcache.controller.ElectionStatistics: _collect_election,
        kcache.drain.DrainStatistics: _collect_drainer,
    }


def _collect_queue(
    scrape: Scrape, queue: kcache.controller.QueueStatistics, *, controller: str = ""
) -> None:
    labels = {"name": queue.name, "controller": controller}
    scrape.put("workqueue_depth", labels, queue.depth)
    scrape.put("workqueue_adds_total", labels, queue.adds)
    scrape.put("workqueue_retries_total", labels, queue.retries)
    scrape.put("workqueue_unfinished_work_seconds", labels, queue.unfinished_seconds)
    scrape.put("workqueue_longest_running_processor_seconds", labels, queue.longest_running_seconds)
    scrape.put_durations("workqueue_queue_duration_seconds", labels, queue.waited)
    scrape.put_durations("workqueue_work_duration_seconds", labels, queue.worked)


def _collect_election(scrape: Scrape, now: kcache.controller.ElectionStatistics) -> None:
    scrape.put("leader_election_master_status", {"name": now.name}, now.is_leader)
    scrape.put("kcache_leader_election_terms_total", {"name": now.name}, now.terms)


def _collect_drainer(scrape: Scrape, now: kcache.drain.DrainStatistics) -> None:
    scrape.put("kcache_drains_running", {}, now.running)
    scrape.put_durations("kcache_drain_duration_seconds", {}, now.durations)
    for result, count in now.results.items():
        scrape.put("kcache_drains_total", {"result": result}, count)
    for outcome, count in now.evictions.items():
        scrape.put("kcache_drain_evictions_total", {"outcome": outcome}, count)
    for pods in now.blocked.values():
        for reason in pods.values():
            scrape.put("kcache_drain_blocked_pods", {"reason": reason.code}, 1)


def _collect_controller(scrape: Scrape, now: kcache.controller.ControllerStatistics) -> None:
    labels = {"controller": now.name}
    _collect_queue(scrape, now.queue, controller=now.name)
    for result, count in now.results.items():
        scrape.put("controller_runtime_reconcile_total", labels | {"result": result}, count)
    scrape.put("controller_runtime_reconcile_errors_total", labels, now.results["error"])
    scrape.put("controller_runtime_reconcile_timeouts_total", labels, now.timeouts)
    scrape.put("controller_runtime_max_concurrent_reconciles", labels, now.workers)
    scrape.put("controller_runtime_active_workers", labels, now.queue.running)
    scrape.put_durations("controller_runtime_reconcile_time_seconds", labels, now.queue.worked)
