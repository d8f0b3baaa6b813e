"""Sends the evictions that can succeed now, or a stuck drain's deletes."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Coroutine
from functools import partial
from typing import Any

from kcache.drain.budgets import Permit
from kcache.drain.caches import SharedCaches
from kcache.drain.failures import Outcome
from kcache.drain.options import Options
from kcache.drain.pod_tracker import PodTracker, Removal, TrackedPod
from kcache.drain.progress import Progress
from kcache.drain.reports import Reason
from kcache.drain.requests import Requests
from kcache.drain.volume_waits import VolumeWaits
from kcache.drain.wakeup import Wakeup, retry_delay
from kcache.util import clock
from kcache.util.backoff import Backoff
from kcache.util.tasks import cancel

# If an eviction's reply is lost, the watch shows this soon whether it was carried out.
_LOST_REPLY_WAIT = 0.5
# kubectl's pause after a refusal. It applies when no watch can say that a budget has opened.
_BLIND_RETRY = 5.0
# The first pause before a webhook hears of a blocked pod again. It doubles to `retry_interval`.
_FIRST_REMINDER = 10.0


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
        outcomes: Counter[str],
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
        self._outcomes = outcomes
        self._began = clock.now()
        self._closed_budgets = 1
        self._claimed: set[str] = set()
        """This drain's part of `caches.removing`."""

    def evict(self) -> None:
        """Remove each pod whose turn has come and whose budget allows it."""
        entries = self._pods.to_leave()
        self._closed_budgets = len({each.waiting.budgets for each in entries} - {()}) or 1
        first = next((each.pod for each in entries if not each.refused), None)
        ahead = self._volume_waits.ahead() or next(
            (each.pod.key for each in entries if self._has_turn(each)), None
        )
        for entry in entries:
            pod = entry.pod
            if entry.refused is not None:
                self._pods.block(entry, entry.refused)
            elif not self._needs_request(entry):
                continue
            elif first is not None and pod.order > first.order:
                if not entry.leaving:
                    self._queue(entry, f"{first.key}, which leaves earlier")
            elif entry.leaving or not self._volume_waits.takes_turn(pod):
                self._try_eviction(entry)
            elif ahead is not None:
                self._queue(entry, ahead)
            elif self._try_eviction(entry):  # A pod that is blocked lets the next go first.
                ahead = pod.key

    def delete(self) -> bool:
        """Whether every pod that may be deleted has been."""
        left = [e for e in self._pods.to_leave() if not (e.refused or e.removal == "deleted")]
        for entry in left:
            if entry.task is None and self._wakeup.reached(entry.retry_at):
                request = self._requests.force_delete(entry.pod)
                self._send(entry, "deleted", Permit(entry.pod), request)
        return not left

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

    def _needs_request(self, entry: TrackedPod) -> bool:
        pod, grace = entry.pod, self._options.grace_period
        if entry.gone or entry.removal or pod.action == "wait" or pod.uid in self._caches.removing:
            return False
        # Removing a terminating pod again does nothing, except to shorten its grace period.
        if pod.terminating and (grace is None or grace >= pod.grace):
            return False
        return not self._is_held(entry)

    def _queue(self, entry: TrackedPod, ahead: str) -> None:
        """Report that a pod waits its turn, or that its budget would block it anyway."""
        reason = None
        if not self._options.disable_eviction:
            reason = self._caches.budgets.why_blocked(entry.pod, entry.pod_budgets, self._wakeup)
        self._pods.block(entry, reason or Reason("queued", f"it waits for {ahead}"))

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
        permit: Permit | Reason = Permit(pod)
        if not options.disable_eviction:
            # The budgets share the safety retries: while others block, one that is wrongly taken
            # for closed delays nothing.
            interval = options.retry_interval * self._closed_budgets
            permit = self._caches.budgets.request(pod, entry.pod_budgets, self._wakeup, interval)
        if isinstance(permit, Reason):
            may_hear = self._caches.webhooks.may_hear(self._began)
            if not (may_hear and entry.failures):  # A webhook's own words say more than a budget's.
                self._pods.block(entry, permit)
            if not (may_hear and self._is_reminder_due(entry)):
                return False
            permit = self._caches.budgets.override(pod, entry.pod_budgets)
        self._send(entry, options.removal, permit, self._requests.remove(pod))
        return True

    def _is_reminder_due(self, entry: TrackedPod) -> bool:
        """Whether to evict a pod that its budget blocks, for an operator that would move it."""
        pause = Backoff(_FIRST_REMINDER, self._options.retry_interval, jitter=0)
        return not entry.requests or self._wakeup.reached(
            entry.requested_at + pause.delay(entry.requests)
        )

    def _send(
        self,
        entry: TrackedPod,
        removal: Removal,
        permit: Permit,
        request: Coroutine[Any, Any, Outcome],
    ) -> None:
        entry.requests, entry.requested_at = entry.requests + 1, clock.now()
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
        self._outcomes[outcome.kind] += 1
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
            entry.pod_budgets.refused, entry.failures = permit, 0
            keys = tuple(budget.key for budget in permit.budgets)
            if not permit.is_retry:  # Otherwise the next pass reports the cause that was foreseen.
                self._pods.block(entry, Reason(outcome.kind, outcome.message, keys))
            # The tracker paces retries for the budgets it knows. This one is not in the cache.
            if len(keys) < (1 if outcome.kind == "budget" else 2):
                is_blind = not self._caches.watches_budgets
                entry.retry_at = now + (min(interval, _BLIND_RETRY) if is_blind else interval)
        elif outcome.kind == "namespace_terminating":
            self._pods.block(entry, Reason(outcome.kind, outcome.message))
            entry.retry_at = now + interval
        else:
            self._pods.block(entry, Reason("request_failed", outcome.message))
            entry.failures += 1
            entry.retry_at = now + retry_delay(entry.failures, interval)
            if outcome.kind == "lost":
                entry.turn_until = now + min(_LOST_REPLY_WAIT, interval / 2)
