"""Lets engines run as guests on an event loop whose program does not know of them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kcache.util.asyncio_runtime import AsyncioRuntime

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, None]]


class GuestRuntime(AsyncioRuntime):
    """Keeps its tasks out of `asyncio.all_tasks()`.

    Programs wait for all tasks before they exit, or cancel them all and carry on. The first would
    hang on a watch, and the second would leave a cache with nothing to keep it up to date.
    """

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        task = super().spawn(work, name)
        asyncio._unregister_task(task)  # Documented, under "Extending asyncio".
        return task


def before_close(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    """Call back when a loop has stopped for good but can still run. asyncio has no hook for it."""
    close = loop.close

    def close_after_callback() -> None:
        try:
            if not loop.is_running():
                callback()
        finally:
            close()

    loop.close = close_after_callback  # type: ignore[method-assign]


def run_on(loop: asyncio.AbstractEventLoop, work: Work) -> None:
    """Run to the end: at once on a stopped loop, and before its close on a running one.

    Any thread may call this.
    """
    if not loop.is_running():
        _run_now(loop, work)
        return
    # Whichever comes first starts it: the loop's next turn, or its close.
    task = functools.cache(lambda: GuestRuntime().spawn(work(), "close the engines"))

    async def finish() -> None:
        await asyncio.wait([task()])

    before_close(loop, lambda: _run_now(loop, finish))
    loop.call_soon_threadsafe(task)


def _run_now(loop: asyncio.AbstractEventLoop, work: Work) -> None:
    if not loop.is_closed():
        # It is refused while this thread runs another loop. No failure may reach the program.
        with contextlib.closing(work()) as coroutine, contextlib.suppress(Exception):
            loop.run_until_complete(coroutine)
