"""Bytes that come from no socket of their own, behind aiohttp's streaming interface."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

import aiohttp

# With no socket to pause, this only bounds the length of a line, and a whole list is one line.
_LIMIT = 2**31


class _NoSocket:
    """Stands in for the protocol whose flow a StreamReader controls."""

    connected = True
    _reading_paused = False

    def pause_reading(self, *arguments: Any, **options: Any) -> None:
        pass

    resume_reading = pause_reading


def reader_of(body: bytes) -> aiohttp.StreamReader:
    reader = aiohttp.StreamReader(cast(Any, _NoSocket()), _LIMIT, loop=asyncio.get_running_loop())
    reader.feed_data(body)
    reader.feed_eof()
    return reader


class PullingReader(aiohttp.StreamReader):
    """Fetches its next bytes only when they are asked for, so it needs no task and no queue.

    `interrupt` is told when the response is closed, and must end a `read` that is waiting.
    """

    def __init__(
        self,
        read: Callable[[], Awaitable[bytes]],
        interrupt: Callable[[BaseException], object],
    ) -> None:
        super().__init__(cast(Any, _NoSocket()), _LIMIT, loop=asyncio.get_running_loop())
        self._read = read
        self._interrupt = interrupt

    def set_exception(self, error: Any, *cause: Any) -> None:
        super().set_exception(error, *cause)
        self._interrupt(error)

    async def _wait(self, func_name: str) -> None:
        """Every way of reading calls this when the buffer is empty."""
        chunk = await self._read()
        if (error := self.exception()) is not None:
            raise error
        if chunk:
            self.feed_data(chunk)
        else:
            self.feed_eof()
