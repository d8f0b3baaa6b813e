"""The `scale` subresource: a small view of a workload."""

from __future__ import annotations

from typing import Any

from kcache.objects.documents import dig
from kcache.objects.labels import label_selector_from_spec
from kcache.testing.apiserver.decoding import has_type
from kcache.testing.apiserver.messages import Document, clone
from kcache.testing.apiserver.patches import merge_patch
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.status import StatusError, bad_value, invalid

_BUILT_IN_PATHS = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".spec.selector",
}
_METADATA = ("name", "namespace", "uid", "resourceVersion", "creationTimestamp")


def scale_of(resource: Resource, document: Document) -> Document:
    replicas = dig(document, *_path(resource, "specReplicasPath"))
    status = {"replicas": dig(document, *_path(resource, "statusReplicasPath")) or 0}
    selector = dig(document, *_path(resource, "labelSelectorPath"))
    if isinstance(selector, dict):
        spec = selector if resource.group else {"matchLabels": selector}
        selector = str(label_selector_from_spec(spec))
    return {
        "kind": "Scale",
        "apiVersion": "autoscaling/v1",
        "metadata": {key: value for key, value in document["metadata"].items() if key in _METADATA},
        "spec": {"replicas": replicas} if replicas else {},
        "status": status | ({"selector": selector} if selector else {}),
    }


def scaled(resource: Resource, document: Document, scale: Any) -> Document:
    """A copy of a workload with the replicas, and the preconditions, of a Scale."""
    replicas = dig(scale, "spec", "replicas") or 0
    if not isinstance(scale, dict) or not has_type(replicas, "integer"):
        raise StatusError(400, "the body cannot be handled as a Scale: spec.replicas is an integer")
    if replicas < 0:
        cause = bad_value("spec.replicas", replicas, "must be greater than or equal to 0")
        raise invalid("autoscaling", "Scale", document["metadata"]["name"], [cause])
    patch = replicas
    for key in reversed(_path(resource, "specReplicasPath")):
        patch = {key: patch}
    result: Document = merge_patch(clone(document), patch)
    for key in ("name", "uid", "resourceVersion"):
        if value := dig(scale, "metadata", key):
            result["metadata"][key] = value
    return result


def _path(resource: Resource, name: str) -> list[str]:
    paths = dig(resource.definition, "subresources", "scale") or _BUILT_IN_PATHS
    return str(paths.get(name, "")).lstrip(".").split(".")
