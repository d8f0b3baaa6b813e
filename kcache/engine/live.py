"""Sends requests to the server, and records what their replies show the program."""

from __future__ import annotations

import dataclasses

from kcache.consistency import ObservationLog, Observations
from kcache.consistency.replies import ReadRecorder
from kcache.consistency.writes import WriteRecorder
from kcache.engine.headers import form_wanted
from kcache.engine.reads import Read
from kcache.engine.single_flight import SingleFlight
from kcache.errors import EventTooLargeError
from kcache.objects.paths import Target
from kcache.transport.backend import Backend
from kcache.transport.lines import LineSplitter
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.runtime import Runtime

_SET_ON_RESUMING = ("resourceVersion", "timeoutSeconds")


class LiveRequests:
    """All live reads and writes of objects pass here, so that no cache later shows older data."""

    def __init__(
        self, transport: Transport, observations: Observations | None, runtime: Runtime
    ) -> None:
        """Without `observations` there are no caches to protect, and nothing is recorded."""
        self._transport = transport
        self._observations = observations
        self._single_flight = SingleFlight(runtime)

    async def write(self, request: Request, target: Target, backend: Backend | None) -> Response:
        if self._observations is None or not (request.may_store or request.is_dry_run):
            return await self._transport.send(request, backend)
        recorder = WriteRecorder(self._observations, request, target, clock.now())
        request.buffered = True
        try:
            response = await self._transport.send(request, backend)
            recorder.finish(response, clock.now())
        except BaseException:
            recorder.finish(None, clock.now())
            raise
        return response

    async def read(self, request: Request, read: Read, backend: Backend | None) -> Response:
        log = self._log_of(read.target)
        if log is None or read.target.subresource == "log":
            return await self._transport.send(request, backend)
        recorder = ReadRecorder(log, read.target, clock.now(), consistent=read.is_consistent)
        request.buffered |= not read.is_watch
        response = await self._transport.send(request, backend)
        query, body = read.query if read.is_understood else None, response.body or b""
        if read.key is not None:
            recorder.got(response.status, body, clock.now())
        elif response.status == 200 and not read.is_watch:
            recorder.listed(body, query, clock.now(), token=read.token)
        elif response.status == 200 and form_wanted(request.headers) is not None:
            _record_events(response, read, recorder)
        return response

    async def shared_read(self, request: Request, read: Read, backend: Backend | None) -> Response:
        """As `read`, but identical reads may get the reply to one request."""
        log = self._log_of(read.target)
        if log is None or not log.has_caches or read.is_watch:
            return await self.read(request, read, backend)
        key = request.url, str(request.query), read.metadata_only, request.timeouts, log.sequence
        return await self._single_flight.share(key, lambda: self.read(request, read, backend))

    async def resume_watch(
        self, request: Request, read: Read, version: int, seconds: int
    ) -> Response:
        """Continue a served watch on the server.

        It uses kcache's own connections, as the caller's token may have expired since it asked.
        """
        kept = [(name, value) for name, value in request.query if name not in _SET_ON_RESUMING]
        query = [*kept, *zip(_SET_ON_RESUMING, (version, seconds), strict=True)]
        resumed = dataclasses.replace(
            request, query=query, timeouts=Timeouts(), native=None, buffered=False, streaming=True
        )
        return await self.read(resumed, read, None)

    def _log_of(self, target: Target) -> ObservationLog | None:
        observations = self._observations
        return None if observations is None else observations.of(target.group, target.plural)


def _record_events(response: Response, read: Read, recorder: ReadRecorder) -> None:
    splitter = LineSplitter(read.target.plural)
    query = read.query if read.is_understood else None

    def listener(chunk: bytes) -> None:
        nonlocal splitter
        try:
            lines = splitter.feed(chunk)
        except EventTooLargeError:
            # The rest of that line is then unreadable, which is recorded as "anything changed".
            splitter, lines = LineSplitter(read.target.plural), []
        for line in filter(bytes.strip, lines):
            recorder.watched(line, query, clock.now())

    if response.body is not None:
        listener(response.body)
    elif response.stream is not None:
        response.stream.tap(listener)
