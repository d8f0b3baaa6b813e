"""Keeps hold of the sockets that aiohttp has let go of, so that none outlives its client."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from typing import Any, cast

import aiohttp
from aiohttp.client_proto import ResponseHandler


class Sockets:
    """aiohttp ends a cancelled or timed-out request with a polite TLS close, and forgets it.

    That waits up to 30 s for a peer that may be gone, even after the session has closed.
    """

    def __init__(self) -> None:
        # Weak, as the handler of a proxy's tunnel is replaced without being told.
        self._handlers: weakref.WeakSet[_Handler] = weakref.WeakSet()

    def follow(self, connector: Any) -> None:
        """Note each connection that a connector makes from now on."""
        if getattr(getattr(connector, "_factory", None), "func", None) is ResponseHandler:
            connector._factory = self._make_handler

    def abort(self) -> None:
        for handler in list(self._handlers):
            if handler.socket is not None:
                with contextlib.suppress(AttributeError):  # From a TLS transport closed twice.
                    handler.socket.abort()

    def _make_handler(self) -> _Handler:
        self._handlers.add(handler := _Handler(asyncio.get_running_loop()))
        return handler


class _Handler(ResponseHandler):
    """aiohttp's protocol for one connection, which also remembers its socket and latest body."""

    socket: asyncio.Transport | None = None
    """Unlike `transport`, kept until it has really closed."""
    _body: aiohttp.StreamReader | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def connection_lost(self, error: BaseException | None) -> None:
        self.socket = None
        super().connection_lost(error)
        # Closing a session drops its connections, and would leave their readers waiting for ever.
        body, self._body = self._body, None
        if body is not None and not body.is_eof() and body.exception() is None:
            body.set_exception(aiohttp.ClientConnectionError("Connection closed"))

    def feed_data(self, message_and_body: Any, *size: Any) -> None:
        self._body = message_and_body[1]
        super().feed_data(message_and_body, *size)
