"""Serves a program's watch from a cache, and leaves it to the server while the cache cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from kcache.engine.answers import METADATA_ONLY, failure, object_json
from kcache.engine.reads import Read
from kcache.informers.cache import Cache
from kcache.informers.changes import Change
from kcache.objects.documents import status_of
from kcache.objects.versions import ordinal
from kcache.objects.wire import UNREADABLE, decode_bookmark, decode_event
from kcache.transport.messages import Response, Stream
from kcache.util import clock
from kcache.util.tasks import Pacer, Signal, time_limit

Resume = Callable[[int, int], Awaitable[Response | None]]
"""Asks the server for the same watch, from a version and for so many seconds; None if it can't."""

# A consumer that lags by more than this is handed to the server, which has its own buffers.
MOST_WAITING_CHANGES = 10_000
MOST_WAITING_BYTES = 16 * 1024 * 1024
# How long a watch stays with the server before the cache tries to take it back.
SECONDS_ON_SERVER = 5.0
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
        resume: Resume,
        may_serve: Callable[[Read], Awaitable[bool]],
        on_events: Callable[[int], None],
    ) -> None:
        """`may_serve` says whether the cache can take the rest of the watch back from the server.

        `on_events` is told how many bytes of events the cache has passed on.
        """
        now = clock.now()
        self._cache = cache
        self._resume = resume
        self._may_serve = may_serve
        self._on_events = on_events
        self._signal = Signal()
        self._pacer = Pacer()
        self._ends = now + (read.seconds or random.uniform(*_DEFAULT_SECONDS))
        self._server: _OnServer | None = None
        self._seconds_on_server = SECONDS_ON_SERVER
        self._is_over = False
        self._follow(read)

    def _follow(self, read: Read) -> None:
        cache = self._cache
        log, query = cache.change_log, read.query.within(cache.scope)
        self._read = read
        self._bookmark_due = self._next_bookmark(clock.now())
        self._waiting: deque[Change] = deque(
            log.since(read.version, query)
            if read.version
            else (Change("ADDED", packed, initial=True) for packed in cache.select(query))
        )
        self._most_waiting = len(self._waiting) + MOST_WAITING_CHANGES
        self.waiting_bytes = sum(change.size for change in self._waiting)
        self._most_bytes = self.waiting_bytes + MOST_WAITING_BYTES
        self._detached_at: int | None = None
        log.follow(self, query)

    def offer(self, change: Change) -> bool:
        if len(self._waiting) >= self._most_waiting or self.waiting_bytes > self._most_bytes:
            return False
        if clock.now() > self._ends:
            return False  # Nobody may be reading, and the server would have hung up.
        # A watch can start from a version that the cache has yet to reach.
        if int(change.version) > self._read.version:
            self._waiting.append(change)
            self.waiting_bytes += change.size
            self._signal.notify()
        return True

    def detach(self, version: int) -> None:
        self._cache.change_log.unfollow(self)
        self._detached_at = max(version, self._read.version)
        self._signal.notify()

    def close(self) -> None:
        self._is_over = True
        self._cache.change_log.unfollow(self)
        self._waiting.clear()
        self._signal.notify()
        if self._server is not None:
            self._server.stream.close()

    async def read(self) -> bytes:
        if self._pacer.due:
            await self._pacer.pause()
        log = self._cache.change_log
        while not self._is_over:
            now = clock.now()
            if self._server is not None:
                if (chunk := await self._server.read()) is not None:
                    return chunk
                await self._take_back(self._server)
            elif self._waiting:
                return self._take_chunk()
            elif now >= self._ends:
                self.close()
            elif self._detached_at is not None:
                if refusal := await self._hand_to_server(self._detached_at):
                    return refusal
            elif (fresh_for := self._cache.freshness.seconds_left_for_reads(now)) <= 0:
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
        if response is not None and response.stream is not None:
            self._server = _OnServer(response.stream, version, self._seconds_on_server)
        if response is not None and response.ok and not self._is_over:
            return None
        self.close()
        # When a resource is removed, the server ends its watches cleanly.
        if response is None or response.ok or response.status == 404:
            return None
        error = response.refusal(f"watch {self._cache.converter.resource}")
        as_status = failure(error.status, error.reason.replace(" ", ""), str(error))
        return _event(
            "ERROR", msgspec.json.encode(status_of(error.body) or status_of(as_status.body))
        )

    async def _take_back(self, server: _OnServer) -> None:
        """Or after one slow renewal of the cache's watch, all its watches would stay live."""
        rest = dataclasses.replace(self._read, version=server.version)
        if rest.version and await self._may_serve(rest) and not self._is_over:
            server.stream.close()
            self._server = None
            self._seconds_on_server *= 2  # Each hand-over costs a request.
            self._follow(rest)

    def _take_chunk(self) -> bytes:
        lines, size = [], 0
        while self._waiting and size < _CHUNK_BYTES:
            change = self._waiting.popleft()
            self.waiting_bytes -= change.size
            document = object_json(change.packed, metadata_only=self._read.metadata_only)
            if change.left_at is not None:
                document = _with_version(document, change.left_at)
            lines.append(_event(change.type, document))
            size += len(document)
        self._on_events(size)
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


class _OnServer:
    """A watch that the server has taken over, and how far it has come."""

    def __init__(self, stream: Stream, version: int, seconds: float) -> None:
        self.stream = stream
        self._began_at = version
        self._seconds = seconds
        self._left = clock.countdown(seconds)
        self._last_event = self._unfinished = b""

    @property
    def version(self) -> int:
        """0 if the last event has none, as an error."""
        if not self._last_event:
            return self._began_at
        with contextlib.suppress(*UNREADABLE):
            return ordinal(decode_bookmark(decode_event(self._last_event).object).version) or 0
        return 0

    async def read(self) -> bytes | None:
        """None once in so many seconds, between two events."""
        try:
            async with time_limit(None if self._unfinished else self._left()) as limit:
                chunk = await self.stream.read() if self._unfinished or self._left() > 0 else None
        except TimeoutError:
            if not limit.expired():
                raise
            chunk = None
        if chunk is None:
            self._left = clock.countdown(self._seconds)
        else:
            events, _, self._unfinished = (self._unfinished + chunk).rpartition(b"\n")
            self._last_event = events.rpartition(b"\n")[2] or self._last_event
        return chunk


def _event(kind: str, document: bytes) -> bytes:
    return b'{"type":"%s","object":%s}\n' % (kind.encode(), document)


def _with_version(document: bytes, version: str) -> bytes:
    members: dict[str, Any] = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    members["metadata"] = msgspec.json.decode(members["metadata"]) | {"resourceVersion": version}
    return msgspec.json.encode(members)
