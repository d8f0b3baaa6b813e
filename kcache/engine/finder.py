"""Finds the cache that may answer a read, or else says why it must go to the server."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kcache.consistency import Observations
from kcache.engine.automatic.caches import AutomaticCaches
from kcache.engine.explicit import ExplicitCaches, may_answer
from kcache.engine.options import Options
from kcache.engine.reads import Read, Reason
from kcache.engine.selectable import SelectableFields
from kcache.engine.watches import can_serve
from kcache.errors import Error
from kcache.informers.pool import InformerPool
from kcache.informers.shared import SharedInformer
from kcache.objects.resources import Resource
from kcache.util import clock
from kcache.util.tasks import time_limit

# When several caches cannot answer, the reason that came closest to an answer counts.
_CLOSEST_FIRST = (
    "behind miss version unreadable selector sibling child gap stale syncing subresource not_cached"
)
_RANK = {reason: rank for rank, reason in enumerate(_CLOSEST_FIRST.split())}
# A watch that goes live stays so for up to an hour, so it waits while a cache opens its own watch.
_RENEWAL_WAIT, _RENEWAL_STEP = 2.0, 0.05


class Choice(NamedTuple):
    """The cache that came closest to answering, and what stands in its way, if anything."""

    informer: SharedInformer | None
    obstacle: Reason | None


_NO_CACHE = Choice(None, "not_cached")


class CacheFinder:
    """Picks the cache for a read.

    `choose` decides, and never waits. `find` also waits for a cache that is about to be ready.
    """

    def __init__(
        self,
        pool: InformerPool,
        observations: Observations,
        explicit: ExplicitCaches,
        automatic: AutomaticCaches | None,
        selectable: SelectableFields,
        options: Options,
    ) -> None:
        self._pool = pool
        self._observations = observations
        self._explicit = explicit
        self._automatic = automatic
        self._selectable = selectable
        self._options = options

    async def find(self, read: Read, timeout: float) -> SharedInformer | Reason:
        """A cache that may answer now, or the reason to go live.

        The caller must take its answer before it next waits, since the cache can change then.
        """
        up_to = self._observations.of(read.target.group, read.target.plural).sequence
        began = clock.now()
        for candidate in list(self._candidates(read)):
            await candidate.prepare_read(began)
        informer, obstacle = choice = self.choose(read, up_to)
        if obstacle is not None:
            left = clock.countdown(min(timeout, self._options.sync_timeout))
            informer, obstacle = await self._wait_and_choose(choice, read, up_to, left)
        if informer is not None and self._automatic is not None:
            self._automatic.note_use(informer)
        if informer is not None and obstacle is None:
            return informer
        if obstacle == "not_cached" and self._automatic is not None:
            return self._automatic.why_not_cached(read)
        return obstacle or "not_cached"

    def covering(self, read: Read) -> SharedInformer | None:
        """The first cache that has a read's objects, whether or not it may answer now."""
        return next(self._candidates(read), None)

    def choose(self, read: Read, up_to: int) -> Choice:
        closest = _NO_CACHE
        for informer in self._candidates(read):
            obstacle = self._obstacle(informer, read, up_to)
            if obstacle is None:
                return Choice(informer, None)
            if _RANK[obstacle] < _RANK[closest.obstacle or ""]:
                closest = Choice(informer, obstacle)
        return closest

    def _candidates(self, read: Read) -> Iterator[SharedInformer]:
        """The caches that the options let answer, and whose scope may hold the answer."""
        target = read.target
        for informer in self._pool.candidates(target.group, target.plural, read.query):
            cache = informer.cache
            resource = cache.converter.resource
            # The server has no path for a pod outside a namespace, or for a node inside one.
            if resource.namespaced:
                is_addressed = target.namespace is not None or target.name is None
            else:
                is_addressed = target.namespace is None
            if (
                is_addressed
                and resource.version == target.version
                and cache.converter.is_whole
                and (
                    informer in self._explicit.informers or self._may_answer_unnamed(read, resource)
                )
                and (not cache.scope.is_filtered or may_answer(cache.scope, read))
            ):
                informer.keep_running()
                yield informer

    def _may_answer_unnamed(self, read: Read, resource: Resource) -> bool:
        if self._automatic is None or not self._automatic.allows(read.target):
            return False
        return not (self._options.excluded and self._options.excludes(resource))

    def _obstacle(self, informer: SharedInformer, read: Read, up_to: int) -> Reason | None:
        cache, query = informer.cache, read.query
        is_missing = read.key is not None and cache.get(read.key) is None
        if is_missing and not cache.scope.covers(query):
            return "not_cached"
        if read.target.subresource and "status" not in cache.converter.resource.subresources:
            return "subresource"
        if not cache.synced:
            return "syncing"
        if read.key is None and query.fields and not self._selectable.allow(informer, query):
            return "selector"
        obstacle = cache.why_not(query, up_to)
        # A watch that resumes shows changes in order, and never claims that they are the latest.
        is_resuming = read.is_watch and read.version > 0
        if obstacle is not None and (obstacle == "stale" or not is_resuming):
            return obstacle
        if cache.store.inexact:
            return "unreadable"
        if not (can_serve(cache, read) if read.is_watch else read.version <= cache.position):
            return "version"
        return "miss" if is_missing and not self._options.trust_misses else None

    async def _wait_and_choose(
        self, choice: Choice, read: Read, up_to: int, left: Callable[[], float]
    ) -> Choice:
        """Each kind of wait comes at most once, and the choice is made afresh after it."""
        if choice.obstacle in ("not_cached", "syncing"):
            try:
                await self._wait_for_explicit_cache(read, left)
            except Error as error:
                # A watch needs fewer rights than a cache, so it may still succeed on the server.
                # And for a server that cannot be reached, the read gives its library's own error.
                if not read.is_watch and not (error.__cause__ and self._pool.is_unreachable):
                    raise
            choice = self.choose(read, up_to)
        # Each wait below takes at most half of the time left, to leave some for a live read.
        if choice.obstacle in ("not_cached", "syncing") and self._automatic is not None:
            self._automatic.note_read(read)
            await self._automatic.wait_for_list(read, left() / 2)
            choice = self.choose(read, up_to)
        if choice.obstacle == "selector" and choice.informer is not None:
            with contextlib.suppress(Exception):  # The read itself will show what is wrong.
                async with time_limit(left() / 2):
                    await self._selectable.learn(choice.informer, read.query)
            choice = self.choose(read, up_to)
        if choice.obstacle == "behind" and choice.informer is not None:
            await choice.informer.catch_up.wait(read.query, up_to, left() / 2)
            choice = self.choose(read, up_to)
        if choice.obstacle == "version" and choice.informer is not None and read.is_watch:
            await choice.informer.backfill.wait(read.version, left() / 2)
            choice = self.choose(read, up_to)
        if choice.obstacle == "stale" and choice.informer is not None:
            choice.informer.relist_if_needed()
            await choice.informer.prepare_read(clock.now())  # A wait above may have been long.
            choice = self.choose(read, up_to)
        if read.is_watch:
            waiting = clock.countdown(min(_RENEWAL_WAIT, left() / 2))
            while (renewing := _renewing(choice)) is not None and waiting() > 0:
                await asyncio.sleep(_RENEWAL_STEP)
                await renewing.prepare_read(clock.now())
                choice = self.choose(read, up_to)
        return choice

    async def _wait_for_explicit_cache(self, read: Read, left: Callable[[], float]) -> None:
        await self._explicit.wait_resolved(read, left)
        for informer in self._candidates(read):
            if informer in self._explicit.informers and not informer.cache.synced:
                await informer.wait_synced(left())
                return


def _renewing(choice: Choice) -> SharedInformer | None:
    """The cache of a choice, if all that it lacks is an open watch, and nothing has failed."""
    informer = choice.informer
    if choice.obstacle != "stale" or informer is None or informer.attempts.error is not None:
        return None
    return informer if informer.cache.freshness.seconds_left_for_reads(clock.now()) > 0 else None
