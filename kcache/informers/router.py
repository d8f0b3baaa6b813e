"""Finds the receivers that a change concerns, without asking each of thousands."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from kcache.informers.changes import Change
from kcache.objects.queries import Query
from kcache.objects.terms import Attribute, terms_of

R = TypeVar("R")

_NAMESPACE = Attribute("field", "metadata.namespace")


class Router(Generic[R]):
    """An index from label and field values to the receivers whose queries require them.

    A receiver of `app=web` is filed under that value, so only changes to objects that have or had
    it are tested against its query. One whose query requires no value is tested on every change.
    """

    def __init__(self) -> None:
        self.queries: dict[R, Query] = {}
        self._filed: dict[Attribute, dict[str, dict[R, None]]] = {}
        self._places: dict[R, tuple[Attribute, Collection[str]]] = {}
        self._unfiled: dict[R, None] = {}

    def add(self, receiver: R, query: Query) -> None:
        self.queries[receiver] = query
        places = [(attribute, values) for attribute, values in terms_of(query) if values]
        if query.namespace is not None:
            places.append((_NAMESPACE, (query.namespace,)))
        if not places:
            self._unfiled[receiver] = None
            return
        # The least crowded place, which for a thousand watches by name is the name.
        attribute, values = self._places[receiver] = min(places, key=self._crowd)
        for value in values:
            self._filed.setdefault(attribute, {}).setdefault(value, {})[receiver] = None

    def remove(self, receiver: R) -> None:
        if receiver in self._places:
            attribute, values = self._places.pop(receiver)
            by_value = self._filed[attribute]
            for value in values:
                del by_value[value][receiver]
                if not by_value[value]:
                    del by_value[value]
            if not by_value:
                del self._filed[attribute]
        self._unfiled.pop(receiver, None)
        self.queries.pop(receiver, None)

    def route(self, change: Change) -> Iterator[tuple[R, Change]]:
        """Each receiver that the change concerns, and the change as that one sees it."""
        candidates = dict(self._unfiled)
        for attribute, by_value in self._filed.items():
            before = attribute.values_of(change.old) if change.old else ()
            for value in attribute.values_of(change.packed) + before:
                candidates.update(by_value.get(value, ()))
        for receiver in candidates:
            if (seen := as_seen_through(self.queries[receiver], change)) is not None:
                yield receiver, seen

    def _crowd(self, place: tuple[Attribute, Collection[str]]) -> int:
        by_value = self._filed.get(place[0], {})
        return sum(len(by_value.get(value, ())) for value in place[1])


def as_seen_through(query: Query, change: Change) -> Change | None:
    """As the server filters a watch: entering the query is an add, and leaving it a delete."""
    packed, old = change.packed, change.old
    was_in = old is not None and query.matches(old)
    if change.type == "DELETED":
        return change if was_in else None
    if query.matches(packed):
        return Change("ADDED", packed) if old is not None and not was_in else change
    # The delete shows the last state that matched.
    return Change("DELETED", old, left_at=packed.version) if was_in and old else None
