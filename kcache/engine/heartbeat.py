"""Notices when the process or its loop has stood still for long, as in a frozen container."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kcache.consistency import Observations
from kcache.util import clock

# After longer than this, a watch's connection may have died with nothing in its socket to say so.
LONGEST_PAUSE = 10.0
_SECONDS_BETWEEN_BEATS = 2.0


class Heartbeat:
    """A timer that runs while there are caches. If it is very late, they are all suspect."""

    def __init__(
        self,
        observations: Observations,
        has_caches: Callable[[], bool],
        on_tick: Callable[[], None],
    ) -> None:
        self._observations = observations
        self._has_caches = has_caches
        self._on_tick = on_tick
        self._timer: asyncio.TimerHandle | None = None
        self._last_beat = clock.now()

    def beat(self) -> None:
        """Call at the start of each read too, which may come before the overdue timer."""
        now = clock.now()
        if now - self._last_beat > LONGEST_PAUSE and self._has_caches():
            self._observations.suspect("gap", now)
        self._last_beat = now
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_BEATS, self._tick)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        self._timer = None
        self._on_tick()
        if self._has_caches():
            self.beat()
