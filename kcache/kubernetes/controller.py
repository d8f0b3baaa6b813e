"""`kcache.controller` for the official client: the same names, as blocking calls.

Each takes a `kcache.kubernetes.ApiClient`, gives that library's models, and may be used from any
thread. The async class or function of the same name does the work, and documents it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, Unpack, overload

from kcache import controller as _async
from kcache import program
from kcache.clients.kubernetes import ApiClient
from kcache.controller import (
    ControllerStatistics,
    ElectionStatistics,
    Key,
    OwnershipError,
    QueueStatistics,
    Requeue,
    StoppedError,
    annotations_changed,
    find_condition,
    generation_changed,
    is_stopped,
    labels_changed,
    make_condition,
)
from kcache.controller.controller import Options
from kcache.controller.watches import KeysFunction
from kcache.host.host import Host
from kcache.kubernetes.fronts import (
    Call,
    Front,
    for_a_thread,
    function_for,
    method_for,
    plain_method_for,
)
from kcache.kubernetes.view import View, view_of

__all__ = [
    "Controller",
    "ControllerStatistics",
    "ElectionStatistics",
    "EventRecorder",
    "Key",
    "LeaderElection",
    "OwnershipError",
    "QueueStatistics",
    "Requeue",
    "StoppedError",
    "WorkQueue",
    "add_finalizer",
    "annotations_changed",
    "apply",
    "apply_status",
    "finalize",
    "find_condition",
    "generation_changed",
    "is_stopped",
    "labels_changed",
    "make_condition",
    "owner_reference",
    "read",
    "remove_finalizer",
    "run_controllers",
]

if TYPE_CHECKING:
    from kcache.controller.controller import T
else:
    T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
R = TypeVar("R")

_Reconcile = Callable[[Key], Requeue | None]

apply = function_for(_async.apply)
apply_status = function_for(_async.apply_status)
add_finalizer = function_for(_async.add_finalizer)
remove_finalizer = function_for(_async.remove_finalizer)
owner_reference = function_for(_async.owner_reference)


@overload
def read(
    api: ApiClient,
    resource: type[R],
    name: str,
    namespace: str | None = None,
    *,
    raw: Literal[False] = False,
) -> R | None: ...
@overload
def read(
    api: ApiClient,
    resource: str | type,
    name: str,
    namespace: str | None = None,
    *,
    raw: bool = ...,
) -> Any: ...
def read(
    api: ApiClient,
    resource: str | type,
    name: str,
    namespace: str | None = None,
    *,
    raw: bool = False,
) -> Any:
    """An object of any resource, or None if there is none. `raw` gives a dict for a model."""
    view = view_of(api)
    return Call(lambda: _async.read(view, resource, name, namespace, raw=raw)).result()


def finalize(api: ApiClient, item: R, finalizer: str, cleanup: Callable[[R], object]) -> bool:
    """Keep a finalizer on an object. Once that is being deleted, clean up and return true."""
    view, plain = view_of(api), for_a_thread("cleanup", cleanup)
    return Call(lambda: _async.finalize(view, item, finalizer, plain)).result()


class _Stoppable(Front):
    """Has a `run` that blocks until Ctrl-C, or until another thread calls `stop`."""

    _call: Call[Any] | None = None
    _is_stopping = False

    def stop(self) -> None:
        """Have `run` end as if cancelled, and return None. If none is under way, the next does."""
        Host.current().call(self._stop)

    def _stop(self) -> None:
        if self._call is None:
            self._is_stopping = True
        else:
            self._call.cancel()

    def _run(self, work: Callable[[], Coroutine[Any, Any, R]]) -> R | None:
        async def run() -> R | None:
            is_stopping, self._is_stopping = self._is_stopping, False
            if is_stopping:
                return None
            before, self._call = self._call, call
            try:
                return await work()
            finally:
                self._call = before

        call: Call[R | None] = Call(run)
        return call.result_unless_cancelled()


class Controller(_Stoppable, Generic[T]):
    """Calls `reconcile(key)`, in threads, for each object of a resource and when it changes."""

    _inner: _async.Controller[T]

    @overload
    def __init__(
        self,
        api: ApiClient,
        resource: type[T],
        reconcile: _Reconcile,
        *,
        raw: Literal[False] = False,
        **options: Unpack[Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Controller[Any],
        api: ApiClient,
        resource: str | type,
        reconcile: _Reconcile,
        *,
        raw: bool = False,
        **options: Unpack[Options],
    ) -> None: ...
    def __init__(
        self, api: ApiClient, resource: str | type, reconcile: _Reconcile, **options: Any
    ) -> None:
        plain = for_a_thread("reconcile", reconcile)
        self._inner = _async.Controller(view_of(api), resource, plain, **options)

    def owns(self, resource: str | type, **options: Any) -> Self:
        """Also reconcile an object when one that names it in `ownerReferences` changes."""
        self._inner.owns(resource, **options)
        return self

    def watch(
        self,
        resource: str | type,
        keys: KeysFunction,
        *,
        api: ApiClient | None = None,
        **options: Any,
    ) -> Self:
        """Also reconcile what `keys(object)` gives when an object of another resource changes."""
        self._inner.watch(resource, keys, api=None if api is None else view_of(api), **options)
        return self

    def get(self, key: Key) -> T | None:
        """Your own copy of a key's object from the cache, or None if it is gone."""
        return self._inner.get(key)

    def read(self, key: Key) -> T | None:
        """As `get`, but it reflects every write that the client has made, and is a whole object."""
        return Call(lambda: self._inner.read(key)).result()

    enqueue = plain_method_for(_async.Controller.enqueue)
    wait_idle = method_for(_async.Controller.wait_idle)

    @property
    def clients(self) -> tuple[ApiClient, ...]:
        """The clients in which it watches."""
        return tuple(each.official for each in self._inner.clients if isinstance(each, View))

    @property
    def ready(self) -> bool:
        """For a readiness probe: it is running or warm, and its clients' caches are fresh."""
        return self._inner.ready

    def statistics(self) -> ControllerStatistics:
        """A frozen snapshot."""
        return self._inner.statistics()

    def run(self) -> None:
        """Sync, then reconcile until Ctrl-C or `stop`. It may be run again afterwards."""
        self._run(self._inner.run)

    def __enter__(self) -> Self:
        Call(self._inner.__aenter__).result()
        return self

    def __exit__(self, *exception: object) -> None:
        Call(self._inner.__aexit__).result()


class LeaderElection(_Stoppable):
    """One candidate for a Lease. The official client's configuration names no `namespace`."""

    _inner: _async.LeaderElection

    def __init__(self, api: ApiClient, name: str, **options: Any) -> None:
        self._inner = _async.LeaderElection(view_of(api), name, **options)

    @property
    def identity(self) -> str:
        """The name under which this candidate holds the Lease."""
        return self._inner.identity

    @property
    def is_leader(self) -> bool:
        """Whether the last renewal is recent enough for work to go on."""
        return self._inner.is_leader

    @property
    def healthy(self) -> bool:
        """For a liveness probe: false while work goes on though the Lease may have passed."""
        return self._inner.healthy

    def statistics(self) -> ElectionStatistics:
        """A frozen snapshot."""
        return self._inner.statistics()

    def run(self, work: Callable[[], R]) -> R | None:
        """Wait to lead, call `work()` in a thread, give the Lease up, and return the result."""
        plain = for_a_thread("work", work)
        return self._run(lambda: self._inner.run(plain))


class EventRecorder(Front):
    """Writes Events in the name of `component`. A repeat raises the count of the first."""

    def __init__(self, api: ApiClient, component: str, **options: Any) -> None:
        self._inner = _async.EventRecorder(view_of(api), component, **options)

    record = method_for(_async.EventRecorder.record)


class WorkQueue(Front, Generic[K]):
    """A queue of hashable keys. Follow every `get` with one `done`."""

    _inner: _async.WorkQueue[K]

    def __init__(self, **options: Any) -> None:
        host, holder = Host.current(), object()

        def make() -> _async.WorkQueue[K]:
            queue = _async.WorkQueue[K](**options)
            host.retain(holder)  # Its timers are on the host's loop, which must not end meanwhile.
            return queue

        self._inner = host.call(make)
        weakref.finalize(self, host.post, lambda: host.release(holder)).atexit = False

    def get(self) -> K:
        """Wait for a key that is due."""
        return Call(self._inner.get).result()

    add = plain_method_for(_async.WorkQueue[Any].add)
    done = plain_method_for(_async.WorkQueue[Any].done)
    clear = plain_method_for(_async.WorkQueue[Any].clear)
    statistics = plain_method_for(_async.WorkQueue[Any].statistics)


def run_controllers(
    *controllers: Controller[Any],
    election: LeaderElection | None = None,
    port: int | None = None,
    host: str | None = None,
) -> None:
    """As `kcache.program.run_controllers`. Call it from the main thread."""
    inner: list[Any] = [getattr(each, "_inner", None) for each in controllers]
    call = Call(lambda: program.serve(inner, election._inner if election else None, port, host))
    with program.on_signals(call.cancel):
        call.result_unless_cancelled()
