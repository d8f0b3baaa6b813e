"""Lets a store be read as it was a while ago, without copying it."""

from __future__ import annotations

from collections import deque

from kcache.objects.packing import Packed
from kcache.util import clock

# etcd is compacted every five minutes, so the server's own page tokens last no longer for sure.
SNAPSHOT_LIFE = 300.0
# Each may keep an outdated object in memory.
MOST_CHANGES = 50_000


class Snapshot:
    """A moment in the life of a store."""

    def __init__(self) -> None:
        self.taken = clock.now()
        self.replaced: dict[str, Packed | None] = {}
        """What the keys held that changed between this snapshot and the next."""


class Snapshots:
    """The snapshots of one store. Taking one, and each change, costs the same at any size."""

    def __init__(self) -> None:
        self._kept: deque[Snapshot] = deque()
        self._changes = 0

    def take(self) -> Snapshot:
        if not self._kept or self._kept[-1].replaced:
            self._kept.append(Snapshot())
        self._kept[-1].taken = clock.now()
        return self._kept[-1]

    def note_change(self, key: str, old: Packed | None) -> None:
        kept = self._kept
        while kept and (
            self._changes >= MOST_CHANGES or clock.now() - kept[0].taken > SNAPSHOT_LIFE
        ):
            self._changes -= len(kept[0].replaced)
            kept.popleft().replaced.clear()
        if kept and key not in kept[-1].replaced:
            kept[-1].replaced[key] = old
            self._changes += 1

    def undo(self, snapshot: Snapshot) -> dict[str, Packed | None] | None:
        """What the keys held then that have changed since. None if the snapshot has expired."""
        then: dict[str, Packed | None] = {}
        for each in reversed(self._kept):
            then.update(each.replaced)
            if each is snapshot:
                return then
        return None
