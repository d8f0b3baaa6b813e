"""The pods of one node as a drain goes on: which are to leave, and how far each has come."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from kcache.drain.budgets import PodBudgets
from kcache.drain.failures import Outcome
from kcache.drain.options import Options
from kcache.drain.pods import Pod, why_refused, why_skipped
from kcache.drain.progress import Progress
from kcache.drain.reports import Reason
from kcache.drain.volumes import Document
from kcache.drain.wakeup import Wakeup

Removal = Literal["evicted", "deleted"]

# A replacement or two can land on the node before the scheduler sees the cordon. If more do,
# the pods tolerate the cordon, and evicting them would never end.
MOST_RETURNS = 3

UNTRIED = Reason("queued", "the drain has not asked the server to remove it")
_UNANSWERED = Reason("queued", "the request to remove it has not been answered yet")
_NOT_FINISHED = Reason("not_finished", "a rule says to wait until it has finished")


@dataclass(slots=True, eq=False)
class TrackedPod:
    """One pod on the node, and how far its removal has come."""

    pod: Pod
    returns: int
    """0 for a pod that was here first, 1 for its replacement on this node, and so on."""
    skipped: Reason | None = None
    refused: Reason | None = None
    waiting: Reason = UNTRIED
    announced: bool = False
    gone: bool = False
    task: asyncio.Task[Outcome] | None = None
    removal: Removal | None = None
    """What the server has accepted."""
    unanswered: Removal | None = None
    """A request whose reply was lost, and which may have taken effect."""
    failures: int = 0
    retry_at: float = 0.0
    requests: int = 0
    requested_at: float = -math.inf
    turn_until: float = 0.0
    """After a lost reply, the next pod with volumes waits until then."""
    pod_budgets: PodBudgets = field(default_factory=PodBudgets)

    @property
    def leaving(self) -> bool:
        return self.gone or self.removal is not None or self.pod.terminating


class PodTracker:
    """Follows the pods of one node, and sorts them into those that stay and those that leave."""

    def __init__(self, options: Options, wakeup: Wakeup, progress: Progress) -> None:
        self.entries: dict[str, TrackedPod] = {}
        self.namespaces: set[str] = set()
        self.removed: dict[Removal, list[str]] = {"evicted": [], "deleted": []}
        self.departed: set[str] = set()
        """UIDs of pods that are gone, so that late events about them are ignored."""
        self._options = options
        self._wakeup = wakeup
        self._progress = progress
        self._returns: dict[str, int] = {}
        self._missing_owners: set[str | None] = set()

    def parse(self, document: Document) -> Pod:
        return self._without_missing_owner(Pod.parse(document, self._options.rules))

    def put(self, document: Document) -> None:
        self.note(self.parse(document))

    async def find_orphans(self, exists: Callable[[str, str], Awaitable[bool]]) -> None:
        """Treat the pods of DaemonSets that no longer exist as having no controller."""
        owners = {
            pod.controller_uid: (pod.namespace, pod.owner.name)
            for pod in (entry.pod for entry in self.entries.values())
            if pod.owner and pod.is_daemon and self._options.pod_selector.matches(pod.labels)
        }
        for uid, (namespace, name) in owners.items():
            if not await exists(namespace, name):
                self._missing_owners.add(uid)
        for entry in self.entries.values():
            entry.pod = self._without_missing_owner(entry.pod)

    def note(self, pod: Pod) -> None:
        if pod.uid in self.departed:
            return
        if (entry := self.entries.get(pod.uid)) is None:
            returns = self._returns.get(_owner_key(pod), 0)
            entry = self.entries[pod.uid] = TrackedPod(pod, returns)
            self.namespaces.add(pod.namespace)
        elif entry.pod == pod:
            return
        elif pod.finished and not entry.pod.finished:
            entry.retry_at = 0.0  # Whatever protected the running pod has no more reason to.
        entry.pod = pod
        self._note_leaving(entry)

    def remove(self, document: Document) -> None:
        if (entry := self.entries.get(document["metadata"]["uid"])) is not None:
            self.mark_gone(entry)

    def mark_gone(self, entry: TrackedPod) -> None:
        entry.gone = True
        self._note_leaving(entry)

    def review(self) -> list[TrackedPod]:
        """Apply the filters and emit events. Returns the pods that have gone since last time."""
        # A deletion can be seen before the eviction's reply, which says whether we caused it.
        closed = [each for each in self.entries.values() if each.gone and each.task is None]
        for entry in closed:
            del self.entries[entry.pod.uid]
            self.departed.add(entry.pod.uid)
        news = [entry for entry in self.entries.values() if self._filter(entry)]
        self._progress.remaining = len(self.to_leave())
        for entry in closed:
            if removal := entry.removal or entry.unanswered:
                self.removed[removal].append(entry.pod.key)
            if entry.announced and not entry.skipped:
                self._progress.emit("gone", "gone", pod=entry.pod.key)
        for entry in news:
            key, why = entry.pod.key, entry.skipped
            if why is None:
                is_awaited = entry.pod.action == "wait"
                self._progress.emit(
                    "found", "to finish" if is_awaited else "to be evicted", pod=key
                )
                if is_awaited:
                    self.block(entry, _NOT_FINISHED)
            else:
                self._progress.emit("skipped", f"skipped: {why}", pod=key, reason=why)
        return closed

    def to_leave(self) -> list[TrackedPod]:
        """By their order, and then highest priority first."""
        entries = (entry for entry in self.entries.values() if entry.skipped is None)
        return sorted(
            entries, key=lambda entry: (entry.pod.order, -entry.pod.priority, entry.pod.key)
        )

    def to_evict(self) -> list[TrackedPod]:
        """Those that will not leave by themselves."""
        return [e for e in self.to_leave() if e.pod.action == "evict" and not e.leaving]

    def block(self, entry: TrackedPod, reason: Reason) -> None:
        """Record why a pod waits. An event is emitted only if the cause has changed."""
        before, entry.waiting = entry.waiting, reason
        if before is UNTRIED or (before.code, before.budgets) != (reason.code, reason.budgets):
            self._progress.emit("blocked", reason.message, pod=entry.pod.key, reason=reason)
            if reason.code in ("budget_never_allows", "budget_broken"):
                self._progress.warn(reason.message)

    def present(self) -> list[Pod]:
        """The pods that are to leave, judged afresh and without emitting events."""
        pods = (entry.pod for entry in self.entries.values() if not entry.gone)
        return [pod for pod in pods if why_skipped(pod, self._options, self._wakeup) is None]

    def skipped(self) -> dict[str, Reason]:
        return {e.pod.key: e.skipped for e in self.entries.values() if e.skipped and not e.gone}

    def blocked(self) -> dict[str, Reason]:
        """The pods that stop the drain come before those that merely wait."""
        entries = sorted(self.to_leave(), key=lambda entry: entry.refused is None)
        return {e.pod.key: e.refused or _why_waiting(e) for e in entries if not e.gone}

    def _filter(self, entry: TrackedPod) -> bool:
        """Apply the filters. Returns whether the pod is new, or newly skipped or not skipped."""
        was_skipped, was_announced = entry.skipped is not None, entry.announced
        entry.skipped = why_skipped(entry.pod, self._options, self._wakeup)
        entry.announced, entry.refused = True, None
        if entry.skipped is None and not entry.leaving:
            entry.refused = why_refused(entry.pod, self._options)
            if entry.returns > MOST_RETURNS:
                message = f"a new pod has landed here after each of {entry.returns} removals"
                entry.refused = Reason("keeps_returning", message)
        return not was_announced or was_skipped != (entry.skipped is not None)

    def _without_missing_owner(self, pod: Pod) -> Pod:
        if pod.controller_uid not in self._missing_owners:
            return pod
        return replace(pod, owner=None, controller_uid=None)

    def _note_leaving(self, entry: TrackedPod) -> None:
        if entry.announced and entry.leaving:
            owner = _owner_key(entry.pod)
            self._returns[owner] = max(self._returns.get(owner, 0), entry.returns + 1)
        self._wakeup.set()


def _owner_key(pod: Pod) -> str:
    return pod.controller_uid or pod.key


def _why_waiting(entry: TrackedPod) -> Reason:
    if not entry.leaving:
        if entry.task is not None and entry.waiting.code == "queued":
            return _UNANSWERED
        return _NOT_FINISHED if entry.pod.action == "wait" else entry.waiting
    held = f", held by {', '.join(entry.pod.finalizers)}" if entry.pod.finalizers else ""
    failure = f"; {entry.waiting}" if entry.failures else ""
    return Reason("terminating", f"it is still terminating{held}{failure}")
