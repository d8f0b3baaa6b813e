"""Reads one watch request as events, and notices when its connection has died."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kcache.errors import ApiError, SyncError
from kcache.informers.listwatch import QUEUE_TIMEOUT, ListWatch
from kcache.objects.documents import dig, status_of
from kcache.objects.wire import WatchEvent, decode_event
from kcache.transport.lines import LineSplitter
from kcache.transport.messages import Stream, refusal
from kcache.util import clock
from kcache.util.tasks import Pacer, expire, time_limit

T = TypeVar("T")

# How late a watch's end may be before its connection is taken for dead.
LATENESS = 5.0
# The server's timer starts a little before its headers arrive.
_EARLINESS = 0.25


class WatchStoppedError(Exception):
    """`Watch.stop` was called."""


class Watch:
    """One request, which the server is asked to end after `seconds`."""

    def __init__(self, listwatch: ListWatch, seconds: int) -> None:
        self.seconds = seconds
        self.opened = math.inf
        """When the reply's headers came."""
        self.is_open = False
        self.progress = 0
        """Rises with each chunk and each event."""
        self._listwatch = listwatch
        self._pacer = Pacer()
        self._splitter = LineSplitter(str(listwatch))
        self._lines: deque[bytes] = deque()
        self._doing = f"watch {listwatch}"
        self._stream: Stream
        self._deadline: asyncio.Timeout | None = None
        self._stopped = False

    @property
    def ends(self) -> float:
        return self.opened + self.seconds

    @property
    def has_run_its_time(self) -> bool:
        return clock.now() > self.ends - _EARLINESS

    async def open(self, **parameters: str) -> None:
        if "sendInitialEvents" in parameters:
            self._doing = f"list and {self._doing}"
        request = self._listwatch.watch
        response = await self._within(QUEUE_TIMEOUT, lambda: request(self.seconds, **parameters))
        if not response.ok or response.stream is None:
            raise response.refusal(self._doing)
        self._stream, self.opened, self.is_open = response.stream, clock.now(), True

    async def next(self, patience: float | None = None) -> WatchEvent | None:
        """The next event, or None at a clean end. An ERROR event is raised.

        It waits until the watch should have ended, or for `patience` seconds if that is given.
        """
        if self._pacer.due:
            await self._pacer.pause()
        while not self._lines:
            silence = patience or max(self.ends - clock.now(), 0) + self._lateness
            if not (chunk := await self._within(silence, self._stream.read)):
                if self._splitter.pending:
                    raise SyncError(f"the watch of {self._listwatch} was cut inside an event")
                return None
            self._lines.extend(filter(bytes.strip, self._splitter.feed(chunk)))
            self.progress += 1
        self.progress += 1
        event = decode_event(self._lines.popleft())
        if event.type == "ERROR":
            raise _stream_error(self._doing, bytes(event.object))
        return event

    def stop(self) -> None:
        """Make the wait that is under way, or the next, raise WatchStoppedError."""
        self._stopped = True
        if self._deadline is not None:
            expire(self._deadline)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._stream.close()

    @property
    def _lateness(self) -> float:
        return min(LATENESS, max(1, self.seconds / 2))

    async def _within(self, seconds: float, call: Callable[[], Awaitable[T]]) -> T:
        try:
            if not self._stopped:
                async with time_limit(seconds) as self._deadline:
                    return await call()
        except TimeoutError:
            if not self._stopped:
                raise SyncError(f"the watch of {self._listwatch} went silent") from None
        finally:
            self._deadline = None
        raise WatchStoppedError


def _stream_error(doing: str, body: bytes) -> ApiError:
    status = status_of(body)
    code, seconds = status.get("code"), dig(status, "details", "retryAfterSeconds")
    headers = {"Retry-After": str(seconds)} if seconds else None
    return refusal(doing, code if type(code) is int and code >= 400 else 500, body, headers)
