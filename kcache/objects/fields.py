"""Field selectors, and the fields that the apiserver lets each resource be selected by."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cachetools.func import lru_cache

from kcache.errors import SelectorError

_TERM = re.compile(r"(?:\\.?|[^,\\])+", re.DOTALL)
_OPERATOR = re.compile(r"!=|==|=")
_VALUE = re.compile(r"(?:\\[\\,=]|[^\\,=])*")


@dataclass(frozen=True, slots=True)
class FieldRequirement:
    key: str
    value: str
    equal: bool = True

    def matches(self, value: str | None) -> bool:
        return (value == self.value) is self.equal

    def __str__(self) -> str:
        escaped = re.sub(r"[\\,=]", r"\\\g<0>", self.value)
        return f"{self.key}{'=' if self.equal else '!='}{escaped}"


@dataclass(frozen=True, slots=True)
class FieldSelector:
    """Requirements that must all hold. Their order does not affect equality."""

    requirements: frozenset[FieldRequirement] = frozenset()

    def check_keys(self, known: Collection[str], resource: str) -> None:
        """Raise SelectorError if a requirement names a field outside `known`."""
        for requirement in self.requirements:
            if requirement.key not in known:
                text = str(self)
                raise SelectorError(
                    f"{resource} cannot be selected by {requirement.key!r},"
                    f" only by {', '.join(known)}",
                    text,
                    text.index(str(requirement)),
                )

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def __str__(self) -> str:
        return ",".join(sorted(map(str, self.requirements)))


@lru_cache(maxsize=1024)
def parse_field_selector(text: str) -> FieldSelector:
    """Parse a selector such as `spec.nodeName=a,status.phase!=Failed`, or raise SelectorError."""
    requirements = set()
    for term in _TERM.finditer(text):
        operator = _OPERATOR.search(text, term.start(), term.end())
        if operator is None:
            raise SelectorError(f"{term[0]!r} has no =, == or !=", text, term.start())
        value = _VALUE.match(text, operator.end(), term.end())
        assert value is not None  # The pattern matches an empty value too.
        if value.end() != term.end():
            raise SelectorError(r"write \ , and = in a value as \\ \, and \=", text, value.end())
        key = text[term.start() : operator.start()]
        unescaped = re.sub(r"\\(.)", r"\1", value[0])
        requirements.add(FieldRequirement(key, unescaped, equal=operator[0] != "!="))
    return FieldSelector(frozenset(requirements))


class Field:
    """Reads one selectable field from an object's JSON, as the text that selectors compare."""

    __slots__ = ("default", "paths", "since")

    def __init__(self, *paths: str, default: str = "", since: int = 0) -> None:
        self.paths = tuple(tuple(path.split(".")) for path in paths)
        """Where the value is; the first that is not empty counts."""
        self.default = default
        self.since = since
        """The first minor version of Kubernetes 1.x that accepts the field."""

    def __call__(self, document: Mapping[str, Any]) -> str:
        return self.text(functools.reduce(_step, path, document) for path in self.paths)

    def text(self, values: Iterable[object]) -> str:
        """The field's text, given the JSON value at each of `paths`."""
        for value in values:
            if value:
                return "true" if value is True else str(value)
        return self.default


def _step(value: Any, key: str) -> Any:
    return value and value.get(key)


def _plain(*paths: str) -> dict[str, Field]:
    return {path: Field(path) for path in paths}


def _reference(prefix: str) -> dict[str, Field]:
    parts = ("kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath")
    return _plain(*(f"{prefix}.{part}" for part in parts))


_METADATA = _plain("metadata.name", "metadata.namespace")
_NAME_ONLY = {"metadata.name": _METADATA["metadata.name"]}

_FIELDS: dict[tuple[str, str], dict[str, Field]] = {
    ("", "pods"): {
        **_METADATA,
        **_plain("spec.nodeName", "spec.restartPolicy", "spec.schedulerName"),
        **_plain("spec.serviceAccountName", "status.phase", "status.podIP"),
        **_plain("status.nominatedNodeName"),
        "spec.host": Field("spec.nodeName"),
        "spec.hostNetwork": Field("spec.hostNetwork", default="false", since=28),
        "status.podIPs": Field(),  # Accepted, but the server never fills it in.
    },
    ("", "nodes"): {
        **_NAME_ONLY,
        "spec.unschedulable": Field("spec.unschedulable", default="false"),
    },
    ("", "namespaces"): _NAME_ONLY | _plain("status.phase"),
    ("", "secrets"): _METADATA | _plain("type"),
    ("", "services"): {
        **_METADATA,
        "spec.type": Field("spec.type", since=31),
        "spec.clusterIP": Field("spec.clusterIP", since=31),
    },
    ("", "replicationcontrollers"): {
        **_METADATA,
        "status.replicas": Field("status.replicas", default="0"),
    },
    ("", "events"): {
        **_METADATA,
        **_reference("involvedObject"),
        **_plain("reason", "type", "reportingComponent"),
        "source": Field("source.component", "reportingComponent"),
    },
    ("events.k8s.io", "events"): {
        **_METADATA,
        **_reference("regarding"),
        **_plain("reason", "type", "reportingController"),
    },
    ("batch", "jobs"): {**_METADATA, "status.successful": Field("status.succeeded", default="0")},
    ("certificates.k8s.io", "certificatesigningrequests"): _NAME_ONLY | _plain("spec.signerName"),
    ("resource.k8s.io", "resourceslices"): _NAME_ONLY | _plain("spec.nodeName", "spec.driver"),
}


def selectable_fields(group: str, plural: str) -> Mapping[str, Field]:
    """The fields of a resource that selectors may name, and how to read each."""
    return _FIELDS.get((group, plural), _METADATA)
