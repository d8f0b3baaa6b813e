"""urllib3 responses that no socket is behind."""

from __future__ import annotations

import http.client
import io
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from urllib3 import HTTPResponse
from urllib3._collections import HTTPHeaderDict

from kcache.transport.messages import Response, Stream
from kcache.util.thread_runtime import ThreadRuntime


class InMemory(HTTPResponse):
    """A reply whose whole body is at hand."""

    def read_chunked(self, amt: int | None = None, decode_content: bool | None = None) -> Any:
        """The server sends all but its shortest replies in chunks."""
        return self.stream(amt)


class _Body(io.BytesIO):
    """Closes once it is read whole, as a socket's reply does. `stream(None)` reads until then."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size is None or size < 0:
            self.close()
        return data


def in_memory(
    status: int,
    headers: Mapping[str, str],
    body: bytes,
    reason: str | None = None,
    kind: type[InMemory] = InMemory,
) -> HTTPResponse:
    """A response that has yet to be read, with a body that is already decompressed."""
    headers = HTTPHeaderDict(headers)
    if headers.pop("Content-Encoding", None):
        headers.discard("Content-Length")
    return kind(
        _Body(body),
        headers,
        status,
        version=11,
        reason=reason or http.client.responses.get(status),
        preload_content=False,
        enforce_content_length=False,
    )


class Log(InMemory):
    """A reply that holds a pod's log, as valid UTF-8."""


class Deferred:
    """A cache's answer that shows the stock code an empty body, as it will become a model.

    The stock code reads and decodes a body before it asks for the model. For a list, building
    that body would cost more than all the rest.
    """

    __slots__ = ("answer",)

    status = 200
    reason = "OK"
    data = b""

    def __init__(self, answer: Response) -> None:
        self.answer = answer

    @property
    def headers(self) -> HTTPHeaderDict:
        return HTTPHeaderDict(self.answer.headers)

    def getheaders(self) -> HTTPHeaderDict:
        return self.headers

    def getheader(self, name: str, default: str | None = None) -> str | None:
        return self.answer.headers.get(name, default)


class ServedWatch(HTTPResponse):
    """A watch whose events come from the engine. Any thread may close it."""

    def __init__(self, response: Response, stream: Stream, runtime: ThreadRuntime) -> None:
        self._events = _Events(stream, runtime)
        super().__init__(
            self._events,  # type: ignore[arg-type]
            HTTPHeaderDict(response.headers),
            response.status,
            version=11,
            reason="OK",
            preload_content=False,
        )

    def stream(self, amt: int | None = 2**16, decode_content: bool | None = None) -> Any:
        """As with a chunked reply, each piece comes as soon as it is there."""
        while chunk := self._events.read1(amt):
            yield chunk

    def read_chunked(self, amt: int | None = None, decode_content: bool | None = None) -> Any:
        return self.stream(amt)

    def shutdown(self, how: int = 0) -> None:
        self._events.close()

    @property
    def connection(self) -> Any:
        """`Watch.stop` ends a read in another thread with `connection.sock.shutdown`."""
        return SimpleNamespace(sock=self)

    def __del__(self) -> None:
        if hasattr(self, "_events"):  # Ctrl-C may have ended `__init__`.
            self._events.drop()


class _Events:
    """The engine's stream, as the file that a urllib3 response reads."""

    def __init__(self, stream: Stream, runtime: ThreadRuntime) -> None:
        self.closed = False
        self._stream = stream
        self._runtime = runtime
        self._unread = io.BytesIO()

    def read1(self, size: int | None = None) -> bytes:
        if not (chunk := self._unread.read(size)) and not self.closed:
            self._unread = io.BytesIO(self._runtime.run(self._stream.read()))
            if not (chunk := self._unread.read(size)):
                self.close()
        return chunk

    def read(self, size: int | None = None) -> bytes:
        return b"".join(self._rest()) if size is None else self.read1(size)

    def close(self) -> None:
        if not (self.closed or self._runtime.abandoned):
            self.closed = True
            with self._runtime.lock:
                self._stream.close()

    def drop(self) -> None:
        if not self.closed:
            self._runtime.call_soon(self.close)

    def _rest(self) -> Iterator[bytes]:
        return iter(self.read1, b"")
