"""Splits a query into simple conditions, so that objects and subscribers can be found by value."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from kcache.objects.packing import Header
from kcache.objects.queries import Query


class Attribute(NamedTuple):
    """Something that an object has values for: one label, one selectable field, or its owners."""

    kind: Literal["label", "field", "owner"]
    name: str = ""

    def values_of(self, header: Header) -> tuple[str, ...]:
        if self.kind == "field":
            return (header.field(self.name),)
        if self.kind == "owner":
            return header.owners
        value = header.labels.get(self.name)
        return () if value is None else (value,)


class Term(NamedTuple):
    """An attribute must have one of these values, or with None any value at all."""

    attribute: Attribute
    values: Collection[str] | None


def terms_of(query: Query) -> Iterator[Term]:
    """Conditions that every match of the query's selectors meets."""
    for field in query.fields.requirements:
        if field.equal:
            yield Term(Attribute("field", field.key), (field.value,))
    for label in query.labels.requirements:
        if label.operator not in ("notin", "absent"):
            values = label.values if label.operator == "in" else None
            yield Term(Attribute("label", label.key), values)
