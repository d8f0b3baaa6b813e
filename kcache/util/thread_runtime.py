"""The runtime of synchronous programs: plain threads that take turns under one lock.

There is no event loop. A wait blocks its thread and never suspends the coroutine, so `run` can
drive a coroutine to its end on the caller's own thread. The lock is released only while a thread
waits or does I/O, which gives coroutines the atomicity that they have on an event loop.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar, cast

from kcache.errors import UsageError
from kcache.util import clock
from kcache.util.runtime import Runtime, Task
from kcache.util.thread_task import ThreadTask
from kcache.util.thread_waits import Caller, ThreadSignal, ThreadTimeout, current_caller, drive

T = TypeVar("T")

# A thread cannot be stopped inside a connect or a user's handler, so closing waits only this long.
_CANCEL_PATIENCE = 1.0
# Locks are not fair: without a real pause, the thread that yields would take the lock back.
_SHORTEST_SLEEP = 0.00002
_POLLS, _SECONDS_BETWEEN_POLLS = 10, 0.002


class ThreadRuntime(Runtime):
    """Serves any thread. Each background task is a daemon thread, so none delays the exit."""

    def __init__(self, lock: Any = None) -> None:
        """Runtimes that are given the same `lock` can run each other's coroutines."""
        super().__init__()
        self._lock: threading.RLock = lock or threading.RLock()
        self.lock = self._lock
        self._inherited = False

    @property
    def preempts(self) -> bool:
        return inspect.isbuiltin(time.sleep)  # Until gevent makes greenlets of threads.

    @property
    def abandoned(self) -> bool:
        """Whether a fork or the exit has ended its threads, perhaps while one held the lock."""
        return self._inherited or sys.is_finalizing()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine of this runtime on the calling thread. Ctrl-C interrupts its waits."""
        taken: list[bool] = []
        try:
            if self.abandoned:
                raise UsageError(
                    "this was opened before a fork, and only the parent can go on with it"
                )
            self._await_lock()
            # On Python 3.14, Ctrl-C can come between a `with` taking its lock and guarding it. One
            # call into C takes the lock and notes that it has, so nothing can come between those.
            taken.extend(map(self._lock.acquire, (True,)))
            # A handler that closes its own informer is still that task, and must not wait for it.
            return drive(work, Caller(self.current_task()))
        except BaseException:
            work.close()  # If it has not begun, Python would warn that it was never awaited.
            raise
        finally:
            if taken:
                self._lock.release()

    def time_left(self) -> float:
        """Until the running coroutine's nearest timeout. Sockets must be given this themselves."""
        return current_caller.get().time_left()

    def abandon(self) -> None:
        """In a forked child: stop the tasks that survive there as greenlets, touching no socket."""
        self.closed = self._inherited = True
        for task in self._tasks:
            cast("ThreadTask[Any]", task).abandon()

    def signal(self) -> ThreadSignal:
        return ThreadSignal(self._lock)

    async def sleep(self, seconds: float) -> None:
        if seconds > _SHORTEST_SLEEP:
            await self.signal().until(bool, seconds)
        else:
            self.call_unlocked(partial(time.sleep, _SHORTEST_SLEEP))

    def timeout(self, seconds: float | None) -> ThreadTimeout:
        return ThreadTimeout(math.inf if seconds is None else clock.now() + seconds)

    def call_unlocked(
        self, function: Callable[[], T], interrupt: Callable[[], object] | None = None
    ) -> T:
        caller = current_caller.get()
        caller.raise_if_interrupted()
        try:
            return caller.call_unlocked(self._lock, function, interrupt)
        except Exception:
            caller.raise_if_interrupted()  # The error is only how the interruption showed.
            raise

    def current_task(self) -> Task[Any] | None:
        caller = current_caller.get(None)
        return None if caller is None else caller.task

    async def cancel(self, *tasks: Task[Any] | None) -> None:
        others = [task for task in tasks if task is not None and task is not self.current_task()]
        for task in others:
            task.cancel()
        deadline = clock.now() + _CANCEL_PATIENCE
        for task in others:
            if await self.wait(task, deadline - clock.now()):
                self.call_unlocked(partial(cast("ThreadTask[Any]", task).join, _CANCEL_PATIENCE))

    def call_soon(self, callback: Callable[[], object]) -> None:
        def call() -> None:
            with self._lock:
                callback()

        # On a thread of its own: a finalizer may have interrupted code that holds the lock.
        with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter exits.
            if not (self.closed or self.abandoned):
                threading.Thread(target=call, name="kcache clean up", daemon=True).start()

    def check_caller(self) -> None:
        pass

    def _await_lock(self) -> None:
        """Poll for a while, where blocking would start a lock convoy.

        A blocked thread is given the lock before it has the GIL, so the next caller blocks too, and
        so on. With 16 busy threads, that costs each cached read a context switch.
        """
        for _ in range(_POLLS):
            try:
                self._lock.acquire(blocking=False)
            finally:  # With no step in between, at which Ctrl-C could leave it held.
                try:
                    self._lock.release()
                    was_free = True
                except RuntimeError:
                    was_free = False
            if was_free:
                return
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _start(self, work: Coroutine[Any, Any, T], name: str) -> ThreadTask[T]:
        return ThreadTask(work, name, self._lock)
