"""Counts unfinished objects, including those that a client has created and not yet seen."""

from __future__ import annotations

from collections import deque
from typing import Any

from cachetools import LRUCache

from kcache.objects.documents import dig
from kcache.util import clock

# As Jobs, pods and most batch operators' resources say that they have ended.
_FINAL_PHASES = ("Succeeded", "Completed", "Failed", "Error")
_FINAL_CONDITIONS = ("Complete", "Completed", "Succeeded", "Failed")
# Seconds within which a healthy watch shows a create.
WATCH_DELAY = 5.0
# An object that is created and deleted while a watch is broken is never shown.
_GIVE_UP = 60.0
_MOST_REMEMBERED = 10_000
_RECENT_CREATES = 20


def is_finished(document: Any) -> bool:
    conditions = dig(document, "status", "conditions")
    return dig(document, "status", "phase") in _FINAL_PHASES or any(
        dig(each, "type") in _FINAL_CONDITIONS and dig(each, "status") == "True"
        for each in (conditions if isinstance(conditions, list) else ())
    )


class OwnCreates:
    """A client's creates, from when they are sent until its watch shows them."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._awaited: dict[str, float] = {}
        """When each was stored, by UID."""
        self._uncertain: deque[float] = deque()
        """When each ended that has no known UID, and so cannot be recognised."""
        self._seen = LRUCache[str, bool](_MOST_REMEMBERED)
        """Recent UIDs, since an event may come before the reply to its create."""
        self._latest: deque[str] = deque(maxlen=_RECENT_CREATES)
        self._mine: deque[str] = deque(maxlen=_RECENT_CREATES)

    @property
    def unseen(self) -> int:
        return self._in_flight + len(self._awaited) + len(self._uncertain)

    @property
    def overdue(self) -> bool:
        """Whether the watch should have shown one by now."""
        now = clock.now()
        return now - next(iter(self._awaited.values()), now) > WATCH_DELAY

    @property
    def contended(self) -> bool:
        """Whether both this client and someone else have made some of the latest objects."""
        return len({uid in self._mine for uid in self._latest}) > 1

    def sent(self) -> None:
        self._in_flight += 1

    def added_nothing(self) -> None:
        self._in_flight -= 1

    def may_have_added(self, uid: str | None) -> None:
        self._in_flight -= 1
        if uid is None:
            self._uncertain.append(clock.now())
            return
        self._mine.append(uid)
        if uid not in self._seen:
            self._awaited[uid] = clock.now()

    def see(self, uid: str) -> None:
        """The watch shows a new object, whoever made it."""
        self._awaited.pop(uid, None)
        self._seen[uid] = True
        self._latest.append(uid)

    def forget_old(self) -> None:
        now = clock.now()
        self._awaited = {uid: at for uid, at in self._awaited.items() if now - at < _GIVE_UP}
        while self._uncertain and now - self._uncertain[0] > WATCH_DELAY:
            self._uncertain.popleft()
