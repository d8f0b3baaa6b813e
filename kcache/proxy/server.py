"""The proxy's HTTP side: admits a request, hands it to the engine, and relays the answer."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import ssl
from collections.abc import AsyncIterator
from urllib.parse import unquote

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from kcache.clients.async_owner import SessionBackend
from kcache.engine.answers import failure
from kcache.errors import Error, RequestTimeoutError
from kcache.objects.paths import parse_path
from kcache.proxy.documents import Documents
from kcache.proxy.upgrades import tunnel
from kcache.transport.messages import Request, Response, Verbatim

MOST_CONNECTIONS = 4096
MOST_HEADER_BYTES = 64 * 1024
# The apiserver takes 3 MiB. The rest is for bodies that it passes on to a pod or a service.
MOST_BODY_BYTES = 16 * 1024 * 1024

# These describe one connection or its encoding, and the proxy has two connections.
_OF_ONE_HOP = frozenset(
    [
        *("accept-encoding", "authorization", "connection", "content-length", "expect", "host"),
        *("keep-alive", "proxy-authorization", "proxy-connection", "te", "transfer-encoding"),
    ]
)
_BINARY = ("application/vnd.kubernetes.protobuf", "application/cbor")


class Proxy:
    """Serves those who have the token, as the backend's user and on the backend's server."""

    def __init__(self, backend: SessionBackend, token: str) -> None:
        self._backend = backend
        self._authorization = f"Bearer {token}".encode()
        self._documents = Documents(backend.engine)

    @contextlib.asynccontextmanager
    async def listening(self, tls: ssl.SSLContext) -> AsyncIterator[str]:
        """Gives the proxy's URL."""
        server = web.Server(
            self._handle,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            max_line_size=MOST_HEADER_BYTES,
            max_field_size=MOST_HEADER_BYTES,
        )

        def accept() -> asyncio.Protocol:
            return server() if len(server.connections) < MOST_CONNECTIONS else _Refusal()

        loop = asyncio.get_running_loop()
        listener = await loop.create_server(accept, "127.0.0.1", 0, ssl=tls, backlog=1024)
        try:
            yield f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        finally:
            listener.close()
            for connection in server.connections:
                if connection.transport is not None:
                    connection.transport.abort()
            await server.shutdown(1)

    async def _handle(self, incoming: web.BaseRequest) -> web.StreamResponse:
        given = incoming.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            return await _relay(incoming, failure(401, "Unauthorized", "Unauthorized"))
        try:
            request = await self._read(incoming)
            if "Upgrade" in incoming.headers:
                return await tunnel(incoming, request, self._backend)
            response = await self._documents.answer(request, self._backend)
        except web.HTTPException as refusal:
            response = failure(refusal.status, "BadRequest", f"kcache run: {refusal.text}")
        except Exception as error:
            if not isinstance(error, Error) and self._backend.classify(error) is None:
                raise
            # Only kcache's own errors are known to quote no header.
            cause = error if isinstance(error, Error) else type(error).__name__
            status = 504 if isinstance(error, RequestTimeoutError | TimeoutError) else 502
            response = failure(status, "", f"kcache run cannot reach the server: {cause}")
        return await _relay(incoming, response)

    async def _read(self, incoming: web.BaseRequest) -> Request:
        """Only the path and the query of its target count, so it can name no other server."""
        url = incoming.rel_url
        # Behind a gateway, the server's URL has a path of its own, which `..` would leave.
        segments = unquote(url.raw_path).split("/")
        if not url.raw_path.startswith("/") or ".." in segments:
            raise web.HTTPBadRequest(text="the path must begin with / and have no ..")
        body = b""
        if incoming.body_exists:
            body = await incoming.clone(client_max_size=MOST_BODY_BYTES).read()
        headers = [each for each in incoming.headers.items() if each[0].lower() not in _OF_ONE_HOP]
        request = Request(
            method=incoming.method,
            url=self._backend.host + url.raw_path,
            target=parse_path(url.raw_path),
            # The server's own time limit has no bearing on an answer from a cache.
            query=[each for each in url.query.items() if each[0] != "timeout"],
            headers=dict(headers),
            body=body or None,
            body_size=len(body),
            buffered=False,
            accepts_gzip="gzip" in incoming.headers.get("Accept-Encoding", ""),
        )
        with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            request.body = msgspec.json.decode(body) if body else None
        outgoing = CIMultiDict(headers)
        if outgoing.get("Cache-Control") == "no-cache":  # As from `kcache.live()`.
            request.uncached = "bypassed"
        if request.is_read and request.target and not request.is_relayed and "Accept" in outgoing:
            outgoing["Accept"] = _preferring_json(outgoing["Accept"])
            request.headers = dict(outgoing)
        # A watch's `timeout` ends it, so that one is left to the server.
        if request.is_watch and "timeout" in url.query:
            request.query = list(url.query.items())
        request.verbatim = Verbatim(url.raw_query_string, outgoing, body)
        return request


class _Refusal(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def _preferring_json(accept: str) -> str:
    """Without the binary choices, if the client takes JSON too. Only that can come from a cache."""
    kept = [each for each in accept.split(",") if not each.strip().startswith(_BINARY)]
    return ",".join(kept).strip() or accept


async def _relay(incoming: web.BaseRequest, response: Response) -> web.StreamResponse:
    dropped = _OF_ONE_HOP | {"content-encoding"}
    headers = [each for each in response.headers.items() if each[0].lower() not in dropped]
    if response.stream is None:
        return web.Response(status=response.status, headers=headers, body=response.body)
    outgoing = web.StreamResponse(status=response.status, headers=headers)
    with contextlib.closing(response.stream) as stream:
        try:
            await outgoing.prepare(incoming)
            while chunk := await stream.read():
                if response.on_chunk is not None:
                    response.on_chunk(chunk)
                await outgoing.write(chunk)
        except Exception:
            # The client must see that the stream was cut, and not a clean end.
            if incoming.transport is not None:
                incoming.transport.abort()
    return outgoing
