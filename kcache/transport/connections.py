"""The client's connection pools, built from the stock client's so that TLS and proxies match."""

from __future__ import annotations

from typing import Any, cast

import aiohttp
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject

from kcache.transport.credentials import tls_identity
from kcache.transport.messages import Request


class Connections:
    """One pool for requests and an unlimited one for streams, which would otherwise fill it."""

    def __init__(self, configuration: Configuration, requests: RESTClientObject) -> None:
        self.configuration = configuration
        self.requests = requests
        self._streams: RESTClientObject | None = None
        self._identity = tls_identity(configuration)
        self._retired: list[RESTClientObject] = []

    async def open(self, request: Request, headers: dict[str, str]) -> aiohttp.ClientResponse:
        """Send one attempt, and return once the reply's headers have come."""
        if self._retired or self._identity != tls_identity(self.configuration):
            await self._follow_certificate()
        if request.streaming and self._streams is None:
            self._streams = RESTClientObject(self.configuration, maxsize=0)
        pool = self._streams if request.streaming and self._streams else self.requests
        # aiohttp replays a PUT or DELETE whose connection drops, though it may have been applied.
        pool.pool_manager._retry_connection = False
        # Never preloaded, because the stock client logs each preloaded body, Secrets included.
        response = await pool.request(
            request.method,
            request.url,
            query_params=cast(Any, request.query),
            headers=headers,
            body=request.body,
            post_params=request.post_params,
            _preload_content=False,
            _request_timeout=request.timeout,
        )
        return cast(aiohttp.ClientResponse, response)

    async def close(self) -> None:
        for pool in (self.requests, self._streams, *self._retired):
            if pool is not None:
                await pool.close()

    async def _follow_certificate(self) -> None:
        """Move to new pools when the certificate changes; old ones finish what they carry."""
        idle = [pool for pool in self._retired if not _is_busy(pool)]
        self._retired = [pool for pool in self._retired if pool not in idle]
        identity = tls_identity(self.configuration)
        if identity != self._identity:
            replacement = RESTClientObject(self.configuration)
            self._retired += [pool for pool in (self.requests, self._streams) if pool is not None]
            self.requests, self._streams, self._identity = replacement, None, identity
        for pool in idle:
            await pool.close()


def _is_busy(pool: RESTClientObject) -> bool:
    connector = pool.pool_manager.connector
    return connector is not None and bool(connector._acquired or connector._waiters)
