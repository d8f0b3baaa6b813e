"""The handlers of blocking informers. Each set runs on a daemon thread of the program's."""

from __future__ import annotations

import asyncio
import atexit
import functools
import inspect
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from kcache.host.host import Host, blocking_queue
from kcache.util import clock

# A thread cannot be stopped inside a handler, so closing and the exit wait only this long for one.
_PATIENCE = 1.0

_running: set[threading.Thread] = set()
_stopped: set[threading.Thread] = set()
_exiting = threading.Event()


class HandlerThread:
    """Runs one subscription's handlers, one at a time, when the engine asks."""

    def __init__(self, name: str) -> None:
        self._host = Host.current()
        self._put, self._get = blocking_queue()
        self._thread = threading.Thread(target=self._work, name=f"kcache {name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wrap(self, handler: Any) -> Any:
        """An async handler for the engine. What is no function is left for it to refuse."""
        if inspect.iscoroutinefunction(handler):
            raise TypeError(
                "the handlers of a synchronous client must be plain functions, not async"
            )
        if not callable(handler):
            return handler

        async def call(*arguments: Any) -> None:
            done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._put((functools.partial(handler, *arguments), done))
            await done

        return call

    def stop(self) -> None:
        """End the thread once its handler has returned. The engine calls this."""
        _stopped.add(self._thread)
        self._put(None)

    def _work(self) -> None:
        while (job := self._next()) is not None:
            handler, done = job
            self._host.post(functools.partial(_settle, done, self._run(handler, done)))
        _stopped.discard(self._thread)

    def _next(self) -> Any:
        while True:
            try:
                # With a timeout, since gevent takes an endless wait for a deadlock.
                return self._get(timeout=3600)
            except queue.Empty:
                continue

    def _run(self, handler: Callable[[], object], done: asyncio.Future[None]) -> Exception | None:
        _running.add(self._thread)
        try:
            if not (_exiting.is_set() or done.cancelled()):
                handler()
        except Exception as error:
            return error
        finally:
            _running.discard(self._thread)
        return None


def join_stopped() -> None:
    """Wait for the threads whose subscriptions have ended."""
    left = clock.countdown(_PATIENCE)
    for thread in list(_stopped):
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(left())


def _settle(done: asyncio.Future[None], error: Exception | None) -> None:
    if done.done():
        return
    if error is None:
        done.set_result(None)
    else:
        # A future refuses to hold a StopIteration.
        done.set_exception(RuntimeError(repr(error)) if type(error) is StopIteration else error)


@atexit.register
def _let_handlers_finish() -> None:
    """Python ends daemon threads abruptly, which inside pydantic's native code aborts."""
    _exiting.set()
    deadline = clock.now() + _PATIENCE
    while any(thread.is_alive() for thread in list(_running)) and clock.now() < deadline:
        time.sleep(0.005)
