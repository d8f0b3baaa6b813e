"""The validation that is particular to built-in kinds: the mistakes that programs do make."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterator

from kcache.objects.documents import dig
from kcache.objects.errors import SelectorError
from kcache.objects.labels import label_selector_from_spec
from kcache.testing.apiserver.decoding import PYTHON_TYPES, Undecodable
from kcache.testing.apiserver.messages import Document, clone
from kcache.testing.apiserver.refusals import (
    Cause,
    bad_value,
    duplicate,
    not_allowed,
    quote,
    required,
    unsupported,
)
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.validation import check_labels, check_name, too_long

Causes = Iterator[Cause]

_MAX_DATA = 1024 * 1024
_STANDARD_FINALIZERS = ("kubernetes", "orphan", "foregroundDeletion")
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
_MUTABLE_IN_POD = ("activeDeadlineSeconds", "tolerations", "schedulingGates")
_MUTABLE_IN_STATEFUL_SET = (
    *("replicas", "ordinals", "template", "updateStrategy", "revisionHistoryLimit"),
    *("persistentVolumeClaimRetentionPolicy", "minReadySeconds"),
)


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


def _pod_spec(spec: Document, path: str, policies: tuple[str, ...]) -> Causes:
    if not spec.get("containers"):
        yield required(f"{path}.containers")
    volumes = [volume.get("name") for volume in spec.get("volumes", ())]
    names = []
    for group in ("containers", "initContainers"):
        for index, container in enumerate(spec.get(group, ())):
            here = f"{path}.{group}[{index}]"
            if "name" in container:
                yield from check_name(f"{here}.name", container["name"], "label")
                if container["name"] in names:
                    yield duplicate(f"{here}.name", container["name"])
                names.append(container["name"])
            if not container.get("image"):
                yield required(f"{here}.image")
            for n, mount in enumerate(container.get("volumeMounts", ())):
                if mount.get("name") not in volumes:
                    message = f"Not found: {quote(mount.get('name'))}"
                    yield Cause(f"{here}.volumeMounts[{n}].name", message, "FieldValueNotFound")
            for n, port in enumerate(container.get("ports", ())):
                yield from _port(f"{here}.ports[{n}].containerPort", port["containerPort"])
    if spec.get("restartPolicy", "Always") not in policies:
        yield unsupported(f"{path}.restartPolicy", spec.get("restartPolicy"), policies)


def _port(path: str, number: int) -> Causes:
    if not 0 < number < 65536:
        yield bad_value(path, number, "must be between 1 and 65535, inclusive")


def _pod(new: Document, old: Document | None) -> Causes:
    yield from _pod_spec(new["spec"], "spec", ("Always", "OnFailure", "Never"))
    if old is not None and _fixed_part(new["spec"]) != _fixed_part(old["spec"]):
        detail = (
            "pod updates may not change fields other than `spec.containers[*].image`,"
            "`spec.initContainers[*].image`,`spec.activeDeadlineSeconds`,`spec.tolerations`"
            " (only additions to existing tolerations),`spec.terminationGracePeriodSeconds`"
        )
        yield not_allowed("spec", detail)


def _fixed_part(pod_spec: Document) -> Document:
    fixed = _without(clone(pod_spec), _MUTABLE_IN_POD)
    for container in (*fixed.get("containers", ()), *fixed.get("initContainers", ())):
        container.pop("image", None)
    return fixed


def _without(document: Document, keys: tuple[str, ...]) -> Document:
    return {key: value for key, value in document.items() if key not in keys}


def _workload(new: Document, old: Document | None) -> Causes:
    spec = new.get("spec", {})
    if spec.get("replicas", 0) < 0:
        yield bad_value("spec.replicas", spec["replicas"], "must be greater than or equal to 0")
    labels = dig(spec, "template", "metadata", "labels") or {}
    yield from check_labels("spec.template.labels", labels)
    if "selector" not in spec:
        yield required("spec.selector")
    elif causes := list(_selector(spec["selector"])):
        yield from causes
    elif not (selector := label_selector_from_spec(spec["selector"])):
        yield bad_value("spec.selector", spec["selector"], "empty selector is invalid")
    elif not selector.matches(labels):
        detail = "`selector` does not match template `labels`"
        yield bad_value("spec.template.metadata.labels", labels, detail)
    yield from _pod_spec(dig(spec, "template", "spec") or {}, "spec.template.spec", ("Always",))
    if old is not None and new["kind"] == "StatefulSet":
        mutable = _MUTABLE_IN_STATEFUL_SET
        if _without(spec, mutable) != _without(old["spec"], mutable):
            fields = ", ".join(f"'{key}'" for key in mutable)
            detail = f"updates to statefulset spec for fields other than {fields} are forbidden"
            yield not_allowed("spec", detail)


def _selector(selector: Document) -> Causes:
    try:
        label_selector_from_spec(selector)
    except (SelectorError, KeyError):
        yield bad_value("spec.selector", selector, "invalid label selector")


def _job(new: Document, _: Document | None) -> Causes:
    spec = dig(new, "spec", "template", "spec") or {}
    yield from _pod_spec(spec, "spec.template.spec", ("OnFailure", "Never"))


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


def _service(new: Document, old: Document | None) -> Causes:
    spec = new.get("spec", {})
    ports = spec.get("ports", ())
    if not ports and spec.get("clusterIP") != "None" and spec.get("type") != "ExternalName":
        yield required("spec.ports")
    for index, port in enumerate(ports):
        if len(ports) > 1 and "name" not in port:
            yield required(f"spec.ports[{index}].name")
        yield from _port(f"spec.ports[{index}].port", port["port"])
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
    yield from _selector(spec.get("selector", {}))


def _claim(new: Document, _: Document | None) -> Causes:
    if not dig(new, "spec", "accessModes"):
        yield required("spec.accessModes", "at least 1 access mode is required")
    if not dig(new, "spec", "resources", "requests", "storage"):
        yield required("spec.resources[storage]")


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
    "Pod": _pod,
    **dict.fromkeys(["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"], _workload),
    "Job": _job,
    "ConfigMap": _data,
    "Secret": _data,
    "Service": _service,
    "PodDisruptionBudget": _budget,
    "PersistentVolumeClaim": _claim,
    "Lease": _lease,
    "Event": _event,
    "CustomResourceDefinition": _definition,
}
