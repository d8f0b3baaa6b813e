"""Small tools for asyncio tasks."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def start(
    work: Coroutine[Any, Any, T], name: str, context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """A task that first runs on a later turn of the loop, once its caller has recorded it.

    Not `create_task`, which under an eager task factory would run it at once.
    """
    loop = asyncio.get_running_loop()
    return asyncio.Task(work, loop=loop, name=f"kcache {name}", context=context)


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


class Signal:
    """A condition variable for one event loop: `notify` makes waiters look at their conditions."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, {}
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Wait for the condition, and return whether it came true in time."""
        if condition():
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                while not condition():
                    waiter = asyncio.get_running_loop().create_future()
                    self._waiters[waiter] = None
                    try:
                        await waiter
                    finally:
                        self._waiters.pop(waiter, None)
        return bool(condition())
