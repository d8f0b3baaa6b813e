"""Answers lists, in pages that all show one state of the cache."""

from __future__ import annotations

import asyncio
import bisect
import secrets
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

from cachetools import TTLCache

from kcache.engine.answers import failure, list_answer
from kcache.engine.reads import Read
from kcache.informers.cache import Cache
from kcache.informers.converter import Converter
from kcache.informers.snapshots import SNAPSHOT_LIFE, Snapshot
from kcache.informers.store import Store
from kcache.objects.packing import Packed
from kcache.objects.queries import Query
from kcache.transport.messages import Response
from kcache.util import clock
from kcache.util.tasks import Tasks

# Lists whose first page has been read. One costs next to nothing until its second page is.
MOST_OPEN_LISTS = 10_000
# Lists whose whole result is kept at hand. For any other it is selected again.
_MOST_RESULTS = 16
# The server's tokens are base64, so none of them starts like this.
_PREFIX = "kcache."
_EXPIRED = (
    "The provided continue parameter is too old to display a consistent list result."
    " You can start a new list without the continue parameter."
)


@dataclass(frozen=True, slots=True, eq=False)
class _OpenList:
    """All that is needed to select a list's result again, as it was at its first page."""

    converter: Converter
    store: Store
    snapshot: Snapshot
    version: str
    user: Hashable
    query: Query
    local_query: Query
    """Without what the cache's scope has checked already."""


class Pages:
    """Answers lists from a cache, and keeps what is needed to continue the paged ones.

    A continue token is `kcache.`, the list's random name, a dot, and the last key given so far.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._open: TTLCache[str, _OpenList] = _expiring(MOST_OPEN_LISTS)
        self._results: TTLCache[_OpenList, list[Packed]] = _expiring(_MOST_RESULTS)
        self._sweeper: asyncio.Task[None] | None = None

    @staticmethod
    def is_own(token: str) -> bool:
        return token.startswith(_PREFIX)

    def first(self, cache: Cache, read: Read) -> Response:
        items = cache.select(read.query, read.limit + 1 if read.limit else None)
        metadata: dict[str, str | int] = {"resourceVersion": cache.version}
        if 0 < read.limit < len(items):
            items.pop()
            metadata["continue"] = f"{_PREFIX}{self._keep_open(cache, read)}.{items[-1].key}"
            if not read.query.is_filtered:  # As the server, which cannot count cheaply otherwise.
                metadata["remainingItemCount"] = cache.store.count(read.query.namespace) - len(
                    items
                )
        return list_answer(cache.converter, items, metadata, metadata_only=read.metadata_only)

    def next(self, read: Read) -> Response:
        name, _, after = read.token.removeprefix(_PREFIX).partition(".")
        opened = self._open.get(name)
        result = self._result(opened) if opened is not None and _continues(read, opened) else None
        if opened is None or result is None:
            return failure(410, "Expired", _EXPIRED)
        start = bisect.bisect_right(result, after, key=attrgetter("key"))
        end = start + (read.limit or len(result))
        metadata: dict[str, str | int] = {"resourceVersion": opened.version}
        if end < len(result):
            metadata["continue"] = f"{_PREFIX}{name}.{result[end - 1].key}"
            if not read.query.is_filtered:
                metadata["remainingItemCount"] = len(result) - end
        else:
            del self._results[opened]
        return list_answer(
            opened.converter, result[start:end], metadata, metadata_only=read.metadata_only
        )

    def _keep_open(self, cache: Cache, read: Read) -> str:
        name, store, local = secrets.token_hex(8), cache.store, read.query.within(cache.scope)
        self._open[name] = _OpenList(
            cache.converter, store, store.snapshot(), cache.version, read.user, read.query, local
        )
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = self._tasks.spawn(self._sweep(), "expire page tokens")
        return name

    def _result(self, opened: _OpenList) -> list[Packed] | None:
        result = self._results.get(opened)
        if result is None:
            result = opened.store.select_at(opened.snapshot, opened.local_query)
        if result is not None:
            self._results[opened] = result
        return result

    async def _sweep(self) -> None:
        """An open list would otherwise keep a store in memory after its cache has gone."""
        # Counting the lists drops the expired ones.
        while len(self._open) + len(self._results):  # noqa: ASYNC110
            await asyncio.sleep(SNAPSHOT_LIFE)


def _continues(read: Read, opened: _OpenList) -> bool:
    resource = opened.converter.resource
    is_same_resource = read.target[:3] == (resource.group, resource.version, resource.plural)
    # Any other obstacle, such as other credentials, means that no cache may answer.
    is_same_read = (read.user, read.query, read.obstacle) == (opened.user, opened.query, "paging")
    return is_same_resource and is_same_read


def _expiring(size: int) -> TTLCache:  # type: ignore[type-arg]
    return TTLCache(size, SNAPSHOT_LIFE, timer=lambda: clock.now())
