"""The backend of a `kcache.kubernetes.ApiClient`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from urllib3 import PoolManager

from kcache.adapters.kubernetes import credentials
from kcache.adapters.kubernetes.backend import PoolBackend
from kcache.adapters.kubernetes.bodies import Body
from kcache.adapters.kubernetes.pools import close_pools, route_of, twin_of
from kcache.transport.backend import Route
from kcache.transport.messages import Response
from kcache.util.thread_runtime import ThreadRuntime

_IDENTIFYING_HEADERS = ("authorization", "cookie", "impersonate-")


class ClientBackend(PoolBackend):
    """Follows one client, whose configuration, pool and headers the program may replace."""

    def __init__(self, api: Any, runtime: ThreadRuntime) -> None:
        super().__init__(runtime)
        self._api = api
        self._twin: PoolManager | None = None
        self._twin_made_from: object = None

    @property
    def host(self) -> str:
        return str(self._api.configuration.host).rstrip("/")

    @property
    def default_headers(self) -> Mapping[str, str]:
        headers: dict[str, str] = self._api.default_headers
        return headers | {"Cookie": self._api.cookie} if self._api.cookie else headers

    @property
    def route(self) -> Route:
        return route_of(self.host, self._manager)

    @property
    def identity(self) -> Hashable:
        configuration, manager = self._api.configuration, self._manager
        settings = manager.connection_pool_kw
        return (
            configuration.host,
            manager.proxy,
            settings.get("server_hostname"),
            settings.get("cert_file"),
            settings.get("ssl_context"),
            credentials.token_source(configuration),
            *[
                header
                for header in self.default_headers.items()
                if header[0].lower().startswith(_IDENTIFYING_HEADERS)
            ],
        )

    def own_pool(self) -> PoolManager:
        manager = self._manager
        made_from = (manager, dict(manager.connection_pool_kw))
        if self._twin is None or self._twin_made_from != made_from:
            self._twin, self._twin_made_from = twin_of(manager), made_from
        return self._twin

    async def credentials(self) -> Mapping[str, str]:
        return self._runtime.call_unlocked(lambda: credentials.credential_headers(self._api))

    async def renew(self, rejected: Response) -> bool:
        credentials.expire_service_account_token(self._api.configuration)
        body = rejected.native
        return isinstance(body, Body) and await self.credentials() != body.sent_as

    async def close(self) -> None:
        if self._twin is not None:
            close_pools(self._twin)
        self._manager.clear()  # As the stock client does from 37 on.

    @property
    def _manager(self) -> PoolManager:
        manager: PoolManager = self._api.rest_client.pool_manager
        return manager
