"""What kcache adds to the ApiClient of either async library."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from kcache.adapters.aio.backend import ClientBackend
from kcache.adapters.aio.credentials import Credentials, take_authorization
from kcache.adapters.aio.library import Library
from kcache.discovery.discovery import Discovery
from kcache.engine.engine import Engine
from kcache.engine.options import Options
from kcache.engine.statistics import Statistics
from kcache.errors import UsageError
from kcache.informers.informer import Informer
from kcache.informers.lister import Lister
from kcache.informers.scopes import ScopeOptions, Transform
from kcache.transport.messages import Request, Response
from kcache.util.asyncio_runtime import AsyncioRuntime
from kcache.util.tasks import clean_up

T = TypeVar("T")


class CachingClient:
    """Gives a stock ApiClient an engine of its own. It comes before that class among the bases."""

    configuration: Any

    def __init__(self, library: Library, options: Options, *stock_arguments: Any) -> None:
        # This may raise, so it comes before the stock constructor opens a session.
        self._runtime = AsyncioRuntime()
        super().__init__(*stock_arguments)
        self._backend = ClientBackend(library, self, self._close_soon)
        self._engine = Engine(self._backend, library.codec, self._runtime, options)
        self.discovery: Discovery = self._engine.discovery
        """What the server serves."""

    @overload
    def informer(
        self, resource: type[T], *, raw: Literal[False] = False, **scope: Unpack[ScopeOptions]
    ) -> Informer[T]: ...
    @overload
    def informer(
        self, resource: str | type, *, raw: Literal[True], **scope: Unpack[ScopeOptions]
    ) -> Informer[dict[str, Any]]: ...
    @overload
    def informer(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Informer[Any]: ...
    def informer(
        self,
        resource: str | type,
        *,
        raw: bool = False,
        namespace: str | Iterable[str] | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
        metadata_only: bool = False,
        transform: Transform | None = None,
    ) -> Informer[Any]:
        """Start a list-and-watch, or share the one that has these arguments.

        Args:
            resource: A model class, or a name in any of kubectl's spellings.
            raw: Give camelCase dicts in place of models, as for custom resources.
            namespace: One, several (with a watch for each), or None for all.
            label_selector: Keep only the objects with these labels, as in `app=web,!canary`.
            field_selector: Keep only the objects with these fields, as in `spec.nodeName=a`.
            metadata_only: Fetch and keep nothing but `metadata`.
            transform: Takes each object as a dict, and returns the dict to store.
        """
        return self._engine.informer(
            resource,
            raw=raw,
            namespace=namespace,
            label_selector=label_selector,
            field_selector=field_selector,
            metadata_only=metadata_only,
            transform=transform,
        )

    @overload
    async def lister(
        self, resource: type[T], *, raw: Literal[False] = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[T]: ...
    @overload
    async def lister(
        self, resource: str | type, *, raw: Literal[True], **scope: Unpack[ScopeOptions]
    ) -> Lister[dict[str, Any]]: ...
    @overload
    async def lister(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[Any]: ...
    async def lister(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[Any]:
        """A synced view of a resource. Takes the arguments of `informer`, and shares its watch."""
        return await self.informer(resource, raw=raw, **scope).__aenter__()

    async def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first list of every `cache` entry and open informer, or raise why not."""
        self._runtime.check_usable()
        await self._engine.wait_synced(timeout)

    async def wait_caught_up(self, timeout: float | None = None) -> None:
        """Wait until every cache holds what the server holds now, and handlers have seen it.

        Meant for tests: it costs a metadata-only list for each cache.
        """
        self._runtime.check_usable()
        await self._engine.wait_caught_up(timeout)

    async def catch_up(self, timeout: float | None = None) -> None:
        """As `wait_caught_up`, but wait neither for handlers nor for caches that are refused."""
        self._runtime.check_usable()
        await self._engine.catch_up(timeout)

    def statistics(self) -> Statistics:
        """A frozen snapshot. Unlike all else, it may be taken from any thread."""
        return self._engine.statistics()

    async def close(self) -> None:
        """End every watch, task and connection, even if cancelled meanwhile. Safe to call again."""
        self._runtime.check_caller()
        await clean_up(self._engine.close, super().close)  # type: ignore[misc]
        await asyncio.sleep(0)  # Aborted sockets close on the loop's next turn.

    async def __aenter__(self) -> Self:
        self._runtime.check_usable()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self.close()

    def _handle(self, request: Request) -> Awaitable[Response]:
        self._runtime.check_usable()
        if self._backend.closed:
            raise UsageError("the session of this kcache.ApiClient is closed")
        return self._engine.handle(request)

    def _claim_credentials(self, request: Request) -> None:
        """If a request is made as the client's user, let each attempt get the current token."""
        request.own_credentials = Credentials(self.configuration).are_in(request.headers)
        if request.own_credentials:
            take_authorization(request.headers)

    def _close_soon(self) -> None:
        if not self._runtime.closed:
            self._runtime.spawn(self._engine.close(), "close")
