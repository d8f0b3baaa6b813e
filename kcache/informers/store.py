"""Packed objects by key, with indexes that let a query cost what its result costs."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import chain, islice
from operator import attrgetter

from kcache.informers.indexes import Index, Indexer, UserIndex
from kcache.informers.snapshots import Snapshot, Snapshots
from kcache.informers.terms import Attribute, terms_of
from kcache.objects.packing import Packed, key_of
from kcache.objects.queries import Query

# Every change updates each index. Beyond this many, the oldest is dropped until it is next used.
MOST_INDEXES = 32
# What an object takes beside its compressed JSON, as measured on pods.
_OVERHEAD_BYTES = 500


class Store:
    """The content of a cache.

    The order of the keys, and the index of a label or field, are built when a query first needs
    them. Most programs use one or two of these, and all of them would double the memory.
    """

    def __init__(self) -> None:
        self.objects: dict[str, Packed] = {}
        self.inexact: set[str] = set()
        """The keys of objects that had to be repaired; an empty one if any had to be left out."""
        self._data_bytes = 0
        self._order: list[str] | None = None
        self._indexes: dict[Attribute, Index] = {}
        self._user_indexes: dict[Hashable, Index] = {}
        self._snapshots = Snapshots()

    @property
    def size(self) -> int:
        """Roughly the memory that it takes, in bytes."""
        return self._data_bytes + _OVERHEAD_BYTES * len(self.objects)

    def put(self, new: Packed) -> Packed | None:
        """Store an object, and return the one that it replaces."""
        old = self.objects.get(new.key)
        if old is not None:
            new.key = old.key  # One string for the store and all its indexes.
        elif self._order is not None:
            bisect.insort(self._order, new.key)
        self.objects[new.key] = new
        self._data_bytes += len(new.data)
        self._replaced(new.key, old, new)
        return old

    def pop(self, key: str) -> Packed | None:
        old = self.objects.pop(key, None)
        if old is not None:
            if self._order is not None:
                del self._order[bisect.bisect_left(self._order, key)]
            self._replaced(key, old, None)
        return old

    def select(self, query: Query, limit: int | None = None) -> list[Packed]:
        """The objects that match, or the first `limit` of them, in the server's order."""
        keys, all_match = self._candidates(query, limit)
        objects = map(self.objects.__getitem__, keys)
        return list(islice(objects if all_match else filter(query.matches, objects), limit))

    def count(self, namespace: str | None) -> int:
        return len(self._span(namespace)[1])

    def snapshot(self) -> Snapshot:
        return self._snapshots.take()

    def select_at(self, snapshot: Snapshot, query: Query) -> list[Packed] | None:
        """What `select` gave when the snapshot was taken; None if that has expired."""
        if (then := self._snapshots.undo(snapshot)) is None:
            return None
        unchanged = (packed for packed in self.select(query) if packed.key not in then)
        restored = (packed for packed in then.values() if packed and query.matches(packed))
        return sorted(chain(unchanged, restored), key=attrgetter("key"))

    def by_attribute(self, attribute: Attribute, value: str) -> list[Packed]:
        return self._sorted(self._index(attribute).get(value, ()))

    def by_user_index(self, identity: Hashable, value: str) -> list[Packed]:
        return self._sorted(self._user_indexes[identity].get(value, ()))

    def set_user_indexes(self, indexers: Mapping[Hashable, Indexer]) -> None:
        """Build those of these indexes that the store lacks, and drop all others."""
        built, self._user_indexes = self._user_indexes, {}
        for identity, indexer in indexers.items():
            index = built.get(identity)
            if index is None or index.indexer is not indexer:
                index = UserIndex(indexer, self.objects.values())
            self._user_indexes[identity] = index

    def _replaced(self, key: str, old: Packed | None, new: Packed | None) -> None:
        if old is not None:
            self._data_bytes -= len(old.data)
            self.inexact.discard(key)
        self._snapshots.note_change(key, old)
        if self._indexes or self._user_indexes:
            for index in chain(self._indexes.values(), self._user_indexes.values()):
                index.replace(old, new)

    def _candidates(self, query: Query, limit: int | None) -> tuple[Iterable[str], bool]:
        """In order, the fewest keys that include the query's result, and whether all match."""
        name = query.required("metadata.name")
        if name is not None and query.namespace is not None:
            key = key_of(name, query.namespace)
            return [key] if key in self.objects else [], False
        order, span = self._span(query.namespace)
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
        return sorted(chain.from_iterable(best)), is_one_field

    def _span(self, namespace: str | None) -> tuple[list[str], range]:
        """All keys in order, and the places of a namespace's among them."""
        if self._order is None:
            self._order = sorted(self.objects)
        order = self._order
        if namespace is None:
            return order, range(len(order))
        # "0" is the character after "/".
        start, end = (bisect.bisect_left(order, namespace + mark) for mark in "/0")
        return order, range(start, end)

    def _index(self, attribute: Attribute) -> Index:
        if (index := self._indexes.get(attribute)) is None:
            if len(self._indexes) >= MOST_INDEXES:
                del self._indexes[next(iter(self._indexes))]
            index = self._indexes[attribute] = Index(attribute.values_of, self.objects.values())
        return index

    def _sorted(self, keys: Iterable[str]) -> list[Packed]:
        return list(map(self.objects.__getitem__, sorted(keys)))
