"""Sends through a program's aiohttp session, with kubectl's defaults in place of aiohttp's."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp
from aiohttp.client import _WSRequestContextManager
from multidict import CIMultiDict

from kcache.config.proxies import proxy_from_environment


class SessionView:
    """Stands in for a session during one request, and leaves the session itself unchanged.

    The request is made by a shallow copy, so it has whatever the program has set by now: headers,
    cookies, middlewares, traces, classes and the connector.

    Args:
        connector: Used in place of the session's own.
        **options: Further arguments for the request, such as `ssl`.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        connector: aiohttp.BaseConnector | None = None,
        **options: Any,
    ) -> None:
        self._session = session
        self._connector = connector or session.connector
        self._options = {name: value for name, value in options.items() if value}

    async def request(self, method: str, url: str, **options: Any) -> aiohttp.ClientResponse:
        options |= self._options
        with self._copy(url, options) as session:
            return await session.request(method, url, **options)

    def ws_connect(self, url: str, **options: Any) -> Any:
        return _WSRequestContextManager(self._ws_connect(url, options | self._options))

    async def _ws_connect(self, url: str, options: dict[str, Any]) -> Any:
        with self._copy(url, options) as session:
            return await session.ws_connect(url, **options)

    @contextlib.contextmanager
    def _copy(self, url: str, options: dict[str, Any]) -> Iterator[aiohttp.ClientSession]:
        session = copy.copy(self._session)
        try:
            session._connector = self._connector
            # aiohttp replays a PUT or DELETE whose connection drops, though it may have applied.
            session._retry_connection = False
            # aiohttp would look for a login in ~/.netrc, and has its own rules for proxies.
            session._trust_env = False
            if not options.get("proxy") and (proxy := proxy_of(self._session, url)):
                options["proxy"], options["proxy_headers"] = proxy
                # Or the proxy would be sent the session's headers, a token among them.
                options["headers"] = session._prepare_headers(options.get("headers"))
                session._default_headers = CIMultiDict()
            yield session
        finally:
            session.detach()  # Or the copy would warn that it was never closed.


def is_usable(session: Any) -> bool:
    """Whether it is a real session, is open, and belongs to the running event loop."""
    # Not `isinstance`, which a mock can satisfy.
    is_real = issubclass(type(session), aiohttp.ClientSession)
    return is_real and not session.closed and session._loop is asyncio.get_running_loop()


def proxy_of(session: aiohttp.ClientSession, url: str) -> tuple[str, dict[str, str] | None] | None:
    """The URL and headers of the proxy that the environment gives this session for a URL."""
    if session.trust_env and not session._default_proxy and (proxy := proxy_from_environment(url)):
        return proxy.url, proxy_headers(proxy.login)
    return None


def proxy_headers(login: str | None) -> dict[str, str] | None:
    # aiohttp renames this header to Proxy-Authorization, for tunnels and plain requests alike.
    return {"Authorization": login} if login else None


def session_identity(session: Any) -> tuple[Any, ...]:
    """All that a program can put on a session and that may say who it is to the server."""
    if not isinstance(session, aiohttp.ClientSession):
        return (session,)
    hooks = tuple(getattr(session, "_middlewares", None) or ())
    return tuple(session.headers.items()), session.auth, session._request_class, hooks


def lift_limit(connector: Any) -> Callable[[], None]:
    """Allow one more connection, until the returned function is called.

    A watch holds its connection for minutes, and enough of them would starve all other requests.
    """
    limits = [name for name in ("_limit", "_limit_per_host") if getattr(connector, name, 0)]

    def change(by: int) -> None:
        for name in limits:
            setattr(connector, name, getattr(connector, name) + by)

    change(1)
    return lambda: change(-1)


def clone_connector(connector: Any) -> aiohttp.BaseConnector:
    """An empty, unlimited connector that reaches servers as this one does, even if it is closed."""
    clone: aiohttp.BaseConnector = copy.copy(connector)
    if not isinstance(clone, aiohttp.TCPConnector):
        aiohttp.BaseConnector.__init__(clone, limit=0)
        return clone
    # A resolver that the connector made for itself closes with it.
    resolver = None if getattr(connector, "_resolver_owner", False) else connector._resolver
    aiohttp.TCPConnector.__init__(clone, limit=0, ssl=connector._ssl, resolver=resolver)
    for name in vars(connector).keys() & {"_family", "_local_addr_infos", "_socket_factory"}:
        setattr(clone, name, getattr(connector, name))
    return clone
