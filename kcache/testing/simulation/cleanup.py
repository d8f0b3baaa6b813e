"""The controllers that finish deletions."""

from __future__ import annotations

from collections.abc import Iterator

from kcache.objects.documents import dig
from kcache.testing.apiserver.admission import PROTECTIONS
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.resources import NAMESPACES, PODS, Resource
from kcache.testing.apiserver.store import Change
from kcache.testing.simulation.cluster import (
    CLAIMS,
    VOLUMES,
    Cluster,
    Ref,
    claims_of,
    is_deleting,
    is_finished,
)

_FOREGROUND = "foregroundDeletion"


class CleanupController:
    """Empties deleted namespaces, and releases deleted claims and volumes once they are unused."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def affected(self, change: Change) -> Iterator[Ref]:
        record, store = change.record, self._cluster.store
        if record.deleting and change.resource in (NAMESPACES, CLAIMS, VOLUMES):
            yield Ref.to(change.resource, record)
        if change.resource is PODS and change.type != "ADDED":
            claims = store.records(CLAIMS, record.namespace)
            yield from (Ref.to(CLAIMS, claim) for claim in claims if claim.deleting)
        if change.type == "DELETED" and record.namespace:
            namespace = store.record(NAMESPACES, None, record.namespace)
            if namespace and namespace.deleting:
                yield Ref.to(NAMESPACES, namespace)

    def reconcile(self, resource: Resource, document: Document) -> None:
        if not is_deleting(document):
            return
        if resource is NAMESPACES:
            if self._empty(document["metadata"]["name"]):
                _drop_finalizer(document.get("spec", {}), "kubernetes")
        elif not self._in_use(resource, document):
            _drop_finalizer(document["metadata"], PROTECTIONS[resource.kind])
        self._cluster.save(resource, document)

    def _empty(self, namespace: str) -> bool:
        cluster = self._cluster
        resources = [resource for resource in cluster.resources() if resource.namespaced]
        for resource in resources:
            for record in cluster.store.records(resource, namespace):
                if not record.deleting:
                    cluster.delete(resource, record.read(resource), policy="Background")
        return not any(cluster.store.records(resource, namespace) for resource in resources)

    def _in_use(self, resource: Resource, document: Document) -> bool:
        if resource is VOLUMES:
            return bool(dig(document, "status", "phase") == "Bound")
        metadata = document["metadata"]
        return any(
            metadata["name"] in claims_of(pod) and pod["spec"].get("nodeName")
            for pod in self._cluster.store.documents(PODS, metadata["namespace"])
            if not is_finished(pod)
        )


class GarbageCollector:
    """Deletes objects whose owners are gone, and carries out foreground and orphaning deletions."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def affected(self, change: Change) -> Iterator[Ref]:
        record = change.record
        if record.owners or record.deleting:
            yield Ref.to(change.resource, record)
        if change.type == "DELETED" or record.deleting:
            yield from self._cluster.find("owner", record.uid)
        for uid in change.previous.owners if change.previous else ():
            yield from self._cluster.find("uid", uid)

    def reconcile(self, resource: Resource, document: Document) -> None:
        cluster, metadata = self._cluster, document["metadata"]
        if is_deleting(document):
            self._finalize(resource, document)
            return
        owners = metadata.get("ownerReferences") or []
        states = [self._state(owner, metadata.get("namespace")) for owner in owners]
        if "present" in states:
            pairs = zip(owners, states, strict=True)
            metadata["ownerReferences"] = [owner for owner, state in pairs if state == "present"]
            cluster.save(resource, document)
        elif owners:
            cascades = "waiting" in states and cluster.find("owner", metadata["uid"])
            cluster.delete(resource, document, policy="Foreground" if cascades else "Background")

    def _state(self, reference: Document, namespace: str | None) -> str:
        for owner in self._cluster.all("uid", reference.get("uid")):
            metadata = owner["metadata"]
            # The real collector takes an owner in another namespace for a missing one.
            if not namespace or metadata.get("namespace") in (None, namespace):
                waiting = is_deleting(owner) and _FOREGROUND in metadata.get("finalizers", ())
                return "waiting" if waiting else "present"
        group, kind = reference.get("apiVersion", "").rpartition("/")[0], reference.get("kind")
        # The real collector keeps an object whose owner is of a kind that is not served.
        known = any((each.group, each.kind) == (group, kind) for each in self._cluster.catalog)
        return "gone" if known else "present"

    def _finalize(self, resource: Resource, document: Document) -> None:
        cluster, metadata = self._cluster, document["metadata"]
        uid, finalizers = metadata["uid"], metadata.get("finalizers", ())
        if "orphan" in finalizers:
            for ref in cluster.find("owner", uid):
                if (kind := cluster.resource(ref)) and (dependent := cluster.get(ref)):
                    owners = dependent["metadata"].pop("ownerReferences")
                    if others := [owner for owner in owners if owner.get("uid") != uid]:
                        dependent["metadata"]["ownerReferences"] = others
                    cluster.save(kind, dependent)
            _drop_finalizer(metadata, "orphan")
        elif _FOREGROUND in finalizers and not any(
            owner.get("uid") == uid and owner.get("blockOwnerDeletion")
            for dependent in cluster.all("owner", uid)
            for owner in dependent["metadata"]["ownerReferences"]
        ):
            _drop_finalizer(metadata, _FOREGROUND)
        else:
            return
        cluster.save(resource, document)


def _drop_finalizer(holder: Document, name: str) -> None:
    if others := [each for each in holder.pop("finalizers", ()) if each != name]:
        holder["finalizers"] = others
