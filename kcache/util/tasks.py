"""Tools for asyncio tasks: starting, sharing, pacing, waiting for and ending them."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from kcache.errors import UsageError
from kcache.util import clock
from kcache.util.log import get_logger, is_guest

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


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel tasks and wait for their end. A handler may close its own informer or client."""
    others = {task for task in tasks if task is not None} - {asyncio.current_task()}
    while others := {task for task in others if not task.done()}:
        for task in others:
            task.cancel()
        # Cancelled again and again, since handlers are users' code and may swallow it once.
        await asyncio.wait(others, timeout=5)


async def wait(task: asyncio.Task[Any], timeout: float = math.inf) -> bool:
    """Whether the task ended in time. It carries on if the caller leaves first."""
    if not task.done():
        await asyncio.wait([task], timeout=None if math.isinf(timeout) else timeout)
    return task.done()


def time_limit(seconds: float | None) -> asyncio.Timeout:
    """`asyncio.timeout`, which also takes `math.inf`."""
    return asyncio.timeout(None if seconds == math.inf else seconds)


def expire(limit: asyncio.Timeout) -> None:
    """End another task's block now, as if its time had run out."""
    if not limit.expired():
        limit.reschedule(-math.inf)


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
            async with time_limit(timeout):
                while not condition():
                    waiter = asyncio.get_running_loop().create_future()
                    self._waiters[waiter] = None
                    try:
                        await waiter
                    finally:
                        self._waiters.pop(waiter, None)
        return bool(condition())


class Pacer:
    """Splits a long computation into slices, between which other tasks run."""

    # Several slices in a row still stay under the 50 ms that users start to notice.
    def __init__(self, seconds: float = 0.005) -> None:
        self._seconds = seconds
        self._until = clock.now() + seconds

    @property
    def due(self) -> bool:
        return clock.now() > self._until

    async def pause(self) -> None:
        await asyncio.sleep(0)
        self._until = clock.now() + self._seconds


class Tasks:
    """Owns the background tasks of one engine, on the event loop that it was made in.

    With `any_thread`, other threads may read the engine's listers, so `check_caller` passes them.
    """

    def __init__(self, *, any_thread: bool = False) -> None:
        try:
            self.loop = asyncio.get_running_loop()
        except RuntimeError:
            raise UsageError("a kcache.ApiClient must be created in a running event loop") from None
        self.closed = False
        self._any_thread = any_thread
        self._running: set[asyncio.Task[Any]] = set()
        # Tasks must not inherit the variables of whichever caller starts them, such as its user.
        self._context = contextvars.Context()
        self._context.run(is_guest.set, is_guest.get())

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Start a task. It first runs when the caller next waits."""
        try:
            self.check_usable()
        except UsageError:
            work.close()
            raise
        task = start(work, name, self._context.copy())
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run a function on the loop. A finalizer may call this, from any thread."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(callback)

    def check_usable(self) -> None:
        if self.closed:
            raise UsageError("this kcache.ApiClient is closed")
        self.check_caller()

    def check_caller(self) -> None:
        if self._any_thread:
            return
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

    async def close(self) -> None:
        self.closed = True
        await cancel(*self._running)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        # Reading the exception also stops asyncio from reporting one that nobody waited for.
        if not task.cancelled() and (error := task.exception()) is not None:
            _log.debug("task failed", task=task.get_name(), error=type(error).__name__)


class SingleFlight(Generic[T]):
    """The work that is under way, by key, so that callers who want the same can share one task."""

    def __init__(self, tasks: Tasks, name: str) -> None:
        self._tasks = tasks
        self._name = name
        self._flights: dict[Hashable, tuple[asyncio.Task[T], float]] = {}

    def running(self, key: Hashable, *, within: float = math.inf) -> asyncio.Task[T] | None:
        """The task of this key, if it has not ended and began within so many seconds."""
        task, began = self._flights.get(key, (None, 0.0))
        return None if task is None or task.done() or clock.now() - began > within else task

    def start(self, key: Hashable, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._tasks.spawn(work, self._name)
        flight = self._flights[key] = task, clock.now()
        task.add_done_callback(
            lambda _: self._flights.get(key) is flight and self._flights.pop(key)
        )
        return task
