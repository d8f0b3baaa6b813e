"""A scheduler, and a kubelet for every node that is ready."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator

from kcache.objects.documents import dig
from kcache.objects.labels import label_selector_from_spec
from kcache.testing.apiserver.messages import Document, timestamp
from kcache.testing.apiserver.pods import set_condition
from kcache.testing.apiserver.resources import NODES, PODS, Resource
from kcache.testing.apiserver.store import Change
from kcache.testing.apiserver.tables import condition
from kcache.testing.simulation.cluster import CLAIMS, Cluster, Ref, is_deleting
from kcache.testing.simulation.volumes import volumes_attached

_SCHEDULER = "default-scheduler"
_POD_RANGE = ipaddress.ip_network("10.128.0.0/9")
_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def is_node_ready(node: Document | None) -> bool:
    """A node that says nothing of its readiness counts as ready, to keep tests' nodes short."""
    return node is not None and condition(node, "Ready") in (None, "True")


def fits(pod_spec: Document, node: Document) -> bool:
    """By node selector, required node affinity on labels, taints and cordon."""
    labels = node["metadata"].get("labels")
    if not label_selector_from_spec({"matchLabels": pod_spec.get("nodeSelector")}).matches(labels):
        return False
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = dig(pod_spec, "affinity", "nodeAffinity", required, "nodeSelectorTerms")
    if terms and not any(label_selector_from_spec(term).matches(labels) for term in terms):
        return False
    taints = [*(dig(node, "spec", "taints") or ())]
    taints += [_CORDON] if dig(node, "spec", "unschedulable") else []
    return all(
        any(_tolerates(toleration, taint) for toleration in pod_spec.get("tolerations", ()))
        for taint in taints
        if taint.get("effect") != "PreferNoSchedule"
    )


def _tolerates(toleration: Document, taint: Document) -> bool:
    if any(toleration.get(key) not in (None, taint.get(key)) for key in ("key", "effect")):
        return False
    return toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value")


class Scheduler:
    """Binds each pod to the node with the fewest pods among those that it fits."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def affected(self, change: Change) -> Iterator[Ref]:
        if change.resource is PODS and change.type == "ADDED":
            yield Ref.to(PODS, change.record)
        elif change.resource is NODES:
            yield from self._cluster.find("node", None)

    def reconcile(self, resource: Resource, pod: Document) -> None:
        cluster, spec = self._cluster, pod.setdefault("spec", {})
        ours = spec.get("schedulerName", _SCHEDULER) == _SCHEDULER
        if spec.get("nodeName") or is_deleting(pod) or not ours:
            return
        nodes = list(cluster.store.documents(NODES))
        names = [
            node["metadata"]["name"] for node in nodes if is_node_ready(node) and fits(spec, node)
        ]
        if names:
            spec["nodeName"] = min(names, key=lambda name: (len(cluster.find("node", name)), name))
            conditions = dig(pod, "status", "conditions") or []
            conditions[:] = [each for each in conditions if each.get("type") != "PodScheduled"]
            set_condition(pod, "PodScheduled", "True")
            cluster.save(PODS, pod)
            name = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
            message = f"Successfully assigned {name} to {spec['nodeName']}"
            cluster.record_event(pod, _SCHEDULER, "Scheduled", message)
        else:
            message = f"0/{len(nodes)} nodes are available."
            set_condition(pod, "PodScheduled", "False", reason="Unschedulable", message=message)
            cluster.save(PODS, pod)
            cluster.record_event(pod, _SCHEDULER, "FailedScheduling", message, kind="Warning")


class Kubelet:
    """Starts pending pods, and ends those that are being deleted."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def affected(self, change: Change) -> Iterator[Ref]:
        if change.resource is PODS:
            yield Ref.to(PODS, change.record)
        elif change.resource is NODES:
            yield from self._cluster.find("node", change.record.name)
        elif change.resource is CLAIMS:
            yield from self._cluster.find("claim", change.record.namespace, change.record.name)

    def reconcile(self, resource: Resource, pod: Document) -> None:
        cluster, metadata = self._cluster, pod["metadata"]
        node = cluster.store.get(NODES, None, dig(pod, "spec", "nodeName") or "")
        if node is None or not is_node_ready(node):
            return
        if is_deleting(pod):
            grace = metadata.get("deletionGracePeriodSeconds", float("inf"))
            if grace and cluster.has_elapsed("stop", metadata["uid"], at_most=grace):
                self._report(pod, "Killing", "Stopping container {name}")
                cluster.delete(PODS, pod, grace_period=0)
        elif dig(pod, "status", "phase") in (None, "Pending"):
            mounted = "volumes" not in cluster.parts or volumes_attached(cluster, pod, node)
            if mounted and cluster.has_elapsed("start", metadata["uid"]):
                self._start(pod)

    def _start(self, pod: Document) -> None:
        for kind in ("PodScheduled", "Initialized", "ContainersReady", "Ready"):
            set_condition(pod, kind, "True")
        now, address = timestamp(), str(_POD_RANGE[self._cluster.store.version])
        running = {"ready": True, "started": True, "restartCount": 0, "imageID": ""}
        containers = [
            running
            | {"name": each["name"], "image": each.get("image", "")}
            | {"state": {"running": {"startedAt": now}}}
            for each in pod["spec"].get("containers", ())
        ]
        pod["status"] |= {"phase": "Running", "startTime": now, "containerStatuses": containers}
        pod["status"] |= {"podIP": address, "podIPs": [{"ip": address}]}
        self._cluster.save(PODS, pod)
        self._report(pod, "Pulled", 'Container image "{image}" already present on machine')
        self._report(pod, "Created", "Created container: {name}")
        self._report(pod, "Started", "Started container {name}")

    def _report(self, pod: Document, reason: str, template: str) -> None:
        """An Event for each container that has been started."""
        for container in dig(pod, "status", "containerStatuses") or ():
            message = template.format(name=container.get("name"), image=container.get("image"))
            self._cluster.record_event(pod, "kubelet", reason, message)
