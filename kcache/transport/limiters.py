"""A token bucket and a semaphore that work under any runtime."""

from __future__ import annotations

from collections import OrderedDict

from kcache.util import clock
from kcache.util.runtime import Runtime, Signal


class TokenBucket:
    """Allows `rate` a second, and `burst` at once: by default one second's worth."""

    def __init__(self, rate: float, burst: int | None) -> None:
        self.size = burst or max(1.0, rate)
        self._rate = rate
        self._tokens = self.size
        self._counted_at = clock.now()

    def seconds_until(self, amount: float) -> float:
        """Until this many tokens are there; 0 if they are now."""
        now = clock.now()
        self._tokens = min(self.size, self._tokens + (now - self._counted_at) * self._rate)
        self._counted_at = now
        return max(0.0, (amount - self._tokens) / self._rate)

    def take(self, amount: float) -> None:
        """Call this just after `seconds_until` gave 0."""
        self._tokens -= amount


class FairSemaphore:
    """A semaphore that admits its waiters in the order of their arrival."""

    def __init__(self, runtime: Runtime, size: int = 1) -> None:
        self._runtime = runtime
        self._free = size
        self._waiters: OrderedDict[Signal, None] = OrderedDict()

    @property
    def is_full(self) -> bool:
        return not self._free

    async def __aenter__(self) -> None:
        if self._free:
            self._free -= 1
            return
        waiter = self._runtime.signal()
        self._waiters[waiter] = None
        try:
            await waiter.until(lambda: waiter not in self._waiters)
        except BaseException:
            if waiter in self._waiters:
                del self._waiters[waiter]
            else:  # Cancelled just as its turn came.
                self._release()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._release()

    def _release(self) -> None:
        if self._waiters:
            self._waiters.popitem(last=False)[0].notify()
        else:
            self._free += 1
