"""Moves a node's attached volumes one pod at a time: off the node, then onto another."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kcache.drain.alarm import Alarm
from kcache.drain.options import Options
from kcache.drain.pods import Pod
from kcache.drain.progress import Progress
from kcache.drain.reports import Reason
from kcache.drain.volumes import Volume, Volumes


@dataclass(slots=True)
class _Move:
    pod: Pod | None
    """None for volumes whose pod had left before this drain began."""
    volumes: list[Volume]
    deadline: float
    detached: bool = False
    overdue: bool = False
    """It has had its time, and holds up no other pod."""
    pod_left_at: float = math.inf


class Moves:
    def __init__(
        self, node: str, volumes: Volumes, options: Options, alarm: Alarm, progress: Progress
    ) -> None:
        self._node = node
        self._volumes = volumes
        self._options = options
        self._alarm = alarm
        self._progress = progress
        self._used: dict[str, list[Volume]] = {}
        """By the UID of each unfinished pod on the node."""
        self._own: dict[str, list[Volume]] = {}
        """Of those, what is attached and not shared, until the pod's move starts."""
        self._shared: set[str] = set()
        self._checked: set[str] = set()
        self._started: set[str] = set()
        self._moves: list[_Move] = []

    def survey(self, pods: Iterable[Pod]) -> None:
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

    def adopt_leftovers(self) -> None:
        """Volumes that no pod here uses are on their way off, as after an interrupted drain."""
        used = self.in_use(self._used)
        names = {each.volume for each in self._volumes.attachments(self._node)} - used - {""}
        if names:
            volumes = [self._volumes.named(name) for name in sorted(names)]
            self._moves.append(_Move(None, volumes, self._alarm.now + self._options.detach_timeout))

    def in_use(self, uids: Iterable[str]) -> set[str]:
        return {volume.name for uid in uids for volume in self._used.get(uid, ())}

    def takes_turn(self, pod: Pod) -> bool:
        return bool(self._own.get(pod.uid)) and not pod.finished

    def start(self, pod: Pod) -> None:
        """Follow the volumes of a pod that is leaving, whoever removed it. Safe to repeat."""
        if volumes := self._own.pop(pod.uid, None):
            grace = self._options.grace_period
            grace = pod.grace if grace is None or pod.terminating else grace
            self._started.add(pod.uid)
            deadline = self._alarm.now + grace + self._options.detach_timeout
            self._moves.append(_Move(pod, volumes, deadline))

    def forget(self, pod: Pod) -> None:
        """The pod stays after all, and so do its volumes."""
        self._own.pop(pod.uid, None)
        self._moves = [move for move in self._moves if not move.pod or move.pod.uid != pod.uid]

    def advance(self) -> None:
        self._moves = [move for move in self._moves if self._advance(move)]

    def ahead(self) -> str | None:
        """What the next pod with volumes has to wait for."""
        for move in self._moves:
            if not move.overdue:
                return f"the volumes of {move.pod.key if move.pod else 'an earlier pod'}"
        return None

    def detaching(self) -> dict[str, Reason]:
        return {
            move.pod.key: Reason("volume_detaching", f"still attached: {_names(move.volumes)}")
            for move in self._moves
            if move.pod and not move.detached
        }

    def is_worth_waiting(self) -> bool:
        """Whether any pod's volumes have time left. A slow pod's have theirs after it has left."""
        patience = self._options.detach_timeout
        return any(
            not (move.overdue and self._alarm.reached(move.pod_left_at + patience))
            for move in self._moves
            if move.pod
        )

    def give_up(self) -> None:
        """Warn of whatever a successful drain leaves unfinished."""
        for move in self._moves:
            if not move.overdue:
                self._warn(move)
        self._moves = []

    def _advance(self, move: _Move) -> bool:
        """Whether it goes on."""
        uid, node = move.pod.uid if move.pod else None, self._node
        if uid not in self._used:
            move.pod_left_at = min(move.pod_left_at, self._alarm.now)
        # A pod that landed here has taken over, so these will not leave on this pod's account.
        taken_over = self.in_use(other for other in self._used if other != uid)
        move.volumes = [each for each in move.volumes if each.name not in taken_over]
        key = move.pod.key if move.pod else None
        if move.volumes and not move.detached:
            if any(self._volumes.is_on(volume, node) for volume in move.volumes):
                if not move.overdue and self._alarm.reached(move.deadline):
                    move.overdue = True
                    self._warn(move)
                return True
            self._progress.tell("detached", f"detached {_names(move.volumes)}", pod=key)
            move.detached, move.deadline = True, self._alarm.now + self._options.reattach_timeout
        move.volumes = [each for each in move.volumes if self._volumes.is_wanted(each)]
        if not move.volumes or move.overdue or not self._options.reattach_timeout:
            return False
        if all(self._volumes.is_elsewhere(volume, node) for volume in move.volumes):
            self._progress.tell("reattached", f"reattached {_names(move.volumes)}", pod=key)
            return False
        if self._alarm.reached(move.deadline):
            self._warn(move)
            return False
        return True

    def _warn(self, move: _Move) -> None:
        volumes, node = self._volumes, self._node
        if move.detached:
            late = [each for each in move.volumes if not volumes.is_elsewhere(each, node)]
        else:
            late = [each for each in move.volumes if volumes.is_on(each, node)]
        problem = "not attached to another node" if move.detached else "still attached"
        self._progress.warn(f"{problem}: {_names(late)}", pod=move.pod.key if move.pod else None)


def _names(volumes: Iterable[Volume]) -> str:
    return ", ".join(volume.name for volume in volumes)
