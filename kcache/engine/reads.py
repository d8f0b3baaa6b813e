"""Understands a GET well enough to tell whether a cache could hold its exact answer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Literal, NamedTuple

import aiohttp

from kcache.errors import SelectorError
from kcache.objects.paths import Target
from kcache.objects.queries import Query, is_namespace
from kcache.transport.messages import Request

Reason = Literal[
    "bypassed",
    "credentials",
    "header",
    "parameter",
    "version",
    "paging",
    "selector",
    "not_cached",
    "excluded",
    "refused",
    "too_large",
    "syncing",
    "stale",
    "behind",
    "miss",
]
"""Why a read went to the server. docs/caching.md explains each."""

_HARMLESS_HEADERS = frozenset(["accept", "content-type", "user-agent"])
_LIST_PARAMETERS = frozenset(["labelSelector", "fieldSelector", "limit", "timeoutSeconds", "watch"])


class Read(NamedTuple):
    """A get or a list."""

    target: Target
    query: Query | None
    """None if a selector is malformed. For a get, the object's namespace and name."""
    limit: int = 0
    consistent: bool = True
    """Whether the server will answer with its latest state."""
    continued: bool = False
    obstacle: Reason | None = None
    """Why no cache can answer."""


def parse_read(request: Request, target: Target) -> Read:
    parameters = {name: str(value) for name, value in request.query}
    obstacle: Reason | None = "parameter" if len(parameters) != len(request.query) else None
    version, token = parameters.pop("resourceVersion", ""), parameters.pop("continue", "")
    query: Query | None
    if target.name is not None:
        query = _one_object(target.namespace, target.name)
        if parameters or "/" in target.name or "%" in target.name:
            obstacle = "parameter"
    else:
        try:
            selectors = parameters.get("labelSelector"), parameters.get("fieldSelector")
            query = Query.parse(target.namespace, *selectors)
        except SelectorError:
            query, obstacle = None, "selector"
    limit = parameters.get("limit", "0")
    if not (
        _LIST_PARAMETERS.issuperset(parameters)
        and _is_count(limit)
        and _is_count(parameters.get("timeoutSeconds", "0"))
        and (target.namespace is None or is_namespace(target.namespace))
    ):
        obstacle, limit = "parameter", "0"
    if token:
        obstacle = "paging"
    if version not in ("", "0"):  # "0" asks for any version, which is what a cache has.
        obstacle = "version"
    if not has_plain_headers(request.headers):
        obstacle = "header"
    if not request.own_credentials:
        obstacle = "credentials"
    # The server ignores `limit` when it answers from its own cache.
    size = 0 if version == "0" else int(limit)
    return Read(target, query, size, not (version or token), bool(token), obstacle)


@functools.lru_cache(maxsize=1024)
def _one_object(namespace: str | None, name: str) -> Query:
    return Query(namespace).named(name)


def has_plain_headers(headers: Mapping[str, str]) -> bool:
    """Any header that kcache does not know might change who asks, or what is answered."""
    return _HARMLESS_HEADERS.issuperset(map(str.lower, headers)) and wants_json(headers)


def wants_json(headers: Mapping[str, str]) -> bool:
    return all(
        value == "application/json" for name, value in headers.items() if name.lower() == "accept"
    )


def is_stream(request_query: list[tuple[str, object]], target: Target | None) -> bool:
    """Whether a request is a watch or a followed log."""
    if target is not None and target.plural == "watch":
        return True
    return any(
        name in ("watch", "follow") and str(value).lower() not in ("false", "0")
        for name, value in request_query
    )


def total_seconds(timeout: object) -> float:
    """How long a caller's `_request_timeout` lets a reply take to begin."""
    if isinstance(timeout, aiohttp.ClientTimeout):
        timeout = timeout.total or timeout.sock_read
    elif isinstance(timeout, tuple) and len(timeout) == 2:
        timeout = timeout[1] and timeout[1] + (timeout[0] or 0)
    return timeout if isinstance(timeout, int | float) and timeout else float("inf")


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10
