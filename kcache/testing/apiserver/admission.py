"""What the apiserver adds to an object, or refuses, in view of the rest of the cluster."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator

from kcache.objects.documents import dig
from kcache.testing.apiserver.decoding import Undecodable, amount_of
from kcache.testing.apiserver.messages import Document, clone, timestamp
from kcache.testing.apiserver.resources import BUILT_IN, DEFINITIONS, NAMESPACES, Resource
from kcache.testing.apiserver.schemas import model_schema
from kcache.testing.apiserver.status import StatusError, forbidden, not_found, quote
from kcache.testing.apiserver.store import Store

_PRIORITY_CLASSES = BUILT_IN["priorityclasses.scheduling.k8s.io"]
_RUNTIME_CLASSES = BUILT_IN["runtimeclasses.node.k8s.io"]
_STORAGE_CLASSES = BUILT_IN["storageclasses.storage.k8s.io"]
_SERVICE_RANGE = ipaddress.ip_network("10.96.0.0/16")
_TEMPLATE_GENERATION = "deprecated.daemonset.template.generation"
PROTECTIONS = {
    "PersistentVolumeClaim": "kubernetes.io/pvc-protection",
    "PersistentVolume": "kubernetes.io/pv-protection",
}
_INITIAL_STATUS: dict[str, Document] = {
    "Namespace": {"phase": "Active"},
    "PersistentVolumeClaim": {"phase": "Pending"},
    "PersistentVolume": {"phase": "Pending"},
    "Service": {"loadBalancer": {}},
    "Ingress": {"loadBalancer": {}},
    "ReplicaSet": {"replicas": 0},
    "ReplicationController": {"replicas": 0},
    "StatefulSet": {"replicas": 0, "availableReplicas": 0},
    "DaemonSet": dict.fromkeys(
        ["currentNumberScheduled", "desiredNumberScheduled", "numberMisscheduled", "numberReady"], 0
    ),
    "PodDisruptionBudget": dict.fromkeys(
        ["currentHealthy", "desiredHealthy", "disruptionsAllowed", "expectedPods"], 0
    ),
    "HorizontalPodAutoscaler": {"desiredReplicas": 0, "currentMetrics": None},
    "VolumeAttachment": {"attached": False},
}


def check_namespace(store: Store, resource: Resource, namespace: str, name: str | None) -> None:
    """Nothing is created in a namespace that is missing or being deleted."""
    found = store.get(NAMESPACES, None, namespace)
    if found is None:
        raise not_found(NAMESPACES, namespace)
    if dig(found, "status", "phase") == "Terminating":
        problem = f"unable to create new content in namespace {namespace} because it is being"
        refusal = forbidden(resource.group, resource.plural, name, f"{problem} terminated")
        cause = {"reason": "NamespaceTerminating", "field": "metadata.namespace"}
        cause["message"] = f"namespace {namespace} is being terminated"
        refusal.status["details"]["causes"] = [cause]
        raise refusal


def check_definition(store: Store, resource: Resource, name: str | None) -> None:
    if dig(store.get(DEFINITIONS, None, str(resource)), "metadata", "deletionTimestamp"):
        problem = "create not allowed while custom resource definition is terminating"
        raise forbidden(resource.group, resource.plural, name, problem)


def admit(store: Store, resource: Resource, new: Document, old: Document | None) -> None:
    """Complete an object of a built-in kind."""
    metadata = new["metadata"]
    if resource.kind == "Namespace":
        metadata.setdefault("labels", {})["kubernetes.io/metadata.name"] = metadata.get("name", "")
        finalizers = dig(new, "spec", "finalizers") or []
        initial = {"finalizers": list(dict.fromkeys([*finalizers, "kubernetes"]))}
        new["spec"] = old.get("spec", {}) if old else initial
    elif resource.kind == "Service":
        _allocate(store, resource, new.setdefault("spec", {}), dig(old, "spec") or {})
    elif resource.kind == "Pod" and old is not None:
        _admit_pod_update(new["spec"], old.get("spec", {}))
    elif resource.kind == "PersistentVolumeClaim" and dig(old, "status", "phase") == "Bound":
        _check_growth(store, resource, new, old or {})
    if old is not None:
        return
    if "status" in resource.subresources:
        status = new.get("status", {}) if resource.kind == "Node" else {}
        new["status"] = clone(_INITIAL_STATUS.get(resource.kind, status))
        if resource.api_version == "autoscaling/v1":
            new["status"] = {"currentReplicas": 0, "desiredReplicas": 0}
    if protection := PROTECTIONS.get(resource.kind):
        metadata["finalizers"] = list(dict.fromkeys([*metadata.get("finalizers", ()), protection]))
    match resource.kind:
        case "Pod":
            _admit_pod(store, new)
        case "Job":
            _label_job(new)
        case "DaemonSet":
            metadata.setdefault("annotations", {})[_TEMPLATE_GENERATION] = "1"
        case "Node":
            information = dict.fromkeys(model_schema("V1NodeSystemInfo")["required"], "")
            new["status"].setdefault("nodeInfo", information)
            new["status"].setdefault("daemonEndpoints", {"kubeletEndpoint": {"Port": 0}})
            if "capacity" in new["status"]:
                new["status"].setdefault("allocatable", new["status"]["capacity"])
        case "PersistentVolume":
            new["status"]["lastPhaseTransitionTime"] = timestamp()
        case "CustomResourceDefinition":
            versions = dig(new, "spec", "versions") or ()
            new["status"] = {"acceptedNames": {"kind": "", "plural": ""}, "conditions": None}
            new["status"]["storedVersions"] = [v.get("name") for v in versions if v["storage"]]


def _check_growth(store: Store, claims: Resource, new: Document, old: Document) -> None:
    wanted, held = (dig(each, "spec", "resources", "requests", "storage") for each in (new, old))
    try:
        grows = held and amount_of(wanted) > amount_of(held)
    except Undecodable:
        return  # A seeded claim's size may be anything.
    chosen = store.get(_STORAGE_CLASSES, None, dig(old, "spec", "storageClassName") or "")
    if grows and not dig(chosen, "allowVolumeExpansion"):
        problem = (
            "only dynamically provisioned pvc can be resized and the storageclass that provisions"
            " the pvc must support resize"
        )
        raise forbidden(claims.group, claims.plural, new["metadata"]["name"], problem)


def _admit_pod(store: Store, pod: Document) -> None:
    _tolerate_lost_nodes(pod["spec"])
    _set_priority(store, pod)
    name = pod["spec"].get("runtimeClassName")
    if name and not store.record(_RUNTIME_CLASSES, None, name):
        problem = f"pod rejected: RuntimeClass {quote(name)} not found"
        raise forbidden("", "pods", pod["metadata"].get("name"), problem)
    pod["status"] = {"phase": "Pending", "qosClass": _quality_of_service(pod["spec"])}


def _admit_pod_update(spec: Document, old: Document) -> None:
    """Lets a pod be replaced with the manifest that it was made from."""
    if "tolerations" in old:  # Adding them to a seeded pod would count as a spec change.
        _tolerate_lost_nodes(spec)
    for key in ("priority", "preemptionPolicy"):
        if key in old:
            spec.setdefault(key, old[key])


def _tolerate_lost_nodes(spec: Document) -> None:
    tolerations = spec.setdefault("tolerations", [])
    for key in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"):
        if not any(
            each.get("key", key) == key and each.get("effect", "NoExecute") == "NoExecute"
            for each in tolerations
        ):
            toleration = {"key": key, "operator": "Exists", "effect": "NoExecute"}
            tolerations.append(toleration | {"tolerationSeconds": 300})


def _set_priority(store: Store, pod: Document) -> None:
    spec = pod["spec"]

    def refuse(problem: str) -> StatusError:
        return forbidden("", "pods", pod["metadata"].get("name"), problem)

    if name := spec.get("priorityClassName"):
        chosen = store.get(_PRIORITY_CLASSES, None, name)
        if chosen is None:
            raise refuse(f"no PriorityClass with name {name} was found")
    else:
        chosen = next((c for c in store.documents(_PRIORITY_CLASSES) if c.get("globalDefault")), {})
        if chosen:
            spec["priorityClassName"] = chosen["metadata"]["name"]
    value = chosen.get("value", 0)
    if spec.setdefault("priority", value) != value:
        raise refuse(
            f"the integer value of priority ({spec['priority']}) must not be provided in pod spec;"
            f" priority admission controller computed {value} from the given PriorityClass name"
        )
    spec["preemptionPolicy"] = chosen.get("preemptionPolicy", "PreemptLowerPriority")


def _quality_of_service(spec: Document) -> str:
    pairs = [
        (dig(container, "resources", "requests", name), dig(container, "resources", "limits", name))
        for container in (*spec.get("containers", ()), *spec.get("initContainers", ()))
        for name in ("cpu", "memory")
    ]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    return (
        "Guaranteed" if all(limit and limit == request for request, limit in pairs) else "Burstable"
    )


def _label_job(job: Document) -> None:
    spec, metadata = job["spec"], job["metadata"]
    if spec["manualSelector"] or "template" not in spec:
        return
    labels = spec["template"]["metadata"].setdefault("labels", {})
    for prefix in ("", "batch.kubernetes.io/"):
        labels.setdefault(f"{prefix}controller-uid", metadata["uid"])
        labels.setdefault(f"{prefix}job-name", metadata.get("name", ""))
    matched = spec.setdefault("selector", {}).setdefault("matchLabels", {})
    matched.setdefault("batch.kubernetes.io/controller-uid", metadata["uid"])
    metadata.setdefault("labels", dict(labels))


def _allocate(store: Store, services: Resource, spec: Document, old: Document) -> None:
    if spec.get("type") == "ExternalName":
        return

    def others() -> Iterator[Document]:
        return (service.get("spec", {}) for service in store.documents(services))

    if not (address := spec.get("clusterIP") or old.get("clusterIP")):
        taken = {other.get("clusterIP") for other in others()} | {str(_SERVICE_RANGE[1])}
        address = next(str(each) for each in _SERVICE_RANGE.hosts() if str(each) not in taken)
    spec |= {"clusterIP": address, "clusterIPs": [address]}
    spec.setdefault("ipFamilies", ["IPv4"])
    spec.setdefault("ipFamilyPolicy", "SingleStack")
    if spec.get("type") in ("NodePort", "LoadBalancer"):
        kept = {port.get("name"): port.get("nodePort") for port in old.get("ports", ())}
        used = {
            port.get("nodePort") for each in (spec, *others()) for port in each.get("ports", ())
        }
        free = (number for number in range(30000, 32768) if number not in used)
        for port in spec.get("ports", ()):
            port["nodePort"] = port.get("nodePort") or kept.get(port.get("name")) or next(free)
