"""Reaches the server through a SOCKS proxy, which aiohttp cannot do by itself."""

from __future__ import annotations

import base64
import socket
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy

from kcache.host.aiohttp_private import connect_through

_DEFAULT_PORT = 1080


def is_socks(proxy: object) -> bool:
    return str(proxy).lower().startswith("socks")


def use_socks_proxy(rest_client: Any) -> None:
    """If a REST client's proxy is a SOCKS one, connect through it. Call before any request."""
    if is_socks(rest_client.proxy):
        # The configuration keeps the proxy's login apart from its URL, as a Basic header.
        header = (rest_client.proxy_headers or {}).get("Authorization", "")
        login = base64.b64decode(header.removeprefix("Basic ")).decode()
        route_through(vars(rest_client)["pool_manager"], str(rest_client.proxy), login)
        rest_client.proxy = rest_client.proxy_headers = None


def route_through(session: aiohttp.ClientSession, proxy_url: str, login: str = "") -> None:
    """As with kubectl, it is the proxy that looks up the server's name."""
    url = urlsplit(proxy_url)
    name, _, password = login.partition(":")
    proxy = Proxy(
        ProxyType.SOCKS4 if url.scheme.startswith("socks4") else ProxyType.SOCKS5,
        url.hostname or "",
        url.port or _DEFAULT_PORT,
        name or unquote(url.username or "") or None,
        password or unquote(url.password or "") or None,
        rdns=True,
    )

    async def open_socket(host: str, port: int, timeout: float | None) -> socket.socket:
        try:
            return await proxy.connect(host, port, timeout)
        except ProxyError as error:
            raise OSError(str(error)) from error

    connect_through(session, open_socket)
