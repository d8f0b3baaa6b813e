"""Sends requests to the server, and records what their replies show the program."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable

from kcache.consistency import ObservationLog
from kcache.consistency.replies import ReadRecorder
from kcache.consistency.writes import WriteRecorder
from kcache.engine.other_writers import OtherWriters
from kcache.engine.reads import Read, form_wanted
from kcache.errors import EventTooLargeError
from kcache.objects.paths import Target
from kcache.transport.backend import Sender
from kcache.transport.lines import LineSplitter
from kcache.transport.messages import Request, Response, Stream
from kcache.transport.timeouts import Timeouts
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.tasks import SingleFlight, Tasks, wait

# A read joins only a request this young, so one that hangs takes few others with it.
JOIN_WITHIN = 0.5
# How long a read that has joined waits before it tries again. It doubles each time.
FOLLOWER_TIMEOUT = 5.0

_SET_ON_RESUMING = ("resourceVersion", "timeoutSeconds")


class LiveRequests:
    """All live reads and writes of objects pass here, so that no cache later shows older data."""

    def __init__(self, transport: Transport, others: OtherWriters, tasks: Tasks) -> None:
        self._transport = transport
        self._others = others
        self._observations = others.observations
        self._tasks = tasks
        self._flights = SingleFlight[Response](tasks, "shared read")

    async def write(self, request: Request, target: Target, sender: Sender) -> Response:
        request.buffered = request.may_store or request.is_dry_run
        if not request.buffered:
            return await self._transport.send(request, sender)
        recorder = WriteRecorder(self._observations, request, target, clock.now())
        response = None
        with self._others.announcing(request, self._transport.backend.endpoint) as changes:
            try:
                response = await self._transport.send(request, sender)
                return response
            finally:
                changes[:] = recorder.finish(response, clock.now())

    async def read(self, request: Request, read: Read, sender: Sender) -> Response:
        log, is_log = self._log_of(read.target), read.target.subresource == "log"
        # A body that is not read counts as "anything may have changed", as a Table does anyway.
        may_stream = request.may_hold is not None and form_wanted(request.headers) is None
        request.buffered |= not (read.is_watch or is_log or may_stream)
        if is_log:
            return await self._transport.send(request, sender)
        recorder = ReadRecorder(log, read.target, clock.now(), consistent=read.is_consistent)
        response = await self._transport.send(request, sender)
        query, body = read.query if read.is_understood else None, response.body or b""
        if read.key is not None:
            recorder.got(response.status, body, clock.now())
        elif response.stream and not read.is_watch and (request.uncached or read.obstacle):
            # A doubt would make reads wait for a new list, each time that someone polls a Table.
            log.suspect("gap", clock.now())
        elif response.status == 200 and not read.is_watch:
            recorder.listed(body, query, clock.now(), token=read.token)
        elif response.status == 200 and form_wanted(request.headers) is not None:
            response.on_chunk = _event_recorder(read, recorder)
            response.on_chunk(body)
        return response

    async def shared_read(self, request: Request, read: Read, sender: Sender) -> Response:
        """As `read`, but identical reads may get the reply to one request.

        That spares the server a stampede while a cache is stale or has yet to sync.
        """
        log = self._log_of(read.target)
        if not log.has_caches or read.is_watch or not request.throttled:
            return await self.read(request, read, sender)
        # The sequence changes whenever the program learns something that a reply could predate.
        question = request.url, str(request.query), read.metadata_only, request.timeouts
        key, timeout = (read.user, question, log.sequence), FOLLOWER_TIMEOUT
        while (flight := self._flights.running(key, within=JOIN_WITHIN)) is not None:
            if not await wait(flight, timeout):
                timeout *= 2
            elif not flight.cancelled():
                # Not a 404 either, since the object may have been created before this read began.
                if flight.exception() is None and (reply := flight.result()).ok and reply.body:
                    return Response(reply.status, reply.headers, body=reply.body)
                return await self.read(request, read, sender)
        flight = self._flights.start(key, self.read(request, read, sender))
        try:
            await wait(flight)
        except BaseException:
            flight.cancel()  # Its sender is this caller's, and leaves with it.
            flight.add_done_callback(_close_stream)
            raise
        if flight.cancelled():
            self._tasks.check_usable()
            return await self.read(request, read, sender)
        return flight.result()

    async def resume_watch(
        self, request: Request, read: Read, version: int, seconds: int
    ) -> Response | None:
        """Continue a served watch on the server; None if the engine is no longer its user's.

        It is sent as kcache's own request, as the caller's token may have expired since it asked.
        """
        backend = self._transport.backend
        if read.user != backend.user:
            return None
        kept = [(name, value) for name, value in request.query if name not in _SET_ON_RESUMING]
        query = [*kept, *zip(_SET_ON_RESUMING, (version, seconds), strict=True)]
        resumed = dataclasses.replace(
            request, query=query, timeouts=Timeouts(), buffered=False, verbatim=None
        )
        response = await self.read(resumed, read, backend)
        if response.stream is not None and read.user != backend.user:
            response.stream.close()
            return None
        if response.stream is not None and response.on_chunk is not None:
            response.stream = _Tapped(response.stream, response.on_chunk)
        return response

    def _log_of(self, target: Target) -> ObservationLog:
        return self._observations.of(target.group, target.plural)


@dataclasses.dataclass(slots=True)
class _Tapped(Stream):
    """A stream that shows each chunk to a listener before it returns it."""

    source: Stream
    listener: Callable[[bytes], None]

    async def read(self) -> bytes:
        self.listener(chunk := await self.source.read())
        return chunk

    def close(self) -> None:
        self.source.close()


def _close_stream(flight: asyncio.Future[Response]) -> None:
    if not (flight.cancelled() or flight.exception()) and (stream := flight.result().stream):
        stream.close()


def _event_recorder(read: Read, recorder: ReadRecorder) -> Callable[[bytes], None]:
    splitter = LineSplitter(read.target.plural)
    query = read.query if read.is_understood else None

    def record(chunk: bytes) -> None:
        nonlocal splitter
        try:
            lines = splitter.feed(chunk)
        except EventTooLargeError:
            # The rest of that line is then unreadable, which is recorded as "anything changed".
            splitter, lines = LineSplitter(read.target.plural), []
        for line in filter(bytes.strip, lines):
            recorder.watched(line, query, clock.now())

    return record
