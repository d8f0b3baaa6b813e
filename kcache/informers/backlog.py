"""The changes that one subscriber has yet to be given."""

from __future__ import annotations

from collections import OrderedDict

from kcache.informers.changes import Change

# A subscriber that keeps within this many changes of the cache sees every one of them.
COALESCE_ABOVE = 1000


class Backlog:
    """In order of arrival. Never more than COALESCE_ABOVE changes plus two for each object."""

    def __init__(self) -> None:
        self._changes: OrderedDict[int, Change] = OrderedDict()
        self._latest: dict[str, int] = {}
        """For each object whose last waiting change is an add or update, where that is."""
        self._serial = 0

    def __len__(self) -> int:
        return len(self._changes)

    def __contains__(self, key: str) -> bool:
        return key in self._latest

    def push(self, change: Change) -> None:
        key = change.packed.key
        serial = self._latest.pop(key, None)
        if serial is None or len(self._changes) < COALESCE_ABOVE:
            serial = self._serial = self._serial + 1
        else:
            waiting = self._changes[serial]
            if change.type != "DELETED":
                change = Change(waiting.type, change.packed, waiting.old)
            elif waiting.type == "ADDED":
                del self._changes[serial]  # The subscriber never heard of this object.
                return
        self._changes[serial] = change
        if change.type != "DELETED":
            self._latest[key] = serial

    def pop(self) -> Change:
        serial, change = self._changes.popitem(last=False)
        if self._latest.get(change.packed.key) == serial:
            del self._latest[change.packed.key]
        if not self._changes:
            self.clear()  # Gives back the tables, which a first sync makes large.
        return change

    def clear(self) -> None:
        self._changes.clear()
        self._latest.clear()
