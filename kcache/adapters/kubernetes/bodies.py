"""The body of a reply from the server, read under the engine's timeouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from urllib3 import HTTPResponse
from urllib3.exceptions import ProtocolError

from kcache.adapters.kubernetes.pools import Interrupter
from kcache.adapters.kubernetes.responses import in_memory
from kcache.transport.messages import Stream
from kcache.util.thread_runtime import ThreadRuntime

_READ_SIZE = 256 * 1024
# A socket times out this long after the engine's deadline, so that the engine sees it as passed.
_MARGIN = 0.001


def socket_timeout(limit: float | None, time_left: float) -> float | None:
    """The sooner of a request's own limit and the engine's deadline."""
    seconds = min(limit or math.inf, max(time_left, 0) + _MARGIN)
    return None if seconds == math.inf else seconds


class Body(Stream):
    """A urllib3 response as the engine's stream. It is also the `Response.native`."""

    def __init__(
        self, response: Any, runtime: ThreadRuntime, read_timeout: float | None, sent_as: object
    ) -> None:
        self.response = response
        """What the program gets."""
        self.sent_as = sent_as
        """The credentials of the attempt."""
        self._runtime = runtime
        self._read_timeout = read_timeout
        self._chunks: Iterator[bytes] = response.stream(_READ_SIZE, decode_content=True)
        self._interrupter: Interrupter | None = None
        self._closed = self._ended = False
        self._set_timeout(read_timeout)

    async def read(self) -> bytes:
        if self._ended:
            return b""
        if self._closed:
            raise ProtocolError("the response was closed before its end")
        self._set_timeout(socket_timeout(self._read_timeout, self._runtime.time_left()))
        try:
            self._interrupter = interrupter = Interrupter()
            interrupter.aim(self._socket())
            chunk = self._runtime.call_unlocked(lambda: self._next_chunk(interrupter), interrupter)
        except BaseException:
            self._closed = True
            raise
        finally:
            self._interrupter = None
            if self._closed:
                self._release()
        self._ended = not chunk and not self._closed
        return chunk or await self.read()

    def close(self) -> None:
        if not (self._closed or self._ended):
            self._closed = True
            if self._interrupter is None:
                self._release()
            else:
                self._interrupter()  # The thread that reads releases it.

    def rewind(self, body: bytes) -> None:
        self.close()
        read = self.response
        self.response = in_memory(read.status, read.headers, body, read.reason)

    def tap(self, listener: Callable[[bytes], None]) -> None:
        self.response.__class__ = _Tapped
        self.response.listener = listener

    def _next_chunk(self, interrupter: Interrupter) -> bytes:
        chunk = next(self._chunks, b"")
        interrupter.aim(self._socket())  # At the end, it has gone back to the pool.
        return chunk

    def _socket(self) -> Any:
        return getattr(self.response.connection, "sock", None)

    def _set_timeout(self, seconds: float | None) -> None:
        connected = self._socket()
        if connected is not None and connected.gettimeout() != seconds:
            connected.settimeout(seconds)

    def _release(self) -> None:
        self.response.close()
        self.response.release_conn()


class _Tapped(HTTPResponse):
    """A response that shows its body to a listener. All other ways to read it end in these."""

    listener: Callable[[bytes], None]

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        return self._show(super().read(*args, **kwargs))

    def read1(self, *args: Any, **kwargs: Any) -> bytes:
        return self._show(super().read1(*args, **kwargs))

    def read_chunked(self, *args: Any, **kwargs: Any) -> Any:
        for chunk in super().read_chunked(*args, **kwargs):
            yield self._show(chunk)

    def _show(self, chunk: bytes) -> bytes:
        if chunk:
            self.listener(chunk)
        return chunk
