"""The two ways to fetch a whole list: as the first events of a watch, or in pages."""

from __future__ import annotations

import math
from collections.abc import Callable

from kcache.errors import ApiError, ResponseTooLargeError, SyncError
from kcache.informers.failures import UnwatchableError
from kcache.informers.listwatch import ListWatch
from kcache.informers.pending_list import PendingList
from kcache.informers.watch import Watch
from kcache.informers.writer import CacheWriter
from kcache.objects.wire import decode_bookmark
from kcache.transport.traffic import compressed_share
from kcache.util.tasks import Pacer

PAGE_SIZE = 500
# A streaming list has everything at hand, so a pause this long means it will not finish.
STALL = 5.0


class ListFetcher:
    """Fetches the lists of one cache. `on_complete` is called just before one takes effect."""

    def __init__(self, listwatch: ListWatch, writer: CacheWriter, cannot_stream: set[str]) -> None:
        """`cannot_stream` has the API groups that refuse streaming lists, for all caches."""
        self._listwatch = listwatch
        self._writer = writer
        self._cannot_stream = cannot_stream
        self._is_paged = True

    @property
    def may_stream(self) -> bool:
        """Not on a budget: pages are compressed, and the first shows what the rest will cost."""
        listwatch = self._listwatch
        return listwatch.budget is None and listwatch.resource.group not in self._cannot_stream

    async def by_stream(self, watch: Watch, on_complete: Callable[[], None]) -> bool:
        """Whether the list came whole. The watch then goes on with the changes after it."""
        pending = self._writer.begin_list()
        try:
            await watch.open(sendInitialEvents="true", resourceVersionMatch="NotOlderThan")
            version = await self._read_initial_events(watch, pending)
            if self._writer.needs_sample_list:
                self._writer.learn_shape(await self._listwatch.list(limit=1))
        except (UnwatchableError, ResponseTooLargeError):
            raise
        except Exception as error:
            status = error.status if isinstance(error, ApiError) else None
            # Rights are checked before options, so every server reports a missing `watch` here.
            if status in (401, 403, 404, 405):
                raise
            if status in (400, 422, 500):
                self._cannot_stream.add(self._listwatch.resource.group)
            return False
        await self._finish(pending, version, on_complete)
        return True

    async def by_pages(self, on_complete: Callable[[], None]) -> None:
        budget, token = self._listwatch.budget, None
        pending = self._writer.begin_list(math.inf if budget is None else budget.max_list_bytes)
        try:
            version, token = await self._read_page(pending, None)
            while token:
                version, token = await self._read_page(pending, token)
        except ApiError as error:
            if error.status == 410 and token:
                self._is_paged = False  # Paging again could outlast etcd's history again.
            raise
        self._is_paged = True
        if (budget := self._listwatch.budget) is not None:
            budget.listed()
        await self._finish(pending, version, on_complete)

    async def _read_initial_events(self, watch: Watch, pending: PendingList) -> str:
        while (event := await watch.next(STALL)) is not None:
            if event.type == "ADDED":
                pending.add(event.object, from_page=False, is_repaired=event.is_repaired)
            elif event.type != "BOOKMARK":
                break
            elif (bookmark := decode_bookmark(event.object)).ends_initial_events:
                return bookmark.version
        raise SyncError("the server ignored sendInitialEvents")

    async def _read_page(
        self, pending: PendingList, token: str | None
    ) -> tuple[str | None, str | None]:
        """Gives the list's version and the next token, so that the page's text can be freed."""
        budget, fetched = self._listwatch.budget, len(pending.store.objects)
        size = (
            PAGE_SIZE
            if budget is None
            else budget.next_page(fetched, pending.total, pending.shrinks_to)
        )
        limit = size if self._is_paged else None
        page = await self._listwatch.list(limit=limit, token=token, max_bytes=pending.bytes_left)
        self._writer.learn_shape(page)
        pending.total = None if page.total is None else fetched + page.total
        is_sample = budget is not None and not fetched and page.metadata.token
        pending.shrinks_to = compressed_share(b"".join(page.items or ())) if is_sample else 1
        pacer = Pacer()
        for item in page.items or ():
            pending.add(item, from_page=True, is_repaired=page.is_repaired(item))
            if pacer.due:
                await pacer.pause()
        return page.metadata.version, page.metadata.token

    async def _finish(
        self, pending: PendingList, version: str | None, on_complete: Callable[[], None]
    ) -> None:
        if not version:
            raise UnwatchableError(
                f"cannot watch {self._listwatch}: its list has no resourceVersion"
            )
        on_complete()
        await self._writer.finish_list(pending, version)
