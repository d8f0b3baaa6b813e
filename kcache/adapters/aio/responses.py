"""What callers use of an `aiohttp.ClientResponse`, for replies that came from a cache."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import weakref
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Self

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from kcache.adapters.aio.readers import PullingReader, reader_of
from kcache.transport.messages import Response, Stream

_REASONS = {known.value: known.phrase for known in HTTPStatus}


def aiohttp_response(url: str, response: Response) -> Any:
    """The server's own response if there is one, and else one that behaves like it."""
    if response.native is not None:
        return response.native
    if response.stream is not None and response.body is None:
        return ServedWatch(url, response, response.stream)
    return MemoryResponse(url, response)


class Done:
    """May be awaited, and need not be."""

    def __await__(self) -> Any:
        return iter(())


class MemoryResponse:
    """A reply whose whole body is at hand."""

    method = "GET"
    history = ()
    connection = None
    charset = None
    closed = True

    def __init__(self, url: str, response: Response) -> None:
        self.status = response.status
        self.reason = _REASONS.get(response.status, "")
        self.ok = response.status < 400
        self._url = url
        self._response = response

    @functools.cached_property
    def headers(self) -> CIMultiDictProxy[str]:
        return CIMultiDictProxy(CIMultiDict(self._response.headers))

    @functools.cached_property
    def content(self) -> aiohttp.StreamReader:
        return reader_of(self._response.body or b"")

    @property
    def content_type(self) -> str:
        return self.headers.get("Content-Type", "").partition(";")[0]

    @property
    def content_length(self) -> int | None:
        body = self._response.body
        return None if body is None else len(body)

    @property
    def url(self) -> URL:
        return URL(self._url)

    real_url = url

    @property
    def request_info(self) -> aiohttp.RequestInfo:
        return aiohttp.RequestInfo(self.url, "GET", CIMultiDictProxy(CIMultiDict()), self.url)

    async def read(self) -> bytes:
        return self._response.body or b""

    async def text(self, encoding: str | None = None, errors: str = "strict") -> str:
        return (await self.read()).decode(encoding or "utf-8", errors)

    async def json(
        self,
        *,
        encoding: str | None = None,
        loads: Callable[[str], Any] = json.loads,
        content_type: str | None = "application/json",
    ) -> Any:
        if content_type and content_type not in self.content_type:
            message = f"Attempt to decode JSON with unexpected mimetype: {self.content_type}"
            raise self._error(aiohttp.ContentTypeError, message)
        return loads(await self.text(encoding))

    def get_encoding(self) -> str:
        return "utf-8"

    def raise_for_status(self) -> None:
        if not self.ok:
            raise self._error(aiohttp.ClientResponseError, self.reason)

    def close(self) -> None:
        pass

    def release(self) -> Done:
        self.close()
        return Done()

    async def wait_for_close(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _error(self, kind: type[aiohttp.ClientResponseError], message: str) -> Exception:
        headers = self.headers
        return kind(self.request_info, (), status=self.status, message=message, headers=headers)


class ServedWatch(MemoryResponse):
    """A watch whose events come from a cache. It ends when it is closed, or dropped."""

    def __init__(self, url: str, response: Response, stream: Stream) -> None:
        super().__init__(url, response)
        self.content = PullingReader(stream.read, lambda _: stream.close())
        self._body: bytes | None = None
        # On the reader, since a program may keep nothing else.
        loop = asyncio.get_running_loop()
        weakref.finalize(self.content, _close_soon, loop, stream).atexit = False

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return self.content.is_eof() or self.content.exception() is not None

    async def read(self) -> bytes:
        if self._body is None:
            try:
                self._body = await self.content.read()
            finally:
                self.close()
        return self._body

    def close(self) -> None:
        if self.content.exception() is None:
            self.content.set_exception(aiohttp.ClientConnectionError("Connection closed"))


def _close_soon(loop: asyncio.AbstractEventLoop, stream: Stream) -> None:
    # A finalizer may run on any thread, in the middle of anything, and after the loop has closed.
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(stream.close)
