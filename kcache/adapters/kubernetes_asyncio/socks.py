"""Reaches the server through a SOCKS5 proxy, which aiohttp cannot do by itself."""

from __future__ import annotations

import asyncio
import base64
import socket
import ssl
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy

from kcache.config.proxies import SOCKS_SCHEMES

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
    session = rest_client.pool_manager
    direct = session.connector
    session._connector = _SocksConnector(proxy, limit=direct.limit, ssl=direct._ssl)
    session._trust_env = False
    rest_client.proxy = rest_client.proxy_headers = None


class _SocksConnector(aiohttp.TCPConnector):
    """Has the proxy open each socket. TLS and the kinds of error stay aiohttp's own.

    The connector of aiohttp-socks would drop `tls-server-name`, and raise errors of its own.
    """

    def __init__(self, proxy: Proxy, **options: Any) -> None:
        super().__init__(resolver=_ProxyResolves(), **options)
        self._proxy = proxy

    async def _wrap_create_connection(  # type: ignore[override]
        self, factory: Any, *, req: Any, timeout: Any, **options: Any
    ) -> Any:
        try:
            tunnel = await self._proxy.connect(req.url.raw_host, req.port, timeout.sock_connect)
            tls: Any = {name: options.get(name) for name in ("ssl", "server_hostname")}
            return await asyncio.get_running_loop().create_connection(factory, sock=tunnel, **tls)
        except ssl.CertificateError as error:
            raise aiohttp.ClientConnectorCertificateError(req.connection_key, error) from error
        except ssl.SSLError as error:
            raise aiohttp.ClientConnectorSSLError(req.connection_key, error) from error
        except (OSError, ProxyError) as error:
            cause = OSError(getattr(error, "errno", None), f"through the SOCKS proxy: {error}")
            raise aiohttp.ClientProxyConnectionError(req.connection_key, cause) from error


class _ProxyResolves(AbstractResolver):
    """Looks nothing up: as with kubectl, the server's name may be known only behind the proxy."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [ResolveResult(hostname=host, host=host, port=port, family=family, proto=0, flags=0)]

    async def close(self) -> None:
        pass
