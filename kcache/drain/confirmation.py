"""Asks the server whether a node is as empty as the cache says."""

from __future__ import annotations

import asyncio

from kcache.drain.alarm import Alarm, Pause
from kcache.drain.cluster import Cluster
from kcache.drain.options import Options
from kcache.drain.pods import Pod, why_skipped
from kcache.drain.reports import Reason
from kcache.drain.roster import Roster
from kcache.drain.server import Server
from kcache.util.tasks import cancel

_LISTED = Reason("queued", "the server lists it, though the drain's cache does not")


class Confirmation:
    def __init__(
        self,
        node: str,
        server: Server,
        cluster: Cluster,
        roster: Roster,
        options: Options,
        alarm: Alarm,
        pause: Pause,
    ) -> None:
        self._node = node
        self._server = server
        self._cluster = cluster
        self._roster = roster
        self._options = options
        self._alarm = alarm
        self._pause = pause
        self._unseen: dict[str, Pod] = {}
        """Pods that the server listed, and that the cache has yet to show."""
        self._disputed: list[Pod] = []
        """Pods that it listed after it had said that they were gone."""
        self._relist: asyncio.Task[None] | None = None

    async def ask(self) -> bool:
        if not self._pause.is_over():
            return False
        roster, pods = self._roster, await self._server.list_pods(self._node)
        left = {p.uid: p for p in pods if why_skipped(p, self._options, self._alarm) is None}
        # Usually the watch is a moment behind. If it misses the same pod twice, it is broken.
        if left.keys() & self._unseen.keys() and (self._relist is None or self._relist.done()):
            self._relist = self._cluster.tasks.spawn(self._cluster.pods.relist(), "relist pods")
        self._unseen = {uid: pod for uid, pod in left.items() if uid not in roster.departed}
        self._disputed = [pod for uid, pod in left.items() if uid in roster.departed]
        for pod in self._disputed:
            roster.departed.remove(pod.uid)
            roster.note(pod)
        if left:
            self._pause.begin()
            self._alarm.ring()
        return not left

    def review(self) -> None:
        """Once the cache has caught up, the server may be asked again at once."""
        if self._unseen:
            known = {entry.pod.uid for entry in self._roster.to_leave()} | self._roster.departed
            self._unseen = {uid: pod for uid, pod in self._unseen.items() if uid not in known}
            if not self._unseen:
                self._pause.end()

    def blocked(self) -> dict[str, Reason]:
        return {pod.key: _LISTED for pod in (*self._unseen.values(), *self._disputed)}

    async def close(self) -> None:
        await cancel(self._relist)
