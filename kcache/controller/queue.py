"""Keys that need work: each held once, and never given to two workers at a time."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from kcache import UsageError
from kcache.controller.statistics import QueueStatistics, QueueTotals
from kcache.util import clock
from kcache.util.backoff import Backoff
from kcache.util.checks import check_seconds, check_text
from kcache.util.tasks import Signal

K = TypeVar("K", bound=Hashable)

# The defaults of client-go's rate limiter.
FIRST_BACKOFF = 0.005
MAX_BACKOFF = 1000.0
# After so many keys have overtaken it, a low-priority key gets a turn. Otherwise a busy cluster
# could keep a controller from ever looking at objects that changed while it was down.
OVERTAKES = 50


class _Entry(NamedTuple):
    """When a key became due or began to run, and its priority."""

    since: float
    low_priority: bool


class _Delay(NamedTuple):
    """A key's wait for the time that `add` was given."""

    until: float
    low_priority: bool
    timer: asyncio.TimerHandle


def _check_backoff(first_backoff: float, max_backoff: float) -> None:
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
        _check_backoff(first_backoff, max_backoff)
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise UsageError("a work queue must be created in a running event loop") from None
        self._name = name
        self._backoff = Backoff(first_backoff, max_backoff, jitter=0)
        self._urgent: OrderedDict[K, _Entry] = OrderedDict()
        self._routine: OrderedDict[K, _Entry] = OrderedDict()
        self._running: dict[K, _Entry] = {}
        self._again: dict[K, _Entry] = {}
        """Keys that were added while they ran."""
        self._delayed: dict[K, _Delay] = {}
        self._retrying: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}
        self._overtakes = 0
        self._signal = Signal()
        self._totals = QueueTotals()

    def add(self, key: K, *, after: float = 0, low_priority: bool = False) -> None:
        """Have a key worked on, now or `after` some seconds. Of two delays, the sooner counts."""
        if after == 0:
            return self._make_due(key, low_priority)
        check_seconds("after", after, zero=True)
        now = clock.now()
        until = now + after
        if earlier := self._delayed.get(key):
            earlier.timer.cancel()
            until, low_priority = min(until, earlier.until), low_priority and earlier.low_priority
        timer = self._loop.call_later(until - now, self._end_delay, key)
        self._delayed[key] = _Delay(until, low_priority, timer)

    async def get(self) -> K:
        """Wait for a key that is due. Cancelling the wait loses none."""
        await self._signal.until(lambda: self._urgent or self._routine)
        if self._urgent and not (self._routine and self._overtakes >= OVERTAKES):
            lane, self._overtakes = self._urgent, self._overtakes + 1 if self._routine else 0
        else:
            lane, self._overtakes = self._routine, 0
        key, entry = lane.popitem(last=False)
        if timer := self._retrying.pop(key, None):
            timer.cancel()  # This run is the retry.
        now = clock.now()
        self._totals.waited.note(now - entry.since)
        self._running[key] = _Entry(now, entry.low_priority)
        return key

    def done(self, key: K, *, retry: bool = False) -> None:
        """End the work on a key. `retry` adds it again after its backoff; otherwise that resets."""
        if key not in self._running:
            raise UsageError(f"done({key!r}) does not follow a get() that gave this key")
        entry = self._running.pop(key)
        self._totals.worked.note(clock.now() - entry.since)
        failures = self._failures.pop(key, 0) + 1
        if retry:
            self._totals.retries += 1
            self._failures[key] = failures
            self._retrying[key] = self._loop.call_later(
                self._backoff.delay(failures), self._end_backoff, key, entry.low_priority
            )
        if again := self._again.pop(key, None):
            self._append(key, again)

    def clear(self) -> None:
        """Forget all but the keys that are running, with their delays and backoffs."""
        for timer in (*self._retrying.values(), *(each.timer for each in self._delayed.values())):
            timer.cancel()
        waiting = self._urgent, self._routine, self._again, self._delayed, self._retrying
        for table in (*waiting, self._failures):
            table.clear()

    def statistics(self) -> QueueStatistics:
        """A frozen snapshot, which may be taken from any thread."""
        return _summarize(self._name, self._totals, [self])

    def _end_delay(self, key: K) -> None:
        self._make_due(key, self._delayed.pop(key).low_priority)

    def _end_backoff(self, key: K, low_priority: bool) -> None:
        del self._retrying[key]
        self._make_due(key, low_priority)

    def _make_due(self, key: K, low_priority: bool) -> None:
        entry = self._urgent.get(key) or self._routine.get(key) or self._again.get(key)
        if entry is None:
            self._totals.adds += 1
            entry = _Entry(clock.now(), low_priority)
        elif entry.low_priority and not low_priority:
            self._routine.pop(key, None)
            entry = _Entry(entry.since, False)
        else:
            return
        if key in self._running:
            self._again[key] = entry
        else:
            self._append(key, entry)

    def _append(self, key: K, entry: _Entry) -> None:
        (self._routine if entry.low_priority else self._urgent)[key] = entry
        self._signal.notify()


class QueueGroup(Generic[K]):
    """A controller's queues, which report as one.

    Each cluster has its own, so that the keys of a dead cluster cannot occupy every worker.
    """

    def __init__(self, name: str, first_backoff: float, max_backoff: float) -> None:
        _check_backoff(first_backoff, max_backoff)
        self._name = name
        self._backoff = first_backoff, max_backoff
        self._totals = QueueTotals()
        self._queues: dict[str | None, WorkQueue[K]] = {}

    def of(self, cluster: str | None) -> WorkQueue[K]:
        """The queue of a cluster, which is made on first use."""
        if (queue := self._queues.get(cluster)) is None:
            first, longest = self._backoff
            queue = self._queues[cluster] = WorkQueue(first_backoff=first, max_backoff=longest)
            queue._totals = self._totals
        return queue

    def discard(self, cluster: str | None) -> None:
        self._queues.pop(cluster).clear()

    def clear(self) -> None:
        for cluster in list(self._queues):
            self.discard(cluster)

    def unfinished(self, cluster: str | None) -> list[K]:
        """The keys that are due, running or in backoff, but not those that were delayed."""
        queue = self.of(cluster)
        return [*queue._running, *queue._urgent, *queue._routine, *queue._retrying]

    def statistics(self) -> QueueStatistics:
        return _summarize(self._name, self._totals, list(self._queues.copy().values()))


def _summarize(name: str, totals: QueueTotals, queues: Sequence[WorkQueue[Any]]) -> QueueStatistics:
    # `copy` is atomic, which iteration from another thread is not.
    ages = [
        max(clock.now() - entry.since, 0)
        for queue in queues
        for entry in queue._running.copy().values()
    ]
    return QueueStatistics(
        name=name,
        depth=sum(len(q._urgent) + len(q._routine) + len(q._again) for q in queues),
        delayed=sum(len(q._delayed) + len(q._retrying) for q in queues),
        running=len(ages),
        adds=totals.adds,
        retries=totals.retries,
        unfinished_seconds=sum(ages),
        longest_running_seconds=max(ages, default=0),
        waited=totals.waited.snapshot(),
        worked=totals.worked.snapshot(),
    )
