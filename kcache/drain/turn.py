"""One node's turn in a roll: it begins, and ends, only when the node's workloads are whole.

An empty node no longer shows whose pods it held. So before the first eviction they are written
into an annotation of the node, from which a later run learns what an interrupted one owes.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

import msgspec

from kcache import ApiError, Error
from kcache.drain.failures import is_missing, is_transient
from kcache.drain.nodes import WORKLOADS_ANNOTATION, Node
from kcache.drain.pods import Owner, Pod
from kcache.drain.progress import Progress
from kcache.drain.reports import Failure, Reason
from kcache.drain.requests import Requests
from kcache.drain.workloads import Workloads
from kcache.util import clock
from kcache.util.backoff import Backoff

# The pause after finding a workload short. A look costs two requests.
_LOOK_AGAIN = Backoff(0.1, 5.0)
# An owner that declares no number of pods may never make another. If it does, it is this quick.
_TIME_TO_APPEAR = 10.0
# The least time that a look gets, however little is left of the wait.
_TIME_TO_ANSWER = 10.0


class Share(msgspec.Struct):
    """The ready pods that one workload had on the node. The annotation is a list of these."""

    owner: Owner
    pods: set[str]
    total: int = 0
    """How many pods the workload had on all nodes; 0 until they have been counted."""


class Turn:
    """Waits for the workloads of one node, before it is cordoned and after it is empty.

    A workload counts as whole if it lacks only pods that other turns have removed. Those turns
    wait for it in their turn, so it never lacks more than the nodes in progress held, and the last
    turn to end has seen it complete.
    """

    def __init__(
        self,
        node: str,
        requests: Requests,
        workloads: Workloads,
        running: set[Turn],
        timeout: float,
        progress: Progress,
        report: Callable[[dict[str, Reason]], None],
    ) -> None:
        self._node = node
        self._requests = requests
        self._workloads = workloads
        self._running = running
        self._timeout = timeout
        self._progress = progress
        self._report = report
        self._shares: dict[Owner, Share] = {}
        self._short: dict[Owner, str] = {}
        self._is_saved = True
        self._is_annotated = False

    async def begin(
        self, node: Node, pods: Callable[[], Iterable[Pod]], check: Callable[[], None]
    ) -> None:
        """Wait until the node's `pods` can be spared. `check` may raise to end the wait."""
        if node.cordoned and node.workloads is not None:
            self._resume(node.workloads)
        deadline, has_waited = clock.now() + self._timeout, True
        while has_waited:  # Meanwhile, pods may have landed and other workloads fallen short.
            self.hold(pods())
            has_waited = await self._wait(deadline, check, is_empty=False)
        check()

    def hold(self, pods: Iterable[Pod]) -> bool:
        """Take note of the pods that are to leave. Whether `save` must precede their eviction."""
        # A workload loses nothing with a pod that is not ready, whose replacement may never be.
        for pod in pods:
            if pod.owner and pod.is_replaceable and pod.ready:
                share = self._shares.setdefault(pod.owner, Share(pod.owner, set()))
                self._is_saved &= pod.name in share.pods
                share.pods.add(pod.name)
        return not self._is_saved

    async def save(self) -> None:
        text = msgspec.json.encode(list(self._shares.values()), order="deterministic").decode()
        try:
            await self._requests.annotate(self._node, text)
            self._is_annotated = True
        except ApiError as error:
            if error.status >= 500 or error.status in (401, 409, 429):
                raise
            if not is_missing(error):
                self._progress.warn(f"a second run would not know what this one evicts: {error}")
        self._is_saved = True
        self._running.add(self)

    @property
    def has_workloads(self) -> bool:
        return bool(self._shares)

    async def wait_until_whole(self, check: Callable[[], None]) -> None:
        """Wait until the workloads of the empty node are whole again."""
        await self._wait(clock.now() + self._timeout, check, is_empty=True)

    async def forget(self) -> None:
        if self._is_annotated:
            try:
                await self._requests.annotate(self._node, None)
            except Error as error:
                if not is_missing(error):
                    self._progress.warn(str(error))

    def close(self) -> None:
        self._running.discard(self)

    def blocked(self) -> dict[str, Reason]:
        return {
            f"{owner.namespace}/{name}": Reason("replacement_not_ready", problem)
            for owner, problem in self._short.items()
            for name in sorted(self._shares[owner].pods)
        }

    def _resume(self, annotation: str) -> None:
        self._is_annotated = True
        try:
            shares = msgspec.json.decode(annotation, type=list[Share])
        except msgspec.DecodeError as error:
            problem = f"its annotation {WORKLOADS_ANNOTATION} is malformed ({error}); remove it"
            raise Failure("workload_short", problem) from None
        self._shares = {share.owner: share for share in shares}
        self._running.add(self)

    async def _wait(self, deadline: float, check: Callable[[], None], *, is_empty: bool) -> bool:
        """Look at each workload until it is whole. Whether any was not at the first look."""
        waiting, began, pauses = deque(self._shares), clock.now(), 0
        unseen = len(waiting)
        while waiting:
            check()
            owner, is_late = waiting.popleft(), clock.now() >= deadline
            problem = await self._look(owner, began, deadline, is_empty=is_empty)
            unseen -= 1
            self._note(owner, problem)
            if problem is None:
                if is_empty:  # At once, or two turns could each leave the waiting to the other.
                    del self._shares[owner]
                continue
            waiting.append(owner)
            if unseen > 0:
                continue
            if is_late:
                lead = "its pods have left, but" if is_empty else "none was evicted, since"
                more = f", and {len(self._short) - 1} more are" if len(self._short) > 1 else ""
                problem = f"{lead} after {self._timeout:g} s {problem}{more}"
                raise Failure("workload_short", problem)
            pauses += 1
            await asyncio.sleep(min(_LOOK_AGAIN.delay(pauses), deadline - clock.now()))
        return pauses > 0

    async def _look(
        self, owner: Owner, began: float, deadline: float, *, is_empty: bool
    ) -> str | None:
        """What keeps a workload from being whole."""
        try:
            async with asyncio.timeout(max(deadline - clock.now(), _TIME_TO_ANSWER)):
                workload = await self._workloads.read(owner)
        except Error as error:
            if not is_transient(error):
                raise
            return f"{owner} may be short: {error}"
        except TimeoutError:
            return f"{owner} may be short: the server has not answered"
        if workload is None:
            return None
        own = self._shares[owner]
        shares = {
            turn._node: turn._shares[owner] for turn in self._running if owner in turn._shares
        }
        own.total = own.total or max(len(workload.pods), 1, *(s.total for s in shares.values()))
        removed = {node: share.pods for node, share in shares.items() if node != self._node}
        if not is_empty:  # Moving a pod that is not ready, or gone already, costs nothing more.
            removed[self._node] = own.pods | {p.name for p in workload.pods if p.node == self._node}
        excused = sum(len(pods) - workload.ready_on(node, pods) for node, pods in removed.items())
        wanted = workload.wants(own.total)
        if not workload.replaces and clock.now() >= min(began + _TIME_TO_APPEAR, deadline):
            wanted = min(wanted, len(workload.pods))
        return None if workload.ready + excused >= wanted else workload.describe(wanted)

    def _note(self, owner: Owner, problem: str | None) -> None:
        if problem is None:
            self._short.pop(owner, None)
        else:
            if owner not in self._short:
                reason = Reason("replacement_not_ready", problem)
                for name in sorted(self._shares[owner].pods):
                    key = f"{owner.namespace}/{name}"
                    self._progress.emit("blocked", problem, pod=key, reason=reason)
            self._short[owner] = problem
        self._report(self.blocked())
