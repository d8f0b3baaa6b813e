"""Waits for each evicted pod's volumes to detach from the node and attach to another."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kcache.drain.options import Options
from kcache.drain.pods import Pod
from kcache.drain.progress import Progress
from kcache.drain.reports import Reason
from kcache.drain.volumes import Volume, VolumeIndex
from kcache.drain.wakeup import Wakeup
from kcache.util import clock


@dataclass(slots=True)
class _Wait:
    """The wait for one pod's volumes: first to detach, then to attach elsewhere."""

    pod: Pod | None
    """None for volumes that were shared, or whose pod had left before this drain began."""
    volumes: list[Volume]
    deadline: float
    detached: bool = False
    overdue: bool = False
    """The deadline to detach has passed, so the next pod no longer waits for this one."""
    pod_left_at: float = math.inf


class VolumeWaits:
    """Follows the volumes of one node's pods, and says when the next such pod may leave."""

    def __init__(
        self, node: str, volumes: VolumeIndex, options: Options, wakeup: Wakeup, progress: Progress
    ) -> None:
        self._node = node
        self._volumes = volumes
        self._options = options
        self._wakeup = wakeup
        self._progress = progress
        self._used: dict[str, list[Volume]] = {}
        """The volumes of each unfinished pod on the node, by the pod's UID."""
        self._own: dict[str, list[Volume]] = {}
        """Those that are attached and not shared, for each pod that has not begun to leave."""
        self._shared: set[str] = set()
        self._checked: set[str] = set()
        self._started: set[str] = set()
        self._waits: list[_Wait] = []
        self._node_exists = True

    def update(self, pods: Iterable[Pod]) -> None:
        """Work out which of the node's pods have attached volumes to themselves."""
        self._used = {}
        for pod in pods:
            if pod.claims and not pod.finished:
                self._used[pod.uid] = self._volumes.of(pod)
            elif not pod.terminating:  # It has finished by itself, so no replacement follows.
                self._own.pop(pod.uid, None)
        users = Counter(volume.name for volumes in self._used.values() for volume in volumes)
        self._shared.update(name for name, count in users.items() if count > 1)
        for uid, volumes in self._used.items():
            if uid in self._started:
                continue
            attached = [each for each in volumes if self._volumes.is_on(each, self._node)]
            for volume in attached:
                if volume.name not in self._checked:
                    self._checked.add(volume.name)
                    if self._volumes.is_elsewhere(volume, self._node):
                        self._shared.add(volume.name)
            self._own[uid] = [each for each in attached if each.name not in self._shared]

    def follow_unused(self) -> None:
        """Wait for the attached volumes that no pod here uses, as after an interrupted drain."""
        followed = {each.name for wait in self._waits if not wait.detached for each in wait.volumes}
        names = self._volumes.on_node(self._node) - self.in_use(self._used) - followed
        if names and self._node_exists:
            volumes = [self._volumes.named(name) for name in sorted(names)]
            deadline = clock.now() + self._options.detach_timeout
            self._waits.append(_Wait(None, volumes, deadline))
            self._wakeup.set()

    def in_use(self, uids: Iterable[str]) -> set[str]:
        return {volume.name for uid in uids for volume in self._used.get(uid, ())}

    def takes_turn(self, pod: Pod) -> bool:
        """Whether a pod has attached volumes of its own. Such pods leave one at a time."""
        return bool(self._own.get(pod.uid)) and not pod.finished

    def start(self, pod: Pod) -> None:
        """Follow the volumes of a pod that is leaving, whoever removed it. Safe to repeat."""
        if volumes := self._own.pop(pod.uid, None):
            grace = self._options.grace_period
            if grace is None or (pod.terminating and pod.grace < grace):
                grace = pod.grace
            self._started.add(pod.uid)
            deadline = clock.now() + grace + self._options.detach_timeout
            self._waits.append(_Wait(pod, volumes, deadline))

    def forget(self, pod: Pod) -> None:
        """The pod stays after all, and so do its volumes."""
        self._own.pop(pod.uid, None)
        self._waits = [wait for wait in self._waits if not wait.pod or wait.pod.uid != pod.uid]

    def advance(self) -> None:
        self._waits = [wait for wait in self._waits if self._advance(wait)]

    def ahead(self) -> str | None:
        """What the next pod with volumes has to wait for."""
        for wait in self._waits:
            if not wait.overdue:
                return f"the volumes of {wait.pod.key if wait.pod else 'an earlier pod'}"
        return None

    def detaching(self) -> dict[str, Reason]:
        return {
            wait.pod.key: Reason("volume_detaching", f"still attached: {_names(wait.volumes)}")
            for wait in self._waits
            if wait.pod and not wait.detached
        }

    def still_attached(self) -> str:
        """The names of the volumes that should have detached and have not."""
        waited = (each for wait in self._waits if not wait.detached for each in wait.volumes)
        return _names(each for each in waited if self._volumes.is_on(each, self._node))

    def is_worth_waiting(self) -> bool:
        """Whether any volume has time left. Each gets `detach_timeout` after its pod is gone."""
        limit = self._options.detach_timeout
        return any(
            not (wait.overdue and self._wakeup.reached(wait.pod_left_at + limit))
            for wait in self._waits
        )

    def give_up(self) -> None:
        """Warn of whatever a successful drain leaves unfinished."""
        for wait in self._waits:
            if not wait.overdue:
                self._warn(wait)
        self._waits = []

    def node_deleted(self) -> None:
        """Stop waiting: with the Node gone, there is no machine left to protect."""
        self._node_exists = False
        self.give_up()

    def _advance(self, wait: _Wait) -> bool:
        """Bring one wait up to date, and return whether it continues."""
        uid, node = wait.pod.uid if wait.pod else None, self._node
        if uid not in self._used:
            wait.pod_left_at = min(wait.pod_left_at, clock.now())
        # A volume that another pod on this node has begun to use will not detach yet.
        taken_over = self.in_use(other for other in self._used if other != uid)
        wait.volumes = [each for each in wait.volumes if each.name not in taken_over]
        key = wait.pod.key if wait.pod else None
        if wait.volumes and not wait.detached:
            if any(self._volumes.is_on(volume, node) for volume in wait.volumes):
                if not wait.overdue and self._wakeup.reached(wait.deadline):
                    wait.overdue = True
                    self._warn(wait)
                return True
            self._progress.emit("detached", f"detached {_names(wait.volumes)}", pod=key)
            wait.detached, wait.deadline = True, clock.now() + self._options.reattach_timeout
        wait.volumes = [each for each in wait.volumes if self._volumes.is_wanted(each)]
        if not wait.volumes or wait.overdue or not self._options.reattach_timeout:
            return False
        if all(self._volumes.is_elsewhere(volume, node) for volume in wait.volumes):
            self._progress.emit("reattached", f"reattached {_names(wait.volumes)}", pod=key)
            return False
        if self._wakeup.reached(wait.deadline):
            self._warn(wait)
            return False
        return True

    def _warn(self, wait: _Wait) -> None:
        volumes, node = self._volumes, self._node
        if wait.detached:
            late = [each for each in wait.volumes if not volumes.is_elsewhere(each, node)]
        else:
            late = [each for each in wait.volumes if volumes.is_on(each, node)]
        problem = "not attached to another node" if wait.detached else "still attached"
        self._progress.warn(f"{problem}: {_names(late)}", pod=wait.pod.key if wait.pod else None)


def _names(volumes: Iterable[Volume]) -> str:
    return ", ".join(volume.name for volume in volumes)
