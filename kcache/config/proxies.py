"""Which proxy leads to a server, by the rules of kubectl."""

from __future__ import annotations

import base64
import functools
import ipaddress
import os
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from kcache.errors import ConfigurationError

# With either, as in kubectl, it is the proxy that looks up the server's name.
SOCKS_SCHEMES = ("socks5", "socks5h")
_SECURE_SCHEMES = ("https", "wss")


class Proxy(NamedTuple):
    """An HTTP or SOCKS5 proxy. Its password is kept apart from its URL, which errors quote."""

    url: str
    login: str | None
    """The user and password, as the value of Proxy-Authorization."""

    @classmethod
    def of(cls, url: SplitResult) -> Proxy:
        name, password = unquote(url.username or ""), unquote(url.password or "")
        login = basic_login(name, password) if name or password else None
        return cls(f"{url.scheme}://{url.netloc.rpartition('@')[2]}", login)

    def __repr__(self) -> str:
        return f"Proxy({self.url!r})"


def basic_login(name: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()


def parse_url(text: str, *, socks: bool = False) -> SplitResult:
    """The URL of a server or proxy. A ValueError says what is wrong, and never quotes the text."""
    schemes = ("http", "https", *(SOCKS_SCHEMES if socks else ()))
    with suppress(ValueError):
        url = urlsplit(text)
        is_plain = text.isprintable() and " " not in text
        if url.scheme in schemes and url.hostname and url.port != 0 and is_plain:
            return url
    if text.startswith("socks"):
        raise ValueError(
            "is a SOCKS URL; kcache takes only socks5://, for a cluster that it loaded"
        )
    raise ValueError("must be a URL like https://host:port or http://host:port")


def proxy_from_environment(url: str, *, socks: bool = False) -> Proxy | None:
    """The proxy that HTTPS_PROXY or HTTP_PROXY names for a URL, unless NO_PROXY exempts it."""
    scheme = url.partition(":")[0].upper()
    name = f"{scheme}_PROXY"
    # aiohttp gives websockets variables of their own, and kubectl does not.
    if not (text := _variable(name)) and scheme.startswith("WS"):
        text = _variable(name := name.replace("WS", "HTTP"))
    if not text or bypasses_proxy(urlsplit(url)):
        return None
    try:
        return Proxy.of(parse_url(text if "://" in text else f"http://{text}", socks=socks))
    except ValueError as error:
        problem = f"{name} {error}"
    raise ConfigurationError(problem)


def bypasses_proxy(server: SplitResult) -> bool:
    port = server.port or (443 if server.scheme in _SECURE_SCHEMES else 80)
    return is_loopback(server) or _is_exempt(server.hostname or "", port, _variable("NO_PROXY"))


def is_loopback(server: SplitResult) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(server.hostname or "").is_loopback
    return server.hostname == "localhost"


def _variable(name: str) -> str:
    upper = os.environ.get(name)
    # Under CGI, a request's own Proxy header arrives as HTTP_PROXY.
    if upper and name == "HTTP_PROXY" and "REQUEST_METHOD" in os.environ:
        upper = None
    return (upper or os.environ.get(name.lower(), "")).strip()


@functools.lru_cache(maxsize=64)
def _is_exempt(host: str, port: int, no_proxy: str) -> bool:
    items = [item.strip().lower() for item in no_proxy.split(",")]
    return any(item == "*" or _covers(item, host, port) for item in items if item)


def _covers(item: str, host: str, port: int) -> bool:
    """Whether an item of NO_PROXY covers a server: a range, or an address or domain and a port."""
    if item.count(":") == 1 or item.startswith("["):
        item, _, wanted_port = item.rpartition(":")
        if wanted_port not in ("", str(port)):
            return False
    with suppress(ValueError):
        network = ipaddress.ip_network(item.strip("[]"), strict=False)
        return ipaddress.ip_address(host) in network
    # A leading dot stands for the subdomains only.
    domain = item.removeprefix("*") if item.startswith("*.") else item
    return host == domain or host.endswith(domain if domain.startswith(".") else f".{domain}")
