"""One drain of one node: a loop that acts on the cached state, and sleeps until that changes."""

from __future__ import annotations

import asyncio
import dataclasses

from kcache import Error
from kcache.drain.alarm import Alarm, Pause
from kcache.drain.cluster import Cluster
from kcache.drain.confirmation import Confirmation
from kcache.drain.moves import Moves
from kcache.drain.nodes import Node
from kcache.drain.options import Options
from kcache.drain.progress import Progress
from kcache.drain.removals import Removals
from kcache.drain.reports import DrainResult, Failure
from kcache.drain.roster import Roster
from kcache.drain.server import Server, is_passing
from kcache.util.tasks import clean_up

# Deletes take effect at once, so a stuck drain gets its timeout again, within these bounds.
_TIME_TO_DELETE = (10.0, 60.0)
# So that a short timeout still tells which pods are blocked, and an empty node is confirmed.
_TIME_TO_ANSWER = 10.0
_DELETED = "the node has been deleted"


class Run:
    def __init__(
        self,
        name: str,
        server: Server,
        cluster: Cluster,
        options: Options,
        progress: Progress,
    ) -> None:
        self._name = name
        self._server = server
        self._cluster = cluster
        self._options = options
        self._progress = progress
        self._alarm = alarm = Alarm()
        self._roster = Roster(options, alarm, progress)
        self._moves = Moves(name, cluster.volumes, options, alarm, progress)
        self._removals = Removals(
            server, cluster, self._roster, self._moves, options, alarm, progress
        )
        self._pause = Pause(alarm, options.retry_interval)
        self._confirmation = Confirmation(
            name, server, cluster, self._roster, options, alarm, self._pause
        )
        self._began = self._deadline = alarm.now
        self._stuck = self._forcing = False
        self._node_uid: str | None = None
        self._doubted: tuple[Node | None, bool] | None = None
        """A cached state of the node that the server has contradicted, or has yet to follow."""
        self._attachments: dict[str, str | None] = {}
        """Those dealt with, by UID; with a name if this drain deleted them."""

    def changed(self, namespace: str | None) -> None:
        if namespace is None or namespace in self._roster.namespaces:
            self._alarm.ring()

    def watch_failed(self, error: Error) -> None:
        self._progress.warn(str(error))

    def result(self) -> DrainResult:
        blocked = self._confirmation.blocked()
        blocked |= {} if self._stuck else self._moves.detaching()
        return DrainResult(
            node=self._name,
            evicted=tuple(self._roster.removed["evicted"]),
            deleted=tuple(self._roster.removed["deleted"]),
            skipped=self._roster.skipped(),
            blocked=blocked | self._roster.blocked(),
            deleted_attachments=tuple(filter(None, self._attachments.values())),
            warnings=tuple(self._progress.warnings),
            dry_run=self._options.dry_run,
            seconds=self._alarm.now - self._began,
        )

    async def drain(self) -> DrainResult:
        cluster, roster = self._cluster, self._roster
        node = await self._prepare()
        subscription = cluster.pods.add_handler(
            on_add=roster.put,
            on_update=roster.put,
            on_delete=roster.remove,
            field_selector=f"spec.nodeName={self._name}",
        )
        cluster.listeners[self] = None
        try:
            await subscription.wait_idle()
            self._begin(node)
            if self._options.dry_run:
                return self._rehearse(node)
            self._judge_node(node)
            while not await self._step():
                await self._alarm.sleep()
            return self.result()
        finally:
            subscription.cancel()
            del cluster.listeners[self]
            await clean_up(self._removals.abandon, self._confirmation.close)
            roster.review()

    async def _prepare(self) -> Node | None:
        # With delete_when_stuck, the timeout is a cue to delete, not a bound on the call.
        bound = max(self._options.timeout, _TIME_TO_ANSWER)
        try:
            async with asyncio.timeout(None if self._options.delete_when_stuck else bound):
                await self._cluster.wait_synced()  # First, so that missing rights change nothing.
                return await self._cordon()
        except Error:
            raise
        except TimeoutError:
            cause = self._cluster.trouble() or "the server has not answered about the node"
            raise Failure("timeout", f"timed out after {bound:g} s; {cause}") from None

    async def _cordon(self) -> Node | None:
        self._doubted = (self._cluster.nodes.get(self._name), False)
        node = await self._server.find_node(self._name)
        if node is not None and not self._options.dry_run:
            message = "already cordoned" if node.cordoned else "cordoned"
            if not node.cordoned:
                node = await self._server.set_cordon(self._name, True)
            self._progress.tell("cordoned", message)
        self._node_uid = node.uid if node else None
        return node

    def _begin(self, node: Node | None) -> None:
        self._deadline = self._alarm.now + self._options.timeout
        self._roster.review()
        entries = self._roster.to_leave()
        # A misspelt name must not pass for an empty node.
        if node is None and not (entries and self._options.delete_when_stuck):
            raise Failure("node_not_found", "there is no such node")
        if refused := sum(entry.refused is not None for entry in entries):
            raise Failure("pods_refused", f"{_pods(refused)} may not be evicted, so none was")
        self._moves.survey(entry.pod for entry in self._roster.entries.values())
        self._moves.adopt_leftovers()

    def _rehearse(self, node: Node | None) -> DrainResult:
        if why := self._illness(node) if node else _DELETED:
            self._progress.warn(f"pods would be deleted past their budgets: {why}")
        evictable, result = self._removals.rehearse(), self.result()
        blocked = {pod: why for pod, why in result.blocked.items() if pod not in evictable}
        return dataclasses.replace(result, evicted=tuple(evictable), blocked=blocked)

    async def _step(self) -> bool:
        """Do all that can be done now. Whether the node is drained."""
        self._cluster.check_open()
        if self._removals.fatal is not None:
            raise self._removals.fatal
        self._take_stock()
        try:
            async with asyncio.timeout(max(self._deadline - self._alarm.now, _TIME_TO_ANSWER)):
                await self._check_node()
                if await (self._force() if self._stuck else self._evict()):
                    return True
        except Error as error:
            if not is_passing(error):
                raise
            self._progress.warn(str(error))
            self._pause.begin()
        except TimeoutError:
            self._pause.begin()
        if not self._alarm.reached(self._deadline):
            return False
        problem = f"timed out after {self._options.timeout:g} s"
        if self._options.delete_when_stuck and not self._stuck:
            self._become_stuck(problem)
            return False
        if self._stuck:
            problem = "deleting its pods did not finish the drain"
        if trouble := self._cluster.trouble():
            problem += f"; {trouble}"
        elif not self._roster.to_leave() and self._pause.failures:
            problem += "; the server has not confirmed that the node is empty"
        raise Failure("timeout", problem)

    def _take_stock(self) -> None:
        roster, moves = self._roster, self._moves
        for entry in roster.review():
            self._removals.forget(entry)
            if entry.skipped is None:
                moves.start(entry.pod)
        moves.survey(entry.pod for entry in roster.entries.values())
        for entry in roster.entries.values():
            if entry.skipped is not None:
                moves.forget(entry.pod)
            elif entry.leaving:
                moves.start(entry.pod)
        if not self._stuck:
            moves.advance()
        self._confirmation.review()

    async def _evict(self) -> bool:
        self._removals.evict()
        if not self._is_empty():
            return False
        if self._moves.is_worth_waiting() and not self._alarm.reached(self._deadline):
            return False
        if self._moves.detaching():
            if self._options.delete_when_stuck or self._moves.is_worth_waiting():
                return False
            raise Failure("volumes_attached", "its pods are gone, but volumes have not detached")
        if not await self._confirm():
            return False
        self._moves.give_up()
        return True

    async def _force(self) -> bool:
        if not self._forcing:
            if not self._pause.is_over():
                return False
            # Someone may have uncordoned it to call the drain off, unseen by a stalled watch.
            self._judge_node(await self._server.find_node(self._name))
            self._forcing = True
            await self._removals.abandon()
            self._take_stock()
        if not self._removals.delete() or not await self._delete_attachments():
            return False
        return self._is_empty() and await self._confirm()

    def _is_empty(self) -> bool:
        entries = self._roster.to_leave()
        if entries and all(entry.refused for entry in entries):
            raise Failure("pods_refused", f"{_pods(len(entries))} landed that may not be evicted")
        return not entries

    async def _confirm(self) -> bool:
        if not await self._confirmation.ask():
            return False
        self._take_stock()
        if self._roster.to_leave():  # It landed during the request.
            self._alarm.ring()
            return False
        return True

    async def _check_node(self) -> None:
        """Neither give up nor start deleting on the word of a cache."""
        node = self._cluster.nodes.get(self._name)
        state = (node, self._illness(node) is not None)
        is_sound = node is not None and node.uid == self._node_uid and node.cordoned
        if is_sound and (self._stuck or not state[1]):
            self._doubted = None
        elif not self._is_doubted(*state) and self._pause.is_over():
            found = await self._server.find_node(self._name)
            self._doubted = state
            self._take_stock()
            self._judge_node(found)

    def _is_doubted(self, node: Node | None, is_ill: bool) -> bool:
        # By identity: a node that was cordoned and uncordoned again equals its earlier self.
        return self._doubted is not None and self._doubted[0] is node and self._doubted[1] == is_ill

    def _illness(self, node: Node | None) -> str | None:
        if node is None or not self._options.delete_when_stuck:
            return None
        return node.ill_for(self._options.unhealthy_after, self._alarm)

    def _judge_node(self, node: Node | None) -> None:
        if node is None:
            if self._options.delete_when_stuck:
                self._become_stuck(_DELETED)
            elif self._roster.to_leave():
                raise Failure("node_not_found", "the node was deleted with pods still bound to it")
            else:
                self._progress.warn(_DELETED)
                self._moves.give_up()
        elif node.uid != self._node_uid:
            raise Failure("node_not_found", "the node was deleted, and a new one has its name")
        elif not node.cordoned:
            raise Failure("uncordoned", "the node was uncordoned during the drain")
        elif illness := self._illness(node):
            self._become_stuck(illness)

    def _become_stuck(self, why: str) -> None:
        if not self._stuck:
            least, most = _TIME_TO_DELETE
            self._stuck = True
            self._pause.end()
            self._deadline = self._alarm.now + min(max(self._options.timeout, least), most)
            self._progress.tell("stuck", f"deleting pods past their budgets: {why}")
            self._alarm.ring()

    async def _delete_attachments(self) -> bool:
        """All but those of pods that stay. Whether none is left to delete."""
        entries = self._roster.entries
        kept = self._moves.in_use(uid for uid, e in entries.items() if e.skipped or e.refused)
        if self._options.pod_selector:
            kept.add("")  # Nothing says whose a disk without a PersistentVolume is.
        for each in self._cluster.volumes.attachments(self._name):
            if each.deleting or each.volume in kept or each.uid in self._attachments:
                continue
            if not self._pause.is_over():
                return False
            answer = await self._server.delete_attachment(each.name, each.uid)
            if answer.kind == "accepted":
                self._attachments[each.uid] = each.name
                self._progress.tell("attachment_deleted", f"deleted VolumeAttachment {each.name}")
            elif answer.kind == "gone":
                self._attachments[each.uid] = None
            else:
                raise Error(answer.message)
        return True


def _pods(count: int) -> str:
    return "1 pod" if count == 1 else f"{count} pods"
