"""Which objects a list, watch or deletecollection is about."""

from __future__ import annotations

from collections.abc import Mapping

from kcache.errors import SelectorError
from kcache.objects.fields import Field, parse_field_selector, selectable_fields
from kcache.objects.labels import parse_label_selector
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.status import StatusError, quote
from kcache.testing.apiserver.store import Record

_METADATA_FIELDS = ("metadata.name", "metadata.namespace")


class Selection:
    """The namespace and selectors of a request, which records are matched against."""

    def __init__(
        self, resource: Resource, namespace: str | None, query: Mapping[str, str], minor: int
    ) -> None:
        self.resource = resource
        self._namespace = namespace
        try:
            self._labels = parse_label_selector(query.get("labelSelector", ""))
        except SelectorError as error:
            # Only a fault between requirements lacks the prefix.
            prefix = "" if "end of string" in error.problem else "unable to parse requirement: "
            raise StatusError(400, prefix + error.problem) from None
        try:
            self._fields = parse_field_selector(query.get("fieldSelector", ""))
        except SelectorError as error:
            raise StatusError(
                400, f"invalid selector: '{error.selector}'; {error.problem}"
            ) from None
        self._readers = _readers(resource, minor)
        for key in sorted(requirement.key for requirement in self._fields.requirements):
            if key not in self._readers:
                raise StatusError(400, self._unknown_field(key))

    @property
    def filtered(self) -> bool:
        return bool(self._labels or self._fields)

    def matches(self, record: Record) -> bool:
        return (
            self._namespace in (None, record.namespace)
            and self._labels.matches(record.labels)
            and all(
                each.matches(self._field(record, each.key)) for each in self._fields.requirements
            )
        )

    def _field(self, record: Record, key: str) -> str:
        if key not in record.fields:
            record.fields[key] = self._readers[key](record.read(self.resource))
        return record.fields[key]

    def _unknown_field(self, key: str) -> str:
        if self.resource.kind == "Job" and not self.resource.custom:
            return f"field label {quote(key)} not supported for Job"
        if self.resource.custom or tuple(self._readers) != _METADATA_FIELDS:
            return f"field label not supported: {key}"
        known = ", ".join(map(quote, _METADATA_FIELDS))
        return f"{quote(key)} is not a known field selector: only {known}"


def _readers(resource: Resource, minor: int) -> dict[str, Field]:
    known = selectable_fields(resource.group, resource.plural)
    readers = {key: reader for key, reader in known.items() if reader.since <= minor}
    if resource.definition is not None:
        if not resource.namespaced:
            del readers["metadata.namespace"]
        for entry in resource.definition.get("selectableFields", ()) if minor >= 31 else ():
            readers[entry["jsonPath"].lstrip(".")] = _CustomField(entry["jsonPath"].lstrip("."))
    return readers


class _CustomField(Field):
    """Unlike a built-in field, this tells `false` and `0` from absent."""

    def __call__(self, document: Mapping[str, object]) -> str:
        value: object = document
        for step in self.paths[0]:
            value = value.get(step) if isinstance(value, Mapping) else None
        return "" if value is None else value if isinstance(value, str) else quote(value)
