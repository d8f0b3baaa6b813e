"""Reaches the server through a SOCKS5 proxy, which aiohttp cannot do by itself."""

from __future__ import annotations

import base64
import socket
from typing import Any
from urllib.parse import urlsplit

from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy

from kcache.clients.seam import unwrapped
from kcache.config.proxies import SOCKS_SCHEMES
from kcache.host.aiohttp_private import connect_through

_DEFAULT_PORT = 1080


def use_socks_proxy(rest_client: Any) -> None:
    """If a REST client's proxy is a SOCKS one, connect through it. Call before any request."""
    url = urlsplit(str(rest_client.proxy or ""))
    if url.scheme not in SOCKS_SCHEMES:
        return
    # The configuration keeps the proxy's login apart from its URL, as a Basic header.
    header = (rest_client.proxy_headers or {}).get("Authorization", "")
    name, _, password = base64.b64decode(header.removeprefix("Basic ")).decode().partition(":")
    host, port = url.hostname or "", url.port or _DEFAULT_PORT
    proxy = Proxy(ProxyType.SOCKS5, host, port, name or None, password or None, rdns=True)

    async def open_socket(host: str, port: int, timeout: float | None) -> socket.socket:
        try:
            return await proxy.connect(host, port, timeout)
        except ProxyError as error:
            raise OSError(str(error)) from error

    connect_through(unwrapped(rest_client.pool_manager), open_socket)
    rest_client.proxy = rest_client.proxy_headers = None
