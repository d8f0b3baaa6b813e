"""Packed objects by key, with indexes that let a query cost what its result costs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain

from kcache.objects.packing import Packed, key_of
from kcache.objects.queries import Query

Indexer = Callable[[Packed], tuple[str, ...]]

NODE_FIELD = "spec.nodeName"
BUILT_IN_INDEXES = ("namespace", "label", NODE_FIELD, "owner")


class _Index(dict[str, set[str]]):
    """Object keys by value. Never holds an empty set, so it does not grow under churn."""

    __slots__ = ()

    def add(self, value: str, key: str) -> None:
        keys = self.get(value)
        if keys is None:
            self[value] = {key}
        else:
            keys.add(key)

    def remove(self, value: str, key: str) -> None:
        keys = self[value]
        keys.remove(key)
        if not keys:
            del self[value]


class _UserIndex:
    def __init__(self, indexer: Indexer) -> None:
        self.indexer = indexer
        self.keys = _Index()
        # Remembered, since a user's function need not give the same answer twice.
        self.values: dict[str, tuple[str, ...]] = {}

    def add(self, packed: Packed) -> None:
        if values := self.indexer(packed):
            self.values[packed.key] = values
            for value in values:
                self.keys.add(value, packed.key)

    def remove(self, key: str) -> None:
        for value in self.values.pop(key, ()):
            self.keys.remove(value, key)


class Store:
    def __init__(self, indexers: Mapping[str, Indexer]) -> None:
        self.objects: dict[str, Packed] = {}
        self._namespaces = _Index()
        self._nodes = _Index()
        self._owners = _Index()
        self._labels: dict[str, _Index] = {}
        self._user_indexes: dict[str, _UserIndex] = {}
        self.add_indexes(indexers)

    def add_indexes(self, indexers: Mapping[str, Indexer]) -> None:
        """Build those of these indexes that the store lacks."""
        for name in indexers.keys() - self._user_indexes.keys():
            index = self._user_indexes[name] = _UserIndex(indexers[name])
            for packed in self.objects.values():
                index.add(packed)

    def put(self, new: Packed) -> Packed | None:
        """Store an object, and return the one that it replaces."""
        old = self.objects.get(new.key)
        if old is not None:
            new.key = old.key  # One string for the store and all its indexes.
        self.objects[new.key] = new
        if old is None:
            self._index(new)
        elif (old.labels, old.owners) != (new.labels, new.owners) or (
            old.values != new.values and _node(old) != _node(new)
        ):
            self._unindex(old)
            self._index(new)
        for index in self._user_indexes.values():
            index.remove(new.key)
            index.add(new)
        return old

    def pop(self, key: str) -> Packed | None:
        old = self.objects.pop(key, None)
        if old is not None:
            self._unindex(old)
            for index in self._user_indexes.values():
                index.remove(key)
        return old

    def select(self, query: Query) -> list[Packed]:
        """The objects that match, in the server's order."""
        keys: Iterable[str] = self.objects
        fewest = len(self.objects)
        for groups in self._narrowings(query):
            # Counting costs a step per group, which must not exceed what it could save.
            if len(groups) < fewest and (size := sum(map(len, groups))) < fewest:
                keys, fewest = chain.from_iterable(groups), size
        return self._sorted(keys, query.matches)

    def by_index(self, name: str, value: str) -> list[Packed]:
        """Raises KeyError for an unknown index. A user's index hides a built-in one."""
        if name in self._user_indexes:
            index = self._user_indexes[name].keys
        elif name == "label":
            label, _, value = value.partition("=")
            index = self._labels.get(label, _Index())
        else:
            built_in = {"namespace": self._namespaces, NODE_FIELD: self._nodes}
            index = (built_in | {"owner": self._owners})[name]
        return self._sorted(index.get(value, ()))

    def _sorted(
        self, keys: Iterable[str], wanted: Callable[[Packed], bool] | None = None
    ) -> list[Packed]:
        return list(filter(wanted, map(self.objects.__getitem__, sorted(keys))))

    def _narrowings(self, query: Query) -> Iterator[Collection[Collection[str]]]:
        """Ways to find a superset of the result, each as disjoint groups of keys."""
        namespace = query.namespace or query.required("metadata.namespace")
        if (name := query.required("metadata.name")) is not None:
            spaces = self._namespaces if namespace is None else [namespace]
            keys = {key_of(name, space) for space in spaces}
            yield [[key for key in keys if key in self.objects]]
        if namespace is not None:
            yield [self._namespaces.get(namespace, ())]
        for path in (NODE_FIELD, "spec.host"):
            if (node := query.required(path)) is not None:
                yield [self._nodes.get(node, ())]
        for requirement in query.labels.requirements:
            index = self._labels.get(requirement.key, _Index())
            if requirement.operator == "in":
                yield [index.get(value, ()) for value in requirement.values]
            elif requirement.operator not in ("notin", "absent"):
                yield index.values()

    def _index(self, packed: Packed) -> None:
        key = packed.key
        self._namespaces.add(packed.namespace, key)
        if (node := _node(packed)) is not None:
            self._nodes.add(node, key)
        for owner in packed.owners:
            self._owners.add(owner, key)
        for label, value in packed.labels.items():
            index = self._labels.get(label)
            if index is None:
                index = self._labels[label] = _Index()
            index.add(value, key)

    def _unindex(self, packed: Packed) -> None:
        key = packed.key
        self._namespaces.remove(packed.namespace, key)
        if (node := _node(packed)) is not None:
            self._nodes.remove(node, key)
        for owner in packed.owners:
            self._owners.remove(owner, key)
        for label, value in packed.labels.items():
            self._labels[label].remove(value, key)
            if not self._labels[label]:
                del self._labels[label]


def _node(packed: Packed) -> str | None:
    return packed.field(NODE_FIELD) if NODE_FIELD in packed.layout else None
