"""Informers and listers with plain methods, for programs that have no event loop.

Each class runs the coroutines of the engine's class of that name on the caller's thread. Their
docstrings say what the methods do.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from kcache.adapters.kubernetes.engines import EnginePerProcess
from kcache.adapters.kubernetes.handlers import guarded
from kcache.engine.engine import Engine
from kcache.errors import UsageError
from kcache.informers import informer, subscriptions
from kcache.informers.statistics import InformerStatistics
from kcache.informers.subscriptions import ErrorHandler, Event
from kcache.objects.resources import Resource
from kcache.util.thread_runtime import ThreadRuntime

T = TypeVar("T")


class Lister(Generic[T]):
    """The last known state of the objects in one scope. Any thread may read it.

    In a forked child it lists and watches anew when it is first used.
    """

    def __init__(
        self, engines: EnginePerProcess, start: Callable[[Engine], informer.Informer[T]]
    ) -> None:
        self._engines = engines
        self._start = start
        self._indexes: dict[str, Any] = {}
        self._closed = False
        engine, self._runtime = engines.get()
        with self._runtime.lock:
            self._informer = start(engine)
        self._restarted = False

    def __repr__(self) -> str:
        return repr(self._informer)

    def get(self, name: str, namespace: str | None = None) -> T | None:
        """One object. `namespace` may be left out where the lister has only one."""
        return self._current().get(name, namespace)

    def list(
        self,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
    ) -> builtins.list[T]:
        """The objects that match, in the server's order."""
        return self._current().list(namespace, label_selector, field_selector)

    def by_index(self, name: str, value: str) -> builtins.list[T]:
        """The objects that an index files under `value`."""
        return self._current().by_index(name, value)

    @property
    def by_key(self) -> Mapping[str, T]:
        """A live, read-only view by `namespace/name`. Keys, `len` and `in` decode nothing."""
        return _ByKey(lambda: self._current().by_key)

    def add_index(self, name: str, function: Callable[[T], str | Iterable[str] | None]) -> None:
        """File each object under the strings that `function` gives. It must not block."""
        current = self._current()
        with self._runtime.lock:
            current.add_index(name, function)
            self._indexes[name] = function

    @property
    def resource(self) -> Resource:
        """What the resource's name stands for. Known once the informer has synced."""
        return self._current().resource

    @property
    def synced(self) -> bool:
        """Whether a whole list has come."""
        return self._in_this_process().synced

    @property
    def fresh(self) -> bool:
        """Whether the data is no older than `max_staleness`."""
        return self._in_this_process().fresh

    def statistics(self) -> tuple[InformerStatistics, ...]:
        """The health of each watch behind this: one for each namespace that was named."""
        return self._in_this_process().statistics()

    def close(self) -> None:
        """Let go, and end this one's subscriptions. The watch ends with its last holder."""
        self._closed = True
        if not self._runtime.abandoned:
            self._runtime.run(self._informer.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _current(self) -> informer.Informer[T]:
        current = self._in_this_process()
        if self._restarted:  # The program believes that it has synced.
            self._runtime.run(current.wait_synced())
            self._restarted = False
        return current

    def _in_this_process(self) -> informer.Informer[T]:
        if self._runtime.abandoned:
            if self._closed:
                raise UsageError("this informer is closed")
            engine, runtime = self._engines.get()
            with runtime.lock:
                if self._runtime is not runtime:
                    self._informer = self._start(engine)
                    for name, function in self._indexes.items():
                        self._informer.add_index(name, function)
                    self._restarted, self._runtime = True, runtime
        return self._informer


class _ByKey(Mapping[str, T]):
    """Looks up the lister's view for each use, so that it stays live in a forked child."""

    def __init__(self, view: Callable[[], Mapping[str, T]]) -> None:
        self._view = view

    def __getitem__(self, key: str) -> T:
        return self._view()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._view()

    def __len__(self) -> int:
        return len(self._view())

    def __iter__(self) -> Iterator[str]:
        return iter(self._view())


class Informer(Lister[T]):
    """A hold on a shared list-and-watch. Once synced, it can be read as a lister."""

    def add_handler(
        self,
        *,
        on_add: Callable[[T], object] | None = None,
        on_update: Callable[[T], object] | Callable[[T, T], object] | None = None,
        on_delete: Callable[[T], object] | None = None,
        on_error: ErrorHandler | None = None,
        old_on_update: bool = False,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
        resync: float | None = None,
    ) -> Subscription:
        """Call these functions for the current objects, then for each change.

        They run one at a time on a thread of their own, and may block and use the client.
        """
        current = self._in_this_process()
        with self._runtime.lock:
            subscription = current.add_handler(
                on_add=guarded(on_add),
                on_update=guarded(on_update),
                on_delete=guarded(on_delete),
                on_error=guarded(on_error),
                old_on_update=old_on_update,
                namespace=namespace,
                label_selector=label_selector,
                field_selector=field_selector,
                resync=resync,
            )
        return Subscription(subscription, self._runtime)

    def events(
        self,
        *,
        on_error: ErrorHandler | None = None,
        old_on_update: bool = False,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
        resync: float | None = None,
    ) -> Events[T]:
        """The same stream as `add_handler` gives, from the moment of this call, to iterate over."""
        current = self._in_this_process()
        with self._runtime.lock:
            events = current.events(
                on_error=guarded(on_error),
                old_on_update=old_on_update,
                namespace=namespace,
                label_selector=label_selector,
                field_selector=field_selector,
                resync=resync,
            )
        return Events(events, self._runtime)

    def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first whole list. A refusal is raised at once; the informer keeps trying."""
        current = self._in_this_process()
        self._runtime.run(current.wait_synced(timeout))

    def relist(self, timeout: float | None = None) -> None:
        """List again, and send subscribers the difference."""
        current = self._in_this_process()
        self._runtime.run(current.relist(timeout))

    def __enter__(self) -> Self:
        try:
            self.wait_synced()
        except BaseException:
            self.close()
            raise
        return self


class Subscription:
    """A set of handlers on an informer. They stay with the process that added them."""

    def __init__(self, subscription: subscriptions.Subscription, runtime: ThreadRuntime) -> None:
        self._subscription = subscription
        self._runtime = runtime

    @property
    def backlog(self) -> int:
        """How many changes wait for the handlers, counting the one being handled."""
        return self._subscription.backlog

    def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until the informer has synced and the handlers have finished all they were sent."""
        self._runtime.run(self._subscription.wait_idle(timeout))

    def cancel(self) -> None:
        """Deliver nothing more. A handler that is running finishes."""
        if not self._runtime.abandoned:
            with self._runtime.lock:
                self._subscription.cancel()

    def close(self) -> None:
        """As `cancel`, but also wait up to a second for a handler that is running."""
        if not self._runtime.abandoned:
            self._runtime.run(self._subscription.close())


class Events(Iterator[Event[T]]):
    """An informer's changes. The iteration ends when any thread closes it or the informer."""

    def __init__(self, events: subscriptions.Events[T], runtime: ThreadRuntime) -> None:
        self._events = events
        self._runtime = runtime

    def __next__(self) -> Event[T]:
        try:
            return self._runtime.run(self._events.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        """End the iteration, in whichever thread it waits."""
        if not self._runtime.abandoned:
            self._runtime.run(self._events.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
