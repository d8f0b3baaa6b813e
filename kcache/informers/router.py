"""Finds the subscribers that a change concerns, without asking each of thousands."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from kcache.errors import Error
from kcache.informers.backlog import Change
from kcache.informers.store import NODE_FIELD
from kcache.objects.packing import Packed
from kcache.objects.queries import Query

Term = tuple[str, ...]

_EVERYTHING = Query()


class Subscriber(Protocol):
    @property
    def backlog(self) -> int: ...
    def _push(self, change: Change) -> None: ...
    def _push_error(self, error: Error) -> None: ...
    async def _wait_handled(self, timeout: float) -> None: ...


class Router:
    def __init__(self) -> None:
        self.queries: dict[Subscriber, Query] = {}
        self._by_term: dict[Term, dict[Subscriber, None]] = {}
        self._unanchored: dict[Subscriber, None] = {}

    def add(self, subscriber: Subscriber, query: Query) -> None:
        self.queries[subscriber] = query
        if not (anchors := _anchors(query)):
            self._unanchored[subscriber] = None
        for term in anchors:
            self._by_term.setdefault(term, {})[subscriber] = None

    def remove(self, subscriber: Subscriber) -> None:
        self._unanchored.pop(subscriber, None)
        for term in _anchors(self.queries.pop(subscriber, _EVERYTHING)):
            del self._by_term[term][subscriber]
            if not self._by_term[term]:
                del self._by_term[term]

    def route(self, change: Change) -> Iterator[tuple[Subscriber, Change]]:
        """The change as each subscriber sees it: entering its filter adds, leaving deletes."""
        packed, old = change.packed, change.old
        candidates = self._unanchored
        if self._by_term:
            candidates = dict(candidates)
            for term in (*_terms(packed), *(_terms(old) if old else ())):
                candidates.update(self._by_term.get(term, ()))
        for subscriber in candidates:
            query = self.queries[subscriber]
            was_in = old is not None and query.matches(old)
            if change.type == "DELETED":
                if was_in:
                    yield subscriber, change
            elif query.matches(packed):
                entering = old is not None and not was_in
                yield subscriber, Change("ADDED", packed) if entering else change
            elif was_in and old is not None:
                # With its last matching state, as the server reports it to a filtered watch.
                yield subscriber, Change("DELETED", old)


def _anchors(query: Query) -> list[Term]:
    """Terms of which every object that matches has one, as selective as can be had."""
    for path in ("metadata.name", NODE_FIELD):
        if (value := query.required(path)) is not None:
            return [(path, value)]
    for label in sorted(query.labels.requirements, key=str):
        if label.operator == "in":
            return [("label", label.key, value) for value in label.values]
    return [] if query.namespace is None else [("namespace", query.namespace)]


def _terms(packed: Packed) -> Iterator[Term]:
    yield "metadata.name", packed.name
    yield "namespace", packed.namespace
    if NODE_FIELD in packed.layout:
        yield NODE_FIELD, packed.field(NODE_FIELD)
    for label, value in packed.labels.items():
        yield "label", label, value
