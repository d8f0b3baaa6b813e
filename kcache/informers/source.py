"""The list and watch requests for one resource and scope, and what their replies mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from kcache.errors import ApiError, ConfigurationError, Error, SyncError
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.transport.messages import Reply
from kcache.transport.transport import Transport

# The server gives up on a list after 60 s, so a longer silence means the connection is dead.
_LIST_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=65)
# Rides out a 429 in mid-list. Beyond that the reflector's backoff takes over, and reports.
_LIST_RETRIES = 2
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


class ListMetadata(msgspec.Struct):
    version: str | None = msgspec.field(default=None, name="resourceVersion")
    token: str | None = msgspec.field(default=None, name="continue")
    remaining: int | None = msgspec.field(default=None, name="remainingItemCount")


class Page(msgspec.Struct):
    """A list reply. Its items point into the reply's text, so they are not for keeping."""

    metadata: ListMetadata
    items: list[msgspec.Raw] | None
    kind: str = ""


class WatchEvent(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


decode_page = msgspec.json.Decoder(Page).decode
decode_event = msgspec.json.Decoder(WatchEvent).decode


@dataclass(frozen=True, slots=True)
class Source:
    transport: Transport
    resource: Resource
    scope: Query
    metadata_only: bool = False

    def __str__(self) -> str:
        return f"{self.resource} {self.scope.describe(namespaced=self.resource.namespaced)}"

    async def list(
        self,
        *,
        limit: int | None = None,
        token: str | None = None,
        timeout: float | None = None,
        headers: dict[str, str] | None = None,
    ) -> Page:
        """One page of a consistent list."""
        paging = [(name, value) for name, value in (("limit", limit), ("continue", token)) if value]
        reply = await self.transport.get(
            self.resource.path(self.scope.namespace),
            query=[*self.scope.parameters(), *paging],
            headers=self._accept("List") | (headers or {}),
            timeout=timeout or _LIST_TIMEOUT,
            retries=_LIST_RETRIES,
        )
        if not reply.ok:
            raise reply.refusal(f"list {self}")
        return decode_page(reply.body or b"")

    async def glance(self, *, timeout: float) -> Page:
        """The collection's current version and size, for the price of one object."""
        # Selectors would make the server scan, but a role may allow nothing but one name.
        scope, name = Query(self.scope.namespace), self.scope.required("metadata.name")
        whole = Source(self.transport, self.resource, scope.named(name) if name else scope, True)
        return await whole.list(limit=1, timeout=timeout)

    async def watch(self, seconds: int, **parameters: Any) -> Reply:
        always = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        return await self.transport.get(
            self.resource.path(self.scope.namespace),
            query=[*self.scope.parameters(), *(always | parameters).items()],
            headers=self._accept(""),
            streaming=True,
            buffered=False,
            retries=0,
        )

    def _accept(self, suffix: str) -> dict[str, str]:
        if not self.metadata_only:
            return {}
        # Some aggregated APIs can only send whole objects.
        return {"Accept": f"{_METADATA_ONLY.format(suffix)},application/json"}


def is_refusal(error: Error) -> bool:
    """Whether an error is an answer, as opposed to trouble that passes."""
    if isinstance(error, ApiError):
        return 400 <= error.status < 500 and error.status not in (408, 410, 429)
    return not isinstance(error, SyncError)


def explain(error: Exception, what: str) -> Error:
    """Any failure to list or watch as an error that names what it was of, and quotes no data."""
    if isinstance(error, Error):
        return error
    cause = type(error).__name__
    # Other errors' texts can hold request headers or a piece of the reply.
    if isinstance(error, OSError | msgspec.DecodeError) and str(error):
        cause += f": {error}"
    elif isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        cause = "the connection was cut"
    kind = ConfigurationError if isinstance(error, aiohttp.ClientSSLError) else SyncError
    return kind(f"cannot list and watch {what}: {cause}")
