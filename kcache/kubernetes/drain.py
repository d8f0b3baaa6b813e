"""`kcache.drain` for the official client: the same names, as blocking calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from kcache import drain as _async
from kcache.clients.kubernetes import ApiClient
from kcache.controller.threads import call
from kcache.drain import (
    DrainError,
    DrainEvent,
    DrainResult,
    DrainRule,
    DrainStatistics,
    Reason,
)
from kcache.host.host import Host
from kcache.kubernetes.fronts import Call, Front, for_a_thread, method_for
from kcache.kubernetes.view import view_of

__all__ = [
    "DrainError",
    "DrainEvent",
    "DrainResult",
    "DrainRule",
    "DrainStatistics",
    "Drainer",
    "Reason",
]

_Handler = Callable[[DrainEvent], object]


class Drainer(Front):
    """As `kcache.drain.Drainer`, whose options it takes. Any number of threads may share it.

    Ctrl-C cancels a drain. `on_event` runs in a thread, and may block. Rules must not.
    """

    _inner: _async.Drainer

    def __init__(self, api: ApiClient, *, on_event: _Handler | None = None, **options: Any) -> None:
        view, handler = view_of(api), _in_thread(on_event)
        self._inner = Host.current().call(lambda: _async.Drainer(view, on_event=handler, **options))

    def drain(self, node: str, *, on_event: _Handler | None = None) -> DrainResult:
        """Cordon a node and remove its pods, or raise DrainError. The node stays cordoned."""
        handler = _in_thread(on_event)
        return Call(lambda: self._inner.drain(node, on_event=handler)).result()

    drain_many = method_for(_async.Drainer.drain_many)
    find_nodes = method_for(_async.Drainer.find_nodes)
    cordon = method_for(_async.Drainer.cordon)
    uncordon = method_for(_async.Drainer.uncordon)

    def statistics(self) -> DrainStatistics:
        """A frozen snapshot."""
        return self._inner.statistics()

    def __enter__(self) -> Self:
        Call(self._inner.__aenter__).result()
        return self

    def __exit__(self, *exception: object) -> None:
        Call(self._inner.__aexit__).result()


def _in_thread(on_event: _Handler | None) -> _Handler | None:
    if on_event is None:
        return None
    handler = for_a_thread("on_event", on_event)
    return lambda event: call(handler, event)
