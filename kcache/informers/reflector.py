"""Lists, then watches, for ever: the state machine that keeps a sink equal to the server."""

from __future__ import annotations

import asyncio
import math
import random
import time
from typing import Protocol

import msgspec

from kcache.errors import ApiError, Error, EventTooLargeError, SyncError
from kcache.informers.intake import Filling
from kcache.informers.source import Page, Source, decode_event, explain, is_refusal
from kcache.informers.waiting import Attempts, Pacer
from kcache.objects.documents import status_of
from kcache.objects.versions import ordinal
from kcache.transport.messages import refusal
from kcache.transport.retries import retry_after
from kcache.transport.streams import LineSplitter, abandon

PAGE_SIZE = 500
# client-go's shortest. It applies when `max_staleness` asks for nothing shorter.
LONGEST_WATCH = 300.0
# How late a watch's end may be before its connection is taken for dead.
LATENESS = 5.0
# A streaming list has everything at hand, so a pause this long means it will not finish.
STALL = 5.0
# The server queues a request for 15 s at most.
_HEADERS_TIMEOUT = 20.0
# Just under the shortest watch that can be asked for.
_TOO_SHORT = 0.9


class Sink(Protocol):
    @property
    def freshness_left(self) -> float: ...
    @property
    def needs_sample_list(self) -> bool: ...
    def learn_shape(self, page: Page) -> None: ...
    def start_list(self) -> Filling: ...
    async def finish_list(self, filling: Filling, version: str) -> None: ...
    def apply(self, change: str, item: msgspec.Raw) -> str: ...
    def heard(self, version: str) -> None: ...
    async def report(self, error: Error) -> None: ...


class _Marker(msgspec.Struct, rename="camel"):
    resource_version: str
    annotations: dict[str, str] | None = None


class _Bookmark(msgspec.Struct):
    metadata: _Marker


class Reflector:
    def __init__(self, source: Source, sink: Sink, attempts: Attempts) -> None:
        self._source = source
        self._sink = sink
        self._attempts = attempts
        self.host = source.transport.host
        self.watches = 0
        self._version: str | None = None
        """Where the next watch resumes; None when a list is needed."""
        self._filling: Filling | None = None
        """A streaming list in progress."""
        self._deadline: asyncio.Timeout | None = None
        self._relist_wanted = False
        self._can_stream = True
        self._page_size: int | None = PAGE_SIZE
        self._interrupted = False
        self._just_listed = False

    def relist(self) -> None:
        """Have a list begin after now. One in progress is finished first."""
        self._relist_wanted = True
        self._attempts.hurry()
        if self._deadline is not None and self._filling is None and not self._deadline.expired():
            self._deadline.reschedule(-1)

    async def run(self) -> None:
        while True:
            try:
                await self._step()
            except Exception as error:
                if isinstance(error, msgspec.DecodeError | EventTooLargeError):
                    self._version = None  # Resuming would only bring the same event again.
                await self._recover(explain(error, str(self._source)))

    async def _step(self) -> None:
        if self._relist_wanted or self.host != self._source.transport.host:
            self._relist_wanted, self._version = False, None
        if self._version is not None and self._interrupted and not await self._history_continues():
            self._version = None
        self._interrupted = False
        if self._version is not None:
            await self._watch(resourceVersion=self._version)
        elif not (self._can_stream and await self._list_by_stream()):
            await self._list_by_pages()

    async def _recover(self, error: Error) -> None:
        self._interrupted = True
        at_least = 0.0
        if isinstance(error, ApiError):
            at_least = retry_after(error.headers) or 0.0
            expired = error.status == 410 or _is_too_large_version(error)
            # Routine, unless even the version of a new list is out of reach.
            routine = expired and self._version is not None and not self._just_listed
            if expired or error.status == 404:
                self._version = None
            if routine:
                return
            if error.status in (400, 405) and self._version is None:
                at_least = math.inf  # The request itself is wrong: retry only when asked.
        self._attempts.failed(error, refused=is_refusal(error))
        await self._sink.report(error)
        await self._attempts.back_off(at_least=at_least)

    async def _history_continues(self) -> bool:
        """After an etcd restore, a watch from the old version is accepted and stays silent."""
        page = await self._source.glance(timeout=LATENESS + STALL)
        ours, theirs = ordinal(self._version), ordinal(page.metadata.version)
        return ours is None or theirs is None or theirs >= ours

    async def _list_by_stream(self) -> bool:
        """Whether a streaming list came whole. If so, its watch has since run to its end."""
        self._filling = self._sink.start_list()
        try:
            await self._watch(sendInitialEvents="true", resourceVersionMatch="NotOlderThan")
        except Exception as error:
            status = error.status if isinstance(error, ApiError) else None
            # Rights are checked before options, so every server reports a missing `watch` here.
            if self._filling is None or status in (401, 403, 404, 405):
                raise
            if status in (400, 422, 500):
                self._can_stream = False
        finally:
            complete, self._filling = self._filling is None, None
        return complete

    async def _list_by_pages(self) -> None:
        filling, pacer = self._sink.start_list(), Pacer()
        token = None
        while True:
            try:
                page = await self._source.list(limit=self._page_size, token=token)
            except ApiError as error:
                if error.status == 410 and token:
                    self._page_size = None  # Paging again could outlast compaction again.
                raise
            self._sink.learn_shape(page)
            metadata, items = page.metadata, page.items or []
            del page
            # Popped, so that a page's text is freed before the next one is fetched.
            items.reverse()
            while items:
                filling.add(items.pop(), from_page=True)
                if pacer.due:
                    await pacer.pause()
            if not (token := metadata.token):
                break
        self._page_size = PAGE_SIZE
        await self._finish_list(filling, metadata.version)

    async def _finish_list(self, filling: Filling, version: str | None) -> None:
        if not version:
            raise SyncError(f"cannot watch {self._source}: its list has no resourceVersion")
        self.host = self._source.transport.host
        self._version, self._just_listed, self._filling = version, True, None
        await self._sink.finish_list(filling, version)

    async def _watch(self, **parameters: str) -> None:
        # A clean end is the only sign of life that every server gives, so ask for one in time.
        allowed = min(self._sink.freshness_left, LONGEST_WATCH * 2)
        seconds = max(1, int(allowed * random.uniform(0.5, 0.7)))
        started, version = time.monotonic(), self._version
        self.watches += 1
        try:
            async with asyncio.timeout(None) as self._deadline:
                changed = await self._follow(seconds, parameters)
        except TimeoutError:
            if self._relist_wanted and self._filling is None:
                return
            raise SyncError(f"the watch of {self._source} went silent") from None
        finally:
            self._deadline = None
        if self._filling is not None or self._version is None:
            return
        progressed = changed and version is not None and self._version != version
        if not progressed and time.monotonic() - started < _TOO_SHORT:
            raise SyncError(f"the watch of {self._source} ended as soon as it began")
        self._just_listed = False
        self._sink.heard(self._version)

    async def _follow(self, seconds: int, parameters: dict[str, str]) -> bool:
        """Read one watch to its end. Returns whether it brought any change."""
        lateness = min(LATENESS, max(1, seconds / 2))
        ends = time.monotonic() + seconds
        self._allow_silence(min(seconds + lateness, _HEADERS_TIMEOUT))
        reply = await self._source.watch(seconds, **parameters)
        try:
            doing = f"{'list and watch' if self._filling else 'watch'} {self._source}"
            if not reply.ok:
                raise reply.refusal(doing)
            lines, pacer, changed = LineSplitter(str(self._source)), Pacer(), False
            while True:
                self._allow_silence(max(ends - time.monotonic(), 0) + lateness)
                if not (chunk := await reply.response.content.readany()):
                    break
                self._allow_silence(None)
                for line in lines.feed(chunk):
                    event = decode_event(line) if line.strip() else None
                    if event is None:
                        continue
                    if event.type == "ERROR":
                        raise _stream_error(doing, bytes(event.object))
                    if self._filling is not None:
                        await self._continue_list(self._filling, event.type, event.object)
                    elif event.type == "BOOKMARK":
                        self._bookmark(event.object)
                    else:
                        self._version = self._sink.apply(event.type, event.object)
                        self._just_listed, changed = False, True
                    if pacer.due:
                        await pacer.pause()
            if lines.pending:
                raise SyncError(f"the watch of {self._source} was cut inside an event")
            return changed
        finally:
            abandon(reply.response)

    def _allow_silence(self, seconds: float | None) -> None:
        assert self._deadline is not None
        if self._filling is None and self._relist_wanted:
            raise TimeoutError
        if self._filling is not None and seconds is not None:
            seconds = STALL
        now = asyncio.get_running_loop().time()
        self._deadline.reschedule(None if seconds is None else now + seconds)

    async def _continue_list(self, filling: Filling, change: str, item: msgspec.Raw) -> None:
        if change == "ADDED":
            filling.add(item, from_page=False)
            return
        if change != "BOOKMARK":
            raise SyncError("the server ignored sendInitialEvents")
        marker = msgspec.json.decode(item, type=_Bookmark).metadata
        if (marker.annotations or {}).get("k8s.io/initial-events-end") == "true":
            if self._sink.needs_sample_list:
                self._sink.learn_shape(await self._source.list(limit=1))
            await self._finish_list(filling, marker.resource_version)

    def _bookmark(self, item: msgspec.Raw) -> None:
        version = msgspec.json.decode(item, type=_Bookmark).metadata.resource_version
        # The server's watch cache can be behind the version that a list reported.
        if version and (ordinal(version) or math.inf) >= (ordinal(self._version) or 0):
            self._version = version
        self._sink.heard(self._version or version)


def _stream_error(doing: str, body: bytes) -> ApiError:
    status = status_of(body)
    seconds = (status.get("details") or {}).get("retryAfterSeconds")
    headers = {"Retry-After": str(seconds)} if seconds else None
    return refusal(doing, status.get("code") or 500, body, headers)


def _is_too_large_version(error: ApiError) -> bool:
    causes = (status_of(error.body).get("details") or {}).get("causes") or ()
    return any(cause.get("reason") == "ResourceVersionTooLarge" for cause in causes)
