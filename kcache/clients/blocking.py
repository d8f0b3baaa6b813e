"""Listers, informers and discovery with plain methods, for programs that have no event loop.

Each class has the host do the work, on the engine's object of the same name. Only what a single
lookup in a dict can answer is read directly.
"""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from kcache.clients.handlers import HandlerThread, join_stopped
from kcache.clients.hosted import HostedOwner
from kcache.engine.engine import Engine
from kcache.errors import UsageError
from kcache.host.host import Host, HostUnavailableError
from kcache.informers import informer, subscriptions
from kcache.informers.statistics import InformerStatistics
from kcache.informers.subscriptions import ErrorHandler, Event
from kcache.objects.resources import Resource

R = TypeVar("R")
T = TypeVar("T")


class Lister(Generic[T]):
    """The last known state of the objects in one scope. Any thread may read it.

    In a forked child it lists and watches anew when it is first used.
    """

    def __init__(self, owner: HostedOwner, start: Callable[[Engine], informer.Informer[T]]) -> None:
        self._owner = owner
        self._start = start
        self._indexes: dict[str, Any] = {}
        self._closed = False
        self._host = Host.current()
        self._informer = owner.call(start)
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
        return self._call(lambda current: current.list(namespace, label_selector, field_selector))

    def by_index(self, name: str, value: str) -> builtins.list[T]:
        """The objects that an index files under `value`."""
        return self._call(lambda current: current.by_index(name, value))

    @property
    def by_key(self) -> Mapping[str, T]:
        """A live, read-only view by `namespace/name`. Keys, `len` and `in` decode nothing."""
        return _ByKey(self)

    def add_index(self, name: str, function: Callable[[T], str | Iterable[str] | None]) -> None:
        """File each object under the strings that `function` gives. It must not block."""
        self._call(lambda current: current.add_index(name, function))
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
        _let_go(self._host, self._informer.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, work: Callable[[informer.Informer[T]], R]) -> R:
        current = self._current()
        return self._owner.call(lambda _: work(current))

    def _current(self) -> informer.Informer[T]:
        current = self._in_this_process()
        if self._restarted:  # The program believes that it has synced.
            self._owner.run(lambda _: current.wait_synced())
            self._restarted = False
        return current

    def _in_this_process(self) -> informer.Informer[T]:
        if self._host is not Host.current():
            if self._closed:
                raise UsageError("this informer is closed")
            self._owner.call(self._restart)
        return self._informer

    def _restart(self, engine: Engine) -> None:
        if self._host is not Host.current():  # Another thread of the child may have come first.
            self._informer = self._start(engine)
            for name, function in self._indexes.items():
                self._informer.add_index(name, function)
            self._restarted, self._host = True, Host.current()


class _ByKey(Mapping[str, T]):
    """Looks up the lister's view for each use, so that it stays live in a forked child."""

    def __init__(self, lister: Lister[T]) -> None:
        self._lister = lister

    def __getitem__(self, key: str) -> T:
        return self._lister._current().by_key[key]

    def __contains__(self, key: object) -> bool:
        return key in self._lister._current().by_key

    def __len__(self) -> int:
        return len(self._lister._current().by_key)

    def __iter__(self) -> Iterator[str]:
        return self._lister._call(lambda current: iter(current.by_key))

    def items(self) -> Any:
        # As the engine's view has them, which leaves out typed objects that are not valid.
        return self._lister._call(lambda current: dict(current.by_key.items())).items()

    def values(self) -> Any:
        return dict(self.items()).values()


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
        current, thread = self._in_this_process(), HandlerThread(f"handlers of {self!r}")
        handlers = [thread.wrap(each) for each in (on_add, on_update, on_delete, on_error)]

        def subscribe(_: Engine) -> subscriptions.Subscription:
            subscription = current.add_handler(
                on_add=handlers[0],
                on_update=handlers[1],
                on_delete=handlers[2],
                on_error=handlers[3],
                old_on_update=old_on_update,
                namespace=namespace,
                label_selector=label_selector,
                field_selector=field_selector,
                resync=resync,
            )
            subscription._subscriber.on_cancel = thread.stop
            return subscription

        subscription = Subscription(self._owner.call(subscribe), self._host)
        thread.start()
        return subscription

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
        current, thread = self._in_this_process(), HandlerThread(f"error handler of {self!r}")
        handler = thread.wrap(on_error)

        def subscribe(_: Engine) -> subscriptions.Events[T]:
            events = current.events(
                on_error=handler,
                old_on_update=old_on_update,
                namespace=namespace,
                label_selector=label_selector,
                field_selector=field_selector,
                resync=resync,
            )
            if handler is not None:
                events._subscriber.on_cancel = thread.stop
            return events

        events = Events(self._owner.call(subscribe), self._host)
        if handler is not None:
            thread.start()
        return events

    def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first whole list. A refusal is raised at once; the informer keeps trying."""
        current = self._in_this_process()
        self._owner.run(lambda _: current.wait_synced(timeout))

    def relist(self, timeout: float | None = None) -> None:
        """List again, and send subscribers the difference."""
        current = self._in_this_process()
        self._owner.run(lambda _: current.relist(timeout))

    def __enter__(self) -> Self:
        try:
            self.wait_synced()
        except BaseException:
            self.close()
            raise
        return self


class Subscription:
    """A set of handlers on an informer. They stay with the process that added them."""

    def __init__(self, subscription: subscriptions.Subscription, host: Host) -> None:
        self._subscription = subscription
        self._host = host

    @property
    def backlog(self) -> int:
        """How many changes wait for the handlers, counting the one being handled."""
        return self._subscription.backlog

    def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until the informer has synced and the handlers have finished all they were sent."""
        self._host.run(lambda _: self._subscription.wait_idle(timeout), patient=True)

    def cancel(self) -> None:
        """Deliver nothing more. A handler that is running finishes."""
        with contextlib.suppress(HostUnavailableError):
            self._host.call(self._subscription.cancel)

    def close(self) -> None:
        """As `cancel`, but also wait up to a second for a handler that is running."""
        _let_go(self._host, self._subscription.close)


class Events(Iterator[Event[T]]):
    """An informer's changes. The iteration ends when any thread closes it or the informer."""

    def __init__(self, events: subscriptions.Events[T], host: Host) -> None:
        self._events = events
        self._host = host

    def __next__(self) -> Event[T]:
        event = self._host.run(lambda _: anext(self._events, None), patient=True)
        if event is None:
            raise StopIteration
        return event

    def close(self) -> None:
        """End the iteration, in whichever thread it waits."""
        _let_go(self._host, self._events.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Discovery:
    """What the server serves, from the same cache as the client's other reads of discovery."""

    def __init__(self, owner: HostedOwner) -> None:
        self._owner = owner
        self._client = owner.client  # Only kept alive.

    def resolve(self, name: str | type, *, api_version: str | None = None) -> Resource:
        """The resource that a model class, or a name in any of kubectl's spellings, means."""
        return self._owner.run(
            lambda engine: engine.discovery.resolve(name, api_version=api_version)
        )

    def resources(self, *, category: str | None = None) -> list[Resource]:
        """Every available resource in its preferred version, or those of one category."""
        return self._owner.run(lambda engine: engine.discovery.resources(category=category))

    def unavailable(self) -> list[str]:
        """The API versions, such as `metrics.k8s.io/v1beta1`, that are registered but down."""
        return self._owner.run(lambda engine: engine.discovery.unavailable())

    def refresh(self) -> None:
        """Check the cache against the server now."""
        self._owner.run(lambda engine: engine.discovery.refresh())


def _let_go(host: Host, close: Callable[[], Awaitable[None]]) -> None:
    """Close something of the engine's. After a fork it is the parent's, and is left alone."""
    with contextlib.suppress(HostUnavailableError):
        host.run(lambda _: close(), patient=True)
        join_stopped()
