"""One drain of one node: a loop that acts on the cached state, and sleeps until that changes."""

from __future__ import annotations

import asyncio
import dataclasses

from kcache import Error
from kcache.drain.caches import SharedCaches
from kcache.drain.evictor import Evictor
from kcache.drain.final_check import FinalCheck
from kcache.drain.nodes import Node
from kcache.drain.options import Options
from kcache.drain.pod_tracker import PodTracker
from kcache.drain.progress import Progress
from kcache.drain.reports import DrainResult, Failure
from kcache.drain.requests import Requests, is_transient
from kcache.drain.volume_waits import VolumeWaits
from kcache.drain.wakeup import RetryDelay, Wakeup
from kcache.util import clock
from kcache.util.tasks import clean_up

# Once it starts deleting, a stuck drain gets its timeout again, kept within these bounds.
_TIME_TO_DELETE = (10.0, 60.0)
# The least time that requests get, so that a drain with a very short timeout can still report
# which pods are blocked, or confirm that the node is empty.
_TIME_TO_ANSWER = 10.0
_DELETED = "the node has been deleted"


class NodeDrain:
    """Drains one node, once. Each pass of its loop does all that the cached state allows."""

    def __init__(
        self,
        name: str,
        requests: Requests,
        caches: SharedCaches,
        options: Options,
        progress: Progress,
    ) -> None:
        self._name = name
        self._requests = requests
        self._caches = caches
        self._options = options
        self._progress = progress
        self._wakeup = wakeup = Wakeup()
        self._pods = PodTracker(options, wakeup, progress)
        self._volume_waits = VolumeWaits(name, caches.volumes, options, wakeup, progress)
        self._evictor = Evictor(
            requests, caches, self._pods, self._volume_waits, options, wakeup, progress
        )
        self._retry = RetryDelay(wakeup, options.retry_interval)
        self._final_check = FinalCheck(
            name, requests, caches, self._pods, options, wakeup, self._retry
        )
        self._began = self._deadline = clock.now()
        self._stuck = self._forcing = False
        self._node_uid: str | None = None
        self._checked: tuple[Node | None, bool] | None = None
        """The cached node, and whether it was unhealthy, when the server was last asked."""
        self._attachments: dict[str, str | None] = {}
        """VolumeAttachments that are gone, by UID. Those that this drain deleted have a name."""

    def changed(self, namespace: str | None) -> None:
        if namespace is None or namespace in self._pods.namespaces:
            self._wakeup.set()

    def watch_failed(self, error: Error) -> None:
        self._progress.warn(str(error))

    def result(self) -> DrainResult:
        blocked = self._final_check.blocked()
        blocked |= {} if self._stuck else self._volume_waits.detaching()
        return DrainResult(
            node=self._name,
            evicted=tuple(self._pods.removed["evicted"]),
            deleted=tuple(self._pods.removed["deleted"]),
            skipped=self._pods.skipped(),
            blocked=blocked | self._pods.blocked(),
            deleted_attachments=tuple(filter(None, self._attachments.values())),
            warnings=tuple(self._progress.warnings),
            dry_run=self._options.dry_run,
            seconds=clock.now() - self._began,
        )

    async def drain(self) -> DrainResult:
        caches, pods = self._caches, self._pods
        node = await self._prepare()
        subscription = caches.pods.add_handler(
            on_add=pods.put,
            on_update=pods.put,
            on_delete=pods.remove,
            field_selector=f"spec.nodeName={self._name}",
        )
        caches.listeners[self] = None
        try:
            await subscription.wait_idle()
            self._begin(node)
            if self._options.dry_run:
                return self._dry_run(node)
            self._act_on_node(node)
            while not await self._step():
                await self._wakeup.wait()
            return self.result()
        finally:
            subscription.cancel()
            del caches.listeners[self]
            await clean_up(self._evictor.abandon, self._final_check.close)
            pods.review()

    async def _prepare(self) -> Node | None:
        # With delete_when_stuck, the timeout says when to start deleting, not when to give up.
        bound = max(self._options.timeout, _TIME_TO_ANSWER)
        try:
            async with asyncio.timeout(None if self._options.delete_when_stuck else bound):
                await self._caches.wait_synced()  # First, so that missing rights change nothing.
                return await self._cordon()
        except Error:
            raise
        except TimeoutError:
            cause = self._caches.why_stale() or "the server has not answered about the node"
            raise Failure("timeout", f"timed out after {bound:g} s; {cause}") from None

    async def _cordon(self) -> Node | None:
        self._checked = (self._caches.nodes.get(self._name), False)
        node = await self._requests.find_node(self._name)
        if node is not None and not self._options.dry_run:
            message = "already cordoned" if node.cordoned else "cordoned"
            if not node.cordoned:
                node = await self._requests.set_cordon(self._name, True)
            self._progress.emit("cordoned", message)
        self._node_uid = node.uid if node else None
        return node

    def _begin(self, node: Node | None) -> None:
        self._deadline = clock.now() + self._options.timeout
        self._pods.review()
        entries = self._pods.to_leave()
        # A misspelt name must not be reported as a drained node.
        if node is None and not (entries and self._options.delete_when_stuck):
            raise Failure("node_not_found", "there is no such node")
        if refused := sum(entry.refused is not None for entry in entries):
            raise Failure("pods_refused", f"{_pods(refused)} may not be evicted, so none was")
        self._volume_waits.update(entry.pod for entry in self._pods.entries.values())
        self._volume_waits.follow_unused()

    def _dry_run(self, node: Node | None) -> DrainResult:
        if why := self._why_unhealthy(node) if node else _DELETED:
            self._progress.warn(f"pods would be deleted past their budgets: {why}")
        evictable, result = self._evictor.dry_run(), self.result()
        blocked = {pod: why for pod, why in result.blocked.items() if pod not in evictable}
        return dataclasses.replace(result, evicted=tuple(evictable), blocked=blocked)

    async def _step(self) -> bool:
        """Do all that can be done now. Whether the node is drained."""
        self._caches.check_open()
        if self._evictor.fatal is not None:
            raise self._evictor.fatal
        self._refresh()
        try:
            async with asyncio.timeout(max(self._deadline - clock.now(), _TIME_TO_ANSWER)):
                await self._check_node()
                if await (self._force() if self._stuck else self._evict()):
                    return True
        except Error as error:
            if not is_transient(error):
                raise
            self._progress.warn(str(error))
            self._retry.failed()
        except TimeoutError:
            self._retry.failed()
        if not self._wakeup.reached(self._deadline):
            return False
        problem = f"timed out after {self._options.timeout:g} s"
        if self._options.delete_when_stuck and not self._stuck:
            self._become_stuck(problem)
            return False
        if self._stuck:
            problem = "deleting its pods did not finish the drain"
        if trouble := self._caches.why_stale():
            problem += f"; {trouble}"
        elif not self._pods.to_leave() and self._retry.failures:
            problem += "; the server has not confirmed that the node is empty"
        raise Failure("timeout", problem)

    def _refresh(self) -> None:
        pods, volume_waits = self._pods, self._volume_waits
        for entry in pods.review():
            self._evictor.forget(entry)
            if entry.skipped is None:
                volume_waits.start(entry.pod)
        volume_waits.update(entry.pod for entry in pods.entries.values())
        for entry in pods.entries.values():
            if entry.skipped is not None:
                volume_waits.forget(entry.pod)
            elif entry.leaving:
                volume_waits.start(entry.pod)
        if not self._stuck:
            volume_waits.advance()
        self._final_check.review()

    async def _evict(self) -> bool:
        self._evictor.evict()
        if not self._is_empty():
            return False
        if self._volume_waits.is_worth_waiting() and not self._wakeup.reached(self._deadline):
            return False
        if self._volume_waits.detaching():
            if self._options.delete_when_stuck or self._volume_waits.is_worth_waiting():
                return False
            raise Failure("volumes_attached", "its pods are gone, but volumes have not detached")
        if not await self._confirm():
            return False
        self._volume_waits.give_up()
        return True

    async def _force(self) -> bool:
        if not self._forcing:
            if not self._retry.is_due():
                return False
            # Ask the server, since a stalled watch could hide an uncordon meant to stop the drain.
            self._act_on_node(await self._requests.find_node(self._name))
            self._forcing = True
            await self._evictor.abandon()
            self._refresh()
        if not self._evictor.delete() or not await self._delete_attachments():
            return False
        return self._is_empty() and await self._confirm()

    def _is_empty(self) -> bool:
        entries = self._pods.to_leave()
        if entries and all(entry.refused for entry in entries):
            raise Failure("pods_refused", f"{_pods(len(entries))} landed that may not be evicted")
        return not entries

    async def _confirm(self) -> bool:
        if not await self._final_check.is_empty():
            return False
        self._refresh()
        if self._pods.to_leave():  # It landed during the request.
            self._wakeup.set()
            return False
        return True

    async def _check_node(self) -> None:
        """If the cached node is gone, uncordoned or unhealthy, ask the server before acting."""
        node = self._caches.nodes.get(self._name)
        state = (node, self._why_unhealthy(node) is not None)
        is_as_expected = node is not None and node.uid == self._node_uid and node.cordoned
        if is_as_expected and (self._stuck or not state[1]):
            self._checked = None
        elif not self._was_checked(*state) and self._retry.is_due():
            found = await self._requests.find_node(self._name)
            self._checked = state
            self._refresh()
            self._act_on_node(found)

    def _was_checked(self, node: Node | None, is_unhealthy: bool) -> bool:
        # By identity: a node that was cordoned and uncordoned again equals its earlier self.
        return (
            self._checked is not None
            and self._checked[0] is node
            and self._checked[1] == is_unhealthy
        )

    def _why_unhealthy(self, node: Node | None) -> str | None:
        if node is None or not self._options.delete_when_stuck:
            return None
        return node.unhealthy_for(self._options.unhealthy_after, self._wakeup)

    def _act_on_node(self, node: Node | None) -> None:
        if node is None:
            if self._options.delete_when_stuck:
                self._become_stuck(_DELETED)
            elif self._pods.to_leave():
                raise Failure("node_not_found", "the node was deleted with pods still bound to it")
            else:
                self._progress.warn(_DELETED)
                self._volume_waits.give_up()
        elif node.uid != self._node_uid:
            raise Failure("node_not_found", "the node was deleted, and a new one has its name")
        elif not node.cordoned:
            raise Failure("uncordoned", "the node was uncordoned during the drain")
        elif problem := self._why_unhealthy(node):
            self._become_stuck(problem)

    def _become_stuck(self, why: str) -> None:
        if not self._stuck:
            least, most = _TIME_TO_DELETE
            self._stuck = True
            self._retry.reset()
            self._deadline = clock.now() + min(max(self._options.timeout, least), most)
            self._progress.emit("stuck", f"deleting pods past their budgets: {why}")
            self._wakeup.set()

    async def _delete_attachments(self) -> bool:
        """Delete the node's VolumeAttachments, except for pods that stay. Whether that is done."""
        entries = self._pods.entries
        kept = self._volume_waits.in_use(
            uid for uid, e in entries.items() if e.skipped or e.refused
        )
        if self._options.pod_selector:
            kept.add("")  # A disk with no PersistentVolume may belong to a pod that stays.
        for each in self._caches.volumes.attachments(self._name):
            if each.deleting or each.volume in kept or each.uid in self._attachments:
                continue
            if not self._retry.is_due():
                return False
            outcome = await self._requests.delete_attachment(each.name, each.uid)
            if outcome.kind == "accepted":
                self._attachments[each.uid] = each.name
                self._progress.emit("attachment_deleted", f"deleted VolumeAttachment {each.name}")
            elif outcome.kind == "gone":
                self._attachments[each.uid] = None
            else:
                raise Error(outcome.message)
        return True


def _pods(count: int) -> str:
    return "1 pod" if count == 1 else f"{count} pods"
