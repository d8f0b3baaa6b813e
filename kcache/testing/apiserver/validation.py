"""Checks of names and labels, and of the metadata that every object has."""

from __future__ import annotations

import re

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.status import (
    Cause,
    Causes,
    bad_value,
    not_allowed,
    quote,
    required,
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
    "port": (
        r"(?=.*[a-z])[a-z0-9]+(-[a-z0-9]+)*",
        15,
        "a port's name must consist of lower case alphanumeric characters or single '-', and"
        " contain a letter",
    ),
    "key": (
        r"(?!\.$|\.\.)[-._a-zA-Z0-9]+",
        253,
        "a valid config key must consist of alphanumeric characters, '-', '_' or '.'",
    ),
    "segment": (r"(?!\.\.?$)[^/%]+", 10_000, "may not be '.' or '..', nor contain '/' or '%'"),
}
_RULE_OF = {"namespaces": "label", "services": "service", "events": "segment"}
_RULE_OF |= {"poddisruptionbudgets.policy": "segment", "statefulsets.apps": "label"}
_RULE_OF |= {"apiservices.apiregistration.k8s.io": "segment"}
_RULE_OF |= {"ipaddresses.networking.k8s.io": "segment"}
_RULE_OF |= {"certificatesigningrequests.certificates.k8s.io": "segment"}
_WORD_RULE = f"must consist of at most 63 alphanumeric characters, '-', '_' or '.', {_ENDS}"


def check_name(field: str, name: str, rule: str) -> Causes:
    pattern, limit, explanation = _NAME_RULES[rule]
    if len(name) > limit:
        yield bad_value(field, name, f"must be no more than {limit} characters")
    if not re.fullmatch(pattern, name):
        yield bad_value(field, name, explanation)


def check_labels(field: str, labels: Document) -> Causes:
    for key, value in labels.items():
        yield from check_key(field, key)
        if value and not re.fullmatch(_WORD, value):
            yield bad_value(field, value, f"a valid label must be an empty string or {_WORD_RULE}")


def check_metadata(resource: Resource, new: Document, old: Document | None) -> Causes:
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
        yield from check_key("metadata.annotations", key.lower())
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
        yield from check_key("metadata.finalizers", finalizer)
    if old is not None:
        yield from _check_metadata_change(metadata, old["metadata"])


def too_long(field: str, limit: int) -> Cause:
    return Cause(field, f"Too long: may not be more than {limit} bytes", "FieldValueTooLong")


def check_key(field: str, key: str) -> Causes:
    if not re.fullmatch(rf"({_SUBDOMAIN}/)?{_WORD}", key) or key.find("/") > 253:
        yield bad_value(
            field, key, f"name part {_WORD_RULE}, after an optional DNS subdomain and '/'"
        )


def _size(mapping: Document) -> int:
    return sum(len(key) + len(value.encode()) for key, value in mapping.items())


def _check_metadata_change(new: Document, old: Document) -> Causes:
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
