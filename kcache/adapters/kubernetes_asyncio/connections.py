"""The client's connection pools, built from the stock client's so that TLS and proxies match."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable
from typing import Any, cast

import aiohttp
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from multidict import CIMultiDict

from kcache.transport.configuration.pem import authority_problem, key_pair_problem
from kcache.transport.credentials import impersonation_headers, tls_identity
from kcache.transport.messages import Request
from kcache.transport.sockets import Sockets
from kcache.util.log import get_logger
from kcache.util.tasks import clean_up

_log = get_logger(__name__)


class Connections:
    """One pool for requests and an unlimited one for streams, which would otherwise fill it."""

    def __init__(self, configuration: Configuration, requests: RESTClientObject) -> None:
        self.configuration = configuration
        self.requests = requests
        self._streams: RESTClientObject | None = None
        self._streams_mirror: aiohttp.ClientSession | None = None
        self._identity = tls_identity(configuration)
        self._unusable: Hashable = None
        self._retired: list[RESTClientObject] = []
        self._opening: Counter[RESTClientObject] = Counter()
        self._sockets = Sockets()
        self._closed = False

    async def open(self, request: Request, headers: dict[str, str]) -> aiohttp.ClientResponse:
        """Send one attempt, and return once the reply's headers have come."""
        if self._retired:
            await self._close_idle()
        pool = self._pool_for(request)
        # aiohttp replays a PUT or DELETE whose connection drops, though it may have been applied.
        pool.pool_manager._retry_connection = False
        self._sockets.follow(pool.pool_manager)
        self._opening[pool] += 1
        try:
            # Never preloaded, because the stock client logs each preloaded body, Secrets included.
            response = await pool.request(
                request.method,
                request.url,
                query_params=cast(Any, request.query),
                headers=self._impersonating(headers),
                body=request.body,
                post_params=request.post_params,
                _preload_content=False,
                _request_timeout=request.timeout,
            )
        finally:
            self._opening[pool] -= 1
        return cast(aiohttp.ClientResponse, response)

    async def close(self) -> None:
        self._closed = True
        pools = (self.requests, self._streams, *self._retired)
        try:
            await clean_up(*(pool.close for pool in pools if pool is not None))
        finally:
            self._sockets.abort()

    def _pool_for(self, request: Request) -> RESTClientObject:
        if self._closed:  # A new pool would never be closed; this one refuses as the stock does.
            return self.requests
        if type(self.requests.pool_manager.connector) is not aiohttp.TCPConnector:
            # The user's own route, such as a SOCKS proxy, which a pool of ours would go around.
            return self.requests
        self._follow_certificates()
        if not request.streaming:
            return self.requests
        if self._streams is not None and self._streams_mirror is not self.requests.pool_manager:
            self._retired.append(self._streams)
            self._streams = None
        if self._streams is None:
            self._streams = _unlimited_twin(self.requests)
            self._streams_mirror = self.requests.pool_manager
        return self._streams

    def _impersonating(self, headers: dict[str, str]) -> Any:
        configured = impersonation_headers(self.configuration)
        if not configured:
            return headers
        merged = CIMultiDict(headers)
        # As in client-go, a request that names its own user does not get the configured groups.
        if "Impersonate-User" not in merged:
            merged.extend(configured)
        return merged

    def _follow_certificates(self) -> None:
        """Move to new pools when a certificate changes; old ones finish what they carry."""
        identity = tls_identity(self.configuration)
        if identity in (self._identity, self._unusable):
            return
        try:
            _check_certificates(self.configuration)
            replacement = RESTClientObject(self.configuration)
        except OSError as error:
            # A certificate and its key are often rewritten one after the other.
            _log.warning("keeping the last certificates", cause=str(error))
            self._unusable = identity
            return
        self._retired += [pool for pool in (self.requests, self._streams) if pool is not None]
        self.requests, self._streams, self._identity = replacement, None, identity

    async def _close_idle(self) -> None:
        for pool in list(self._retired):
            connector = pool.pool_manager.connector
            if not self._opening[pool] and not (connector and connector._acquired):
                await pool.close()
                # Only now, so that `close` still finds it if this caller was cancelled.
                self._retired = [other for other in self._retired if other is not pool]
                del self._opening[pool]


def _check_certificates(configuration: Configuration) -> None:
    certificate, authority = configuration.cert_file, configuration.ssl_ca_cert
    if certificate and (problem := key_pair_problem(certificate, configuration.key_file)):
        raise OSError(f"{certificate}: {problem}")
    if authority and (problem := authority_problem(authority)):
        raise OSError(f"{authority} {problem}")


def _unlimited_twin(pool: RESTClientObject) -> RESTClientObject:
    """Shares the TLS context, whose files may since have been deleted or half rewritten."""
    session = pool.pool_manager
    twin = copy.copy(pool)
    twin.pool_manager = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=getattr(session.connector, "_ssl", True)),
        headers=session.headers,
        trace_configs=session.trace_configs,
        trust_env=session.trust_env,
        read_bufsize=session._read_bufsize,
    )
    return twin
