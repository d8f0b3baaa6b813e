"""The handlers of blocking informers, which run on daemon threads."""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import threading
import time
from typing import Any

from kcache.util import clock

_EXIT_PATIENCE = 1.0

_running: set[object] = set()
_exiting = threading.Event()


def guarded(handler: Any) -> Any:
    """The handler, made safe for the exit. What is no function is left for the informer to refuse.

    Python ends daemon threads abruptly. If one is inside a call of `kubernetes` 37, and so inside
    pydantic's native code, the whole process aborts.
    """
    if inspect.iscoroutinefunction(handler):
        raise TypeError("the handlers of a synchronous client must be plain functions, not async")
    if not callable(handler):
        return handler

    @functools.wraps(handler)
    def call(*arguments: Any) -> Any:
        _running.add(token := object())
        try:
            return None if _exiting.is_set() else handler(*arguments)
        finally:
            _running.discard(token)

    return call


@atexit.register
def _let_handlers_finish() -> None:
    _exiting.set()
    deadline = clock.now() + _EXIT_PATIENCE
    while _running and clock.now() < deadline:
        time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
