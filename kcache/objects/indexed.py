"""Objects by key, with indexes that let a query cost what its result costs."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable
from itertools import chain, islice
from typing import Generic, TypeVar

from kcache.objects.key_ranges import ALL_KEYS, KeyRange
from kcache.objects.packing import Header, key_of
from kcache.objects.queries import Query
from kcache.objects.terms import Attribute, terms_of

H = TypeVar("H", bound=Header)

# Every change updates each index. Beyond this many, the oldest is dropped until it is next used.
MOST_INDEXES = 32


class Index(dict[str, set[str]], Generic[H]):
    """Object keys by value. It never holds an empty set, so it does not grow under churn."""

    def __init__(self, indexer: Callable[[H], tuple[str, ...]], objects: Iterable[H]) -> None:
        self.indexer = indexer
        for each in objects:
            self.replace(None, each)

    def replace(self, old: H | None, new: H | None) -> None:
        before = () if old is None else self._filed_under(old)
        after = () if new is None else self._to_file_under(new)
        if before == after:
            return
        if old is not None:
            for value in before:
                self[value].remove(old.key)
                if not self[value]:
                    del self[value]
        if new is not None:
            for value in after:
                self.setdefault(value, set()).add(new.key)

    def _filed_under(self, old: H) -> tuple[str, ...]:
        return self.indexer(old)

    def _to_file_under(self, new: H) -> tuple[str, ...]:
        return self.indexer(new)


class IndexedObjects(Generic[H]):
    """Objects of one resource whose headers all have the same fields.

    The order of the keys, and the index of a label or field, are built when a query first needs
    them. Most programs use one or two of these, and all of them would double the memory.
    """

    def __init__(self) -> None:
        self.objects: dict[str, H] = {}
        self._order: list[str] | None = None
        self._indexes: dict[Attribute, Index[H]] = {}

    def put(self, new: H) -> H | None:
        """Store an object, and return the one that it replaces."""
        old = self.objects.get(new.key)
        if old is not None:
            new.key = old.key  # One string for the object and all its indexes.
        elif self._order is not None:
            bisect.insort(self._order, new.key)
        self.objects[new.key] = new
        for index in self._indexes.values():
            index.replace(old, new)
        return old

    def pop(self, key: str) -> H | None:
        old = self.objects.pop(key, None)
        if old is not None:
            if self._order is not None:
                del self._order[bisect.bisect_left(self._order, key)]
            for index in self._indexes.values():
                index.replace(old, None)
        return old

    def can_judge(self, query: Query) -> bool:
        """Whether the headers have every field that a query selects on."""
        return all(map(query.can_judge, islice(self.objects.values(), 1)))

    def select(self, query: Query, limit: int | None = None, keys: KeyRange = ALL_KEYS) -> list[H]:
        """The objects that match, or the first `limit` of them, in the server's order."""
        candidates, all_match = self._candidates(query, limit, keys)
        objects = map(self.objects.__getitem__, candidates)
        return list(islice(objects if all_match else filter(query.matches, objects), limit))

    def count(self, namespace: str | None) -> int:
        return len(ALL_KEYS.in_namespace(namespace).places_in(self._ordered_keys()))

    def by_attribute(self, attribute: Attribute, value: str) -> list[H]:
        return self._sorted(self._index(attribute).get(value, ()))

    def _candidates(
        self, query: Query, limit: int | None, keys: KeyRange
    ) -> tuple[Iterable[str], bool]:
        """In order, the fewest keys that include the query's result, and whether all match."""
        name = query.required("metadata.name")
        if name is not None and query.namespace is not None:
            key = key_of(name, query.namespace)
            return keys.among([key] if key in self.objects else []), False
        order = self._ordered_keys()
        span = keys.in_namespace(query.namespace).places_in(order)
        best: Collection[Collection[str]] | None = None
        fewest = len(span)
        for attribute, values in terms_of(query):
            index = self._index(attribute)
            groups = index.values() if values is None else [index.get(each, ()) for each in values]
            # Counting costs a step per group, which must not exceed what it could save.
            if len(groups) <= fewest and (size := sum(map(len, groups))) < fewest:
                best, fewest = groups, size
        # Where most objects match, the first few come sooner from a scan than from a sort.
        if best is None or (limit is not None and limit * len(span) < fewest * fewest):
            return map(order.__getitem__, span), not query.is_filtered
        # The index of a field has checked all that a query of only that field asks.
        is_one_field = len(query.fields.requirements) == 1 and not (query.labels or query.namespace)
        return keys.among(sorted(chain.from_iterable(best))), is_one_field

    def _ordered_keys(self) -> list[str]:
        if self._order is None:
            self._order = sorted(self.objects)
        return self._order

    def _index(self, attribute: Attribute) -> Index[H]:
        if (index := self._indexes.get(attribute)) is None:
            if len(self._indexes) >= MOST_INDEXES:
                del self._indexes[next(iter(self._indexes))]
            index = self._indexes[attribute] = Index(attribute.values_of, self.objects.values())
        return index

    def _sorted(self, keys: Iterable[str]) -> list[H]:
        return list(map(self.objects.__getitem__, sorted(keys)))
