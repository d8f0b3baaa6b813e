"""One client's engine, of which each forked process gets a new one."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from kcache.engine.engine import Engine
from kcache.util.thread_runtime import ThreadRuntime


class Running(NamedTuple):
    """An engine, and the runtime that drives its coroutines."""

    engine: Engine
    runtime: ThreadRuntime


class EnginePerProcess:
    """Makes the engine at once, and again in a forked child when that first needs it."""

    def __init__(self, make: Callable[[ThreadRuntime], Engine]) -> None:
        self.closed = False
        self._make = make
        self._lock = threading.Lock()
        self._running: Running | None = None
        self.get()
        _all.add(self)

    def get(self) -> Running:
        if self._running is None:
            with self._lock:
                if self._running is None:
                    runtime = ThreadRuntime()
                    runtime.closed = self.closed
                    with runtime.lock:
                        self._running = Running(self._make(runtime), runtime)
        return self._running

    def close(self) -> None:
        self.closed = True
        if self._running is not None and not self._running.runtime.abandoned:
            engine, runtime = self._running
            runtime.run(engine.close())

    def forget_parent(self) -> None:
        self._lock = threading.Lock()
        if self._running is not None:
            self._running.runtime.abandon()
            _inherited.append(self._running)
            self._running = None


_all = weakref.WeakSet[EnginePerProcess]()
# Never closed or freed: the fork may have caught their threads in the middle of a change.
_inherited: list[Running] = []


def _forget_parent() -> None:
    for each in _all:
        each.forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
