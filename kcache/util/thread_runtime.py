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
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context, ContextVar
from typing import Any, Generic, Self, TypeVar, cast

from kcache.errors import UsageError
from kcache.util import clock
from kcache.util.runtime import Cancelled, Runtime, Task

T = TypeVar("T")

# A thread cannot be stopped inside a connect or a user's handler, so closing waits only this long.
_CANCEL_PATIENCE = 1.0
# Locks are not fair: without a real pause, the thread that yields would take the lock back.
_SHORTEST_SLEEP = 0.00002
_POLLS, _SECONDS_BETWEEN_POLLS = 10, 0.002


class _Caller:
    """One coroutine that a thread is running, and what may interrupt its waits."""

    __slots__ = ("cancel_requested", "interrupt", "task", "timeouts")

    def __init__(self, task: Task[Any] | None = None) -> None:
        self.task = task
        self.cancel_requested = False
        self.timeouts: list[_Timeout] = []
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


# A context variable and not a thread-local, so that each greenlet has its own under gevent.
_caller: ContextVar[_Caller] = ContextVar("kcache.caller")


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
        if self.abandoned:
            work.close()
            raise UsageError("this was opened before a fork, and only the parent can go on with it")
        self._await_lock()
        # On Python 3.14, Ctrl-C can come between a `with` taking its lock and guarding it. One call
        # into C takes the lock and notes that it has, so nothing can come between those two.
        taken: list[bool] = []
        try:
            taken.extend(map(self._lock.acquire, (True,)))
            # A handler that closes its own informer is still that task, and must not wait for it.
            return _drive(work, _Caller(self.current_task()))
        finally:
            if taken:
                self._lock.release()

    def time_left(self) -> float:
        """Until the running coroutine's nearest timeout. Sockets must be given this themselves."""
        return _caller.get().time_left()

    def abandon(self) -> None:
        """In a forked child: stop the tasks that survive there as greenlets, touching no socket."""
        self.closed = self._inherited = True
        for task in self._tasks:
            cast("_Thread[Any]", task).abandon()

    def signal(self) -> _Signal:
        return _Signal(self._lock)

    async def sleep(self, seconds: float) -> None:
        if seconds > _SHORTEST_SLEEP:
            await self.signal().until(bool, seconds)
        else:
            with self.blocking():
                time.sleep(_SHORTEST_SLEEP)  # noqa: ASYNC251 (this thread has no event loop)

    def timeout(self, seconds: float | None) -> _Timeout:
        return _Timeout(math.inf if seconds is None else clock.now() + seconds)

    @contextlib.contextmanager
    def blocking(self, interrupt: Callable[[], object] | None = None) -> Iterator[None]:
        caller = _caller.get()
        caller.raise_if_interrupted()
        caller.interrupt = interrupt
        # As `threading.Condition` does, to release a lock that may be held several times over.
        lock: Any = self._lock
        held = lock._release_save()
        try:
            yield
        except Exception:
            caller.raise_if_interrupted()  # The error is only how the interruption showed.
            raise
        finally:
            lock._acquire_restore(held)
            caller.interrupt = None

    def current_task(self) -> Task[Any] | None:
        caller = _caller.get(None)
        return None if caller is None else caller.task

    async def cancel(self, *tasks: Task[Any] | None) -> None:
        others = [task for task in tasks if task is not None and task is not self.current_task()]
        for task in others:
            task.cancel()
        deadline = clock.now() + _CANCEL_PATIENCE
        for task in others:
            if await self.wait(task, deadline - clock.now()):
                with self.blocking():
                    cast("_Thread[Any]", task).join(_CANCEL_PATIENCE)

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

    def _start(self, work: Coroutine[Any, Any, T], name: str) -> _Thread[T]:
        return _Thread(work, name, self._lock)


def _drive(work: Coroutine[Any, Any, T], caller: _Caller) -> T:
    token = _caller.set(caller)
    try:
        work.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    finally:
        _caller.reset(token)
    work.close()
    raise RuntimeError("a coroutine of a synchronous client awaited something of asyncio's")


class _Signal:
    """A condition variable whose waits heed cancellation and timeouts."""

    def __init__(self, lock: threading.RLock) -> None:
        self._changed = threading.Condition(lock)

    def notify(self) -> None:
        self._changed.notify_all()

    async def until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        caller, deadline = _caller.get(), clock.now() + timeout
        while not condition():
            caller.raise_if_interrupted()
            if (left := deadline - clock.now()) <= 0:
                return False
            caller.interrupt = self.notify
            try:
                self._changed.wait(min(left, caller.time_left(), threading.TIMEOUT_MAX))
            finally:
                caller.interrupt = None
            if caller.cancel_requested:
                caller.raise_if_interrupted()
        return True


class _Timeout:
    """Like `asyncio.timeout`, it cancels the wait, so no `except Exception` inside can hide it."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.fired = False
        self._caller = _caller.get()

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


class _Thread(Generic[T]):
    """A background task. Its methods are those of `asyncio.Task`, called with the lock held."""

    def __init__(self, work: Coroutine[Any, Any, T], name: str, lock: threading.RLock) -> None:
        self._caller = _Caller(self)
        self._cancelling = 0
        self._done = False
        self._result: T
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Any], object]] = []
        self._thread = threading.Thread(
            target=Context().run, args=(self._run, work, lock), name=f"kcache {name}", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError:
            work.close()
            raise

    def cancel(self) -> None:
        if not self._done:
            self.abandon()
            self._caller.wake()

    def abandon(self) -> None:
        self._cancelling += 1
        self._caller.cancel_requested = True

    def cancelling(self) -> int:
        return self._cancelling

    def cancelled(self) -> bool:
        return isinstance(self._error, Cancelled)

    def done(self) -> bool:
        return self._done

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._result

    def exception(self) -> BaseException | None:
        return self._error

    def get_name(self) -> str:
        return self._thread.name

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        if self._done:
            callback(self)
        else:
            self._callbacks.append(callback)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self, work: Coroutine[Any, Any, T], lock: threading.RLock) -> None:
        with lock:
            try:
                self._caller.raise_if_interrupted()
                self._result = _drive(work, self._caller)
            except BaseException as error:
                work.close()
                self._error = error
            self._done = True
            callbacks, self._callbacks = self._callbacks, []
            for callback in callbacks:
                callback(self)
        # Under gevent it can outlive a fork. `threading` has then forgotten it, and would print a
        # KeyError if it ended.
        if self.cancelling() and self._thread not in threading.enumerate():
            threading.Event().wait()
