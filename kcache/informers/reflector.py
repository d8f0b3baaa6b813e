"""Lists, then watches, for ever: the state machine that keeps a cache equal to the server."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable

from kcache.consistency.freshness import UNWATCHED_SECONDS
from kcache.errors import ApiError, Error, EventTooLargeError, SyncError
from kcache.informers.cache import Cache
from kcache.informers.checkpoints import Checkpoints
from kcache.informers.failures import Attempts
from kcache.informers.list_fetcher import ListFetcher
from kcache.informers.listwatch import ListWatch
from kcache.informers.watch import Watch, WatchStoppedError
from kcache.informers.writer import CacheWriter
from kcache.objects.documents import dig, status_of
from kcache.objects.resources import is_built_in
from kcache.objects.wire import UNREADABLE, decode_bookmark
from kcache.transport.retries import retry_after
from kcache.util import clock

# When the server has failed this many watches in a row from one version, a list is tried.
RELIST_AFTER_FAILURES = 5
# If a relist fails but the watch can resume, it runs for this long before the next try.
_SECONDS_BETWEEN_RELISTS = 5
# Just under the shortest watch that can be asked for.
_TOO_SHORT = 0.9
# A loop that looked at its sockets this recently has not been standing still.
_JUST_DRAINED = 0.005
# Bytes take up to this many turns of the loop to get from a socket, through TLS, to a task.
_QUIET_TURNS = 3
# A new watch first brings what happened while there was none.
_REPLAY_SECONDS = 0.1


class Reflector:
    """Resumes its watch where it can, and lists again where it must or is asked to."""

    def __init__(
        self,
        listwatch: ListWatch,
        fetcher: ListFetcher,
        cache: Cache,
        writer: CacheWriter,
        checkpoints: Checkpoints,
        attempts: Attempts,
        on_failure: Callable[[Error], Awaitable[None]],
    ) -> None:
        self.watches = 0
        self.is_watching = False
        self.last_contact = -math.inf
        self._listwatch = listwatch
        self._fetcher = fetcher
        self._cache = cache
        self._writer = writer
        self._checkpoints = checkpoints
        self._attempts = attempts
        self._on_failure = on_failure
        self._watch: Watch | None = None
        self._can_resume = False
        self._list_wanted = 0
        """The number of the list that would satisfy all who have asked for one."""
        self._list_due = math.inf
        self._relist_failed = False
        """Whether the latest list failed. The watch then resumes for a while before the next."""
        self._just_listed = False
        self._failed_watches = 0
        self._hand_over: asyncio.TimerHandle | None = None

    def relist(self) -> int:
        """Have a list begin after now, and return its number. One under way is finished first."""
        self._list_wanted = self._writer.lists_begun + 1
        self._attempts.hurry()
        self.stop_watch()
        return self._list_wanted

    def stop_watch(self) -> None:
        """End the open watch, if any, so that the next step is chosen now."""
        if self._watch is not None:
            self._watch.stop()

    def shorten_watch(self) -> None:
        watch = self._watch
        if watch is not None and watch.is_open and self._checkpoints.must_shorten(watch):
            watch.stop()

    async def drain(self, began: float) -> None:
        """Let the loop turn until the watch has brought all that was in its socket at `began`.

        After a pause, such as SIGSTOP or a blocked loop, a read would otherwise overtake it.
        """
        freshness, started, quiet_turns = self._cache.freshness, clock.now(), 0
        if began - freshness.watched_at < _JUST_DRAINED:
            return
        while quiet_turns < _QUIET_TURNS:
            progress = self._progress
            await asyncio.sleep(0)
            quiet_turns = quiet_turns + 1 if self._progress == progress else 0
            if not quiet_turns and clock.now() - started > UNWATCHED_SECONDS:
                return  # It has a long backlog, so the read goes live.
        watch = self._watch
        if watch is not None and watch.is_open and started > watch.opened + _REPLAY_SECONDS:
            freshness.watched_at = clock.now()

    async def run(self) -> None:
        try:
            while True:
                try:
                    with contextlib.suppress(WatchStoppedError):
                        await self._step()
                except Exception as error:
                    await self._recover(error)
        finally:
            self._cancel_hand_over()

    @property
    def _is_relist_wanted(self) -> bool:
        return self._list_wanted > self._writer.list_number

    @property
    def _progress(self) -> int:
        return 0 if self._watch is None else self._watch.progress

    def _doubt_definition(self) -> None:
        """A change to a CRD, such as a new default, alters its objects with no event.

        The only sign is that their watches end early. Some proxies end every watch early, so the
        lists that follow are spaced out.
        """
        if not is_built_in(self._listwatch.resource.group):
            freshness = self._cache.freshness
            self._list_due = freshness.listed_at + freshness.bound(clock.now()) / 2

    async def _step(self) -> None:
        if self._writer.must_list:
            self._can_resume = False
        if (until_list := self._list_due - clock.now()) <= 0:
            self._list_wanted = self._writer.lists_begun + 1
        if not self._can_resume or (self._is_relist_wanted and not self._relist_failed):
            await self._list()
            return
        seconds = self._checkpoints.watch_seconds(is_listing=False)
        if self._is_relist_wanted:
            seconds = min(seconds, _SECONDS_BETWEEN_RELISTS)
        elif until_list < seconds:
            seconds = math.ceil(until_list)
        self._relist_failed = False
        with contextlib.closing(self._new_watch(seconds)) as self._watch:
            await self._watch.open(resourceVersion=self._cache.version)
            await self._follow(self._watch)

    async def _list(self) -> None:
        self._relist_failed, self._watch = True, None
        if self._fetcher.may_stream:
            seconds = self._checkpoints.watch_seconds(is_listing=True)
            with contextlib.closing(self._new_watch(seconds)) as watch:
                if await self._fetcher.by_stream(watch, self._listed):
                    if not self._is_relist_wanted:
                        self._watch = watch
                        await self._follow(watch)
                    return
        await self._fetcher.by_pages(self._listed)

    def _listed(self) -> None:
        self._can_resume, self._relist_failed, self._list_due = True, False, math.inf
        self._cache.freshness.watched_at = clock.now()
        self._note_contact()
        self._just_listed = True
        self._schedule_hand_over()

    def _new_watch(self, seconds: int) -> Watch:
        self.watches += 1
        return Watch(self._listwatch, seconds)

    def _schedule_hand_over(self) -> None:
        """Have served watches handed to the server, if no watch of the cache's opens soon."""
        self._cancel_hand_over()
        detach = self._cache.change_log.detach_all
        self._hand_over = asyncio.get_running_loop().call_later(UNWATCHED_SECONDS, detach)

    def _cancel_hand_over(self) -> None:
        if self._hand_over is not None:
            self._hand_over.cancel()

    async def _follow(self, watch: Watch) -> None:
        self._cancel_hand_over()
        try:
            await self._read_to_end(watch)
        finally:
            self._schedule_hand_over()

    async def _read_to_end(self, watch: Watch) -> None:
        writer, events = self._writer, self._writer.events
        self.is_watching = True
        self._cache.changed.notify()
        if writer.must_list:  # The watch's own request may have turned out to be another user's.
            return
        self._checkpoints.watch_began(watch, after_failure=self._attempts.error is not None)
        while (event := await watch.next()) is not None:
            if event.type == "BOOKMARK":
                writer.bookmark(decode_bookmark(event.object).version)
            elif event.type in ("ADDED", "MODIFIED", "DELETED"):
                writer.apply(event)
            self._note_contact()
        if writer.events == events and clock.now() - watch.opened < _TOO_SHORT:
            raise SyncError(f"the watch of {self._listwatch} ended as soon as it began")
        self._note_contact()
        if watch.has_run_its_time:
            self._cache.freshness.watched_at = min(clock.now(), watch.ends)
            if not self._checkpoints.watch_ran_out(watch, writer.last_event):
                self.relist()
        else:
            self._doubt_definition()
        self._cache.changed.notify()

    def _note_contact(self) -> None:
        self.last_contact = clock.now()
        self._failed_watches, self._just_listed = 0, False
        self._cache.freshness.is_revoked = False
        self._attempts.succeeded()

    async def _recover(self, cause: Exception) -> None:
        self.is_watching = False
        self._checkpoints.watch_failed()
        if self._cache.freshness.is_being_read(clock.now()):
            self._doubt_definition()
        error, at_least = self._listwatch.explain(cause), 0.0
        status = error.status if isinstance(error, ApiError) else None
        if isinstance(error, ApiError) and _is_version_unavailable(error):
            # A 410 is routine and needs no backoff, unless it is for the version just listed.
            is_routine = self._can_resume and not self._just_listed
            self._can_resume = False
            if is_routine:
                return
        elif status == 404 or isinstance(cause, (*UNREADABLE, EventTooLargeError)):
            self._can_resume = False  # Resuming would only bring the same again.
        elif status in (400, 405) and not self._can_resume:
            at_least = math.inf  # The request itself is wrong, so it is retried only when asked.
        elif isinstance(cause, Error) and status not in (401, 403, 429):
            # The server was reached and is not overloaded, so this version may be the trouble.
            self._failed_watches += 1
            if self._failed_watches % RELIST_AFTER_FAILURES == 0:
                self._list_wanted = self._writer.lists_begun + 1
        if isinstance(error, ApiError):
            at_least = max(at_least, retry_after(error.headers) or 0)
        self._attempts.failed(error)
        await self._on_failure(error)
        await self._attempts.back_off(at_least=at_least)


def _is_version_unavailable(error: ApiError) -> bool:
    """Whether the version asked for is older than the server's history, or newer."""
    causes = dig(status_of(error.body), "details", "causes")
    reasons = [dig(cause, "reason") for cause in causes] if isinstance(causes, list) else []
    return error.status == 410 or "ResourceVersionTooLarge" in reasons
