"""What the server serves: fetched once for all callers, and kept in memory and on disk."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import cachetools
import msgspec

from kcache.discovery import disk
from kcache.discovery.documents import GroupVersion, Root, read_entries, read_root
from kcache.discovery.errors import UnavailableResourceError
from kcache.discovery.jobs import SharedJobs
from kcache.errors import ApiError
from kcache.transport.limiters import FairSemaphore
from kcache.transport.messages import Response
from kcache.transport.timeouts import Timeouts
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.runtime import Runtime

# Bounds how long a deleted resource still resolves. New ones are found by the miss they cause.
LIFETIME = 600.0
# The server's discovery lags behind the write of a CRD. For this long after such a write,
# documents therefore have a much shorter lifetime.
_SETTLING_SECONDS = 10.0
_SETTLING_LIFETIME = 0.25
# How long a failed request is remembered, and not repeated.
_FAILURE_SECONDS = 5.0
_ROOT_TIMEOUT = 30.0
# One group that hangs delays every search through all groups by this much.
_GROUP_TIMEOUT = 10.0
_DISK_TIMEOUT = 5.0
# Few, as a caller is waiting, and those that can wait longer have a backoff of their own.
_RETRIES = 3
_PARALLEL_GROUPS = 16

_ROOTS = ("/api", "/apis")
_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v={};as=APIGroupDiscoveryList"
_ACCEPT = f"{_AGGREGATED.format('v2')},{_AGGREGATED.format('v2beta1')},application/json"

_log = get_logger(__name__)


class Catalog:
    """The discovery documents of one server.

    Their ages are by the wall clock, since other processes read them from disk.
    """

    def __init__(self, transport: Transport, runtime: Runtime, folder: Path | None) -> None:
        self.host = transport.backend.host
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
        self._transport = transport
        self._runtime = runtime
        self._folder = folder
        self._file: Path | None = None
        self._is_loaded = folder is None
        self._saved_at = 0.0
        self._version: disk.ServerVersion | None = None
        self._required_round = 0
        self._settling_until = 0.0
        self._jobs = SharedJobs(runtime)
        self._group_requests = FairSemaphore(runtime, _PARALLEL_GROUPS)
        self._failures: cachetools.TTLCache[str, str] = cachetools.TTLCache(
            4096, _FAILURE_SECONDS, clock.now
        )

    @property
    def is_refreshing(self) -> bool:
        return self._jobs.is_running("refresh")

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
            await self._jobs.run({"load": self._load})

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
            _log.info("using expired discovery", server=self.host, cause=str(error))

    async def refresh(self, *, after: int, everything: bool = False) -> None:
        """Return once a refresh later than round `after` has succeeded."""
        await self.load()
        if everything and "/api" in self.roots:
            self.roots["/api"].checked = 0
        while self.confirmed_round <= after:
            await self._jobs.run({"refresh": self._refresh})

    async def fetch_groups(self, wanted: Iterable[GroupVersion]) -> None:
        """Ask each of these group versions itself for its resources, unless that just failed."""
        # Keyed by identity: a refresh makes new objects, which must not take older answers.
        fetches = {
            f"{served.path} {id(served)}": partial(self._fetch_group, served)
            for served in wanted
            if self._needs_fetch(served)
        }
        if fetches:
            await self._jobs.run(fetches)
            await self._jobs.run({"save": self._save})

    async def server_version(self) -> str | None:
        """The text of `/version`, if it can be had."""
        await self.load()
        is_fresh = self._version is not None and _is_within(self._version.checked, LIFETIME)
        if not is_fresh and "/version" not in self._failures:
            await self._jobs.run({"version": self._fetch_version})
        return self._version.document if self._version else None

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
            await self._jobs.run({path: partial(fetch, path) for path in paths})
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
        known, asked = self.roots.get(path), time.time()
        headers = {"Accept": _ACCEPT}
        if known and known.etag:
            headers["If-None-Match"] = known.etag
        reply = await self._get(path, _ROOT_TIMEOUT, headers)
        if reply.status == 406:  # From a proxy that does not try the later choices.
            reply = await self._get(path, _ROOT_TIMEOUT)
        if reply.status == 304 and known:
            known.checked = asked
            return known
        if reply.status == 404 and path == "/api":  # Servers built only for CRDs have no core.
            return Root([], True, None, asked)
        if not reply.ok:
            raise reply.refusal(f"discover the server's resources at {path}")
        try:
            root = read_root(reply.body or b"", reply.headers.get("ETag"), asked)
        except ValueError as error:
            raise UnavailableResourceError(f"cannot read {path}: {error}") from None
        before = {served.name: served.entries for served in known.versions} if known else {}
        for served in root.versions:
            if served.state != "current" and not served.entries:
                served.entries = before.get(served.name, ())
        return root

    async def _fetch_group(self, served: GroupVersion) -> None:
        if not self._needs_fetch(served):  # Another thread has come to it first.
            return
        try:
            async with self._group_requests:
                # A broken group answers 503, which asking again at once will not mend.
                reply = await self._get(served.path, _GROUP_TIMEOUT, retries=1)
            if reply.status == 404:  # Deleted since it was listed.
                served.entries = ()
            elif reply.ok:
                served.entries = read_entries(reply.body or b"")
            else:
                raise reply.refusal(f"read {served.path}")
            served.state = "current"
        except (ApiError, ValueError) as error:
            served.state = "unavailable"
            self._failures[served.path] = str(error)
        self.revision += 1

    async def _fetch_version(self) -> None:
        try:
            reply = await self._get("/version", _GROUP_TIMEOUT, retries=1)
            if not reply.ok:
                raise reply.refusal("read /version")
            msgspec.json.decode(reply.body or b"", type=dict[str, Any])
            self._version = disk.ServerVersion((reply.body or b"").decode(), time.time())
        except (ApiError, ValueError, msgspec.DecodeError) as error:
            self._failures["/version"] = str(error)
        else:
            await self._save()

    async def _get(
        self,
        path: str,
        timeout: float,
        headers: dict[str, str] | None = None,
        retries: int = _RETRIES,
    ) -> Response:
        try:
            return await self._transport.get(
                path, headers=headers, timeouts=Timeouts(timeout), throttled=False, retries=retries
            )
        except Exception as error:
            failure = self._transport.backend.classify(error)
            if failure is None and not isinstance(error, OSError):
                raise
            problem = str(error) or type(error).__name__
            if failure == "timeout":
                problem = f"no answer within {timeout:g} s ({problem})"
            raise UnavailableResourceError(f"cannot read {path}: {problem}") from error

    def _adopt(self, roots: dict[str, Root]) -> None:
        self.roots = roots
        self.versions = [served for path in _ROOTS for served in roots[path].versions]
        self.revision += 1

    async def _load(self) -> None:
        route = self._transport.backend.route

        def read(folder: Path) -> tuple[Path, disk.Saved]:
            file = disk.file_for(folder, route)
            return file, disk.load(file)

        # Off the event loop and with a time limit, as a home folder may be on a dead network.
        with contextlib.suppress(TimeoutError):
            if self._folder is not None:
                async with self._runtime.timeout(_DISK_TIMEOUT):
                    self._file, saved = await _to_thread(self._runtime, partial(read, self._folder))
                self._version = saved.version
                if set(saved.roots) == set(_ROOTS):
                    self._adopt(saved.roots)
        self._is_loaded = True

    async def _save(self) -> None:
        if self._file is None:
            return
        self._saved_at = time.time()
        content = msgspec.json.encode(disk.Saved(roots=self.roots, version=self._version))
        try:
            async with self._runtime.timeout(_DISK_TIMEOUT):
                await _to_thread(self._runtime, partial(disk.save, self._file, content))
        except TimeoutError:
            self._file = None


def _is_within(moment: float, seconds: float) -> bool:
    # A moment in the future means that the clock was set back, and proves nothing.
    return 0 <= time.time() - moment < seconds


async def _to_thread(runtime: Runtime, function: Callable[[], Any]) -> Any:
    with runtime.blocking():
        return function()
