"""What the fields of built-in kinds may hold, wherever their model occurs.

These are the constraints that manifests commonly break, not all that a real server has.
"""

from __future__ import annotations

from typing import Any

from kcache.testing.apiserver.field_checks import (
    Check,
    any_of,
    between,
    cidr,
    count_or_percentage,
    each,
    holds,
    ip_address,
    matches,
    named,
    needs,
    non_negative,
    one_of,
    port,
    port_number,
    positive,
    relative_path,
    resource_list,
    selector,
    union,
    unique,
    when,
    without_fields,
)
from kcache.testing.apiserver.schemas import Schema, join, model_name
from kcache.testing.apiserver.status import Causes, required
from kcache.testing.apiserver.validation import check_key, check_labels

_CRON_ITEM = r"(\*|\?|(\d+|[A-Za-z]{3})(-(\d+|[A-Za-z]{3}))?)(/\d+)?"
_CRON_FIELD = rf"{_CRON_ITEM}(,{_CRON_ITEM})*"
_CRON = (
    rf"\s*{_CRON_FIELD}(\s+{_CRON_FIELD}){{4}}\s*"
    r"|@(yearly|annually|monthly|weekly|daily|midnight|hourly|every \S+)"
)
_POD_FIELDS = (
    r"metadata\.(name|namespace|uid|(labels|annotations)(\['.+'\])?)"
    r"|spec\.(nodeName|host|serviceAccountName)|status\.(hostIP|podIP)s?"
)
_HANDLERS = "exec httpGet tcpSocket grpc sleep"
_VOLUME_SETTINGS = """accessModes capacity claimRef mountOptions nodeAffinity storageClassName
    persistentVolumeReclaimPolicy volumeAttributesClassName volumeMode"""
_ROLLING = "RollingUpdate OnDelete"
_label, _subdomain = named("label"), named("subdomain")
_effect = one_of("NoSchedule PreferNoSchedule NoExecute")
_access_modes = each(one_of("ReadWriteOnce ReadOnlyMany ReadWriteMany ReadWriteOncePod"))


def _host(path: str, host: str) -> Causes:
    return _subdomain(path, host.removeprefix("*."))


# By `Model.field`, or by `Model` alone for a check of the whole. The model's name lacks its
# prefix, such as `V1`; `*` stands for any. A key may list several, separated by spaces.
_TABLE: dict[str, Check | list[Check]] = {
    # Anywhere
    "*.replicas *.minReadySeconds *.partition": non_negative,
    "*.maxSurge *.maxUnavailable *.minAvailable": count_or_percentage,
    "*.defaultMode KeyToPath.mode DownwardAPIVolumeFile.mode": between(0, 0o777),
    "*.runAsUser *.runAsGroup *.fsGroup": between(0, 2**31 - 1),
    "*.accessModes": _access_modes,
    "*.volumeMode": one_of("Block Filesystem"),
    "LabelSelector": selector,
    "*.storageClassName *.ingressClassName *.deviceClassName *.policyName": _subdomain,
    "ContainerPort.protocol ServicePort.protocol EndpointPort.protocol"
    " NetworkPolicyPort.protocol": one_of("TCP UDP SCTP"),
    "ContainerPort.hostPort GRPCAction.port ServiceBackendPort.number"
    " ServiceReference.port ContainerPort.containerPort ServicePort.port": port_number,
    "HTTPGetAction.port TCPSocketAction.port NetworkPolicyPort.port ServicePort.targetPort": port,
    # Pods
    "PodSpec.dnsPolicy": one_of("ClusterFirstWithHostNet ClusterFirst Default None"),
    "PodSpec.hostname PodSpec.subdomain Volume.name StatefulSetSpec.serviceName": _label,
    "PodSpec.serviceAccountName PodSpec.priorityClassName PodSpec.nodeName": _subdomain,
    "PodSpec.nodeSelector ServiceSpec.selector LabelSelector.matchLabels": check_labels,
    "PodSpec.activeDeadlineSeconds": positive,
    "PodSpec.volumes Container.ports": unique("name"),
    "PodSpec": when("dnsPolicy", "None", needs("dnsConfig")),
    "Container.imagePullPolicy": one_of("Always IfNotPresent Never"),
    "Container.terminationMessagePolicy": one_of("File FallbackToLogsOnError"),
    "Container.volumeMounts": unique("mountPath"),
    "ContainerPort.name ServiceBackendPort.name": named("port"),
    "EnvVar.name": matches(r"[ -<>-~]+", "must consist of printable ASCII characters but '='"),
    "EnvVar": union("value valueFrom", optional=True),
    "EnvVarSource": union(),
    "EnvFromSource": union(other_than="prefix"),
    "ConfigMapKeySelector SecretKeySelector ConfigMapEnvSource SecretEnvSource"
    " ConfigMapVolumeSource ConfigMapProjection SecretProjection": needs("name"),
    "ConfigMapKeySelector.name SecretKeySelector.name ConfigMapEnvSource.name"
    " SecretEnvSource.name IngressTLS.secretName": _subdomain,
    "ConfigMapKeySelector.key SecretKeySelector.key": named("key"),
    "ObjectFieldSelector.fieldPath": matches(_POD_FIELDS, "field label not supported"),
    "ResourceRequirements.limits ResourceRequirements.requests": resource_list,
    "Probe LifecycleHandler": union(_HANDLERS),
    "Probe.initialDelaySeconds Probe.timeoutSeconds Probe.periodSeconds Probe.successThreshold"
    " Probe.failureThreshold": non_negative,
    "Container.livenessProbe Container.startupProbe": holds(
        lambda probe: probe.get("successThreshold", 1) == 1, "successThreshold must be 1"
    ),
    "ExecAction": needs("command"),
    "HTTPGetAction.scheme": one_of("HTTP HTTPS"),
    "SecurityContext": holds(
        lambda it: not (it.get("privileged") and it.get("allowPrivilegeEscalation") is False),
        "cannot set `allowPrivilegeEscalation` to false and `privileged` to true",
    ),
    "SeccompProfile.type AppArmorProfile.type": one_of("Localhost RuntimeDefault Unconfined"),
    "PodSecurityContext.fsGroupChangePolicy": one_of("Always OnRootMismatch"),
    "Volume": union(other_than="name", optional=True),
    "SecretVolumeSource": needs("secretName"),
    "VolumeMount.subPath KeyToPath.path DownwardAPIVolumeFile.path": relative_path,
    "VolumeMount.mountPropagation": one_of("None HostToContainer Bidirectional"),
    "HostPathVolumeSource.type": one_of(
        "DirectoryOrCreate Directory FileOrCreate File Socket CharDevice BlockDevice"
    ),
    "HostAlias.ip EndpointAddress.ip": ip_address,
    "Toleration.effect": _effect,
    "Toleration.operator": one_of("Equal Exists"),
    "Toleration.key NodeSelectorRequirement.key PodAffinityTerm.topologyKey": check_key,
    "Toleration": [
        when("operator", "Exists", without_fields("value", "must be empty with `Exists`")),
        holds(lambda it: "key" in it or it.get("operator") == "Exists", "no key needs `Exists`"),
        holds(
            lambda it: "tolerationSeconds" not in it or it.get("effect") == "NoExecute",
            "effect must be 'NoExecute' when `tolerationSeconds` is set",
        ),
    ],
    "NodeSelector": needs("nodeSelectorTerms"),
    "NodeSelectorRequirement.operator": one_of("In NotIn Exists DoesNotExist Gt Lt"),
    "NodeSelectorRequirement": when("operator", "In NotIn Gt Lt", needs("values")),
    "PreferredSchedulingTerm.weight WeightedPodAffinityTerm.weight": between(1, 100),
    "TopologySpreadConstraint.maxSkew": positive,
    "TopologySpreadConstraint.whenUnsatisfiable": one_of("DoNotSchedule ScheduleAnyway"),
    # Workloads
    "DeploymentStrategy.type": one_of("RollingUpdate Recreate"),
    "DeploymentStrategy": when(
        "type", "Recreate", without_fields("rollingUpdate", "may not be specified with 'Recreate'")
    ),
    "RollingUpdateDeployment RollingUpdateDaemonSet": holds(
        lambda it: any(each not in (0, "0%") for each in it.values()),
        "`maxUnavailable` may not be 0 when `maxSurge` is 0",
    ),
    "DeploymentSpec": holds(
        lambda it: it.get("progressDeadlineSeconds", 600) > it.get("minReadySeconds", 0),
        "progressDeadlineSeconds must be greater than minReadySeconds",
    ),
    "StatefulSetUpdateStrategy.type DaemonSetUpdateStrategy.type": one_of(_ROLLING),
    "StatefulSetSpec.podManagementPolicy": one_of("OrderedReady Parallel"),
    "*.whenDeleted *.whenScaled": one_of("Retain Delete"),
    "JobSpec.parallelism JobSpec.completions JobSpec.backoffLimit"
    " JobSpec.ttlSecondsAfterFinished JobSpec.activeDeadlineSeconds": non_negative,
    "JobSpec.completionMode": one_of("NonIndexed Indexed"),
    "CronJobSpec.schedule": matches(_CRON, "must have five fields, or be such as @daily"),
    "CronJobSpec.concurrencyPolicy": one_of("Allow Forbid Replace"),
    "HorizontalPodAutoscalerSpec.minReplicas *.averageUtilization": positive,
    "HorizontalPodAutoscalerSpec": holds(
        lambda it: it["maxReplicas"] >= it.get("minReplicas", 1),
        "maxReplicas must be greater than or equal to `minReplicas`",
    ),
    "HPAScalingRules.selectPolicy": one_of("Max Min Disabled"),
    "HPAScalingRules.stabilizationWindowSeconds": between(0, 3600),
    "HPAScalingPolicy.type": one_of("Pods Percent"),
    "HPAScalingPolicy.periodSeconds": between(1, 1800),
    "MetricSpec.type": one_of("ContainerResource External Object Pods Resource"),
    "MetricSpec": union(other_than="type"),
    "MetricTarget.type": one_of("Utilization Value AverageValue"),
    # Networking
    "ServiceSpec.type": one_of("ClusterIP NodePort LoadBalancer ExternalName"),
    "ServiceSpec.sessionAffinity": one_of("ClientIP None"),
    "*.externalTrafficPolicy *.internalTrafficPolicy": one_of("Cluster Local"),
    "ServiceSpec.ipFamilyPolicy": one_of("SingleStack PreferDualStack RequireDualStack"),
    "ServiceSpec.ports": [unique("name"), unique("port", "protocol")],
    "ServiceSpec.externalIPs": each(ip_address),
    "ServiceSpec.loadBalancerSourceRanges IPBlock.except ServiceCIDRSpec.cidrs": each(cidr),
    "ServiceSpec": when("type", "ExternalName", needs("externalName")),
    "ServiceSpec.clusterIP": lambda path, ip: iter(()) if ip == "None" else ip_address(path, ip),
    "ServiceSpec.ipFamilies": each(one_of("IPv4 IPv6")),
    "ServicePort.name EndpointPort.name": _label,
    "EndpointSubset": any_of("addresses notReadyAddresses"),
    "NetworkPolicyPeer": any_of("podSelector namespaceSelector ipBlock"),
    "ServicePort.nodePort": between(30000, 32767),
    "IPBlock.cidr": cidr,
    "NetworkPolicySpec.policyTypes": each(one_of("Ingress Egress")),
    "Ingress": needs("spec"),
    "IngressSpec": any_of("rules defaultBackend"),
    "IngressRule.host": _host,
    "IngressTLS.hosts": each(_host),
    "HTTPIngressRuleValue": needs("paths"),
    "HTTPIngressPath": when("pathType", "Exact Prefix", needs("path")),
    "HTTPIngressPath.pathType": one_of("Exact Prefix ImplementationSpecific"),
    "HTTPIngressPath.path NFSVolumeSource.path": matches("/.*", "must be an absolute path"),
    "IngressBackend ServiceBackendPort": union(),
    "IngressServiceBackend": needs("port"),
    "IngressServiceBackend.name": named("service"),
    "EndpointSlice.addressType": one_of("IPv4 IPv6 FQDN"),
    # Storage
    "PersistentVolumeClaimSpec": needs("accessModes"),
    "VolumeResourceRequirements.requests": resource_list,
    "PersistentVolumeSpec": [
        needs("capacity accessModes"),
        union(other_than=_VOLUME_SETTINGS),
        holds(lambda it: "local" not in it or "nodeAffinity" in it, "local needs nodeAffinity"),
    ],
    "PersistentVolumeSpec.persistentVolumeReclaimPolicy": one_of("Retain Delete Recycle"),
    "StorageClass.reclaimPolicy": one_of("Retain Delete"),
    "StorageClass.volumeBindingMode": one_of("Immediate WaitForFirstConsumer"),
    # Access and extension
    "PolicyRule": [
        needs("verbs"),
        lambda path, rule: (
            without_fields("apiGroups resources", "may not be specified with nonResourceURLs")
            if "nonResourceURLs" in rule
            else needs("apiGroups resources")
        )(path, rule),
    ],
    "RoleRef.kind": one_of("Role ClusterRole"),
    "RoleRef.apiGroup": one_of("rbac.authorization.k8s.io"),
    "Subject.kind": one_of("ServiceAccount User Group"),
    "Subject": when("kind", "ServiceAccount", without_fields("apiGroup", "must be empty")),
    "PriorityClass.value": between(-(2**31), 2_000_001_000),
    "*.failurePolicy": one_of("Fail Ignore"),
    "*.sideEffects": one_of("None NoneOnDryRun"),
    "*.matchPolicy": one_of("Exact Equivalent"),
    "*.validationActions": each(one_of("Deny Warn Audit")),
    "*.webhooks": unique("name"),
    "ValidatingAdmissionPolicySpec": [
        needs("matchConstraints"),
        any_of("validations auditAnnotations"),
    ],
    "RuleWithOperations NamedRuleWithOperations": needs(
        "apiGroups apiVersions operations resources"
    ),
    "*.operations": each(one_of("* CREATE UPDATE DELETE CONNECT")),
    "MutatingWebhook.timeoutSeconds ValidatingWebhook.timeoutSeconds": between(1, 30),
    "MutatingWebhook.name ValidatingWebhook.name": matches(
        r"[a-z0-9-]+(\.[a-z0-9-]+){2,}", "should be a domain with at least three segments"
    ),
    "WebhookClientConfig": union("url service"),
    "WebhookClientConfig.url": matches("https://.+", "'https' is the only allowed URL scheme"),
    "LeaseSpec.leaseDurationSeconds": positive,
    "CustomResourceDefinitionSpec.scope": one_of("Cluster Namespaced"),
    "CustomResourceDefinitionNames.plural CustomResourceDefinitionNames.singular"
    " CustomResourceDefinitionVersion.name": named("service"),
    "*.shortNames *.categories": each(named("service")),
    "CustomResourceColumnDefinition.type": one_of("boolean date integer number string"),
    "*.jsonPath *.specReplicasPath *.statusReplicasPath": matches(r"(?s)\..*", "must start with ."),
}
_CHECKS: dict[str, list[Check]] = {}
for _places, _checks in _TABLE.items():
    for _place in _places.split():
        _CHECKS.setdefault(_place, []).extend(_checks if isinstance(_checks, list) else [_checks])

# The models call these required, but the server lets them be absent or empty.
_MAY_BE_EMPTY = {
    "HTTPHeader.value",
    "StatefulSetSpec.serviceName",
    "Sysctl.value",
    "TokenRequest.audience",
    "LimitRangeSpec.limits",
}
# Metadata has checks of its own, and the server drops a `dataSource` that it cannot use.
_UNCHECKED = ("status", "metadata", "dataSource")


def check_constraints(value: Any, schema: Schema, path: str = "") -> Causes:
    if isinstance(value, list) and "items" in schema:
        for index, item in enumerate(value):
            yield from check_constraints(item, schema["items"], f"{path}[{index}]")
    elif isinstance(value, dict) and "title" in schema:
        model = model_name(schema)
        for key in schema["required"]:
            if value.get(key) in (None, "") and f"{model}.{key}" not in _MAY_BE_EMPTY:
                yield required(join(path, key))
        for check in _CHECKS.get(model, ()):
            yield from check(path, value)
        for key, field in value.items():
            if key in schema["properties"] and key not in _UNCHECKED and field not in (None, ""):
                for check in _CHECKS.get(f"{model}.{key}") or _CHECKS.get(f"*.{key}", []):
                    yield from check(join(path, key), field)
                yield from check_constraints(field, schema["properties"][key], join(path, key))
