"""The client for `exec` and `attach`."""

from __future__ import annotations

from typing import Any

from kubernetes_asyncio import stream

from kcache.adapters.aio.certificates import verify_as_kubectl
from kcache.adapters.aio.tls_contents import stock_context
from kcache.adapters.aio.websockets import routed
from kcache.adapters.kubernetes_asyncio.library import LIBRARY
from kcache.adapters.kubernetes_asyncio.socks import use_socks_proxy


class WsApiClient(stream.WsApiClient):
    """kubernetes-asyncio's client for `exec` and `attach`, and it takes the same arguments.

    Unlike the stock class, it uses the proxy and the TLS settings that `kcache.ApiClient` uses.
    """

    async def request(self, *arguments: Any, **options: Any) -> Any:
        use_socks_proxy(self.rest_client)
        verify_as_kubectl(stock_context(self.rest_client), self.configuration)
        return await stream.WsApiClient.request(routed(LIBRARY, self), *arguments, **options)
