"""Bytes in memory, behind aiohttp's streaming interface."""

from __future__ import annotations

import asyncio
import io
from typing import Any, cast

import aiohttp


class _NoSocket:
    """Stands in for the protocol whose flow a StreamReader controls."""

    connected = True
    _reading_paused = False

    def pause_reading(self, *args: Any, **options: Any) -> None:
        pass

    resume_reading = pause_reading


def stream_of(body: bytes) -> aiohttp.StreamReader:
    # The limit also bounds a line's length, and a whole list is one line.
    limit = max(len(body), 2**16)
    stream = aiohttp.StreamReader(cast(Any, _NoSocket()), limit, loop=asyncio.get_running_loop())
    stream.feed_data(body)
    stream.feed_eof()
    return stream


async def read_and_rewind(response: aiohttp.ClientResponse) -> bytes:
    """Read a response's body, and leave it to be read again in any of aiohttp's ways."""
    # Grown in place: aiohttp's `read` joins the chunks, and so holds a large list twice over.
    buffer = io.BytesIO()
    try:
        while chunk := await response.content.readany():
            buffer.write(chunk)
    except BaseException:
        response.close()
        raise
    body = buffer.getvalue()
    response.content = stream_of(body)
    return body
