"""The one class that a program on the synchronous `kubernetes` client has to change."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from kubernetes import __version__, client

from kcache.clients.blocking import Discovery, Informer, Lister
from kcache.clients.decoding import Decoder
from kcache.clients.handlers import join_stopped
from kcache.clients.hosted import HostedOwner
from kcache.clients.models import codec_for
from kcache.clients.seam import attach, body_as_bytes, carrier_of, carry_live
from kcache.clients.urllib3_shim import PoolShim
from kcache.engine.options import Options
from kcache.engine.statistics import Statistics
from kcache.informers.scopes import ScopeOptions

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
        self._owner = HostedOwner(self, codec_for(client), checked)
        attach(self.rest_client, PoolShim, self._owner)

    @property
    def discovery(self) -> Discovery:
        """What the server serves."""
        return Discovery(self._owner)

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
        return Informer(
            self._owner, lambda engine: engine.informer(resource, raw=raw, client=self, **scope)
        )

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
        self._owner.run(lambda engine: engine.wait_synced(timeout))

    def wait_caught_up(self, timeout: float | None = None) -> None:
        """Wait until every cache holds what the server holds now, and handlers have seen it.

        Meant for tests: it costs a metadata-only list for each cache.
        """
        self._owner.run(lambda engine: engine.wait_caught_up(timeout))

    def catch_up(self, timeout: float | None = None) -> None:
        """As `wait_caught_up`, but wait neither for handlers nor for caches that are refused."""
        self._owner.run(lambda engine: engine.catch_up(timeout))

    def statistics(self) -> Statistics:
        """A frozen snapshot. In a forked child, it counts from the fork."""
        return self._owner.call(lambda engine: engine.statistics())

    def close(self) -> None:
        """End every watch and thread. As with the stock client, calls still work, but uncached."""
        try:
            # First, since it lets the calls of `async_req` finish.
            super().close()  # type: ignore[no-untyped-call]
        finally:
            self._owner.close()
            join_stopped()

    def __enter__(self) -> Self:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "rest_client" and "_owner" in vars(self):
            attach(value, PoolShim, self._owner)
        super().__setattr__(name, value)


def _override(name: str, change: Callable[..., Any]) -> None:
    """Have `change` stand in for a method. It takes the stock function, then its arguments."""

    def method(api: ApiClient, /, *arguments: Any, **options: Any) -> Any:
        return change(getattr(super(ApiClient, type(api)), name), api, *arguments, **options)

    setattr(ApiClient, name, functools.wraps(getattr(client.ApiClient, name))(method))


def _send_in_36(stock: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    with body_as_bytes():
        return stock(*arguments, **options)


# Which methods there are depends on the library's release.
_DECODER = Decoder(client, lazy=True)
_override(_DECODER.method, _DECODER.decode)
_override(carrier_of(client.ApiClient), carry_live)
if __version__.startswith("36."):
    _override("request", _send_in_36)
