"""How a coroutine runs on a plain thread, and how its waits are cancelled or timed out."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, TypeVar, cast

from kcache.util import clock
from kcache.util.runtime import Cancelled, Task

T = TypeVar("T")


class Caller:
    """One coroutine that a thread is running, and what may interrupt its waits."""

    __slots__ = ("cancel_requested", "interrupt", "task", "timeouts")

    def __init__(self, task: Task[Any] | None = None) -> None:
        self.task = task
        self.cancel_requested = False
        self.timeouts: list[ThreadTimeout] = []
        self.interrupt: Callable[[], object] | None = None
        """Ends the wait or the I/O that the thread is in now."""

    def time_left(self) -> float:
        return min((each.deadline for each in self.timeouts), default=math.inf) - clock.now()

    def wake(self) -> None:
        if self.interrupt is not None:
            self.interrupt()

    def raise_if_interrupted(self) -> None:
        if self.cancel_requested:
            self.cancel_requested = False  # Raised once, so that clean-up code can still wait.
            raise Cancelled
        for timeout in self.timeouts:
            if timeout.deadline <= clock.now():
                timeout.deadline, timeout.fired = math.inf, True
                raise Cancelled

    def call_unlocked(
        self, lock: Any, function: Callable[[], T], interrupt: Callable[[], object] | None
    ) -> T:
        """Release a lock, however often this thread holds it, for the length of a call.

        Ctrl-C can come after any call and at the start of any Python function. So one call into C
        releases the lock and notes that it has, and this is no context manager.
        """
        held: list[object] = []
        try:
            self.interrupt = interrupt
            held.extend(map(operator.call, [lock._release_save]))
            return function()
        finally:
            if held:
                lock._acquire_restore(held[0])
            self.interrupt = None


# A context variable and not a thread-local, so that each greenlet has its own under gevent.
current_caller: ContextVar[Caller] = ContextVar("kcache.caller")


def drive(work: Coroutine[Any, Any, T], caller: Caller) -> T:
    token = current_caller.set(caller)
    try:
        work.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    finally:
        current_caller.reset(token)
    raise RuntimeError("a coroutine of a synchronous client awaited something of asyncio's")


class ThreadSignal:
    """A condition variable whose waits heed cancellation and timeouts.

    `threading.Condition` would not do: Ctrl-C can end its wait with the lock released.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._waiters: set[threading.Lock] = set()
        """Each thread that waits is blocked on one of these."""

    def notify(self) -> None:
        for waiter in self._waiters:
            if waiter.locked():
                waiter.release()

    async def until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        caller, deadline = current_caller.get(), clock.now() + timeout
        while not condition():
            caller.raise_if_interrupted()
            if (left := deadline - clock.now()) <= 0:
                return False
            self._wait(caller, max(0, min(left, caller.time_left(), threading.TIMEOUT_MAX)))
            if caller.cancel_requested:
                caller.raise_if_interrupted()
        return True

    def _wait(self, caller: Caller, seconds: float) -> None:
        waiter = threading.Lock()
        waiter.acquire()
        try:
            self._waiters.add(waiter)
            caller.call_unlocked(self._lock, partial(waiter.acquire, timeout=seconds), self.notify)
        finally:
            self._waiters.discard(waiter)


class ThreadTimeout:
    """Like `asyncio.timeout`, it cancels the wait, so no `except Exception` inside can hide it."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.fired = False
        self._caller = current_caller.get()

    async def __aenter__(self) -> Self:
        self._caller.timeouts.append(self)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._caller.timeouts.remove(self)
        if self.fired and isinstance(error, Cancelled):
            raise TimeoutError from error

    def expire(self) -> None:
        if not self.fired:
            self.deadline = -math.inf
            self._caller.wake()

    def expired(self) -> bool:
        return self.fired
