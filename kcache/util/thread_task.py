"""A background task of a synchronous program."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Generic, TypeVar

from kcache.util.runtime import Cancelled
from kcache.util.thread_waits import Caller, drive

T = TypeVar("T")


class ThreadTask(Generic[T]):
    """A daemon thread. Its methods are those of `asyncio.Task`, called with the lock held."""

    def __init__(self, work: Coroutine[Any, Any, T], name: str, lock: threading.RLock) -> None:
        self._caller = Caller(self)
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
        except BaseException:
            self.abandon()  # After Ctrl-C the thread may start all the same, with no owner.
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
                self._result = drive(work, self._caller)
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
