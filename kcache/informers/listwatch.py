"""The list and watch requests for one resource and scope."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from kcache.errors import ApiError, Error, UsageError
from kcache.informers.failures import explain
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.objects.wire import Page, decode_page
from kcache.transport.messages import Response
from kcache.transport.timeouts import Timeouts
from kcache.transport.transport import Transport

# Priority and fairness may queue a request for 15 s before the server starts on it.
QUEUE_TIMEOUT = 20.0
# The server gives up on a list after 60 s, so a longer silence means the connection is dead.
_LIST_TIMEOUTS = Timeouts(connect=15, read=65)
# Rides out a 429 in mid-list. Beyond that the reflector's backoff takes over, and reports.
_LIST_RETRIES = 2
# Some aggregated APIs can only send whole objects, hence the second choice.
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


class SpendingLimit(Protocol):
    """Limits what a cache that nobody asked for may cost."""

    balance: float | None

    @property
    def max_list_bytes(self) -> int:
        """A list with more JSON than this is given up."""

    def next_page(self, fetched: int, total: int | None, shrinks_to: float = 1) -> int:
        """How many objects to ask for. Raises to give the list up."""

    def charge(self, requests: int, size: int) -> None: ...

    def listed(self) -> None: ...


@dataclass(slots=True)
class Payer:
    """Pays for a cache's requests. Without a budget, the program has asked for the cache."""

    budget: SpendingLimit | None = None

    def __call__(self, requests: int, size: int) -> None:
        if self.budget is not None:
            self.budget.charge(requests, size)


@dataclass(slots=True)
class ListWatch:
    """Makes the requests, and knows nothing of what becomes of the replies."""

    transport: Transport
    resource: Resource
    scope: Query
    metadata_only: bool = False
    payer: Payer | None = None
    """None for a question that belongs to no cache."""

    def __str__(self) -> str:
        return f"{self.resource} {self.scope.describe(namespaced=self.resource.namespaced)}"

    @property
    def budget(self) -> SpendingLimit | None:
        return None if self.payer is None else self.payer.budget

    def check_watchable(self) -> None:
        resource = self.resource
        if missing := [verb for verb in ("list", "watch") if verb not in resource.verbs]:
            verbs = " or ".join(missing)
            raise ApiError(f"cannot {verbs} {self}: the server does not offer that", status=405)
        if self.scope.namespace is not None and not resource.namespaced:
            raise UsageError(f"cannot watch {self}: {resource} are not namespaced")

    def metadata_of(self, query: Query) -> Self:
        """The same resource, with another scope and without the objects' content."""
        return replace(self, scope=query, metadata_only=True)

    def one_name(self) -> Query:
        """A part of the scope that costs the server one lookup, and needs no further right.

        It keeps the selectors, since a node, for one, may list only the pods that select it.
        """
        scope = self.scope
        if scope.required("metadata.name") is not None:
            return scope
        namespace = scope.namespace or ("default" if self.resource.namespaced else None)
        return scope._replace(namespace=namespace).named("kcache-probe")

    async def list(
        self,
        *,
        limit: int | None = None,
        token: str | None = None,
        timeout: float | None = None,
        max_bytes: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Page:
        """One page of a consistent list."""
        paging = [(name, value) for name, value in (("limit", limit), ("continue", token)) if value]
        response = await self.transport.get(
            self.resource.path(self.scope.namespace),
            query=[*self.scope.parameters(), *paging],
            headers={**self._accept("List"), **(headers or {})},
            timeouts=_LIST_TIMEOUTS if timeout is None else Timeouts(timeout),
            max_bytes=max_bytes,
            retries=_LIST_RETRIES,
            meter=self.payer,
        )
        if not response.ok:
            raise response.refusal(f"list {self}")
        return decode_page(response.body or b"")

    async def watch(self, seconds: int, **parameters: Any) -> Response:
        always = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        return await self.transport.get(
            self.resource.path(self.scope.namespace),
            query=[*self.scope.parameters(), *(always | parameters).items()],
            headers=self._accept(""),
            streaming=True,
            buffered=False,
            retries=0,
            meter=self.payer,
        )

    def explain(self, error: Exception) -> Error:
        return explain(error, str(self), self.transport.backend)

    def _accept(self, suffix: str) -> dict[str, str]:
        return {"Accept": _METADATA_ONLY.format(suffix)} if self.metadata_only else {}
