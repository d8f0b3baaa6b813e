"""The engine of a synchronous kcache client. It runs on the host, with connections of its own."""

from __future__ import annotations

import asyncio
import dataclasses
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from kcache.clients.credentials import WeakClient
from kcache.clients.seam import CallerSender, Exchange, Owner, unwrapped
from kcache.clients.urllib3_shim import endpoint_of
from kcache.engine.engine import Engine
from kcache.engine.options import Options
from kcache.errors import UsageError
from kcache.host.connections import Connections
from kcache.host.host import Caller, Host, HostUnavailableError
from kcache.host.users import ClientBackend
from kcache.objects.codec import ModelCodec
from kcache.transport.backend import Failure
from kcache.transport.identity import Endpoint, Identity, is_harmless
from kcache.transport.messages import Request, Response
from kcache.util.tasks import Tasks

T = TypeVar("T")


class HostedOwner(Owner):
    """Takes one client's calls to its engine, and closes that if the client is dropped.

    The engine is made at first use, and again in each forked child.
    """

    def __init__(self, client: Any, codec: ModelCodec, options: Options) -> None:
        self._client = WeakClient(client)
        self._codec = codec
        self._options = options
        self._backends: dict[Host, _PoolBackend] = {}
        weakref.finalize(client, self._close_soon).atexit = False
        if options.explicit:
            self.call(lambda engine: None)

    @property
    def host(self) -> str:
        return self._client.host

    @property
    def client(self) -> object:
        return self._client.get()

    def call(self, function: Callable[[Engine], T]) -> T:
        """Call a function with the engine, on its loop."""
        host = Host.current()
        return host.call(lambda: function(self._backend(host).engine))

    def run(self, work: Callable[[Engine], Awaitable[T]]) -> T:
        """The same for a coroutine function."""
        host = Host.current()
        return host.run(lambda _: work(self._backend(host).engine), patient=True)

    def answer(self, exchange: Exchange) -> Response | None:
        host, request = Host.current(), exchange.request
        exchange.leaves_retries_to_engine = True
        if exchange.host != self.host:
            request.target, request.uncached = None, "credentials"
        identity, credentials = exchange.identity, self._client.credentials
        is_configured = identity.authorization == credentials.latest

        def renew() -> bool:
            old, new = identity.authorization, credentials.refresh_blocking()
            if new == old or not credentials.is_same_user(old, new):
                return False
            exchange.set_authorization(new)
            return True

        async def handle(caller: Caller) -> Response:
            backend = self._backend(host)
            await backend.admit(request, identity)
            sender = CallerSender(caller, exchange, renew if is_configured else None)
            return await backend.engine.handle(request, sender)

        try:
            return host.run(handle)
        except HostUnavailableError:
            return None
        except UsageError:  # It was closed meanwhile, which must not take a reply away.
            if exchange.reply is None:
                raise
            return None

    def post(self, callback: Callable[[], object]) -> None:
        Host.current().post(callback)

    def close(self) -> None:
        self.closed, host = True, Host.current()
        if host in self._backends:
            try:
                host.run(lambda _: self._close(host), patient=True)
            except HostUnavailableError:
                self._close_soon()

    def _backend(self, host: Host) -> _PoolBackend:
        if (backend := self._backends.get(host)) is None:
            backend, tasks = _PoolBackend(self._client), Tasks(any_thread=True)
            options = (
                dataclasses.replace(self._options, cache=None) if self.closed else self._options
            )
            backend.engine = Engine(backend, self._codec, tasks, options)
            self._backends[host], tasks.closed = backend, self.closed
            if not self.closed:
                host.retain(self)
        return backend

    async def _close(self, host: Host) -> None:
        try:
            await self._backends[host].engine.close()
        finally:
            host.release(self)

    def _close_soon(self) -> None:
        self.closed, host = True, Host.current()
        if host in self._backends and not self._backends[host].engine.tasks.closed:
            host.start(lambda: self._close(host))


class _PoolBackend(ClientBackend):
    """Follows one client, whose configuration, pool and headers the program may replace."""

    def __init__(self, client: WeakClient) -> None:
        super().__init__()
        self._client = client
        self._connections = Connections(avoids_hooks=False)

    @property
    def host(self) -> str:
        return self._client.host

    @property
    def endpoint(self) -> Endpoint:
        return endpoint_of(unwrapped(self._client.rest_client.pool_manager), self.host)

    @property
    def default_headers(self) -> Mapping[str, str]:
        headers = self._client.headers
        return {name: value for name, value in headers.items() if is_harmless(name.lower())}

    @property
    def may_rotate(self) -> bool:
        return self._client.credentials.may_rotate

    async def identify(self) -> Identity:
        # On another thread, since a refresh hook may run a plugin.
        token = await asyncio.to_thread(self._client.credentials.refresh_blocking)
        identity = Identity.of(self.endpoint, self._client.headers.items())
        return identity.with_authorization(token or identity.authorization)

    async def send_as(self, request: Request, identity: Identity) -> Response:
        return await self._connections.send(request, identity)

    def classify(self, error: Exception) -> Failure | None:
        return self._connections.classify(error)

    async def close(self) -> None:
        await self._connections.close()
