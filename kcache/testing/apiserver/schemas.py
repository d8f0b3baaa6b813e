"""The structure of each kind, as OpenAPI schemas.

Those of built-in kinds are derived from kubernetes-asyncio's models, and from the tables here
for what the models do not say. `title` holds the name of the model.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from kubernetes_asyncio import client

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document, encode
from kcache.testing.apiserver.resources import Resource

Schema = Document

LIST_TYPE = "x-kubernetes-list-type"
LIST_KEYS = "x-kubernetes-list-map-keys"
MAP_TYPE = "x-kubernetes-map-type"
MERGE_KEY = "x-kubernetes-patch-merge-key"
PRESERVE = "x-kubernetes-preserve-unknown-fields"
ANYTHING: Schema = {PRESERVE: True}

_CONTAINER = {
    "env": "name",
    "ports": "containerPort protocol",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
}
# The lists that patches merge, with the fields that identify an item: none for a set of scalars.
# A strategic merge patch uses only the first; apply uses them all.
_MERGED_LISTS = {
    "V1ObjectMeta": {"finalizers": "", "ownerReferences": "uid"},
    "V1Container": _CONTAINER,
    "V1EphemeralContainer": _CONTAINER,
    "V1ContainerStatus": {"volumeMounts": "mountPath", "allocatedResourcesStatus": "name"},
    "V1PodSpec": {
        **dict.fromkeys(["containers", "initContainers", "ephemeralContainers"], "name"),
        **dict.fromkeys(["volumes", "imagePullSecrets", "resourceClaims"], "name"),
        "schedulingGates": "name",
        "hostAliases": "ip",
        "topologySpreadConstraints": "topologyKey whenUnsatisfiable",
    },
    "V1PodStatus": {"podIPs": "ip", "hostIPs": "ip", "resourceClaimStatuses": "name"},
    "V1NodeSpec": {"podCIDRs": ""},
    "V1NodeStatus": {"addresses": "type"},
    "V1ServiceSpec": {"ports": "port protocol"},
    "V1ServiceAccount": {"secrets": "name"},
    "V1ResourceClaimStatus": {"reservedFor": "uid"},
    "V1ValidatingAdmissionPolicySpec": {"matchConditions": "name", "variables": "name"},
    "V1CSINodeSpec": {"drivers": "name"},
    "V1MutatingWebhookConfiguration": {"webhooks": "name"},
    "V1ValidatingWebhookConfiguration": {"webhooks": "name"},
    "V1MutatingWebhook": {"matchConditions": "name"},
    "V1ValidatingWebhook": {"matchConditions": "name"},
}
_ATOMIC_MODELS = {"V1LabelSelector", "V1OwnerReference", "V1NodeSelector", "V1RoleRef"}
_ATOMIC_MODELS |= {"V1ObjectReference", "V1LocalObjectReference", "V1ObjectFieldSelector"}
_ATOMIC_CONDITIONS = re.compile(
    "CustomResource|CertificateSigningRequest|AdmissionPolicy|AllocatedDevice"
)
_ATOMIC_MAPS = ("selector", "nodeSelector")
_REPLACED = {("V1PodDisruptionBudgetSpec", "selector")}
# The fields whose strings, or whose items, are quantities or base64.
_FORMATS = {
    "quantity": re.compile(
        r"(?!V1Device(Constraint|.*Configuration)\.)"
        r".*\.(limits|requests|capacity|allocatable|allocatedResources|hard|used|overhead|podFixed"
        r"|sizeLimit|divisor|averageValue|tolerance|maximumVolumeSize)"
        r"|V1LimitRangeItem\.(?!type).*|(V2Metric.*|V1Counter|V1DeviceCapacity)\.value"
        r"|V1CapacityRequestPolicy.*|.*\.consumedCapacity"
    ),
    "byte": re.compile(
        r".*\.(caBundle|binaryData)|V1Secret\.data|V1CertificateSigningRequest.*\.(request|certificate)"
    ),
}
_SCALARS = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "datetime": {"type": "string", "format": "date-time"},
}
_SCHEMA_OF_SCHEMAS = {"type": "object", "format": "schema", MAP_TYPE: "atomic"} | ANYTHING
_MODEL_PREFIXES = {"events": "CoreV1", "events.events.k8s.io": "EventsV1"}

_schemas: dict[str, Schema] = {}
# Each fake has its own thread, and a schema is in `_schemas` before it is complete.
_lock = threading.RLock()


def schema_of(resource: Resource) -> Schema:
    """A built-in kind that the installed models lack may have any fields."""
    if resource.definition is None:
        name = _MODEL_PREFIXES.get(str(resource), resource.version.capitalize()) + resource.kind
        if hasattr(client, name):
            return model_schema(name)
    return with_envelope(dig(resource.definition, "schema", "openAPIV3Schema") or ANYTHING)


def with_envelope(schema: Schema) -> Schema:
    """A definition's schema with the fields that every object has."""
    envelope = {"apiVersion": _SCALARS["str"], "kind": _SCALARS["str"]}
    envelope["metadata"] = model_schema("V1ObjectMeta")
    return schema | {"properties": schema.get("properties", {}) | envelope}


def child(schema: Schema, key: str) -> Schema | None:
    """The schema of an object's field, or None if it may have no such field."""
    found = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
    if isinstance(found, dict):
        return found
    return ANYTHING if found or schema.get(PRESERVE) else None


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def identity_of(item: Any, schema: Schema) -> Any:
    """What tells an item from the others in a list of type `set` or `map`."""
    keys = schema.get(LIST_KEYS)
    return {key: dig(item, key) for key in keys} if keys else item


def members(
    value: Any, schema: Schema, path: str, old: Any
) -> Iterator[tuple[Any, Schema, str, Any]]:
    """Each field or item of a value, with its schema, its path and its old value if it has one."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield each, child(schema, key) or {}, join(path, key), dig(old, key)
    elif isinstance(value, list):
        olds = old if isinstance(old, list) and schema.get(LIST_TYPE) == "map" else ()
        by_identity = {encode(identity_of(each, schema)): each for each in olds}
        for index, item in enumerate(value):
            before = by_identity.get(encode(identity_of(item, schema))) if olds else None
            yield item, schema.get("items", {}), f"{path}[{index}]", before


def model_name(schema: Schema) -> str:
    """The name of a schema's model without its group and version: `Subject` for RbacV1Subject."""
    return re.sub(r"^.*?V\d", "", schema.get("title", ""))


def model_schema(name: str) -> Schema:
    with _lock:
        if name not in _schemas:
            model = getattr(client, name)
            schema = _schemas[name] = {"type": "object", "title": name}
            fields = {key: attribute for attribute, key in model.attribute_map.items()}
            schema["required"] = [key for key in fields if _is_required(model, fields[key])]
            schema["properties"] = {
                key: _field_schema(name, key, model.openapi_types[fields[key]]) for key in fields
            }
            if name in _ATOMIC_MODELS:
                schema[MAP_TYPE] = "atomic"
        return _schemas[name]


def _is_required(model: Any, attribute: str) -> bool:
    validating = SimpleNamespace(client_side_validation=True)
    try:
        getattr(model, attribute).fset(SimpleNamespace(local_vars_configuration=validating), None)
    except ValueError:
        return True
    return False


def _field_schema(model: str, key: str, type_name: str) -> Schema:
    schema = _type_schema(type_name)
    keys = _MERGED_LISTS.get(model, {}).get(key)
    if (
        key == "conditions"
        and type_name.startswith("list")
        and not _ATOMIC_CONDITIONS.search(model)
    ):
        keys = "type"
    if keys is not None:
        names = keys.split()
        merging = {LIST_TYPE: "map" if names else "set", LIST_KEYS: names}
        return schema | merging | {MERGE_KEY: names[0] if names else ""}
    for name, fields in _FORMATS.items():
        if fields.fullmatch(f"{model}.{key}"):
            formatted = _SCALARS["str"] | {"format": name}
            if schema is _SCALARS["str"]:
                return formatted
            for part in ("items", "additionalProperties"):
                if schema.get(part) is _SCALARS["str"]:
                    return schema | {part: formatted}
    if "additionalProperties" in schema and key in _ATOMIC_MAPS:
        return schema | {MAP_TYPE: "atomic"}
    if (model, key) in _REPLACED:
        return schema | {"x-kubernetes-patch-strategy": "replace"}
    return schema


def _type_schema(type_name: str) -> Schema:
    if found := re.fullmatch(r"list\[(.*)\]", type_name, re.IGNORECASE):
        return {"type": "array", "items": _type_schema(found[1])}
    if found := re.fullmatch(r"dict[\[(]str, (.*)[\])]", type_name, re.IGNORECASE):
        return {"type": "object", "additionalProperties": _type_schema(found[1])}
    if type_name == "V1JSONSchemaProps":
        return _SCHEMA_OF_SCHEMAS
    if type_name == "object":
        return ANYTHING
    return _SCALARS.get(type_name) or model_schema(type_name)
