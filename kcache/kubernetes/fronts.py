"""Blocking calls for coroutines, which run on the host's loop beside the client's engine."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import signal
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import kcache
from kcache.clients.kubernetes import ApiClient
from kcache.controller.stopping import stop
from kcache.controller.threads import StoppedError, cancellation
from kcache.host.host import Host, HostUnavailableError
from kcache.kubernetes.view import view_of
from kcache.util.checks import check_function
from kcache.util.tasks import start

P = ParamSpec("P")
T = TypeVar("T")


class Call(Generic[T]):
    """A coroutine for which a thread waits. It has that thread's context, and so its Lease."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._host = Host.current()
        self._context = contextvars.copy_context()
        self._task: asyncio.Task[T] | None = None

    def cancel(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._host.post(lambda: self._started().cancel())

    def result(self) -> T:
        """Raises StoppedError if it is cancelled."""
        return _outcome(self._wait())

    def result_unless_cancelled(self) -> T | None:
        """Raises StoppedError only if it is the calling thread that has been cancelled."""
        task, outer = self._wait(), cancellation.get()
        return None if task.cancelled() and not (outer and outer.happened) else _outcome(task)

    def _wait(self) -> asyncio.Task[T]:
        with contextlib.ExitStack() as stack:
            if (outer := cancellation.get()) is not None:
                outer.callbacks.add(self.cancel)
                stack.callback(outer.callbacks.discard, self.cancel)
                if outer.happened:
                    self.cancel()
            try:
                self._host.run(lambda _: asyncio.wait([self._started()]), patient=True)
            except HostUnavailableError:
                raise
            except BaseException:
                # Ctrl-C cancels the work, which may have a Lease to give up before it ends.
                self._host.run(lambda _: stop(self._started()), patient=True)
                raise
        assert self._task is not None
        return self._task

    def _started(self) -> asyncio.Task[T]:
        async def work() -> T:
            return await self._work()

        if self._task is None:
            self._task = start(work(), "blocking call", self._context)
            self._host.retain(self._task)
            self._task.add_done_callback(self._host.release)
        return self._task


def _outcome(task: asyncio.Task[T]) -> T:
    if task.cancelled():
        raise StoppedError("this call has been cancelled")
    return task.result()


class Front:
    """Stands for an object that lives on the host's loop."""

    _inner: Any


def function_for(
    function: Callable[Concatenate[kcache.ApiClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[ApiClient, P], T]:
    """The blocking form of a helper whose first argument is the client."""

    @functools.wraps(function)
    def front(api: ApiClient, /, *arguments: P.args, **options: P.kwargs) -> T:
        view = view_of(api)
        return Call(lambda: function(view, *arguments, **options)).result()

    return front


def method_for(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Front, P], T]:
    """The blocking form of an async method."""

    @functools.wraps(method)
    def front(self: Front, /, *arguments: P.args, **options: P.kwargs) -> T:
        return Call(lambda: method(self._inner, *arguments, **options)).result()

    return front


def plain_method_for(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Front, P], T]:
    """The form, for any thread, of a method that must run on the loop."""

    @functools.wraps(method)
    def front(self: Front, /, *arguments: P.args, **options: P.kwargs) -> T:
        return Host.current().call(lambda: method(self._inner, *arguments, **options))

    return front


def for_a_thread(name: str, function: Callable[P, T]) -> Callable[P, T]:
    """A function of the program's, ready to run in a thread that the host starts."""
    check_function(name, function)
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"with a synchronous client, {name} must be a plain function, not async")
    if not hasattr(signal, "pthread_sigmask"):
        return function
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())

    def unmasked(*arguments: P.args, **options: P.kwargs) -> T:
        # The host blocks all signals. A subprocess would inherit that, and outlive a SIGTERM.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return function(*arguments, **options)

    return unmasked
