"""Spaces writes out at the rates that their budgets allow."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from kcache.transport.budgets import WriteBudget
from kcache.transport.limiters import FairSemaphore, TokenBucket
from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util.runtime import Runtime, Signal

# Writes leave a queue in batches of at most this share of a burst. If the throttle then holds a
# batch while the bucket refills, the burst is exceeded by that much.
_BATCH_SHARE = 0.1


class RateLimiter:
    """The token buckets of one budget: one for writes, one for bytes, or both."""

    def __init__(self, budget: WriteBudget, runtime: Runtime, logger: LongWaitLogger) -> None:
        self.cause = Cause(self, str(budget))
        writes, size = budget.writes_per_second, budget.bytes_per_second
        self._writes = TokenBucket(writes, budget.burst) if writes else None
        self._bytes = TokenBucket(size, budget.burst_bytes) if size else None
        self._runtime = runtime
        self._logger = logger
        # One write at a time collects tokens, or small writes would starve a large one.
        self._collecting = FairSemaphore(runtime)

    def has_tokens(self, size: int) -> bool:
        return not self._collecting.is_full and not any(
            bucket.seconds_until(amount) for bucket, amount in self._costs(size)
        )

    def fits_one_batch(self, writes: int, size: int) -> bool:
        costs = self._costs(size, writes)
        return all(amount <= bucket.size * _BATCH_SHARE for bucket, amount in costs)

    def take(self, size: int) -> None:
        for bucket, amount in self._costs(size):
            bucket.take(amount)

    async def wait_and_take(self, size: int) -> None:
        async with self._collecting:
            for bucket, amount in self._costs(size):
                # A write that is larger than the bucket empties it several times.
                while (part := min(amount, bucket.size)) > 0:
                    if seconds := bucket.seconds_until(part):
                        if bucket.seconds_until(amount) > LONG_WAIT:
                            self._logger.log(self.cause)
                        await self._runtime.sleep(seconds)
                    else:
                        bucket.take(part)
                        amount -= part

    def _costs(self, size: int, writes: int = 1) -> list[tuple[TokenBucket, float]]:
        costs = ((self._bytes, size), (self._writes, writes))
        return [(bucket, amount) for bucket, amount in costs if bucket is not None]


@dataclass(slots=True, eq=False)
class _Waiter:
    """A write behind the first in its queue."""

    signal: Signal
    size: int
    has_tokens: bool = False


class WriteQueue:
    """The writes under one set of budgets. Only the first waits for tokens; the rest wait for it.

    So writes that one budget holds do not use up another. And the first stays until the throttle
    has admitted it, so writes that have their tokens cannot pile up there and then go all at once.
    """

    def __init__(self, limiters: Sequence[RateLimiter], runtime: Runtime) -> None:
        self._limiters = limiters
        self._runtime = runtime
        self._admitted = 0
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()

    async def enter(self, size: int) -> None:
        if not self._admitted:
            self._admitted = 1
        elif (await self._wait(size)).has_tokens:
            return
        try:
            for limiter in self._limiters:
                await limiter.wait_and_take(size)
        except BaseException:
            self.leave()
            raise
        self._admit_batch(size)

    def leave(self) -> None:
        self._admitted -= 1
        if self._waiters and not self._admitted:
            self._admit_next()

    async def _wait(self, size: int) -> _Waiter:
        waiter = _Waiter(self._runtime.signal(), size)
        self._waiters[waiter] = None
        try:
            await waiter.signal.until(lambda: waiter not in self._waiters)
        except BaseException:
            if waiter in self._waiters:
                del self._waiters[waiter]
            else:  # Cancelled just as its turn came.
                self.leave()
            raise
        return waiter

    def _admit_batch(self, total_size: int) -> None:
        """Take the next writes along: one for each turn of a busy event loop would be too few."""
        while self._waiters:
            waiter = next(iter(self._waiters))
            total_size += waiter.size
            if not all(
                each.has_tokens(waiter.size) and each.fits_one_batch(self._admitted + 1, total_size)
                for each in self._limiters
            ):
                return
            for limiter in self._limiters:
                limiter.take(waiter.size)
            waiter.has_tokens = True
            self._admit_next()

    def _admit_next(self) -> None:
        self._admitted += 1
        self._waiters.popitem(last=False)[0].signal.notify()
