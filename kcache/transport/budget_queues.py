"""Makes one client's writes wait until their budgets allow them."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kcache.transport.budget_scopes import Scope
from kcache.transport.budgets import CreateLimiter, WriteBudget, WriteQueueFullError
from kcache.transport.limiters import FairSemaphore, TokenBucket
from kcache.transport.messages import Request
from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util import clock
from kcache.util.runtime import Runtime, Signal

# The share of a burst that may have its tokens but not yet be sent, and so may come on top of it.
_BATCH_SHARE = 0.1


class _RateLimiter:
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


class _WriteQueue:
    """The writes under one set of budgets. Only the first waits for tokens; the rest wait for it.

    So writes that one budget holds do not use up another. And the first stays until the throttle
    has admitted it, so writes that have their tokens cannot pile up there and then go all at once.
    """

    def __init__(self, limiters: Sequence[_RateLimiter], runtime: Runtime) -> None:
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


class BudgetQueues:
    """Holds writes back for their budgets, and counts the waits."""

    def __init__(self, scopes: Iterable[Scope], runtime: Runtime, logger: LongWaitLogger) -> None:
        self.queued = self.delayed = self.rejected = 0
        self.seconds_waited = 0.0
        self._runtime = runtime
        self._logger = logger
        self._limiters = {
            scope: _RateLimiter(scope.budget, runtime, logger)
            for scope in scopes
            if isinstance(scope.budget, WriteBudget)
        }
        self._queues: dict[tuple[tuple[Scope, ...], bool], _WriteQueue] = {}

    @contextlib.asynccontextmanager
    async def turn(
        self, scopes: tuple[Scope, ...], size: int, *, is_retry: bool
    ) -> AsyncIterator[None]:
        """Wait until these WriteBudgets allow a write. The next waits until the block ends."""
        if not is_retry:
            self._check_room(scopes)
        limiters = [self._limiters[scope] for scope in scopes]
        queue = self._queues.get((scopes, is_retry))
        if queue is None:
            queue = self._queues[scopes, is_retry] = _WriteQueue(limiters, self._runtime)
        cause = next((each.cause for each in limiters if not each.has_tokens(size)), None)
        if cause is None and any(scope.queued for scope in scopes):
            cause = limiters[0].cause
        with self._counting(scopes, cause):
            await queue.enter(size)
        try:
            yield
        finally:
            queue.leave()

    async def admit(self, scope: Scope, limiter: CreateLimiter, request: Request) -> None:
        """Wait until the scope's CreateLimiter allows a create."""
        self._check_room([scope])
        with self._counting([scope], Cause(scope, str(limiter))):
            await limiter.admit(request)

    def _check_room(self, scopes: Sequence[Scope]) -> None:
        for scope in scopes:
            if scope.queued >= scope.budget.max_queued:
                self.rejected += 1
                raise WriteQueueFullError(
                    f"the write was not sent: {scope.queued} others already wait for"
                    f" {scope.budget}; submit fewer at once, or raise max_queued"
                )

    @contextlib.contextmanager
    def _counting(self, scopes: Sequence[Scope], cause: Cause | None) -> Iterator[None]:
        """Counts a write as queued, and also as delayed if there is a cause for it to wait."""
        began = clock.now()
        self.queued += 1
        self.delayed += cause is not None
        for scope in scopes:
            scope.queued += 1
        try:
            yield
        finally:
            self.queued -= 1
            for scope in scopes:
                scope.queued -= 1
            if cause is not None:
                seconds = clock.now() - began
                self.seconds_waited += seconds
                if seconds > LONG_WAIT:
                    self._logger.log(cause)
