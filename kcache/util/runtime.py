"""How kcache's coroutines wait and run in the background, whatever the program is built on.

Every algorithm is written once, as a coroutine that waits only through a `Runtime`. An asyncio
program runs it on its own loop (`AsyncioRuntime`), and a synchronous one on plain threads
(`ThreadRuntime`). Both promise the same thing: between two waits, no other code of that runtime
runs. So the code above needs no locks of its own.
"""

from __future__ import annotations

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, TypeVar

from kcache.errors import UsageError
from kcache.util import clock
from kcache.util.log import get_logger

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Cancelled = asyncio.CancelledError
"""What a wait raises in a task that was cancelled, under either runtime."""

_log = get_logger(__name__)


class Signal(Protocol):
    """A condition variable: `notify` makes every waiter look at its condition again."""

    def notify(self) -> None: ...

    async def until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """Wait for the condition, and return whether it came true in time."""


class Task(Protocol[T_co]):
    """The part of `asyncio.Task` that both runtimes offer."""

    def cancel(self) -> object: ...
    def cancelling(self) -> int: ...
    def cancelled(self) -> bool: ...
    def done(self) -> bool: ...
    def result(self) -> T_co: ...
    def exception(self) -> BaseException | None: ...
    def get_name(self) -> str: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


class Timeout(Protocol):
    """A running time limit, from `Runtime.timeout`."""

    def expire(self) -> None:
        """End the block now, as if its time had run out. For other tasks to call."""

    def expired(self) -> bool: ...


class Runtime(ABC):
    """Owns the background tasks of one engine, and ends them when it closes."""

    lock: AbstractContextManager[object]
    """Held by a plain function that the program calls, while it touches the engine's state."""
    tasks_are_threads = True
    """If so, work that a caller can do itself is not worth a task."""

    def __init__(self) -> None:
        self.closed = False
        self._tasks: set[Task[Any]] = set()

    @property
    def preempts(self) -> bool:
        """Whether tasks get their turns even while the program never waits."""
        return False

    @abstractmethod
    def signal(self) -> Signal: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None:
        """With 0, only lets the others run."""

    @abstractmethod
    def timeout(self, seconds: float | None) -> AbstractAsyncContextManager[Timeout]:
        """As `asyncio.timeout`: interrupts the block's waits, and then raises TimeoutError."""

    @abstractmethod
    def call_unlocked(
        self, function: Callable[[], T], interrupt: Callable[[], object] | None = None
    ) -> T:
        """On this thread, call a function that may block, such as a handler or a socket's read.

        Others run meanwhile if they have threads of their own, so it must not touch the engine's
        state. `interrupt` makes it return early when the task is cancelled.
        """

    @abstractmethod
    def current_task(self) -> Task[Any] | None: ...

    @abstractmethod
    async def cancel(self, *tasks: Task[Any] | None) -> None:
        """Cancel tasks and wait for their end. The caller's own task is left running."""

    @abstractmethod
    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run a function at a safe moment. A finalizer may call this, from any thread."""

    @abstractmethod
    def check_caller(self) -> None:
        """Raise UsageError if the engine cannot be used from where this is called."""

    @abstractmethod
    def _start(self, work: Coroutine[Any, Any, T], name: str) -> Task[T]: ...

    def check_usable(self) -> None:
        if self.closed:
            raise UsageError("this kcache.ApiClient is closed")
        self.check_caller()

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> Task[T]:
        """Start a task. It first runs when the caller next waits, and inherits no context."""
        try:
            self.check_usable()
        except UsageError:
            work.close()
            raise
        task = self._start(work, name)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def run_blocking(self, function: Callable[[], T]) -> T:
        """Call a function that may block for long, such as one that reads a file."""
        return self.call_unlocked(function)

    async def wait(self, task: Task[Any], timeout: float = math.inf) -> bool:
        """Whether the task ended in time. It carries on if the caller leaves first."""
        ended = self.signal()
        task.add_done_callback(lambda _: ended.notify())
        return await ended.until(task.done, timeout)

    async def close(self) -> None:
        self.closed = True
        await self.cancel(*self._tasks)

    def _forget(self, task: Task[Any]) -> None:
        self._tasks.discard(task)
        # Reading the exception also stops asyncio from reporting one that nobody waited for.
        if not task.cancelled() and (error := task.exception()) is not None:
            _log.debug("task failed", task=task.get_name(), error=type(error).__name__)


class Pacer:
    """Splits a long computation into slices, between which other tasks run."""

    # Several slices in a row still stay under the 50 ms that users start to notice.
    def __init__(self, runtime: Runtime, seconds: float = 0.005) -> None:
        self._runtime = runtime
        self._seconds = seconds
        self._until = clock.now() + seconds

    @property
    def due(self) -> bool:
        return clock.now() > self._until

    async def pause(self) -> None:
        await self._runtime.sleep(0)
        self._until = clock.now() + self._seconds
