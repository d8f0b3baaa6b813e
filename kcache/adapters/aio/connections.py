"""One attempt over aiohttp, and what its failures mean. Every async backend is built on this."""

from __future__ import annotations

import copy
import ssl
from collections.abc import Callable, Mapping
from typing import Any, Literal

import aiohttp
from multidict import CIMultiDict

from kcache.adapters.aio.library import Library
from kcache.adapters.aio.readers import PullingReader, reader_of
from kcache.adapters.aio.sessions import SessionView, lift_limit
from kcache.transport.backend import Backend, Failure, Route
from kcache.transport.messages import Request, Response, Stream

# Kubernetes compresses a watch as a series of gzip members. Older aiohttp stops after the first.
_READS_GZIP_MEMBERS = tuple(map(int, aiohttp.__version__.split(".")[:2])) >= (3, 14)

_TIMEOUT_ERRORS = {
    "total": TimeoutError,
    "connect": aiohttp.ConnectionTimeoutError,
    "read": aiohttp.SocketTimeoutError,
}


class AiohttpBackend(Backend):
    """Sends through a library's REST client, which knows the program's proxy and TLS settings."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def classify(self, error: Exception) -> Failure | None:
        if isinstance(error, TimeoutError):
            return "timeout"
        refused = aiohttp.ClientSSLError | aiohttp.ServerFingerprintMismatch
        if isinstance(error, refused) or _is_tls_alert(error.__cause__):
            return "tls"
        if isinstance(error, aiohttp.ClientConnectorError):
            return "not_sent"
        lost = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError
        return "cut" if isinstance(error, lost) else None

    def timeout_error(self, limit: Literal["total", "connect", "read"], message: str) -> Exception:
        return _TIMEOUT_ERRORS[limit](message)

    async def _attempt(
        self,
        rest_client: Any,
        request: Request,
        headers: Mapping[str, str],
        *,
        connector: aiohttp.BaseConnector | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> Response:
        """`headers` are all that is sent. `connector` and `tls` replace the session's own."""
        session = self._library.session(rest_client)
        if isinstance(session, aiohttp.ClientSession):
            connector = connector or session.connector
            rest_client = copy.copy(rest_client)
            rest_client.pool_manager = SessionView(session, connector, ssl=tls)
        headers = CIMultiDict(headers)
        if request.streaming and not _READS_GZIP_MEMBERS:
            headers.setdefault("Accept-Encoding", "identity")
        restore_limit = lift_limit(connector if request.streaming else None)
        connection = None
        try:
            native = await self._library.send(rest_client, request, headers)
            connection = native.connection
        finally:
            if connection is None:
                restore_limit()
            else:
                connection.add_callback(restore_limit)
        return Response(native.status, native.headers, stream=_Body(native), native=native)


def route_of(configuration: Any) -> Route:
    host = str(configuration.host).rstrip("/")
    return Route(
        host, configuration.tls_server_name, configuration.proxy, configuration.ssl_ca_cert
    )


class _Body(Stream):
    """The body of an aiohttp response."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._rewound = False

    async def read(self) -> bytes:
        return await self._response.content.readany()

    def close(self) -> None:
        if self._rewound:
            return
        # A polite TLS close would wait for a peer that may be gone.
        connection = self._response.connection
        if connection is not None and connection.transport is not None:
            connection.transport.abort()
        self._response.close()

    def rewind(self, body: bytes) -> None:
        self._rewound = True
        self._response.content = reader_of(body)

    def tap(self, listener: Callable[[bytes], None]) -> None:
        source = self._response.content

        async def read() -> bytes:
            if chunk := await source.readany():
                listener(chunk)
            return chunk

        self._response.content = PullingReader(read, source.set_exception)


def _is_tls_alert(error: BaseException | None) -> bool:
    """Under TLS 1.3 a server refuses a client's certificate only after the handshake."""
    reason = str(getattr(error, "reason", ""))
    return isinstance(error, ssl.SSLError) and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason)
