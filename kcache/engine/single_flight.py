"""Lets identical live reads share one request, where that shows no caller too old a state."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from kcache.transport.messages import Response
from kcache.util import clock
from kcache.util.runtime import Runtime, Task

# A read joins only a request this young, so one that hangs takes few others with it.
JOIN_WITHIN = 0.5
# How long a read that has joined waits before it tries again. It doubles each time.
FOLLOWER_TIMEOUT = 5.0

Send = Callable[[], Coroutine[Any, Any, Response]]


@dataclass(slots=True)
class _Flight:
    """A request under way, and how many callers wait for it."""

    task: Task[Response]
    started: float
    callers: int = 0


class SingleFlight:
    """Spares the server a stampede while a cache is stale or has yet to sync."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._flights: dict[Hashable, _Flight] = {}

    async def share(self, key: Hashable, send: Send) -> Response:
        """The key must change whenever the program learns something that a reply could predate."""
        timeout = FOLLOWER_TIMEOUT
        while (flight := self._joinable(key)) is not None:
            if await self._wait(key, flight, timeout):
                return _copy_of(flight.task) or await send()
            timeout *= 2
        flight = _Flight(self._runtime.spawn(send(), "shared read"), clock.now())
        self._flights[key] = flight
        await self._wait(key, flight, float("inf"))
        if flight.task.cancelled():
            self._runtime.check_usable()
            return await send()
        return flight.task.result()

    def _joinable(self, key: Hashable) -> _Flight | None:
        flight = self._flights.get(key)
        if flight is None or flight.task.done() or clock.now() - flight.started > JOIN_WITHIN:
            return None
        return flight

    async def _wait(self, key: Hashable, flight: _Flight, timeout: float) -> bool:
        flight.callers += 1
        try:
            return await self._runtime.wait(flight.task, timeout)
        finally:
            flight.callers -= 1
            if not flight.callers:
                flight.task.cancel()
                if self._flights.get(key) is flight:
                    del self._flights[key]


def _copy_of(task: Task[Response]) -> Response | None:
    """None if the request failed, so that the caller sends its own.

    That includes a 404: the object may have been created before this caller's read began.
    """
    if task.cancelled() or task.exception() is not None or not (response := task.result()).ok:
        return None
    return Response(response.status, response.headers, body=response.body)
