"""Tells a drain of its node's pods: from a watch, or without the right to one, by listing them."""

from __future__ import annotations

import asyncio

from kcache import Error
from kcache.drain.caches import SharedCaches
from kcache.drain.failures import is_transient
from kcache.drain.feed import Feed
from kcache.drain.pod_tracker import PodTracker
from kcache.drain.requests import Requests
from kcache.drain.volumes import Document
from kcache.drain.wakeup import Wakeup
from kcache.objects.versions import ordinal
from kcache.util import clock
from kcache.util.tasks import cancel

# As kubectl, look every second while a pod is leaving, and every five while all are blocked.
_POLL_LEAVING, _POLL_BLOCKED = 1.0, 5.0


class PodSource:
    """Keeps a PodTracker current. Only one node's pods are fetched, however large the cluster."""

    def __init__(
        self, node: str, requests: Requests, caches: SharedCaches, pods: PodTracker, wakeup: Wakeup
    ) -> None:
        self.fatal: Error | None = None
        """A failure to list the pods that must end the drain."""
        self.evicted_at: str | None = None
        """The resourceVersion at which the last pod that the drain removed began to terminate."""
        self._node = node
        self._requests = requests
        self._caches = caches
        self._pods = pods
        self._wakeup = wakeup
        self._feed: Feed | None = None
        self._task: asyncio.Task[None] | None = None
        self._listed_version = 0
        self._is_started = False

    async def start(self) -> None:
        """Returns once the tracker has the node's pods."""
        if self._caches.may_watch_pods:
            self._feed = self._caches.new_feed(
                "pods", self._put, self._pods.remove, self._lost, f"spec.nodeName={self._node}"
            )
            await self._feed.wait_synced()
        if not self._is_watching:
            await self._list(None, patient=True)
            self._task = self._caches.spawn(self._poll(), f"poll the pods of {self._node}")
        self._is_started = True

    def relist(self) -> None:
        """Have a watch that seems to have missed a pod start again."""
        if self._feed and self._is_watching and (self._task is None or self._task.done()):
            self._task = self._caches.spawn(self._feed.informer.relist(), "relist pods")

    def feeds(self) -> list[Feed]:
        return [self._feed] if self._feed else []

    async def close(self) -> None:
        self._is_started = False
        try:
            await cancel(self._task)
        finally:
            if self._feed is not None:
                await self._feed.informer.close()

    @property
    def _is_watching(self) -> bool:
        return self._feed is not None and not self._feed.is_lost

    def _put(self, document: Document) -> None:
        metadata = document["metadata"]
        entry = self._pods.entries.get(metadata["uid"])
        is_asked = entry and (entry.task or entry.removal) and not entry.pod.terminating
        if is_asked and metadata.get("deletionTimestamp"):
            self.evicted_at = metadata["resourceVersion"]
        self._pods.put(document)

    def _lost(self) -> None:
        self._caches.may_watch_pods = False
        if self._is_started:
            if self._task is not None:
                self._task.cancel()
            self._task = self._caches.spawn(self._poll(), f"poll the pods of {self._node}")
            self._wakeup.set()

    async def _poll(self) -> None:
        listed_at = clock.now()
        while True:
            await asyncio.sleep(_POLL_LEAVING)
            is_leaving = any(entry.leaving for entry in self._pods.to_leave())
            if not is_leaving and clock.now() < listed_at + _POLL_BLOCKED:
                continue
            listed_at = clock.now()
            try:
                # From the apiserver's cache: before etcd 3.5.13, any other list reads every pod.
                await self._list("0" if self._listed_version else None)
            except Error as error:
                if not is_transient(error):
                    self.fatal = error
                    self._wakeup.set()
                    return
                self._caches.watch_failed(error)

    async def _list(self, not_older_than: str | None, *, patient: bool = False) -> None:
        before = set(self._pods.entries)
        listed = await self._requests.list_pods(self._node, not_older_than, patient=patient)
        version = ordinal(listed["metadata"].get("resourceVersion")) or 0
        if not_older_than and version < self._listed_version:
            return  # That cache lags behind what has been seen already.
        self._listed_version = version
        for document in listed["items"]:
            before.discard(document["metadata"]["uid"])
            self._put(document)
        for uid in before & self._pods.entries.keys():
            self._pods.mark_gone(self._pods.entries[uid])
