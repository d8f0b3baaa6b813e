"""Notices when the controller of new objects falls behind. It does no I/O."""

from __future__ import annotations

import math
from collections import deque

from cachetools import LRUCache

_MOST_REMEMBERED = 10_000
# If fewer new objects than this are ever changed, they have no controller to wait for.
_USUAL = 0.25


class Backlog:
    """Times new objects until their first change, which is their controller's reaction."""

    def __init__(self) -> None:
        self._created_at = LRUCache[str, float](_MOST_REMEMBERED)
        """By UID, for those with no reaction yet."""
        self._queue: deque[float] = deque(maxlen=_MOST_REMEMBERED)
        """When each was created that is newer than all with a reaction."""
        self._creates = self._reactions = 0
        self._quickest = math.inf

    def see_create(self, uid: str, now: float) -> None:
        self._creates += 1
        self._created_at[uid] = now
        self._queue.append(now)

    def see_update(self, uid: str, now: float) -> bool:
        """Whether this is the first."""
        if (created := self._created_at.pop(uid, None)) is None:
            return False
        self._reactions += 1
        self._quickest = min(self._quickest, now - created)
        while self._queue and self._queue[0] <= created:
            self._queue.popleft()
        return True

    def delay(self, now: float) -> float:
        """How much longer than usual the next in line has waited."""
        if not self._queue or self._reactions < self._creates * _USUAL:
            return 0.0
        return max(now - self._queue[0] - self._quickest, 0.0)
