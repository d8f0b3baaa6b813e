"""Tells when the pods that a drain removed have been replaced by ready pods on other nodes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from kcache.drain.caches import SharedCaches
from kcache.drain.pods import Pod
from kcache.drain.progress import Progress
from kcache.drain.reports import Reason
from kcache.drain.statistics import DrainRecord
from kcache.util import clock
from kcache.util.backoff import Backoff

# How often the pod cache is searched for replacements. That sends no request.
_LOOK_AGAIN = Backoff(0.05, 1.0)


@dataclass(slots=True)
class _Owner:
    """A controller's pods as they were before the drain removed any."""

    uids: set[str]
    ready: int
    on_node: dict[str, str] = field(default_factory=dict)
    """The keys, by UID, of the ready ones that the drain is to remove."""


class Replacements:
    """Compares each controller's cached pods with those it had when the drain began.

    Kubernetes does not record which pod replaces which. So a controller has recovered when it
    has a new pod for each one removed, all its new pods are ready, and no fewer are ready than
    before. The last two keep concurrent drains from counting the same new pod. A pod that was not
    ready is not waited for, as its replacement may never be.
    """

    def __init__(self, node: str, caches: SharedCaches, timeout: float, progress: Progress) -> None:
        self._node = node
        self._caches = caches
        self._timeout = timeout
        self._progress = progress
        self._owners: dict[str, _Owner] = {}

    def expect(self, pods: Iterable[Pod]) -> None:
        """Call with the pods that are to leave, before they are evicted. Safe to repeat."""
        if not self._timeout:
            return
        for pod in pods:
            if not pod.ready or pod.terminating or (uid := pod.controller_uid) is None:
                continue
            if uid not in self._owners:
                siblings = self._live_pods(uid)
                ready = sum(map(_is_up, siblings))
                self._owners[uid] = _Owner({each.uid for each in siblings}, ready)
            self._owners[uid].on_node[pod.uid] = pod.key

    async def wait(self, removed: set[str], record: DrainRecord) -> None:
        """Wait until these pods, given by key, are replaced. At the timeout, warn of the rest."""
        deadline, looks = clock.now() + self._timeout, 0
        while missing := self._missing(removed):
            record.blocked = missing
            if clock.now() >= deadline:
                for key, reason in missing.items():
                    self._progress.warn(f"{reason} after {self._timeout:g} s", pod=key)
                return
            if not looks:
                for key, reason in missing.items():
                    self._progress.emit("blocked", reason.message, pod=key, reason=reason)
            looks += 1
            await asyncio.sleep(min(_LOOK_AGAIN.delay(looks), deadline - clock.now()))
            self._caches.check_open()

    def _missing(self, removed: set[str]) -> dict[str, Reason]:
        waiting: dict[str, Reason] = {}
        for uid, owner in list(self._owners.items()):
            keys = removed.intersection(owner.on_node.values())
            if keys and (problem := self._problem(uid, owner, len(keys))):
                waiting |= dict.fromkeys(sorted(keys), Reason("replacement_not_ready", problem))
            else:
                del self._owners[uid]
        return waiting

    def _problem(self, uid: str, owner: _Owner, count: int) -> str | None:
        pods = self._live_pods(uid)
        new = [pod for pod in pods if pod.uid not in owner.uids and pod.node != self._node]
        if unready := [pod for pod in new if not _is_up(pod)]:
            return f"its replacement {unready[0].key} is not ready"
        if len(new) < count or sum(map(_is_up, pods)) < owner.ready:
            return "no ready pod has replaced it"
        return None

    def _live_pods(self, owner: str) -> list[Pod]:
        pods = map(Pod.parse, self._caches.pods.by_index("owner", owner))
        return [pod for pod in pods if not pod.terminating and pod.phase != "Failed"]


def _is_up(pod: Pod) -> bool:
    return pod.ready or pod.phase == "Succeeded"
