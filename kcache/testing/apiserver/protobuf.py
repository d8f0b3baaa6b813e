"""Reads the protobuf bodies that kubectl and helm send. Replies are always JSON, which they accept.

Types come from the models. Only field numbers are listed here, and only for what those programs
send: a body that needs more is refused, never read in part.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from kcache.testing.apiserver.messages import Document, decode
from kcache.testing.apiserver.schemas import Schema, model_name
from kcache.testing.apiserver.status import StatusError

PROTOBUF = "application/vnd.kubernetes.protobuf"
_VARINT, _LENGTH_DELIMITED = 0, 2
_OBJECT = "metadata spec status"
# Each model's fields, from number 1. `-` is an unused number, and `+Model` a part whose fields
# JSON puts directly in the whole.
_FIELDS = {
    **dict.fromkeys(["Namespace", "Service", "ResourceQuota", "Deployment", "Job"], _OBJECT),
    **dict.fromkeys(["CronJob", "Ingress", "PodDisruptionBudget", "TokenRequest"], _OBJECT),
    **dict.fromkeys(["SelfSubjectAccessReview", "SelfSubjectRulesReview"], _OBJECT),
    **dict.fromkeys(["PodTemplateSpec", "JobTemplateSpec"], "metadata spec"),
    **dict.fromkeys(["RoleBinding", "ClusterRoleBinding"], "metadata subjects roleRef"),
    **dict.fromkeys(["Role", "ClusterRole"], "metadata rules aggregationRule"),
    "ObjectMeta": """name generateName namespace selfLink uid resourceVersion generation
        creationTimestamp deletionTimestamp deletionGracePeriodSeconds labels annotations
        ownerReferences finalizers - - managedFields""",
    "OwnerReference": "kind - name uid apiVersion controller blockOwnerDeletion",
    "ManagedFieldsEntry": "manager operation apiVersion time - fieldsType fieldsV1 subresource",
    "LabelSelector": "matchLabels matchExpressions",
    "LabelSelectorRequirement": "key operator values",
    "DeleteOptions": "gracePeriodSeconds preconditions orphanDependents propagationPolicy dryRun",
    "Preconditions": "uid resourceVersion",
    "NamespaceSpec": "finalizers",
    "ConfigMap": "metadata data binaryData immutable",
    "Secret": "metadata data type stringData immutable",
    "ServiceAccount": "metadata secrets imagePullSecrets automountServiceAccountToken",
    "ServiceSpec": """ports selector clusterIP type externalIPs - sessionAffinity loadBalancerIP
        loadBalancerSourceRanges externalName externalTrafficPolicy healthCheckNodePort
        publishNotReadyAddresses""",
    "ServicePort": "name protocol port targetPort nodePort appProtocol",
    "ResourceQuotaSpec": "hard scopes scopeSelector",
    "DeploymentSpec": """replicas selector template strategy minReadySeconds revisionHistoryLimit
        paused - progressDeadlineSeconds""",
    "DeploymentStrategy": "type rollingUpdate",
    "JobSpec": """parallelism completions activeDeadlineSeconds selector manualSelector template
        backoffLimit ttlSecondsAfterFinished completionMode suspend""",
    "CronJobSpec": """schedule startingDeadlineSeconds concurrencyPolicy suspend jobTemplate
        successfulJobsHistoryLimit failedJobsHistoryLimit timeZone""",
    "PodSpec": """volumes containers restartPolicy terminationGracePeriodSeconds
        activeDeadlineSeconds dnsPolicy nodeSelector serviceAccountName serviceAccount nodeName
        hostNetwork hostPID hostIPC securityContext imagePullSecrets hostname subdomain affinity
        schedulerName initContainers automountServiceAccountToken tolerations hostAliases
        priorityClassName""",
    "PodSecurityContext": "",
    "Container": """name image command args workingDir ports env resources volumeMounts
        livenessProbe readinessProbe lifecycle terminationMessagePath imagePullPolicy
        securityContext stdin stdinOnce tty envFrom terminationMessagePolicy""",
    "ContainerPort": "name hostPort containerPort protocol hostIP",
    "EnvVar": "name value valueFrom",
    "ResourceRequirements": "limits requests",
    "PolicyRule": "verbs apiGroups resources resourceNames nonResourceURLs",
    "Subject": "kind apiGroup name namespace",
    "RoleRef": "apiGroup kind name",
    "AggregationRule": "clusterRoleSelectors",
    "PodDisruptionBudgetSpec": "minAvailable selector maxUnavailable unhealthyPodEvictionPolicy",
    "PriorityClass": "metadata value globalDefault description preemptionPolicy",
    "IngressSpec": "defaultBackend tls rules ingressClassName",
    "IngressTLS": "hosts secretName",
    "IngressRule": "host +IngressRuleValue",
    "IngressRuleValue": "http",
    "HTTPIngressRuleValue": "paths",
    "HTTPIngressPath": "path backend pathType",
    "IngressBackend": "- - resource service",
    "IngressServiceBackend": "name port",
    "ServiceBackendPort": "name number",
    "TokenRequestSpec": "audiences - boundObjectRef expirationSeconds",
    "SelfSubjectReview": "metadata status",
    "SelfSubjectRulesReviewSpec": "namespace",
    "SelfSubjectAccessReviewSpec": "resourceAttributes nonResourceAttributes",
    "ResourceAttributes": "namespace verb group version resource subresource name",
    "NonResourceAttributes": "path verb",
}


def decode_protobuf(data: bytes, schema: Schema, *, with_status: bool = False) -> Document:
    """The JSON of a body. Go always sends a `status`, which most writes ignore."""
    try:
        # After the magic bytes comes an envelope, whose second field is the message.
        message = dict(_wire_fields(data.removeprefix(b"k8s\0")))[2]
        return _message(message, schema, model_name(schema), () if with_status else ("status",))
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError, OSError):
        raise StatusError(400, f"the body is not a {model_name(schema)} in protobuf") from None


def _message(data: bytes, schema: Schema, model: str, skipped: tuple[str, ...] = ()) -> Document:
    if model not in _FIELDS:
        raise _unsupported(model or "this kind")
    names, result = dict(enumerate(_FIELDS[model].split(), 1)), dict[str, Any]()
    for number, raw in _wire_fields(data):
        if (name := names.get(number, "-")) == "-":
            if raw != b"":  # Go sends even the strings that are not set.
                raise _unsupported(f"field {number} of {model}")
        elif name.startswith("+"):
            result |= _message(raw, schema, name[1:])
        elif name not in skipped:
            field = schema["properties"][name]
            if "items" in field:
                result.setdefault(name, []).append(_value(raw, field["items"], name))
            elif "additionalProperties" in field:
                entry = {1: b"", 2: b""} | dict(_wire_fields(raw))
                value = _value(entry[2], field["additionalProperties"], name)
                result.setdefault(name, {})[entry[1].decode()] = value
            elif (value := _value(raw, field, name)) not in (None, ""):
                result[name] = value
    return result


def _value(raw: Any, schema: Schema, name: str) -> Any:
    match schema.get("format") or schema.get("type"):
        case "string":
            return raw.decode()
        case "integer":
            return int(raw)
        case "boolean":
            return bool(raw)
        case "byte":
            return base64.b64encode(raw).decode()
        case "object":
            return _message(raw, schema, model_name(schema))
    parts = dict(_wire_fields(raw))
    if not parts:
        return None
    if schema.get("format") == "date-time":
        return f"{datetime.fromtimestamp(parts[1], UTC):%Y-%m-%dT%H:%M:%SZ}"
    if schema.get("format") == "quantity":
        return parts[1].decode()
    if name == "fieldsV1":
        return decode(parts[1])
    return parts[3].decode() if parts.get(1) else parts.get(2, 0)  # An integer or a string.


def _wire_fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        number, kind = divmod(_varint(stream), 8)
        value = _varint(stream)
        if kind == _VARINT:
            yield number, int.from_bytes(value.to_bytes(8), signed=True)
        elif kind == _LENGTH_DELIMITED and value <= len(data) - stream.tell():
            yield number, stream.read(value)
        else:
            raise ValueError(kind)


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("too long")


def _unsupported(what: str) -> StatusError:
    return StatusError(415, f"kcache's fake apiserver does not read {what} in protobuf; send JSON")
