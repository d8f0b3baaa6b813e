"""One drain of one node: a loop that acts on the cached state, and sleeps until that changes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from kcache import ApiError, Error
from kcache.drain.attachment_deleter import AttachmentDeleter
from kcache.drain.caches import SharedCaches
from kcache.drain.dry_run import DryRun
from kcache.drain.evictor import Evictor
from kcache.drain.failures import is_missing, is_transient
from kcache.drain.final_check import FinalCheck
from kcache.drain.node_monitor import NodeMonitor
from kcache.drain.nodes import Node
from kcache.drain.options import Options
from kcache.drain.pod_source import PodSource
from kcache.drain.pod_tracker import PodTracker
from kcache.drain.progress import Progress
from kcache.drain.reports import DrainResult, Failure, Reason, count_pods
from kcache.drain.requests import DAEMON_SETS, Requests
from kcache.drain.rights import MissingRights
from kcache.drain.statistics import DrainRecord
from kcache.drain.turn import Turn
from kcache.drain.volume_waits import VolumeWaits
from kcache.drain.wakeup import RetryDelay, Wakeup
from kcache.drain.workloads import Workloads
from kcache.util import clock
from kcache.util.tasks import clean_up

# Once it starts deleting, a stuck drain gets its timeout again, kept within these bounds.
_TIME_TO_DELETE = (10.0, 60.0)
# The least time that requests get, so that a drain with a very short timeout can still report
# which pods are blocked, or confirm that the node is empty.
_TIME_TO_ANSWER = 10.0
_DELETED = "the node has been deleted"
NOT_STARTED = "too many other nodes have failed"


class NodeDrain:
    """Drains one node, once. Each pass of its loop does all that the cached state allows."""

    def __init__(
        self,
        name: str,
        requests: Requests,
        caches: SharedCaches,
        options: Options,
        progress: Progress,
        record: DrainRecord,
        missing: MissingRights,
        workloads: Workloads,
    ) -> None:
        self._name = name
        self._requests = requests
        self._caches = caches
        self._options = options
        self._progress = progress
        self._record = record
        self._missing = missing
        self._wakeup = wakeup = Wakeup()
        self._node = NodeMonitor(name, requests, caches, options, wakeup)
        self._turn: Turn | None = None
        if (patience := options.replacement_timeout) and not options.dry_run:
            self._turn = Turn(
                name, requests, workloads, caches.turns, patience, progress, self._report
            )
        self._pods = PodTracker(options, wakeup, progress)
        self._source = PodSource(name, requests, caches, self._pods, wakeup)
        self._volume_waits = VolumeWaits(name, caches.volumes, options, wakeup, progress)
        self._evictor = Evictor(
            requests,
            caches,
            self._pods,
            self._volume_waits,
            options,
            wakeup,
            progress,
            record.evictions,
        )
        self._retry = RetryDelay(wakeup, options.retry_interval)
        self._final_check = FinalCheck(
            name, requests, self._source, self._pods, options, wakeup, self._retry
        )
        self._began = self._deadline = clock.now()
        self._has_begun = self._stuck = self._forcing = False
        self._dry_run = DryRun(self._pods, caches.budgets, options, progress)
        self._attachments = AttachmentDeleter(name, requests, caches.volumes, options, progress)

    def changed(self, namespace: str | None) -> None:
        if namespace is None or namespace in self._pods.namespaces:
            self._wakeup.set()

    def watch_failed(self, error: Error) -> None:
        self._progress.warn(str(error))

    def result(self) -> DrainResult:
        result = DrainResult(
            node=self._name,
            evicted=tuple(self._pods.removed["evicted"]),
            deleted=tuple(self._pods.removed["deleted"]),
            skipped=self._pods.skipped(),
            blocked=self._blocked(),
            deleted_attachments=tuple(self._attachments.deleted),
            warnings=tuple(self._progress.warnings),
            dry_run=bool(self._options.dry_run),
            seconds=clock.now() - self._began,
        )
        return self._dry_run.amend(result) if result.dry_run else result

    async def drain(self, may_begin: Callable[[], bool]) -> DrainResult:
        """`may_begin` is asked while the node waits for its turn."""
        caches, turn = self._caches, self._turn
        caches.listeners[self] = None
        try:
            node = await self._prepare(may_begin)
            self._begin(node)
            if self._options.dry_run:
                if why := self._node.why_unhealthy(node) if node else _DELETED:
                    self._progress.warn(f"pods would be deleted past their budgets: {why}")
                await self._dry_run.run(self._requests, self._wakeup)
            else:
                self._act_on_node(node)
                await self._empty_node()
                if turn is not None:
                    await self._end_turn(turn)
        finally:
            del caches.listeners[self]
            self._node.close()
            if turn is not None:
                turn.close()
            await clean_up(self._evictor.abandon, self._source.close)
            if self._has_begun:
                self._pods.review()
            self._advise()
        return self.result()

    async def _prepare(self, may_begin: Callable[[], bool]) -> Node | None:
        async with self._bounded():  # First, so that a drain that cannot work changes nothing.
            await self._caches.wait_synced()
            # A dry run has no final check, so it must not go by a cache that may lag.
            await self._source.start(consistent=bool(self._options.dry_run))
        if self._turn is not None:
            await self._wait_for_turn(self._turn, may_begin)
        async with self._bounded():
            node, changed = await self._node.cordon()
        if node is not None and not self._options.dry_run:
            self._progress.emit("cordoned", "cordoned" if changed else "already cordoned")
        if self._options.check_daemon_sets:
            await self._pods.find_orphans(self._has_daemon_set)
        return node

    async def _empty_node(self) -> None:
        while not await self._step():
            self._report(self._blocked())
            await self._wakeup.wait()

    async def _end_turn(self, turn: Turn) -> None:
        self._progress.emit("emptied", "its pods have left")
        while turn.has_workloads:
            began = clock.now()
            await turn.wait_until_whole(self._caches.check_open)
            self._deadline += clock.now() - began
            await self._empty_node()  # A replacement that tolerates the cordon may have come here.
        await turn.forget()

    @contextlib.asynccontextmanager
    async def _bounded(self) -> AsyncIterator[None]:
        # With delete_when_stuck, the timeout says when to start deleting, not when to give up.
        bound = max(self._options.timeout, _TIME_TO_ANSWER)
        try:
            async with asyncio.timeout(None if self._options.delete_when_stuck else bound):
                yield
        except Error:
            raise
        except TimeoutError:
            cause = self._why_stale() or "the server has not answered about the node"
            raise Failure("timeout", f"timed out after {bound:g} s; {cause}") from None

    async def _wait_for_turn(self, turn: Turn, may_begin: Callable[[], bool]) -> None:
        def check() -> None:
            self._caches.check_open()
            if not may_begin():
                raise Failure("not_started", NOT_STARTED)

        async with self._bounded():
            node = await self._requests.find_node(self._name, patient=True)
        if node is not None:
            await turn.begin(node, self._pods.present, check)

    async def _has_daemon_set(self, namespace: str, name: str) -> bool:
        try:
            await self._requests.read_daemon_set(namespace, name)
        except ApiError as error:
            if is_missing(error):
                return False
            if error.status != 403:
                raise
            self._missing.note("safer", "get", DAEMON_SETS)  # The owner reference has to do.
        return True

    def _advise(self) -> None:
        self._caches.note_missing_rights(self._missing)
        if advice := self._missing.take_advice():
            self._progress.warn(advice)

    def _why_stale(self) -> str | None:
        return str(self._source.error or "") or self._caches.why_stale()

    def _report(self, blocked: dict[str, Reason]) -> None:
        self._record.blocked = blocked

    def _begin(self, node: Node | None) -> None:
        self._deadline, self._has_begun = clock.now() + self._options.timeout, True
        self._pods.review()
        entries = self._pods.to_leave()
        # A misspelt name must not be reported as a drained node.
        if node is None and not (entries and self._options.delete_when_stuck):
            raise Failure("node_not_found", "there is no such node")
        if refused := sum(entry.refused is not None for entry in entries):
            raise Failure("pods_refused", f"{count_pods(refused)} may not be evicted, so none was")
        self._volume_waits.update(entry.pod for entry in self._pods.entries.values())
        self._volume_waits.follow_unused()

    def _blocked(self) -> dict[str, Reason]:
        short = self._turn.blocked() if self._turn else {}
        if not self._has_begun:
            return short
        detaching = {} if self._stuck else self._volume_waits.detaching()
        return self._final_check.blocked() | detaching | self._pods.blocked() | short

    async def _step(self) -> bool:
        """Do all that can be done now. Whether the node is drained."""
        self._caches.check_open()
        if fatal := self._evictor.fatal or self._source.fatal:
            raise fatal
        self._advise()
        self._refresh()
        try:
            async with asyncio.timeout(max(self._deadline - clock.now(), _TIME_TO_ANSWER)):
                is_suspect = self._node.needs_check(ignore_health=self._stuck)
                if is_suspect and self._retry.is_due():
                    await self._check_node()
                act = self._force if self._stuck else self._evict
                if await self._note_workloads() and await act():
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
        if forbidden := self._requests.forbidden():
            raise forbidden
        if self._stuck:
            problem = "deleting its pods did not finish the drain"
        if stale := self._why_stale():
            problem += f"; {stale}"
        elif not self._pods.to_leave() and (volumes := self._volume_waits.still_attached()):
            problem += f"; still attached: {volumes}"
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

    async def _note_workloads(self) -> bool:
        """Whether a later run would know of every pod that this one may now remove."""
        while self._turn is not None and self._turn.hold(self._pods.present()):
            if not self._retry.is_due():
                return False
            await self._turn.save()
            self._refresh()
        return True

    async def _evict(self) -> bool:
        self._evictor.evict()
        if not self._is_empty():
            return False
        waits = self._volume_waits
        waits.follow_unused()
        if waits.is_worth_waiting() and not self._wakeup.reached(self._deadline):
            return False
        if volumes := waits.still_attached():
            if self._options.delete_when_stuck or waits.is_worth_waiting():
                return False
            problem = f"its pods are gone, but these volumes have not detached: {volumes}"
            raise Failure("volumes_attached", problem)
        if not await self._confirm():
            return False
        waits.follow_unused()  # For a pod that came and went during that request.
        if waits.still_attached():
            return False
        waits.give_up()
        return True

    async def _force(self) -> bool:
        if not self._forcing:
            if not self._retry.is_due():
                return False
            # Ask the server, since a stalled watch could hide an uncordon meant to stop the drain.
            self._act_on_node(await self._node.check())
            self._forcing = True
            await self._evictor.abandon()
            self._refresh()
        if not self._evictor.delete():
            return False
        staying = (uid for uid, each in self._pods.entries.items() if each.skipped or each.refused)
        if not await self._attachments.delete(self._volume_waits.in_use(staying), self._retry):
            return False
        return self._is_empty() and await self._confirm()

    def _is_empty(self) -> bool:
        entries = self._pods.to_leave()
        if entries and all(entry.refused for entry in entries):
            raise Failure(
                "pods_refused", f"{count_pods(len(entries))} landed that may not be evicted"
            )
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
        node = await self._node.check()
        self._refresh()
        self._act_on_node(node)

    def _act_on_node(self, node: Node | None) -> None:
        if node is None:
            if self._options.delete_when_stuck:
                self._become_stuck(_DELETED)
            elif self._pods.to_leave():
                raise Failure("node_not_found", "the node was deleted with pods still bound to it")
            else:
                self._progress.warn(_DELETED)
                self._volume_waits.node_deleted()
            return
        self._node.require_cordoned(node)
        if problem := self._node.why_unhealthy(node):
            self._become_stuck(problem)

    def _become_stuck(self, why: str) -> None:
        if not self._stuck:
            least, most = _TIME_TO_DELETE
            self._stuck = True
            self._retry.reset()
            self._deadline = clock.now() + min(max(self._options.timeout, least), most)
            self._progress.emit("stuck", f"deleting pods past their budgets: {why}")
            self._wakeup.set()
