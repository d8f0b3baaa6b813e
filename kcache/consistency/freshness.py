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

# Bridges the renewal of a watch. The guarantee is one second.
UNWATCHED_SECONDS = 0.8


class MaxStaleness(NamedTuple):
    """How old a cache's data may be. A shorter bound takes more proofs."""

    for_listers: float = 90.0
    for_reads: float = 30.0
    """A drop-in read can go to the server, and its program never asked for a cache."""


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

    def __init__(self, max_staleness: MaxStaleness, user: Callable[[], Hashable]) -> None:
        self.max_staleness = max_staleness
        self.user = user
        """Gives the server and user that the client has now."""
        self.is_revoked = False
        """Whether the server has refused the watch, so that the user may have lost the right."""
        self.current_as_of = -math.inf
        """The cache reflects every change that the server had committed by this time."""
        self.listed_at = -math.inf
        """When the list behind the cache's content was asked for."""
        self.watched_at = -math.inf
        """When the watch was last known to be open, with nothing waiting in its socket."""
        self.read_at = -math.inf
        """When a drop-in read last wanted the cache."""
        self._listed_as: Hashable = None
        # Only the latest few: confirming an older checkpoint would still leave the cache stale.
        self._unconfirmed: deque[Checkpoint] = deque(maxlen=8)

    @property
    def has_same_user(self) -> bool:
        return self.user() == self._listed_as

    def seconds_left(self, now: float) -> float:
        """Until the data is too old for listers."""
        return self._seconds_left(self.max_staleness.for_listers, now)

    def seconds_left_for_reads(self, now: float) -> float:
        return self._seconds_left(self.max_staleness.for_reads, now)

    def is_watched(self, now: float) -> bool:
        return now - self.watched_at < UNWATCHED_SECONDS

    def is_being_read(self, now: float) -> bool:
        return now - self.read_at < self.max_staleness.for_listers

    def bound(self, now: float) -> float:
        """The age within which proofs must keep the data."""
        limits = self.max_staleness
        return limits.for_reads if self.is_being_read(now) else limits.for_listers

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

    def _seconds_left(self, bound: float, now: float) -> float:
        if self.is_revoked or self.current_as_of == -math.inf or not self.has_same_user:
            return -math.inf
        return self.current_as_of + bound - now
