"""Time that a request spends waiting in the client: its bounds, and the log line that says why."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import aiohttp
import cachetools

from kcache.util.log import get_logger

LONG_WAIT = 1.0
_QUIET_SECONDS = 60.0

_log = get_logger("kcache.transport")


class Bounds(NamedTuple):
    """A stock `_request_timeout`, as it applies outside aiohttp. None means no bound."""

    total: float | None = None
    queueing: float | None = None
    """For each wait to be sent. aiohttp's `connect` covers the wait for a free connection too."""
    retrying: float | None = None
    """With no total, the time after which no further attempt may start."""

    @staticmethod
    def of(timeout: Any) -> Bounds:
        if isinstance(timeout, int | float):
            return Bounds(timeout if timeout > 0 else None)
        if isinstance(timeout, aiohttp.ClientTimeout):
            total = timeout.total if timeout.total and timeout.total > 0 else None
            connect, read = timeout.connect or timeout.sock_connect, timeout.sock_read
            queueing = timeout.connect
        elif isinstance(timeout, tuple) and len(timeout) == 2:
            total, queueing, (connect, read) = None, timeout[0], timeout
        else:  # The stock client ignores anything else.
            return Bounds()
        retrying = None if total else (connect or 0) + (read or 0) or None
        return Bounds(total, queueing or retrying, retrying)


class Cause(NamedTuple):
    topic: Hashable
    """Waits with one topic share one line a minute."""
    text: str
    level: int = logging.WARNING


class WaitLog:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._told: cachetools.TTLCache[Hashable, bool] = cachetools.TTLCache(
            1024, _QUIET_SECONDS, loop.time
        )

    def tell(self, cause: Cause) -> None:
        if cause.topic not in self._told:
            self._told[cause.topic] = True
            _log.log(cause.level, "requests are waiting", cause=cause.text)

    def tell_if_long(self, cause: Callable[[], Cause]) -> asyncio.TimerHandle:
        """Cancel the result when the wait ends."""
        return self._loop.call_later(LONG_WAIT, lambda: self.tell(cause()))
