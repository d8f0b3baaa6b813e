"""The engine of a kcache client for asyncio. It uses the program's loop and session."""

from __future__ import annotations

import asyncio
import functools
import ssl
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import aiohttp
from multidict import CIMultiDict

from kcache.clients.aiohttp_shim import SessionExchange, note_tls, route_of, tls_of
from kcache.clients.credentials import Credentials, WeakClient
from kcache.clients.seam import Exchange, Owner, unwrapped
from kcache.engine.engine import Engine
from kcache.engine.options import Options
from kcache.errors import UsageError
from kcache.host import session as own_requests
from kcache.host.aiohttp_private import Sockets
from kcache.host.users import ClientBackend
from kcache.objects.codec import ModelCodec
from kcache.transport.backend import Failure, Sender
from kcache.transport.identity import Endpoint, Identity, Tls, is_harmless, verify_as_kubectl
from kcache.transport.messages import Request, Response
from kcache.util.log import get_logger
from kcache.util.tasks import Tasks

# Programs also close a session in order to put another in its place, which takes a moment.
_REPLACEMENT_SECONDS = 0.5

_log = get_logger("kcache.clients")


class AsyncOwner(Owner):
    """Takes one client's calls to its engine, and closes that if the client is dropped."""

    def __init__(self, client: Any, codec: ModelCodec, tasks: Tasks, options: Options) -> None:
        self._client = WeakClient(client)
        self._backend = backend = _SessionBackend(self._client, self._close_soon)
        self.engine = backend.engine = Engine(backend, codec, tasks, options)
        dropped = weakref.finalize(client, tasks.call_soon, self._close_soon)
        dropped.atexit = False

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return self.engine.tasks.closed

    @property
    def host(self) -> str:
        return self._backend.host

    @property
    def client(self) -> object:
        return self._client.get()

    async def answer_async(self, exchange: Exchange) -> Response:
        assert isinstance(exchange, SessionExchange)
        self.engine.tasks.check_usable()
        if exchange.session.closed:
            raise UsageError("the session of this kcache.ApiClient is closed")
        request, sender = exchange.request, _ClientSender(exchange, self._backend)
        if exchange.host != self.host:
            request.target, request.uncached = None, "credentials"
        await sender.refresh_token()
        await self._backend.admit(request, sender.identity())
        return await self.engine.handle(request, sender)

    def post(self, callback: Callable[[], object]) -> None:
        callback()

    def _close_soon(self) -> None:
        if not self.closed:
            self.engine.tasks.spawn(self.engine.close(), "close")


class _SessionBackend(ClientBackend):
    """Uses the client's configuration and session as they are at each request.

    It calls `on_closed` if the program has closed the client's session, and not the client.
    """

    def __init__(self, client: WeakClient, on_closed: Callable[[], object]) -> None:
        super().__init__()
        self._client = client
        self._on_closed = on_closed
        self._sockets = Sockets()
        self._tls = self._tried = Tls.of(client.configuration)
        self._context: ssl.SSLContext | None = None
        if (context := note_tls(client.rest_client, client.configuration)) is not None:
            verify_as_kubectl(context)

    @property
    def credentials(self) -> Credentials:
        return self._client.credentials

    @property
    def may_rotate(self) -> bool:
        return self.credentials.may_rotate

    @property
    def host(self) -> str:
        return self._client.host

    @property
    def endpoint(self) -> Endpoint:
        route = route_of(self._client.rest_client)
        headers = tuple(dict(route.get("proxy_headers", ())).items())
        tls = self._tls if self.rotated_context() else tls_of(self._session)
        return Endpoint(self.host, route.get("server_hostname"), route.get("proxy"), headers, tls)

    @property
    def default_headers(self) -> Mapping[str, str]:
        headers = self.complete(self._client.headers.items())
        return {name: value for name, value in headers.items() if is_harmless(name.lower())}

    @property
    def pool_size(self) -> int | None:
        return self._client.configuration.connection_pool_maxsize or None

    def complete(self, headers: Iterable[tuple[str, str]]) -> CIMultiDict[str]:
        """A request's headers, with those that the configuration adds."""
        given = CIMultiDict(list(headers))
        # As in client-go, a request that names its own user does not get the configured groups.
        names_user = "Impersonate-User" in given
        extra = self.credentials.extra_headers
        given.extend(
            [h for h in extra if not (names_user if "Impersonate-" in h[0] else h[0] in given)]
        )
        return given

    def rotated_context(self) -> ssl.SSLContext | None:
        """A new context once the certificate files have changed, which aiohttp reads only once.

        aiohttp pools connections by context, so open watches run to their end on the old one.
        """
        if (tls := Tls.of(self._client.configuration)) != self._tried:
            self._tried = tls
            try:
                self._context, self._tls = tls.load(), tls
            except OSError as error:
                # A certificate and its key are often rewritten one after the other.
                _log.warning("keeping the last certificates", cause=str(error))
        return self._context

    def follow_sockets(self, session: aiohttp.ClientSession) -> None:
        if session.connector_owner:
            self._sockets.follow(session.connector)

    async def identify(self) -> Identity:
        if self._session.closed:
            await self._wait_for_another_session()
        token = await self.credentials.refresh()
        headers = CIMultiDict(self._session.headers)
        headers.update(self._client.headers)
        identity = Identity.of(self.endpoint, self.complete(headers.items()).items())
        return identity.with_authorization(token or identity.authorization)

    async def send_as(self, request: Request, identity: Identity) -> Response:
        self.follow_sockets(session := self._session)
        return await own_requests.send(session, request, identity, self._context)

    async def renew(self, rejected: Response) -> bool:
        """Raises ConfigurationError if new credentials were due and could not be had."""
        if await super().renew(rejected):  # Often another caller has renewed them already.
            return True
        await self.credentials.refresh(rejected=True)
        return await super().renew(rejected)

    def classify(self, error: Exception) -> Failure | None:
        return own_requests.classify(error)

    async def close(self) -> None:
        try:
            await self._client.rest_client.close()
        finally:
            self._sockets.abort()

    @property
    def _session(self) -> aiohttp.ClientSession:
        rest_client = self._client.rest_client
        if rest_client.pool_manager is None:
            # `kubernetes.aio` 37 opens its session at the first call, and has no public way to.
            rest_client.pool_manager = rest_client._create_pool_manager()
        return cast(aiohttp.ClientSession, unwrapped(rest_client.pool_manager))

    async def _wait_for_another_session(self) -> None:
        await asyncio.sleep(_REPLACEMENT_SECONDS)
        if self._session.closed:
            self._on_closed()
            raise UsageError("this kcache.ApiClient is closed")


class _ClientSender(Sender):
    """Sends one call of the program's, with kubectl's defaults and the token that it came with."""

    def __init__(self, exchange: SessionExchange, backend: _SessionBackend) -> None:
        self._exchange = exchange
        self._backend = backend
        self._credentials = backend.credentials
        self._token = Identity.of(Endpoint(""), exchange.headers.items()).authorization
        self._is_configured = self._token == self._credentials.latest
        """Whether the token is the configuration's, and not one for this call alone."""
        self._context: ssl.SSLContext | None = None

    def identity(self) -> Identity:
        headers = self._backend.complete([*self._exchange.headers.items(), *self._exchange.added])
        self._context = self._backend.rotated_context()
        return Identity.of(self._backend.endpoint, headers.items())

    async def refresh_token(self) -> None:
        if self._is_configured and not self._credentials.is_refreshed_by_stock_code:
            self._token = await self._credentials.refresh()
            self._exchange.set_authorization(self._token)

    async def send(self, request: Request) -> Response:
        return await self._exchange.attempt_with(functools.partial(self._request, request), request)

    async def renew(self, rejected: Response) -> bool:
        if not self._is_configured:
            return False
        used = self._token, self._context
        for is_rejected in (False, True):  # Often another caller has renewed them already.
            token = await self._credentials.refresh(rejected=is_rejected)
            if (renewed := (token, self._backend.rotated_context())) != used:
                break
        if renewed == used or not self._credentials.is_same_user(self._token, token):
            return False
        self._token, self._context = renewed
        self._exchange.set_authorization(token)
        return True

    def classify(self, error: Exception) -> Failure | None:
        return own_requests.classify(error)

    async def _request(self, request: Request, **options: Any) -> Any:
        session, url = self._exchange.session, str(self._exchange.url)
        self._backend.follow_sockets(session)
        options["headers"] = headers = self._backend.complete(options["headers"].items())
        if request.is_watch and not own_requests.READS_GZIP_MEMBERS:
            headers.setdefault("Accept-Encoding", "identity")
        if self._context is not None:
            options["ssl"] = self._context
        return await own_requests.attempt(session, request.method, url, options, request.streaming)
