"""Works out which pods a drain could remove now, and removes none."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import Counter

from kcache.drain.budgets import BudgetTracker
from kcache.drain.options import Options
from kcache.drain.pod_tracker import PodTracker, TrackedPod
from kcache.drain.progress import Progress
from kcache.drain.reports import DrainResult, Failure, Reason, count_pods
from kcache.drain.requests import Requests
from kcache.drain.wakeup import Wakeup
from kcache.util.tasks import cancel, start


class DryRun:
    """Sorts one node's pods into those that could go now and those that would have to wait."""

    def __init__(
        self, pods: PodTracker, budgets: BudgetTracker, options: Options, progress: Progress
    ) -> None:
        self._pods = pods
        self._budgets = budgets
        self._options = options
        self._progress = progress
        self._removable: tuple[str, ...] = ()

    async def run(self, requests: Requests, wakeup: Wakeup) -> None:
        """Mark the pods that would wait as blocked. A refusal by the server raises Failure."""
        options, entries = self._options, self._pods.to_evict()
        if options.dry_run == "server":
            removable = await self._ask_server(requests)
        else:
            removable = entries if options.disable_eviction else self._predict(wakeup)
        self._removable = tuple(entry.pod.key for entry in removable)
        for key in self._removable:
            self._progress.emit(options.removal, f"would be {options.removal}", pod=key)
        if options.dry_run == "server" and (refused := len(entries) - len(removable)) > 0:
            raise Failure("evictions_refused", f"the server would not let {count_pods(refused)} go")

    def amend(self, result: DrainResult) -> DrainResult:
        """The result, as if the pods that could go had gone."""
        keys = self._removable
        blocked = {pod: why for pod, why in result.blocked.items() if pod not in keys}
        evicted, deleted = ((), keys) if self._options.disable_eviction else (keys, ())
        return dataclasses.replace(result, evicted=evicted, deleted=deleted, blocked=blocked)

    def _predict(self, wakeup: Wakeup) -> list[TrackedPod]:
        """The pods that the cached budgets would let go together."""
        budgets, evictable, spent = self._budgets, [], Counter[str]()
        for entry in self._pods.to_evict():
            budget = next(iter(budgets.covering(entry.pod, entry.pod_budgets)), None)
            key = budget.key if budget and not budget.exempts(entry.pod) else ""
            if reason := budgets.why_blocked(entry.pod, entry.pod_budgets, wakeup, spent[key]):
                self._pods.block(entry, reason)
            else:
                spent[key] += 1
                evictable.append(entry)
        return evictable

    async def _ask_server(self, requests: Requests) -> list[TrackedPod]:
        """The pods that the server would let go, each on its own."""
        entries, accepted = self._pods.to_evict(), []
        tasks = [start(requests.remove(each.pod), f"remove pod {each.pod.key}") for each in entries]
        try:
            outcomes = await asyncio.gather(*tasks)
        finally:
            await cancel(*tasks)
        for entry, outcome in zip(entries, outcomes, strict=True):
            if outcome.kind in ("accepted", "gone"):
                accepted.append(entry)
            elif outcome.kind == "budget" or outcome.kind == "several_budgets":
                budgets = self._budgets.covering(entry.pod, entry.pod_budgets)
                keys = tuple(each.key for each in budgets)
                self._pods.block(entry, Reason(outcome.kind, outcome.message, keys))
            else:
                self._pods.block(entry, Reason("request_failed", outcome.message))
        return accepted
