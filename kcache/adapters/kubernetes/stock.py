"""The backends of `kcache.install()`: a stock client's connections, and a copy for the caches."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from urllib3 import PoolManager
from urllib3.util.ssl_ import create_urllib3_context, resolve_cert_reqs

from kcache.adapters.install.contract import StockBackend
from kcache.adapters.kubernetes.backend import PoolBackend
from kcache.adapters.kubernetes.methods import CODEC
from kcache.adapters.kubernetes.pools import close_pools, proxy_of, route_of, twin_of
from kcache.transport.backend import Backend, Route
from kcache.util import clock
from kcache.util.thread_runtime import ThreadRuntime

_FILES = ("ca_certs", "cert_file", "key_file")
# These say how a pool is run, and not where its connections lead or whose they are.
_TUNING = ("maxsize", "block", "retries", "timeout", "socket_options")
# urllib3 reads the files for each new connection, so a client outlives a renewed certificate.
_SECONDS_BETWEEN_READINGS = 60.0


class CallingClient(PoolBackend, StockBackend):
    """The connections and credentials of a stock client, for one call."""

    codec = CODEC
    synchronous = True

    def __init__(self, api: Any, credentials: Mapping[str, str], runtime: ThreadRuntime) -> None:
        super().__init__(runtime)
        self._api = api
        self._credentials = credentials
        self._manager: PoolManager = api.rest_client.pool_manager
        self._host: str = api.configuration.host.rstrip("/")
        self._connections = _connections_of(self._manager)

    @property
    def host(self) -> str:
        return self._host

    @property
    def server(self) -> tuple[Hashable, ...]:
        return self._host, self._connections.proxy, self._connections.server_name

    @property
    def connection_key(self) -> Hashable:
        return self._host, self._connections.key

    @property
    def has_certificate(self) -> bool:
        return bool(self._manager.connection_pool_kw.get("cert_file"))

    @property
    def route(self) -> Route:
        return route_of(self._host, self._manager)

    def own_pool(self) -> PoolManager:
        return self._manager

    async def credentials(self) -> Mapping[str, str]:
        return self._credentials

    def detach(self) -> Backend:
        agent = self._api.default_headers.get("User-Agent")
        headers = {"User-Agent": agent} if agent else {}
        return _Detached(self.route, self._manager, headers, self._runtime)


class _Detached(PoolBackend):
    """Has the settings that a client had, and connections of its own."""

    def __init__(
        self, route: Route, manager: PoolManager, headers: Mapping[str, str], runtime: ThreadRuntime
    ) -> None:
        super().__init__(runtime)
        self._route = route
        self._headers = headers
        self._twin = twin_of(manager)
        settings = self._twin.connection_pool_kw
        if route.host.startswith("https") and not settings.get("ssl_context"):
            with contextlib.suppress(OSError):  # The program's own call will report it.
                _load_files(settings)

    @property
    def host(self) -> str:
        return self._route.host

    @property
    def route(self) -> Route:
        return self._route

    @property
    def default_headers(self) -> Mapping[str, str]:
        return self._headers

    def own_pool(self) -> PoolManager:
        return self._twin

    async def close(self) -> None:
        close_pools(self._twin)


def _load_files(settings: dict[str, Any]) -> None:
    """The program may delete its temporary files, or put another user's certificate in them."""
    context = create_urllib3_context(cert_reqs=resolve_cert_reqs(settings.get("cert_reqs")))
    trusted = [settings.get(name) or None for name in ("ca_certs", "ca_cert_dir", "ca_cert_data")]
    if any(trusted):
        context.load_verify_locations(*trusted)
    else:
        context.load_default_certs()
    if certificate := settings.get("cert_file"):
        context.load_cert_chain(certificate, settings.get("key_file"), settings.get("key_password"))
    settings |= dict.fromkeys(_FILES) | {"ssl_context": context}


class _Connections(NamedTuple):
    """What the connections of one pool are made from."""

    key: Hashable
    proxy: str | None
    server_name: str | None
    settings: dict[str, Any]
    expires: float


_known = weakref.WeakKeyDictionary[PoolManager, _Connections]()


def _connections_of(manager: PoolManager) -> _Connections:
    known, settings = _known.get(manager), manager.connection_pool_kw
    if known is None or known.settings != settings or known.expires < clock.now():
        proxy, name = proxy_of(manager), settings.get("server_hostname") or None
        expires = clock.now() + _SECONDS_BETWEEN_READINGS
        known = _known[manager] = _Connections(_key(manager), proxy, name, dict(settings), expires)
    return known


def _key(manager: PoolManager) -> Hashable:
    # A manager with code of the program's own may lead anywhere, and as anyone.
    is_stock = type(manager).__module__.startswith("urllib3.")
    if not is_stock or {"request", "urlopen"} & vars(manager).keys():
        return weakref.ref(manager)
    return frozenset(
        (name, _digest(value) if name in _FILES else _hashable(value))
        for name, value in manager.connection_pool_kw.items()
        if value is not None and name not in _TUNING
    )


def _hashable(value: Any) -> Hashable:
    return value if isinstance(value, Hashable) else repr(value)


def _digest(path: Any) -> Hashable:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return str(path)
