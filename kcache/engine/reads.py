"""Understands a GET well enough to tell whether a cache could hold its exact answer."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

from kcache.errors import SelectorError
from kcache.objects.packing import key_of
from kcache.objects.paths import Target
from kcache.objects.queries import Query, is_namespace
from kcache.objects.resources import stored_as
from kcache.objects.versions import ordinal
from kcache.transport.identity import is_harmless
from kcache.transport.messages import Request

Reason = Literal[
    "bypassed",
    "credentials",
    "hooks",
    "descriptors",
    "header",
    "parameter",
    "subresource",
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
    "child",
    "sibling",
    "gap",
    "miss",
    "unreadable",
]
"""Why a read went to the server. docs/caching.md explains each."""

Form = Literal["objects", "PartialObjectMetadata", "PartialObjectMetadataList"]

# A cache does not answer requests with these, but they have no bearing on which objects come back.
_NOT_SELECTING = {"pretty", "timeout"}


@dataclass(slots=True)
class Read:
    """A get, a list or a watch."""

    target: Target
    query: Query
    """For a get, the object's namespace and name."""
    key: str | None = None
    """Of the object, for a get."""
    obstacle: Reason | None = None
    """Why no cache can answer."""
    user: Hashable = None
    """As `Request.user`."""
    is_understood: bool = True
    """Whether `query` is all that decides which objects the reply has."""
    is_consistent: bool = True
    """Whether the server would answer with its latest state."""
    metadata_only: bool = False
    version: int = 0
    """The answer must be no older than this. A watch starts after it; with 0, from the content."""
    limit: int = 0
    token: str = ""
    is_watch: bool = False
    wants_bookmarks: bool = False
    seconds: int = 0
    """A watch's `timeoutSeconds`; 0 if it has none."""


def parse_read(request: Request, target: Target) -> Read:
    if target.name is None:
        read = Read(target, Query(target.namespace))
    else:
        query, key, is_plain = _one_object(target.namespace, target.name)
        read = Read(target, query, key, None if is_plain else "parameter")
    if request.query:
        _parse_parameters(read, request)
    if target.namespace is not None and not _is_namespace(target.namespace):
        read.obstacle = "parameter"
    if target.subresource not in (None, "status"):
        read.obstacle = "subresource"
    form = form_wanted(request.headers)
    read.metadata_only = form != "objects"
    is_list = read.key is None and not read.is_watch
    fits = form in ("objects", "PartialObjectMetadataList" if is_list else "PartialObjectMetadata")
    if not (fits and all(is_harmless(name.lower()) for name in request.headers)):
        read.obstacle = "header"
    read.user = request.user
    if request.uncached not in (None, "bypassed"):
        read.obstacle = request.uncached
    return read


def form_wanted(headers: Mapping[str, str]) -> Form | None:
    """None if the reply will not be JSON that kcache understands."""
    for name, value in headers.items():
        if name.lower() == "accept":
            return _form_of(value)
    return "objects"


@functools.lru_cache(maxsize=256)
def _form_of(accept: str) -> Form | None:
    """The server takes the first choice that it can give, unless weights reorder them."""
    media_type, *parameters = accept.partition(",")[0].replace(" ", "").split(";")
    if "q=" in accept or media_type not in ("application/json", "*/*"):
        return None
    if not parameters:
        return "objects"
    form: Form
    for form in ("PartialObjectMetadata", "PartialObjectMetadataList"):
        if sorted(parameters) == [f"as={form}", "g=meta.k8s.io", "v=v1"]:
            return form
    return None


def _parse_parameters(read: Read, request: Request) -> None:
    """Each step takes the parameters that it knows, and any that are left are an obstacle."""
    parameters = {name: str(value) for name, value in request.query}
    has_repeats = len(parameters) != len(request.query)
    read.is_watch = read.key is None and request.is_watch
    if read.key is None:
        _parse_selectors(read, parameters)
        _parse_paging(read, parameters)
        _parse_watch(read, parameters)
    _parse_version(read, parameters)
    if parameters or has_repeats:
        read.obstacle = "parameter"
        read.is_understood &= not has_repeats and parameters.keys() <= _NOT_SELECTING


def _parse_selectors(read: Read, parameters: dict[str, str]) -> None:
    selectors = parameters.pop("labelSelector", None), parameters.pop("fieldSelector", None)
    try:
        read.query = _parse_query(read.target.namespace, *selectors)
    except SelectorError:
        read.obstacle, read.is_understood = "selector", False


def _parse_paging(read: Read, parameters: dict[str, str]) -> None:
    read.limit = _take_count(parameters, "limit")
    if not read.is_watch:
        read.token = parameters.pop("continue", "")
    if read.token:
        read.obstacle, read.is_consistent = "paging", False


def _parse_watch(read: Read, parameters: dict[str, str]) -> None:
    read.seconds = _take_count(parameters, "timeoutSeconds")
    read.wants_bookmarks = parameters.pop("allowWatchBookmarks", "0").lower() not in ("0", "false")
    parameters.pop("watch", None)


def _parse_version(read: Read, parameters: dict[str, str]) -> None:
    version = parameters.pop("resourceVersion", "")
    # Only a list takes this, and only with a version. Elsewhere it is left for the server.
    is_list = read.key is None and not read.is_watch
    match = parameters.pop("resourceVersionMatch", "") if is_list and version else ""
    if not version:
        return
    read.is_consistent, read.version = False, ordinal(version) or 0
    # The server's watch cache answers for any version, and ignores `limit`. Events have none.
    has_watch_cache = stored_as(read.target.group, read.target.plural) != ("", "events")
    if version == "0" and not read.token and has_watch_cache:
        read.limit = 0
    # Without a match, a limit makes the version an exact one.
    is_exact = match != "NotOlderThan" and bool(match or (read.limit and is_list and read.version))
    is_valid = version == "0" or (0 < read.version < 2**63 and not read.token)
    if is_exact or not is_valid:
        read.obstacle = "version"


def _take_count(parameters: dict[str, str], name: str) -> int:
    text = parameters.get(name, "")
    is_count = text.isascii() and text.isdigit() and len(text) < 10
    return int(parameters.pop(name)) if is_count else 0


@functools.lru_cache(maxsize=4096)
def _one_object(namespace: str | None, name: str) -> tuple[Query, str, bool]:
    return Query(namespace).named(name), key_of(name, namespace), not ("/" in name or "%" in name)


_parse_query = functools.lru_cache(maxsize=1024)(Query.parse)
_is_namespace = functools.lru_cache(maxsize=1024)(is_namespace)
