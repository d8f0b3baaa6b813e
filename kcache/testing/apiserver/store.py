"""The fake's etcd: objects, one version counter, and a bounded history of changes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kcache.testing.apiserver.messages import Document, clone, decode, encode, without
from kcache.testing.apiserver.resources import Resource


class Record:
    """One version of an object. It is held as JSON, so no reader can alter it."""

    def __init__(self, resource: Resource, document: Document) -> None:
        metadata = document["metadata"]
        self.name: str = metadata["name"]
        self.namespace: str | None = metadata.get("namespace")
        self.key = key_of(self.namespace, self.name)
        self.uid: str = metadata.get("uid", "")
        self.version = int(metadata.get("resourceVersion") or 0)
        self.labels: dict[str, str] = dict(metadata.get("labels") or {})
        self.deleting = bool(metadata.get("deletionTimestamp"))
        self.owners = [each.get("uid") for each in metadata.get("ownerReferences") or ()]
        self.fields: dict[str, str] = {}
        """The selectable fields that have been asked for so far."""
        if resource.conversion:
            document = resource.conversion.to_stored(clone(document))
        self.data = encode(without(document, ("kind", "apiVersion")))

    def read(self, resource: Resource) -> Document:
        """A private copy."""
        document: Document = decode(self.render(resource))
        return document

    def render(self, resource: Resource, *, typed: bool = True) -> bytes:
        data = self.data
        if resource.conversion:
            data = encode(resource.conversion.from_stored(decode(data)))
        if not typed:
            return data
        head = f'{{"kind":"{resource.kind}","apiVersion":"{resource.api_version}",'
        return head.encode() + data[1:]


class Change(NamedTuple):
    """One write to the store, as a watch would report it."""

    type: Literal["ADDED", "MODIFIED", "DELETED"]
    resource: Resource
    record: Record
    """For a deletion, the last state under the deletion's own version."""
    previous: Record | None


class Collection:
    """The objects of one resource, and their recent changes."""

    def __init__(self, version: int) -> None:
        self.records: dict[str, Record] = {}
        self.history: deque[Change] = deque()
        self.oldest = version
        """The oldest version from which the history is complete."""
        self.latest = version
        """The version of its latest change, where its watch cache stays if etcd is silent."""

    def at(self, version: int) -> dict[str, Record]:
        """The records as they were at a version no older than `oldest`."""
        records = dict(self.records)
        for change in reversed(self.history):
            if change.record.version <= version:
                break
            if change.previous is None:
                del records[change.record.key]
            else:
                records[change.record.key] = change.previous
        return records


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """The server's objects and version at one moment. Only `Store` reads its fields."""

    _version: int
    _records: dict[str, dict[str, Record]]


class Store:
    """Holds all objects, and gives each change the next resourceVersion."""

    def __init__(self, history: int) -> None:
        self.version = 1
        self.listeners: list[Callable[[Change], None]] = []
        """Told of each change as it is made. They must not write."""
        self._history = history
        self._compacted = 1
        self._collections: dict[str, Collection] = {}

    def collection(self, resource: Resource) -> Collection:
        if resource.storage not in self._collections:
            self._collections[resource.storage] = Collection(self._compacted)
        return self._collections[resource.storage]

    def record(self, resource: Resource, namespace: str | None, name: str) -> Record | None:
        key = key_of(namespace if resource.namespaced else None, name)
        return self.collection(resource).records.get(key)

    def records(self, resource: Resource, namespace: str | None = None) -> list[Record]:
        records = self.collection(resource).records.values()
        return [record for record in records if namespace in (None, record.namespace)]

    def get(self, resource: Resource, namespace: str | None, name: str) -> Document | None:
        record = self.record(resource, namespace, name)
        return record.read(resource) if record else None

    def documents(self, resource: Resource, namespace: str | None = None) -> Iterator[Document]:
        return (record.read(resource) for record in self.records(resource, namespace))

    def put(self, resource: Resource, document: Document) -> Document:
        """Store a document under the next version, which is written into it."""
        record = self._next_record(resource, document)
        previous = self.collection(resource).records.get(record.key)
        self.collection(resource).records[record.key] = record
        self._commit(Change("MODIFIED" if previous else "ADDED", resource, record, previous))
        return document

    def rewrite(self, resource: Resource, document: Document) -> None:
        """Change how a stored object reads, with no new version and no event."""
        record = Record(resource, document)
        self.collection(resource).records[record.key] = record

    def remove(self, resource: Resource, namespace: str | None, name: str) -> Document:
        previous = self.collection(resource).records.pop(key_of(namespace, name))
        document = previous.read(resource)
        self._commit(Change("DELETED", resource, self._next_record(resource, document), previous))
        return document

    def compact(self) -> None:
        self._compacted = self.version
        for collection in self._collections.values():
            collection.history.clear()
            collection.oldest = collection.latest = self.version

    def snapshot(self) -> Snapshot:
        records = {name: dict(each.records) for name, each in self._collections.items()}
        return Snapshot(self.version, records)

    def restore(self, snapshot: Snapshot) -> None:
        self.version = snapshot._version
        self._collections = {name: Collection(self.version) for name in snapshot._records}
        for name, records in snapshot._records.items():
            self._collections[name].records = dict(records)
        self.compact()

    def _next_record(self, resource: Resource, document: Document) -> Record:
        document["metadata"]["resourceVersion"] = str(self.version + 1)
        record = Record(resource, document)
        self.version += 1
        return record

    def _commit(self, change: Change) -> None:
        collection = self.collection(change.resource)
        collection.latest = self.version
        collection.history.append(change)
        if len(collection.history) > self._history:
            collection.oldest = collection.history.popleft().record.version
        for listener in list(self.listeners):
            listener(change)


def key_of(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name
