"""The HTTP side of a test server: the socket, the log, and the faults in force."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web
from multidict import CIMultiDict

from kcache.testing.apiserver.messages import WRITE_VERBS, Reply, Request, Stream
from kcache.testing.apiserver.status import StatusError
from kcache.testing.request_log import Predicate
from kcache.util import clock

_MAX_BODY = 3 * 1024 * 1024
_MAX_HEADER = 1024 * 1024
_COMPRESS_ABOVE = 128 * 1024
_log = logging.getLogger("kcache.testing")


class Handler(Protocol):
    """Answers the requests that the HTTP server receives."""

    def authenticate(self, request: Request) -> None: ...
    async def serve(self, request: Request) -> Reply | Stream: ...


class Disconnect(Exception):
    """Ends a request by closing its connection."""


class InjectedReply(Exception):
    """Ends a request with a given reply."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


@dataclass(eq=False)
class FaultRule:
    """Which requests a fault applies to, and what it does to them."""

    matches: Predicate
    times: int | None = None
    hits: int = 0
    before: Callable[[Request], Awaitable[None]] | None = None
    after: Callable[[Request], Awaitable[None]] | None = None
    around: Callable[[], AbstractAsyncContextManager[None]] | None = None
    event_delay: float | None = None
    chunk_size: int | None = None
    drops_events: bool = False
    released: int = 0
    """How many more events may pass without the delay."""
    held: int = 0
    """How many requests wait for it to be lifted."""

    def take(self, request: Request) -> bool:
        """Whether the fault applies to a request, which is then counted."""
        if self.hits == self.times or not self.matches(request):
            return False
        self.hits += 1
        return True


class HttpServer:
    """Listens on loopback, logs each request, and applies faults around its handler."""

    def __init__(self, handler: Handler, log: Callable[[Request], None], port: int) -> None:
        self.rules: list[FaultRule] = []
        self.watch_rules: list[FaultRule] = []
        self._streams: list[Stream] = []
        self.port = port
        self._handler = handler
        self._log_request = log
        self._writes: set[asyncio.Task[Reply | Stream]] = set()
        self._listener: asyncio.Server | None = None

    async def open(self) -> None:
        self._socket = self._bind()
        self._http = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            max_line_size=_MAX_HEADER,
            max_field_size=_MAX_HEADER,
        )
        await self.listen()

    async def listen(self) -> None:
        if self._listener is None:
            loop = asyncio.get_running_loop()
            self._listener = await loop.create_server(self._http, sock=self._socket, backlog=4096)

    async def refuse_connections(self) -> None:
        """Drop everything, as a killed server does, but keep the port from other programs."""
        if self._listener is not None:
            # A connection that was just accepted reaches aiohttp a few loop iterations later.
            # Stop accepting and wait for those, or they would stay open.
            asyncio.get_running_loop().remove_reader(self._socket)
            for _ in range(3):
                await asyncio.sleep(0)
            self._listener.close()
            self._listener = None
            self._socket = self._bind()
        for task in self._writes:
            task.cancel()
        for connection in self._http.connections:
            if connection.transport is not None:
                connection.transport.abort()
        for _ in range(3):
            await asyncio.sleep(0)

    async def close(self) -> None:
        await self.refuse_connections()
        self._socket.close()
        self.rules.clear()
        self.watch_rules.clear()

    @property
    def watches(self) -> list[Stream]:
        """The open streams, without those of logs."""
        return [
            stream for stream in self._streams if stream.request.verb == "watch" and not stream.cut
        ]

    def wake_streams(self) -> None:
        for stream in self._streams:
            stream.changed.set()

    def _bind(self) -> socket.socket:
        bound = socket.socket()
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(("127.0.0.1", self.port))
        except BaseException:
            bound.close()
            raise
        self.port = bound.getsockname()[1]
        return bound

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        async for chunk in http.content.iter_any():
            if len(body) <= _MAX_BODY:
                body += chunk
        query = {key: http.query[key] for key in http.query}
        request = Request(http.method, http.rel_url.raw_path, query, http.headers, bytes(body))
        try:
            if request.verb in WRITE_VERBS:
                # A write that has arrived goes ahead even if its client gives up on it.
                task = asyncio.create_task(self._answer(request), name="kcache fake write")
                self._writes.add(task)
                task.add_done_callback(self._forget)
                result = await asyncio.shield(task)
            else:
                result = await self._answer(request)
            if isinstance(result, Stream):
                return await self._stream(http, result)
            request.status = result.status
            return _response(request, result)
        except (Disconnect, ConnectionError):
            if http.transport is not None:
                http.transport.close()
            raise asyncio.CancelledError from None
        finally:
            request.open = False

    def _forget(self, task: asyncio.Task[Reply | Stream]) -> None:
        self._writes.discard(task)
        if not task.cancelled():
            task.exception()  # If the client has left, asyncio would log it as never retrieved.

    async def _answer(self, request: Request) -> Reply | Stream:
        try:
            try:
                self._handler.authenticate(request)
            finally:
                # `wait_caught_up()` makes lists. They are left out of the log, so that a test
                # can assert that the program under test made none.
                if request.headers.get("X-Kcache-Purpose") != "catch-up":
                    self._log_request(request)
            if len(request.body) > _MAX_BODY:
                raise StatusError(413, f"Request entity too large: limit is {_MAX_BODY}")
            return await self._serve_with_faults(request)
        except StatusError as refusal:
            return refusal.reply()
        except InjectedReply as answer:
            return answer.reply
        except Disconnect:
            raise
        except Exception as error:
            _log.exception("the fake apiserver failed on %r", request)
            return StatusError(500, f"kcache's fake apiserver failed: {error!r}").reply()

    async def _serve_with_faults(self, request: Request) -> Reply | Stream:
        async with contextlib.AsyncExitStack() as stack:
            afterwards = []
            for rule in list(self.rules):
                if rule in self.rules and rule.take(request):
                    if rule.before:
                        await rule.before(request)
                    if rule.around:
                        await stack.enter_async_context(rule.around())
                    if rule.after:
                        afterwards.append(rule.after)
            try:
                result = await self._handler.serve(request)
            except StatusError as refusal:
                result = refusal.reply()
            try:
                for step in afterwards:
                    await step(request)
            except BaseException:
                if isinstance(result, Stream):
                    result.on_close()
                raise
            return result

    async def _stream(self, http: web.BaseRequest, stream: Stream) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": stream.content_type})
        self._streams.append(stream)
        stream.request.status = 200
        try:
            await response.prepare(http)
            await response.write(b"")  # Newer aiohttp holds the headers back until a write.
            async for data in self._due(stream):
                await response.write(data)
            await response.write_eof()
            return response
        finally:
            self._streams.remove(stream)
            stream.on_close()

    async def _due(self, stream: Stream) -> AsyncIterator[bytes]:
        """A watch's bytes, when and how the faults in force let them through."""
        while not stream.cut:
            stream.changed.clear()
            in_force = self.watch_rules if stream.request.verb == "watch" else []
            rules = [rule for rule in in_force if rule.matches(stream.request)]
            delay = max((rule.event_delay or 0 for rule in rules if not rule.released), default=0)
            wait = stream.lines[0][0] + delay - clock.now() if stream.lines else None
            if wait is not None and wait <= 0:
                line = stream.lines.popleft()[1]
                for rule in rules:
                    rule.hits += 1
                    rule.released = max(0, rule.released - 1)
                if any(rule.drops_events for rule in rules):
                    continue
                if stream.cut_in_next_event:
                    yield line[: len(line) // 2]
                    break
                size = min((rule.chunk_size or len(line) for rule in rules), default=len(line))
                for start in range(0, len(line), size):
                    yield line[start : start + size]
                    if size < len(line):
                        await asyncio.sleep(0)
            elif wait is None and stream.ended and delay < float("inf"):
                return
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if wait == float("inf") else wait):
                        await stream.changed.wait()
        raise Disconnect


def _response(request: Request, reply: Reply) -> web.Response:
    body, headers = reply.body, CIMultiDict(reply.headers)
    if reply.status != 304:  # An HTTP cache would replace the stored body's type with this one.
        headers.setdefault("Content-Type", reply.content_type)
    if len(body) > _COMPRESS_ABOVE and "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
    return web.Response(status=reply.status, body=body, headers=headers)
