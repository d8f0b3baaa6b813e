"""Replies held in memory, in the two forms that the stock client hands out."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Self, cast

import aiohttp
from kubernetes_asyncio.client.rest import RESTResponse
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from kcache.client.answers import Answer
from kcache.transport.buffers import stream_of

_JSON = {"Content-Type": "application/json"}
FROM_CACHE = CIMultiDictProxy(CIMultiDict(_JSON | {"X-Kcache-Source": "cache"}))


class MemoryResponse:
    """What callers use of an `aiohttp.ClientResponse`, for `_preload_content=False`."""

    method = "GET"
    history = ()
    connection = None
    charset = None
    closed = True

    def __init__(
        self, url: str, status: int, body: bytes, headers: CIMultiDictProxy[str] = FROM_CACHE
    ) -> None:
        self.status = status
        self.reason = next((known.phrase for known in HTTPStatus if known == status), "")
        self.ok = status < 400
        self.headers = headers
        self.content_type = headers.get("Content-Type", "").partition(";")[0]
        self.content_length = len(body)
        self._url = url
        self._body = body

    @functools.cached_property
    def content(self) -> aiohttp.StreamReader:
        return stream_of(self._body)

    @property
    def url(self) -> URL:
        return URL(self._url)

    real_url = url

    @property
    def request_info(self) -> aiohttp.RequestInfo:
        return aiohttp.RequestInfo(self.url, "GET", CIMultiDictProxy(CIMultiDict()), self.url)

    async def read(self) -> bytes:
        return self._body

    async def text(self, encoding: str | None = None, errors: str = "strict") -> str:
        return self._body.decode(encoding or "utf-8", errors)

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

    def release(self) -> Done:
        return Done()

    def close(self) -> None:
        pass

    async def wait_for_close(self) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        pass

    def _error(self, kind: type[aiohttp.ClientResponseError], message: str) -> Exception:
        headers = self.headers
        return kind(self.request_info, (), status=self.status, message=message, headers=headers)


class Done:
    """May be awaited, and need not be."""

    def __await__(self) -> Any:
        return iter(())


class _Undecoded:
    def decode(self, encoding: str) -> Self:
        return self


class CachedResponse(RESTResponse):
    """Makes its text only if someone wants it: models come straight from the store.

    The stock client runs `response.data = response.data.decode(...)` before it deserializes,
    so until that assignment `data` is a placeholder that costs nothing to decode.
    """

    status = 200
    reason = "OK"

    def __init__(self, url: str, answer: Answer) -> None:
        self.answer: Answer | None = answer
        self._url = url
        self._data: Any = _Undecoded()

    @property
    def data(self) -> Any:
        if self._data is None and self.answer is not None:
            self._data = self.answer.json().decode()
        return self._data

    @data.setter
    def data(self, value: Any) -> None:
        if isinstance(value, _Undecoded):
            self._data = None
        else:  # A subclass's `deserialize` has edited the text, so that is what counts.
            self._data, self.answer = value, None

    @property
    def aiohttp_response(self) -> aiohttp.ClientResponse:  # type: ignore[override]
        return cast(Any, MemoryResponse(self._url, 200, self.data.encode()))  # type: ignore[no-any-return]

    def getheaders(self) -> CIMultiDictProxy[str]:
        return FROM_CACHE

    def getheader(self, name: str, default: str | None = None) -> str | None:
        return FROM_CACHE.get(name, default)
