"""Tells a drain of its node's pods: by a watch, or without the right to one, by listing them.

This is no informer, because an informer begins with a consistent list. Before etcd 3.5.13 that
makes the server read every pod of the cluster, for each node. The apiserver's own cache is indexed
by node, and a drain can start from that, since its final check does not trust what it has seen.
"""

from __future__ import annotations

import asyncio
import contextlib

from kcache import ApiError, Error
from kcache.drain.caches import SharedCaches
from kcache.drain.failures import is_transient
from kcache.drain.pod_tracker import PodTracker
from kcache.drain.requests import Requests
from kcache.drain.volumes import Document
from kcache.drain.wakeup import Wakeup
from kcache.objects.versions import ordinal
from kcache.util import clock
from kcache.util.backoff import Backoff
from kcache.util.tasks import cancel

# As kubectl, look every second while a pod is leaving, and every five while all are blocked.
_POLL_LEAVING, _POLL_BLOCKED = 1.0, 5.0
# Some proxies hold a watch back. One that is silent this long while a pod leaves is replaced.
_SILENCE = 5.0
_RECONNECT = Backoff(0.4, 10.0)
# The resourceVersion that any state of the apiserver's cache satisfies.
_ANY = "0"


class PodSource:
    """Keeps a PodTracker current: it lists, waits for the watch or a pause to end, and repeats."""

    def __init__(
        self, node: str, requests: Requests, caches: SharedCaches, pods: PodTracker, wakeup: Wakeup
    ) -> None:
        self.error: Error | None = None
        """Why the latest list or watch failed, until a list succeeds."""
        self.evicted_at: str | None = None
        """The resourceVersion at which the last pod that the drain removed began to terminate."""
        self._node = node
        self._requests = requests
        self._caches = caches
        self._pods = pods
        self._wakeup = wakeup
        self._version = ""
        self._is_watching = False
        self._heard_at = 0.0
        self._answered = asyncio.Event()
        self._followers: list[asyncio.Task[None]] = []
        """The last is the running one. Any others have been cancelled."""
        self._watchdog: asyncio.Task[None] | None = None

    @property
    def fatal(self) -> Error | None:
        return None if self.error is None or is_transient(self.error) else self.error

    async def start(self, *, consistent: bool) -> None:
        """Returns once the tracker has the node's pods, and it is known if they may be watched."""
        version = None if consistent else _ANY
        self._apply(await self._requests.list_pods(self._node, version, patient=True))
        self._restart(is_current=True)
        self._watchdog = self._caches.spawn(self._end_silences(), f"check on {self._node}'s pods")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SILENCE):
                await self._answered.wait()

    def relist(self) -> None:
        """Start again from a consistent list, since the watch seems to have missed a pod."""
        self._version = ""
        self._restart(is_current=False)

    async def close(self) -> None:
        await cancel(self._watchdog, *self._followers)

    def _restart(self, *, is_current: bool) -> None:
        ending = [task for task in self._followers if task.cancel()]
        name = f"follow the pods of {self._node}"
        self._followers = [*ending, self._caches.spawn(self._follow(is_current), name)]

    async def _end_silences(self) -> None:
        while True:
            await asyncio.sleep(_SILENCE)
            is_silent = self._is_watching and clock.now() >= self._heard_at + _SILENCE
            if is_silent and self._is_any_leaving():
                self._restart(is_current=False)

    def _is_any_leaving(self) -> bool:
        return any(entry.leaving for entry in self._pods.to_leave())

    async def _follow(self, is_current: bool) -> None:
        failures = 0
        while self.fatal is None:
            began = clock.now()
            try:
                if not is_current:
                    await self._list()
                is_current = False
                await self._watch()
                self._answered.set()
                await self._pause(began)
                failures = 0
            except Error as error:
                self.error, failures = error, failures + 1
                self._answered.set()
                self._wakeup.set()
                if is_transient(error):
                    self._caches.watch_failed(error)
                    await asyncio.sleep(_RECONNECT.delay(failures))

    async def _watch(self) -> None:
        if not self._caches.may_watch_pods:
            return
        self._is_watching = True
        try:
            async with self._requests.watch_pods(self._node, self._version) as events:
                self._answered.set()
                async for change, document in events:
                    self._version = document["metadata"]["resourceVersion"]
                    self._heard_at = clock.now()
                    if change == "DELETED":
                        self._pods.remove(document)
                    else:
                        self._put(document)
        except ApiError as error:
            if error.status in (403, 405):
                self._caches.may_watch_pods = False
                self._wakeup.set()
            elif error.status != 410:  # The next list mends a version that is too old.
                raise
        finally:
            self._is_watching = False

    async def _pause(self, began: float) -> None:
        """Space out the lists, also if every watch ends as soon as it begins."""
        await asyncio.sleep(began + _POLL_LEAVING - clock.now())
        while not self._caches.may_watch_pods and clock.now() < began + _POLL_BLOCKED:
            if self._is_any_leaving():
                return
            await asyncio.sleep(_POLL_LEAVING)

    async def _list(self) -> None:
        if self._version:
            listed = await self._requests.list_pods(self._node, _ANY)
            version = listed["metadata"].get("resourceVersion")
            # Another apiserver's cache may lag behind what has been seen already.
            if (ordinal(version) or 0) >= (ordinal(self._version) or 0):
                return self._apply(listed)
        self._apply(await self._requests.list_pods(self._node))

    def _apply(self, listed: Document) -> None:
        self._version, self.error = listed["metadata"].get("resourceVersion") or "", None
        self._heard_at = clock.now()
        gone = self._pods.entries.keys() - {each["metadata"]["uid"] for each in listed["items"]}
        for uid in gone:
            self._pods.mark_gone(self._pods.entries[uid])
        for document in listed["items"]:
            self._put(document)

    def _put(self, document: Document) -> None:
        metadata = document["metadata"]
        entry = self._pods.entries.get(metadata["uid"])
        is_asked = entry and (entry.task or entry.removal) and not entry.pod.terminating
        if is_asked and metadata.get("deletionTimestamp"):
            self.evicted_at = metadata["resourceVersion"]
        self._pods.put(document)
