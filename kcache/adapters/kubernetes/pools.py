"""urllib3 pools: kcache's own twin of the program's, and what a forked child does with both."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import socket
import weakref
from contextvars import ContextVar
from typing import Any

from urllib3 import PoolManager

from kcache.transport.backend import Route

# urllib3 logs a warning for each connection that comes back to a full pool, as all watches do at
# once when the server restarts. The size does not limit how many connections are open.
_TWIN_SIZE = 256

_managers = weakref.WeakSet[PoolManager]()
_own_sockets = weakref.WeakSet[socket.socket]()


class Interrupter:
    """Ends another thread's wait on a socket. Closing the socket would block until that returns."""

    def __init__(self) -> None:
        self._socket: Any = None
        self._wanted = False
        self._process = os.getpid()

    def __call__(self) -> None:
        self._wanted = True
        # In a forked child, this would cut the parent's connection.
        if self._socket is not None and self._process == os.getpid():
            with contextlib.suppress(OSError):
                # TLS inside a proxy's TLS is no socket, but wraps one.
                getattr(self._socket, "socket", self._socket).shutdown(socket.SHUT_RDWR)

    def aim(self, connected: object) -> None:
        self._socket = connected
        if self._wanted:
            self()


awaiting_reply: ContextVar[Interrupter] = ContextVar("kcache.awaiting_reply")
"""A twin's connection aims this at its socket before it waits for a reply's headers."""


def twin_of(manager: PoolManager) -> PoolManager:
    """A manager with the same settings and connections of its own."""
    twin = copy.copy(manager)
    _forget_connections(twin)
    twin.connection_pool_kw = manager.connection_pool_kw | {"maxsize": _TWIN_SIZE, "block": False}
    classes = manager.pool_classes_by_scheme
    twin.pool_classes_by_scheme = {scheme: _tracking(classes[scheme]) for scheme in classes}
    return twin


def close_pools(manager: PoolManager) -> None:
    """Close the idle connections now. urllib3 2 would leave that to the garbage collector."""
    for key in manager.pools.keys():  # noqa: SIM118 (it cannot be iterated over)
        manager.pools[key].close()
    manager.clear()


def proxy_of(manager: PoolManager) -> str | None:
    proxy = getattr(manager, "proxy_url", manager.proxy)  # The first is that of SOCKS.
    return None if proxy is None else str(proxy)


def route_of(host: str, manager: PoolManager) -> Route:
    settings = manager.connection_pool_kw
    return Route(host, settings.get("server_hostname"), proxy_of(manager), settings.get("ca_certs"))


def renew_after_fork(manager: PoolManager) -> None:
    """Have a forked child make new connections. Two processes on one garble each other's TLS."""
    _managers.add(manager)


def _forget_connections(manager: Any) -> None:
    pools = manager.pools
    manager.pools = type(pools)(pools._maxsize, pools.dispose_func)


@functools.cache
def _tracking(pool: Any) -> Any:
    def connect(self: Any) -> None:
        pool.ConnectionCls.connect(self)
        _own_sockets.add(self.sock)

    def getresponse(self: Any, *args: Any, **kwargs: Any) -> Any:
        awaiting_reply.get().aim(self.sock)
        return pool.ConnectionCls.getresponse(self, *args, **kwargs)

    methods = {"connect": connect, "getresponse": getresponse}
    connection = type(pool.ConnectionCls.__name__, (pool.ConnectionCls,), methods)
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


def _disown_connections() -> None:
    for manager in _managers:
        _forget_connections(manager)
    if _own_sockets:
        # Under gevent the reflectors survive a fork, and would take events that are the parent's.
        # So each of their descriptors now refers to a socket that is at its end.
        ended, peer = socket.socketpair()
        with ended, peer:
            for inherited in _own_sockets:
                if inherited.fileno() >= 0:
                    os.dup2(ended.fileno(), inherited.fileno(), inheritable=False)
        _own_sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_connections)
