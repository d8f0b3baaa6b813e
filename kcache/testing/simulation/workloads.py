"""Gives Deployments, ReplicaSets, StatefulSets, DaemonSets and Jobs their pods."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from kcache.objects.documents import dig
from kcache.testing.apiserver.decoding import Decoder
from kcache.testing.apiserver.messages import Document, clone, encode
from kcache.testing.apiserver.pods import set_condition
from kcache.testing.apiserver.resources import BUILT_IN, NODES, PODS, Resource
from kcache.testing.apiserver.schemas import model_schema
from kcache.testing.apiserver.status import StatusError, not_modelled
from kcache.testing.apiserver.store import Change
from kcache.testing.apiserver.tables import condition
from kcache.testing.simulation.cluster import CLAIMS, Cluster, Ref, is_deleting, is_finished
from kcache.testing.simulation.nodes import fits

_DEPLOYMENTS = BUILT_IN["deployments.apps"]
_REPLICA_SETS = BUILT_IN["replicasets.apps"]
_STATEFUL_SETS = BUILT_IN["statefulsets.apps"]
_DAEMON_SETS = BUILT_IN["daemonsets.apps"]
_JOBS = BUILT_IN["jobs.batch"]
_MAX_REPLICAS = 5000
_CORDON_TOLERATION = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}


class WorkloadController:
    """Creates and deletes the pods of workloads, and reports their status."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._handlers = {
            _DEPLOYMENTS: self._deployment,
            _REPLICA_SETS: self._replica_set,
            BUILT_IN["replicationcontrollers"]: self._replica_set,
            _STATEFUL_SETS: self._stateful_set,
            _DAEMON_SETS: self._daemon_set,
            _JOBS: self._job,
        }

    def affected(self, change: Change) -> Iterator[Ref]:
        if change.resource in self._handlers:
            yield Ref.to(change.resource, change.record)
        if change.resource is NODES:
            yield from self._cluster.refs(_DAEMON_SETS)
        elif change.resource in (PODS, _REPLICA_SETS):
            for uid in change.record.owners:
                yield from self._cluster.find("uid", uid)

    def reconcile(self, resource: Resource, owner: Document) -> None:
        if resource not in self._handlers or is_deleting(owner):
            return
        if not dig(owner, "spec", "template"):
            raise StatusError(422, "it has no pod template")
        if max(_replicas(owner), owner["spec"].get("parallelism", 0)) > _MAX_REPLICAS:
            raise not_modelled(f"workloads of more than {_MAX_REPLICAS} pods")
        kind = "ReplicaSet" if resource is _DEPLOYMENTS else "Pod"
        owned = self._cluster.all("owner", owner["metadata"]["uid"])
        self._handlers[resource](owner, [each for each in owned if each["kind"] == kind])
        if resource is not _JOBS:
            owner["status"]["observedGeneration"] = owner["metadata"].get("generation", 1)
        self._cluster.save(resource, owner)

    def _deployment(self, deployment: Document, replica_sets: list[Document]) -> None:
        """A changed template replaces all pods at once, whatever the strategy."""
        spec, wanted = deployment["spec"], _replicas(deployment)
        template = _normalized(spec["template"])
        current = next(
            (s for s in replica_sets if _normalized(dig(s, "spec", "template")) == template), None
        )
        if current is None:
            label = {"pod-template-hash": _revision(deployment)}
            template["metadata"]["labels"] |= label
            selector = clone(spec["selector"])
            selector["matchLabels"] = selector.get("matchLabels", {}) | label
            name = f"{deployment['metadata']['name']}-{_revision(deployment)}"
            metadata = _child_metadata(deployment, template) | {"name": name}
            body = {"replicas": wanted, "selector": selector, "template": template}
            current = self._cluster.create(_REPLICA_SETS, {"metadata": metadata, "spec": body})
        for each in replica_sets:
            if _replicas(each) != (replicas := wanted if each is current else 0):
                each["spec"]["replicas"] = replicas
                each["metadata"]["generation"] += 1
                self._cluster.save(_REPLICA_SETS, each)
        total, ready = (
            sum(dig(each, "status", key) or 0 for each in replica_sets)
            for key in ("replicas", "readyReplicas")
        )
        counts = {"replicas": total, "readyReplicas": ready, "availableReplicas": ready}
        _report(deployment, updatedReplicas=dig(current, "status", "replicas") or 0, **counts)
        reason = f"MinimumReplicas{'Available' if ready >= wanted else 'Unavailable'}"
        set_condition(deployment, "Available", str(ready >= wanted), reason=reason)
        reason = "NewReplicaSetAvailable" if ready == total == wanted else "ReplicaSetUpdated"
        set_condition(deployment, "Progressing", "True", reason=reason)

    def _replica_set(self, owner: Document, pods: list[Document]) -> None:
        active = sorted(filter(_is_active, pods), key=_is_ready, reverse=True)
        for pod in active[_replicas(owner) :]:
            self._cluster.delete(PODS, pod)
        for _ in range(_replicas(owner) - len(active)):
            self._cluster.create(PODS, _pod_for(owner))
        ready = sum(map(_is_ready, active))
        _report(owner, readyReplicas=ready, availableReplicas=ready)
        owner["status"]["replicas"] = len(active)

    def _stateful_set(self, owner: Document, pods: list[Document]) -> None:
        """Pods are made all at once, and a replacement only when the old pod is gone."""
        cluster, namespace = self._cluster, owner["metadata"]["namespace"]
        names = [f"{owner['metadata']['name']}-{n}" for n in range(_replicas(owner))]
        for pod in pods:
            unwanted = pod["metadata"]["name"] not in names or is_finished(pod)
            if (unwanted or _is_outdated(pod, owner)) and not is_deleting(pod):
                cluster.delete(PODS, pod)
        for name in (name for name in names if not cluster.store.record(PODS, namespace, name)):
            pod = _pod_for(owner, revision=True)
            pod["metadata"]["name"] = pod["spec"]["hostname"] = name
            pod["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"] = name
            for template in owner["spec"].get("volumeClaimTemplates", ()):
                volume, claim = (
                    template["metadata"]["name"],
                    f"{template['metadata']['name']}-{name}",
                )
                if not cluster.store.record(CLAIMS, namespace, claim):
                    metadata = {"name": claim, "namespace": namespace}
                    cluster.create(CLAIMS, {"metadata": metadata, "spec": template.get("spec")})
                source = {"name": volume, "persistentVolumeClaim": {"claimName": claim}}
                pod["spec"].setdefault("volumes", []).append(source)
            cluster.create(PODS, pod)
        ready = sum(_is_ready(pod) for pod in pods if _is_active(pod))
        _report(owner, readyReplicas=ready, currentReplicas=len(pods), updatedReplicas=len(pods))
        owner["status"] |= {"replicas": len(pods), "availableReplicas": ready}

    def _daemon_set(self, owner: Document, pods: list[Document]) -> None:
        model = _pod_for(owner, revision=True)
        model["spec"].setdefault("tolerations", []).append(_CORDON_TOLERATION)
        nodes = {node["metadata"]["name"]: node for node in self._cluster.store.documents(NODES)}
        wanted = [name for name, node in nodes.items() if fits(model["spec"], node)]
        placed = {dig(pod, "spec", "nodeName"): pod for pod in pods}
        for node, pod in placed.items():
            # A new taint keeps pods from arriving, but does not evict those that are there.
            stays = node in nodes and fits(model["spec"], {"metadata": nodes[node]["metadata"]})
            if (not stays or is_finished(pod) or _is_outdated(pod, owner)) and not is_deleting(pod):
                self._cluster.delete(PODS, pod)
        for node in (node for node in wanted if node not in placed):
            self._cluster.create(PODS, clone(model) | {"spec": model["spec"] | {"nodeName": node}})
        ready = sum(_is_ready(pod) for pod in pods if _is_active(pod))
        _report(owner, numberAvailable=ready, updatedNumberScheduled=len(pods))
        owner["status"] |= {"desiredNumberScheduled": len(wanted), "numberMisscheduled": 0}
        owner["status"] |= {"currentNumberScheduled": len(pods), "numberReady": ready}

    def _job(self, job: Document, pods: list[Document]) -> None:
        """Its pods run until a test sets their phase."""
        spec = job["spec"]
        if "True" in (condition(job, "Complete"), condition(job, "Failed")):
            return
        phases = [dig(pod, "status", "phase") for pod in pods]
        succeeded, failed = phases.count("Succeeded"), phases.count("Failed")
        parallelism = 0 if spec.get("suspend") else spec.get("parallelism", 1)
        wanted = min(parallelism, spec.get("completions", parallelism) - succeeded)
        if succeeded >= spec.get("completions", 1):
            set_condition(job, "Complete", "True")
            wanted = 0
        elif failed > spec.get("backoffLimit", 6):
            set_condition(job, "Failed", "True", reason="BackoffLimitExceeded")
            wanted = 0
        active = list(filter(_is_active, pods))
        for pod in active[wanted:]:
            self._cluster.delete(PODS, pod)
        for _ in range(wanted - len(active)):
            self._cluster.create(PODS, _pod_for(job))
        _report(job, active=wanted, succeeded=succeeded, failed=failed)


def _replicas(owner: Document) -> int:
    return int(owner["spec"].get("replicas", 1))


def _is_active(pod: Document) -> bool:
    return not is_deleting(pod) and not is_finished(pod)


def _is_ready(pod: Document) -> bool:
    return condition(pod, "Ready") == "True"


def _revision(owner: Document) -> str:
    return hashlib.sha256(encode(_normalized(owner["spec"]["template"]))).hexdigest()[:10]


def _is_outdated(pod: Document, owner: Document) -> bool:
    revision = dig(pod, "metadata", "labels", "controller-revision-hash")
    automatic = dig(owner, "spec", "updateStrategy", "type") != "OnDelete"
    # Only revisions made here can be compared; a seeded pod may carry any.
    ours = isinstance(revision, str) and revision.startswith("kcache-")
    return ours and automatic and revision != f"kcache-{_revision(owner)}"


def _normalized(template: Document | None) -> Document:
    """With its defaults, which a seeded template gains only when it is first written to."""
    schema = model_schema("V1PodTemplateSpec")
    result: Document = Decoder().built_in(clone(template), schema)
    result.setdefault("metadata", {}).setdefault("labels", {}).pop("pod-template-hash", None)
    return result


def _child_metadata(owner: Document, template: Document) -> Document:
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"]}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {
        "namespace": owner["metadata"]["namespace"],
        "labels": dict(dig(template, "metadata", "labels") or {}),
        "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
    }


def _pod_for(owner: Document, *, revision: bool = False) -> Document:
    template = clone(owner["spec"]["template"])
    metadata = template.get("metadata", {}) | _child_metadata(owner, template)
    metadata.pop("name", None)
    metadata["generateName"] = f"{owner['metadata']['name']}-"
    if revision:
        metadata["labels"]["controller-revision-hash"] = f"kcache-{_revision(owner)}"
    return {"metadata": metadata, "spec": template.get("spec", {})}


def _report(owner: Document, **counts: int) -> None:
    """Set counts in a status, which leaves out those that are zero."""
    status = owner.setdefault("status", {})
    for key, count in counts.items():
        status.pop(key, None)
        status |= {key: count} if count else {}
