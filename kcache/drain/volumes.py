"""Which volumes a pod uses, and where they are attached, from cached state alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kcache import Lister
from kcache.drain.nodes import Node
from kcache.drain.pods import Pod

Document = dict[str, Any]

# For volumes older than CSI: the field with which a name in `status.volumesAttached` ends.
_DISK_FIELDS = {
    "awsElasticBlockStore": "volumeID",
    "azureDisk": "diskURI",
    "cinder": "volumeID",
    "gcePersistentDisk": "pdName",
    "portworxVolume": "volumeID",
    "vsphereVolume": "volumePath",
}


@dataclass(frozen=True, slots=True)
class Attachment:
    """The fields of a VolumeAttachment that a drain depends on."""

    name: str
    uid: str
    node: str
    volume: str
    """Empty for a disk that a pod names directly."""
    attached: bool
    deleting: bool


@dataclass(frozen=True, slots=True)
class Volume:
    """A PersistentVolume, and how to recognise it in a node's status."""

    name: str
    endings: tuple[str, ...] = ()
    """How its name in a node's `status.volumesAttached` can end."""
    claim: str | None = None
    """The claim through which a replacement pod would use it, as `namespace/name`."""

    def is_listed_by(self, node: Node | None) -> bool:
        return node is not None and any(name.endswith(self.endings) for name in node.volumes)


class VolumeIndex:
    """Finds a pod's volumes, and the nodes that each is attached to."""

    def __init__(self, claims: Lister[Document], nodes: Mapping[str, Node]) -> None:
        self._claims: Lister[Document] | None = claims
        self._nodes = nodes
        self._by_node: dict[str, dict[str, Attachment]] = {}
        self._by_volume: dict[str, dict[str, Attachment]] = {}
        self._endings: dict[str, tuple[str, ...]] = {}
        self._by_ending: dict[str, str] = {}

    def clear(self) -> None:
        """Know of no volume from now on, so that none is waited for."""
        self._claims = None
        for index in (self._by_node, self._by_volume, self._endings, self._by_ending):
            index.clear()

    def put_volume(self, document: Document) -> None:
        name = document["metadata"]["name"]
        self._endings[name] = _endings(document.get("spec") or {})
        self._by_ending |= dict.fromkeys(self._endings[name], name)

    def remove_volume(self, document: Document) -> None:
        name = document["metadata"]["name"]
        for ending in self._endings.pop(name, ()):
            if self._by_ending.get(ending) == name:
                del self._by_ending[ending]

    def put_attachment(self, document: Document) -> None:
        attachment = _parse(document)
        self._by_node.setdefault(attachment.node, {})[attachment.uid] = attachment
        self._by_volume.setdefault(attachment.volume, {})[attachment.uid] = attachment

    def remove_attachment(self, document: Document) -> None:
        attachment = _parse(document)
        for index, key in ((self._by_node, attachment.node), (self._by_volume, attachment.volume)):
            index.get(key, {}).pop(attachment.uid, None)
            if not index.get(key):
                index.pop(key, None)

    def attachments(self, node: str) -> list[Attachment]:
        return list(self._by_node.get(node, {}).values())

    def on_node(self, name: str) -> set[str]:
        """The PersistentVolumes that a VolumeAttachment or the node's status puts on a node."""
        node = self._nodes.get(name)
        listed = {
            self._by_ending.get(text[separator.start() :], "")
            for text in (node.volumes if node else ())
            for separator in re.finditer("[/:^]", text)
        }
        return (listed | {each.volume for each in self.attachments(name)}) - {""}

    def of(self, pod: Pod) -> list[Volume]:
        """The PersistentVolumes that a pod's claims are bound to."""
        found = {}
        for name, outlives_pod in pod.claims.items():
            claim = self._claim(f"{pod.namespace}/{name}") or {}
            if volume := (claim.get("spec") or {}).get("volumeName"):
                reused = outlives_pod and pod.controller_uid is not None
                found[volume] = self.named(volume, f"{pod.namespace}/{name}" if reused else None)
        return list(found.values())

    def named(self, name: str, claim: str | None = None) -> Volume:
        return Volume(name, self._endings.get(name, ()), claim)

    def is_on(self, volume: Volume, node: str) -> bool:
        """Whether it is attached to a node, or on its way on or off."""
        attachments = self._by_volume.get(volume.name, {}).values()
        is_listed = self._claims is not None and volume.is_listed_by(self._nodes.get(node))
        return is_listed or any(a.node == node for a in attachments)

    def is_elsewhere(self, volume: Volume, node: str) -> bool:
        if attachments := self._by_volume.get(volume.name):
            return any(
                a.attached and not a.deleting and a.node != node for a in attachments.values()
            )
        return any(volume.is_listed_by(each) for name, each in self._nodes.items() if name != node)

    def is_wanted(self, volume: Volume) -> bool:
        """Whether a replacement pod can be expected to attach it again."""
        claim = self._claim(volume.claim) if volume.claim else None
        return claim is not None and not claim["metadata"].get("deletionTimestamp")

    def _claim(self, key: str) -> Document | None:
        return None if self._claims is None else self._claims.by_key.get(key)


def _parse(document: Document) -> Attachment:
    metadata, spec = document["metadata"], document["spec"]
    return Attachment(
        metadata["name"],
        metadata["uid"],
        spec["nodeName"],
        (spec.get("source") or {}).get("persistentVolumeName") or "",
        attached=bool((document.get("status") or {}).get("attached")),
        deleting=bool(metadata.get("deletionTimestamp")),
    )


def _endings(spec: Document) -> tuple[str, ...]:
    if csi := spec.get("csi"):
        return (f"/{csi.get('driver')}^{csi.get('volumeHandle')}",)
    if iscsi := spec.get("iscsi"):
        return (f":{iscsi.get('iqn')}:{iscsi.get('lun', 0)}",)
    for source, field in _DISK_FIELDS.items():
        if disk := (spec.get(source) or {}).get(field):
            last = disk.rpartition("/")[2]
            return (f"/{last}", f"^{last}")
    return ()
