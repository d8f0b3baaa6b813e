"""The requests that discovery makes. Every failure of one is an ApiError."""

from __future__ import annotations

import asyncio
import time
from typing import Any

import msgspec

from kcache.discovery.documents import Entry, Root, ServerVersion, read_entries, read_root
from kcache.errors import UnavailableResourceError
from kcache.transport.messages import Response
from kcache.transport.timeouts import Timeouts
from kcache.transport.transport import Transport

_ROOT_TIMEOUT = 30.0
# One group that hangs delays every search through all groups by this much.
_GROUP_TIMEOUT = 10.0
# Few, as a caller is waiting, and those that can wait longer have a backoff of their own.
_ROOT_RETRIES = 3
# A broken group answers 503, which asking again at once will not mend.
_GROUP_RETRIES = 1
_PARALLEL_GROUPS = 16

_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v={};as=APIGroupDiscoveryList"
_ACCEPT = f"{_AGGREGATED.format('v2')},{_AGGREGATED.format('v2beta1')},application/json"


class Fetcher:
    """Gets discovery documents from the server, and keeps none of them."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._group_requests = asyncio.Semaphore(_PARALLEL_GROUPS)

    async def root(self, path: str, known: Root | None) -> Root:
        """`/api` or `/apis`. If the server says that `known` still holds, it is renewed."""
        asked, headers = time.time(), {"Accept": _ACCEPT}
        if known and known.etag:
            headers["If-None-Match"] = known.etag
        reply = await self._get(path, _ROOT_TIMEOUT, _ROOT_RETRIES, headers)
        if reply.status == 406:  # From a proxy that does not try the later choices.
            reply = await self._get(path, _ROOT_TIMEOUT, _ROOT_RETRIES)
        if reply.status == 304 and known:
            known.checked = asked
            return known
        if reply.status == 404 and path == "/api":  # Servers built only for CRDs have no core.
            return Root([], True, None, asked)
        if not reply.ok:
            raise reply.refusal(f"discover the server's resources at {path}")
        try:
            return read_root(reply.body or b"", reply.headers.get("ETag"), asked)
        except ValueError as error:
            raise _unreadable(path, error) from None

    async def entries(self, path: str) -> tuple[Entry, ...]:
        """The resources of one group version."""
        async with self._group_requests:
            reply = await self._get(path, _GROUP_TIMEOUT, _GROUP_RETRIES)
        if reply.status == 404:  # Deleted since it was listed.
            return ()
        if not reply.ok:
            raise reply.refusal(f"read {path}")
        try:
            return read_entries(reply.body or b"")
        except ValueError as error:
            raise _unreadable(path, error) from None

    async def version(self) -> ServerVersion:
        reply = await self._get("/version", _GROUP_TIMEOUT, _GROUP_RETRIES)
        if not reply.ok:
            raise reply.refusal("read /version")
        try:
            text = (reply.body or b"").decode()
            msgspec.json.decode(text, type=dict[str, Any])
        except (ValueError, msgspec.DecodeError) as error:
            raise _unreadable("/version", error) from None
        return ServerVersion(text, time.time())

    async def _get(
        self, path: str, timeout: float, retries: int, headers: dict[str, str] | None = None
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
            raise _unreadable(path, problem) from error


def _unreadable(path: str, problem: object) -> UnavailableResourceError:
    return UnavailableResourceError(f"cannot read {path}: {problem}")
