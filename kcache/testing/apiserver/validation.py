"""Checks that apply to every object: its metadata, and its schema's constraints."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

from kcache.objects.documents import dig
from kcache.testing.apiserver.decoding import has_type, join, type_of
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.schemas import LIST_KEYS, LIST_TYPE, Schema, child
from kcache.testing.apiserver.status import (
    Cause,
    bad_value,
    duplicate,
    not_allowed,
    quote,
    required,
    unsupported,
)

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_ENDS = "and must start and end with an alphanumeric character"
_MAX_ANNOTATIONS = 256 * 1024
_NAME_RULES = {
    "label": (
        _LABEL,
        63,
        "a lowercase RFC 1123 label must consist of lower case alphanumeric characters or '-',"
        f" {_ENDS}",
    ),
    "service": (
        rf"(?=[a-z]){_LABEL}",
        63,
        "a DNS-1035 label must consist of lower case alphanumeric characters or '-', start with an"
        " alphabetic character, and end with an alphanumeric character",
    ),
    "subdomain": (
        _SUBDOMAIN,
        253,
        "a lowercase RFC 1123 subdomain must consist of lower case alphanumeric characters,"
        f" '-' or '.', {_ENDS}",
    ),
    "segment": (r"(?!\.\.?$)[^/%]+", 10_000, "may not be '.' or '..', nor contain '/' or '%'"),
}
_RULE_OF = {"namespaces": "label", "services": "service", "events": "segment"}
_RULE_OF |= {"poddisruptionbudgets.policy": "segment", "statefulsets.apps": "label"}
_RULE_OF |= {"apiservices.apiregistration.k8s.io": "segment"}
_WORD_RULE = f"must consist of at most 63 alphanumeric characters, '-', '_' or '.', {_ENDS}"
_BOUNDS = [
    ("minimum", "exclusiveMinimum", operator.ge, operator.gt, "greater than"),
    ("maximum", "exclusiveMaximum", operator.le, operator.lt, "less than"),
]
_SIZES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}


def check_name(field: str, name: str, rule: str) -> Iterator[Cause]:
    pattern, limit, explanation = _NAME_RULES[rule]
    if len(name) > limit:
        yield bad_value(field, name, f"must be no more than {limit} characters")
    if not re.fullmatch(pattern, name):
        yield bad_value(field, name, explanation)


def check_labels(field: str, labels: Document) -> Iterator[Cause]:
    for key, value in labels.items():
        yield from _check_key(field, key)
        if value and not re.fullmatch(_WORD, value):
            yield bad_value(field, value, f"a valid label must be an empty string or {_WORD_RULE}")


def check_metadata(resource: Resource, new: Document, old: Document | None) -> Iterator[Cause]:
    metadata = new["metadata"]
    if not metadata.get("name"):
        yield required("metadata.name", "name or generateName is required")
    elif old is None:
        default = "segment" if resource.group == "rbac.authorization.k8s.io" else "subdomain"
        yield from check_name(
            "metadata.name", metadata["name"], _RULE_OF.get(str(resource), default)
        )
    yield from check_labels("metadata.labels", metadata.get("labels", {}))
    annotations = metadata.get("annotations", {})
    for key in annotations:
        yield from _check_key("metadata.annotations", key.lower())
    if _size(annotations) > max(_MAX_ANNOTATIONS, _size(dig(old, "metadata", "annotations") or {})):
        yield too_long("metadata.annotations", _MAX_ANNOTATIONS)
    owners = metadata.get("ownerReferences", ())
    for owner in owners:
        for key in ("apiVersion", "kind", "name", "uid"):
            if not owner.get(key):
                yield bad_value(f"metadata.ownerReferences.{key}", "", "must not be empty")
    if sum(bool(owner.get("controller")) for owner in owners) > 1:
        detail = "Only one reference can have Controller set to true"
        yield bad_value("metadata.ownerReferences", owners, detail)
    finalizers = metadata.get("finalizers", ())
    for finalizer in finalizers:
        yield from _check_key("metadata.finalizers", finalizer)
    if old is not None:
        yield from _check_metadata_change(metadata, old["metadata"])


def compile_pattern(text: str) -> re.Pattern[str] | None:
    """A schema's pattern, unless it uses syntax of Go's that Python lacks or reads otherwise."""
    try:
        return None if "[[:" in text else re.compile(text, re.ASCII)
    except re.error:
        return None


def too_long(field: str, limit: int) -> Cause:
    return Cause(field, f"Too long: may not be more than {limit} bytes", "FieldValueTooLong")


def check_required(value: Any, schema: Schema, path: str = "") -> Iterator[Cause]:
    """The fields that a built-in kind cannot do without."""
    if isinstance(value, list) and "items" in schema:
        for index, item in enumerate(value):
            yield from check_required(item, schema["items"], f"{path}[{index}]")
    elif isinstance(value, dict) and "properties" in schema and path not in ("status", "metadata"):
        yield from (required(join(path, key)) for key in schema["required"] if key not in value)
        for key, each in value.items():
            yield from check_required(each, schema["properties"].get(key, {}), join(path, key))


def check_schema(value: Any, schema: Schema, path: str = "", old: Any = None) -> Iterator[Cause]:
    """A custom resource against its schema. What an update leaves unchanged is not checked."""
    if path == "metadata" or (value is None and schema.get("nullable")):
        return
    if old is not None and old == value:
        return
    kinds = [schema["type"]] if "type" in schema else []
    if schema.get("x-kubernetes-int-or-string"):
        kinds = ["integer", "string"]
    whole = isinstance(value, float) and value.is_integer() and "integer" in kinds
    if kinds and not whole and not any(has_type(value, kind) for kind in kinds):
        found = type_of(value)
        detail = f"{path} in body must be of type {','.join(kinds)}: {quote(found)}"
        yield bad_value(path, found, detail)._replace(reason="FieldValueTypeInvalid")
        return
    if "enum" in schema and value not in schema["enum"]:
        yield unsupported(path, value, schema["enum"])
    for problem in _broken_constraints(value, schema):
        yield bad_value(path, value, f"{path} in body {problem}")
    if isinstance(value, dict):
        yield from (required(join(path, k)) for k in schema.get("required", ()) if k not in value)
        for key, each in value.items():
            yield from check_schema(each, child(schema, key) or {}, join(path, key), dig(old, key))
    elif isinstance(value, list):
        seen = []
        for index, item in enumerate(value):
            yield from check_schema(item, schema.get("items", {}), f"{path}[{index}]")
            if schema.get(LIST_TYPE) in ("set", "map"):
                keys = schema.get(LIST_KEYS)
                identity = {key: dig(item, key) for key in keys} if keys else item
                if identity in seen:
                    yield duplicate(f"{path}[{index}]", identity)
                seen.append(identity)


def _broken_constraints(value: Any, schema: Schema) -> Iterator[str]:
    if has_type(value, "number"):
        for bound, exclusive, holds, holds_strictly, words in _BOUNDS:
            strict = schema.get(exclusive)
            if bound in schema and not (holds_strictly if strict else holds)(value, schema[bound]):
                yield f"should be {words}{'' if strict else ' or equal to'} {schema[bound]}"
        if (step := schema.get("multipleOf")) and abs(value / step - round(value / step)) > 1e-9:
            yield f"should be a multiple of {step}"
    if size := _SIZES.get(type(value)):
        if len(value) < schema.get(f"min{size}", 0):
            yield f"should have a size of at least {schema[f'min{size}']}"
        if len(value) > schema.get(f"max{size}", len(value)):
            yield f"should have a size of at most {schema[f'max{size}']}"
    pattern = compile_pattern(schema.get("pattern", ""))
    if isinstance(value, str) and pattern and not pattern.search(value):
        yield f"should match '{schema['pattern']}'"

    def passes(option: Schema) -> bool:
        return next(check_schema(value, option, "value"), None) is None

    if not all(map(passes, schema.get("allOf", ()))):
        yield "must validate all the schemas (allOf)"
    if "anyOf" in schema and not any(map(passes, schema["anyOf"])):
        yield "must validate at least one schema (anyOf)"
    if "oneOf" in schema and sum(map(passes, schema["oneOf"])) != 1:
        yield "must validate one and only one schema (oneOf)"
    if "not" in schema and passes(schema["not"]):
        yield "must not validate the schema (not)"


def _check_key(field: str, key: str) -> Iterator[Cause]:
    if not re.fullmatch(rf"({_SUBDOMAIN}/)?{_WORD}", key) or key.find("/") > 253:
        yield bad_value(
            field, key, f"name part {_WORD_RULE}, after an optional DNS subdomain and '/'"
        )


def _size(mapping: Document) -> int:
    return sum(len(key) + len(value.encode()) for key, value in mapping.items())


def _check_metadata_change(new: Document, old: Document) -> Iterator[Cause]:
    for key in ("uid", "deletionTimestamp", "deletionGracePeriodSeconds"):
        if new.get(key) != old.get(key):
            yield bad_value(f"metadata.{key}", new.get(key), "field is immutable")
    added = sorted(set(new.get("finalizers", ())) - set(old.get("finalizers", ())))
    if added and old.get("deletionTimestamp"):
        detail = "no new finalizers can be added if the object is being deleted"
        listed = ", ".join(map(quote, added))
        yield not_allowed(
            "metadata.finalizers", f"{detail}, found new finalizers []string{{{listed}}}"
        )
