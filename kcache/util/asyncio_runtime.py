"""The runtime of asyncio programs: their own event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar, cast

from kcache.errors import UsageError
from kcache.util import tasks
from kcache.util.runtime import Runtime, Task

T = TypeVar("T")


class AsyncioRuntime(Runtime):
    """Runs everything on the event loop that created it, and refuses any other caller."""

    lock = contextlib.nullcontext()
    tasks_are_threads = False

    def __init__(self) -> None:
        super().__init__()
        try:
            self.loop = asyncio.get_running_loop()
        except RuntimeError:
            raise UsageError("a kcache.ApiClient must be created in a running event loop") from None

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        return cast("asyncio.Task[T]", super().spawn(work, name))

    def signal(self) -> tasks.Signal:
        return tasks.Signal()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def timeout(self, seconds: float | None) -> _Timeout:
        return _Timeout(None if seconds == math.inf else seconds)

    def call_unlocked(
        self, function: Callable[[], T], interrupt: Callable[[], object] | None = None
    ) -> T:
        return function()

    async def run_blocking(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    def current_task(self) -> Task[Any] | None:
        return asyncio.current_task()

    async def cancel(self, *running: Task[Any] | None) -> None:
        await tasks.cancel(*cast("tuple[asyncio.Task[Any] | None, ...]", running))

    def call_soon(self, callback: Callable[[], object]) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(callback)

    def check_caller(self) -> None:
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

    def _start(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        # A fresh context, or the task would inherit its first caller's `kcache.live()`.
        return tasks.start(work, name, contextvars.Context())


class _Timeout:
    """`asyncio.timeout`, which another task can also end early."""

    def __init__(self, seconds: float | None) -> None:
        self._timeout = asyncio.timeout(seconds)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self._timeout.__aexit__(*exception)

    def expire(self) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(-math.inf)

    def expired(self) -> bool:
        return self._timeout.expired()
