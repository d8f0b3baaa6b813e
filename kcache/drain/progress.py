"""Delivers a drain's events in order. A handler that is slow, or fails, holds up no eviction."""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

from kcache.drain.caches import SharedCaches
from kcache.drain.reports import DrainEvent, EventType, Reason
from kcache.util.log import get_logger
from kcache.util.tasks import cancel

EventHandler = Callable[[DrainEvent], object]

# How long a finished drain waits for its handlers.
_FLUSH_TIMEOUT = 30.0
# Bounds the memory of a drain that has no timeout.
_MOST_WARNINGS = 1000

_log = get_logger(__name__)


class Progress:
    """Logs one drain's events, queues them for its handlers, and collects its warnings."""

    def __init__(self, node: str, handlers: list[EventHandler], caches: SharedCaches) -> None:
        self.remaining = 0
        self.warnings: dict[str, None] = {}
        self._node = node
        self._handlers = handlers
        self._caches = caches
        self._backlog: deque[DrainEvent] = deque()
        self._task: asyncio.Task[None] | None = None

    def emit(
        self, type: EventType, message: str, *, pod: str | None = None, reason: Reason | None = None
    ) -> None:
        log = _log.warning if type in ("warning", "stuck") else _log.debug if pod else _log.info
        about: dict[str, Any] = {"pod": pod} if pod else {}
        log(message, node=self._node, **about)
        if not self._handlers:
            return
        left = self.remaining
        self._backlog.append(
            DrainEvent(
                node=self._node, type=type, message=message, pod=pod, reason=reason, remaining=left
            )
        )
        if self._task is None or self._task.done():
            self._task = self._caches.spawn(self._deliver(), f"drain events of {self._node}")

    def warn(self, message: str, *, pod: str | None = None) -> None:
        """Emit a warning, unless the same one has been emitted before."""
        if (text := f"{pod}: {message}" if pod else message) not in self.warnings:
            if len(self.warnings) < _MOST_WARNINGS:
                self.warnings[text] = None
            self.emit("warning", message, pod=pod)

    async def flush(self) -> None:
        if self._task is not None:
            _, late = await asyncio.wait([self._task], timeout=_FLUSH_TIMEOUT)
            if late:
                _log.warning("on_event is too slow", node=self._node, dropped=len(self._backlog))

    async def close(self) -> None:
        self._backlog.clear()
        await cancel(self._task)

    async def _deliver(self) -> None:
        while self._backlog:
            event = self._backlog.popleft()
            for handler in self._handlers:
                try:
                    if inspect.isawaitable(outcome := handler(event)):
                        await outcome
                except Exception:
                    _log.exception("on_event failed", node=self._node, type=event.type)
