"""The seam of kubernetes-asyncio and `kubernetes.aio`, which send with aiohttp."""

from __future__ import annotations

import functools
import ssl
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import helpers
from yarl import URL

from kcache.clients import repairs
from kcache.clients.seam import Exchange, Owner, Seen, Shim, intercepted, unwrapped
from kcache.errors import RequestTimeoutError
from kcache.host import aiohttp_private as private
from kcache.host.session import classify, client_timeout
from kcache.processes.tree import TreeProxy
from kcache.transport.backend import Failure
from kcache.transport.identity import Endpoint, Identity, Tls
from kcache.transport.loopback import as_http
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts

Send = Callable[..., Awaitable[aiohttp.ClientResponse]]
"""Makes the call with the options that it is given."""

# What `kubernetes.aio` 37 passes for a call without a timeout. It goes on to limit each attempt.
_LIBRARY_DEFAULT = 300
_UNDERSTOOD = {
    *("headers", "data", "timeout", "proxy", "proxy_headers", "server_hostname"),
    "trace_request_ctx",  # From the retrying client of `kubernetes.aio`.
}
_TIMEOUT_ERRORS = {
    "total": TimeoutError,
    "connect": aiohttp.ConnectionTimeoutError,
    "read": aiohttp.SocketTimeoutError,
}


def _request(shim: SessionShim, stock: Any, /, method: str, url: Any, **options: Any) -> Any:
    owner, session = shim._self_owner, shim.__wrapped__
    # A kcache client has an error of its own for each of these.
    if owner.client is None and (owner.closed or session.closed or not private.is_here(session)):
        return stock(method, url, **options)
    return private.request_context(_call(shim, stock, method, url, options))


def _ws_connect(shim: SessionShim, stock: Any, /, url: Any, **options: Any) -> Any:
    return stock(url, **shim._self_route | options)


def _shorthand(method: str) -> property:
    def request(shim: SessionShim, stock: Any, /, url: Any, **options: Any) -> Any:
        return shim.request(method, url, **options)

    return intercepted(method.lower(), request)


async def _call(shim: SessionShim, stock: Any, method: str, url: Any, options: Any) -> Any:
    owner, send = shim._self_owner, functools.partial(stock, method, url)
    exchange = SessionExchange(shim, send, method, url, options)
    try:
        response = await owner.answer_async(exchange)
    except RequestTimeoutError as error:
        raise exchange.timeout_error(error) from error.__cause__
    if response is None and (response := exchange.reply) is None:
        if (on_proxy := exchange.rerouted(str(url))) is not None:
            send = functools.partial(stock, method, type(url)(on_proxy))
            tls = {"ssl": _context_for(exchange.proxy), "server_hostname": None, "proxy": None}
            options = options | tls | {"headers": exchange.headers}
        with exchange.bypassing_engine():
            return await send(**options)
    native = await exchange.result(response, owner)
    if response.connection is not None:
        shim._self_served.add(native)
    return native


class SessionShim(Shim):
    """Stands in for a `ClientSession`."""

    stands_for = aiohttp.ClientSession
    request = intercepted("request", _request)
    get, post, put, patch, delete = map(_shorthand, ("GET", "POST", "PUT", "PATCH", "DELETE"))
    ws_connect = intercepted("ws_connect", _ws_connect)

    def __init__(self, real: aiohttp.ClientSession, owner: Owner, rest_client: Any) -> None:
        super().__init__(real, owner, rest_client)
        self._self_served = weakref.WeakSet[aiohttp.ClientResponse]()
        self._self_route = route_of(rest_client)
        self._self_proxy = functools.lru_cache(maxsize=8)(_proxy_from_environment)

    async def close(self) -> None:
        """A session's watches end with it, even those that use none of its connections."""
        for response in list(self._self_served):
            response.close()
        await self.__wrapped__.close()

    async def __aenter__(self) -> SessionShim:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class SessionExchange(Exchange):
    """One call of a `ClientSession`."""

    encodings = "gzip, deflate"

    def __init__(
        self, shim: SessionShim, send: Send, method: str, url: Any, options: dict[str, Any]
    ) -> None:
        self.session: aiohttp.ClientSession = shim.__wrapped__
        self.options = options
        self._shim = shim
        self._send = send
        self.url = url
        session = self.session
        super().__init__(
            method,
            str(url),
            headers=options.get("headers"),
            body=options.get("data"),
            timeouts=_timeouts(options.get("timeout")),
            is_understood=_UNDERSTOOD.issuperset(options),
            host=shim._self_owner.host,
        )
        # What the session adds counts too, unless the call has a header of that name.
        named = {name.lower() for name in self.headers}
        self.added = [each for each in session.headers.items() if each[0].lower() not in named]
        self.request.headers |= {k: v for k, v in self.added if k.lower() != "authorization"}
        if len(session.cookie_jar):
            self.request.headers.setdefault("Cookie", "")
        configuration = shim._self_configuration
        if any(getattr(configuration, name, None) for name in ("retries", "client_go_retries")):
            self.request.retries = 0
        # A kcache client sends its own lists through the same connector, wherever that leads.
        is_installed = shim._self_owner.client is None
        has_route = not is_installed or private.has_stock_route(session)
        if private.has_hooks(session) or session.auth or not has_route:
            self.note_hooks(may_retry=not is_installed)

    @property
    def endpoint(self) -> Endpoint:
        session, options = self.session, self.options
        proxy = options.get("proxy") or private.default_proxy_of(session)
        headers = tuple(dict(options.get("proxy_headers") or ()).items())
        if not proxy and session.trust_env:
            proxy = self._shim._self_proxy(self.host)
        tls = tls_of(session) if self.host.startswith("https") else Tls()
        return Endpoint(
            self.host, options.get("server_hostname"), proxy and str(proxy), headers, tls
        )

    @property
    def identity(self) -> Identity:
        return Identity.of(self.endpoint, [*self.headers.items(), *self.added])

    async def attempt(self, request: Request) -> Response:
        return await self.attempt_with(self._send, request)

    async def attempt_with(self, send: Send, request: Request) -> Response:
        self.reply = None
        native = await send(**self._options_for(request))
        if not issubclass(type(native), aiohttp.ClientResponse):  # A mock's; it may mean anything.
            self.reply = Response(0, {}, body=b"", native=native)
            return self.reply
        body = None
        if request.wants_body(native.status):
            try:
                body = await native.content.read()
            except BaseException:
                native.close()
                raise
            native.content = private.reader_of(body)
        self.reply = Response(native.status, native.headers, body=body, native=native)
        return self.reply

    def classify(self, error: Exception) -> Failure | None:
        return classify(error)

    def timeout_error(self, error: RequestTimeoutError) -> Exception:
        return _TIMEOUT_ERRORS[error.limit](str(error))

    async def result(self, response: Response, owner: Owner) -> Any:
        """The aiohttp response that the program gets."""
        native, listener = response.native, response.on_chunk
        if response.status == 0:
            return native
        if native is None:
            options = self._options_for(self.request)
            kept = {name: options[name] for name in ("headers", "timeout") if name in options}
            reply = response.connection or as_http(response)
            try:
                native = await private.request_from(reply, self.session, self.url, **kept)
            except BaseException:
                if response.connection is not None:
                    response.connection.close()
                raise
        elif listener is not None:
            native.content = private.TappedReader(
                native.content, lambda chunk: owner.post(functools.partial(listener, chunk))
            )
        native.kcache_seen = Seen(
            repairs.is_log(self.request), response.connection and owner.client
        )
        return native

    def _options_for(self, request: Request) -> dict[str, Any]:
        options = self.options | {"headers": self.headers}
        if "data" in options:
            options["data"] = self.body
        # A total gets what the engine's waits have left of it. aiohttp itself takes no pair.
        if request.timeouts.total is not None or isinstance(options.get("timeout"), tuple):
            options["timeout"] = client_timeout(request.timeouts)
        return options


@functools.lru_cache(maxsize=1)
def _context_for(proxy: TreeProxy) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=proxy.authority)


def route_of(rest_client: Any) -> dict[str, Any]:
    """The options that a REST client gives its requests, and the stock code no websocket."""
    configuration = getattr(rest_client, "configuration", None)
    route = {name: getattr(rest_client, name, None) for name in ("proxy", "proxy_headers")}
    route["server_hostname"] = getattr(
        rest_client, "server_hostname", getattr(configuration, "tls_server_name", None)
    )
    return {name: value for name, value in route.items() if value}


def construct_and_note_tls(
    stock: Any, rest_client: Any, /, configuration: Any, *arguments: Any, **options: Any
) -> None:
    """Stands in for the constructor of a REST client."""
    stock(rest_client, configuration, *arguments, **options)
    note_tls(rest_client, configuration)


def note_tls(rest_client: Any, configuration: Any) -> ssl.SSLContext | None:
    """Remember what a new REST client's TLS context holds, which the context cannot be asked.

    The Configuration or its files may change later, as when a program makes clients for two users.
    """
    # `kubernetes.aio` 37 keeps it apart, because it opens its session later.
    context = getattr(rest_client, "ssl_context", None)
    context = context or private.tls_of(unwrapped(rest_client.pool_manager))
    if not isinstance(context, ssl.SSLContext):
        return None
    vars(context).update(kcache_tls=Tls.of(configuration), load_cert_chain=_forget(context))
    return context


def tls_of(session: aiohttp.ClientSession) -> Tls:
    context = private.tls_of(session)
    if isinstance(context, ssl.SSLContext):
        return getattr(context, "kcache_tls", None) or Tls(context=context)
    return Tls(verify=context is not False)


def _forget(context: ssl.SSLContext) -> Callable[..., None]:
    """A `load_cert_chain` that also makes the context's content unknown again."""
    reference = weakref.ref(context)

    def load_cert_chain(*arguments: Any, **options: Any) -> None:
        if (loaded := reference()) is not None:
            vars(loaded).pop("kcache_tls", None)
            type(loaded).load_cert_chain(loaded, *arguments, **options)

    return load_cert_chain


def _proxy_from_environment(host: str) -> URL | None:
    """As aiohttp chooses it for the program's own calls, with any login in the URL."""
    try:
        proxy, login = helpers.get_env_proxy_for_url(URL(host))
    except (LookupError, ValueError):
        return None
    return proxy if login is None else proxy.with_user(login.login).with_password(login.password)


def _timeouts(timeout: Any) -> Timeouts:
    if not isinstance(timeout, aiohttp.ClientTimeout):
        return Timeouts() if timeout == _LIBRARY_DEFAULT else Timeouts.parse(timeout)
    parts = Timeouts.parse((timeout.connect or timeout.sock_connect, timeout.sock_read))
    return parts._replace(total=Timeouts.parse(timeout.total).total)
