"""Sends the evictions that can succeed now, or a stuck drain's deletes, and takes their answers."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Coroutine
from functools import partial
from typing import Any

from kcache.drain.alarm import Alarm, back_off
from kcache.drain.budgets import Permit
from kcache.drain.cluster import Cluster
from kcache.drain.moves import Moves
from kcache.drain.options import Options
from kcache.drain.progress import Progress
from kcache.drain.reports import Reason
from kcache.drain.roster import Entry, Removal, Roster
from kcache.drain.server import Answer, Server
from kcache.util.tasks import cancel

# If an eviction's reply is lost, the watch shows this soon whether it was carried out.
_DOUBT = 0.5


class Removals:
    def __init__(
        self,
        server: Server,
        cluster: Cluster,
        roster: Roster,
        moves: Moves,
        options: Options,
        alarm: Alarm,
        progress: Progress,
    ) -> None:
        self.fatal: BaseException | None = None
        """From a request that no retry can mend."""
        self._server = server
        self._cluster = cluster
        self._roster = roster
        self._moves = moves
        self._options = options
        self._alarm = alarm
        self._progress = progress
        self._claimed: set[str] = set()
        """This drain's part of `cluster.removing`."""

    def evict(self) -> None:
        entries = [each for each in self._roster.to_leave() if not each.leaving]
        ahead = self._moves.ahead() or next(
            (each.pod.key for each in self._roster.to_leave() if self._has_turn(each)), None
        )
        for entry in entries:
            pod = entry.pod
            if entry.refused is not None:
                self._roster.block(entry, entry.refused)
            elif pod.uid in self._cluster.removing or self._is_held(entry):
                continue
            elif not self._moves.takes_turn(pod):
                self._try_eviction(entry)
            elif ahead is not None:
                obstacle = self._cluster.ledger.obstacle(pod, entry.coverage, self._alarm)
                self._roster.block(entry, obstacle or Reason("queued", f"it waits for {ahead}"))
            elif self._try_eviction(entry):  # A pod that is blocked lets the next go first.
                ahead = pod.key

    def delete(self) -> bool:
        """Whether every pod that may be deleted has been."""
        left = [e for e in self._roster.to_leave() if not (e.refused or e.removal == "deleted")]
        for entry in left:
            if entry.task is None and self._alarm.reached(entry.retry_at):
                self._send(entry, "deleted", Permit(entry.pod), self._server.delete_pod(entry.pod))
        return not left

    def rehearse(self) -> list[str]:
        """The pods that could be evicted now, in order. The others are marked as blocked."""
        ledger, evictable, spent = self._cluster.ledger, [], Counter[str]()
        for entry in self._roster.to_leave():
            pod = entry.pod
            if entry.leaving:
                continue
            budget = next(iter(ledger.covering(pod, entry.coverage)), None)
            key = budget.key if budget and not budget.exempts(pod) else ""
            if obstacle := ledger.obstacle(pod, entry.coverage, self._alarm, spent[key]):
                self._roster.block(entry, obstacle)
            else:
                spent[key] += 1
                evictable.append(pod.key)
                self._progress.tell("evicted", "would be evicted", pod=pod.key)
        return evictable

    def forget(self, entry: Entry) -> None:
        if entry.pod.uid in self._claimed:
            self._claimed.remove(entry.pod.uid)
            self._cluster.removing.discard(entry.pod.uid)

    async def abandon(self) -> None:
        """Stop waiting for replies, and let other drains have this one's pods."""
        entries = list(self._roster.entries.values())
        try:
            await cancel(*(entry.task for entry in entries))
            await asyncio.sleep(0)  # For the callback of a task that had only just ended.
        finally:
            for entry in entries:
                self.forget(entry)
                entry.retry_at = 0.0
            self._cluster.notify()

    def _has_turn(self, entry: Entry) -> bool:
        """Whether a pod with volumes may be leaving, although its move has not begun."""
        return self._moves.takes_turn(entry.pod) and (
            entry.pod.uid in self._cluster.removing or not self._alarm.reached(entry.turn_until)
        )

    def _is_held(self, entry: Entry) -> bool:
        """Whether its last failure is too recent, and nothing has changed that would explain it."""
        if entry.waiting.code in ("budget", "several_budgets") and (last := entry.coverage.refused):
            budgets = self._cluster.ledger.covering(entry.pod, entry.coverage)
            if last.is_outdated(entry.pod, budgets):
                entry.retry_at = 0.0
        return not self._alarm.reached(entry.retry_at)

    def _try_eviction(self, entry: Entry) -> bool:
        pod, options = entry.pod, self._options
        permit = self._cluster.ledger.request(
            pod, entry.coverage, self._alarm, options.retry_interval
        )
        if isinstance(permit, Reason):
            self._roster.block(entry, permit)
            return False
        self._send(entry, "evicted", permit, self._server.evict(pod, options.grace_period))
        return True

    def _send(
        self, entry: Entry, removal: Removal, permit: Permit, request: Coroutine[Any, Any, Answer]
    ) -> None:
        entry.task = self._cluster.tasks.spawn(request, f"remove pod {entry.pod.key}")
        # A callback, since it runs even for a task that is cancelled before its first step.
        entry.task.add_done_callback(partial(self._answered, entry, removal, permit))
        self._claimed.add(entry.pod.uid)
        self._cluster.removing.add(entry.pod.uid)

    def _answered(
        self, entry: Entry, removal: Removal, permit: Permit, task: asyncio.Task[Answer]
    ) -> None:
        entry.task = None
        if task.cancelled():
            answer = Answer("lost", "the server has not answered the request to remove it")
        elif (error := task.exception()) is not None:
            self.fatal, answer = self.fatal or error, Answer("failed", str(error))
        else:
            answer = task.result()
        permit.settle(answer)
        if answer.kind == "accepted":
            entry.removal, entry.failures = removal, 0
            self._progress.tell(removal, removal, pod=entry.pod.key)
        else:
            self.forget(entry)
            if answer.kind == "gone":
                self._roster.mark_gone(entry)
            else:
                self._failed(entry, removal, permit, answer)
        self._cluster.notify(entry.pod.namespace)

    def _failed(self, entry: Entry, removal: Removal, permit: Permit, answer: Answer) -> None:
        now, interval = self._alarm.now, self._options.retry_interval
        entry.unanswered = removal if answer.kind == "lost" else None
        if answer.kind == "budget" or answer.kind == "several_budgets":
            entry.coverage.refused = permit
            keys = tuple(budget.key for budget in permit.budgets)
            self._roster.block(entry, Reason(answer.kind, answer.message, keys))
            # The ledger paces retries, unless the server knows a budget that the cache does not.
            if len(keys) < (1 if answer.kind == "budget" else 2):
                entry.retry_at = now + interval
        elif answer.kind == "namespace_terminating":
            self._roster.block(entry, Reason(answer.kind, answer.message))
            entry.retry_at = now + interval
        else:
            self._roster.block(entry, Reason("request_failed", answer.message))
            entry.failures += 1
            entry.retry_at = now + back_off(entry.failures, interval)
            if answer.kind == "lost":
                entry.turn_until = now + min(_DOUBT, interval / 2)
