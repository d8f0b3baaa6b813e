"""Keys that need work: each held once, and never given to two workers at a time."""

from __future__ import annotations

import asyncio
import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from kcache import UsageError
from kcache.controller.statistics import QueueStatistics, Tally
from kcache.util.checks import check_seconds, check_text
from kcache.util.tasks import Signal

K = TypeVar("K", bound=Hashable)

# client-go's figures.
FIRST_BACKOFF = 0.005
MAX_BACKOFF = 1000.0
# After so many keys have overtaken it, a low-priority key gets a turn. Otherwise a busy cluster
# could keep a controller from ever looking at objects that changed while it was down.
OVERTAKES = 50


class _Entry(NamedTuple):
    since: float
    low_priority: bool


def check_backoff(first_backoff: float, max_backoff: float) -> None:
    check_seconds("first_backoff", first_backoff)
    check_seconds("max_backoff", max_backoff)
    if max_backoff < first_backoff:
        raise ValueError(f"max_backoff ({max_backoff}) is below first_backoff ({first_backoff})")


class WorkQueue(Generic[K]):
    """A queue of hashable keys. Follow every `get` with one `done`."""

    def __init__(
        self,
        *,
        name: str = "queue",
        first_backoff: float = FIRST_BACKOFF,
        max_backoff: float = MAX_BACKOFF,
    ) -> None:
        check_text("name", name)
        check_backoff(first_backoff, max_backoff)
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise UsageError("a work queue must be created in a running event loop") from None
        self._name = name
        self._first_backoff = first_backoff
        self._max_backoff = max_backoff
        self._urgent: OrderedDict[K, _Entry] = OrderedDict()
        self._routine: OrderedDict[K, _Entry] = OrderedDict()
        self._running: dict[K, _Entry] = {}
        self._again: dict[K, _Entry] = {}
        """Keys that were added while they ran."""
        self._delayed: dict[K, tuple[asyncio.TimerHandle, bool]] = {}
        self._retrying: dict[K, asyncio.TimerHandle] = {}
        self._backoffs: dict[K, float] = {}
        self._overtakes = 0
        self._signal = Signal()
        self._tally = Tally()

    def add(self, key: K, *, after: float = 0, low_priority: bool = False) -> None:
        """Have a key worked on, now or `after` some seconds. Of two delays, the sooner counts."""
        if after == 0:
            return self._make_due(key, low_priority)
        check_seconds("after", after, zero=True)
        moment = self._loop.time() + after
        if key in self._delayed:
            timer, was_low = self._delayed[key]
            timer.cancel()
            moment, low_priority = min(moment, timer.when()), low_priority and was_low
        self._delayed[key] = self._loop.call_at(moment, self._end_delay, key), low_priority

    async def get(self) -> K:
        """Wait for a key that is due. Cancelling the wait loses none."""
        await self._signal.until(lambda: self._urgent or self._routine, math.inf)
        if self._urgent and not (self._routine and self._overtakes >= OVERTAKES):
            lane, self._overtakes = self._urgent, self._overtakes + 1 if self._routine else 0
        else:
            lane, self._overtakes = self._routine, 0
        key, entry = lane.popitem(last=False)
        if timer := self._retrying.pop(key, None):
            timer.cancel()  # This run is the retry.
        now = self._loop.time()
        self._tally.waited.note(now - entry.since)
        self._running[key] = _Entry(now, entry.low_priority)
        return key

    def done(self, key: K, *, retry: bool = False) -> None:
        """End the work on a key. `retry` adds it again after its backoff; otherwise that resets."""
        if key not in self._running:
            raise UsageError(f"done({key!r}) does not follow a get() that gave this key")
        entry = self._running.pop(key)
        self._tally.worked.note(self._loop.time() - entry.since)
        last = self._backoffs.pop(key, 0)
        if retry:
            self._tally.retries += 1
            delay = self._backoffs[key] = min(last * 2 or self._first_backoff, self._max_backoff)
            self._retrying[key] = self._loop.call_later(
                delay, self._end_backoff, key, entry.low_priority
            )
        if again := self._again.pop(key, None):
            self._line_up(key, again)

    def clear(self) -> None:
        """Forget all but the keys that are running, with their delays and backoffs."""
        for timer in (*self._retrying.values(), *(timer for timer, _ in self._delayed.values())):
            timer.cancel()
        waiting = self._urgent, self._routine, self._again, self._delayed, self._retrying
        for table in (*waiting, self._backoffs):
            table.clear()

    def statistics(self) -> QueueStatistics:
        """A frozen snapshot, which may be taken from any thread."""
        return summarize(self._name, self._tally, [self])

    def _end_delay(self, key: K) -> None:
        self._make_due(key, self._delayed.pop(key)[1])

    def _end_backoff(self, key: K, low_priority: bool) -> None:
        del self._retrying[key]
        self._make_due(key, low_priority)

    def _make_due(self, key: K, low_priority: bool) -> None:
        entry = self._urgent.get(key) or self._routine.get(key) or self._again.get(key)
        if entry is None:
            self._tally.adds += 1
            entry = _Entry(self._loop.time(), low_priority)
        elif entry.low_priority and not low_priority:
            self._routine.pop(key, None)
            entry = _Entry(entry.since, False)
        else:
            return
        if key in self._running:
            self._again[key] = entry
        else:
            self._line_up(key, entry)

    def _line_up(self, key: K, entry: _Entry) -> None:
        (self._routine if entry.low_priority else self._urgent)[key] = entry
        self._signal.notify()


def summarize(name: str, tally: Tally, queues: Sequence[WorkQueue[Any]]) -> QueueStatistics:
    # `copy` is atomic, which iteration from another thread is not.
    ages = [
        max(queue._loop.time() - entry.since, 0)
        for queue in queues
        for entry in queue._running.copy().values()
    ]
    return QueueStatistics(
        name=name,
        depth=sum(len(q._urgent) + len(q._routine) + len(q._again) for q in queues),
        delayed=sum(len(q._delayed) + len(q._retrying) for q in queues),
        running=len(ages),
        adds=tally.adds,
        retries=tally.retries,
        unfinished_seconds=sum(ages),
        longest_running_seconds=max(ages, default=0),
        waited=tally.waited.snapshot(),
        worked=tally.worked.snapshot(),
    )
