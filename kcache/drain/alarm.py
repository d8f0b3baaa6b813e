"""Lets a drain sleep until something changes, or until a time that it asked about."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from datetime import datetime


class Alarm:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()
        self._next = math.inf

    @property
    def now(self) -> float:
        return self._loop.time()

    def reached(self, moment: float) -> bool:
        """Whether a moment of the loop's clock has come. If not, `sleep` will end at it."""
        if self.now >= moment:
            return True
        self._next = min(self._next, moment)
        return False

    def reached_date(self, date: float) -> bool:
        """As `reached`, for a time that the server stated."""
        left = date - time.time()
        return left <= 0 or self.reached(self.now + left)

    def ring(self) -> None:
        self._rung.set()

    async def sleep(self) -> None:
        await asyncio.sleep(0)  # Even when rung already, so that a drain never hogs the loop.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(None if math.isinf(self._next) else self._next):
                await self._rung.wait()
        self._rung.clear()
        self._next = math.inf


class Pause:
    """Spaces out requests while they keep failing."""

    def __init__(self, alarm: Alarm, ceiling: float) -> None:
        self.failures = 0
        self._alarm = alarm
        self._ceiling = ceiling
        self._until = -math.inf

    def begin(self) -> None:
        self.failures += 1
        self._until = self._alarm.now + back_off(self.failures, self._ceiling)
        if self.is_over():  # Asking is what sets the alarm.
            self._alarm.ring()

    def end(self) -> None:
        self.failures, self._until = 0, -math.inf

    def is_over(self) -> bool:
        return self._alarm.reached(self._until)


def parse_date(text: str | None) -> float | None:
    """A Kubernetes timestamp as seconds since the epoch."""
    return datetime.fromisoformat(text).timestamp() if text else None


def back_off(failures: int, ceiling: float) -> float:
    """Seconds to wait after so many failures in a row: 1, 2, 4, up to a minute."""
    return min(2.0 ** min(failures - 1, 6), 60.0, ceiling)
