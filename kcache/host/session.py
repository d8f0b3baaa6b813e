"""Sends kcache's own lists, watches and questions over aiohttp, and reads what failures mean."""

from __future__ import annotations

import asyncio
import contextlib
import encodings.idna  # noqa: F401 (or the first lookup of a name would import it, unguarded)
import io
import socket
import ssl
from dataclasses import replace
from typing import Any

import aiohttp
from cachetools import LRUCache
from multidict import CIMultiDict
from yarl import URL

from kcache.errors import ResponseTooLargeError, SyncError
from kcache.host.aiohttp_private import Sockets, as_kubectl, has_hooks, lift_limit
from kcache.host.socks import is_socks, route_through
from kcache.transport.backend import Failure
from kcache.transport.identity import Identity, Tls
from kcache.transport.messages import Request, Response, Stream
from kcache.transport.timeouts import Timeouts
from kcache.transport.traffic import Meter

# Kubernetes compresses a watch as a series of gzip members. Older aiohttp stops after the first.
READS_GZIP_MEMBERS = tuple(map(int, aiohttp.__version__.split(".")[:2])) >= (3, 14)
# A watch whose packets are dropped fails after 4 + 2 * 2 seconds. macOS has no TCP_KEEPIDLE.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPALIVE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 2}
# A reply that may stream is read whole up to this size, which a page of 500 pods stays under.
MOST_READ_AHEAD = 16 * 1024 * 1024


class Session:
    """The connections of an engine on the host. Each request says whom it is made as."""

    def __init__(self, *, avoids_hooks: bool) -> None:
        """With `avoids_hooks`, it sends nothing while aiohttp is under a mock or a recorder."""
        self._avoids_hooks = avoids_hooks
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}
        """By SOCKS proxy. Any other proxy is an option of each request."""
        self._contexts: LRUCache[Tls, ssl.SSLContext] = LRUCache(4)
        self._sockets = Sockets()

    async def send(self, request: Request, identity: Identity) -> Response:
        socks = identity.endpoint.proxy if is_socks(identity.endpoint.proxy) else None
        if socks is not None:
            identity = replace(identity, endpoint=replace(identity.endpoint, proxy=None))
        session = self._sessions.get(socks) or self._open(socks)
        if self._avoids_hooks and has_hooks(session):
            raise SyncError("the program has put code of its own into aiohttp")
        tls, context = identity.endpoint.tls, None
        if request.url.startswith("https") and (context := self._contexts.get(tls)) is None:
            loaded = await asyncio.to_thread(tls.load)
            context = self._contexts.setdefault(tls, loaded)
        return await send(session, request, identity, context)

    def classify(self, error: Exception) -> Failure | None:
        return classify(error)

    async def close(self) -> None:
        self._sockets.abort()  # First, so that closing the session waits for no peer.
        for session in list(self._sessions.values()):
            await session.close()

    def _open(self, socks: str | None) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, resolver=aiohttp.ThreadedResolver())
        session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        if socks is not None:
            route_through(session, socks)
        self._sockets.follow(session.connector)
        return self._sessions.setdefault(socks, session)


async def send(
    session: aiohttp.ClientSession, request: Request, identity: Identity, tls: ssl.SSLContext | None
) -> Response:
    """One attempt at a request of kcache's own. `tls` replaces the session's settings."""
    endpoint, headers = identity.endpoint, headers_of(request, identity)
    if request.streaming and not READS_GZIP_MEMBERS:
        headers.setdefault("Accept-Encoding", "identity")
    options: dict[str, Any] = {
        "headers": headers,
        "timeout": client_timeout(request.timeouts),
        "server_hostname": endpoint.tls_server_name,
        "proxy": endpoint.proxy,
        "proxy_headers": dict(endpoint.proxy_headers) or None,
        "raise_for_status": False,
        **({"ssl": tls} if tls else {}),
    }
    if request.verbatim is None:
        options["params"] = [(name, str(value)) for name, value in request.query]
        options["data" if isinstance(request.body, bytes) else "json"] = request.body
    else:
        options["data"] = request.verbatim.body or None
        options["skip_auto_headers"] = skipped = ["Accept", "Content-Type"]
        # kubernetes-asyncio's buffer would hold 4 MiB for each client that has stopped reading.
        options |= {"allow_redirects": False, "read_bufsize": 64 * 1024}
        if request.is_relayed:  # Its encoding is for the pod and the client to agree on.
            skipped.append("Accept-Encoding")
            options["auto_decompress"] = False
    native = await attempt(session, request.method, url_of(request), options, request.streaming)
    response = Response(
        native.status, native.headers, stream=(body := _Body(native, request.meter))
    )
    if request.wants_body(native.status):
        response.body = await body.read_all(request)
    if response.body is not None:
        response.stream = None
    elif native.connection is not None and native.connection.transport is not None:
        _keep_alive(native.connection.transport.get_extra_info("socket"))
    return response


def url_of(request: Request) -> URL:
    if request.verbatim is None:
        return URL(request.url)
    return URL(f"{request.url}?{request.verbatim.query}".removesuffix("?"), encoded=True)


def headers_of(request: Request, identity: Identity) -> CIMultiDict[str]:
    headers = CIMultiDict(request.verbatim.headers if request.verbatim else request.headers)
    # As in client-go, a request that names its own user does not get the configured groups.
    skipped = ("impersonate-",) if "Impersonate-User" in headers else ()
    headers.extend([(k.title(), v) for k, v in identity.headers if not k.startswith(skipped)])
    return headers


async def attempt(
    session: aiohttp.ClientSession,
    method: str,
    url: str | URL,
    options: dict[str, Any],
    is_long: bool,
) -> aiohttp.ClientResponse:
    """One request with kubectl's defaults. A long one does not count against the pool's size."""
    restore_limit, connection = lift_limit(session.connector if is_long else None), None
    try:
        with as_kubectl(session, str(url), options) as twin:
            native = await twin.request(method, url, **options)
        connection = native.connection
        return native
    finally:
        if connection is None:
            restore_limit()
        else:
            connection.add_callback(restore_limit)


def client_timeout(timeouts: Timeouts) -> aiohttp.ClientTimeout:
    total, connect, read = timeouts
    return aiohttp.ClientTimeout(total=total, connect=connect, sock_connect=connect, sock_read=read)


def classify(error: Exception) -> Failure | None:
    if isinstance(error, TimeoutError):
        return "timeout"
    refused = aiohttp.ClientSSLError | aiohttp.ServerFingerprintMismatch
    if isinstance(error, refused) or _is_tls_alert(error.__cause__):
        return "tls"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "not_sent"
    lost = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError
    return "cut" if isinstance(error, lost) else None


class _Body(Stream):
    """The body of an aiohttp response."""

    def __init__(self, response: aiohttp.ClientResponse, meter: Meter | None) -> None:
        self._response = response
        self._meter = meter
        self._counted = 0
        self._ahead: io.BytesIO | None = None

    async def read_all(self, request: Request) -> bytes | None:
        """None if the request has no room for it. `read` then starts from the beginning."""
        # Grown in place: joining the chunks would hold a large list twice over.
        buffer = io.BytesIO()
        may_hold = request.may_hold if self._response.status == 200 else None
        try:
            while chunk := await self.read():
                buffer.write(chunk)
                size = buffer.tell()
                if request.max_bytes is not None and size > request.max_bytes:
                    raise ResponseTooLargeError(
                        f"the reply to {request} is larger than the limit of"
                        f" {request.max_bytes} bytes"
                    )
                if may_hold is not None and (size > MOST_READ_AHEAD or not may_hold(size)):
                    buffer.seek(0)
                    self._ahead = buffer
                    return None
        except BaseException:
            self.close()
            raise
        return buffer.getvalue()

    async def read(self) -> bytes:
        if self._ahead is not None and (chunk := self._ahead.read(64 * 1024)):
            return chunk
        self._ahead = None
        content = self._response.content
        if content is aiohttp.EMPTY_PAYLOAD:
            return b""  # As for a 304. In older releases of aiohttp, that has no counts.
        chunk = await content.readany()
        # Older releases of aiohttp count only after decompressing, which errs on the safe side.
        before, self._counted = (
            self._counted,
            getattr(content, "total_raw_bytes", content.total_bytes),
        )
        if self._meter is not None and self._counted > before:
            self._meter(0, self._counted - before)
        return chunk

    def close(self) -> None:
        # A polite TLS close would wait for a peer that may be gone.
        connection = self._response.connection
        if connection is not None and connection.transport is not None:
            connection.transport.abort()
        self._response.close()


def _keep_alive(connection: socket.socket | None) -> None:
    with contextlib.suppress(OSError):  # It has closed already, or is not TCP.
        if connection is not None:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(vars(socket).__contains__, _KEEPALIVE):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])


def _is_tls_alert(error: BaseException | None) -> bool:
    """Under TLS 1.3 a server refuses a client's certificate only after the handshake."""
    reason = str(getattr(error, "reason", ""))
    return isinstance(error, ssl.SSLError) and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason)
