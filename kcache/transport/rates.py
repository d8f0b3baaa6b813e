"""Spaces requests out at fixed rates: those of write budgets, and the `qps` ceiling."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from aiolimiter import AsyncLimiter

from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util.tasks import Signal

# Requests leave a queue in batches of at most this share of a burst. If the throttle then holds a
# batch while the limiter recovers, the burst is exceeded by that much.
_BATCH_SHARE = 0.1


def limiter(rate: float | None, burst: int | None) -> AsyncLimiter | None:
    """Allows `rate` a second, and `burst` at once: by default one second's worth."""
    if rate is None:
        return None
    most = burst or max(1.0, rate)
    return AsyncLimiter(most, most / rate)


class Rate:
    """A limit on requests a second, on the bytes of their bodies, or on both."""

    def __init__(
        self,
        cause: Cause,
        logger: LongWaitLogger,
        requests: AsyncLimiter | None,
        size: AsyncLimiter | None = None,
    ) -> None:
        self.cause = cause
        self._logger = logger
        self._requests = requests
        self._bytes = size
        # One request at a time waits in the limiters, which would let small ones starve a large.
        self._collecting = asyncio.Semaphore()

    def allows(self, size: int) -> bool:
        """Whether a request of this size need not wait."""
        costs = self._costs(size)
        return not self._collecting.locked() and all(e.has_capacity(cost) for e, cost in costs)

    def fits_one_batch(self, requests: int, size: int) -> bool:
        return all(cost <= e.max_rate * _BATCH_SHARE for e, cost in self._costs(size, requests))

    async def acquire(self, size: int) -> None:
        async with self._collecting:
            loop = asyncio.get_running_loop()
            long_wait = loop.call_later(LONG_WAIT, self._logger.log, self.cause)
            try:
                for each, cost in self._costs(size):
                    # A request that is larger than the burst pays for itself in several parts.
                    while (part := min(cost, each.max_rate)) > 0:
                        await each.acquire(part)
                        cost -= part
            finally:
                long_wait.cancel()

    def _costs(self, size: int, requests: int = 1) -> list[tuple[AsyncLimiter, float]]:
        costs = ((self._bytes, size), (self._requests, requests))
        return [(each, cost) for each, cost in costs if each is not None]


@dataclass(slots=True, eq=False)
class _Waiter:
    """A request behind the first in its queue."""

    signal: Signal
    size: int
    has_paid: bool = False


class RateQueue:
    """The requests under one set of rates. Only the first waits for them; the rest wait for it.

    So requests that one rate holds do not use up another. And the first stays until the throttle
    has admitted it, so requests that have paid cannot pile up there and then go all at once.
    """

    def __init__(self, rates: Sequence[Rate]) -> None:
        self._rates = rates
        self._admitted = 0
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()

    def obstacle(self, size: int) -> Cause | None:
        """Why a request that comes now has to wait, if it has to."""
        cause = next((rate.cause for rate in self._rates if not rate.allows(size)), None)
        return cause or (self._rates[0].cause if self._admitted else None)

    @contextlib.asynccontextmanager
    async def turn(self, size: int = 0) -> AsyncIterator[None]:
        """Wait until the rates allow a request. Those behind it wait until the block ends."""
        has_paid = False
        if self._admitted:
            has_paid = await self._wait(size)
        else:
            self._admitted = 1
        try:
            if not has_paid:
                for rate in self._rates:
                    await rate.acquire(size)
                await self._admit_batch(size)
            yield
        finally:
            self._leave()

    async def _wait(self, size: int) -> bool:
        waiter = _Waiter(Signal(), size)
        self._waiters[waiter] = None
        try:
            await waiter.signal.until(lambda: waiter not in self._waiters)
        except BaseException:
            if waiter in self._waiters:
                del self._waiters[waiter]
            else:  # Cancelled just as its turn came.
                self._leave()
            raise
        return waiter.has_paid

    async def _admit_batch(self, total_size: int) -> None:
        """Take the next requests along: one for each turn of a busy event loop would be too few."""
        while self._waiters:
            waiter = next(iter(self._waiters))
            total_size += waiter.size
            if not all(
                rate.allows(waiter.size) and rate.fits_one_batch(self._admitted + 1, total_size)
                for rate in self._rates
            ):
                return
            for rate in self._rates:
                await rate.acquire(waiter.size)  # It returns at once, since the rate allows it.
            waiter.has_paid = True
            self._admit_next()

    def _leave(self) -> None:
        self._admitted -= 1
        if self._waiters and not self._admitted:
            self._admit_next()

    def _admit_next(self) -> None:
        self._admitted += 1
        self._waiters.popitem(last=False)[0].signal.notify()
