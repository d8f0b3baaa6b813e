"""The one class that a program on the synchronous `kubernetes` client has to change."""

from __future__ import annotations

import functools
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from kubernetes import client

from kcache.adapters.kubernetes.blocking import Informer, Lister
from kcache.adapters.kubernetes.blocking_discovery import Discovery
from kcache.adapters.kubernetes.client_backend import ClientBackend
from kcache.adapters.kubernetes.credentials import are_own, take_authorization
from kcache.adapters.kubernetes.engines import EnginePerProcess
from kcache.adapters.kubernetes.interceptor import Interceptor
from kcache.adapters.kubernetes.methods import CODEC, Method, changes
from kcache.engine.engine import Engine
from kcache.engine.options import Options
from kcache.engine.statistics import Statistics
from kcache.informers.scopes import ScopeOptions
from kcache.transport.messages import Request, Response
from kcache.util.thread_runtime import ThreadRuntime

T = TypeVar("T")


class ApiClient(client.ApiClient):
    """A `kubernetes` ApiClient whose gets, lists and watches come from caches where they can.

    It takes the stock client's arguments, and then the keyword-only options of `kcache.ApiClient`.
    Any number of threads may share it, and a forked child may go on using it.
    """

    def __init__(
        self,
        configuration: client.Configuration | None = None,
        header_name: str | None = None,
        header_value: str | None = None,
        cookie: str | None = None,
        pool_threads: int = 1,
        **options: Any,
    ) -> None:
        checked = Options(**options)
        super().__init__(configuration, header_name, header_value, cookie, pool_threads)
        self._engines = EnginePerProcess(
            lambda runtime: Engine(ClientBackend(self, runtime), CODEC, runtime, checked)
        )
        self.discovery = Discovery(self._engines)
        """What the server serves."""

    @overload
    def informer(
        self, resource: type[T], *, raw: Literal[False] = False, **scope: Unpack[ScopeOptions]
    ) -> Informer[T]: ...
    @overload
    def informer(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Informer[Any]: ...
    def informer(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Informer[Any]:
        """Start a list-and-watch, or share one. Takes the arguments of `kcache.ApiClient`'s."""
        return Informer(self._engines, lambda engine: engine.informer(resource, raw=raw, **scope))

    @overload
    def lister(
        self, resource: type[T], *, raw: Literal[False] = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[T]: ...
    @overload
    def lister(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[Any]: ...
    def lister(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[Any]:
        """A synced view of a resource. Takes the arguments of `informer`, and shares its watch."""
        return self.informer(resource, raw=raw, **scope).__enter__()

    def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first list of every `cache` entry and open informer, or raise why not."""
        engine, runtime = self._engines.get()
        runtime.check_usable()
        runtime.run(engine.wait_synced(timeout))

    def wait_caught_up(self, timeout: float | None = None) -> None:
        """Wait until every cache holds what the server holds now, and handlers have seen it.

        Meant for tests: it costs a metadata-only list for each cache.
        """
        engine, runtime = self._engines.get()
        runtime.check_usable()
        runtime.run(engine.wait_caught_up(timeout))

    def statistics(self) -> Statistics:
        """A frozen snapshot. In a forked child, it counts from the fork."""
        engine, runtime = self._engines.get()
        with runtime.lock:
            return engine.statistics()

    def close(self) -> None:
        """End every watch and thread. As with the stock client, calls still work, but uncached."""
        try:
            # First, since it lets the calls of `async_req` finish.
            super().close()  # type: ignore[no-untyped-call]
        finally:
            self._engines.close()

    def __enter__(self) -> Self:
        return self

    def _intercept(self) -> Interceptor | None:
        return None if self._engines.closed else _ToEngine(self, *self._engines.get())


class _ToEngine(Interceptor):
    """Takes a call to the client's own engine."""

    repairs_logs = True

    def __init__(self, api: ApiClient, engine: Engine, runtime: ThreadRuntime) -> None:
        super().__init__(api, runtime)
        self._engine = engine

    def handle(self, request: Request) -> Response:
        # The client's own token is left out, so that each attempt gets the current one.
        credentials = take_authorization(request.headers)
        if not are_own(self._api, credentials):
            request.own_credentials = False
            request.headers |= credentials
        return self._runtime.run(self._engine.handle(request))


def _override(name: str, change: Method) -> None:
    def method(api: ApiClient, /, *args: Any, **kwargs: Any) -> Any:
        return change(getattr(super(ApiClient, type(api)), name), api, *args, **kwargs)

    setattr(ApiClient, name, functools.wraps(getattr(client.ApiClient, name))(method))


# Which methods there are depends on the library's version.
for _name, _change in changes(ApiClient._intercept).items():
    _override(_name, _change)
