"""The backends of `kcache.install()`: a stock client's connections, and a copy for the caches."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import aiohttp

from kcache.adapters.aio.connections import AiohttpBackend, route_of
from kcache.adapters.aio.library import Library
from kcache.adapters.aio.sessions import clone_connector, proxy_of, session_identity
from kcache.adapters.aio.sockets import Sockets
from kcache.adapters.aio.tls_contents import session_context, tls_content
from kcache.adapters.install.contract import StockBackend
from kcache.transport.backend import Backend, Route
from kcache.transport.messages import Request, Response


class CallingClient(AiohttpBackend, StockBackend):
    """The connections and credentials of a stock client, for one call."""

    def __init__(self, library: Library, client: Any, credentials: Mapping[str, str]) -> None:
        super().__init__(library)
        self.codec = library.codec
        self._client = client
        self._credentials = credentials
        self._rest_client = rest_client = client.rest_client
        self._session = session = library.session(rest_client)
        self._configured = route = route_of(client.configuration)
        from_environment = None if rest_client.proxy else proxy_of(session, route.host)
        self._proxy = from_environment[0] if from_environment else rest_client.proxy or None
        self._tls: tuple[Any, ...] = (None, None)
        if route.host.startswith("https"):
            context = session_context(session)
            if context is None:  # The program's own connector, with aiohttp's defaults or no TLS.
                self._tls = getattr(session.connector, "_ssl", None), None
            else:
                authority, certificate = tls_content(rest_client, context, client.configuration)
                self._tls = (authority, context.verify_mode, context.check_hostname), certificate

    @property
    def host(self) -> str:
        return self._configured.host

    @property
    def server(self) -> tuple[Hashable, ...]:
        return self.host, self._proxy, self._configured.tls_server_name or None

    @property
    def has_certificate(self) -> bool:
        return self._tls[1] is not None

    @property
    def pool_size(self) -> int | None:
        return self._client.configuration.connection_pool_maxsize or None

    @property
    def route(self) -> Route:
        return self._configured

    @property
    def connection_key(self) -> tuple[Any, ...]:
        connector = self._session.connector
        # A connector or resolver of the program's own may lead anywhere.
        is_stock = type(connector) is aiohttp.TCPConnector
        is_stock = is_stock and type(connector._resolver) is aiohttp.DefaultResolver
        return (
            self.server,
            self._tls,
            None if is_stock else connector,
            type(self._rest_client),
            tuple(dict(self._rest_client.proxy_headers or ()).items()),
            self._session._default_proxy,
            session_identity(self._session),
        )

    async def credentials(self) -> Mapping[str, str]:
        return self._credentials

    async def send(self, request: Request, credentials: Mapping[str, str]) -> Response:
        return await self._attempt(self._rest_client, request, {**request.headers, **credentials})

    def detach(self) -> Backend:
        return _Detached(self._library, self._client)


class _Detached(AiohttpBackend):
    """Has the settings that a client had, and a connector of its own from its first request on."""

    def __init__(self, library: Library, client: Any) -> None:
        super().__init__(library)
        session = library.session(client.rest_client)
        self._route = route_of(client.configuration)
        self._pool_size = client.configuration.connection_pool_maxsize or None
        agent = client.default_headers.get("User-Agent")
        self._headers = {"User-Agent": agent} if agent else {}
        self._rest_client = copy.copy(client.rest_client)
        self._rest_client.pool_manager = copy.copy(session)
        self._rest_client.pool_manager.detach()  # Only its settings are used.
        self._original = session.connector
        self._connector: aiohttp.BaseConnector | None = None
        self._sockets = Sockets()

    @property
    def host(self) -> str:
        return self._route.host

    @property
    def route(self) -> Route:
        return self._route

    @property
    def pool_size(self) -> int | None:
        return self._pool_size

    @property
    def default_headers(self) -> Mapping[str, str]:
        return self._headers

    async def send(self, request: Request, credentials: Mapping[str, str]) -> Response:
        if self._connector is None:
            self._connector = clone_connector(self._original)
            self._sockets.follow(self._connector)
        headers = {**request.headers, **credentials}
        return await self._attempt(self._rest_client, request, headers, connector=self._connector)

    async def close(self) -> None:
        # First, so that closing the connector waits for no peer.
        self._sockets.abort()
        if self._connector is not None:
            await self._connector.close()
