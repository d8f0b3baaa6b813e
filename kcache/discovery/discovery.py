"""Finds the resource that a name means, asking the server as little as it can."""

from __future__ import annotations

import os

import cachetools
from multidict import CIMultiDict

from kcache.discovery import dynamic, names
from kcache.discovery.catalog import Catalog
from kcache.discovery.disk import CacheFile, Folder
from kcache.discovery.documents import GroupVersion
from kcache.discovery.fetching import Fetcher
from kcache.discovery.names import Match, Query
from kcache.errors import (
    AmbiguousResourceError,
    RequestTimeoutError,
    UnavailableResourceError,
    UnknownResourceError,
)
from kcache.objects.resources import Resource
from kcache.transport.messages import Request, Response
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import Tasks, time_limit

# Misses may refresh three times at once, then once a second.
_MISS_INTERVAL = 1.0
_MISS_BURST = 3
# Without aggregation a refresh costs a request a group, and misses may cause this many a second.
_LEGACY_REQUESTS_PER_SECOND = 20

_log = get_logger(__name__)


class Discovery:
    """What the server serves. Each `kcache.ApiClient` has one, as `api.discovery`.

    A name is a plural, singular, kind or short name in any letter case, perhaps with a group
    (`deployments.apps`, or `pods.` for the core group) or a version (`deployments.v1.apps`,
    `apps/v1/Deployment`). Without a version it means the preferred one. A model class never means a
    CRD. Among equal names, a short name comes last, and the core group beats other built-in groups,
    which beat the rest. Unlike in kubectl, a tie between CRDs is an error, and only a built-in
    group may be shortened.

    The cache lasts 10 minutes, and longer while the server is down, so a deleted CRD may resolve
    until `refresh`. An unknown name makes it look again, though only once a second after three
    misses. While an API is down, a name with no group that was never seen counts as unknown.

    A `DynamicClient` gets the server's documents, but for the order of resources and the lack of
    `storageVersionHash`, once the server has accepted a discovery request of that user's.

    On disk, each server has one private file with no credentials, by default in
    `$XDG_CACHE_HOME/kcache` or the platform's cache folder. A file that is damaged, of another
    format, over 64 MiB or writable by others is ignored. Those unused for 30 days are removed.
    """

    def __init__(self, transport: Transport, tasks: Tasks, *, cache_folder: Folder) -> None:
        if isinstance(cache_folder, str | os.PathLike):
            # Settled now, as the program may change its working directory.
            cache_folder = os.path.abspath(os.path.expanduser(cache_folder))
        self._transport = transport
        self._tasks = tasks
        self._folder = cache_folder
        self._catalog: Catalog | None = None
        self._user: object = None
        self._resolved: cachetools.LRUCache[Query, tuple[int, Resource]] = cachetools.LRUCache(1024)
        self._next_miss_refresh = float("-inf")
        self._miss_round = 0

    async def resolve(self, name: str | type, *, api_version: str | None = None) -> Resource:
        """The resource that a model class, or a name in any of kubectl's spellings, means.

        Args:
            name: Such as `V1Deployment`, `"deploy"` or `"widgets.v1.example.com"`.
            api_version: Such as `"apps/v1"`, to look only there.

        Raises:
            UnknownResourceError: The server has no such resource.
            AmbiguousResourceError: The name fits several resources, or is a category.
            UnavailableResourceError: The server, or the API that the name points to, is down.
        """
        return await self._resolve(names.parse(name, api_version))

    async def resources(self, *, category: str | None = None) -> list[Resource]:
        """Every available resource in its preferred version, or those of one category."""
        if not isinstance(category, str | None):
            raise TypeError(f"category must be a string, not {category!r}")
        catalog = self._current()
        began = catalog.rounds
        await catalog.ensure()
        await self._complete(catalog)
        found = names.everything(catalog.versions, category)
        if not found and await self._refresh_for_miss(catalog, began):
            await self._complete(catalog)
            found = names.everything(catalog.versions, category)
        return found

    async def unavailable(self) -> list[str]:
        """The API versions, such as `metrics.k8s.io/v1beta1`, that are registered but down."""
        catalog = self._current()
        await catalog.refresh(after=catalog.rounds)
        await self._complete(catalog)
        return [served.name for served in catalog.versions if served.state != "current"]

    async def refresh(self) -> None:
        """Check the cache against the server now."""
        catalog = self._current()
        await catalog.refresh(after=catalog.rounds, everything=True)

    async def find(self, group: str, version: str, plural: str) -> Resource:
        """The resource at exactly this place in a URL."""
        text = f"{plural}.{version}.{group}".removesuffix(".")
        return await self._resolve(Query(text, plural, ((group, version),), exact=True))

    async def server_minor(self) -> int | None:
        """The N of the Kubernetes 1.N that the server behaves as; None if it cannot be had."""
        try:
            version = await self._current().server_version()
        except Exception as error:  # Credential hooks are users' code, and may raise anything.
            _log.debug("server version unknown", error=type(error).__name__)
            return None
        return None if version is None else version.minor

    async def answer(self, request: Request) -> Response | None:
        """The reply to a DynamicClient's discovery request; None if the server must be asked."""
        if (path := dynamic.discovery_path(request, self._transport.backend.host)) is None:
            return None
        seconds = request.timeouts.until_reply
        try:
            async with time_limit(seconds) as deadline:
                body = await dynamic.document(self._current(), path)
        except TimeoutError:
            if not deadline.expired():
                raise
            message = f"timed out after {seconds:g} s, while {request} was waiting for discovery"
            raise RequestTimeoutError(message, "total") from None
        headers = CIMultiDict({"Content-Type": "application/json"})
        return None if body is None else Response(200, headers, body=body)

    def invalidate(self) -> None:
        """Check with the server at the next lookup: what it serves has changed, or is about to."""
        if not self._tasks.closed:
            self._current().invalidate()

    def _current(self) -> Catalog:
        """The catalog of the server and the user that the client has now."""
        self._tasks.check_usable()
        backend = self._transport.backend
        user = backend.user
        if self._catalog is None or self._user != user:
            fetcher = Fetcher(self._transport)
            file = CacheFile(self._folder, backend.endpoint)
            self._catalog, self._user = Catalog(fetcher, file, self._tasks), user
            self._resolved.clear()
            self._next_miss_refresh, self._miss_round = float("-inf"), 0
        return self._catalog

    async def _resolve(self, query: Query) -> Resource:
        catalog = self._current()
        began = catalog.rounds
        await catalog.ensure()
        remembered = self._resolved.get(query)
        if remembered is not None and remembered[0] == catalog.revision:
            return remembered[1]
        matches = await self._search(catalog, query)
        if not _is_answer(matches):
            if await self._refresh_for_miss(catalog, began):
                matches = await self._search(catalog, query)
            if not _is_answer(matches) and (down := _unavailable_for(query, matches, catalog)):
                await catalog.fetch_groups(down)
                matches = await self._search(catalog, query)
        if not _is_answer(matches):
            raise _failure(query, matches, catalog)
        resource = matches[0].resource
        if catalog is self._catalog:
            self._resolved[query] = catalog.revision, resource
        return resource

    async def _search(self, catalog: Catalog, query: Query) -> list[Match]:
        """Without aggregation, ask only the groups that could still change the answer."""
        # The same versions throughout, though a refresh may replace the catalog's meanwhile.
        versions = [served for served in catalog.versions if query.concerns(served)]
        for tier in (names.CORE, names.BUILT_IN, names.CUSTOM):
            if any(served.state == "unasked" for served in versions):
                reached = [served for served in versions if names.tier(served) <= tier]
                await catalog.fetch_groups(each for each in reached if each.state == "unasked")
                matches = names.best_matches(query, reached)
                if matches and not matches[0].is_short:
                    return matches
        return names.best_matches(query, versions)

    async def _complete(self, catalog: Catalog) -> None:
        """Without aggregation, fetch every group that has not been asked yet."""
        versions = None
        while versions is not catalog.versions:
            versions = catalog.versions
            await catalog.fetch_groups(served for served in versions if served.state == "unasked")

    async def _refresh_for_miss(self, catalog: Catalog, began: int) -> bool:
        """Look again, within the rate limit. False if there can be nothing new to see."""
        if catalog.confirmed_round > began:
            return True
        now = clock.now()
        if self._miss_round > began:
            after = began  # Another miss has started a refresh that serves this one too.
        elif now >= self._next_miss_refresh:
            root = catalog.roots["/apis"]
            extra = 0 if root.aggregated else len(root.versions) / _LEGACY_REQUESTS_PER_SECOND
            earliest = now - (_MISS_BURST - 1) * _MISS_INTERVAL
            self._next_miss_refresh = (
                max(self._next_miss_refresh, earliest) + _MISS_INTERVAL + extra
            )
            after, self._miss_round = began, began + 1
        elif catalog.is_refreshing:
            after = catalog.confirmed_round
        else:
            catalog.check_reachable()
            return False
        await catalog.refresh(after=after)
        return True


def _is_answer(matches: list[Match]) -> bool:
    return len(matches) == 1 and matches[0].served.state == "current"


def _unavailable_for(query: Query, matches: list[Match], catalog: Catalog) -> list[GroupVersion]:
    """The broken group versions that the name points to, or last belonged to."""
    if matches or query.is_bare:
        return [match.served for match in matches if match.served.state != "current"]
    return [each for each in catalog.versions if each.state != "current" and query.concerns(each)]


def _failure(query: Query, matches: list[Match], catalog: Catalog) -> Exception:
    if len(matches) > 1:
        choices = names.listed([match.resource for match in matches])
        return AmbiguousResourceError(f"{query.text!r} is ambiguous; name one of {choices}")
    if down := _unavailable_for(query, matches, catalog):
        return UnavailableResourceError(
            f"cannot resolve {query.text!r}: the API {down[0].name} is registered but unavailable:"
            f" {catalog.failure_of(down[0])}"
        )
    if query.is_bare and (members := names.everything(catalog.versions, query.word)):
        return AmbiguousResourceError(
            f"{query.text!r} is a category; name one of {names.listed(members)},"
            " or get them all with resources(category=...)"
        )
    message = f"the server has no resource {query.text!r}"
    if close := names.neighbours(query, catalog.versions):
        message += f"; did you mean {names.listed(close)}?"
    unchecked = [served.name for served in catalog.versions if served.state == "unavailable"]
    if query.is_bare and unchecked:
        message += f" (it may belong to an API that is unavailable: {names.listed(unchecked)})"
    return UnknownResourceError(message)
