"""The adaptive throttle: its settings, and the queue in which requests wait for their turn."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kcache.transport.calls import Call
from kcache.transport.congestion import CongestionControl, Slot
from kcache.transport.messages import Response
from kcache.transport.rates import Rate, RateQueue, limiter
from kcache.transport.retries import retry_after
from kcache.transport.statistics import ThrottleStatistics
from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util import clock
from kcache.util.checks import check_burst, check_rate
from kcache.util.tasks import Signal

# Stands in for the size of a connection pool that has none.
_UNLIMITED = 10_000
# When no request has started for this long, one lease call may pass the limit and the pool.
_LEASE_DELAY = 0.25


@dataclass(frozen=True, slots=True)
class Throttle:
    """Holds requests back when the server is overloaded, and always beyond `qps` a second.

    These are only settings: each client that is given them keeps its own count.

    Args:
        qps: A ceiling on attempts a second, retries included. By default there is none.
        burst: How many may start at once under that ceiling; one second's worth by default.
    """

    qps: float | None = None
    burst: int | None = None

    def __post_init__(self) -> None:
        check_rate("qps", self.qps)
        check_burst("burst", self.burst, "qps", self.qps)


class Flow(NamedTuple):
    """A class of requests with a queue of its own, so that a batch in another cannot starve it."""

    is_lease: bool
    is_read: bool
    is_retry: bool
    is_budgeted: bool


@dataclass(slots=True, eq=False)
class _Waiter:
    """A request in a queue."""

    call: Call
    signal: Signal
    wake_at: float = math.inf
    """When it must look whether the next request may start. Only one waiter has such a time."""

    async def sleep(self) -> None:
        wake_at = self.wake_at
        await self.signal.until(
            lambda: self.call.slot is not None or self.wake_at != wake_at, wake_at - clock.now()
        )


class AdmissionQueue:
    """Admits one client's requests. Each flow is served in order, and the flows in turn.

    A request that ends admits the next. Where only time has to pass, one of the waiters wakes
    to do so, so the queue needs no task of its own.
    """

    def __init__(self, settings: Throttle, pool_size: int | None, logger: LongWaitLogger) -> None:
        self._qps = settings.qps
        self._logger = logger
        self._congestion = CongestionControl(pool_size or _UNLIMITED)
        cause = Cause("qps", f"the client's own ceiling of {settings.qps or 0:g} a second")
        self._ceiling = Rate(cause, logger, limiter(settings.qps, settings.burst))
        self._at_ceiling = defaultdict[Flow, RateQueue](lambda: RateQueue([self._ceiling]))
        # Ordered dicts as queues, since thousands may leave from the middle when they time out.
        self._queues: OrderedDict[Flow, OrderedDict[_Waiter, None]] = OrderedDict()
        self._timekeeper: _Waiter | None = None
        self._counted: OrderedDict[Slot, None] = OrderedDict()  # In flight, and not overdue.
        self._in_flight: set[Slot] = set()
        self._extra_lease: Slot | None = None
        self._last_start = -math.inf
        self._queued = self._refusals = self._delayed = 0
        self._seconds_waited = 0.0

    async def enter(self, call: Call, flow: Flow) -> None:
        """Wait until the call has a slot. However this ends, `release` must follow."""
        if self._qps is None:
            slot = await self._take_slot(call, flow)
        else:
            async with contextlib.AsyncExitStack() as turn:
                queue = self._at_ceiling[flow]
                waiting = self._waiting(self._ceiling.cause)
                with waiting if queue.obstacle(0) else contextlib.nullcontext():
                    await turn.enter_async_context(queue.turn())
                slot = await self._take_slot(call, flow)
        request, target = call.request, call.request.target
        # A list, or the deletion of a collection, takes as long as the collection is large.
        if target and (target.name or request.method == "POST"):
            slot.kind = request.method, target.group, target.plural, target.subresource

    def leave(self, call: Call, response: Response | None, *, is_overload: bool) -> None:
        """Learn from the outcome of an attempt, and release its slot."""
        if (slot := call.slot) is None:
            return
        now = clock.now()
        if response is not None and is_overload:
            self._refusals += 1
            self._congestion.refused(slot, len(self._in_flight), retry_after(response.headers), now)
        elif response is None or response.status >= 500:
            self._congestion.abandoned(slot, now)
        else:
            if not response.ok:  # Often answered early, which would make every success look slow.
                slot.kind = None
            self._congestion.accepted(slot, now)
        self.release(call)

    def release(self, call: Call) -> None:
        """Free the call's slot, if it has one. Safe to call again."""
        if (slot := call.slot) is None:
            return
        self._counted.pop(slot, None)
        self._in_flight.discard(slot)
        if slot is self._extra_lease:
            self._extra_lease = None
        if self._queues:
            self._dispatch()
        call.slot = None

    def exceeds_pool(self, call: Call) -> bool:
        """Whether this is the lease call that passed the limit, and may find the pool full."""
        return call.slot is not None and call.slot is self._extra_lease

    def cause(self) -> Cause:
        """Why requests are waiting now."""
        state = self._congestion
        if self._qps is not None and not self._queues:
            return self._ceiling.cause
        if state.cause is None:
            return Cause("busy", f"{len(self._in_flight)} requests are in flight", logging.INFO)
        pace = f"{state.rate:.0f} a second" if state.rate else f"{state.limit} at a time"
        return Cause("overload", f"{state.cause}, so the client sends {pace}")

    def statistics(self) -> ThrottleStatistics:
        rates = [rate for rate in (self._congestion.rate, self._qps) if rate]
        return ThrottleStatistics(
            limit=self._congestion.limit,
            rate=min(rates, default=None),
            in_flight=len(self._in_flight),
            queued=self._queued,
            refusals=self._refusals,
            cuts=self._congestion.cuts,
            delayed=self._delayed,
            seconds_waited=self._seconds_waited,
        )

    async def _take_slot(self, call: Call, flow: Flow) -> Slot:
        now = clock.now()
        if not self._in_flight:
            self._congestion.resume(now)
        if not self._queues and self._next_start(now) <= now:
            return self._admit(call, now)
        with self._waiting():
            slot = await self._wait(call, flow)
        slot.started = clock.now()
        return slot

    @contextlib.contextmanager
    def _waiting(self, cause: Cause | None = None) -> Iterator[None]:
        began = clock.now()
        self._queued += 1
        self._delayed += 1
        try:
            yield
        finally:
            self._queued -= 1
            self._seconds_waited += clock.now() - began
            if cause is not None and clock.now() - began >= LONG_WAIT:
                self._logger.log(cause)

    async def _wait(self, call: Call, flow: Flow) -> Slot:
        waiter, began = _Waiter(call, Signal()), clock.now()
        self._queues.setdefault(flow, OrderedDict())[waiter] = None
        try:
            self._dispatch()
            while call.slot is None:
                await waiter.sleep()
                if clock.now() - began >= LONG_WAIT:
                    self._logger.log(self.cause())
                if call.slot is None and waiter.wake_at <= clock.now():
                    waiter.wake_at = math.inf
                    self._dispatch()
            return call.slot
        except BaseException:
            if waiter in self._queues.get(flow, ()):
                self._remove(flow, waiter)
                self._dispatch()
            raise

    def _dispatch(self) -> None:
        """Admit every waiter that may start now, and see to it that the next one will be."""
        now, next_start = clock.now(), math.inf
        while self._queues and (next_start := self._next_start(now)) <= now:
            self._admit_first(next(iter(self._queues)), now)
        leases = next((flow for flow in self._queues if flow.is_lease), None)
        if leases is not None and self._extra_lease is None:
            lease_start = self._last_start + max(_LEASE_DELAY, self._spacing())
            if lease_start <= now:
                self._extra_lease = self._admit_first(leases, now)
            else:
                next_start = min(next_start, lease_start)
        if self._queues:
            # Even if nothing can start, a long wait has to be logged.
            self._wake_a_waiter(min(next_start, now + LONG_WAIT))

    def _wake_a_waiter(self, moment: float) -> None:
        if self._timekeeper is None:
            # The last in a queue stays longest, so the job changes hands least often.
            self._timekeeper = next(reversed(next(iter(self._queues.values()))))
        # Never put off: waking too early costs less than a new timer for every reply.
        if moment < self._timekeeper.wake_at:
            self._timekeeper.wake_at = moment
            self._timekeeper.signal.notify()

    def _next_start(self, now: float) -> float:
        """When the next request may start; infinite if another has to end first."""
        if len(self._in_flight) >= self._congestion.most:
            return math.inf
        return max(self._under_limit_at(now), self._last_start + self._spacing())

    def _under_limit_at(self, now: float) -> float:
        while len(self._counted) >= self._congestion.limit:
            overdue_at = next(iter(self._counted)).started + self._congestion.overdue_after
            if overdue_at > now:
                return overdue_at
            self._counted.popitem(last=False)
        return now

    def _spacing(self) -> float:
        return 1 / self._congestion.rate if self._congestion.rate else 0.0

    def _admit_first(self, flow: Flow, now: float) -> Slot:
        """Admit the first waiter of a flow, which then goes behind the other flows."""
        waiter = next(iter(self._queues[flow]))
        self._queues.move_to_end(flow)
        self._remove(flow, waiter)
        waiter.signal.notify()
        return self._admit(waiter.call, now)

    def _remove(self, flow: Flow, waiter: _Waiter) -> None:
        del self._queues[flow][waiter]
        if not self._queues[flow]:
            del self._queues[flow]
        if waiter is self._timekeeper:
            self._timekeeper = None

    def _admit(self, call: Call, now: float) -> Slot:
        call.slot = slot = Slot(now, self._congestion.cuts, None)
        self._counted[slot] = None
        self._in_flight.add(slot)
        self._last_start = now
        return slot
