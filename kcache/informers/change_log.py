"""A cache's recent changes, exactly as its watch brought them, for serving other watches."""

from __future__ import annotations

from collections import deque
from itertools import takewhile
from typing import Protocol

from kcache.informers.changes import Change
from kcache.informers.router import Router, as_seen_through
from kcache.objects.queries import Query

# Enough to bridge a program's list and the watch that follows it, or two of its watches.
MOST_CHANGES = 2000
MOST_BYTES = 8 * 1024 * 1024


class Follower(Protocol):
    """A served watch."""

    def offer(self, change: Change) -> bool:
        """Take the next change, or return False if there is no room for it."""

    def detach(self, version: int) -> None:
        """No more changes will be offered. All up to this version have been."""


class ChangeLog:
    """Holds every change after the version `start`, up to `version`, with no gap."""

    def __init__(self) -> None:
        self.start = self.version = 0
        """Both are 0 before the first list, and where versions have no order."""
        self.size = 0
        self._filterable_from = 0
        self._changes: deque[Change] = deque()
        self._router: Router[Follower] = Router()

    @property
    def followers(self) -> int:
        return len(self._router.queries)

    @property
    def room(self) -> int:
        """How many more changes it can hold."""
        return MOST_CHANGES - len(self._changes)

    def reaches_back_to(self, version: int, query: Query) -> bool:
        """Whether `since` is exact. To filter an update, the state before it must be known."""
        return version >= (self._filterable_from if query.selects_by_state else self.start)

    def prepend(self, changes: list[Change], version: int, start: int) -> bool:
        """Add all changes between `version` and `start`, if the log still starts there."""
        size = sum(change.size for change in changes)
        if start != self.start or len(changes) > self.room or self.size + size > MOST_BYTES:
            return False
        if self._filterable_from == start:
            unknown = [c.version for c in changes if c.type == "MODIFIED" and c.old is None]
            self._filterable_from = int(unknown[-1]) if unknown else version
        self._changes.extendleft(reversed(changes))
        self.start, self.size = version, self.size + size
        return True

    def since(self, version: int, query: Query) -> list[Change]:
        """The changes that a watch of the query, from this version, has missed so far."""
        later = [*takewhile(lambda each: int(each.version) > version, reversed(self._changes))]
        return [seen for change in reversed(later) if (seen := as_seen_through(query, change))]

    def follow(self, follower: Follower, query: Query) -> None:
        self._router.add(follower, query)

    def unfollow(self, follower: Follower) -> None:
        self._router.remove(follower)

    def append(self, change: Change, version: int) -> None:
        """`version` is the cache's position after it. One that has not advanced makes a gap."""
        if not 0 < self.version < version:
            self.restart(max(version, self.version))
            return
        if self._router.queries:
            for follower, seen in self._router.route(change):
                if not follower.offer(seen):
                    self._detach(follower)
        self.version = version
        self._changes.append(change)
        self.size += change.size
        while len(self._changes) > MOST_CHANGES or self.size > MOST_BYTES:
            dropped = self._changes.popleft()
            self.start = int(dropped.version)
            self._filterable_from = max(self._filterable_from, self.start)
            self.size -= dropped.size

    def advance(self, version: int) -> None:
        """A bookmark has shown that nothing changed up to this version."""
        self.version = max(self.version, version)

    def restart(self, version: int) -> None:
        """There is a gap before this version, as after a relist."""
        self.detach_all()
        self._changes.clear()
        self.start = self.version = self._filterable_from = version
        self.size = 0

    def detach_all(self) -> None:
        for follower in list(self._router.queries):
            self._detach(follower)

    def _detach(self, follower: Follower) -> None:
        self._router.remove(follower)
        follower.detach(self.version)
