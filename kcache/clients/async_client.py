"""What kcache adds to the ApiClient of either async library."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from kcache.clients import repairs
from kcache.clients.aiohttp_shim import SessionShim
from kcache.clients.async_owner import AsyncOwner
from kcache.clients.credentials import credentials_of
from kcache.clients.decoding import Decoder, seen_on
from kcache.clients.models import codec_for
from kcache.clients.seam import attach, body_as_bytes
from kcache.discovery.discovery import Discovery
from kcache.engine.options import Options
from kcache.engine.statistics import Statistics
from kcache.informers.informer import Informer
from kcache.informers.lister import Lister
from kcache.informers.scopes import ScopeOptions, Transform
from kcache.util.tasks import Tasks, clean_up

T = TypeVar("T")


class CachingClient:
    """Gives a stock ApiClient an engine of its own. It comes before that class among the bases."""

    configuration: Any
    _library: Any
    """The library's `client` package."""
    _decoder: Decoder

    def __init__(self, options: Options, *stock_arguments: Any) -> None:
        # This may raise, so it comes before the stock constructor opens a session.
        self._tasks = Tasks()
        super().__init__(*stock_arguments)
        self._owner = AsyncOwner(self, codec_for(self._library), self._tasks, options)
        self._engine = self._owner.engine
        attach(vars(self)["rest_client"], SessionShim, self._owner)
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
            client=self,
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
        await self._engine.wait_synced(timeout)

    async def wait_caught_up(self, timeout: float | None = None) -> None:
        """Wait until every cache holds what the server holds now, and handlers have seen it.

        Meant for tests: it costs a metadata-only list for each cache.
        """
        await self._engine.wait_caught_up(timeout)

    async def catch_up(self, timeout: float | None = None) -> None:
        """As `wait_caught_up`, but wait neither for handlers nor for caches that are refused."""
        await self._engine.catch_up(timeout)

    def statistics(self) -> Statistics:
        """A frozen snapshot. Unlike all else, it may be taken from any thread."""
        return self._engine.statistics()

    async def close(self) -> None:
        """End every watch, task and connection, even if cancelled meanwhile. Safe to call again."""
        self._tasks.check_caller()
        await clean_up(self._engine.close, super().close)  # type: ignore[misc]
        await asyncio.sleep(0)  # Aborted sockets close on the loop's next turn.

    async def __aenter__(self) -> Self:
        self._tasks.check_usable()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "rest_client" and "_owner" in vars(self):
            attach(value, SessionShim, self._owner)
        super().__setattr__(name, value)

    def update_params_for_auth(
        self, headers: Any, queries: Any, auth_settings: Any, *call: Any, **options: Any
    ) -> Any:
        stock, credentials = super().update_params_for_auth, credentials_of(self.configuration)  # type: ignore[misc]
        if not credentials.is_refreshed_by_stock_code and not options.get("request_auth"):
            # The stock code would block on a plugin. The owner refreshes this token at the seam.
            if auth_settings and credentials.latest:
                headers["authorization"] = credentials.latest
            auth_settings = None
        return stock(headers, queries, auth_settings, *call, **options)


class ClassicClient(CachingClient):
    """The same for kubernetes-asyncio and `kubernetes.aio` 36, which read a body when they send."""

    async def request(
        self,
        method: str,
        url: str,
        query_params: Any = None,
        headers: Any = None,
        post_params: Any = None,
        body: Any = None,
        _preload_content: bool = True,
        _request_timeout: Any = None,
    ) -> Any:
        # Never preloaded by the stock code, which logs each such body, Secrets included.
        call = (query_params, headers, post_params, body, False, _request_timeout)
        with body_as_bytes():
            native = await super().request(method, url, *call)  # type: ignore[misc]
        if not _preload_content:
            return native
        response = self._library.rest.RESTResponse(native, await native.read())
        if not 200 <= response.status <= 299:
            raise self._library.ApiException(http_resp=response)
        if (seen := seen_on(response)) is not None and seen.is_log:
            response.data = repairs.log_text(response.data).encode()
        return response

    def deserialize(self, response: Any, response_type: Any) -> Any:
        stock = super(ClassicClient, type(self)).deserialize  # type: ignore[misc]
        return self._decoder.decode(stock, self, response, response_type)
