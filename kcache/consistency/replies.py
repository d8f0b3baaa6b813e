"""What the replies to reads tell the client, as entries for the observation log.

A reply that cannot be understood, such as a Table or protobuf, is recorded as "this may have
changed", since the program may have understood it. The exceptions are watches that are not JSON or
use the deprecated `/watch/` paths: their events are not recorded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import msgspec

from kcache.consistency.expectations import (
    Absent,
    CacheContent,
    Changed,
    Doubt,
    Listed,
    Observation,
    present,
)
from kcache.consistency.observations import ObservationLog
from kcache.errors import SelectorError
from kcache.objects.documents import dig, status_of
from kcache.objects.packing import Header, header_reader, key_of
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.objects.versions import ordinal
from kcache.objects.wire import UNREADABLE, Page, decode_event, decode_page

_METADATA_ONLY = "PartialObjectMetadata"


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str


class _MinimalObject(msgspec.Struct):
    """The least that any object has, a Scale included."""

    metadata: _Version
    kind: str = ""


class ReadRecorder:
    """Records the reply to one read. Made just before the request is sent."""

    def __init__(
        self, log: ObservationLog, target: Target, now: float, *, consistent: bool = True
    ) -> None:
        """`consistent`: the server will answer with its latest state."""
        self._log = log
        self._target = target
        self._sent = now if consistent else -math.inf
        self._newest_before = log.newest_version if consistent else 0

    def got(self, status: int, body: bytes, now: float) -> None:
        """A get of an object, or of a subresource that shows it."""
        target = self._target
        if status == 200:
            record(self._log, target, now, lambda: [observe_object(target, body, now, self._sent)])
        # A 404 for the whole resource, or from a proxy, does not name the object.
        elif status == 404 and dig(status_of(body), "details", "name") == target.name:
            key = key_of(target.name or "", target.namespace)
            self._log.add(Absent(key=key, namespace=target.namespace, learned=now, sent=self._sent))

    def listed(self, body: bytes, query: Query | None, now: float, *, token: str) -> None:
        """A list, or the page of one that `token` asked for. `query` is None if it is not known."""

        def entries() -> Iterable[Observation]:
            page = decode_page(body)
            version = ordinal(page.metadata.version)
            if query is None:  # Any object that it lacks may be gone.
                items = [present(header, now) for header in _headers(self._target, page)]
                return [*items, may_have_changed(self._target, now, version)]
            self._log.detect_restore(version, self._newest_before, self._sent)
            listed = observe_page(self._target, page, query, self._sent, now, not token)
            self._log.link_page(listed, token, page.metadata.token)
            return [listed]

        record(self._log, self._target, now, entries)

    def watched(self, line: bytes, query: Query | None, now: float) -> None:
        """One line of a watch that the program gets from the server."""

        def entries() -> Iterable[Observation]:
            event = decode_event(line)
            if event.type not in ("ADDED", "MODIFIED", "DELETED"):
                return []
            header = _header(self._target, event.object)
            return [
                observe_deleted_event(header, query, now)
                if event.type == "DELETED"
                else present(header, now)
            ]

        record(self._log, self._target, now, entries)


def record_own_list(
    log: ObservationLog,
    resource: Resource,
    query: Query,
    page: Page,
    sent: float,
    now: float,
    newest_before: int,
) -> None:
    """The first page of a list that kcache made to compare a cache with the server."""
    target = Target(resource.group, resource.version, resource.plural, query.namespace)
    log.detect_restore(ordinal(page.metadata.version), newest_before, sent)
    for entry in entries_in(
        target, now, lambda: [observe_page(target, page, query, sent, now, True)]
    ):
        log.add(entry)


def record_cached_list(
    log: ObservationLog, cache: CacheContent, items: Iterable[Header], sent: float, now: float
) -> None:
    """Record a cache's new list: the program may see it, so overlapping caches must reach it."""
    scope, version = cache.scope, cache.position or None
    log.reached(cache.position)
    if log.is_shared(scope.namespace):
        listed = Listed(
            namespace=scope.namespace,
            query=scope,
            items=items,
            version=version,
            learned=now,
            sent=sent,
        )
        log.add_departures(listed)
        log.add(listed)


def record_cached_event(
    log: ObservationLog, scope: Query, header: Header, now: float, *, is_deleted: bool
) -> None:
    """As `record_cached_list`, for one event of a cache's watch."""
    if log.is_shared(header.namespace or None):
        log.add(
            observe_deleted_event(header, scope, now)
            if is_deleted
            else present(header, now, matched=scope)
        )


def record(
    log: ObservationLog, target: Target, now: float, read: Callable[[], Iterable[Observation]]
) -> None:
    """Add what `read` finds in a reply. With no cache to protect, the reply is not even decoded."""
    if log.has_caches:
        for entry in entries_in(target, now, read):
            log.add_reply(entry)


def observe_object(target: Target, body: bytes, now: float, sent: float) -> Observation:
    """What a reply that is one object says."""
    if target.subresource != "scale":
        return present(_header(target, body), now, sent)
    # A Scale has its parent's version, but not its labels.
    version = ordinal(msgspec.json.decode(body, type=_MinimalObject).metadata.resource_version)
    return may_have_changed(target, now, version)


def observe_deleted_event(header: Header, query: Query | None, now: float) -> Observation:
    """What a DELETED event says. A filtered watch also sends one for an object that left it."""
    kind = Changed if query is None or query.selects_by_state else Absent
    namespace, version = header.namespace or None, ordinal(header.version)
    return kind(key=header.key, namespace=namespace, learned=now, version=version)


def may_have_changed(target: Target, now: float, version: int | None = None) -> Observation:
    """The request's object, or any if it names none, may have changed, at `version` or before."""
    if target.name is None:
        return Doubt(namespace=target.namespace, learned=now, version=version)
    key = key_of(target.name, target.namespace)
    return Changed(key=key, namespace=target.namespace, learned=now, version=version)


def observe_page(
    target: Target, page: Page, query: Query, sent: float, now: float, is_first_page: bool
) -> Listed:
    """What a page of a list says."""
    return Listed(
        namespace=query.namespace,
        query=query,
        items=_headers(target, page),
        version=ordinal(page.metadata.version),
        learned=now,
        sent=sent,
        is_first_page=is_first_page,
        is_last_page=not page.metadata.token,
    )


def entries_in(
    target: Target, now: float, read: Callable[[], Iterable[Observation]]
) -> list[Observation]:
    """What `read` finds in a reply. One that it cannot understand may show any change."""
    try:
        return list(read())
    except (*UNREADABLE, LookupError, TypeError, SelectorError):
        return [may_have_changed(target, now)]


def _header(target: Target, document: bytes | msgspec.Raw) -> Header:
    kind = msgspec.json.decode(document, type=_MinimalObject).kind
    return header_reader(target.group, target.plural, kind == _METADATA_ONLY)(document)


def _headers(target: Target, page: Page) -> list[Header]:
    read = header_reader(target.group, target.plural, page.kind == f"{_METADATA_ONLY}List")
    return list(map(read, page.items or ()))
