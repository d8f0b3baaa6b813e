"""The validation of built-in kinds that concerns several fields at once, or an update."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Callable

from kcache.objects.documents import dig
from kcache.testing.apiserver import pod_rules
from kcache.testing.apiserver.constraints import check_constraints
from kcache.testing.apiserver.decoding import Decoder, Undecodable
from kcache.testing.apiserver.definition_rules import check_definition
from kcache.testing.apiserver.messages import Document, without
from kcache.testing.apiserver.resources import DEFINITIONS, Resource
from kcache.testing.apiserver.schemas import schema_of
from kcache.testing.apiserver.status import (
    NOT_ENFORCED,
    Cause,
    Causes,
    bad_value,
    duplicate,
    not_allowed,
    required,
    unsupported,
)
from kcache.testing.apiserver.unenforced import effects_of
from kcache.testing.apiserver.validation import check_name, too_long

# The other fields of data are in base64.
_TEXT = ("ConfigMap", "data")
_MAX_DATA = 1024 * 1024
_STANDARD_FINALIZERS = ("kubernetes", "orphan", "foregroundDeletion")
_TAINT_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_ACCOUNT_NAME = "kubernetes.io/service-account.name"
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
    yield from check_constraints(new, schema_of(resource))
    yield from effects_of(resource, new)
    for index, name in enumerate(new["metadata"].get("finalizers", ())):
        if not resource.group and "/" not in name and name not in _STANDARD_FINALIZERS:
            detail = "name is neither a standard finalizer name nor is it fully qualified"
            yield bad_value(f"metadata.finalizers[{index}]", name, detail)
    for path in _IMMUTABLE.get(str(resource), ()) if old else ():
        if (value := dig(new, *path.split("."))) != dig(old, *path.split(".")):
            yield bad_value(path, value, "field is immutable")
    if resource.kind in _CHECKS:
        yield from _CHECKS[resource.kind](new, old)


def unenforced_in_seed(resource: Resource, document: Document) -> list[Cause]:
    """What is not enforced in an object that is stored without being validated."""
    causes = list(effects_of(resource, document))
    if resource is DEFINITIONS:
        with contextlib.suppress(Undecodable):
            causes += check_definition(Decoder().built_in(document, schema_of(resource)), None)
    return [cause for cause in causes if cause.reason == NOT_ENFORCED]


def _data(new: Document, old: Document | None) -> Causes:
    def size(document: Document | None) -> int:
        return sum(
            len(value.encode())
            if (new["kind"], field) == _TEXT
            else len(value.rstrip("=")) * 3 // 4
            for field in ("data", "binaryData")
            for value in (dig(document, field) or {}).values()
        )

    for field in ("data", "binaryData"):
        for key in new.get(field, ()):
            yield from check_name(f"{field}[{key}]", key, "key")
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
    is_token = new["type"] == "kubernetes.io/service-account-token"
    if is_token and not dig(new, "metadata", "annotations", _ACCOUNT_NAME):
        yield required(f"metadata.annotations[{_ACCOUNT_NAME}]")


def _service(new: Document, old: Document | None) -> Causes:
    spec = new.get("spec", {})
    ports = spec.get("ports", ())
    if not ports and spec.get("clusterIP") != "None" and spec.get("type") != "ExternalName":
        yield required("spec.ports")
    for index, port in enumerate(ports):
        if len(ports) > 1 and "name" not in port:
            yield required(f"spec.ports[{index}].name")
        if "nodePort" in port and spec.get("type") == "ClusterIP" and old is None:
            detail = "may not be used when `type` is 'ClusterIP'"
            yield not_allowed(f"spec.ports[{index}].nodePort", detail)
    if spec.get("clusterIP") == "None" and spec.get("type") in ("NodePort", "LoadBalancer"):
        yield bad_value("spec.clusterIPs[0]", "None", f"may not be set for {spec['type']} services")
    before, after = dig(old, "spec", "clusterIP"), spec.get("clusterIP")
    if before and after and before != after:
        yield bad_value("spec.clusterIPs[0]", [after], "may not change once set")


def _budget(new: Document, _: Document | None) -> Causes:
    spec = new["spec"]
    if "minAvailable" in spec and "maxUnavailable" in spec:
        yield bad_value("spec", spec, "minAvailable and maxUnavailable cannot be both set")
    for key in ("minAvailable", "maxUnavailable"):
        if re.fullmatch(r"\d{3,}%", value := str(spec.get(key))) and value != "100%":
            yield bad_value(f"spec.{key}", value, "must not be greater than 100%")


def _claim(new: Document, old: Document | None) -> Causes:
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


def _cluster_role_binding(new: Document, _: Document | None) -> Causes:
    if dig(new, "roleRef", "kind") == "Role":
        yield unsupported("roleRef.kind", "Role", ["ClusterRole"])
    for index, subject in enumerate(new.get("subjects", ())):
        if subject.get("kind") == "ServiceAccount" and "namespace" not in subject:
            yield required(f"subjects[{index}].namespace")


def _api_service(new: Document, _: Document | None) -> Causes:
    spec, name = new.get("spec", {}), new["metadata"].get("name")
    if name != f"{spec.get('version', '')}.{spec.get('group', '')}":
        yield bad_value("metadata.name", name, 'must be `spec.version+"."+spec.group`')


def _signing_request(new: Document, _: Document | None) -> Causes:
    if b"BEGIN CERTIFICATE REQUEST" not in base64.b64decode(dig(new, "spec", "request") or ""):
        yield bad_value("spec.request", "", "PEM block type must be CERTIFICATE REQUEST")
    if not dig(new, "spec", "usages"):
        yield required("spec.usages")


def _event(new: Document, _: Document | None) -> Causes:
    if "involvedObject" not in new or new.get("eventTime"):
        return
    namespace = new["involvedObject"].get("namespace", "")
    if (namespace or "default") != new["metadata"]["namespace"]:
        yield bad_value("involvedObject.namespace", namespace, "does not match event.namespace")


_CHECKS: dict[str, Callable[[Document, Document | None], Causes]] = {
    "Pod": pod_rules.check_pod,
    "PodTemplate": pod_rules.check_pod_template,
    **dict.fromkeys(
        ["Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet"],
        pod_rules.check_workload,
    ),
    "Job": pod_rules.check_job,
    "CronJob": pod_rules.check_cron_job,
    "ConfigMap": _data,
    "Secret": _secret,
    "Node": _node,
    "Service": _service,
    "PodDisruptionBudget": _budget,
    "PersistentVolumeClaim": _claim,
    "ClusterRoleBinding": _cluster_role_binding,
    "CertificateSigningRequest": _signing_request,
    "APIService": _api_service,
    "Event": _event,
    "CustomResourceDefinition": check_definition,
}
