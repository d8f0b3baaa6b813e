"""What the server serves: fetched once for all callers, and kept in memory and on disk."""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any

import cachetools

from kcache.discovery.disk import CacheFile, Saved
from kcache.discovery.documents import GroupVersion, Root, ServerVersion
from kcache.discovery.fetching import Fetcher
from kcache.errors import ApiError, Error, UnavailableResourceError
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import SingleFlight, Tasks, wait

# Bounds how long a deleted resource still resolves. New ones are found by the miss they cause.
LIFETIME = 600.0
# The server's discovery lags behind the write of a CRD. For this long after such a write,
# documents therefore have a much shorter lifetime.
_SETTLING_SECONDS = 10.0
_SETTLING_LIFETIME = 0.25
# How long a failed request is remembered, and not repeated.
_FAILURE_SECONDS = 5.0

_ROOTS = ("/api", "/apis")

_log = get_logger(__name__)


class Catalog:
    """The discovery documents of one server, as one user has them.

    Their ages are by the wall clock, since other processes read them from disk.
    """

    def __init__(self, fetcher: Fetcher, file: CacheFile, tasks: Tasks) -> None:
        self.versions: list[GroupVersion] = []
        self.roots: dict[str, Root] = {}
        self.revision = 0
        """Rises whenever `versions` changes."""
        self.rounds = 0
        """How many refreshes have begun."""
        self.confirmed_round = 0
        """The number of the last refresh that succeeded.

        A caller notes `rounds` when it starts. Once this is higher, the documents were fetched
        after that moment.
        """
        self._fetcher = fetcher
        self._tasks = tasks
        self._file = file
        self._is_loaded = False
        self._is_saved = True
        self._saved_at = 0.0
        self._version: ServerVersion | None = None
        self._required_round = 0
        self._settling_until = 0.0
        self._jobs = SingleFlight[None](tasks, "discovery")
        self._failures: cachetools.TTLCache[str, str] = cachetools.TTLCache(
            4096, _FAILURE_SECONDS, clock.now
        )

    @property
    def is_refreshing(self) -> bool:
        return self._jobs.running("refresh") is not None

    @property
    def is_confirmed(self) -> bool:
        """Whether the server itself has been heard, and not only the disk."""
        return self.confirmed_round > 0

    def invalidate(self) -> None:
        self._required_round = self.rounds + 1
        self._settling_until = time.time() + _SETTLING_SECONDS
        self._failures.clear()

    def failure_of(self, served: GroupVersion) -> str:
        return self._failures.get(served.path, "the server marks it as stale")

    def check_reachable(self) -> None:
        """Raise if the last refresh just failed, since a name that is not cached may then exist."""
        if (failure := self._failures.get("refresh")) is not None:
            raise UnavailableResourceError(failure)

    async def load(self) -> None:
        if not self._is_loaded:
            await self._share({"load": self._load})

    def is_fresh(self, lifetime: float = LIFETIME) -> bool:
        return self.confirmed_round >= self._required_round and not self._expired(lifetime)

    async def ensure(self) -> None:
        """Have documents within their lifetime, or else the last known if the server is down."""
        await self.load()
        if self.is_fresh() or (self.roots and "refresh" in self._failures):
            return
        try:
            await self.refresh(after=max(self._required_round - 1, self.confirmed_round))
        except ApiError as error:
            if not self.roots:
                raise
            _log.info("using expired discovery", cause=str(error))

    async def refresh(self, *, after: int, everything: bool = False) -> None:
        """Return once a refresh later than round `after` has succeeded."""
        await self.load()
        if everything and "/api" in self.roots:
            self.roots["/api"].checked = 0
        while self.confirmed_round <= after:
            await self._share({"refresh": self._refresh})

    async def fetch_groups(self, wanted: Iterable[GroupVersion]) -> None:
        """Ask each of these group versions itself for its resources, unless that just failed."""
        # Keyed by identity: a refresh makes new objects, which must not take older answers.
        fetches = {
            f"{served.path} {id(served)}": partial(self._fetch_group, served)
            for served in wanted
            if self._needs_fetch(served)
        }
        if fetches:
            await self._share(fetches)
            await self._save()

    async def server_version(self) -> ServerVersion | None:
        """The server's version, or the last known if it cannot be had now."""
        await self.load()
        is_fresh = self._version is not None and _is_within(self._version.checked, LIFETIME)
        if not is_fresh and "/version" not in self._failures:
            await self._share({"version": self._fetch_version})
        return self._version

    async def _share(self, works: Mapping[str, Callable[[], Coroutine[Any, Any, None]]]) -> None:
        """Do each piece of work, or wait for the job that has its key. Raises the first error."""
        while works:
            self._tasks.check_usable()
            jobs = {
                key: self._jobs.running(key) or self._jobs.start(key, work())
                for key, work in works.items()
            }
            for job in jobs.values():
                await wait(job)
            for job in jobs.values():
                if not job.cancelled() and (error := job.exception()) is not None:
                    raise error.copy() if isinstance(error, Error) else error
            # A program that cancels every task may have ended a job that is still needed.
            works = {key: works[key] for key, job in jobs.items() if job.cancelled()}

    def _expired(self, lifetime: float) -> list[str]:
        """The roots to ask about again. Only a new server release changes the core group."""
        core, others = map(self.roots.get, _ROOTS)
        if others and others.checked < self._settling_until:
            lifetime = min(lifetime, _SETTLING_LIFETIME)
        return [
            path
            for path, root, seconds in (("/api", core, LIFETIME), ("/apis", others, lifetime))
            if root is None or not _is_within(root.checked, seconds)
        ]

    def _needs_fetch(self, served: GroupVersion) -> bool:
        """One that failed just now does not, and is marked as unavailable."""
        if served.path not in self._failures:
            return served.state != "current"
        if served.state == "unasked":
            served.state = "unavailable"
            self.revision += 1
        return False

    async def _refresh(self) -> None:
        self.rounds += 1
        paths = _ROOTS if "/api" in self._expired(LIFETIME) else ("/apis",)
        roots: dict[str, Root] = {}

        async def fetch(path: str) -> None:
            roots[path] = await self._fetch_root(path)

        try:
            await self._share({path: partial(fetch, path) for path in paths})
        except Exception as error:
            self._failures["refresh"] = str(error)
            raise
        changed = any(root is not self.roots.get(path) for path, root in roots.items())
        self._failures.pop("refresh", None)
        self.confirmed_round = self.rounds
        if changed:
            self._adopt(self.roots | roots)
        if changed or len(paths) > 1 or not _is_within(self._saved_at, LIFETIME / 10):
            await self._save()

    async def _fetch_root(self, path: str) -> Root:
        known = self.roots.get(path)
        root = await self._fetcher.root(path, known)
        # A group that is down keeps its last entries, so that their names are not taken for typos.
        before = {served.name: served.entries for served in known.versions} if known else {}
        for served in root.versions:
            if served.state != "current" and not served.entries:
                served.entries = before.get(served.name, ())
        return root

    async def _fetch_group(self, served: GroupVersion) -> None:
        try:
            served.entries = await self._fetcher.entries(served.path)
            served.state = "current"
        except ApiError as error:
            served.state = "unavailable"
            self._failures[served.path] = str(error)
        self.revision += 1

    async def _fetch_version(self) -> None:
        try:
            self._version = await self._fetcher.version()
        except ApiError as error:
            self._failures["/version"] = str(error)
        else:
            await self._save()

    def _adopt(self, roots: dict[str, Root]) -> None:
        self.roots = roots
        self.versions = [served for path in _ROOTS for served in roots[path].versions]
        self.revision += 1

    async def _load(self) -> None:
        saved = await self._file.load()
        self._version = saved.version
        if set(saved.roots) == set(_ROOTS):
            self._adopt(saved.roots)
        self._is_loaded = True

    async def _save(self) -> None:
        """A write that is under way lacks the caller's change, so another follows it."""
        self._is_saved = False
        while not self._is_saved:
            await self._share({"save": self._write})

    async def _write(self) -> None:
        self._is_saved, self._saved_at = True, time.time()
        await self._file.save(Saved(roots=self.roots, version=self._version))


def _is_within(moment: float, seconds: float) -> bool:
    # A moment in the future means that the clock was set back, and proves nothing.
    return 0 <= time.time() - moment < seconds
