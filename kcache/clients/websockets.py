"""The client for `exec` and `attach`, which the stock class sends past the proxy."""

from __future__ import annotations

import copy
import ssl
from typing import Any

import aiohttp
from kubernetes_asyncio import stream

from kcache.clients.aiohttp_shim import route_of
from kcache.clients.seam import unwrapped
from kcache.host.aiohttp_private import as_kubectl, tls_of, websocket_context
from kcache.host.socks import use_socks_proxy
from kcache.transport.identity import verify_as_kubectl


class WsApiClient(stream.WsApiClient):
    """kubernetes-asyncio's client for `exec` and `attach`, and it takes the same arguments.

    Unlike the stock class, it uses the proxy and the TLS settings that `kcache.ApiClient` uses.
    """

    async def request(self, *arguments: Any, **options: Any) -> Any:
        use_socks_proxy(self.rest_client)
        rest_client, twin = self.rest_client, copy.copy(self)
        if isinstance(session := unwrapped(rest_client.pool_manager), aiohttp.ClientSession):
            if isinstance(context := tls_of(session), ssl.SSLContext):
                verify_as_kubectl(context)
            twin.rest_client = copy.copy(rest_client)
            twin.rest_client.pool_manager = _Routed(session, route_of(rest_client))  # type: ignore[assignment]
        return await stream.WsApiClient.request(twin, *arguments, **options)


class _Routed:
    """Stands in for a session during one call, and adds the route of other requests."""

    def __init__(self, session: aiohttp.ClientSession, route: dict[str, Any]) -> None:
        self._session = session
        self._route: dict[str, Any] = route

    def ws_connect(self, url: str, **options: Any) -> Any:
        return websocket_context(self._connect(url, options | self._route))

    async def _connect(self, url: str, options: dict[str, Any]) -> Any:
        with as_kubectl(self._session, url, options) as session:
            return await session.ws_connect(url, **options)
