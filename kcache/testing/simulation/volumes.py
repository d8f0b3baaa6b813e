"""Binds claims, and attaches CSI volumes to the nodes whose pods use them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.resources import BUILT_IN, NODES, PODS, Resource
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

_ATTACHMENTS = BUILT_IN["volumeattachments.storage.k8s.io"]
_CLASSES = BUILT_IN["storageclasses.storage.k8s.io"]
_DRIVERS = BUILT_IN["csidrivers.storage.k8s.io"]
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"


def volumes_attached(cluster: Cluster, pod: Document, node: Document) -> bool:
    """Whether a pod's claims are all bound, and those of its volumes that attach are attached."""
    attached = [each["name"] for each in dig(node, "status", "volumesAttached") or ()]
    for volume_name in _volume_names(cluster, pod):
        volume = cluster.store.get(VOLUMES, None, volume_name or "")
        if volume is None or _unique_name(cluster, volume) not in (None, *attached):
            return False
    return True


def _volume_names(cluster: Cluster, pod: Document) -> Iterator[str | None]:
    for name in claims_of(pod):
        yield dig(
            cluster.store.get(CLAIMS, pod["metadata"]["namespace"], name), "spec", "volumeName"
        )


def _unique_name(cluster: Cluster, volume: Document) -> str | None:
    """How a node's status names a volume; None for one that is never attached."""
    csi = dig(volume, "spec", "csi")
    driver = csi and cluster.store.get(_DRIVERS, None, csi["driver"])
    if not csi or dig(driver, "spec", "attachRequired") is False:
        return None
    return f"kubernetes.io/csi/{csi['driver']}^{csi['volumeHandle']}"


class VolumeController:
    """Binds and provisions claims, and attaches and detaches their volumes."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def affected(self, change: Change) -> Iterator[Ref]:
        resource, cluster = change.resource, self._cluster
        names: list[str | None] = []
        if resource in (CLAIMS, VOLUMES):
            yield Ref.to(resource, change.record)
        if resource is PODS:
            names += _volume_names(cluster, change.record.read(PODS))
        elif resource is CLAIMS:
            names.append(dig(change.record.read(CLAIMS), "spec", "volumeName"))
        elif resource is _ATTACHMENTS:
            names.append(_source(change.record.read(_ATTACHMENTS)))
        elif resource in (VOLUMES, _CLASSES) and change.type == "ADDED":
            yield from cluster.refs(CLAIMS)
        elif resource is NODES and change.type == "ADDED":
            yield from cluster.refs(VOLUMES)
        yield from (Ref(VOLUMES.storage, None, name) for name in names if name)

    def reconcile(self, resource: Resource, document: Document) -> None:
        if resource is CLAIMS:
            self._bind(document)
        else:
            self._attach(document)
            self._release(document)

    def _bind(self, claim: Document) -> None:
        cluster, spec = self._cluster, claim.setdefault("spec", {})
        if is_deleting(claim):
            return
        name = spec.get("volumeName")
        volume = cluster.store.get(VOLUMES, None, name) if name else self._provision(claim)
        reference = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
        if volume is None or dig(volume, "spec", "claimRef", "uid") not in (None, reference["uid"]):
            return
        volume["spec"]["claimRef"] = reference | {"kind": CLAIMS.kind, "apiVersion": "v1"}
        spec["volumeName"] = volume["metadata"]["name"]
        for resource, document in ((VOLUMES, volume), (CLAIMS, claim)):
            document.setdefault("status", {})["phase"] = "Bound"
            cluster.save(resource, document)

    def _provision(self, claim: Document) -> Document | None:
        wanted = claim["spec"].get("storageClassName")
        for each in self._cluster.store.documents(_CLASSES):
            default = dig(each, "metadata", "annotations", _DEFAULT_CLASS) == "true"
            if each["metadata"]["name"] == wanted or (wanted is None and default):
                name = f"pvc-{claim['metadata']['uid']}"
                spec = {
                    "csi": {"driver": each["provisioner"], "volumeHandle": name},
                    "accessModes": claim["spec"].get("accessModes"),
                    "capacity": dig(claim, "spec", "resources", "requests"),
                    "storageClassName": each["metadata"]["name"],
                    "persistentVolumeReclaimPolicy": each.get("reclaimPolicy", "Delete"),
                }
                return self._cluster.create(VOLUMES, {"metadata": {"name": name}, "spec": spec})
        return None

    def _release(self, volume: Document) -> None:
        cluster, uid = self._cluster, dig(volume, "spec", "claimRef", "uid")
        if uid and not cluster.find("uid", uid):
            volume.setdefault("status", {})["phase"] = "Released"
            cluster.save(VOLUMES, volume)
            reclaim = volume["spec"].get("persistentVolumeReclaimPolicy") == "Delete"
            if reclaim and not is_deleting(volume) and not self._attachments(volume):
                cluster.delete(VOLUMES, volume)

    def _attach(self, volume: Document) -> None:
        cluster, name = self._cluster, volume["metadata"]["name"]
        unique_name = _unique_name(cluster, volume)
        if unique_name is None:
            return
        reference = dig(volume, "spec", "claimRef") or {}
        pods = cluster.all("claim", reference.get("namespace"), reference.get("name"))
        nodes = {dig(pod, "spec", "nodeName") for pod in pods if not is_finished(pod)} - {None}
        attachments = self._attachments(volume)
        for node, attachment in attachments.items():
            attached = dig(attachment, "status", "attached")
            if node not in nodes:
                if not is_deleting(attachment) and cluster.has_elapsed("detach", name, node):
                    cluster.delete(_ATTACHMENTS, attachment)
            elif not attached and cluster.has_elapsed("attach", name, node):
                attachment["status"] = {"attached": True}
                cluster.save(_ATTACHMENTS, attachment)
        shared = {"ReadWriteMany", "ReadOnlyMany"} & set(volume["spec"].get("accessModes", ()))
        for node in sorted(nodes - attachments.keys()):
            if shared or not attachments:
                attachments[node] = cluster.create(_ATTACHMENTS, _attachment(volume, node))
        self._report(unique_name, self._attachments(volume), nodes)

    def _attachments(self, volume: Document) -> dict[str, Document]:
        every = self._cluster.store.documents(_ATTACHMENTS)
        name = volume["metadata"]["name"]
        return {each["spec"]["nodeName"]: each for each in every if _source(each) == name}

    def _report(self, unique_name: str, attachments: dict[str, Document], users: set[str]) -> None:
        for node in self._cluster.store.documents(NODES):
            name = node["metadata"]["name"]
            attached = bool(dig(attachments.get(name), "status", "attached"))
            for key, entry, present in [
                ("volumesAttached", {"name": unique_name, "devicePath": ""}, attached),
                ("volumesInUse", unique_name, attached and name in users),
            ]:
                entries = dig(node, "status", key) or []
                others = [e for e in entries if unique_name not in (e, dig(e, "name"))]
                if present and others == entries:
                    node.setdefault("status", {})[key] = [*entries, entry]
                elif not present and others != entries:
                    del node["status"][key]
                    node["status"] |= {key: others} if others else {}
            self._cluster.save(NODES, node)


def _source(attachment: Document) -> str | None:
    name: str | None = dig(attachment, "spec", "source", "persistentVolumeName")
    return name


def _attachment(volume: Document, node: str) -> Document:
    csi = volume["spec"]["csi"]
    digest = hashlib.sha256(f"{csi['volumeHandle']}{csi['driver']}{node}".encode()).hexdigest()
    source = {"persistentVolumeName": volume["metadata"]["name"]}
    spec = {"attacher": csi["driver"], "nodeName": node, "source": source}
    return {"metadata": {"name": f"csi-{digest}"}, "spec": spec}
