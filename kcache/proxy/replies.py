"""Sends replies at each client's own pace, and bounds the memory that waits for slow clients."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from aiohttp import web

from kcache.transport.messages import Response

MOST_HELD_BYTES = 64 * 1024 * 1024
# The apiserver gives a client as long to take a reply.
SECONDS_TO_TAKE_REPLY = 60.0
# A connection's buffers hold about this much in any case.
_PIECE_BYTES = 256 * 1024

# These describe one connection or its encoding, and the proxy has two connections.
OF_ONE_HOP = frozenset(
    [
        *("accept-encoding", "authorization", "connection", "content-length", "expect", "host"),
        *("keep-alive", "proxy-authorization", "proxy-connection", "te", "transfer-encoding"),
    ]
)


class Memory:
    """The bytes of all replies that are held until their clients have taken them."""

    def __init__(self) -> None:
        self.held = 0

    @contextlib.contextmanager
    def share(self) -> Iterator[Share]:
        share = Share(self)
        try:
            yield share
        finally:
            share.hold(0)


class Share:
    """What one reply holds."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.size = 0

    def hold(self, size: int) -> None:
        self._memory.held += size - self.size
        self.size = size

    def try_to_hold(self, size: int) -> bool:
        """One reply may pass the limit, or no cache could ever answer a list of that size."""
        has_room = size <= _PIECE_BYTES or self._memory.held - self.size < MOST_HELD_BYTES
        if has_room:
            self.hold(size)
        return has_room


async def relay(
    incoming: web.BaseRequest, response: Response, *, is_decoded: bool = True
) -> web.StreamResponse:
    """`is_decoded`: the body no longer has the `Content-Encoding` that its headers may name."""
    dropped = OF_ONE_HOP - {"content-length"}
    if is_decoded and "Content-Encoding" in response.headers:
        dropped = OF_ONE_HOP | {"content-encoding"}
    headers = [each for each in response.headers.items() if each[0].lower() not in dropped]
    body = response.body or b""
    if response.stream is None and len(body) <= _PIECE_BYTES:
        return web.Response(status=response.status, headers=headers, body=body)
    outgoing = web.StreamResponse(status=response.status, headers=headers)
    try:
        if response.stream is None:
            outgoing.content_length = len(body)
            async with asyncio.timeout(SECONDS_TO_TAKE_REPLY):
                await outgoing.prepare(incoming)
                # Written at once, all of it would be copied into the connection's buffers.
                for start in range(0, len(body), _PIECE_BYTES):
                    await outgoing.write(body[start : start + _PIECE_BYTES])
        else:
            with contextlib.closing(response.stream) as stream:
                await outgoing.prepare(incoming)
                while chunk := await stream.read():
                    if response.on_chunk is not None:
                        response.on_chunk(chunk)
                    await outgoing.write(chunk)
    except Exception:
        # The client must see that the reply was cut, and not a clean end.
        if incoming.transport is not None:
            incoming.transport.abort()
    return outgoing
