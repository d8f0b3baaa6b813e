"""Asks the server whether a node is as empty as the cache says."""

from __future__ import annotations

import contextlib

from kcache import ApiError
from kcache.drain.options import Options
from kcache.drain.pod_source import PodSource
from kcache.drain.pod_tracker import PodTracker
from kcache.drain.pods import Pod, why_skipped
from kcache.drain.reports import Reason
from kcache.drain.requests import Requests
from kcache.drain.wakeup import RetryDelay, Wakeup

_LISTED = Reason("queued", "the server lists it, though the drain's cache does not")


class FinalCheck:
    """The live list of a node's pods that ends a drain, so that a stale cache cannot end it."""

    def __init__(
        self,
        node: str,
        requests: Requests,
        source: PodSource,
        pods: PodTracker,
        options: Options,
        wakeup: Wakeup,
        retry: RetryDelay,
    ) -> None:
        self._node = node
        self._requests = requests
        self._source = source
        self._pods = pods
        self._options = options
        self._wakeup = wakeup
        self._retry = retry
        self._unseen: dict[str, Pod] = {}
        """Pods that the server listed, and that the cache has yet to show."""
        self._reappeared: list[Pod] = []
        """Pods that the server listed although it had reported them as gone."""

    async def is_empty(self) -> bool:
        if not self._retry.is_due():
            return False
        pods = self._pods
        left = {} if await self._was_empty_after_evictions() else await self._list(None)
        # Usually the watch is a moment behind. If it misses the same pod twice, it is broken.
        if left.keys() & self._unseen.keys():
            self._source.relist()
        self._unseen = {uid: pod for uid, pod in left.items() if uid not in pods.departed}
        self._reappeared = [pod for uid, pod in left.items() if uid in pods.departed]
        for pod in self._reappeared:
            pods.departed.remove(pod.uid)
            pods.note(pod)
        if left:
            self._retry.failed()
            self._wakeup.set()
        return not left

    def review(self) -> None:
        """Once the cache has caught up, the server may be asked again at once."""
        if self._unseen:
            known = {entry.pod.uid for entry in self._pods.to_leave()} | self._pods.departed
            self._unseen = {uid: pod for uid, pod in self._unseen.items() if uid not in known}
            if not self._unseen:
                self._retry.reset()

    def blocked(self) -> dict[str, Reason]:
        return {pod.key: _LISTED for pod in (*self._unseen.values(), *self._reappeared)}

    async def _was_empty_after_evictions(self) -> bool:
        """Ask the apiserver's cache. Before etcd 3.5.13, a consistent list reads every pod."""
        with contextlib.suppress(ApiError):  # The consistent list will say what is wrong.
            if (version := self._source.evicted_at) is not None:
                return not await self._list(version)
        return False

    async def _list(self, not_older_than: str | None) -> dict[str, Pod]:
        listed = await self._requests.list_pods(self._node, not_older_than)
        pods = map(self._pods.parse, listed["items"])
        return {p.uid: p for p in pods if why_skipped(p, self._options, self._wakeup) is None}
