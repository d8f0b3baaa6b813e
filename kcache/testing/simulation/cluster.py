"""What the simulated controllers see of the cluster, and how they change it."""

from __future__ import annotations

import asyncio
import hashlib
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Protocol

from kcache.objects.documents import dig
from kcache.testing.apiserver.deletion import DeleteOptions, delete
from kcache.testing.apiserver.messages import Document, encode, timestamp
from kcache.testing.apiserver.resources import BUILT_IN, EVENTS, NAMESPACES, PODS, Resource
from kcache.testing.apiserver.server import ApiServer
from kcache.testing.apiserver.store import Change, Record
from kcache.testing.apiserver.write_decoding import Write
from kcache.testing.apiserver.writes import is_finalized

CLAIMS = BUILT_IN["persistentvolumeclaims"]
VOLUMES = BUILT_IN["persistentvolumes"]


class Ref(NamedTuple):
    """Names an object, whether or not it exists."""

    storage: str
    namespace: str | None
    name: str

    @classmethod
    def to(cls, resource: Resource, record: Record) -> Ref:
        return cls(resource.storage, record.namespace, record.name)


class Controller(Protocol):
    """One simulated part of the cluster."""

    def affected(self, change: Change) -> Iterator[Ref]:
        """The objects to look at again after a change."""

    def reconcile(self, resource: Resource, document: Document) -> None: ...


class Cluster:
    """The simulated controllers' client: indexed reads, direct writes, and delays."""

    def __init__(self, apiserver: ApiServer, again: Callable[[], Callable[[], None]]) -> None:
        """`again()` gives a function that repeats the reconciliation that is under way."""
        self.store = apiserver.store
        self.catalog = apiserver.catalog
        self.parts: set[str] = set()
        self.delays: dict[str, float] = {}
        self._writer = apiserver.writer
        self._again = again
        self._waits: dict[Hashable, asyncio.TimerHandle | None] = {}
        self._index: defaultdict[Hashable, dict[Ref, None]] = defaultdict(dict)

    def reset(self) -> None:
        self._index.clear()
        while self._waits:
            if timer := self._waits.popitem()[1]:
                timer.cancel()

    def index(self, change: Change) -> None:
        ref = Ref.to(change.resource, change.record)
        for key in _index_keys(change.resource, change.previous):
            self._index[key].pop(ref, None)
            if not self._index[key]:
                del self._index[key]
        for key in _index_keys(
            change.resource, None if change.type == "DELETED" else change.record
        ):
            self._index[key][ref] = None

    def find(self, *key: str | None) -> list[Ref]:
        """By `"uid", uid`, `"owner", uid`, `"node", name` or `"claim", namespace, name`."""
        return list(self._index.get(key, ()))

    def resources(self) -> list[Resource]:
        """One resource for each collection of objects."""
        return list({each.storage: each for each in self.catalog if not each.conversion}.values())

    def resource(self, ref: Ref) -> Resource | None:
        return next(iter(self.catalog.versions(ref.storage)), None)

    def get(self, ref: Ref) -> Document | None:
        resource = self.resource(ref)
        return self.store.get(resource, ref.namespace, ref.name) if resource else None

    def all(self, *key: str | None) -> list[Document]:
        return [document for ref in self.find(*key) if (document := self.get(ref))]

    def refs(self, resource: Resource, namespace: str | None = None) -> Iterator[Ref]:
        return (Ref.to(resource, each) for each in self.store.records(resource, namespace))

    def save(self, resource: Resource, document: Document) -> None:
        """Store an edited object, if it differs; or remove it, if nothing holds it any longer."""
        namespace, name = document["metadata"].get("namespace"), document["metadata"]["name"]
        if not document["metadata"].get("finalizers"):
            document["metadata"].pop("finalizers", None)
        if is_finalized(resource, document):
            self.store.remove(resource, namespace, name)
        elif document != self.store.get(resource, namespace, name):
            self.store.put(resource, document)

    def create(self, resource: Resource, document: Document) -> Document:
        write = Write(resource, document["metadata"].get("namespace"), manager="kcache-simulation")
        return self._writer.create(write, document)

    def delete(
        self,
        resource: Resource,
        document: Document,
        *,
        grace_period: int | None = None,
        policy: str | None = None,
    ) -> None:
        write = Write(resource, document["metadata"].get("namespace"), document["metadata"]["name"])
        delete(self._writer, write, DeleteOptions(grace_period, policy))

    def record_event(
        self, pod: Document, source: str, reason: str, message: str, *, kind: str = "Normal"
    ) -> None:
        """Store an Event about a pod, or count it again if it has been stored before."""
        metadata, now = pod["metadata"], timestamp()
        namespace = self.store.record(NAMESPACES, None, metadata["namespace"])
        if namespace is None or namespace.deleting:
            return
        digest = hashlib.sha256(encode([metadata["uid"], reason, message])).hexdigest()
        name = f"{metadata['name']}.{digest[:16]}"
        subject = {key: metadata[key] for key in ("name", "namespace", "uid")}
        event = self.store.get(EVENTS, metadata["namespace"], name) or {
            "metadata": subject
            | {"name": name, "uid": str(uuid.uuid4()), "creationTimestamp": now},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod"} | subject,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": source},
            "reportingComponent": source,
            "reportingInstance": "",
            "firstTimestamp": now,
            "eventTime": None,
        }
        self.store.put(EVENTS, event | {"count": event.get("count", 0) + 1, "lastTimestamp": now})

    def has_elapsed(self, delay: str, *subject: str, at_most: float = float("inf")) -> bool:
        """Start one of the configured delays, or say that it is over. Reconciles again then."""
        seconds, key = min(self.delays.get(delay, 0), at_most), (delay, *subject)
        if seconds <= 0:
            return True
        if key not in self._waits:
            repeat = self._again()

            def finish() -> None:
                self._waits[key] = None
                repeat()
                self._waits.pop(key, None)

            self._waits[key] = asyncio.get_running_loop().call_later(seconds, finish)
        return self._waits[key] is None


def is_finished(pod: Document) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def is_deleting(document: Document) -> bool:
    return "deletionTimestamp" in document["metadata"]


def claims_of(pod: Document) -> list[str]:
    volumes = dig(pod, "spec", "volumes") or ()
    return [name for each in volumes if (name := dig(each, "persistentVolumeClaim", "claimName"))]


def controller_of(document: Document) -> Document | None:
    owners = document["metadata"].get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), None)


def _index_keys(resource: Resource, record: Record | None) -> set[Hashable]:
    if record is None:
        return set()
    keys: set[Hashable] = {("uid", record.uid), *(("owner", uid) for uid in record.owners)}
    if resource is PODS:
        pod = record.read(PODS)
        keys.add(("node", dig(pod, "spec", "nodeName") or None))
        keys |= {("claim", record.namespace, name) for name in claims_of(pod)}
    return keys
