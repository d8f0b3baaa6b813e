"""Runs plain functions in threads, so that they cannot block the loop that renews a Lease.

A thread cannot be cancelled. When its caller is, the thread is told, kcache sends no more of its
writes, and whoever must not overlap with it waits for its end.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kcache import Error
from kcache.controller.stopping import Term, current_term
from kcache.transport.messages import write_guard
from kcache.util.log import get_logger

Threads = set[asyncio.Future[Any]]
"""The ends of the threads that are running for some piece of work."""


class Cancellation:
    """Tells a worker thread that its caller has been cancelled."""

    def __init__(self) -> None:
        self.happened = False
        self.callbacks: set[Callable[[], object]] = set()
        """They end the blocking calls in which the thread waits."""

    def set(self) -> None:
        self.happened = True
        for callback in self.callbacks.copy():
            callback()


cancellation = contextvars.ContextVar[Cancellation | None]("kcache.cancellation", default=None)
_collectors = contextvars.ContextVar[tuple[Threads, ...]]("kcache.threads", default=())

_log = get_logger(__name__)


class StoppedError(Error):
    """Work that has been cancelled, or has lost its Lease, tried to go on."""


def is_stopped() -> bool:
    """For plain functions: whether this one has timed out, been cancelled, or lost its Lease."""
    return _why_stopped(current_term.get(), cancellation.get()) is not None


def guard_writes(cancelled: Cancellation | None) -> None:
    """Have this context's writes refused after that cancellation, or once it no longer leads."""
    term = current_term.get()

    def check() -> None:
        if why := _why_stopped(term, cancelled):
            raise StoppedError(f"this work may not write: {why}")

    cancellation.set(cancelled)
    write_guard.set(check)


def _why_stopped(term: Term | None, cancelled: Cancellation | None) -> str | None:
    if term is not None and not term.is_leading():
        return "this replica no longer leads"
    if cancelled is not None and cancelled.happened:
        return "it has been cancelled, or has timed out"
    return None


@contextlib.contextmanager
def collecting(threads: Threads) -> Iterator[None]:
    """Keep in `threads` those that this block starts, or that the tasks which it starts do."""
    token = _collectors.set((*_collectors.get(), threads))
    try:
        yield
    finally:
        _collectors.reset(token)


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Await an async function, or run a plain one in a thread and await what it may return."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    ):
        return await function(*arguments)
    result = await _in_thread(functools.partial(function, *arguments))
    return await result if inspect.isawaitable(result) else result


async def _in_thread(function: Callable[[], Any]) -> Any:
    loop, cancelled = asyncio.get_running_loop(), Cancellation()
    ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def run() -> None:
        guard_writes(cancelled)
        result = error = None
        try:
            result = function()
        except BaseException as caught:
            error = caught
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(finish, result, error)

    def finish(result: Any, error: BaseException | None) -> None:
        thread.join()  # It has nothing left to do, and a test may look for leaked threads.
        ended.set_result((result, error))

    # A daemon of its own: a pool would run out of threads that hang, and keep the process alive.
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[run], name="kcache worker", daemon=True)
    thread.start()
    for threads in _collectors.get():
        threads.add(ended)
        ended.add_done_callback(threads.discard)
    try:
        result, error = await asyncio.shield(ended)
    except asyncio.CancelledError:
        cancelled.set()
        ended.add_done_callback(lambda _: _discard(*ended.result()))
        raise
    if error is not None:
        raise error
    return result


def _discard(result: Any, error: BaseException | None) -> None:
    if inspect.iscoroutine(result):
        result.close()
    if error is not None and not isinstance(error, StoppedError):
        _log.error("a cancelled function failed as it stopped", exc_info=error)
