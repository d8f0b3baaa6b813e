"""Watches: where they start, what they are sent, and their bookmarks."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from kcache.testing.apiserver.lists import cache_version, integer_parameter, requested_version
from kcache.testing.apiserver.messages import Document, Request, Stream, flag
from kcache.testing.apiserver.selection import Selection
from kcache.testing.apiserver.settings import Settings
from kcache.testing.apiserver.status import (
    Cause,
    StatusError,
    invalid_options,
    not_allowed,
    unsupported,
    version_too_large,
)
from kcache.testing.apiserver.store import Change, Record, Store
from kcache.testing.apiserver.views import View

# A watch with this many unsent events is ended, as a real server ends a slow client's.
_MAX_BACKLOG = 100_000
_LAST_BOOKMARK_MARGIN = 2
_NO_PROGRESS = (
    "a watch stream was requested by the client but the required storage feature"
    " RequestWatchProgress is disabled"
)


@dataclass(eq=False)
class _Watch:
    """One open watch, and how far it has got."""

    stream: Stream
    selection: Selection
    view: View
    after: int | None = None
    """Changes up to this version are not sent. None until the watch has begun."""
    awaited: int = 0
    """The version that the initial events must reflect."""
    initial_events: bool = False
    marks_initial_end: bool = False
    timers: list[asyncio.TimerHandle] = field(default_factory=list)

    def send(self, kind: str, data: bytes) -> None:
        self.stream.push(b'{"type":"%b","object":%b}\n' % (kind.encode(), data))

    def deliver(self, change: Change) -> None:
        if self.after is None or change.record.version <= self.after:
            return
        record, previous = change.record, change.previous
        was_in = previous is not None and self.selection.matches(previous)
        if change.type != "DELETED" and self.selection.matches(record):
            self.send("MODIFIED" if was_in else "ADDED", self.view.one(record))
        elif was_in and previous is not None:
            document = previous.read(change.resource)
            document["metadata"]["resourceVersion"] = str(record.version)
            self.send("DELETED", self.view.one(Record(change.resource, document)))


class Watches:
    """Opens watches, and sends them changes and bookmarks."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._open: list[_Watch] = []
        self._bookmark_timer: asyncio.TimerHandle | None = None
        store.listeners.append(self._publish)

    def open(self, request: Request, selection: Selection, view: View) -> Stream:
        settings = self._settings
        if causes := self._check_options(request):
            raise invalid_options("ListOptions", *causes)
        version, timeout = requested_version(request), integer_parameter(request, "timeoutSeconds")
        watch = _Watch(Stream(request), selection, view)
        watch.stream.on_close = lambda: self._close(watch)
        self._open.append(watch)
        explicit = settings.streaming_lists and "sendInitialEvents" in request.query
        watch.initial_events = flag(request, "sendInitialEvents") if explicit else not version
        streaming = settings.streaming_lists and watch.initial_events
        watch.marks_initial_end = streaming and flag(request, "allowWatchBookmarks")
        if timeout > 0:
            loop = asyncio.get_running_loop()
            watch.timers.append(loop.call_later(timeout, watch.stream.end))
            if timeout > _LAST_BOOKMARK_MARGIN and settings.bookmark_interval is not None:
                last = timeout - _LAST_BOOKMARK_MARGIN
                watch.timers.append(loop.call_later(last, self._bookmark, watch))
        if watch.marks_initial_end and not settings.watch_progress:
            watch.stream.end(StatusError(500, _NO_PROGRESS).status)
        elif version and not watch.initial_events:
            self._resume(watch, version)
        else:
            consistent = version is None and streaming
            watch.awaited = self._store.version if consistent else version or 0
            if not self._begin(watch):
                loop = asyncio.get_running_loop()
                watch.timers.append(loop.call_later(settings.version_wait, self._time_out, watch))
        return watch.stream

    def end(self, storage: str) -> None:
        for watch in self._open:
            if watch.selection.resource.storage == storage:
                watch.stream.end()

    def send_bookmarks(self) -> None:
        for watch in self._open:
            self._bookmark(watch)

    def schedule_bookmarks(self) -> None:
        """Start counting the bookmark interval afresh."""
        if self._bookmark_timer is not None:
            self._bookmark_timer.cancel()
        if (interval := self._settings.bookmark_interval) is not None:
            self._bookmark_timer = asyncio.get_running_loop().call_later(
                interval, self._send_and_reschedule
            )

    def _send_and_reschedule(self) -> None:
        self.send_bookmarks()
        self.schedule_bookmarks()

    def _resume(self, watch: _Watch, version: int) -> None:
        collection = self._store.collection(watch.selection.resource)
        if version < collection.oldest:
            message = f"too old resource version: {version} ({collection.oldest})"
            watch.stream.end(StatusError(410, message).status)
            return
        watch.after = version
        for change in collection.history:
            watch.deliver(change)
        watch.after = max(version, collection.latest)

    def _begin(self, watch: _Watch) -> bool:
        version = self._reached(watch)
        if version < watch.awaited:
            return False
        watch.after = version
        if watch.initial_events:
            records = self._store.collection(watch.selection.resource).records
            for key in sorted(records):
                if watch.selection.matches(records[key]):
                    watch.send("ADDED", watch.view.one(records[key]))
        if watch.marks_initial_end:
            metadata: Document = {"resourceVersion": str(version)}
            metadata["annotations"] = {"k8s.io/initial-events-end": "true"}
            watch.send("BOOKMARK", watch.view.bookmark(metadata))
        return True

    def _time_out(self, watch: _Watch) -> None:
        if watch.after is None:
            watch.stream.end(version_too_large(watch.awaited, self._reached(watch)).status)

    def _publish(self, change: Change) -> None:
        for watch in self._open:
            if watch.after is None:
                self._begin(watch)
            elif watch.selection.resource.storage == change.resource.storage:
                watch.deliver(change)
                if len(watch.stream.lines) > _MAX_BACKLOG:
                    watch.stream.end()

    def _bookmark(self, watch: _Watch) -> None:
        if watch.after is None or not flag(watch.stream.request, "allowWatchBookmarks"):
            return
        version = self._reached(watch)
        if version > watch.after or (version == watch.after and self._settings.watch_progress):
            watch.send("BOOKMARK", watch.view.bookmark({"resourceVersion": str(version)}))

    def _reached(self, watch: _Watch) -> int:
        return cache_version(self._store, self._settings, watch.selection.resource)

    def _close(self, watch: _Watch) -> None:
        self._open.remove(watch)
        for timer in watch.timers:
            timer.cancel()

    def _check_options(self, request: Request) -> list[Cause]:
        causes = []
        name, initial = "resourceVersionMatch", "sendInitialEvents"
        match = request.query.get(name)
        if self._settings.minor < 27:
            return [not_allowed(name, f"{name} is forbidden for watch")] if match else []
        if initial in request.query:
            if match != "NotOlderThan":
                causes.append(
                    not_allowed(name, f"{initial} requires setting {name} to NotOlderThan")
                )
            if not self._settings.streaming_lists:
                detail = "is forbidden for watch unless the WatchList feature gate is enabled"
                causes.append(not_allowed(initial, f"{initial} {detail}"))
        elif match:
            detail = f"{name} is forbidden for watch unless {initial} is provided"
            causes.append(not_allowed(name, detail))
        if match and match != "NotOlderThan":
            causes.append(unsupported(name, match, ["NotOlderThan"]))
        return causes
