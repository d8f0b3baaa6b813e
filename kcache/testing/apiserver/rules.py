"""The validation that is particular to built-in kinds: the mistakes that programs do make."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable

from kcache.objects.documents import dig
from kcache.testing.apiserver.decoding import PYTHON_TYPES, Undecodable
from kcache.testing.apiserver.messages import Document, without
from kcache.testing.apiserver.pod_rules import (
    Causes,
    check_job,
    check_pod,
    check_port,
    check_selector,
    check_workload,
)
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.status import (
    bad_value,
    duplicate,
    not_allowed,
    required,
    unsupported,
)
from kcache.testing.apiserver.validation import check_name, too_long

_MAX_DATA = 1024 * 1024
_STANDARD_FINALIZERS = ("kubernetes", "orphan", "foregroundDeletion")
_TAINT_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_SECRET_KEYS = {
    "kubernetes.io/tls": ("tls.crt", "tls.key"),
    "kubernetes.io/ssh-auth": ("ssh-privatekey",),
    "kubernetes.io/dockerconfigjson": (".dockerconfigjson",),
}
_IMMUTABLE = {
    "deployments.apps": ["spec.selector"],
    "replicasets.apps": ["spec.selector"],
    "daemonsets.apps": ["spec.selector"],
    "jobs.batch": ["spec.selector", "spec.template", "spec.completionMode"],
    "secrets": ["type"],
    "rolebindings.rbac.authorization.k8s.io": ["roleRef"],
    "clusterrolebindings.rbac.authorization.k8s.io": ["roleRef"],
    "volumeattachments.storage.k8s.io": ["spec"],
    "storageclasses.storage.k8s.io": ["provisioner", "parameters", "reclaimPolicy"],
    "priorityclasses.scheduling.k8s.io": ["value"],
    "customresourcedefinitions.apiextensions.k8s.io": ["spec.scope", "spec.names.kind"],
}


def check_built_in(resource: Resource, new: Document, old: Document | None) -> Causes:
    for index, name in enumerate(new["metadata"].get("finalizers", ())):
        if not resource.group and "/" not in name and name not in _STANDARD_FINALIZERS:
            detail = "name is neither a standard finalizer name nor is it fully qualified"
            yield bad_value(f"metadata.finalizers[{index}]", name, detail)
    for path in _IMMUTABLE.get(str(resource), ()) if old else ():
        if (value := dig(new, *path.split("."))) != dig(old, *path.split(".")):
            yield bad_value(path, value, "field is immutable")
    if resource.kind in _CHECKS:
        yield from _CHECKS[resource.kind](new, old)


def _data(new: Document, old: Document | None) -> Causes:
    def size(document: Document | None) -> int:
        total = 0
        for field in ("data", "binaryData"):
            for value in (dig(document, field) or {}).values():
                if field == "data" and new["kind"] == "ConfigMap":
                    total += len(value.encode())
                    continue
                try:
                    total += len(base64.b64decode(re.sub("[\r\n]", "", value), validate=True))
                except ValueError:
                    raise Undecodable(f"illegal base64 data in {field}") from None
        return total

    for field in ("data", "binaryData"):
        for key in new.get(field, ()):
            if not re.fullmatch(r"(?!\.$|\.\.)[-._a-zA-Z0-9]{1,253}", key):
                detail = (
                    "a valid config key must consist of alphanumeric characters, '-', '_' or '.'"
                )
                yield bad_value(f"{field}[{key}]", key, detail)
    if size(new) > max(_MAX_DATA, size(old)):
        yield too_long("data" if new["kind"] == "Secret" else "[]", _MAX_DATA)
    for field in ("immutable", "data", "binaryData") if dig(old, "immutable") else ():
        if new.get(field) != dig(old, field):
            yield not_allowed(field, "field is immutable when `immutable` is set")


def _secret(new: Document, old: Document | None) -> Causes:
    yield from _data(new, old)
    for key in _SECRET_KEYS.get(new["type"], ()):
        if key not in new.get("data", ()):
            yield required(f"data[{key}]")


def _service(new: Document, old: Document | None) -> Causes:
    spec = new.get("spec", {})
    ports = spec.get("ports", ())
    if not ports and spec.get("clusterIP") != "None" and spec.get("type") != "ExternalName":
        yield required("spec.ports")
    for index, port in enumerate(ports):
        if len(ports) > 1 and "name" not in port:
            yield required(f"spec.ports[{index}].name")
        yield from check_port(f"spec.ports[{index}].port", port["port"])
    before, after = dig(old, "spec", "clusterIP"), spec.get("clusterIP")
    if before and after and before != after:
        yield bad_value("spec.clusterIPs[0]", [after], "may not change once set")


def _budget(new: Document, _: Document | None) -> Causes:
    spec = new["spec"]
    if "minAvailable" in spec and "maxUnavailable" in spec:
        yield bad_value("spec", spec, "minAvailable and maxUnavailable cannot be both set")
    for key in ("minAvailable", "maxUnavailable"):
        value = spec.get(key, 0)
        if not re.fullmatch(r"\d+" if isinstance(value, int) else r"(100|\d?\d)%", str(value)):
            yield bad_value(f"spec.{key}", value, "must be a count, or a percentage up to 100%")
    yield from check_selector(spec.get("selector", {}))


def _claim(new: Document, old: Document | None) -> Causes:
    if not dig(new, "spec", "accessModes"):
        yield required("spec.accessModes", "at least 1 access mode is required")
    if not dig(new, "spec", "resources", "requests", "storage"):
        yield required("spec.resources[storage]")
    if old is None:
        return
    before = old.get("spec", {})
    mutable = tuple(key for key in ("volumeName", "storageClassName") if key not in before)
    if dig(old, "status", "phase") == "Bound":
        mutable += ("resources", "volumeAttributesClassName")
    if without(new.get("spec", {}), mutable) != without(before, mutable):
        detail = "spec is immutable after creation except resources.requests for bound claims"
        yield not_allowed("spec", detail)


def _node(new: Document, _: Document | None) -> Causes:
    seen = set()
    for index, taint in enumerate(new["spec"].get("taints", ())):
        path, key, effect = f"metadata.taints[{index}]", taint.get("key"), taint.get("effect")
        if effect and effect not in _TAINT_EFFECTS:
            yield unsupported(f"{path}.effect", effect, _TAINT_EFFECTS)
        if (key, effect) in seen:
            yield duplicate(path, taint)
        seen.add((key, effect))


def _lease(new: Document, _: Document | None) -> Causes:
    if (seconds := new["spec"].get("leaseDurationSeconds", 1)) <= 0:
        yield bad_value("spec.leaseDurationSeconds", seconds, "must be greater than 0")


def _event(new: Document, _: Document | None) -> Causes:
    if "involvedObject" not in new or new.get("eventTime"):
        return
    namespace = new["involvedObject"].get("namespace", "")
    if (namespace or "default") != new["metadata"]["namespace"]:
        yield bad_value("involvedObject.namespace", namespace, "does not match event.namespace")


def _definition(new: Document, _: Document | None) -> Causes:
    spec, name = new.get("spec", {}), new["metadata"].get("name")
    if name != f"{dig(spec, 'names', 'plural')}.{spec.get('group')}":
        yield bad_value("metadata.name", name, 'must be spec.names.plural+"."+spec.group')
    if "." not in spec.get("group", "."):
        yield bad_value("spec.group", spec["group"], "should be a domain with at least one dot")
    if spec.get("scope", "Cluster") not in ("Cluster", "Namespaced"):
        yield unsupported("spec.scope", spec["scope"], ["Cluster", "Namespaced"])
    if kind := dig(spec, "names", "kind"):
        yield from check_name("spec.names.kind", kind.lower(), "service")
    versions = spec.get("versions", ())
    if sum(version["storage"] for version in versions) != 1:
        detail = "must have exactly one version marked as storage version"
        yield bad_value("spec.versions", [each.get("name") for each in versions], detail)
    for index, version in enumerate(versions):
        path = f"spec.versions[{index}]"
        yield from check_name(f"{path}.name", version.get("name", ""), "service")
        if (schema := dig(version, "schema", "openAPIV3Schema")) is None:
            yield required(f"{path}.schema.openAPIV3Schema", "schemas are required")
        else:
            yield from _structural(schema, f"{path}.schema.openAPIV3Schema")


def _structural(schema: Document, path: str) -> Causes:
    if schema.get("type", "object") not in PYTHON_TYPES:
        yield unsupported(f"{path}.type", schema["type"], sorted(PYTHON_TYPES))
    untyped = ("x-kubernetes-preserve-unknown-fields", "x-kubernetes-int-or-string")
    if "type" not in schema and not any(map(schema.get, untyped)):
        yield required(f"{path}.type", "must not be empty for specified object fields")
    if schema.get("type") == "array" and "items" not in schema:
        yield required(f"{path}.items", "must be specified")
    if schema.get("x-kubernetes-list-type") == "map" and "x-kubernetes-list-map-keys" not in schema:
        yield required(f"{path}.x-kubernetes-list-map-keys")
    for key, field in schema.get("properties", {}).items():
        yield from _structural(field, f"{path}.properties[{key}]")
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _structural(schema[key], f"{path}.{key}")


_CHECKS: dict[str, Callable[[Document, Document | None], Causes]] = {
    "Pod": check_pod,
    **dict.fromkeys(["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"], check_workload),
    "Job": check_job,
    "ConfigMap": _data,
    "Secret": _secret,
    "Node": _node,
    "Service": _service,
    "PodDisruptionBudget": _budget,
    "PersistentVolumeClaim": _claim,
    "Lease": _lease,
    "Event": _event,
    "CustomResourceDefinition": _definition,
}
