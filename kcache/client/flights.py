"""Lets identical live reads share one request, where that shows no caller too old a state."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from kcache.objects.paths import Target
from kcache.transport.messages import Reply, Request
from kcache.util.asyncio_runtime import AsyncioRuntime


@dataclass(slots=True)
class _Flight:
    task: asyncio.Task[Reply]
    started: float
    passengers: int = 0


class Flights:
    def __init__(self, tasks: AsyncioRuntime, max_staleness: float) -> None:
        self._tasks = tasks
        self._max_staleness = max_staleness
        self._boarding: dict[str, dict[Hashable, _Flight]] = {}

    def close_boarding(self, target: Target) -> None:
        """Call when a write or read of this resource returns: flights under way may predate it."""
        self._boarding.pop(target.plural, None)

    async def share(
        self, request: Request, target: Target, send: Callable[[], Coroutine[Any, Any, Reply]]
    ) -> Reply:
        """The reply's `response` may be another caller's too, so only its head may be used."""
        key = (request.url, str(request.query), repr(request.timeout))
        flights = self._boarding.setdefault(target.plural, {})
        flight, now = flights.get(key), time.monotonic()
        joining = True
        if flight is None or flight.task.done() or now - flight.started > self._max_staleness:
            task = self._tasks.spawn(send(), f"read {target.plural}")
            flight, joining = _Flight(task, now), False
            flights[key] = flight
        flight.passengers += 1
        try:
            await asyncio.wait([flight.task])
        finally:
            flight.passengers -= 1
            if not flight.passengers:
                flight.task.cancel()
                if flights.get(key) is flight:
                    del flights[key]
        # A miss has to be confirmed by a request made after the call began.
        if flight.task.cancelled() or (joining and flight.task.result().status == 404):
            self._tasks.check_usable()
            return await send()
        return flight.task.result()
