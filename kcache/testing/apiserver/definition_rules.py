"""The validation of CustomResourceDefinitions."""

from __future__ import annotations

from kcache.objects.documents import dig
from kcache.testing.apiserver.cel import RULES, check_rule
from kcache.testing.apiserver.custom_validation import check_custom
from kcache.testing.apiserver.decoding import PYTHON_TYPES, Decoder, Undecodable
from kcache.testing.apiserver.formats import UNCHECKED_FORMATS, compile_pattern
from kcache.testing.apiserver.messages import Document, clone
from kcache.testing.apiserver.schemas import LIST_KEYS, LIST_TYPE, PRESERVE, Schema, with_envelope
from kcache.testing.apiserver.status import (
    Causes,
    bad_value,
    not_allowed,
    not_enforced,
    required,
    unsupported,
)
from kcache.testing.apiserver.validation import check_name

_APPROVAL = "api-approved.kubernetes.io"
_UNSUPPORTED = ("$ref", "id", "definitions", "patternProperties", "dependencies", "additionalItems")
_SELECTABLE_TYPES = ("string", "boolean", "integer")


def check_definition(new: Document, _: Document | None) -> Causes:
    spec, name = new.get("spec", {}), new["metadata"].get("name")
    group = spec.get("group", ".")
    if name != f"{dig(spec, 'names', 'plural')}.{group}":
        yield bad_value("metadata.name", name, 'must be spec.names.plural+"."+spec.group')
    if "." not in group:
        yield bad_value("spec.group", group, "should be a domain with at least one dot")
    is_protected = f".{group}".endswith((".k8s.io", ".kubernetes.io"))
    if is_protected and not dig(new, "metadata", "annotations", _APPROVAL):
        detail = "protected groups must have an approval annotation"
        yield required(f"metadata.annotations[{_APPROVAL}]", detail)
    if kind := dig(spec, "names", "kind"):
        yield from check_name("spec.names.kind", kind.lower(), "service")
    if spec.get("preserveUnknownFields"):
        yield bad_value("spec.preserveUnknownFields", True, f"set {PRESERVE} in a schema instead")
    if dig(spec, "conversion", "strategy") == "Webhook":
        yield not_enforced("conversion webhooks")
    versions = spec.get("versions", ())
    names = [each.get("name") for each in versions]
    if sum(version["storage"] for version in versions) != 1:
        detail = "must have exactly one version marked as storage version"
        yield bad_value("spec.versions", names, detail)
    if len(set(names)) < len(names):
        yield bad_value("spec.versions", names, "must contain unique version names")
    for index, version in enumerate(versions):
        yield from _version(version, f"spec.versions[{index}]")


def _version(version: Document, path: str) -> Causes:
    here = f"{path}.schema.openAPIV3Schema"
    if (root := dig(version, "schema", "openAPIV3Schema")) is None:
        yield required(here, "schemas are required")
        return
    if root.get("type", "object") != "object":
        yield bad_value(f"{here}.type", root["type"], "must be object at the root")
    if set(dig(root, "properties", "metadata", "properties") or ()) - {"name", "generateName"}:
        detail = "must not specify anything other than name and generateName"
        yield not_allowed(f"{here}.properties[metadata]", detail)
    yield from _schema(root, here, with_envelope(root))
    for index, field in enumerate(version.get("selectableFields", ())):
        steps = field.get("jsonPath", "").split(".")[1:]
        selected = dig(root, *(key for step in steps for key in ("properties", step)))
        if dig(selected, "type") not in _SELECTABLE_TYPES:
            detail = "must point to a field of type string, boolean or integer"
            yield bad_value(f"{path}.selectableFields[{index}].jsonPath", ".".join(steps), detail)


def _schema(schema: Schema, path: str, as_rules_see_it: Schema | None = None) -> Causes:
    causes = [*_structure(schema, path), *_strings(schema, path)]
    for index, rule in enumerate(schema.get(RULES, ())):
        causes += check_rule(rule, as_rules_see_it or schema, f"{path}.{RULES}[{index}].rule")
    for key, field in schema.get("properties", {}).items():
        causes += _schema(field, f"{path}.properties[{key}]")
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            causes += _schema(schema[key], f"{path}.{key}")
    yield from causes
    if "default" in schema and not causes:
        yield from _default(schema, f"{path}.default")


def _structure(schema: Schema, path: str) -> Causes:
    kind = schema.get("type")
    if kind and kind not in PYTHON_TYPES:
        yield unsupported(f"{path}.type", kind, sorted(PYTHON_TYPES))
    if not (kind or schema.get(PRESERVE) or schema.get("x-kubernetes-int-or-string")):
        yield required(f"{path}.type", "must not be empty for specified object fields")
    if kind == "array" and "items" not in schema:
        yield required(f"{path}.items", "must be specified")
    for key in filter(schema.get, _UNSUPPORTED):
        yield not_allowed(f"{path}.{key}", f"{key} is not supported")
    if schema.get("uniqueItems"):
        yield not_allowed(f"{path}.uniqueItems", f"use {LIST_TYPE}: set")
    if schema.get("properties") and schema.get("additionalProperties", True) is not True:
        detail = "additionalProperties and properties are mutual exclusive"
        yield not_allowed(f"{path}.additionalProperties", detail)
    if schema.get(PRESERVE) is False:
        yield bad_value(f"{path}.{PRESERVE}", False, "must be true or undefined")
    if schema.get(LIST_TYPE, "set") not in (choices := ("atomic", "set", "map")):
        yield unsupported(f"{path}.{LIST_TYPE}", schema[LIST_TYPE], choices)
    if schema.get(LIST_TYPE) == "map" and not schema.get(LIST_KEYS):
        yield required(f"{path}.{LIST_KEYS}")
    for key in schema.get(LIST_KEYS, ()):
        field = dig(schema, "items", "properties", key)
        if field is None:
            yield bad_value(f"{path}.{LIST_KEYS}", key, "entries must be names of item properties")
        elif "default" not in field and key not in schema["items"].get("required", ()):
            detail = f"this property is in {LIST_KEYS}, so it must have a default or be required"
            yield required(f"{path}.items.properties[{key}].default", detail)


def _strings(schema: Schema, path: str) -> Causes:
    if UNCHECKED_FORMATS.fullmatch(schema.get("format", "")):
        yield not_enforced(f"the format {schema['format']}")
    try:
        if "pattern" in schema and compile_pattern(schema["pattern"]) is None:
            yield not_enforced("patterns (kcache's `testing` extra is not installed)")
    except ValueError as error:
        detail = f"must be a valid regular expression, but isn't: {error}"
        yield bad_value(f"{path}.pattern", schema["pattern"], detail)


def _default(schema: Schema, path: str) -> Causes:
    decoder = Decoder(defaults=False)
    try:
        value = decoder.custom(clone(schema["default"]), schema)
    except Undecodable as error:
        yield bad_value(path, schema["default"], str(error))
        return
    if decoder.unknown:
        yield bad_value(path, schema["default"], "must not have unknown fields")
    # The server does not look for a list's repeated items in a default.
    causes = check_custom(value, schema, path)
    yield from (cause for cause in causes if cause.reason != "FieldValueDuplicate")
