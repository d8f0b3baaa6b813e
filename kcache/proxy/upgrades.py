"""Passes on `exec`, `attach` and `port-forward`, which leave HTTP for a websocket or SPDY."""

from __future__ import annotations

import asyncio
import contextlib

from aiohttp import web

from kcache.clients.async_owner import SessionBackend
from kcache.transport.messages import Request

_END_OF_HEAD = b"\r\n\r\n"


async def tunnel(
    incoming: web.BaseRequest, request: Request, backend: SessionBackend
) -> web.StreamResponse:
    """Send the request on a connection of its own, and then copy bytes until either side ends."""
    client = incoming.transport
    assert client is not None
    assert request.verbatim is not None
    url, headers, connection = await backend.connect(request)
    with contextlib.closing(connection):
        server = connection.transport
        assert server is not None
        headers["Host"], headers["Connection"] = url.raw_authority, "Upgrade"
        if body := request.verbatim.body:
            headers["Content-Length"] = str(len(body))
        lines = [f"{request.method} {url.raw_path_qs} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        ended = asyncio.Event()
        _Reply(server, client, ended)
        backend.engine.transport.tally.add("requests", request.target)
        server.write("\r\n".join(lines).encode(errors="surrogateescape") + _END_OF_HEAD + body)
        try:
            await ended.wait()
        finally:
            client.close()  # After what is buffered for it.
    return web.Response()  # It goes nowhere.


class _Pipe(asyncio.Protocol):
    """Takes a connection over from aiohttp, and writes what it brings to another."""

    def __init__(
        self, source: asyncio.Transport, sink: asyncio.Transport, ended: asyncio.Event
    ) -> None:
        self._source = source
        self._sink = sink
        self._ended = ended
        self._former = source.get_protocol()
        source.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        if not self._sink.is_closing():
            self._sink.write(data)

    # When this connection cannot take more, the other must stop bringing it.

    def pause_writing(self) -> None:
        self._sink.pause_reading()

    def resume_writing(self) -> None:
        self._sink.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()
        self._former.connection_lost(error)


class _Reply(_Pipe):
    """The server's side. The client's bytes pass only once the server has agreed to upgrade."""

    _head: bytes | None = b""

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            head, end, rest = (self._head + data).partition(_END_OF_HEAD)
            if not end:
                self._head = head
                return
            self._head = None
            if head.split(maxsplit=2)[1:2] == [b"101"]:
                _Pipe(self._sink, self._source, self._ended)
            else:  # Further requests on this connection would pass the engine by.
                head += b"\r\nConnection: close"
            data = head + end + rest
        super().data_received(data)
