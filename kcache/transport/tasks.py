"""Background tasks that belong to one client and end with it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from kcache.objects.errors import UsageError
from kcache.transport.log import get_logger

T = TypeVar("T")

_log = get_logger(__name__)


def start(
    work: Coroutine[Any, Any, T], name: str, context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """A task that first runs on a later turn of the loop, once its caller has recorded it.

    Not `create_task`, which under an eager task factory would run it at once.
    """
    loop = asyncio.get_running_loop()
    return asyncio.Task(work, loop=loop, name=f"kcache {name}", context=context)


class Tasks:
    def __init__(self) -> None:
        try:
            self.loop = asyncio.get_running_loop()
        except RuntimeError:
            raise UsageError("a kcache.ApiClient must be created in a running event loop") from None
        self.closed = False
        self._running: set[asyncio.Task[Any]] = set()

    def check_usable(self) -> None:
        """Raise UsageError after `close`, or on any event loop but the client's own."""
        if self.closed:
            raise UsageError("this kcache.ApiClient is closed")
        self.check_loop()

    def check_loop(self) -> None:
        try:
            here = asyncio.get_running_loop()
        except RuntimeError:
            here = None
        if here is not self.loop:
            raise UsageError(
                "a kcache.ApiClient belongs to the event loop that created it, and was used from"
                f" {'another event loop' if here else 'outside any event loop'};"
                " create one client per loop, or use kcache.shared"
            )

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        try:
            self.check_usable()
        except UsageError:
            work.close()
            raise
        # A fresh context, or the task would inherit its first caller's `kcache.live()`.
        task = start(work, name, contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self) -> None:
        self.closed = True
        await cancel(*self._running)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        # Reading the exception also stops asyncio from reporting one whose callers have all left.
        if not task.cancelled() and (error := task.exception()) is not None:
            _log.debug("task failed", task=task.get_name(), error=type(error).__name__)


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel tasks and wait for their end. A handler may close its own informer or client."""
    others = {task for task in tasks if task is not None} - {asyncio.current_task()}
    while others := {task for task in others if not task.done()}:
        for task in others:
            task.cancel()
        # Cancelled again and again, since handlers are users' code and may swallow it once.
        await asyncio.wait(others, timeout=5)


async def clean_up(*steps: Callable[[], Awaitable[object]]) -> None:
    """Await steps in order. A cancellation or error ends only its own step, and is raised last.

    A step must therefore let go of what it holds before it first waits.
    """
    async with contextlib.AsyncExitStack() as stack:
        for step in reversed(steps):
            stack.push_async_callback(step)
