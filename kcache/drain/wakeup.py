"""Lets a drain sleep until something changes, or until a time that it is waiting for."""

from __future__ import annotations

import asyncio
import math
import time
from datetime import datetime

from kcache.util import clock
from kcache.util.backoff import Backoff
from kcache.util.tasks import Signal

_RETRIES = Backoff(1.0, 60.0)


class Wakeup:
    """Decides when a loop runs again: on `set`, or at the earliest time it is waiting for.

    The loop keeps no timers. On each pass it asks `reached` about every deadline that matters
    to it, and `wait` then sleeps until the first of those that is still ahead.
    """

    def __init__(self) -> None:
        self._signal = Signal()
        self._is_set = False
        self._next = math.inf

    def reached(self, moment: float) -> bool:
        """Whether `clock.now()` has reached a moment. If not, the next `wait` ends by then."""
        if clock.now() >= moment:
            return True
        self._next = min(self._next, moment)
        return False

    def reached_date(self, date: float) -> bool:
        """As `reached`, for a timestamp from the server, in seconds since the epoch."""
        left = date - time.time()
        return left <= 0 or self.reached(clock.now() + left)

    def set(self) -> None:
        self._is_set = True
        self._signal.notify()

    async def wait(self) -> None:
        await asyncio.sleep(0)  # Even when already set, so that other tasks get to run.
        await self._signal.until(lambda: self._is_set, self._next - clock.now())
        self._is_set, self._next = False, math.inf


class RetryDelay:
    """Spaces out a drain's requests while they keep failing."""

    def __init__(self, wakeup: Wakeup, longest: float) -> None:
        self.failures = 0
        self._wakeup = wakeup
        self._longest = longest
        self._until = -math.inf

    def failed(self) -> None:
        self.failures += 1
        self._until = clock.now() + retry_delay(self.failures, self._longest)
        if self.is_due():  # If it is not, the question has scheduled the wakeup.
            self._wakeup.set()

    def reset(self) -> None:
        self.failures, self._until = 0, -math.inf

    def is_due(self) -> bool:
        return self._wakeup.reached(self._until)


def parse_date(text: str | None) -> float | None:
    """A Kubernetes timestamp as seconds since the epoch."""
    return datetime.fromisoformat(text).timestamp() if text else None


def retry_delay(failures: int, longest: float) -> float:
    """Seconds to wait after this many failures in a row."""
    return min(_RETRIES.delay(failures), longest)
