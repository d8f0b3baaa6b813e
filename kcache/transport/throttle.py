"""The adaptive throttle: its settings, and the queue in which requests take turns."""

from __future__ import annotations

import asyncio
import logging
import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from aiolimiter import AsyncLimiter

from kcache.transport.congestion import Congestion, Slot
from kcache.transport.messages import Reply, Request
from kcache.transport.retries import retry_after
from kcache.transport.statistics import ThrottleStatistics
from kcache.transport.waits import Cause, WaitLog
from kcache.util.checks import check_burst, check_rate

# Stands in for the size of a connection pool that has none.
_UNLIMITED = 10_000
# When nothing has moved for this long, one lease call may pass the limit and the connection pool.
_LEASE_PATIENCE = 0.25


@dataclass(frozen=True, slots=True)
class Throttle:
    """Hold requests back when the server is overloaded, and always beyond `qps` a second.

    `burst` is how many may start at once under that ceiling; one second's worth by default.
    These are only settings: each client that is given them keeps its own count.
    """

    qps: float | None = None
    burst: int | None = None

    def __post_init__(self) -> None:
        check_rate("qps", self.qps)
        check_burst("burst", self.burst, "qps", self.qps)


def bucket(rate: float, burst: int | None) -> AsyncLimiter:
    size = burst or max(1.0, rate)
    return AsyncLimiter(size, size / rate)


class _Lane(NamedTuple):
    is_lease: bool
    is_read: bool
    is_retry: bool
    is_budgeted: bool


class Gate:
    """Admits one client's requests. Each lane is served in order, and the lanes in turn."""

    def __init__(self, settings: Throttle, connections: int | None, log: WaitLog) -> None:
        self._loop = asyncio.get_running_loop()
        self._settings = settings
        self._log = log
        self._congestion = Congestion(connections or _UNLIMITED)
        self._ceiling = bucket(settings.qps, settings.burst) if settings.qps else None
        # Ordered dicts as queues, since thousands may leave from the middle when they time out.
        self._lanes: OrderedDict[_Lane, OrderedDict[asyncio.Future[Slot], None]] = OrderedDict()
        self._counted: OrderedDict[Slot, None] = OrderedDict()
        self._in_flight = 0
        self._at_ceiling: set[Slot] = set()  # Admitted, but yet to pass the limiter.
        self.spare: Slot | None = None
        """The lease call that passed the limit. It needs a connection from outside the pool."""
        self._last_start = float("-inf")
        self._timer: asyncio.TimerHandle | None = None
        self._queued = self._refusals = self._delayed = 0
        self._seconds_waited = 0.0

    async def enter(self, request: Request, *, is_retry: bool, is_budgeted: bool) -> Slot:
        """Wait for a turn. The slot must be given to `leave`."""
        began = self._loop.time()
        if not self._in_flight:
            self._congestion.wake(began)
        is_first = not self._lanes and not self._at_ceiling
        if is_first and self._opens_at(began) == began and self._is_under_ceiling():
            slot = self._admit(began)
            await self._pass_ceiling(slot)
        else:
            self._queued += 1
            self._delayed += 1
            notice = self._log.tell_if_long(self.cause)
            try:
                lane = _Lane(request.is_lease, request.is_read, is_retry, is_budgeted)
                slot = await self._wait(lane)
                await self._pass_ceiling(slot)
            finally:
                notice.cancel()
                self._queued -= 1
                self._seconds_waited += self._loop.time() - began
            slot.started = self._loop.time()
        target = request.target
        # A list, or the deletion of a collection, takes as long as the collection is large.
        if target and (target.name or request.method == "POST"):
            slot.kind = request.method, target.group, target.plural, target.subresource
        return slot

    def leave(self, slot: Slot, reply: Reply | None, *, is_overload: bool) -> None:
        now = self._loop.time()
        if reply and is_overload:
            self._refusals += 1
            wait = retry_after(reply.response.headers)
            self._congestion.refused(slot, self._in_flight, wait, now)
        elif reply is None or reply.status >= 500:
            self._congestion.abandoned(slot, now)
        else:
            if not reply.ok:  # Often answered early, which would make every success look slow.
                slot.kind = None
            self._congestion.accepted(slot, now)
        self._release(slot)

    def cause(self) -> Cause:
        """Why requests are waiting now."""
        state = self._congestion
        if not self._is_under_ceiling():
            return Cause("qps", f"the client's own ceiling of {self._settings.qps:g} a second")
        if state.cause is None:
            return Cause("busy", f"{self._in_flight} requests are in flight", logging.INFO)
        pace = f"{state.rate:.0f} a second" if state.rate else f"{state.limit} at a time"
        return Cause("overload", f"{state.cause}, so the client sends {pace}")

    def statistics(self) -> ThrottleStatistics:
        rates = [rate for rate in (self._congestion.rate, self._settings.qps) if rate]
        return ThrottleStatistics(
            limit=self._congestion.limit,
            rate=min(rates, default=None),
            in_flight=self._in_flight - len(self._at_ceiling),
            queued=self._queued,
            refusals=self._refusals,
            cuts=self._congestion.cuts,
            delayed=self._delayed,
            seconds_waited=self._seconds_waited,
        )

    async def _wait(self, lane: _Lane) -> Slot:
        turn: asyncio.Future[Slot] = self._loop.create_future()
        self._lanes.setdefault(lane, OrderedDict())[turn] = None
        self._dispatch()
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():  # Cancelled just as its turn came.
                self._release(turn.result())
            elif turn in self._lanes.get(lane, ()):
                del self._lanes[lane][turn]
                if not self._lanes[lane]:
                    del self._lanes[lane]
                    self._dispatch()
            raise

    async def _pass_ceiling(self, slot: Slot) -> None:
        if self._ceiling is None:
            return
        try:
            await self._ceiling.acquire()
        except BaseException:
            self._release(slot)
            raise
        self._at_ceiling.discard(slot)
        self._dispatch()

    def _is_held_by_ceiling(self) -> bool:
        # Only one request may wait in the limiter, whose own queue knows nothing of lanes.
        return bool(self._at_ceiling) and not self._is_under_ceiling()

    def _is_under_ceiling(self) -> bool:
        return self._ceiling is None or self._ceiling.has_capacity(len(self._at_ceiling) + 1)

    def _opens_at(self, now: float) -> float | None:
        """When the next request may start; None if another has to move on first."""
        state = self._congestion
        if self._is_held_by_ceiling() or self._in_flight >= state.most:
            return None
        while len(self._counted) >= state.limit:
            overdue_at = next(iter(self._counted)).started + state.patience
            if overdue_at > now:
                return overdue_at
            self._counted.popitem(last=False)
        return max(now, self._last_start + 1 / state.rate) if state.rate else now

    def _admit(self, now: float) -> Slot:
        slot = Slot(now, self._congestion.cuts, None)
        self._counted[slot] = None
        self._in_flight += 1
        self._last_start = now
        if self._ceiling is not None:
            self._at_ceiling.add(slot)
        return slot

    def _release(self, slot: Slot) -> None:
        self._counted.pop(slot, None)
        self._in_flight -= 1
        self._at_ceiling.discard(slot)
        if self.spare is slot:
            self.spare = None
        self._dispatch()

    def _dispatch(self) -> None:
        now, opens_at = self._loop.time(), None
        while self._lanes and (opens_at := self._opens_at(now)) == now:
            self._serve(next(iter(self._lanes)), now)
        while (lane := self._lane_for_spare()) is not None:
            due = self._last_start + max(_LEASE_PATIENCE, 1 / (self._congestion.rate or math.inf))
            if due > now:
                opens_at = min(due, opens_at or due)
                break
            self.spare = self._serve(lane, now)
        self._set_timer(opens_at if self._lanes else None)

    def _lane_for_spare(self) -> _Lane | None:
        if self.spare is not None or self._at_ceiling:
            return None
        return next((lane for lane in self._lanes if lane.is_lease), None)

    def _serve(self, lane: _Lane, now: float) -> Slot | None:
        """Admit the first in a lane, which then goes behind the other lanes."""
        waiting = self._lanes.pop(lane)
        turn, _ = waiting.popitem(last=False)
        if waiting:
            self._lanes[lane] = waiting
        if turn.cancelled():
            return None
        turn.set_result(slot := self._admit(now))
        return slot

    def _set_timer(self, moment: float | None) -> None:
        if self._timer is not None:
            if moment is not None and self._timer.when() <= moment:
                return  # An early look costs less than a new timer for every reply.
            self._timer.cancel()
        self._timer = None if moment is None else self._loop.call_at(moment, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._dispatch()
