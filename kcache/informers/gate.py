"""Holds a read back, briefly, until a cache reflects all that the client already knows."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from dataclasses import replace

from kcache.errors import SyncTimeoutError
from kcache.informers.cache import Cache
from kcache.informers.fences import tick
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal
from kcache.util.tasks import cancel

# An event normally follows its write within milliseconds. Past this, a live read is quicker.
PATIENCE = 0.5
# How long a cache may stay behind before its watch is replaced by a new list.
STUCK_AFTER = 2.0
# Relists that heal take at most one part in this many of the time, whatever the cache's size.
_RELIST_SPACING = 20
# With more objects than this in doubt, one list is cheaper than asking about each.
_MOST_QUESTIONS = 16
_QUESTION_TIMEOUT = 10.0
# Lets a test server tell these lists from the ones that the program under test makes.
_CATCH_UP = {"X-Kcache-Purpose": "catch-up"}
_EVERYTHING = Query()


class Gate:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._fences = cache.fences
        self._gave_up = 0
        """The tick of the last read that waited in vain."""
        self._gave_up_at = self._relisted_at = -math.inf
        self._asking: asyncio.Task[None] | None = None

    def is_open(self, query: Query, before: float = math.inf) -> bool:
        fences = self._fences
        return not fences or not (
            fences.blanket(query.namespace, before) or any(fences.blocking(query, before))
        )

    async def wait(self, query: Query, timeout: float) -> bool:
        """Whether the cache may answer. Later writes are not waited for: they never end."""
        began = tick()
        if self._fences.blanket(query.namespace):
            self.heal()
            return False
        self._ask_about(query)
        if not self.is_open(_EVERYTHING, self._gave_up):
            # Still behind where an earlier read left it, so this one would only wait in vain too.
            if time.monotonic() - self._gave_up_at > STUCK_AFTER:
                self.heal()
            return False
        cache = self.cache
        await cache.signal.until(
            lambda: cache.closed or self.is_open(query, began), min(timeout, PATIENCE)
        )
        if self.is_open(query, began):
            return True
        if self._gave_up_at < time.monotonic() - PATIENCE:
            self._gave_up, self._gave_up_at = began, time.monotonic()
        return False

    def heal(self) -> None:
        """Relist, unless that was done a short while ago."""
        now = time.monotonic()
        if now - self._relisted_at > max(STUCK_AFTER, self.cache.list_seconds * _RELIST_SPACING):
            self._relisted_at = now
            self.cache.request_relist()

    async def catch_up(self, timeout: float) -> None:
        """Wait until the cache holds what the server holds now."""
        cache, deadline = self.cache, time.monotonic() + timeout
        await cache.wait_synced(timeout)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._compare(cache.source.scope, _CATCH_UP)
                began = tick()
                while not await cache.signal.until(
                    lambda: self.is_open(_EVERYTHING, began) and not cache.publishing, STUCK_AFTER
                ):
                    self.heal()
                return
        cause = cache.attempts.error or "its watch is behind"
        raise SyncTimeoutError(f"{cache.source} did not catch up in time: {cause}")

    async def close(self) -> None:
        await cancel(self._asking)

    def _ask_about(self, query: Query) -> None:
        if self._asking is not None and not self._asking.done():
            return
        keys = [key for key, needs_asking in self._fences.blocking(query) if needs_asking]
        if len(keys) > _MOST_QUESTIONS:
            self.heal()
        elif keys:
            source = self.cache.source
            self._asking = source.transport.tasks.spawn(self._ask(keys), f"check {source}")

    async def _ask(self, keys: list[str]) -> None:
        scope = self.cache.source.scope
        for key in keys:
            namespace, _, name = key.rpartition("/")
            # A list, not a get: it needs no other right, and it dates an absence too.
            await self._compare(scope._replace(namespace=namespace or None).named(name))

    async def _compare(self, query: Query, headers: dict[str, str] | None = None) -> None:
        cache, asked, position = self.cache, tick(), self._fences.position
        source = replace(cache.source, scope=query, metadata_only=True)
        page = await source.list(timeout=None if headers else _QUESTION_TIMEOUT, headers=headers)
        version = ordinal(page.metadata.version)
        self.check_history(version, position)
        items = [cache.intake.packer.header(item) for item in page.items or ()]
        self._fences.saw_list(query, items, version, asked)
        cache.signal.notify()

    def check_history(self, version: int | None, position_before: int) -> None:
        """`version` was the server's newest after the cache had reached `position_before`."""
        if version is not None and version < position_before:
            self._fences.doubt_namespace(None)
            self.heal()
