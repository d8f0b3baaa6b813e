"""The content of a cache."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from itertools import chain
from operator import attrgetter

from kcache.informers.indexes import Indexer, UserIndex
from kcache.informers.snapshots import Snapshot, Snapshots
from kcache.objects.indexed import IndexedObjects
from kcache.objects.packing import Packed
from kcache.objects.queries import Query

# What an object takes beside its compressed JSON, as measured on pods.
_OVERHEAD_BYTES = 500


class Store(IndexedObjects[Packed]):
    """Packed objects, with their size, their snapshots and the program's own indexes."""

    def __init__(self) -> None:
        super().__init__()
        self.inexact: set[str] = set()
        """The keys of objects that had to be repaired; an empty one if any had to be left out."""
        self._data_bytes = 0
        self._user_indexes: dict[Hashable, UserIndex] = {}
        self._snapshots = Snapshots()

    @property
    def size(self) -> int:
        """Roughly the memory that it takes, in bytes."""
        return self._data_bytes + _OVERHEAD_BYTES * len(self.objects)

    def put(self, new: Packed) -> Packed | None:
        old = super().put(new)
        self._data_bytes += len(new.data)
        self._replaced(new.key, old, new)
        return old

    def pop(self, key: str) -> Packed | None:
        if (old := super().pop(key)) is not None:
            self._replaced(key, old, None)
        return old

    def snapshot(self) -> Snapshot:
        return self._snapshots.take()

    def select_at(self, snapshot: Snapshot, query: Query) -> list[Packed] | None:
        """What `select` gave when the snapshot was taken; None if that has expired."""
        if (then := self._snapshots.undo(snapshot)) is None:
            return None
        unchanged = (packed for packed in self.select(query) if packed.key not in then)
        restored = (packed for packed in then.values() if packed and query.matches(packed))
        return sorted(chain(unchanged, restored), key=attrgetter("key"))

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
        for index in self._user_indexes.values():
            index.replace(old, new)
