"""Ways to wait, and to let others run, on one event loop."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable

from kcache.errors import Error
from kcache.util.tasks import Signal

# client-go's figures: an outage of any length costs each informer two requests a minute.
FIRST_DELAY = 0.8
LONGEST_DELAY = 30.0
HEALTHY_AFTER = 120.0
# A refusal this recent is passed on to a new caller; an older one is put to the server again.
REFUSAL_LIFE = 1.0
# Several of these in a row still stay under the 50 ms that users start to notice.
_SLICE = 0.005


class Pacer:
    """Splits a long computation into slices, between which the event loop runs."""

    def __init__(self) -> None:
        self._until = time.monotonic() + _SLICE

    @property
    def due(self) -> bool:
        return time.monotonic() > self._until

    async def pause(self) -> None:
        await asyncio.sleep(0)
        self._until = time.monotonic() + _SLICE


class Attempts:
    """The failures of something that is tried until it works, and the pauses between them."""

    def __init__(self, signal: Signal) -> None:
        self.error: Error | None = None
        self.refused = False
        """Whether the last error was an answer, which waiting is unlikely to change."""
        self.count = 0
        self._signal = signal
        self._failed_at = -math.inf
        self._delay = 0.0
        self._hurried = False

    def succeeded(self) -> None:
        self.error, self.refused = None, False

    def failed(self, error: Error, *, refused: bool) -> None:
        now = time.monotonic()
        if now - self._failed_at > HEALTHY_AFTER:
            self._delay = 0.0
        self.error, self.refused, self._failed_at = error, refused, now
        self.count += 1
        self._hurried = False
        self._signal.notify()

    async def back_off(self, *, at_least: float = 0.0) -> None:
        self._delay = min(max(self._delay * 2, FIRST_DELAY), LONGEST_DELAY)
        delay = max(self._delay * random.uniform(0.5, 1), at_least * random.uniform(1, 1.2))
        await self._signal.until(lambda: self._hurried, delay)

    def hurry(self) -> None:
        """End the current pause."""
        self._hurried = True
        self._signal.notify()

    async def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        """As `Signal.until`, but raises a refusal as soon as there is a current one."""
        outdated = -1
        if self.refused and not condition() and time.monotonic() - self._failed_at > REFUSAL_LIFE:
            outdated = self.count
            self.hurry()

        def is_refused() -> bool:
            return self.refused and self.count > outdated

        await self._signal.until(lambda: condition() or is_refused(), timeout)
        if condition():
            return True
        if self.error is not None and is_refused():
            raise self.error.copy()
        return False
