"""The proxy's HTTP side: admits a request, hands it to the engine, and relays the answer."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import unquote

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from kcache.clients.async_owner import SessionBackend
from kcache.engine.answers import failure
from kcache.errors import Error, RequestTimeoutError
from kcache.objects.paths import parse_path
from kcache.proxy.documents import Documents
from kcache.proxy.replies import OF_ONE_HOP, Memory, relay
from kcache.proxy.reviews import is_review_of, review
from kcache.proxy.upgrades import tunnel
from kcache.transport.messages import Request, Verbatim

MOST_CONNECTIONS = 4096
MOST_HEADER_BYTES = 64 * 1024
# The apiserver takes 3 MiB. The rest is for bodies that it passes on to a pod or a service.
MOST_BODY_BYTES = 16 * 1024 * 1024
# Any user of the machine can connect, and must not use up the connections without the token.
SECONDS_TO_SHOW_TOKEN = 30.0

_BINARY = ("application/vnd.kubernetes.protobuf", "application/cbor")


class Proxy:
    """Serves those who have the token, as the backend's user and on the backend's server."""

    def __init__(self, backend: SessionBackend, token: str) -> None:
        self._backend = backend
        self._token = token
        self._authorization = f"Bearer {token}".encode()
        self._documents = Documents(backend.engine)
        self._memory = Memory()
        self._server = _Server(self._handle)

    @contextlib.asynccontextmanager
    async def listening(self, tls: ssl.SSLContext) -> AsyncIterator[str]:
        """Gives the proxy's URL."""
        server = self._server
        listener = await asyncio.get_running_loop().create_server(
            server,
            "127.0.0.1",
            0,
            ssl=tls,
            ssl_handshake_timeout=SECONDS_TO_SHOW_TOKEN,
            backlog=1024,
        )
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
            return _failure(401, "Unauthorized", "Unauthorized")
        self._server.lift_deadline(incoming.protocol)
        try:
            request = await self._read(incoming)
            if request.header("Upgrade") is not None:
                return await tunnel(incoming, request, self._backend)
            if is_review_of(self._token, request):
                return await relay(incoming, await review(request, self._backend))
            with self._memory.share() as share:
                request.may_hold = share.try_to_hold if request.is_read else None
                response = await self._documents.answer(request, self._backend)
                share.hold(len(response.body or b"") or share.size)
                return await relay(incoming, response, is_decoded=not request.is_relayed)
        except web.HTTPException as refusal:
            return _failure(refusal.status, "BadRequest", f"kcache run: {refusal.text}")
        except Exception as error:
            if not isinstance(error, Error) and self._backend.classify(error) is None:
                raise
            # Only kcache's own errors are known to quote no header.
            cause = error if isinstance(error, Error) else type(error).__name__
            status = 504 if isinstance(error, RequestTimeoutError | TimeoutError) else 502
            return _failure(status, "", f"kcache run cannot reach the server: {cause}")

    async def _read(self, incoming: web.BaseRequest) -> Request:
        """Only the path and the query of its target count, so it can name no other server."""
        url = incoming.rel_url
        # Behind a gateway, the server's URL has a path of its own, which `..` would leave.
        segments = unquote(url.raw_path).split("/")
        if not url.raw_path.startswith("/") or ".." in segments:
            raise web.HTTPBadRequest(text="the path must begin with / and have no ..")
        body = b""
        if incoming.body_exists:
            if incoming.headers.get("Expect", "").lower() == "100-continue":
                await incoming.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = await incoming.clone(client_max_size=MOST_BODY_BYTES).read()
        headers = [each for each in incoming.headers.items() if each[0].lower() not in OF_ONE_HOP]
        request = Request(
            method=incoming.method,
            url=self._backend.host + url.raw_path,
            target=parse_path(url.raw_path),
            # The server's own time limit has no bearing on an answer from a cache.
            query=[each for each in url.query.items() if each[0] != "timeout"],
            body=body or None,
            body_size=len(body),
            buffered=False,
            accepts_gzip="gzip" in incoming.headers.get("Accept-Encoding", ""),
        )
        with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            request.body = msgspec.json.decode(body) if body else None
        outgoing = CIMultiDict(headers)
        if request.is_relayed and "Accept-Encoding" in incoming.headers:
            outgoing["Accept-Encoding"] = incoming.headers["Accept-Encoding"]
        # The engine must see each write, and a server may always decline to upgrade.
        if request.may_store:
            outgoing.popall("Upgrade", None)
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


class _Server(web.Server):
    """Keeps the connections within their limits."""

    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        super().__init__(
            handle,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            max_line_size=MOST_HEADER_BYTES,
            max_field_size=MOST_HEADER_BYTES,
        )
        self._deadlines: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        loop = asyncio.get_running_loop()
        self._deadlines[handler] = loop.call_later(SECONDS_TO_SHOW_TOKEN, transport.abort)
        if len(self.connections) > MOST_CONNECTIONS:
            transport.abort()

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        self.lift_deadline(handler)
        super().connection_lost(handler, exc)

    def lift_deadline(self, handler: web.RequestHandler) -> None:
        if (deadline := self._deadlines.pop(handler, None)) is not None:
            deadline.cancel()


def _failure(status: int, reason: str, message: str) -> web.Response:
    body = failure(status, reason, message).body
    return web.Response(status=status, body=body, content_type="application/json")


def _preferring_json(accept: str) -> str:
    """Without the binary choices, if the client takes JSON too. Only that can come from a cache."""
    kept = [each for each in accept.split(",") if not each.strip().startswith(_BINARY)]
    return ",".join(kept).strip() or accept
