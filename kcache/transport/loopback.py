"""Puts the engine's answers into HTTP, so that the program's library parses them as the server's.

Types, timeouts, `Watch.stop()` and clean-up are then the library's own.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Mapping
from http.client import responses

from kcache.transport.messages import Response, Stream
from kcache.util.tasks import Tasks, cancel

_LAST_CHUNK = b"0\r\n\r\n"
# These describe the bytes that the server sent, and the engine's body is already decoded.
_FRAMING = ("content-encoding", "content-length", "transfer-encoding", "connection")
# The server sends a longer body in chunks, which urllib3's `read_chunked` depends on.
_LONGEST_UNCHUNKED = 2048


def as_http(response: Response) -> bytes:
    """A reply whose whole body is at hand."""
    status, headers, body = response.status, response.headers, response.body or b""
    if len(body) > _LONGEST_UNCHUNKED:
        return _head(status, headers) + _chunk(body) + _LAST_CHUNK
    return _head(status, headers, len(body)) + body


def serve(headers: Mapping[str, str], stream: Stream, tasks: Tasks) -> socket.socket:
    """A socket on which any one request is answered with this stream, until either side closes."""
    ours, theirs = socket.socketpair()

    def let_go(_: object) -> None:
        stream.close()
        ours.close()

    ours.setblocking(False)
    tasks.spawn(_answer(ours, headers, stream, tasks), "serve a watch").add_done_callback(let_go)
    return theirs


async def _answer(
    peer: socket.socket, headers: Mapping[str, str], stream: Stream, tasks: Tasks
) -> None:
    loop, request = tasks.loop, b""
    while not request.endswith(b"\r\n\r\n"):
        if not (received := await loop.sock_recv(peer, 65536)):
            return
        request += received
    hang_up = tasks.spawn(loop.sock_recv(peer, 1), "notice the end of a served watch")
    hang_up.add_done_callback(lambda _: stream.close())
    try:
        await loop.sock_sendall(peer, _head(200, headers))
        while chunk := await _read_or_end(peer, stream):
            await loop.sock_sendall(peer, _chunk(chunk))
        if not hang_up.done() or hang_up.cancelled():
            await loop.sock_sendall(peer, _LAST_CHUNK)
    finally:
        await cancel(hang_up)


async def _read_or_end(peer: socket.socket, stream: Stream) -> bytes:
    """If the engine closes meanwhile, the watch ends cleanly, and the program starts another."""
    try:
        return await stream.read()
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            peer.send(_LAST_CHUNK)
        raise


def _head(status: int, headers: Mapping[str, str], length: int | None = None) -> bytes:
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    lines = [f"{name}: {value}" for name, value in headers.items() if name.lower() not in _FRAMING]
    text = "\r\n".join([f"HTTP/1.1 {status} {responses.get(status, '')}", *lines, framing, "", ""])
    return text.encode("latin-1", "replace")


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
