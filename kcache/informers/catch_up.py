"""What a read does when a cache lacks something that the program has written or been shown."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Mapping

from kcache.consistency import ObservationLog, Verdict
from kcache.consistency.replies import record_own_list
from kcache.informers.cache import Cache
from kcache.informers.listwatch import QUEUE_TIMEOUT, ListWatch
from kcache.objects.queries import Query
from kcache.util import clock
from kcache.util.tasks import Tasks

# An event normally follows its write within milliseconds. Past this, a live read is quicker.
WAIT_TIMEOUT = 0.5
# How long to hope for an event that may never come, before asking the server.
ASK_AFTER = 0.25
# How long a cache may stay behind before its watch is replaced by a new list.
STUCK_AFTER = 2.0
# Lists of the whole scope take at most one part in this many of the time, whatever its size.
LIST_SPACING = 20
# With more objects than this in doubt, one list is cheaper than asking about each.
_MOST_SINGLE_LISTS = 16
# Lets a test server tell these lists from the ones that the program under test makes.
_FOR_TESTS = {"X-Kcache-Purpose": "catch-up"}
_EVERYTHING = Query()


class CatchUp:
    """Brings a cache up to its read barrier, by the cheapest means that works.

    It waits briefly for the watch. Where no event is sure to come, it lists the objects concerned
    and records the reply, which replaces a vague expectation with an exact one. A cache that stays
    behind is relisted.
    """

    def __init__(
        self,
        listwatch: ListWatch,
        cache: Cache,
        log: ObservationLog,
        tasks: Tasks,
        relist: Callable[[], object],
        list_seconds: Callable[[], float],
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self._listwatch = listwatch
        self._cache = cache
        self._barrier = cache.barrier
        self._log = log
        self._tasks = tasks
        self._relist = relist
        self._list_seconds = list_seconds
        self._pending_lists: dict[Query, None] = {}
        """The lists that are yet to be made, in order."""
        self._timed_out_sequence: int | None = None
        """The log's sequence at the start of a read that waited in vain."""
        self._timed_out_at = self._listed_at = -math.inf

    async def wait(self, query: Query, up_to: int, timeout: float) -> None:
        """Return when the cache may answer the query, or when waiting is not worth while."""
        self._queue_lists(query, Verdict.MUST_ASK)
        if self._barrier.needs_relist or self._is_still_behind():
            if self._barrier.needs_relist or clock.now() - self._timed_out_at > STUCK_AFTER:
                self._relist_if_due()
            return
        deadline = clock.now() + min(timeout, WAIT_TIMEOUT)
        if await self._until_open(query, up_to, min(ASK_AFTER, deadline - clock.now())):
            return
        self._queue_lists(query, Verdict.MAY_ARRIVE)
        is_open = await self._until_open(query, up_to, deadline - clock.now())
        if not is_open and self._timed_out_sequence is None:
            self._timed_out_sequence, self._timed_out_at = up_to, clock.now()

    async def reach_server(self) -> None:
        """Wait until the cache holds what the server holds now."""
        await self._list_and_record(self._cache.scope, None, _FOR_TESTS)
        up_to = self._log.sequence
        while not await self._until_open(_EVERYTHING, up_to, STUCK_AFTER):
            self._relist_if_due()

    def _is_still_behind(self) -> bool:
        """Whether the cache lacks what an earlier read waited for, so that this one would too."""
        if self._timed_out_sequence is not None and self._barrier.is_open(
            _EVERYTHING, self._timed_out_sequence
        ):
            self._timed_out_sequence = None
        return self._timed_out_sequence is not None

    async def _until_open(self, query: Query, up_to: int, timeout: float) -> bool:
        return await self._cache.changed.until(lambda: self._barrier.is_open(query, up_to), timeout)

    def _queue_lists(self, query: Query, at_least: Verdict) -> None:
        """In the background, list what blocks the query with this verdict or a worse one."""
        scope = self._cache.scope
        keys = [key for key, verdict in self._barrier.blocking(query) if verdict >= at_least]
        spaces = [doubt.namespace for doubt in self._barrier.doubts(query.namespace)]
        if len(keys) > _MOST_SINGLE_LISTS:
            keys, spaces = [], [*spaces, query.namespace]
        questions = [scope.of_key(key) for key in keys]
        if spaces and self._take_turn_to_list():
            questions += [scope._replace(namespace=scope.namespace or each) for each in spaces]
        self._pending_lists.update(dict.fromkeys(questions))
        if self._pending_lists and (self.task is None or self.task.done()):
            self.task = self._tasks.spawn(self._run_lists(), f"check {self._listwatch}")

    async def _run_lists(self) -> None:
        while self._pending_lists:
            del self._pending_lists[query := next(iter(self._pending_lists))]
            # A failure leaves the question open, and reads go to the server meanwhile.
            with contextlib.suppress(Exception):
                if self._is_in_doubt(query):
                    await self._list_and_record(query, QUEUE_TIMEOUT)

    def _is_in_doubt(self, query: Query) -> bool:
        self._barrier.update()
        verdicts = (verdict for _, verdict in self._barrier.blocking(query))
        return any(each > Verdict.BEHIND for each in verdicts) or bool(
            self._barrier.doubts(query.namespace)
        )

    async def _list_and_record(
        self, query: Query, timeout: float | None, headers: Mapping[str, str] | None = None
    ) -> None:
        # A list even for one name: a get needs another right, and gives an absence no version.
        sent, newest = clock.now(), self._log.newest_version
        page = await self._listwatch.metadata_of(query).list(timeout=timeout, headers=headers)
        record_own_list(self._log, self._listwatch.resource, query, page, sent, clock.now(), newest)
        self._cache.changed.notify()

    def _relist_if_due(self) -> None:
        if self._take_turn_to_list():
            self._relist()

    def _take_turn_to_list(self) -> bool:
        now = clock.now()
        is_due = now - self._listed_at > max(STUCK_AFTER, self._list_seconds() * LIST_SPACING)
        if is_due:
            self._listed_at = now
        return is_due
