"""Every private name of aiohttp's that kcache uses, each with the reason."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import socket
import ssl
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, cast

import aiohttp
from aiohttp import client
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict

from kcache.config.proxies import proxy_from_environment
from kcache.host.hooks import are_known

# With no socket to pause, this only bounds the length of a line, and a whole list is one line.
_NO_LIMIT = 2**31

# What a session keeps, and has no public way to ask for. Each can change who a request is from.


def tls_of(session: aiohttp.ClientSession) -> Any:
    """The `ssl` argument of its connector: a context, a bool or a fingerprint."""
    return getattr(session.connector, "_ssl", True)


def default_proxy_of(session: aiohttp.ClientSession) -> Any:
    return session._default_proxy


def has_stock_route(session: aiohttp.ClientSession) -> bool:
    """Whether another session, given the same URL, TLS settings and proxy, gets to that server."""
    connector = session.connector
    return (
        isinstance(connector, aiohttp.TCPConnector)
        and are_known([type(connector), type(connector._resolver)], "aiohttp.")
        and getattr(connector, "_socket_factory", None) is None
    )


def has_hooks(session: aiohttp.ClientSession) -> bool:
    """Whether code of the program's sees a request between the session and the wire."""
    kind, request = type(session), session._request_class
    hooks = [
        *(kind, session.request, session._request, request, request.send, request.__init__),
        *(getattr(session, "_middlewares", None) or ()),
        *(hook for trace in session.trace_configs for hook in trace.on_request_start),
        *(hook for trace in session.trace_configs for hook in trace.on_request_headers_sent),
    ]
    return not are_known(hooks, "aiohttp.")


def is_here(session: aiohttp.ClientSession) -> bool:
    """Whether it is of the running loop. If not, the program must get aiohttp's own error."""
    return session._loop is asyncio.get_running_loop()


# `session.request` and `ws_connect` give something that is awaited or entered, of private classes.


def request_context(work: Coroutine[Any, Any, aiohttp.ClientResponse]) -> Any:
    return client._RequestContextManager(work)


def websocket_context(work: Coroutine[Any, Any, Any]) -> Any:
    return client._WSRequestContextManager(work)


# These settings exist only for a whole session, and kcache must not change the program's.


@contextlib.contextmanager
def _copy_of(session: aiohttp.ClientSession) -> Iterator[aiohttp.ClientSession]:
    twin = copy.copy(session)
    try:
        twin._trust_env = False
        yield twin
    finally:
        twin.detach()  # Or the copy would warn that it was never closed.


@contextlib.contextmanager
def as_kubectl(
    session: aiohttp.ClientSession, url: str, options: dict[str, Any]
) -> Iterator[aiohttp.ClientSession]:
    """The session for one request, with kubectl's defaults. It may add a proxy to `options`.

    aiohttp would replay a PUT or DELETE whose connection drops, look for a login in ~/.netrc, and
    read proxy variables by rules of its own.
    """
    with _copy_of(session) as twin:
        twin._retry_connection = False
        asks_environment = session.trust_env and not (options.get("proxy") or twin._default_proxy)
        if asks_environment and (proxy := proxy_from_environment(url)):
            options["proxy"], options["proxy_headers"] = proxy.url, proxy_headers(proxy.login)
            # Or the proxy would be sent the session's headers, a token among them.
            options["headers"] = twin._prepare_headers(options.get("headers"))
            twin._default_headers = CIMultiDict()
        yield twin


def proxy_headers(login: str | None) -> dict[str, str] | None:
    # aiohttp renames this header to Proxy-Authorization, for tunnels and plain requests alike.
    return {"Authorization": login} if login else None


def lift_limit(connector: Any) -> Callable[[], None]:
    """Allow one more connection, until the returned function is called.

    A watch holds its connection for minutes, and enough of them would starve all other requests.
    """
    limits = [name for name in ("_limit", "_limit_per_host") if getattr(connector, name, 0)]

    def change(by: int) -> None:
        for name in limits:
            setattr(connector, name, getattr(connector, name) + by)

    change(1)
    return lambda: change(-1)


# A real `ClientResponse` comes only from a connector, whose extension point has a private name.


async def request_from(
    reply: bytes | socket.socket, session: aiohttp.ClientSession, url: str, **options: Any
) -> aiohttp.ClientResponse:
    """Make a GET whose reply is these bytes of HTTP, or comes from this socket."""
    with _copy_of(session) as twin:
        twin._connector, twin._default_proxy = _LocalConnector(reply), None
        twin._request_class = aiohttp.ClientRequest
        return await twin.request("GET", url, **options)


class _LocalConnector(aiohttp.BaseConnector):
    """Makes one connection, to the engine."""

    def __init__(self, reply: bytes | socket.socket) -> None:
        super().__init__(force_close=True, limit=0)
        self._reply = reply

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> ResponseHandler:
        loop = asyncio.get_running_loop()
        handler = ResponseHandler(loop)
        if isinstance(self._reply, bytes):
            handler.connection_made(_NoTransport())
            handler.data_received(self._reply)
        else:
            await loop.create_connection(lambda: handler, sock=self._reply)
        return handler


class _NoTransport(asyncio.Transport):
    """Swallows a request whose reply is already at hand."""

    def is_closing(self) -> bool:
        return False

    def close(self, *ignored: object) -> None:
        pass

    abort = write = writelines = pause_reading = resume_reading = close  # type: ignore[assignment]


# Nothing public lets a SOCKS proxy open a session's sockets.

OpenSocket = Callable[[str, int, float | None], Awaitable[socket.socket]]


def connect_through(session: aiohttp.ClientSession, open_socket: OpenSocket) -> None:
    """Call before the session's first request."""
    limit = cast(aiohttp.BaseConnector, session.connector).limit
    session._connector = _SocksConnector(open_socket, limit=limit, ssl=tls_of(session))
    session._trust_env = False


class _SocksConnector(aiohttp.TCPConnector):
    """Has the proxy open each socket. TLS and the kinds of error stay aiohttp's own.

    The connector of aiohttp-socks would drop `tls-server-name`, and raise errors of its own.
    """

    def __init__(self, open_socket: OpenSocket, **options: Any) -> None:
        super().__init__(resolver=_ProxyResolves(), **options)
        self._open_socket = open_socket

    async def _wrap_create_connection(  # type: ignore[override]
        self, factory: Any, *, req: Any, timeout: Any, **options: Any
    ) -> Any:
        try:
            tunnel = await self._open_socket(req.url.raw_host, req.port, timeout.sock_connect)
            tls: Any = {name: options.get(name) for name in ("ssl", "server_hostname")}
            return await asyncio.get_running_loop().create_connection(factory, sock=tunnel, **tls)
        except ssl.CertificateError as error:
            raise aiohttp.ClientConnectorCertificateError(req.connection_key, error) from error
        except ssl.SSLError as error:
            raise aiohttp.ClientConnectorSSLError(req.connection_key, error) from error
        except OSError as error:
            cause = OSError(error.errno, f"through the SOCKS proxy: {error}")
            raise aiohttp.ClientProxyConnectionError(req.connection_key, cause) from error


class _ProxyResolves(AbstractResolver):
    """Looks nothing up: as with kubectl, the server's name may be known only behind the proxy."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [ResolveResult(hostname=host, host=host, port=port, family=family, proto=0, flags=0)]

    async def close(self) -> None:
        pass


# A `StreamReader` has no public way to be refilled or tapped.


class _NoProtocol:
    """Stands in for the protocol whose flow a StreamReader controls."""

    connected = True
    _reading_paused = False

    def pause_reading(self, *arguments: Any, **options: Any) -> None:
        pass

    resume_reading = pause_reading


def reader_of(body: bytes) -> aiohttp.StreamReader:
    loop = asyncio.get_running_loop()
    reader = aiohttp.StreamReader(cast(Any, _NoProtocol()), _NO_LIMIT, loop=loop)
    reader.feed_data(body)
    reader.feed_eof()
    return reader


class TappedReader(aiohttp.StreamReader):
    """Passes on another reader's bytes, and shows each chunk to a listener first."""

    def __init__(self, source: aiohttp.StreamReader, listener: Callable[[bytes], None]) -> None:
        super().__init__(cast(Any, _NoProtocol()), _NO_LIMIT, loop=asyncio.get_running_loop())
        self._source = source
        self._listener = listener

    def set_exception(self, error: Any, *cause: Any) -> None:
        super().set_exception(error, *cause)
        self._source.set_exception(error)

    async def _wait(self, func_name: str) -> None:
        """Every way of reading calls this when the buffer is empty."""
        if chunk := await self._source.readany():
            self._listener(chunk)
            self.feed_data(chunk)
        else:
            self.feed_eof()


# A connector forgets the socket of a cancelled request, so nothing public can close it.


class Sockets:
    """Keeps hold of a connector's sockets, so that none outlives its client.

    aiohttp ends a cancelled or timed-out request with a polite TLS close. That waits up to 30 s
    for a peer that may be gone, even after the session has closed.
    """

    def __init__(self) -> None:
        # Weak, as the handler of a proxy's tunnel is replaced without being told.
        self._handlers: weakref.WeakSet[_Handler] = weakref.WeakSet()

    def follow(self, connector: Any) -> None:
        """Note each connection that a connector makes from now on."""
        if getattr(getattr(connector, "_factory", None), "func", None) is ResponseHandler:
            connector._factory = self._make_handler

    def abort(self) -> None:
        for handler in list(self._handlers):
            if handler.socket is not None:
                with contextlib.suppress(AttributeError):  # From a TLS transport closed twice.
                    handler.socket.abort()

    def _make_handler(self) -> _Handler:
        self._handlers.add(handler := _Handler(asyncio.get_running_loop()))
        return handler


class _Handler(ResponseHandler):
    """aiohttp's protocol for one connection, which also remembers its socket and latest body."""

    socket: asyncio.Transport | None = None
    """Unlike `transport`, kept until it has really closed."""
    _body: aiohttp.StreamReader | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def connection_lost(self, error: BaseException | None) -> None:
        self.socket = None
        super().connection_lost(error)
        # Closing a session drops its connections, and would leave their readers waiting for ever.
        body, self._body = self._body, None
        if body is not None and not body.is_eof() and body.exception() is None:
            body.set_exception(aiohttp.ClientConnectionError("Connection closed"))

    def feed_data(self, message_and_body: Any, *size: Any) -> None:
        self._body = message_and_body[1]
        super().feed_data(message_and_body, *size)
