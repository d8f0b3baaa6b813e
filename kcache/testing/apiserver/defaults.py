"""The values that the apiserver gives to fields that are left out."""

from __future__ import annotations

import base64
from collections.abc import Callable

from kcache.objects.documents import dig
from kcache.testing.apiserver.conversion import cpu_metric
from kcache.testing.apiserver.messages import Document, clone

_RBAC = "rbac.authorization.k8s.io"
_CONTAINER = {
    "resources": {},
    "terminationMessagePath": "/dev/termination-log",
    "terminationMessagePolicy": "File",
}
_FILES = {"defaultMode": 0o644}
_TCP = {"protocol": "TCP"}
_MATCHING = {"matchPolicy": "Equivalent", "namespaceSelector": {}, "objectSelector": {}}
_WEBHOOK = _MATCHING | {"failurePolicy": "Fail", "timeoutSeconds": 10}

_CONSTANT: dict[str, Document] = {
    "V1Container": _CONTAINER,
    "V1ContainerPort": _TCP,
    "V1ServicePort": _TCP,
    "CoreV1EndpointPort": _TCP,
    "DiscoveryV1EndpointPort": _TCP,
    "V1NetworkPolicyPort": _TCP,
    "V1ConfigMapVolumeSource": _FILES,
    "V1SecretVolumeSource": _FILES,
    "V1ProjectedVolumeSource": _FILES,
    "V1DownwardAPIVolumeSource": _FILES,
    "V1ObjectFieldSelector": {"apiVersion": "v1"},
    "V1HTTPGetAction": {"path": "/", "scheme": "HTTP"},
    "V1HostPathVolumeSource": {"type": ""},
    "V1Probe": {
        "timeoutSeconds": 1,
        "periodSeconds": 10,
        "successThreshold": 1,
        "failureThreshold": 3,
    },
    "V1PodSpec": {
        "dnsPolicy": "ClusterFirst",
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "securityContext": {},
        "terminationGracePeriodSeconds": 30,
    },
    "V1PodTemplateSpec": {"metadata": {}},
    "V1JobTemplateSpec": {"metadata": {}},
    "V1Node": {"spec": {}},
    "V1Lease": {"spec": {}},
    "V1PodDisruptionBudget": {"spec": {}},
    "V1PersistentVolumeClaimSpec": {"volumeMode": "Filesystem"},
    "V1PersistentVolumeSpec": {
        "volumeMode": "Filesystem",
        "persistentVolumeReclaimPolicy": "Retain",
    },
    "V1StorageClass": {"reclaimPolicy": "Delete", "volumeBindingMode": "Immediate"},
    "V1CSIDriverSpec": {
        "attachRequired": True,
        "fsGroupPolicy": "ReadWriteOnceWithFSType",
        "podInfoOnMount": False,
        "requiresRepublish": False,
        "seLinuxMount": False,
        "storageCapacity": False,
        "volumeLifecycleModes": ["Persistent"],
    },
    "V1PriorityClass": {"preemptionPolicy": "PreemptLowerPriority"},
    "V1ReplicaSetSpec": {"replicas": 1},
    "V1ReplicationControllerSpec": {"replicas": 1},
    "V1DeploymentSpec": {"replicas": 1, "revisionHistoryLimit": 10, "progressDeadlineSeconds": 600},
    "V1DaemonSetSpec": {"revisionHistoryLimit": 10},
    "V1StatefulSetSpec": {
        "replicas": 1,
        "revisionHistoryLimit": 10,
        "serviceName": "",
        "podManagementPolicy": "OrderedReady",
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
    },
    "V1CronJobSpec": {
        "concurrencyPolicy": "Allow",
        "suspend": False,
        "successfulJobsHistoryLimit": 3,
        "failedJobsHistoryLimit": 1,
    },
    "V1ServiceSpec": {"type": "ClusterIP", "sessionAffinity": "None"},
    "V1Secret": {"type": "Opaque"},
    "V1Role": {"rules": None},
    "V1ClusterRole": {"rules": None},
    "V1RoleRef": {"apiGroup": _RBAC},
    "V1HorizontalPodAutoscalerSpec": {"minReplicas": 1},
    "V2HorizontalPodAutoscalerSpec": {"minReplicas": 1, "metrics": [cpu_metric("target", 80)]},
    "V1ValidatingWebhook": _WEBHOOK,
    "V1MutatingWebhook": _WEBHOOK | {"reinvocationPolicy": "Never"},
    "V1ValidatingAdmissionPolicySpec": {"failurePolicy": "Fail"},
    "V1MatchResources": _MATCHING,
    "V1PersistentVolumeClaimTemplate": {"metadata": {}},
    "V1ResourceClaimTemplateSpec": {"metadata": {}},
    "V1RuleWithOperations": {"scope": "*"},
    "V1NamedRuleWithOperations": {"scope": "*"},
    "V1ServiceAccountTokenProjection": {"expirationSeconds": 3600},
    "V1ResourceFieldSelector": {"divisor": "0"},
    "AdmissionregistrationV1ServiceReference": {"port": 443},
    "ApiextensionsV1ServiceReference": {"port": 443},
    "V1CustomResourceDefinitionSpec": {"conversion": {"strategy": "None"}},
    "ApiregistrationV1ServiceReference": {"port": 443},
    "CoreV1Event": {
        **dict.fromkeys(["firstTimestamp", "lastTimestamp", "eventTime"]),
        **dict.fromkeys(["reportingComponent", "reportingInstance"], ""),
        "involvedObject": {},
        "source": {},
    },
}


def _container(container: Document) -> None:
    image = container.get("image", "").rpartition("/")[2]
    latest = image.endswith(":latest") or (bool(image) and ":" not in image)
    container.setdefault("imagePullPolicy", "Always" if latest else "IfNotPresent")


def _pod_spec(spec: Document) -> None:
    if account := spec.get("serviceAccountName") or spec.get("serviceAccount"):
        spec["serviceAccountName"] = spec["serviceAccount"] = account


def _pod(pod: Document) -> None:
    spec = pod.setdefault("spec", {})
    spec.setdefault("enableServiceLinks", True)
    for container in (*spec.get("containers", ()), *spec.get("initContainers", ())):
        if limits := container["resources"].get("limits"):
            container["resources"]["requests"] = limits | container["resources"].get("requests", {})


def _stateful_set_spec(spec: Document) -> None:
    for claim in spec.get("volumeClaimTemplates", ()):
        claim |= {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        claim.setdefault("status", {}).setdefault("phase", "Pending")


def _volume(volume: Document) -> None:
    if volume.keys() <= {"name"}:
        volume["emptyDir"] = {}


def _rolling(key: str, **limits: str | int) -> Callable[[Document], None]:
    def fill(spec: Document) -> None:
        strategy = spec.setdefault(key, {})
        if strategy.setdefault("type", "RollingUpdate") == "RollingUpdate":
            strategy["rollingUpdate"] = limits | strategy.get("rollingUpdate", {})

    return fill


def _job(job: Document) -> None:
    spec = job.setdefault("spec", {})
    if "parallelism" not in spec:
        spec.setdefault("completions", 1)
    constants = {"parallelism": 1, "backoffLimit": 6, "completionMode": "NonIndexed"}
    constants |= {"suspend": False, "manualSelector": False}
    replacement = "Failed" if "podFailurePolicy" in spec else "TerminatingOrFailed"
    job["spec"] = constants | {"podReplacementPolicy": replacement} | spec


def _replication_controller(controller: Document) -> None:
    if labels := dig(controller, "spec", "template", "metadata", "labels"):
        controller["spec"].setdefault("selector", dict(labels))
        controller.setdefault("metadata", {}).setdefault("labels", dict(labels))


def _service_spec(spec: Document) -> None:
    if spec["type"] != "ExternalName":
        spec.setdefault("internalTrafficPolicy", "Cluster")
    if spec["type"] in ("NodePort", "LoadBalancer"):
        spec.setdefault("externalTrafficPolicy", "Cluster")
    if spec["type"] == "LoadBalancer":
        spec.setdefault("allocateLoadBalancerNodePorts", True)
    if spec["sessionAffinity"] == "ClientIP":
        spec.setdefault("sessionAffinityConfig", {"clientIP": {"timeoutSeconds": 10800}})
    for port in spec.get("ports", ()):
        port["targetPort"] = port.get("targetPort") or port["port"]


def _secret(secret: Document) -> None:
    for key, text in secret.pop("stringData", {}).items():
        secret.setdefault("data", {})[key] = base64.b64encode(text.encode()).decode()


def _subject(subject: Document) -> None:
    if subject.get("kind") in ("User", "Group"):
        subject.setdefault("apiGroup", _RBAC)


def _names(names: Document) -> None:
    if kind := names.get("kind"):
        names.setdefault("singular", kind.lower())
        names.setdefault("listKind", f"{kind}List")


def _network_policy(spec: Document) -> None:
    spec.setdefault("podSelector", {})
    spec.setdefault("policyTypes", ["Ingress", "Egress"] if "egress" in spec else ["Ingress"])


_COMPUTED: dict[str, Callable[[Document], None]] = {
    "V1Container": _container,
    "V1PodSpec": _pod_spec,
    "V1Pod": _pod,
    "V1Volume": _volume,
    "V1DeploymentSpec": _rolling("strategy", maxSurge="25%", maxUnavailable="25%"),
    "V1DaemonSetSpec": _rolling("updateStrategy", maxSurge=0, maxUnavailable=1),
    "V1StatefulSetSpec": _stateful_set_spec,
    "V1Job": _job,
    "V1ReplicationController": _replication_controller,
    "V1ServiceSpec": _service_spec,
    "V1Secret": _secret,
    "RbacV1Subject": _subject,
    "V1CustomResourceDefinitionNames": _names,
    "V1NetworkPolicySpec": _network_policy,
}


def apply_defaults(model: str, document: Document) -> None:
    """Fill in one struct, whose own fields have already been filled in."""
    for key, value in _CONSTANT.get(model, {}).items():
        if key not in document:
            document[key] = clone(value)
    if model in _COMPUTED:
        _COMPUTED[model](document)
