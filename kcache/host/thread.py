"""Threads that the program cannot notice, and an event loop that starts no others.

They are not made by `threading`, so nothing lists, counts or joins them, and they block all
signals, so the kernel delivers each to a thread of the program's.
"""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import importlib
import os
import selectors
import signal
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kcache.util import clock
from kcache.util.log import get_logger

# A thread's own fault must still reach `faulthandler`.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_BLOCKED = signal.valid_signals() - {getattr(signal, name, 0) for name in _FAULTS}
# A forked child shares its parent's epoll set, and could take the parent's sockets out of it.
_Selector: Any = getattr(selectors, "PollSelector", selectors.SelectSelector)

_log = get_logger("kcache.host")


def gevent_if_patched() -> Any:
    """The `gevent` module, if the program has made its sockets cooperative; else None."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("socket") else None


def _unpatched(name: str) -> Any:
    """A function of `_thread` that makes real threads and locks, also under gevent."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


def start_thread(function: Callable[[], object]) -> None:
    def run() -> None:
        try:
            function()
        finally:
            _hide_thread()

    if not hasattr(signal, "pthread_sigmask"):  # Windows gives every signal to the main thread.
        _unpatched("start_new_thread")(run, ())
        return
    # A thread inherits the mask of the one that starts it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        _unpatched("start_new_thread")(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _hide_thread() -> None:
    # Any log record makes `threading` register its thread, and only this private dict undoes that.
    threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]


class _HidingSelector(_Selector):  # type: ignore[misc]
    """Hides the loop's thread again before each wait."""

    def select(self, timeout: float | None = None) -> Any:
        _hide_thread()
        return super().select(timeout)


class Loop(asyncio.SelectorEventLoop):
    """The event loop of a hidden thread. Make it on that thread."""

    def __init__(self) -> None:
        super().__init__(_HidingSelector())
        self.set_debug(False)

    def time(self) -> float:
        return clock.now()

    def run_in_executor(  # type: ignore[override]
        self, executor: object, function: Callable[..., Any], *arguments: Any
    ) -> asyncio.Future[Any]:
        """On a hidden thread of its own, where asyncio would start a visible pool."""
        future = self.create_future()

        def settle(how: Callable[[Any], None], outcome: Any) -> None:
            if not future.done():
                how(outcome)

        def run() -> None:
            how: Callable[[Any], None]
            try:
                how, outcome = future.set_result, function(*arguments)
            except Exception as error:
                how, outcome = future.set_exception, error
            with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                self.call_soon_threadsafe(settle, how, outcome)

        start_thread(run)
        return future

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        # asyncio's own handler would print on the program's stderr.
        _log.debug(context["message"], error=type(context.get("exception")).__name__)


_importing = _unpatched("allocate_lock")()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )


async def import_module(name: str) -> ModuleType:
    """Import on another thread, and hold forks off: a child would inherit a half-run import."""

    def load() -> ModuleType:
        with _importing:
            return importlib.import_module(name)

    return await asyncio.to_thread(load)
