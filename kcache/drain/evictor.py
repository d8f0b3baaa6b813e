"""Sends the evictions that can succeed now, or a stuck drain's deletes, and takes their answers."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Coroutine
from functools import partial
from typing import Any

from kcache.drain.budgets import Permit
from kcache.drain.caches import SharedCaches
from kcache.drain.options import Options
from kcache.drain.pod_tracker import PodTracker, Removal, TrackedPod
from kcache.drain.progress import Progress
from kcache.drain.reports import Reason
from kcache.drain.requests import Outcome, Requests
from kcache.drain.volume_waits import VolumeWaits
from kcache.drain.wakeup import Wakeup, retry_delay
from kcache.util import clock
from kcache.util.tasks import cancel

# If an eviction's reply is lost, the watch shows this soon whether it was carried out.
_LOST_REPLY_WAIT = 0.5


class Evictor:
    """Removes one node's pods, each in a task of its own, and records the outcomes."""

    def __init__(
        self,
        requests: Requests,
        caches: SharedCaches,
        pods: PodTracker,
        volume_waits: VolumeWaits,
        options: Options,
        wakeup: Wakeup,
        progress: Progress,
    ) -> None:
        self.fatal: BaseException | None = None
        """An error that retrying cannot fix, and that must end the drain."""
        self._requests = requests
        self._caches = caches
        self._pods = pods
        self._volume_waits = volume_waits
        self._options = options
        self._wakeup = wakeup
        self._progress = progress
        self._claimed: set[str] = set()
        """This drain's part of `caches.removing`."""

    def evict(self) -> None:
        entries = [each for each in self._pods.to_leave() if not each.leaving]
        ahead = self._volume_waits.ahead() or next(
            (each.pod.key for each in self._pods.to_leave() if self._has_turn(each)), None
        )
        for entry in entries:
            pod = entry.pod
            if entry.refused is not None:
                self._pods.block(entry, entry.refused)
            elif pod.uid in self._caches.removing or self._is_held(entry):
                continue
            elif not self._volume_waits.takes_turn(pod):
                self._try_eviction(entry)
            elif ahead is not None:
                blocked = self._caches.budgets.why_blocked(pod, entry.pod_budgets, self._wakeup)
                self._pods.block(entry, blocked or Reason("queued", f"it waits for {ahead}"))
            elif self._try_eviction(entry):  # A pod that is blocked lets the next go first.
                ahead = pod.key

    def delete(self) -> bool:
        """Whether every pod that may be deleted has been."""
        left = [e for e in self._pods.to_leave() if not (e.refused or e.removal == "deleted")]
        for entry in left:
            if entry.task is None and self._wakeup.reached(entry.retry_at):
                self._send(
                    entry, "deleted", Permit(entry.pod), self._requests.delete_pod(entry.pod)
                )
        return not left

    def dry_run(self) -> list[str]:
        """The pods that could be evicted now, in order. The others are marked as blocked."""
        budgets, evictable, spent = self._caches.budgets, [], Counter[str]()
        for entry in self._pods.to_leave():
            pod = entry.pod
            if entry.leaving:
                continue
            budget = next(iter(budgets.covering(pod, entry.pod_budgets)), None)
            key = budget.key if budget and not budget.exempts(pod) else ""
            if blocked := budgets.why_blocked(pod, entry.pod_budgets, self._wakeup, spent[key]):
                self._pods.block(entry, blocked)
            else:
                spent[key] += 1
                evictable.append(pod.key)
                self._progress.emit("evicted", "would be evicted", pod=pod.key)
        return evictable

    def forget(self, entry: TrackedPod) -> None:
        if entry.pod.uid in self._claimed:
            self._claimed.remove(entry.pod.uid)
            self._caches.removing.discard(entry.pod.uid)

    async def abandon(self) -> None:
        """Stop waiting for replies, and let other drains have this one's pods."""
        entries = list(self._pods.entries.values())
        try:
            await cancel(*(entry.task for entry in entries))
            await asyncio.sleep(0)  # For the callback of a task that had only just ended.
        finally:
            for entry in entries:
                self.forget(entry)
                entry.retry_at = 0.0
            self._caches.notify()

    def _has_turn(self, entry: TrackedPod) -> bool:
        """Whether a pod with volumes may be leaving, although the cache does not show it yet."""
        return self._volume_waits.takes_turn(entry.pod) and (
            entry.pod.uid in self._caches.removing or not self._wakeup.reached(entry.turn_until)
        )

    def _is_held(self, entry: TrackedPod) -> bool:
        """Whether a pod must wait out its last failure. A change to its budgets ends the wait."""
        if entry.waiting.code in ("budget", "several_budgets") and (
            last := entry.pod_budgets.refused
        ):
            budgets = self._caches.budgets.covering(entry.pod, entry.pod_budgets)
            if last.is_outdated(entry.pod, budgets):
                entry.retry_at = 0.0
        return not self._wakeup.reached(entry.retry_at)

    def _try_eviction(self, entry: TrackedPod) -> bool:
        pod, options = entry.pod, self._options
        permit = self._caches.budgets.request(
            pod, entry.pod_budgets, self._wakeup, options.retry_interval
        )
        if isinstance(permit, Reason):
            self._pods.block(entry, permit)
            return False
        self._send(entry, "evicted", permit, self._requests.evict(pod, options.grace_period))
        return True

    def _send(
        self,
        entry: TrackedPod,
        removal: Removal,
        permit: Permit,
        request: Coroutine[Any, Any, Outcome],
    ) -> None:
        entry.task = self._caches.spawn(request, f"remove pod {entry.pod.key}")
        # A callback, since it runs even for a task that is cancelled before its first step.
        entry.task.add_done_callback(partial(self._answered, entry, removal, permit))
        self._claimed.add(entry.pod.uid)
        self._caches.removing.add(entry.pod.uid)

    def _answered(
        self, entry: TrackedPod, removal: Removal, permit: Permit, task: asyncio.Task[Outcome]
    ) -> None:
        entry.task = None
        if task.cancelled():
            outcome = Outcome("lost", "the server has not answered the request to remove it")
        elif (error := task.exception()) is not None:
            self.fatal, outcome = self.fatal or error, Outcome("failed", str(error))
        else:
            outcome = task.result()
        permit.settle(outcome)
        if outcome.kind == "accepted":
            entry.removal, entry.failures = removal, 0
            self._progress.emit(removal, removal, pod=entry.pod.key)
        else:
            self.forget(entry)
            if outcome.kind == "gone":
                self._pods.mark_gone(entry)
            else:
                self._failed(entry, removal, permit, outcome)
        self._caches.notify(entry.pod.namespace)

    def _failed(
        self, entry: TrackedPod, removal: Removal, permit: Permit, outcome: Outcome
    ) -> None:
        now, interval = clock.now(), self._options.retry_interval
        entry.unanswered = removal if outcome.kind == "lost" else None
        if outcome.kind == "budget" or outcome.kind == "several_budgets":
            entry.pod_budgets.refused = permit
            keys = tuple(budget.key for budget in permit.budgets)
            self._pods.block(entry, Reason(outcome.kind, outcome.message, keys))
            # The tracker paces retries for the budgets it knows. This one is not in the cache.
            if len(keys) < (1 if outcome.kind == "budget" else 2):
                entry.retry_at = now + interval
        elif outcome.kind == "namespace_terminating":
            self._pods.block(entry, Reason(outcome.kind, outcome.message))
            entry.retry_at = now + interval
        else:
            self._pods.block(entry, Reason("request_failed", outcome.message))
            entry.failures += 1
            entry.retry_at = now + retry_delay(entry.failures, interval)
            if outcome.kind == "lost":
                entry.turn_until = now + min(_LOST_REPLY_WAIT, interval / 2)
