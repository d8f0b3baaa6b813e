"""The backend of kcache's own client classes."""

from __future__ import annotations

import asyncio
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from multidict import CIMultiDict

from kcache.adapters.aio.certificates import Certificates, verify_as_kubectl
from kcache.adapters.aio.connections import AiohttpBackend, route_of
from kcache.adapters.aio.credentials import Credentials, credentials_of
from kcache.adapters.aio.library import Library
from kcache.adapters.aio.sessions import session_identity
from kcache.adapters.aio.sockets import Sockets
from kcache.adapters.aio.tls_contents import session_context, stock_context
from kcache.errors import UsageError
from kcache.transport.backend import Route
from kcache.transport.messages import Request, Response

_IDENTIFYING_HEADERS = ("authorization", "cookie", "impersonate-", "x-remote-")
# Programs also close a session in order to put another in its place, which takes a moment.
_REPLACEMENT_SECONDS = 0.5


class ClientBackend(AiohttpBackend):
    """Uses the client's `configuration` and `rest_client` as they are at each request.

    It calls `on_closed` if the program has closed the client's session, and not the client.
    """

    def __init__(self, library: Library, client: Any, on_closed: Callable[[], object]) -> None:
        super().__init__(library)
        self._client = client
        self._on_closed = on_closed
        self._certificates = Certificates(client.configuration)
        self._sockets = Sockets()
        self._refused: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        """The credentials and certificates that each reply with status 401 was given."""
        verify_as_kubectl(stock_context(client.rest_client), client.configuration)

    @property
    def host(self) -> str:
        return str(self._client.configuration.host).rstrip("/")

    @property
    def default_headers(self) -> Mapping[str, str]:
        cookie = self._client.cookie
        return {**self._client.default_headers, **({"Cookie": cookie} if cookie else {})}

    @property
    def pool_size(self) -> int | None:
        return self._client.configuration.connection_pool_maxsize or None

    @property
    def route(self) -> Route:
        return route_of(self._client.configuration)

    @property
    def identity(self) -> Hashable:
        client, session = self._client, self._session
        return (
            client.configuration.host,
            self._credentials.identity,
            _identifying(tuple(client.default_headers.items())),
            client.cookie,
            session_identity(session),
            session_context(session),  # Another may hold another client certificate.
        )

    @property
    def closed(self) -> bool:
        return getattr(self._session, "closed", False) is True

    async def credentials(self) -> Mapping[str, str]:
        return await self._credentials.headers()

    async def send(self, request: Request, credentials: Mapping[str, str]) -> Response:
        if self.closed:
            await self._wait_for_another_session()
        configuration, session = self._client.configuration, self._session
        if getattr(session, "connector_owner", False):
            self._sockets.follow(session.connector)
        tls = self._certificates.context(configuration)
        headers = self._headers(request, credentials)
        response = await self._attempt(self._client.rest_client, request, headers, tls=tls)
        if response.status == 401:
            self._refused[response.native] = dict(credentials), tls
        return response

    async def renew(self, rejected: Response) -> bool:
        """Raises ConfigurationError if new credentials were due and could not be had."""

        async def changed() -> bool:
            headers = await self.credentials()
            tls = self._certificates.context(self._client.configuration)
            return (headers, tls) != self._refused.get(rejected.native)

        # Often another caller has renewed them already.
        return await changed() or (await self._credentials.expire() and await changed())

    async def close(self) -> None:
        try:
            await self._client.rest_client.close()
        finally:
            self._sockets.abort()

    @property
    def _session(self) -> Any:
        return self._library.session(self._client.rest_client)

    @property
    def _credentials(self) -> Credentials:
        return credentials_of(self._client.configuration)

    def _headers(self, request: Request, credentials: Mapping[str, str]) -> CIMultiDict[str]:
        headers = CIMultiDict(request.headers)
        headers.update(credentials)
        # As in client-go, a request that names its own user does not get the configured groups.
        names_user = "Impersonate-User" in headers
        headers.extend(
            [
                (name, value)
                for name, value in self._credentials.extra_headers
                if not (names_user if name.startswith("Impersonate-") else name in headers)
            ]
        )
        return headers

    async def _wait_for_another_session(self) -> None:
        await asyncio.sleep(_REPLACEMENT_SECONDS)
        if self.closed:
            self._on_closed()
            raise UsageError("this kcache.ApiClient is closed")


@functools.lru_cache(maxsize=256)
def _identifying(headers: tuple[tuple[str, str], ...]) -> Hashable:
    return tuple(each for each in headers if each[0].lower().startswith(_IDENTIFYING_HEADERS))
