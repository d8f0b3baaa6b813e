"""Extends a change log into the past, for watches that resume from before the cache's list.

A program renews its watch from the last event that it saw, which for a quiet object can be much
older than the cache. One replay from the server then serves all such watches, at every renewal.
"""

from __future__ import annotations

import asyncio
import contextlib
import math

from kcache.errors import ApiError
from kcache.informers.cache import Cache
from kcache.informers.changes import Change
from kcache.informers.listwatch import ListWatch
from kcache.informers.watch import Watch
from kcache.objects.packing import Packed
from kcache.objects.versions import ordinal
from kcache.objects.wire import WatchEvent, decode_bookmark
from kcache.util import clock
from kcache.util.tasks import Tasks, wait

# How long a watch waits for a replay before it goes to the server itself.
WAIT_TIMEOUT = 5.0
# If nothing later follows, a replay shows that it is complete only by this silence before its end.
_SECONDS = 1
_SILENCE = 0.5
# A busy program sees a replay's start or its events late, and then misjudges that silence.
MOST_ATTEMPTS = 3


class _InconclusiveError(Exception):
    """A replay ended with no sign that it was complete."""


class Backfill:
    """Replays the changes that one cache's log lacks, with one watch for all who wait."""

    def __init__(self, listwatch: ListWatch, cache: Cache, tasks: Tasks) -> None:
        self.task: asyncio.Task[None] | None = None
        self._listwatch = listwatch
        self._cache = cache
        self._log = cache.change_log
        self._tasks = tasks
        self._wanted: list[int] = []
        self._out_of_reach = 0
        """The history from this version is gone, or too long to keep."""

    async def wait(self, version: int, timeout: float) -> None:
        """Return when the log reaches back to this version, or is not going to in time."""
        if self._out_of_reach < version < self._log.start and self._log.room:
            self._wanted.append(version)
            if self.task is None or self.task.done():
                self.task = self._tasks.spawn(self._run(), f"backfill {self._listwatch}")
            await wait(self.task, min(timeout, WAIT_TIMEOUT))

    async def _run(self) -> None:
        while wanted := [v for v in self._wanted if self._out_of_reach < v < self._log.start]:
            self._wanted, version, start = [], min(wanted), self._log.start
            try:
                changes = await self._fetch(version, start)
            except Exception as error:
                if not (isinstance(error, ApiError) and error.status == 410):
                    break  # The watches will meet the trouble themselves.
                changes = None
            if changes is None or not self._log.prepend(changes, version, start):
                self._out_of_reach = version
        self._wanted = []

    async def _fetch(self, version: int, start: int) -> list[Change] | None:
        """Every change after `version` and up to `start`; None if they cannot be had."""
        for _ in range(MOST_ATTEMPTS):
            with contextlib.suppress(_InconclusiveError):
                return await self._replay(version, start)
        return None

    async def _replay(self, version: int, start: int) -> list[Change] | None:
        changes: list[Change] = []
        latest: dict[str, Packed] = {}
        with contextlib.closing(Watch(self._listwatch, _SECONDS)) as watch:
            await watch.open(resourceVersion=str(version))
            last_change = watch.opened
            while (event := await watch.next()) is not None:
                if event.type == "BOOKMARK":
                    reached = int(decode_bookmark(event.object).version)
                else:
                    change, last_change = self._change(event, latest), clock.now()
                    if (reached := int(change.version)) <= start:
                        changes.append(change)
                if event.is_repaired or len(changes) > self._log.room:
                    return None
                if reached >= start:
                    return changes
        is_complete = watch.has_run_its_time and last_change < watch.ends - _SILENCE
        if not (is_complete and self._are_all_in(changes, version, start)):
            raise _InconclusiveError
        return changes

    def _change(self, event: WatchEvent, latest: dict[str, Packed]) -> Change:
        packed = self._cache.converter.pack(event.object)
        old, latest[packed.key] = latest.get(packed.key), packed
        if event.type == "ADDED":
            return Change("ADDED", packed)
        if event.type == "DELETED":
            return Change("DELETED", packed, packed)
        return Change("MODIFIED", packed, old)

    def _are_all_in(self, changes: list[Change], version: int, start: int) -> bool:
        """Whether the replay has shown each cached object that was written in its span."""
        replayed = {change.version for change in changes}
        stored = (packed.version for packed in self._cache.store.objects.values())
        return all(v in replayed for v in stored if version < (ordinal(v) or math.inf) <= start)
