"""The seam of the synchronous `kubernetes` client, which sends with urllib3."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import http.client
import io
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, cast

import urllib3
from urllib3 import HTTPResponse, PoolManager, ProxyManager, Retry, exceptions
from urllib3.connection import HTTPConnection
from urllib3.util.ssl_ import resolve_cert_reqs

from kcache.clients import repairs
from kcache.clients.seam import Exchange, Owner, Seen, Shim, intercepted
from kcache.errors import RequestTimeoutError
from kcache.host.hooks import are_known
from kcache.processes.tree import TreeProxy
from kcache.transport.backend import Failure
from kcache.transport.identity import Endpoint, Tls
from kcache.transport.loopback import as_http
from kcache.transport.messages import Request, Response, write_guard
from kcache.transport.timeouts import Timeouts

_UNDERSTOOD = {"headers", "body", "fields", "timeout", "preload_content", "retries"}
# A pool with any other setting reaches its server in a way that kcache's own session cannot copy.
_SETTINGS = {
    *("cert_reqs", "ca_certs", "ca_cert_data", "cert_file", "key_file", "ssl_context"),
    *("assert_hostname", "server_hostname", "maxsize", "block", "retries", "timeout"),
    *("socket_options", "blocksize", "_proxy", "_proxy_headers", "_proxy_config"),
}
_WAYS_TO_READ = ("read", "read1")


class _UsualRetries(Retry):
    """urllib3's default, but it leaves a 429 to the throttle, and does not sleep on it unseen."""

    RETRY_AFTER_STATUS_CODES = Retry.RETRY_AFTER_STATUS_CODES - {429}


_USUAL_RETRIES = _UsualRetries(Retry.DEFAULT.total)
# urllib3 still follows redirects, and wraps its errors in MaxRetryError, which programs catch.
_ONE_ATTEMPT = Retry(
    total=None, connect=0, read=0, other=0, redirect=3, respect_retry_after_header=False
)

_in_call = contextvars.ContextVar("kcache.in_call", default=False)


def _call(
    shim: PoolShim, stock: Any, /, method: str, url: str, *arguments: Any, **options: Any
) -> Any:
    owner, manager = shim._self_owner, shim.__wrapped__
    if shim._self_process != os.getpid():
        manager.clear()  # Two processes on one connection get each other's replies.
        shim._self_process = os.getpid()
    send = functools.partial(stock, method, url, *arguments)
    if str(method).upper() != "GET":
        write_guard.get()()  # Here too, since the call may go out without the engine.
    if owner.closed or not isinstance(url, str):
        return send(**options)
    exchange = PoolExchange(manager, send, method, url, options, not arguments, owner.host)
    # A call from a signal handler must not wait for the call that it has interrupted.
    is_nested = _in_call.get()
    exchange.request.throttled = not is_nested
    try:
        _in_call.set(True)
        response = owner.answer(exchange)
    except RequestTimeoutError as error:
        raise exchange.timeout_error(error) from error.__cause__
    finally:
        _in_call.set(is_nested)
    if response is None and (response := exchange.reply) is None:
        if (on_proxy := exchange.rerouted(url)) is not None:
            pool = manager if on_proxy == url else _pool_for(exchange.proxy, os.getpid())
            send = functools.partial(getattr(pool, stock.__name__), method, on_proxy, *arguments)
            options["headers"] = exchange.headers
        with exchange.bypassing_engine():
            return send(**options)
    return exchange.result(response, owner)


class PoolShim(Shim):
    """Stands in for a `PoolManager`."""

    stands_for = PoolManager
    request, urlopen = intercepted("request", _call), intercepted("urlopen", _call)

    def __init__(self, real: PoolManager, owner: Owner, rest_client: Any) -> None:
        super().__init__(real, owner, rest_client)
        self._self_process = os.getpid()


class PoolExchange(Exchange):
    """One call of a `PoolManager`."""

    def __init__(
        self,
        manager: PoolManager,
        send: Callable[..., Any],
        method: str,
        url: str,
        options: dict[str, Any],
        has_only_options: bool,
        host: str | None,
    ) -> None:
        self._manager = manager
        self._send = send
        self._url = url
        self._options = options
        self._preloads = options.get("preload_content", True)
        # For these methods, urllib3 takes `fields` for the query and not for a form.
        fields = options.get("fields") if method.upper() in ("GET", "HEAD", "DELETE") else None
        headers = options.get("headers")
        super().__init__(
            method,
            url,
            query=fields.items() if isinstance(fields, dict) else fields or (),
            headers=manager.headers if headers is None else headers,
            body=options.get("body"),
            timeouts=_timeouts(options.get("timeout")),
            is_understood=has_only_options and _UNDERSTOOD.issuperset(options),
            host=host,
        )
        self._keeps_retries = "retries" in options or "retries" in manager.connection_pool_kw
        if self._keeps_retries:
            self.request.retries = 0
        if has_hooks(manager):
            self._keeps_retries = True
            self.note_hooks()

    @property
    def endpoint(self) -> Endpoint:
        return endpoint_of(self._manager, self.host)

    def attempt(self, request: Request) -> Response | Exception:
        self.reply = None
        try:
            native = self._send(**self._options_for(request))
            if not issubclass(type(native), HTTPResponse):  # A mock's; its meaning is unknown.
                self.reply = Response(0, {}, body=b"", native=native)
                return self.reply
            body = None
            if self._preloads:
                body = native.data
            elif request.wants_body(native.status):
                body = native.read(decode_content=True)
        except exceptions.HTTPError as error:
            if self.leaves_retries_to_engine:
                return error
            raise
        attempts = 1 + len(native.retries.history if native.retries else ())
        self.reply = Response(
            native.status, native.headers, body=body, native=native, attempts=attempts
        )
        return self.reply

    def classify(self, error: Exception) -> Failure | None:
        cause: object = error.reason if isinstance(error, exceptions.MaxRetryError) else error
        if isinstance(cause, exceptions.SSLError):
            # urllib3 also reports a connection that is lost in the middle of TLS this way.
            lost = isinstance(cause.args[0], ssl.SSLEOFError | ssl.SSLSyscallError)
            return "cut" if lost else "tls"
        if isinstance(cause, exceptions.NewConnectionError | exceptions.ProxyError):
            return "not_sent"
        if isinstance(cause, exceptions.TimeoutError):
            return "timeout"
        return "cut" if isinstance(cause, exceptions.ProtocolError) else None

    def timeout_error(self, error: RequestTimeoutError) -> Exception:
        pool: Any = self.host
        timeout: Exception = exceptions.ReadTimeoutError(pool, self._url, str(error))
        if error.limit == "connect":
            timeout = exceptions.ConnectTimeoutError(str(error))
        if self.request.method not in Retry.DEFAULT_ALLOWED_METHODS:
            return timeout
        return exceptions.MaxRetryError(pool, self._url, timeout)

    def result(self, response: Response, owner: Owner) -> Any:
        """The urllib3 response that the program gets."""
        native, is_log = response.native, repairs.is_log(self.request)
        if response.status == 0:
            return native
        if is_log and self._preloads and owner.client is not None:
            response.body, native = repairs.log_text(response.body or b"").encode(), None
        if response.connection is not None:
            native = self._from_socket(response.connection)
        elif native is None or (response.body is not None and not self._preloads):
            native = self._from_memory(response)
        elif response.on_chunk is not None and not self._preloads:
            _tap(native, response.on_chunk, owner)
        native.kcache_seen = Seen(is_log, response.connection and owner.client)
        return native

    def _options_for(self, request: Request) -> dict[str, Any]:
        options = dict(self._options)
        if "headers" in options:
            options["headers"] = self.headers
        if "body" in options:
            options["body"] = self.body
        if not self._keeps_retries:
            options["retries"] = _ONE_ATTEMPT if self.leaves_retries_to_engine else _USUAL_RETRIES
        # urllib3's own total limits each attempt, so it gets what the engine's waits have left.
        if request.timeouts.total is not None:
            options["timeout"] = urllib3.Timeout(total=request.timeouts.total)
        return options

    def _from_memory(self, response: Response) -> HTTPResponse:
        # The response's finalizer fails if a signal has left it half made, or if its file is older
        # and so was finalized first. Hence `makefile` is no Python function, and gives no file.
        no_socket: Any = SimpleNamespace(makefile={}.get)
        parsed = http.client.HTTPResponse(no_socket, method=self.request.method)
        parsed.fp = cast(Any, io.BytesIO(as_http(response)))
        parsed.begin()
        return HTTPResponse(
            parsed,
            parsed.getheaders(),  # type: ignore[arg-type]
            parsed.status,
            version=11,
            reason=getattr(response.native, "reason", parsed.reason),
            preload_content=self._preloads,
            original_response=parsed,
            retries=getattr(response.native, "retries", _USUAL_RETRIES),
            request_url=self._url,
        )

    def _from_socket(self, connection: socket.socket) -> HTTPResponse:
        """Ask the engine for a served watch, as urllib3 would ask the server."""
        # Made anew, since under gevent a socket belongs to the thread that made it.
        local = socket.socket(fileno=connection.detach())
        options = {"timeout": self._options.get("timeout"), "preload_content": self._preloads}
        address = urllib3.util.parse_url(self.host)
        with urllib3.HTTPConnectionPool(address.host or "", address.port, peer=local) as pool:
            pool.ConnectionCls = _LocalConnection
            path = self._url.removeprefix(self.host)
            return cast(HTTPResponse, pool.urlopen("GET", path, retries=False, **options))


class _LocalConnection(HTTPConnection):
    """A connection to the engine, over a socket that is already connected."""

    def __init__(self, *, peer: socket.socket, **options: Any) -> None:
        super().__init__(**options)
        self.sock = peer

    def connect(self) -> None:
        raise ConnectionResetError("the engine has ended the watch")


@functools.lru_cache(maxsize=1)
def _pool_for(proxy: TreeProxy, process: int) -> PoolManager:
    return PoolManager(ssl_context=ssl.create_default_context(cadata=proxy.authority), maxsize=32)


def endpoint_of(manager: PoolManager, host: str) -> Endpoint:
    settings = manager.connection_pool_kw
    name, proxy = settings.get("assert_hostname"), manager.proxy
    tls = Tls()
    if host.startswith("https"):
        # urllib3 reads the files for each new connection, so it is their content now that counts.
        tls = Tls.from_files(
            *map(settings.get, ("ca_certs", "cert_file", "key_file")),
            inline_authority=settings.get("ca_cert_data"),
            verify=resolve_cert_reqs(settings.get("cert_reqs")) != ssl.CERT_NONE,
            check_hostname=name is not False,
            context=settings.get("ssl_context"),
        )
    headers = getattr(manager, "proxy_headers", None) or {}
    server_name = settings.get("server_hostname") or name or None
    # `proxy_url` is where a SOCKS manager has it.
    url = getattr(manager, "proxy_url", proxy and str(proxy))
    return Endpoint(host, server_name, url, tuple(headers.items()), tls)


def has_hooks(manager: PoolManager) -> bool:
    """Whether code or settings of the program's stand between the pool and the wire."""
    settings = (name for name, value in manager.connection_pool_kw.items() if value is not None)
    if not (type(manager) in (PoolManager, ProxyManager) and _SETTINGS.issuperset(settings)):
        return True
    pool: Any
    hooks: list[object] = [manager.request, manager.urlopen, manager.connection_from_host]
    for pool in manager.pool_classes_by_scheme.values():
        kind: Any = pool.ConnectionCls
        hooks += [pool, pool.urlopen, kind, kind.request, kind.putrequest, kind.putheader]
        hooks += [kind.endheaders, kind.send, kind.getresponse]
    return not are_known(hooks, "urllib3.", "http.client")


def _timeouts(timeout: Any) -> Timeouts:
    if not isinstance(timeout, urllib3.Timeout):
        return Timeouts.parse((timeout, timeout))
    if timeout.total is not None:
        return Timeouts.parse(timeout.total)
    return Timeouts.parse((timeout.connect_timeout, timeout.read_timeout))


def _tap(native: HTTPResponse, listener: Callable[[bytes], None], owner: Owner) -> None:
    """Show a live watch's bytes to the engine. All ways to read a response end in these three."""

    def show(chunk: bytes) -> bytes:
        if chunk:
            owner.post(functools.partial(listener, chunk))
        return chunk

    def tapped(read: Callable[..., bytes]) -> Callable[..., bytes]:
        return lambda *arguments, **options: show(read(*arguments, **options))

    def read_chunked(*arguments: Any, **options: Any) -> Iterator[bytes]:
        with contextlib.closing(HTTPResponse.read_chunked(native, *arguments, **options)) as chunks:
            yield from map(show, chunks)

    replaced = {n: tapped(getattr(native, n)) for n in _WAYS_TO_READ if hasattr(native, n)}
    vars(native).update(replaced, read_chunked=read_chunked)
