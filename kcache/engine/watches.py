"""Serves a program's watch from a cache, and hands it to the server when the cache cannot go on."""

from __future__ import annotations

import contextlib
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from kcache.engine.answers import HEADERS, METADATA_ONLY, failure, object_json
from kcache.engine.reads import Read
from kcache.informers.cache import Cache
from kcache.informers.changes import Change
from kcache.objects.documents import status_of
from kcache.objects.versions import ordinal
from kcache.transport.backend import Backend
from kcache.transport.messages import Response, Stream
from kcache.transport.timeouts import Timeouts
from kcache.util import clock
from kcache.util.runtime import Pacer, Runtime

Resume = Callable[[int, int], Awaitable[Response]]
"""Asks the server for the same watch, from a version and for so many seconds."""

# A consumer that lags by more than this is handed to the server, which has its own buffers.
MOST_WAITING_CHANGES = 10_000
MOST_WAITING_BYTES = 16 * 1024 * 1024
# The rest are the server's own figures.
BOOKMARK_INTERVAL = 60.0
_LAST_BOOKMARK = 2.0
_DEFAULT_SECONDS = (1800, 3600)
_CHUNK_BYTES = 64 * 1024


def can_serve(cache: Cache, read: Read) -> bool:
    """Whether the cache has every change that the watch has missed."""
    log = cache.change_log
    if not log.version:
        return False
    if not read.version or log.reaches_back_to(read.version, read.query.within(cache.scope)):
        return True
    # A watch of one object has missed nothing if that object is no newer than its version.
    if read.query.required("metadata.name") is None:
        return False
    held = cache.select(read.query)
    is_one = read.query.namespace is not None or not cache.converter.resource.namespaced
    return is_one and bool(held) and (ordinal(held[0].version) or math.inf) <= read.version


class ServedWatch(Stream):
    """The body of one watch. Its events are those that the server would send, in its order."""

    def __init__(
        self,
        cache: Cache,
        read: Read,
        timeouts: Timeouts,
        backend: Backend,
        runtime: Runtime,
        resume: Resume,
    ) -> None:
        now, log, query = clock.now(), cache.change_log, read.query.within(cache.scope)
        self._cache = cache
        self._read = read
        self._timeouts = timeouts
        self._backend = backend
        self._runtime = runtime
        self._resume = resume
        self._signal = runtime.signal()
        self._pacer = Pacer(runtime)
        self._began = now
        self._ends = now + (read.seconds or random.uniform(*_DEFAULT_SECONDS))
        self._bookmark_due = self._next_bookmark(now)
        self._waiting: deque[Change] = deque(
            log.since(read.version, query)
            if read.version
            else (Change("ADDED", packed, initial=True) for packed in cache.select(query))
        )
        self._most_waiting = len(self._waiting) + MOST_WAITING_CHANGES
        self._waiting_bytes = sum(change.size for change in self._waiting)
        self._most_bytes = self._waiting_bytes + MOST_WAITING_BYTES
        self._detached_at: int | None = None
        self._server: Stream | None = None
        self._is_over = False
        log.follow(self, query)

    def response(self) -> Response:
        return Response(200, HEADERS, stream=self)

    def offer(self, change: Change) -> bool:
        if len(self._waiting) >= self._most_waiting or self._waiting_bytes > self._most_bytes:
            return False
        if clock.now() > self._ends:
            return False  # Nobody may be reading, and the server would have hung up.
        # A watch can start from a version that the cache has yet to reach.
        if int(change.version) > self._read.version:
            self._waiting.append(change)
            self._waiting_bytes += change.size
            self._signal.notify()
        return True

    def detach(self, version: int) -> None:
        self._cache.change_log.unfollow(self)
        self._detached_at = max(version, self._read.version)
        self._signal.notify()

    async def read(self) -> bytes:
        if self._pacer.due:
            await self._pacer.pause()
        total, _, silence = self._timeouts
        limits = {
            "total": self._began + (total or math.inf) - clock.now(),
            "read": silence or math.inf,
        }
        limit: Any = min(limits, key=limits.__getitem__)
        try:
            if self._waiting and limits[limit] > 0:
                return self._take_chunk()
            async with self._runtime.timeout(limits[limit]):
                return await self._next_chunk()
        except TimeoutError:
            self.close()
            message = f"the watch of {self._cache.converter.resource} timed out"
            raise self._backend.timeout_error(limit, message) from None

    async def read_to_end(self) -> bytes:
        with contextlib.closing(self):
            chunks = []
            while chunk := await self.read():
                chunks.append(chunk)
            return b"".join(chunks)

    def close(self) -> None:
        with self._runtime.lock:
            self._is_over = True
            self._cache.change_log.unfollow(self)
            self._waiting.clear()
            self._signal.notify()
            if self._server is not None:
                self._server.close()

    async def _next_chunk(self) -> bytes:
        log = self._cache.change_log
        while not self._is_over:
            now = clock.now()
            if self._server is not None:
                return await self._server.read()
            if self._waiting:
                await self._runtime.sleep(0)  # Lets a timeout that has run out fire first.
                return self._take_chunk()
            if now >= self._ends or self._runtime.closed:
                self.close()
            elif self._detached_at is not None:
                if refusal := await self._hand_to_server(self._detached_at):
                    return refusal
            elif (fresh_for := self._cache.seconds_left) <= 0:
                self.detach(log.version)
            elif now >= self._bookmark_due:
                self._bookmark_due = self._next_bookmark(now)
                return self._bookmark(max(log.version, self._read.version))
            else:
                seconds = min(self._ends - now, self._bookmark_due - now, fresh_for)
                await self._signal.until(self._has_news, seconds)
        return b""

    def _has_news(self) -> bool:
        return bool(self._waiting) or self._detached_at is not None or self._is_over

    async def _hand_to_server(self, version: int) -> bytes | None:
        """Gives the event that reports a refusal, as the server does once a watch has begun."""
        response = await self._resume(version, math.ceil(self._ends - clock.now()))
        self._server = response.stream
        if response.ok and not self._is_over:
            return None
        self.close()
        # When a resource is removed, the server ends its watches cleanly.
        if response.ok or response.status == 404:
            return None
        error = response.refusal(f"watch {self._cache.converter.resource}")
        as_status = failure(error.status, error.reason.replace(" ", ""), str(error))
        return _event(
            "ERROR", msgspec.json.encode(status_of(error.body) or status_of(as_status.body))
        )

    def _take_chunk(self) -> bytes:
        lines, size = [], 0
        while self._waiting and size < _CHUNK_BYTES:
            change = self._waiting.popleft()
            self._waiting_bytes -= change.size
            document = object_json(change.packed, metadata_only=self._read.metadata_only)
            if change.left_at is not None:
                document = _with_version(document, change.left_at)
            lines.append(_event(change.type, document))
            size += len(document)
        return b"".join(lines)

    def _next_bookmark(self, now: float) -> float:
        if not self._read.wants_bookmarks:
            return math.inf
        last = self._ends - _LAST_BOOKMARK
        return min(now + BOOKMARK_INTERVAL, last) if now < last else math.inf

    def _bookmark(self, version: int) -> bytes:
        resource = self._cache.converter.resource
        kind = {"kind": resource.kind, "apiVersion": resource.api_version}
        marker = {"metadata": {"resourceVersion": str(version)}}
        document = (METADATA_ONLY if self._read.metadata_only else kind) | marker
        return _event("BOOKMARK", msgspec.json.encode(document))


def _event(kind: str, document: bytes) -> bytes:
    return b'{"type":"%s","object":%s}\n' % (kind.encode(), document)


def _with_version(document: bytes, version: str) -> bytes:
    members: dict[str, Any] = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    members["metadata"] = msgspec.json.decode(members["metadata"]) | {"resourceVersion": version}
    return msgspec.json.encode(members)
