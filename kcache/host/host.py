"""The one background thread of a process, and how a call on another thread uses it.

A caller posts its work, and waits. The work runs as a task on the host's loop, and may in turn
have the caller run a function, such as the one that sends a request. A caller holds no lock
meanwhile, and runs no asyncio code of the host's, so a signal handler can interrupt it anywhere,
raise anything, or make a call of its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar, cast

from kcache.errors import UsageError
from kcache.host.thread import Loop, gevent_if_patched, start_thread
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import start

T = TypeVar("T")

# A caller that has waited this long asks whether the loop still turns.
_SECONDS_BETWEEN_CHECKS = 1.0
# The loop may be blocked on a lock that the caller holds, such as that of a logging handler.
UNRESPONSIVE_AFTER = 2.0

_log = get_logger("kcache.host")


class HostUnavailableError(UsageError):
    """The host cannot do the work, so the caller must do without."""


class _Message(NamedTuple):
    """To a caller: a function to run, or else the outcome of its work."""

    function: Callable[[], Any] | None = None
    result: Any = None
    error: BaseException | None = None


class Caller:
    """The host's side of one call. Only the host's thread uses its methods."""

    def __init__(self, deliver: Callable[[_Message], object]) -> None:
        self._deliver = deliver
        self._task: asyncio.Task[Any] | None = None
        self._answer: asyncio.Future[Any] | None = None

    async def run(self, function: Callable[[], Any]) -> Any:
        """Have the caller run a function, or await it. If it raises, this task is cancelled."""
        self._answer = asyncio.get_running_loop().create_future()
        self._tell(_Message(function))
        return await self._answer

    def begin(self, host: Host, work: Callable[[Caller], Awaitable[object]]) -> None:
        async def perform() -> object:
            return await work(self)

        def end(task: asyncio.Task[Any]) -> None:
            host.release(self)
            error = UsageError("kcache has closed") if task.cancelled() else task.exception()
            self._task = None
            self._tell(_Message(error=error) if error else _Message(result=task.result()))

        host.retain(self)
        self._task = start(perform(), "call", contextvars.Context())
        self._task.add_done_callback(end)

    def resume(self, result: object) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(result)
        self._answer = None

    def leave(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _tell(self, message: _Message) -> None:
        try:
            self._deliver(message)
        except RuntimeError:  # The caller's event loop has closed.
            self.leave()


class Host:
    """An event loop on a hidden thread, which runs for as long as something retains it."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._mailbox: deque[Callable[[], object]] = deque()
        self._wake_reader, self._wake_writer = os.pipe()
        self._thread: dict[str, int] = {}
        """Holds the running thread's id. `setdefault` elects one of several without a lock."""
        self._loop: Loop | None = None
        self._retained: set[object] = set()
        self._pinged_at: float | None = None
        if os.name == "posix":
            os.set_blocking(self._wake_writer, False)

    @staticmethod
    def current() -> Host:
        """That of this process. A forked child gets its own, and never closes its parent's."""
        return _hosts.get(os.getpid()) or _hosts.setdefault(os.getpid(), Host())

    @property
    def is_abandoned(self) -> bool:
        """Whether a fork or the exit has taken its thread away."""
        return self._process != os.getpid() or sys.is_finalizing()

    @property
    def is_here(self) -> bool:
        """Whether this is the host's thread, where the collector may run a program's `__del__`."""
        return self._thread.get("id") == threading.get_ident()

    def post(self, callback: Callable[[], object]) -> None:
        """Have the loop call a function, after all that was posted before. Safe from anywhere."""
        if self.is_abandoned:
            return
        self._mailbox.append(callback)
        if not self._thread:
            start_thread(self._main)
        elif os.name == "posix":
            # Not `call_soon_threadsafe`, which swallows any OSError that a signal handler raises.
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"\0")
        elif (loop := self._loop) is not None:  # On Windows, a loop cannot wait for a pipe.
            loop.call_soon_threadsafe(self._read_mailbox)

    def run(self, work: Callable[[Caller], Awaitable[T]], *, patient: bool = False) -> T:
        """Do work on the loop, and block until it ends.

        Raises HostUnavailableError if the loop is out of reach or, unless `patient`, is stuck.
        """
        self._check(patient=patient, has_waited=False)
        deliver, receive = blocking_queue()
        caller, message = Caller(deliver), None
        try:
            self.post(functools.partial(caller.begin, self, work))
            while True:
                try:
                    message = receive(timeout=_SECONDS_BETWEEN_CHECKS)
                except queue.Empty:
                    self._check(patient=patient, has_waited=True)
                    continue
                if message.function is None:
                    return cast(T, _outcome(message))
                self.post(functools.partial(caller.resume, message.function()))
        finally:
            if message is None or message.function is not None:
                self.post(caller.leave)

    def start(self, work: Callable[[], Awaitable[object]]) -> None:
        """Have the loop do work that nobody waits for."""
        self.post(functools.partial(Caller(lambda _: None).begin, self, lambda _: work()))

    def call(self, function: Callable[[], T]) -> T:
        """As a patient `run`, for a plain function. The loop's own thread just calls it."""

        async def work(_: Caller) -> T:
            return function()

        return function() if self.is_here else self.run(work, patient=True)

    async def run_async(self, work: Callable[[Caller], Awaitable[T]]) -> T:
        """As `run`, for a caller on an event loop of the program's."""
        self._check(patient=False, has_waited=False)
        inbox, loop = asyncio.Queue[_Message](), asyncio.get_running_loop()
        caller = Caller(lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message))
        message = None
        try:
            self.post(functools.partial(caller.begin, self, work))
            while True:
                try:
                    async with asyncio.timeout(_SECONDS_BETWEEN_CHECKS) as limit:
                        message = await inbox.get()
                except TimeoutError:
                    if not limit.expired():
                        raise
                    self._check(patient=False, has_waited=True)
                    continue
                if message.function is None:
                    return cast(T, _outcome(message))
                self.post(functools.partial(caller.resume, await message.function()))
        finally:
            if message is None or message.function is not None:
                self.post(caller.leave)

    def retain(self, holder: object) -> None:
        """Keep the loop running until `release`. Call both on the loop."""
        self._retained.add(holder)

    def release(self, holder: object) -> None:
        self._retained.discard(holder)
        self._stop_if_unused()

    def _check(self, *, patient: bool, has_waited: bool) -> None:
        if self.is_abandoned:
            raise HostUnavailableError("this was opened before a fork, and stays with the parent")
        if self.is_here:
            raise HostUnavailableError("kcache's own thread cannot wait for kcache")
        if patient:
            return
        if self._pinged_at is None and has_waited:
            self._pinged_at = clock.now()
            self.post(functools.partial(setattr, self, "_pinged_at", None))
        elif clock.now() > (self._pinged_at or clock.now()) + UNRESPONSIVE_AFTER:
            raise HostUnavailableError("kcache's thread does not answer")

    def _main(self) -> None:
        me = threading.get_ident()
        # A poster that saw this thread running has started no other, so look again after each end.
        while self._mailbox and self._thread.setdefault("id", me) == me:
            try:
                with contextlib.closing(Loop()) as self._loop:
                    if os.name == "posix":
                        self._loop.add_reader(self._wake_reader, self._wake)
                    self._loop.call_soon(self._read_mailbox)
                    self._loop.run_forever()
                    while self._retained:  # New work came in the turn in which it stopped.
                        self._loop.run_forever()
            finally:
                self._loop = None
                self._thread.clear()

    def _wake(self) -> None:
        os.read(self._wake_reader, 65536)
        self._read_mailbox()

    def _read_mailbox(self) -> None:
        # Only what is there now, so that busy callers cannot keep the loop from its sockets.
        for _ in range(len(self._mailbox)):
            try:
                self._mailbox.popleft()()
            except Exception:
                _log.debug("a posted function failed", exc_info=True)
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if self._loop is not None and not self._retained:
            self._loop.call_soon(self._loop.stop)  # Aborted sockets close in the turn before.


_hosts: dict[int, Host] = {}


def blocking_queue() -> tuple[Callable[[Any], object], Callable[..., Any]]:
    """`put` for the host's thread, and `get` for this thread or greenlet."""
    if (gevent := gevent_if_patched()) is not None:
        green = sys.modules["gevent.queue"].Queue()
        return functools.partial(
            gevent.get_hub().loop.run_callback_threadsafe, green.put
        ), green.get
    plain = queue.SimpleQueue[Any]()
    return plain.put, plain.get


def _outcome(message: _Message) -> Any:
    if message.error is not None:
        raise message.error
    return message.result
