"""What a test gets for each fault that it injects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from kcache.testing.http_server import FaultRule, HttpServer
from kcache.testing.loop_thread import LoopThread


class Fault:
    """A fault in force, until `lift()` or the end of its `with` block."""

    def __init__(self, lift: Callable[[], object], rule: FaultRule | None = None) -> None:
        self._lift: Callable[[], object] | None = lift
        self._rule = rule

    @property
    def hits(self) -> int:
        """How many requests it has met; for a fault of watches, how many events."""
        return self._rule.hits if self._rule else 0

    @property
    def lifted(self) -> bool:
        return self._lift is None

    def lift(self) -> None:
        """End the fault. Doing so again has no effect."""
        lift, self._lift = self._lift, None
        if lift is not None:
            lift()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.lift()


class Hold(Fault):
    """A fault that holds requests, or the events of watches, until it is lifted."""

    def __init__(self, fault: Fault, rule: FaultRule, http: HttpServer, loop: LoopThread) -> None:
        super().__init__(fault.lift, rule)
        self._held_by = rule
        self._http = http
        self._loop = loop

    @property
    def waiting(self) -> int:
        """How many requests or events it holds now."""
        rule = self._held_by

        def count() -> int:
            watches = self._http.watches if rule in self._http.watch_rules else []
            return rule.held + sum(len(s.lines) for s in watches if rule.matches(s.request))

        return self._loop.call(count)

    def release(self, events: int = 1) -> None:
        """Let this many events through, whether they wait already or are yet to come."""

        def release() -> None:
            self._held_by.released += events
            self._http.wake_streams()

        self._loop.call(release)
