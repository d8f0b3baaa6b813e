"""Gives `exec` and `attach` the route of other requests. The stock WsApiClient ignores it."""

from __future__ import annotations

import copy
from typing import Any

import aiohttp

from kcache.adapters.aio.library import Library
from kcache.adapters.aio.sessions import SessionView


def routed(library: Library, client: Any) -> Any:
    """A copy of a WsApiClient, for one call, that heeds the proxy and the TLS server name."""
    rest_client = client.rest_client
    session = library.session(rest_client)
    if not isinstance(session, aiohttp.ClientSession):
        return client
    twin = copy.copy(client)
    twin.rest_client = copy.copy(rest_client)
    twin.rest_client.pool_manager = SessionView(
        session,
        proxy=rest_client.proxy,
        proxy_headers=rest_client.proxy_headers,
        server_hostname=client.configuration.tls_server_name,
    )
    return twin
