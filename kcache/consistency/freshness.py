"""The age of a cache's data: the time up to which it is known to reflect every change.

That bytes arrive proves nothing, since a watch can deliver slowly, and an apiserver that has lost
etcd still ends its watches cleanly. Proof starts from a checkpoint: a tiny consistent list, which
gives the server's version at a known time. The watch confirms it in one of two ways:

- It reaches that version, by an event or a bookmark.
- It brings nothing more, and the server ends it at its `timeoutSeconds`. The version is etcd's
  global one, so the watch of a quiet resource never reaches it unless the server sends bookmarks.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple


class Checkpoint(NamedTuple):
    """The server's state at one moment."""

    sent: float
    answered: float
    version: int | None
    objects: int | None
    """How many there were in the cache's scope, if the server said."""
    sequence: int
    """The observation log's sequence, just after the checkpoint's list was recorded."""


class Freshness:
    """How current one cache is."""

    def __init__(self, max_staleness: float, user: Callable[[], Hashable]) -> None:
        self.max_staleness = max_staleness
        self.user = user
        """Gives the server and user that the client has now."""
        self.is_revoked = False
        """Whether the server has refused the watch, so that the user may have lost the right."""
        self.current_as_of = -math.inf
        """The cache reflects every change that the server had committed by this time."""
        self.listed_at = -math.inf
        """When the list behind the cache's content was asked for."""
        self._listed_as: Hashable = None
        # Only the latest few: confirming an older checkpoint would still leave the cache stale.
        self._unconfirmed: deque[Checkpoint] = deque(maxlen=8)

    @property
    def has_same_user(self) -> bool:
        return self.user() == self._listed_as

    def seconds_left(self, now: float) -> float:
        """Until the data is older than `max_staleness`."""
        if self.is_revoked or self.current_as_of == -math.inf or not self.has_same_user:
            return -math.inf
        return self.current_as_of + self.max_staleness - now

    def listed(self, sent: float, user: Hashable) -> None:
        self.current_as_of = self.listed_at = sent
        self._listed_as = user
        self._unconfirmed.clear()

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._unconfirmed.append(checkpoint)

    def reached(self, position: int) -> bool:
        """The watch has brought an event or a bookmark. Returns whether that confirmed anything."""
        confirmed = False
        while self._unconfirmed and (self._unconfirmed[0].version or math.inf) <= position:
            self.confirm(self._unconfirmed.popleft().sent)
            confirmed = True
        return confirmed

    def pop_quiet_checkpoint(self, last_event: float) -> Checkpoint | None:
        """When a watch reaches its timeout: the latest checkpoint, if no event has come since.

        A later event that is still older than the checkpoint shows a backlog, and the server may
        have ended the watch without sending all of it.
        """
        if not self._unconfirmed or self._unconfirmed[-1].answered <= last_event:
            return None
        latest = self._unconfirmed.pop()
        self._unconfirmed.clear()
        return latest

    def confirm(self, as_of: float) -> None:
        self.current_as_of = max(self.current_as_of, as_of)
