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

    async def removable(self, requests: Requests, wakeup: Wakeup) -> list[TrackedPod]:
        """The pods that could go now. The others are marked as blocked."""
        if self._options.dry_run == "server":
            return await self._ask_server(requests)
        if self._options.disable_eviction:
            return self._pods.to_evict()
        return self._predict(wakeup)

    def report(self, removable: list[TrackedPod], result: DrainResult) -> DrainResult:
        """The result, as if those pods had been removed."""
        keys, removal = tuple(entry.pod.key for entry in removable), self._options.removal
        for key in keys:
            self._progress.emit(removal, f"would be {removal}", pod=key)
        blocked = {pod: why for pod, why in result.blocked.items() if pod not in keys}
        evicted, deleted = (keys, ()) if removal == "evicted" else ((), keys)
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
        """Fails unless the server would let every pod go, each on its own."""
        entries, refused = self._pods.to_evict(), 0
        tasks = [start(requests.remove(each.pod), f"remove pod {each.pod.key}") for each in entries]
        try:
            outcomes = await asyncio.gather(*tasks)
        finally:
            await cancel(*tasks)
        for entry, outcome in zip(entries, outcomes, strict=True):
            if outcome.kind in ("accepted", "gone"):
                entry.waiting = Reason("queued", "the server would let it go")
                continue
            refused += 1
            if outcome.kind == "budget" or outcome.kind == "several_budgets":
                budgets = self._budgets.covering(entry.pod, entry.pod_budgets)
                keys = tuple(each.key for each in budgets)
                self._pods.block(entry, Reason(outcome.kind, outcome.message, keys))
            else:
                self._pods.block(entry, Reason("request_failed", outcome.message))
        if refused:
            raise Failure("evictions_refused", f"the server would not let {count_pods(refused)} go")
        return entries
