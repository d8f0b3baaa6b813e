"""Chooses a number of workers from the length of their queue."""

from __future__ import annotations

import asyncio
import inspect
import math
from collections import deque
from collections.abc import Awaitable, Callable

from kcache.controller.failures import describe
from kcache.util import clock
from kcache.util.checks import check_count, check_function, check_rate, check_seconds
from kcache.util.log import get_logger

_log = get_logger(__name__)


class QueueScaler:
    """Wants one worker for every `per_worker` items in a queue, as KEDA and the HPA do.

    The count rises at once. If `length` fails, or gives something that is no length, the count
    holds.

    Args:
        length: Gives the queue's length. A plain function runs on the loop, so must not block.
        stabilization: The count falls only to the most that was wanted in so many seconds.
        timeout: The seconds that an async `length` may take.
    """

    def __init__(
        self,
        length: Callable[[], float | Awaitable[float]],
        *,
        per_worker: float,
        max_replicas: int,
        min_replicas: int = 0,
        stabilization: float = 300,
        timeout: float = 10,
    ) -> None:
        check_function("length", length)
        if per_worker is None:
            raise TypeError("per_worker must be a number, not None")
        check_rate("per_worker", per_worker)
        check_count("min_replicas", min_replicas, least=0)
        check_count("max_replicas", max_replicas, least=min_replicas)
        check_seconds("stabilization", stabilization, zero=True)
        check_seconds("timeout", timeout)
        self.last_error: str | None = None
        """Why the queue's length cannot be had; None once it can."""
        self._length = length
        self._per_worker = per_worker
        self._min_replicas = min_replicas
        self._max_replicas = max_replicas
        self._stabilization = stabilization
        self._timeout = timeout
        self._wanted: deque[tuple[float, int]] = deque()
        self._last_answer: int | None = None

    async def replicas(self, current: int) -> int:
        """Ask for the length, and return the count that should follow `current`."""
        check_count("current", current, least=0)
        wanted = await self._ask()
        now = clock.now()
        if current != self._last_answer:
            # After a restart or a change of leader, the reasons for the count are unknown, so it
            # gets a whole window.
            self._wanted.append((now, current))
        wanted = current if wanted is None else wanted
        self._wanted.append((now, wanted))
        while self._wanted[0][0] < now - self._stabilization:
            self._wanted.popleft()
        if wanted < current and self._stabilization:
            wanted = min(current, max(count for _, count in self._wanted))
        self._last_answer = min(max(wanted, self._min_replicas), self._max_replicas)
        return self._last_answer

    async def _ask(self) -> int | None:
        try:
            async with asyncio.timeout(self._timeout):
                result = self._length()
                length = await result if inspect.isawaitable(result) else result
            if isinstance(length, bool) or not 0 <= length < math.inf:
                raise ValueError(f"{length!r} is not the length of a queue")
            wanted = math.ceil(length / self._per_worker)
        except Exception as error:
            before, self.last_error = self.last_error, describe(error)
            if self.last_error != before:
                _log.warning("no queue length, so the count holds", error=self.last_error)
            return None
        self.last_error = None
        return wanted
